#include "tests/lanes/runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>
#include <string>

#include "tests/lanes/machine.h"

namespace {

using blockgemm::lanes::kGpus;

constexpr size_t kPage = 64 << 10;  // A multiple of any system's.
// Scratch buffers are large, and pages that are never touched cost nothing.
constexpr size_t kPoisonedBytes = 4 << 20;

std::mutex memory_mutex;
std::vector<absl::Span<uint8_t>> allocations;
std::mutex launch_mutex;
thread_local int current_gpu = 0;
thread_local std::string last_complaint;

size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

std::vector<absl::Span<uint8_t>> blockgemm::lanes::Allocations() {
  const std::scoped_lock lock(memory_mutex);
  return allocations;
}

inline namespace lane_runtime {

struct LaneEvent {
  std::chrono::steady_clock::time_point time;
};

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kGpus.size();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  current_gpu = ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  *properties = kGpus.at(ordinal);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : last_complaint.c_str();
}

// An allocation ends at a page that faults, as nearly as its alignment allows.
cudaError_t cudaMalloc(void** data, size_t bytes) {
  bytes = RoundUp(bytes, 256);
  const size_t mapped = RoundUp(bytes, kPage);
  void* const pages = mmap(nullptr, mapped + kPage, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  uint8_t* const end = static_cast<uint8_t*>(pages) + mapped;
  mprotect(end, kPage, PROT_NONE);
  *data = std::memset(end - bytes, blockgemm::lanes::kPoison, std::min(bytes, kPoisonedBytes));
  const std::scoped_lock lock(memory_mutex);
  allocations.emplace_back(end - bytes, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  const std::scoped_lock lock(memory_mutex);
  const auto freed = std::ranges::find(allocations, data, &absl::Span<uint8_t>::data);
  const size_t mapped = RoundUp(freed->size(), kPage);
  munmap(freed->end() - mapped, mapped + kPage);
  allocations.erase(freed);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kGpus[current_gpu].totalGlobalMem;
  for (const auto& allocation : blockgemm::lanes::Allocations()) *free -= allocation.size();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

// Leaves alone what is right already, which spares a cleared workspace its gigabyte of pages.
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  const std::vector<uint8_t> wanted(std::min(bytes, kPage), value);
  for (size_t done = 0; done < bytes; done += kPage) {
    uint8_t* const piece = static_cast<uint8_t*>(data) + done;
    const size_t size = std::min(kPage, bytes - done);
    if (std::memcmp(piece, wanted.data(), size) != 0) std::memset(piece, value, size);
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.ptxVersion = kGpus[current_gpu].major * 10};
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  const cudaDeviceProp& gpu = kGpus[current_gpu];
  if (std::min({grid.x, grid.y, grid.z, block.x}) == 0 || std::max(grid.y, grid.z) > 65535 ||
      block.x > 1024 || block.x % gpu.warpSize != 0 || block.y * block.z != 1 ||
      shared_bytes > gpu.sharedMemPerBlockOptin) {
    last_complaint = "the grid, the block or its shared memory does not suit the GPU";
    return cudaErrorLaunchFailure;
  }
  const std::scoped_lock lock(launch_mutex);
  last_complaint = blockgemm::lanes::RunGrid(*static_cast<const blockgemm::lanes::Kernel*>(kernel),
                                             grid, static_cast<int>(block.x),
                                             static_cast<int>(shared_bytes), arguments);
  return last_complaint.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new LaneEvent;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  event->time = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  *milliseconds = std::chrono::duration<float, std::milli>(stop->time - start->time).count();
  return cudaSuccess;
}

}  // namespace lane_runtime

#include "tests/package/guarded_buffer.h"

#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

constexpr int64_t kGuardBytes = 64 << 10;
constexpr uint8_t kGuardByte = 0xA5;

void Finish(cudaError_t error = cudaSuccess) {
  Must(gpu::Check(error, "reach a buffer"));
  Must(gpu::Check(cudaDeviceSynchronize(), "wait for the device"));
}

}  // namespace

GuardedBuffer::GuardedBuffer(int64_t bytes)
    : bytes_(bytes), memory_(Must(gpu::AllocateOnDevice(bytes + 2 * kGuardBytes))) {
  Finish(cudaMemset(memory_.get(), kGuardByte, bytes + 2 * kGuardBytes));
  Fill(0xFF);
}

void* GuardedBuffer::data() const { return memory_.get() + kGuardBytes; }

void GuardedBuffer::Fill(uint8_t byte) const {
  Finish();
  Finish(cudaMemset(data(), byte, bytes_));
}

void GuardedBuffer::Write(const void* values) const {
  Finish();
  Finish(cudaMemcpy(data(), values, bytes_, cudaMemcpyHostToDevice));
}

void GuardedBuffer::ReadBytes(int64_t offset, int64_t bytes, void* out) const {
  Finish();
  Finish(cudaMemcpy(out, memory_.get() + kGuardBytes + offset, bytes, cudaMemcpyDeviceToHost));
}

bool GuardedBuffer::GuardsIntact() const {
  const std::vector<uint8_t> guard(kGuardBytes, kGuardByte);
  return Read<uint8_t>(-kGuardBytes, kGuardBytes) == guard &&
         Read<uint8_t>(bytes_, kGuardBytes) == guard;
}

}  // namespace blockgemm::test

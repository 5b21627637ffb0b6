#include "kernels/gpu/sharing/device.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/gpu/ffn.h"
#include "kernels/gpu/gemm.h"
#include "kernels/gpu/layout/pack.h"
#include "kernels/gpu/sharing/slab.h"
#include "kernels/gpu/sharing/stamp.h"

namespace blockgemm::gpu {
namespace {

LaunchContext LaunchIn(const StreamContext& context) {
  return {context.workspace, context.workspace_bytes, context.stream};
}

class SharingGpu final : public SharingDevice {
 public:
  SharingGpu(Device device, const VirtualMemory& api, std::string uuid)
      : device_(std::move(device)),
        info_{absl::StrCat(kVendor, ":", device_.ordinal), device_.model, device_.memory_bytes,
              std::move(uuid)},
        api_(api) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Slab>> CreateSlab(int64_t bytes) override {
    const CurrentDevice current(device_.ordinal);
    return gpu::CreateSlab(api_, device_.ordinal, bytes);
  }

  absl::StatusOr<std::unique_ptr<ImportedSlab>> ImportSlab(int descriptor, int64_t bytes) override {
    const CurrentDevice current(device_.ordinal);
    return gpu::ImportSlab(api_, device_.ordinal, descriptor, bytes);
  }

  // Both follow from the architectures that a build was compiled for, and from its libraries.
  std::string Layout(const WeightSpec& spec) const override {
    return absl::StrCat(kVendor, device_.architecture, " packing ",
                        static_cast<int>(PackingOn(device_, spec)));
  }

  absl::StatusOr<std::unique_ptr<Weight>> Pack(const WeightSource& source, int threads,
                                               std::shared_ptr<void> memory) override {
    const CurrentDevice current(device_.ordinal);
    return PackedWeight::Load(device_, source, threads, std::move(memory));
  }

  std::unique_ptr<Weight> View(WeightSpec spec, bool wide_scales,
                               std::shared_ptr<void> memory) override {
    return std::make_unique<PackedWeight>(std::move(spec), device_.ordinal, std::move(memory),
                                          wide_scales);
  }

  std::vector<Tactic> Tactics(const Problem& problem) const override {
    return gpu::Tactics(device_, problem);
  }

  int64_t GemmWorkspaceBytes(const Tactic& tactic) const override { return tactic.workspace_bytes; }

  absl::Status Gemm(const Weight& weight, const Tactic& tactic, const GemmOptions& options,
                    const Rows& rows, const int32_t* group_rows,
                    const StreamContext& context) override {
    const CurrentDevice current(device_.ordinal);
    return gpu::Gemm(device_, static_cast<const PackedWeight&>(weight), tactic, options, rows,
                     group_rows, LaunchIn(context));
  }

  int64_t FfnWorkspaceBytes(const FfnStep& gate_up, const FfnStep& down, const FfnOptions& options,
                            int64_t m) const override {
    return gpu::FfnStepsWorkspaceBytes(gate_up, down, options, m);
  }

  absl::Status Ffn(const FfnStep& gate_up, const FfnStep& down, const FfnOptions& options,
                   const FfnRows& rows, const StreamContext& context) override {
    const CurrentDevice current(device_.ordinal);
    return gpu::Ffn(device_, gate_up, down, options, rows, LaunchIn(context));
  }

  void Drain() override {
    const CurrentDevice current(device_.ordinal);
    (void)cudaDeviceSynchronize();  // Fails on a lost device, which runs nothing any more.
  }

  absl::StatusOr<std::shared_ptr<void>> Reach(void* data, int64_t bytes) override {
    const CurrentDevice current(device_.ordinal);
    BLOCKGEMM_RETURN_IF_ERROR(
        Check(cudaHostRegister(data, bytes, cudaHostRegisterMapped), "pin shared memory"));
    const std::shared_ptr<void> pin(data, [ordinal = device_.ordinal](void* pinned) {
      const CurrentDevice again(ordinal);
      (void)cudaHostUnregister(pinned);
    });
    void* address = nullptr;
    BLOCKGEMM_RETURN_IF_ERROR(
        Check(cudaHostGetDevicePointer(&address, data, 0), "map pinned memory"));
    return std::shared_ptr<void>(pin, address);
  }

  absl::StatusOr<uint64_t> CaptureId(void* stream) override {
    const CurrentDevice current(device_.ordinal);
    cudaStreamCaptureStatus status{};
    unsigned long long id = 0;
    BLOCKGEMM_RETURN_IF_ERROR(
        Check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id),
              "ask whether a stream is capturing"));
    return status == cudaStreamCaptureStatusActive ? uint64_t{id} + 1 : 0;
  }

  absl::Status Enqueue(const Stamp& stamp, void* stream) override {
    const CurrentDevice current(device_.ordinal);
    Stamp params = stamp;
    const Launch launch{.grid = dim3(1), .threads = 1, .starts_early = device_.architecture >= 90};
    return gpu::Enqueue(StampKernel(), launch, &params, stream);
  }

 private:
  const Device device_;
  const DeviceInfo info_;
  const VirtualMemory api_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<SharingDevice>> OpenSharingDevice(int ordinal) {
  const CurrentDevice current(ordinal);
  BLOCKGEMM_ASSIGN_OR_RETURN(Device device, OpenDevice(ordinal));
  BLOCKGEMM_ASSIGN_OR_RETURN(const VirtualMemory api, VirtualMemory::Load());
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto uuid, api.Uuid(ordinal));
  cudaFuncAttributes loaded{};
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaFuncGetAttributes(&loaded, StampKernel()), "load a kernel"));
  return std::make_unique<SharingGpu>(std::move(device), api,
                                      absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)}));
}

}  // namespace blockgemm::gpu

#include <algorithm>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "base/status.h"
#include "kernels/gpu/device.h"
#include "kernels/gpu/layout/pack.h"
#include "kernels/gpu/load/loader.h"

namespace blockgemm::gpu {
namespace {

absl::StatusOr<std::shared_ptr<void>> Allocate(int ordinal, int64_t bytes) {
  void* data = nullptr;
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaSetDevice(ordinal), "select the device"));
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaMalloc(&data, bytes), "allocate a weight"));
  return std::shared_ptr<void>(data, [ordinal](void* allocated) {
    if (cudaSetDevice(ordinal) == cudaSuccess) (void)cudaFree(allocated);
  });
}

}  // namespace

int64_t PackedWeight::Bytes(const WeightSpec& spec) { return PackedOffsets(spec).total; }

absl::StatusOr<std::unique_ptr<PackedWeight>> PackedWeight::Load(const Device& device,
                                                                 const WeightSource& source,
                                                                 int threads, void* stream) {
  BLOCKGEMM_ASSIGN_OR_RETURN(auto memory, Allocate(device.ordinal, Bytes(source.spec())));
  return Load(device, source, threads, std::move(memory), stream);
}

absl::StatusOr<std::unique_ptr<PackedWeight>> PackedWeight::Load(const Device& device,
                                                                 const WeightSource& source,
                                                                 int threads,
                                                                 std::shared_ptr<void> memory,
                                                                 void* stream) {
  const WeightSpec& spec = source.spec();
  auto* const base = static_cast<uint8_t*>(memory.get());
  const PackedOffsets offsets(spec);
  const Packing packing = PackingOn(device, spec);
  const std::shared_ptr<LoaderPool> pool = LoaderPool::Of(device.ordinal);
  std::deque<SlabLoader> loaders;
  std::vector<WeightSlab> slabs(std::max(threads, 1));
  for (WeightSlab& slab : slabs) {
    slab.quantizer =
        &loaders.emplace_back(device.ordinal, *pool, static_cast<cudaStream_t>(stream));
  }

  BLOCKGEMM_RETURN_IF_ERROR(
      ForEachSlab(source, absl::MakeSpan(slabs), [&](const WeightSlab& slab, int thread) {
        return loaders[thread].Pack(spec, slab, packing, base);
      }));
  BLOCKGEMM_RETURN_IF_ERROR(loaders[0].Copy(spec.bias, base + offsets.bias));
  BLOCKGEMM_RETURN_IF_ERROR(
      loaders[0].Copy(spec.activation.input_scale.values, base + offsets.input_scales));
  bool wide_scales = packing == Packing::kSpreadMxfp4;
  for (SlabLoader& loader : loaders) {
    BLOCKGEMM_RETURN_IF_ERROR(loader.Finish());
    wide_scales |= loader.wide_scales();
  }
  // The pool lasts as long as the last weight, so that an empty process holds no pinned memory.
  const auto owner = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
      std::move(memory), pool);
  return std::make_unique<PackedWeight>(spec, device.ordinal, std::shared_ptr<void>(owner, base),
                                        wide_scales);
}

absl::StatusOr<std::unique_ptr<PackedWeight>> PackedWeight::Clone(void* stream) const {
  auto* const queue = static_cast<cudaStream_t>(stream);
  BLOCKGEMM_ASSIGN_OR_RETURN(auto copy, Allocate(ordinal_, device_bytes()));
  BLOCKGEMM_RETURN_IF_ERROR(
      Check(cudaMemcpyAsync(copy.get(), data(), device_bytes(), cudaMemcpyDeviceToDevice, queue),
            "copy a weight"));
  BLOCKGEMM_RETURN_IF_ERROR(Check(cudaStreamSynchronize(queue), "copy a weight"));
  return std::make_unique<PackedWeight>(spec(), ordinal_, std::move(copy), wide_scales_);
}

}  // namespace blockgemm::gpu

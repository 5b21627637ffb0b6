#include "kernels/gpu/plan/prepare.h"

#include <algorithm>
#include <bit>

#include "base/status.h"
#include "kernels/gpu/steps/entry_points.h"

namespace blockgemm::gpu {

// Gives a thread as few chunks as it can without putting two blocks on a multiprocessor, which
// would leave no room for multiply to start there.
Launch SpreadRows(const Device& device, PrepareParams& params) {
  const int row_turns = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(CeilDiv(params.k_tiles * kTileK, kLanes * kChunkK))));
  for (int turns = 1;; turns *= 2) {
    const int row_warps = std::clamp(row_turns / turns, 1, kPrepareWarps);
    const int blocks = CeilDiv(params.m, kPrepareWarps / row_warps);
    const bool last = turns == kHeldChunks;
    params.row_warps_log2 = Log2(row_warps);
    params.slices = std::clamp(row_turns / turns / row_warps, 1, kHeldChunks);
    const bool fits = int64_t{blocks} * params.slices <= device.multiprocessors;
    if (last && !fits) params.slices = 1;
    if (last || fits) return {dim3(blocks, params.slices), kPrepareWarps * kLanes};
  }
}

absl::Status ClearCallScale(const PrepareParams& params, void* stream) {
  return Check(cudaMemsetAsync(params.call_largest, 0, 4, static_cast<cudaStream_t>(stream)),
               "clear a call's scale");
}

absl::Status MeasureCallScale(const Device& device, PrepareParams params, void* stream) {
  if (!MeasuresCall(params)) return absl::OkStatus();
  BLOCKGEMM_RETURN_IF_ERROR(ClearCallScale(params, stream));
  Launch launch = SpreadRows(device, params);
  launch.grid.y = 1;
  return Enqueue(MeasureCallKernel(), launch, &params, stream);
}

absl::Status EnqueuePrepare(const Device& device, const Product& product, void* stream) {
  PrepareParams params = product.params.prepare;
  BLOCKGEMM_RETURN_IF_ERROR(MeasureCallScale(device, params, stream));
  if (product.variant->feed == Feed::kFused) return absl::OkStatus();
  const OperandForm form = product.variant->form;
  const bool rearranges = params.quantized && params.vectors && form == OperandForm::kE4M3Tiles;
  Launch launch = SpreadRows(device, params);
  if (rearranges)
    launch.grid = dim3(CeilDiv(params.m, kPrepareWarps), CeilDiv(params.k_tiles, kRearrangedTiles));
  // Blocks without a row are there to prefetch.
  const int askers = std::min(params.prefetch.streams, device.multiprocessors);
  launch.grid.x = std::max<unsigned>(launch.grid.x, askers / launch.grid.y);
  return Enqueue(rearranges ? RearrangeKernel() : PrepareKernel(form, params.input_case), launch,
                 &params, stream);
}

}  // namespace blockgemm::gpu

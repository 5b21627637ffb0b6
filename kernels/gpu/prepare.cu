#include "kernels/gpu/entry_points.h"
#include "kernels/gpu/groups.cuh"
#include "kernels/gpu/prepare.cuh"

namespace blockgemm::gpu {
namespace {

constexpr int kThreads = kPrepareWarps * kLanes;

BLOCKGEMM_DEVICE int RowOf(const Team& team) {
  return blockIdx.x * (kPrepareWarps >> team.warps_log2) + team.index();
}

template <OperandForm kForm>
__global__ void __launch_bounds__(kThreads) Prepare(const __grid_constant__ PrepareParams params) {
  __shared__ uint32_t shared[kPrepareWarps];
  LetNextKernelStart();
  const Team team(params.row_warps_log2);
  const int row = RowOf(team);
  const Group group = FindGroup<false>(params.groups, row);
  const RowJob job{row,
                   group.matrix,
                   row < params.m,
                   static_cast<int>(blockIdx.y),
                   params.slices,
                   params.operands.multipliers + row};
  if constexpr (kForm == OperandForm::kBf16Rows) {
    PrepareRow(params, team, job, RowWriter(params.operands, params.k_tiles, row), shared);
  } else {
    const uint32_t tokens = params.groups.tile_tokens;
    const uint32_t token = row - group.first_row;
    const TileWriter<kForm == OperandForm::kBf16Tiles ? Unit::kBf16 : Unit::kE4M3> writer(
        params.operands, params.k_tiles, tokens, group.first_tile + token / tokens, token % tokens);
    PrepareRow(params, team, job, writer, shared);
  }
}

template <typename Reader>
BLOCKGEMM_DEVICE uint32_t ScanWith(const PrepareParams& params, const Team& team) {
  typename Reader::Held held[Reader::kHeld];
  const int row = RowOf(team);
  return ScanRow(Reader(params, row), team, row < params.m ? params.k_tiles * kTileChunks : 0,
                 held);
}

// An integer maximum is the same in any order, so the atomic keeps results repeatable.
__global__ void __launch_bounds__(kThreads)
    MeasureCall(const __grid_constant__ PrepareParams params) {
  __shared__ uint32_t shared[kPrepareWarps];
  const Team team(params.row_warps_log2);
  const uint32_t largest = team.Max(
      params.vectors ? ScanWith<VectorReader>(params, team) : ScanWith<GeneralReader>(params, team),
      shared);
  if (team.rank == 0 && largest < kInfinityBits) atomicMax(params.call_largest, largest);
}

}  // namespace

const void* PrepareKernel(OperandForm form) {
  void (*kernel)(PrepareParams) = Prepare<OperandForm::kBf16Rows>;
  if (form == OperandForm::kBf16Tiles) kernel = Prepare<OperandForm::kBf16Tiles>;
  if (form == OperandForm::kE4M3Tiles) kernel = Prepare<OperandForm::kE4M3Tiles>;
  return reinterpret_cast<const void*>(kernel);
}

const void* MeasureCallKernel() { return reinterpret_cast<const void*>(MeasureCall); }

}  // namespace blockgemm::gpu

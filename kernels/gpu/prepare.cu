#include <array>
#include <utility>

#include "kernels/gpu/entry_points.h"
#include "kernels/gpu/groups.cuh"
#include "kernels/gpu/prepare.cuh"

namespace blockgemm::gpu {
namespace {

constexpr int kThreads = kPrepareWarps * kLanes;

BLOCKGEMM_DEVICE int RowOf(const Team& team) {
  return blockIdx.x * (kPrepareWarps >> team.warps_log2) + team.index();
}

// Memory would otherwise idle until multiply has started. Streams are dealt to the blocks first, so
// that all multiprocessors share the work of asking.
BLOCKGEMM_DEVICE void PrefetchWeights(const Prefetch& prefetch) {
  const int stream = (Warp() * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (stream < prefetch.streams && Lane() == 0) {
    PrefetchToL2(prefetch.first + int64_t{stream} * prefetch.stride, prefetch.bytes);
  }
}

template <OperandForm kForm>
BLOCKGEMM_DEVICE auto WriterFor(const PrepareParams& params, const Group& group, int row,
                                int rank) {
  if constexpr (kForm == OperandForm::kBf16Rows) {
    return RowWriter(params.operands, params.k_tiles, row, rank);
  } else {
    const Divisor& tokens = params.groups.tile_tokens;
    const int tile = (row - group.first_row) / tokens;
    return TileWriter < kForm == OperandForm::kBf16Tiles
               ? Unit::kBf16
               : Unit::kE4M3 > (params.operands, params.k_tiles, tokens.value(),
                                group.first_tile + tile,
                                row - group.first_row - tile * tokens.value(), rank);
  }
}

template <OperandForm kForm, int kCaseIndex>
__global__ void __launch_bounds__(kThreads, 4)
    Prepare(const __grid_constant__ PrepareParams params) {
  __shared__ uint32_t shared[kPrepareWarps];
  LetNextKernelStart();
  const Team team{params.row_warps_log2};
  const int row = RowOf(team);
  WithPreparer<InputCase{kCaseIndex}>(params, row, row < params.m, [&](auto preparer) {
    PrefetchWeights(params.prefetch);
    const Group group = FindGroup<false>(params.groups, row);
    const auto writer = WriterFor<kForm>(params, group, row, team.rank());
    const uint32_t largest = preparer.Largest(shared);
    preparer.Write(largest, group.matrix, writer, params.operands.multipliers + row, blockIdx.y,
                   params.slices);
  });
}

// An integer maximum is the same in any order, so the atomic keeps results repeatable.
__global__ void __launch_bounds__(kThreads)
    MeasureCall(const __grid_constant__ PrepareParams params) {
  __shared__ uint32_t shared[kPrepareWarps];
  const Team team{params.row_warps_log2};
  const int row = RowOf(team);
  WithPreparer<InputCase::kGeneral>(params, row, row < params.m, [&](auto preparer) {
    const uint32_t largest = preparer.Largest(shared);
    if (team.rank() == 0 && largest < kInfinityBits) atomicMax(params.call_largest, largest);
  });
}

template <OperandForm kForm, size_t... kCase>
auto KernelsOf(std::index_sequence<kCase...>) {
  return std::array{Handle(Prepare<kForm, kCase>)...};
}

}  // namespace

const void* PrepareKernel(OperandForm form, InputCase input_case) {
  constexpr auto kCases = std::make_index_sequence<kInputCases>();
  static const std::array kernels = {KernelsOf<OperandForm::kBf16Rows>(kCases),
                                     KernelsOf<OperandForm::kBf16Tiles>(kCases),
                                     KernelsOf<OperandForm::kE4M3Tiles>(kCases)};
  return kernels[static_cast<int>(form)][static_cast<int>(input_case)];
}

const void* MeasureCallKernel() { return Handle(MeasureCall); }

}  // namespace blockgemm::gpu

#include "kernels/gpu/steps/entry_points.h"
#include "kernels/gpu/steps/groups.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {
namespace {

constexpr int kThreads = kPrepareWarps * kLanes;

// With four blocks to a multiprocessor, writing codes would spill.
template <OperandForm kForm, int kCaseIndex>
__global__ void __launch_bounds__(kThreads, kForm == OperandForm::kCodes ? 3 : 4)
    Prepare(const __grid_constant__ PrepareParams params) {
  __shared__ uint32_t shared[kPrepareWarps];
  LetMultiplyStart<kForm>(params);
  const Team team{params.row_warps_log2};
  const int row = RowOf(team);
  WithPreparer<InputCase{kCaseIndex}>(params, params.x, row, row < params.m, [&](auto preparer) {
    PrefetchWeights(params.prefetch);
    ClearArrivals(params);
    const Group group = FindGroup<false>(params.groups, row);
    const auto writer = WriterFor<kForm, InputCase{kCaseIndex}>(params, group, row, team.rank());
    const RowScaler scaler = preparer.Scaler(group.matrix);
    const uint32_t largest = preparer.Largest(shared);
    preparer.Write(largest, scaler, writer, params.operands.multipliers + row, blockIdx.y,
                   params.slices);
  });
}

__global__ void __launch_bounds__(kThreads)
    MeasureCall(const __grid_constant__ PrepareParams params) {
  __shared__ uint32_t shared[kPrepareWarps];
  const Team team{params.row_warps_log2};
  const int row = RowOf(team);
  WithPreparer<InputCase::kGeneral>(params, params.x, row, row < params.m, [&](auto preparer) {
    JoinCallScale(params, team, preparer.Largest(shared));
  });
}

}  // namespace

const void* PrepareKernel(OperandForm form, InputCase input_case) {
  return KernelFor(form, input_case,
                   []<OperandForm kForm, int kCaseIndex>(Version<kForm, kCaseIndex>) {
                     return Handle(Prepare<kForm, kCaseIndex>);
                   });
}

const void* MeasureCallKernel() { return Handle(MeasureCall); }

}  // namespace blockgemm::gpu

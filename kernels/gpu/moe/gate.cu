// Prepares the rows of a layer's first product for the second, and first gates them if its epilogue
// has not.
#include "kernels/gpu/moe/params.h"
#include "kernels/gpu/steps/gate.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {
namespace {

// Experts finish in order, so blocks that wait for them take the rows in order too. Gathered
// operands have no tiles, and so no use for the rest of a Group.
BLOCKGEMM_DEVICE Route RouteAt(const GateParams& params, int index) {
  if (index >= params.prepare.m) return {Route::kElsewhere, {}};
  if (params.progress.row_experts == nullptr) return params.routes[index];
  const int expert = params.progress.row_experts[index];
  return expert < 0 ? Route{Route::kElsewhere, {}} : Route{index, {expert}};
}

template <OperandForm kForm, int kCaseIndex>
__global__ void __launch_bounds__(kMostGateWarps* kLanes, 1)
    GateAndPrepare(const __grid_constant__ GateParams params) {
  constexpr InputCase kCase{kCaseIndex};
  __shared__ uint32_t maxima[kMostGateWarps];
  const PrepareParams& prepare = params.prepare;
  const Team team{prepare.row_warps_log2};
  const Route route = RouteAt(params, blockIdx.x * params.block_routes + team.index());
  const bool exists = route.row >= 0;
  const Progress& progress = params.progress;
  const bool takes_turns = progress.unprepared == nullptr;
  // Without counters the second multiply has nothing to do yet, and would only crowd onto the
  // multiprocessors that the first left free.
  if (takes_turns) WaitForPreviousKernel();
  LetMultiplyStart<kForm>(prepare);
  if (!takes_turns && exists) WaitForZero(progress.unfinished + route.group.matrix);
  if (params.first_product != nullptr) {
    if (exists) {
      GateRow</*kBatch=*/3>(params.gate, team.rank(), team.size(), prepare.k, params.first_product,
                            route.row, params.gated + int64_t{route.row} * prepare.k);
    }
    __syncthreads();
  }
  // The general case has no registers for more chunks, nor for reading codes, which never come.
  constexpr int kGeneralHeld = kForm == OperandForm::kCodes ? 1 : 2;
  constexpr int kHeld = kCase == InputCase::kGeneral ? kGeneralHeld : kHeldChunks;
  WithPreparer<kCase, kHeld, /*kMayBeCodes=*/false>(
      prepare, prepare.x, route.row, exists, [&](auto preparer) {
        const uint32_t largest = preparer.Largest(maxima);
        if (params.measures) {
          JoinCallScale(prepare, team, largest);
        } else if (exists) {
          preparer.Write(largest, preparer.Scaler(route.group.matrix),
                         WriterFor<kForm, kCase>(prepare, route.group, route.row, team.rank()),
                         prepare.operands.multipliers + route.row);
        }
      });
  if (takes_turns) return;
  __syncthreads();
  if (exists && team.rank() == 0) CountDown(progress.unprepared + route.group.matrix);
  // The next kernel takes the end of this one for the end of both.
  if (blockIdx.x == gridDim.x - 1) WaitForPreviousKernel();
}

}  // namespace

const void* GateKernel(OperandForm form, InputCase input_case) {
  return KernelFor(form, input_case,
                   []<OperandForm kForm, int kCaseIndex>(Version<kForm, kCaseIndex>) {
                     return Handle(GateAndPrepare<kForm, kCaseIndex>);
                   });
}

}  // namespace blockgemm::gpu

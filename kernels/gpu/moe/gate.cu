// Prepares the rows of a layer's first product for the second, and first gates them if its epilogue
// has not.
#include "kernels/gpu/moe/params.h"
#include "kernels/gpu/steps/gate.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {
namespace {

template <OperandForm kForm, int kCaseIndex>
__global__ void __launch_bounds__(kMostGateWarps* kLanes, 1)
    GateAndPrepare(const __grid_constant__ GateParams params) {
  constexpr InputCase kCase{kCaseIndex};
  __shared__ uint32_t maxima[kMostGateWarps];
  const PrepareParams& prepare = params.prepare;
  const Team team{prepare.row_warps_log2};
  const int index = blockIdx.x * params.block_routes + team.index();
  const Route route = index < prepare.m ? params.routes[index] : Route{Route::kElsewhere, {}};
  const bool exists = route.row >= 0;
  WaitForPreviousKernel();
  // No sooner, or the second multiply would crowd onto the multiprocessors that the first left
  // free.
  LetMultiplyStart<kForm>(prepare);
  if (params.first_product != nullptr) {
    if (exists) {
      GateRow</*kBatch=*/3>(params.gate, team.rank(), team.size(), prepare.k, params.first_product,
                            route.row, params.gated + int64_t{route.row} * prepare.k);
    }
    __syncthreads();
  }
  // The general case has no registers for more chunks, nor for reading codes, which never come.
  constexpr int kHeld = kCase == InputCase::kGeneral ? 2 : kHeldChunks;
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
}

}  // namespace

const void* GateKernel(OperandForm form, InputCase input_case) {
  return KernelFor(form, input_case,
                   []<OperandForm kForm, int kCaseIndex>(Version<kForm, kCaseIndex>) {
                     return Handle(GateAndPrepare<kForm, kCaseIndex>);
                   });
}

}  // namespace blockgemm::gpu

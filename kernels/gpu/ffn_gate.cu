// Gates the rows of a layer's first product and prepares them for the second, in one launch.
#include "kernels/gpu/entry_points.h"
#include "kernels/gpu/ffn_params.h"
#include "kernels/gpu/prepare.cuh"

namespace blockgemm::gpu {
namespace {

// Results whose operands a thread has in flight, and those of them that it works on side by side.
constexpr int kBatch = 12;
constexpr int kRun = 4;

BLOCKGEMM_DEVICE void GateRow(const GateParams& params, const Team& team, int64_t row) {
  const int inner = params.prepare.k;
  const Gate& gate = params.gate;
  const float* both = params.first_product + row * 2 * inner;
  uint16_t* gated = params.gated + row * inner;
#pragma unroll 1
  for (int first = team.rank(); first < inner; first += kBatch * team.size()) {
    float gates[kBatch];
    float ups[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = min(first + i * team.size(), inner - 1);
      gates[i] = both[gate.GateIndex(index)];
      ups[i] = both[gate.UpIndex(index)];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = first + i * team.size();
      if (i % kRun == 0 && index >= inner) break;
      const auto bits = static_cast<uint16_t>(PackBf16x2(gate(gates[i], ups[i]), 0.0F));
      if (index < inner) gated[index] = bits;
    }
  }
}

template <OperandForm kForm, int kCaseIndex>
__global__ void __launch_bounds__(kFfnThreads, 4)
    GateAndPrepare(const __grid_constant__ GateParams params) {
  __shared__ uint32_t maxima[kPrepareWarps];
  const PrepareParams& prepare = params.prepare;
  const Team team{prepare.row_warps_log2};
  const int index = RowOf(team);
  const Route route = index < prepare.m ? params.routes[index] : Route{Route::kElsewhere, {}};
  const bool exists = route.row >= 0;
  WaitForPreviousKernel();
  // No sooner, or the second multiply would crowd onto the multiprocessors that the first left
  // free.
  LetNextKernelStart();
  if (exists) GateRow(params, team, route.row);
  __syncthreads();
  WithPreparer<InputCase{kCaseIndex}>(prepare, route.row, exists, [&](auto preparer) {
    const uint32_t largest = preparer.Largest(maxima);
    if (params.measures) {
      JoinCallScale(prepare, team, largest);
    } else if (exists) {
      preparer.Write(largest, route.group.matrix,
                     WriterFor<kForm>(prepare, route.group, route.row, team.rank()),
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

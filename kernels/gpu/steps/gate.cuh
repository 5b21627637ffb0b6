// From the float32 sums of a layer's first product to the bf16 input of its second.
#pragma once

#include "kernels/gating.h"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {

// Four results of a gating of the sigmoid form. In halves, `low` has the gates and `high` their
// ups. Otherwise each has two gates, each before its up.
BLOCKGEMM_DEVICE uint2 GateFour(const Gate& gate, bool halves, const float4& low,
                                const float4& high) {
  const float4 gates = halves ? low : float4{low.x, low.z, high.x, high.z};
  const float4 ups = halves ? high : float4{low.y, low.w, high.y, high.w};
  return {PackBf16x2(gate.OfSigmoidForm(gates.x, ups.x), gate.OfSigmoidForm(gates.y, ups.y)),
          PackBf16x2(gate.OfSigmoidForm(gates.z, ups.z), gate.OfSigmoidForm(gates.w, ups.w))};
}

// The same for plain SiLU. It may differ in the sign of a zero, or in how a value fails to be
// finite, and neither reaches the second product's result.
BLOCKGEMM_DEVICE uint2 SiluOfFour(const float4& gates, const float4& ups) {
  const auto gated = [](float gate, float up) { return gate * Sigmoid(gate) * up; };
  return {PackBf16x2(gated(gates.x, ups.x), gated(gates.y, ups.y)),
          PackBf16x2(gated(gates.z, ups.z), gated(gates.w, ups.w))};
}

// For the sigmoid form. A thread has the loads of kBatch runs of four results in flight.
template <int kBatch>
BLOCKGEMM_DEVICE void GateVectors(const Gate& gate, int rank, int threads, int runs,
                                  const float4* both, uint2* gated) {
  const int high_offset = gate.stride == 1 ? runs : 1;
#pragma unroll 1
  for (int first = rank; first < runs; first += kBatch * threads) {
    float4 lows[kBatch];
    float4 highs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float4* low = both + gate.GateIndex(min(first + i * threads, runs - 1));
      lows[i] = low[0];
      highs[i] = low[high_offset];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int run = first + i * threads;
      if (run < runs) gated[run] = GateFour(gate, gate.stride == 1, lows[i], highs[i]);
    }
  }
}

// The share of thread `rank`, out of `threads`, in a row of the first product.
template <int kBatch>
BLOCKGEMM_DEVICE void GateRow(const Gate& gate, int rank, int threads, int inner,
                              const float* product, int64_t row, uint16_t* gated) {
  const float* both = product + row * gate.operands() * inner;
  if (gate.form == Gate::Form::kSigmoid && inner % 4 == 0) {
    return GateVectors<kBatch>(gate, rank, threads, inner / 4,
                               reinterpret_cast<const float4*>(both),
                               reinterpret_cast<uint2*>(gated));
  }
#pragma unroll 1
  for (int i = rank; i < inner; i += threads) {
    const float value = gate(both[gate.GateIndex(i)], both[gate.UpIndex(i)]);
    gated[i] = static_cast<uint16_t>(PackBf16x2(value, 0.0F));
  }
}

}  // namespace blockgemm::gpu

// Stores a lane's outputs of a swapped tile: of each strip of 16 columns four adjacent ones, for
// two tokens that lie 8 apart. `first` indexes the first of them in Y, four_of(strip, half) gives
// them before C is added, and exists(strip, half) tells whether Y has them.
#pragma once

#include <algorithm>
#include <type_traits>

#include "kernels/gpu/steps/finish.cuh"

namespace blockgemm::gpu {

template <int kStrips, OutputCase kCase, typename Exists, typename FourOf>
BLOCKGEMM_DEVICE void StoreStrips(Output<kCase> /*output*/, const FinishParams& finish,
                                  int64_t first, Exists exists, FourOf four_of) {
  using Four = std::conditional_t<kCase == OutputCase::kF32, float4, uint2>;
  Four* const place = static_cast<Four*>(finish.y) + first / 4;
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const float4 y = four_of(i / 2, i % 2);
    Four stored;
    if constexpr (kCase == OutputCase::kF32) {
      stored = y;
    } else {
      stored = {PackOutputs<kCase>(y.x, y.y), PackOutputs<kCase>(y.z, y.w)};
    }
    if (exists(i / 2, i % 2)) (place + i % 2 * 2 * finish.n)[i / 2 * 4] = stored;
  }
}

// Y may be C, so the loads of a batch are written before its stores.
template <int kStrips, typename Exists, typename FourOf>
BLOCKGEMM_DEVICE void StoreStrips(Output<OutputCase::kWithC> /*output*/, const FinishParams& finish,
                                  int64_t first, Exists exists, FourOf four_of) {
  constexpr int kBatch = 2 * std::min(kStrips, 8);
  const uint32_t bytes = SizeOf(finish.y_type);
  const auto place = [&](auto* array, int i, int pair) {
    return Advance(array + first * bytes, i % 2 * 8 * finish.n + i / 2 * kWarpRows + pair * 2,
                   bytes);
  };
#pragma unroll
  for (int done = 0; done < 2 * kStrips; done += kBatch) {
    float2 c[kBatch][2];
#pragma unroll
    for (int i = done; i < done + kBatch; ++i) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        c[i - done][pair] = LoadPair(finish.y_type, exists(i / 2, i % 2),
                                     place(static_cast<const uint8_t*>(finish.c), i, pair));
      }
    }
#pragma unroll
    for (int i = done; i < done + kBatch; ++i) {
      const float4 y = four_of(i / 2, i % 2);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        StoreWithC(finish, exists(i / 2, i % 2), place(static_cast<uint8_t*>(finish.y), i, pair),
                   pair == 0 ? float2{y.x, y.y} : float2{y.z, y.w}, c[i - done][pair]);
      }
    }
  }
}

}  // namespace blockgemm::gpu

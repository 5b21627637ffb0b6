// Finish: the ordered sum over a K split, multipliers, alpha, bias, beta * C, and one rounding.
// Every tactic ends here, so tactics that sum alike give the same bits.
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/gpu/groups.cuh"
#include "kernels/gpu/params.h"
#include "kernels/gpu/readers.cuh"

namespace blockgemm::gpu {

// `load(part)` gives one part's sums. Loads go out in batches, as they may cross the chip.
template <typename Load>
BLOCKGEMM_DEVICE float4 SumParts(int parts, Load load) {
  constexpr int kBatch = 4;
  float4 total = {};
  for (int first = 0; first < parts; first += kBatch) {
    float4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = first + i < parts ? load(first + i) : float4{};
#pragma unroll
    for (const float4& part : batch) {
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
  return total;
}

// The two adjacent columns of Y that a lane owns.
struct ColumnPair {
  int first;
  float2 multipliers;  // With alpha and the decoder's gain.
  float2 bias;
};

BLOCKGEMM_DEVICE uint32_t Pack16x2(DType type, float low, float high) {
  return type == DType::kBf16 ? PackBf16x2(low, high) : PackF16x2(low, high);
}

BLOCKGEMM_DEVICE void StoreElement(const FinishParams& params, int64_t index, float value) {
  if (params.c != nullptr)
    value = fmaf(params.beta, LoadFloat(params.c_type, params.c, index), value);
  if (params.y_type == DType::kF32) {
    static_cast<float*>(params.y)[index] = value;
  } else {
    static_cast<uint16_t*>(params.y)[index] = Pack16x2(params.y_type, value, 0.0F);
  }
}

// kPlain is params.plain, hoisted so that the usual case is a short run of instructions. The row's
// and the column's multipliers are applied in turn: their product could be 0 * Inf.
template <bool kPlain>
BLOCKGEMM_DEVICE void FinishPair(const FinishParams& params, const ColumnPair& columns, int row,
                                 float row_multiplier, float first_sum, float second_sum) {
  const float first = fmaf(first_sum * row_multiplier, columns.multipliers.x, columns.bias.x);
  const float second = fmaf(second_sum * row_multiplier, columns.multipliers.y, columns.bias.y);
  const int64_t index = int64_t{row} * params.n + columns.first;
  if constexpr (kPlain) {
    *reinterpret_cast<uint32_t*>(static_cast<uint16_t*>(params.y) + index) =
        Pack16x2(params.y_type, first, second);
  } else {
    StoreElement(params, index, first);
    if (columns.first + 1 < params.n) StoreElement(params, index + 1, second);
  }
}

// A lane's four sums of one matrix instruction: two columns of tokens `token` and `token + 1`.
template <bool kPlain>
BLOCKGEMM_DEVICE void FinishQuad(const FinishParams& params, const ColumnPair& columns,
                                 const TokenTile& tile, int token, float2 row_multipliers,
                                 const float4& sums) {
  const int row = tile.first_row + token;
  const int tokens = columns.first < params.n ? tile.tokens : 0;
  if (token < tokens) FinishPair<kPlain>(params, columns, row, row_multipliers.x, sums.x, sums.z);
  if (token + 1 < tokens) {
    FinishPair<kPlain>(params, columns, row + 1, row_multipliers.y, sums.y, sums.w);
  }
}

}  // namespace blockgemm::gpu

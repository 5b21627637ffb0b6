// Where prepare puts X, so that its order of k is that of the weights' fragments.
//
// Within a tile of 128 k, chunk 4t + j holds k = 32t + 8j to 32t + 8j + 7: the j-th eight values of
// the lanes with index t. A chunk becomes four bf16 words, word i holding values i and i + 4, or
// two E4M3 words, word i holding values 4i to 4i + 3.
//
//   rows:   [token][k tile][j][t][i]   A lane loads its chunk as one vector.
//   tiles:  [token tile][k tile][i / 2][token][i % 2][j][t]
//           wgmma's B operand as it lies in shared memory, so that one bulk copy moves it. The
//           16-byte units of a token's 128 bytes are swizzled by the token's low three bits.
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/gpu/params.h"
#include "kernels/gpu/tiles.h"

namespace blockgemm::gpu {

inline constexpr int kTileChunks = kTileK / kChunkK;

BLOCKGEMM_DEVICE uint32_t Bf16Word(const float (&values)[kChunkK], int i) {
  return PackBf16x2(values[i], values[i + 4]);
}

class RowWriter {
 public:
  BLOCKGEMM_DEVICE RowWriter(const Operands& operands, int k_tiles, int64_t row)
      : values_(operands.values + row * Bf16RowPitch(k_tiles)),
        scales_(operands.block_scales == nullptr ? nullptr
                                                 : operands.block_scales + row * k_tiles) {}

  BLOCKGEMM_DEVICE void Write(int chunk, const float (&values)[kChunkK], float scale) const {
    const int place = (chunk & ~15) | (chunk & 3) << 2 | (chunk >> 2 & 3);
    reinterpret_cast<uint4*>(values_)[place] = {Bf16Word(values, 0), Bf16Word(values, 1),
                                                Bf16Word(values, 2), Bf16Word(values, 3)};
    if (scales_ != nullptr && (chunk & 15) == 0) scales_[chunk >> 4] = scale;
  }

 private:
  uint8_t* values_;
  float* scales_;
};

template <Unit kUnit>
class TileWriter {
 public:
  BLOCKGEMM_DEVICE TileWriter(const Operands& operands, int k_tiles, int tile_tokens, int64_t tile,
                              int token)
      : tile_tokens_(tile_tokens), swizzle_(token & 7) {
    const int64_t first = tile * k_tiles * tile_tokens;
    values_ = operands.values + (first * SizeOf(kUnit) + token) * 128;
    scales_ = operands.block_scales == nullptr ? nullptr : operands.block_scales + first + token;
  }

  BLOCKGEMM_DEVICE void Write(int chunk, const float (&values)[kChunkK], float scale) const {
    const int k_tile = chunk >> 4;
#pragma unroll
    for (int i = 0; i < 2 * SizeOf(kUnit); ++i) {
      const int line = (k_tile * SizeOf(kUnit) + i / 2) * tile_tokens_;
      const int unit = (i % 2 * 4 + (chunk & 3)) ^ swizzle_;
      reinterpret_cast<uint32_t*>(values_)[(line * 8 + unit) * 4 + (chunk >> 2 & 3)] =
          kUnit == Unit::kBf16 ? Bf16Word(values, i) : PackE4M3x4(values + i % 2 * 4);
    }
    if (scales_ != nullptr && (chunk & 15) == 0) scales_[k_tile * tile_tokens_] = scale;
  }

 private:
  int tile_tokens_;
  int swizzle_;
  uint8_t* values_;
  float* scales_;
};

}  // namespace blockgemm::gpu

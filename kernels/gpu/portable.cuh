// The portable multiply: every format on bf16 tensor cores.
//
// Weights are the 16-row operand of the instruction and tokens the 8-wide one, so a small M wastes
// little. A warp loads its fragments straight from global memory into registers, a few tiles ahead;
// no two warps need the same weights, so shared memory would only add a hop. X comes through L1.
// The block's warps stand side by side along N and split K, part p taking every k_split-th tile.
//
// Fused, the block first prepares its own tokens into shared memory. Every block repeats that work,
// which for a few short rows is cheaper than a second launch.
#pragma once

#include <utility>

#include "kernels/gpu/decoders.cuh"
#include "kernels/gpu/entry_points.h"
#include "kernels/gpu/finish.cuh"
#include "kernels/gpu/groups.cuh"
#include "kernels/gpu/prepare.cuh"

namespace blockgemm::gpu {

template <Packing kPacking, int kTileIndex>
class PortableWarp {
  static constexpr PortableTile kTile = kPortableTiles[kTileIndex];
  static constexpr int kWarpTileRows = kTile.warp_rows();

 public:
  BLOCKGEMM_DEVICE PortableWarp(const MultiplyParams& params, const TokenTile& tile, int row_tile)
      : params_(params), tile_(tile), warp_(Warp()), part_(warp_ & (params.k_split - 1)) {
    const int first_row =
        ((row_tile * kPortableWarps + warp_) >> (__ffs(params.k_split) - 1)) * kWarpTileRows;
    // A warp past the last row works on the last block, and stores nothing.
    const int row_block = min(first_row / kBlockRows, params.row_blocks - 1);
    blocks_ = params.blocks + (int64_t{tile.matrix} * params.row_blocks + row_block) * k_tiles() *
                                  Weights::kBlockBytes;
    warp_in_block_ = first_row % kBlockRows / kWarpRows;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) Request(i, part_ + i * params.k_split);
#pragma unroll
    for (int r = 0; r < kTile.warp_tiles; ++r)
      LoadColumns(r, first_row + r * kWarpRows + Lane() / 4 * 2);
  }

  // `operands` starts at the tile's first token.
  BLOCKGEMM_DEVICE void Multiply(const Operands& operands) {
#pragma unroll
    for (int octet = 0; octet < kTile.octets; ++octet) {
      row_multipliers_[octet] = {operands.multipliers[Token(octet, Lane() % 4 * 2)],
                                 operands.multipliers[Token(octet, Lane() % 4 * 2 + 1)]};
    }
    for (int first = part_; first < k_tiles(); first += kAhead * params_.k_split) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int k_tile = first + i * params_.k_split;
        if (k_tile >= k_tiles()) break;
        MultiplyTile(ahead_[i], operands, k_tile);
        Request(i, k_tile + kAhead * params_.k_split);
      }
    }
  }

  BLOCKGEMM_DEVICE void Finish(float4* partial_sums) const {
    constexpr int kQuads = kTile.warp_tiles * kTile.octets;
    const auto place = [&](int warp, int quad) { return (warp * kQuads + quad) * kLanes + Lane(); };
    const bool split = params_.k_split > 1;
    if (split) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) partial_sums[place(warp_, quad)] = Quad(quad);
      __syncthreads();
    }
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      if ((quad & (params_.k_split - 1)) != part_) continue;
      const float4 sums = !split ? Quad(quad) : SumParts(params_.k_split, [&](int part) {
        return partial_sums[place(warp_ - part_ + part, quad)];
      });
      const int octet = quad % kTile.octets;
      const int token = octet * 8 + Lane() % 4 * 2;
      ColumnPair columns = columns_[quad / kTile.octets];
      const float gain = params_.finish.alpha * Decoder<kPacking>::kBf16Gain;
      columns.multipliers = {columns.multipliers.x * gain, columns.multipliers.y * gain};
      if (params_.finish.plain) {
        FinishQuad<true>(params_.finish, columns, tile_, token, row_multipliers_[octet], sums);
      } else {
        FinishQuad<false>(params_.finish, columns, tile_, token, row_multipliers_[octet], sums);
      }
    }
  }

 private:
  using Weights = Fragment<kPacking>;
  using Sums = float[kTile.warp_tiles][kTile.octets][4];
  // Eight 16-byte loads in flight for each lane.
  static constexpr int kAhead = 8 / (Weights::kPieces * kTile.warp_tiles);

  BLOCKGEMM_DEVICE int k_tiles() const { return params_.prepare.k_tiles; }

  // Lanes without a token of their own repeat the last one.
  BLOCKGEMM_DEVICE int Token(int octet, int index) const {
    return min(octet * 8 + index, tile_.tokens - 1);
  }

  BLOCKGEMM_DEVICE float4 Quad(int quad) const {
    const float(&sums)[4] = sums_[quad / kTile.octets][quad % kTile.octets];
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  BLOCKGEMM_DEVICE void Request(int slot, int k_tile) {
    if (k_tile >= k_tiles()) return;
#pragma unroll
    for (int r = 0; r < kTile.warp_tiles; ++r) {
      ahead_[slot][r].Read(blocks_ + k_tile * Weights::kBlockBytes, warp_in_block_ + r,
                           [](const uint8_t* address) { return LoadStreaming(address); });
    }
  }

  // Early, because these are as cold as the weights.
  BLOCKGEMM_DEVICE void LoadColumns(int r, int column) {
    const FinishParams& finish = params_.finish;
    const int64_t first = int64_t{tile_.matrix} * finish.n + min(column, finish.n - 1);
    const int64_t second = first + (column + 1 < finish.n);
    columns_[r] = {
        column, {finish.column_multipliers[first], finish.column_multipliers[second]}, {}};
    if (finish.bias != nullptr) columns_[r].bias = {finish.bias[first], finish.bias[second]};
  }

  BLOCKGEMM_DEVICE void MultiplyTile(const Weights (&weights)[kTile.warp_tiles],
                                     const Operands& operands, int k_tile) {
    if constexpr (!Weights::kFloatScale) {
      Accumulate(weights, operands, k_tile, sums_);
    } else {
      Sums unscaled = {};
      Accumulate(weights, operands, k_tile, unscaled);
#pragma unroll
      for (int octet = 0; octet < kTile.octets; ++octet) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int token = Token(octet, Lane() % 4 * 2 + i % 2);
          const float scale =
              operands.block_scales[token * k_tiles() + k_tile] * weights[0].FloatScale();
#pragma unroll
          for (int r = 0; r < kTile.warp_tiles; ++r) {
            sums_[r][octet][i] = fmaf(unscaled[r][octet][i], scale, sums_[r][octet][i]);
          }
        }
      }
    }
  }

  BLOCKGEMM_DEVICE void Accumulate(const Weights (&weights)[kTile.warp_tiles],
                                   const Operands& operands, int k_tile, Sums& sums) const {
    const Decoder<kPacking> decoder{params_.element};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint4 x[kTile.octets];
#pragma unroll
      for (int octet = 0; octet < kTile.octets; ++octet) {
        const uint8_t* row = operands.values + Token(octet, Lane() / 4) * Bf16RowPitch(k_tiles());
        x[octet] = reinterpret_cast<const uint4*>(row)[k_tile * kTileChunks + j * 4 + Lane() % 4];
      }
#pragma unroll
      for (int r = 0; r < kTile.warp_tiles; ++r) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t a[4] = {
              decoder.Bf16(weights[r], 0, j, i), decoder.Bf16(weights[r], 1, j, i),
              decoder.Bf16(weights[r], 0, j, i + 1), decoder.Bf16(weights[r], 1, j, i + 1)};
#pragma unroll
          for (int octet = 0; octet < kTile.octets; ++octet) {
            const uint4& b = x[octet];
            MmaBf16(sums[r][octet], a, i == 0 ? b.x : b.z, i == 0 ? b.y : b.w);
          }
        }
      }
    }
  }

  const MultiplyParams& params_;
  TokenTile tile_;
  int warp_;
  int part_;
  int warp_in_block_;
  const uint8_t* blocks_;
  Weights ahead_[kAhead][kTile.warp_tiles];
  ColumnPair columns_[kTile.warp_tiles];
  float2 row_multipliers_[kTile.octets];
  Sums sums_ = {};
};

template <bool kFloatScale>
BLOCKGEMM_DEVICE Operands PrepareInShared(const PrepareParams& params, const TokenTile& tile,
                                          uint8_t* shared) {
  __shared__ uint32_t warp_maxima[kPortableWarps];
  __shared__ float multipliers[kPortableWarps];
  uint8_t* const scales = shared + params.groups.tile_tokens * Bf16RowPitch(params.k_tiles);
  const Operands operands{shared, kFloatScale ? reinterpret_cast<float*>(scales) : nullptr,
                          multipliers};
  const Team team(params.row_warps_log2);
  const int token = team.index();
  const RowJob job{tile.first_row + token, tile.matrix, token < tile.tokens, 0, 1,
                   multipliers + token};
  PrepareRow(params, team, job, RowWriter(operands, params.k_tiles, token), warp_maxima);
  __syncthreads();
  return operands;
}

// The grid is [token tile, row tile], tokens fastest, so that blocks that share weights run
// together.
template <Packing kPacking, int kTileIndex>
__global__ void __launch_bounds__(kPortableWarps* kLanes,
                                  kPortableTiles[kTileIndex].octets > 2 ? 1 : 2)
    Portable(const __grid_constant__ MultiplyParams params) {
  extern __shared__ __align__(16) uint8_t portable_shared[];
  constexpr PortableTile kTile = kPortableTiles[kTileIndex];
  const PrepareParams& prepare = params.prepare;
  const TokenTile tile = FindTokenTile(prepare.groups, blockIdx.x);
  const int row_tile = blockIdx.z * gridDim.y + blockIdx.y;
  if (tile.tokens <= 0 || row_tile >= params.row_tiles) return;

  PortableWarp<kPacking, kTileIndex> warp(params, tile, row_tile);
  if constexpr (kTile.fused) {
    warp.Multiply(PrepareInShared<Fragment<kPacking>::kFloatScale>(
        prepare, tile, portable_shared + kTile.partial_sum_bytes()));
  } else {
    WaitForPreviousKernel();
    const int64_t first = tile.first_row;
    warp.Multiply({prepare.operands.values + first * Bf16RowPitch(prepare.k_tiles),
                   prepare.operands.block_scales + first * prepare.k_tiles,
                   prepare.operands.multipliers + first});
  }
  warp.Finish(reinterpret_cast<float4*>(portable_shared));
}

template <Packing kPacking>
const void* PortableKernel(int tile) {
  return [tile]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{reinterpret_cast<const void*>(Portable<kPacking, kIndex>)...}[tile];
  }
  (std::make_index_sequence<kPortableTiles.size()>());
}

}  // namespace blockgemm::gpu

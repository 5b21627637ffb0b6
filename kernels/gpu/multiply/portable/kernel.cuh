// The portable multiply: every format on bf16 tensor cores.
//
// Weights are the 16-row operand of the instruction and tokens the 8-wide one, so a small M wastes
// little. A warp loads its fragments straight from global memory into registers, a few tiles ahead;
// no two warps need the same weights, so shared memory would only add a hop. X comes through L1.
// The block's warps stand side by side along N and split K, part p taking every parts-th tile.
//
// Fused, the block first prepares its own tokens into shared memory. Every block repeats that work,
// which for a few short rows is cheaper than a second launch.
#pragma once

#include <utility>

#include "kernels/gpu/multiply/portable/plain.cuh"
#include "kernels/gpu/multiply/portable/tiles.h"
#include "kernels/gpu/steps/finish.cuh"
#include "kernels/gpu/steps/groups.cuh"
#include "kernels/gpu/steps/multiply_tile.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {

template <Packing kPacking, int kTileIndex>
class PortableWarp {
  static constexpr PortableTile kTile = kPortableTiles[kTileIndex];
  static constexpr int kWarpTileRows = kTile.warp_rows();

 public:
  // Starts the first loads. Those past the end of K repeat the last tile, which spares branches.
  BLOCKGEMM_DEVICE PortableWarp(const MultiplyParams& params, const TokenTile& tile, int row_tile)
      : params_(params), tile_(tile), part_(Wave() & (parts() - 1)) {
    const uint32_t first_row =
        ((row_tile * kTile.warps + MmaWarp(params_.k_split_log2)) >> params.k_split_log2) *
        kWarpTileRows;
    // A warp past the last row works on the last block, and stores nothing.
    const int row_block = min(first_row / kBlockRows, params.row_blocks - 1);
    blocks_ = params.blocks +
              int64_t{tile.matrix * params.row_blocks + row_block} * params.block_row_bytes;
    warp_in_block_ = first_row % kBlockRows / kWarpRows;
    first_row_ = row_block * kBlockRows + first_row % kBlockRows;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) Request(i, min(part_ + i * parts(), k_tiles() - 1));
      // Early, because these are as cold as the weights.
#pragma unroll
    for (int r = 0; r < kTile.warp_tiles; ++r)
      columns_[r] = LoadColumns(params.finish, tile, first_row + r * kWarpRows + MmaLane() / 4 * 2);
  }

  // `operands` starts at the tile's first token.
  BLOCKGEMM_DEVICE void Multiply(const Operands& operands) {
#pragma unroll
    for (int octet = 0; octet < kTile.octets; ++octet) {
      const uint8_t* row = operands.values + Token(octet, MmaToken()) * Bf16RowPitch(k_tiles());
      x_[octet] = reinterpret_cast<const uint4*>(row) + MmaLane() % 4;
      row_multipliers_[octet] = {operands.multipliers[Token(octet, MmaLane() % 4 * 2)],
                                 operands.multipliers[Token(octet, MmaLane() % 4 * 2 + 1)]};
    }
    // Without a condition of its own this loop merges with the next, which then is not unrolled.
#pragma unroll 1
    for (int k_tile = part_; k_tile < k_tiles();) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i, k_tile += parts()) {
        if (i > 0 && k_tile >= k_tiles()) return;
        MultiplyTile(
            Decoder<kPacking>{params_.element}, ahead_[i], sums_,
            [&](int octet, int j) { return (x_[octet] + k_tile * kTileChunks)[j * 4]; },
            [&](int octet, int second) {
              return operands
                  .block_scales[Token(octet, MmaLane() % 4 * 2 + second) * k_tiles() + k_tile];
            });
        if (const int later = k_tile + kAhead * parts(); later < k_tiles()) Request(i, later);
      }
    }
  }

  // The parts take the octets of tokens in turn, each adding up its own from all parts.
  BLOCKGEMM_DEVICE void Finish(float4* partial_sums) const {
    constexpr int kWarpSums = kTile.warp_tiles * kTile.octets * kLanes;
    float4* const own = partial_sums + MmaWarp(params_.k_split_log2) * kWarpSums + MmaLane();
#pragma unroll
    for (int quad = 0; quad < kTile.warp_tiles * kTile.octets; ++quad) {
      const float(&sums)[4] = sums_[quad / kTile.octets][quad % kTile.octets];
      own[quad * kLanes] = {sums[0], sums[1], sums[2], sums[3]};
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kTile.warp_tiles; ++r) {
      WithFinisher(
          params_.finish, tile_, columns_[r], Decoder<kPacking>::kBf16Gain, [&](auto finisher) {
#pragma unroll
            for (int octet = 0; octet < kTile.octets; ++octet) {
              if ((octet & (parts() - 1)) != part_) continue;
              const float4* first = own + (r * kTile.octets + octet) * kLanes - part_ * kWarpSums;
              finisher.Octet(octet, row_multipliers_[octet], SumParts(first, kWarpSums, parts()));
            }
          });
    }
  }

 private:
  using Weights = Fragment<kPacking>;
  static constexpr int kAhead = CeilDiv(kTile.loads_ahead, Weights::kPieces* kTile.warp_tiles);

  BLOCKGEMM_DEVICE int k_tiles() const { return params_.prepare.k_tiles; }
  BLOCKGEMM_DEVICE int parts() const { return 1 << params_.k_split_log2; }

  // Lanes without a token of their own repeat the last one.
  BLOCKGEMM_DEVICE int Token(int octet, int index) const {
    return min(octet * 8 + index, tile_.tokens - 1);
  }

  BLOCKGEMM_DEVICE void Request(int slot, int k_tile) {
#pragma unroll
    for (int r = 0; r < kTile.warp_tiles; ++r) {
      if constexpr (IsPlain(kPacking)) {
        ReadPlain(params_, first_row_ + r * kWarpRows, k_tile, ahead_[slot][r]);
      } else {
        ahead_[slot][r].Read(
            blocks_ + static_cast<uint32_t>(k_tile * LayoutIn<kPacking>(params_).bytes()),
            Weights::PlaceIn(params_, warp_in_block_ + r),
            [](const uint8_t* address) { return LoadStreaming(address); });
      }
    }
  }

  const MultiplyParams& params_;
  TokenTile tile_;
  int part_;
  int warp_in_block_;
  int first_row_;
  const uint8_t* blocks_;
  const uint4* x_[kTile.octets];
  Weights ahead_[kAhead][kTile.warp_tiles];
  ColumnPair columns_[kTile.warp_tiles];
  float2 row_multipliers_[kTile.octets];
  float sums_[kTile.warp_tiles][kTile.octets][4] = {};
};

// X is requested before the weights: loads return in order, and it is the one that is needed first.
template <Packing kPacking, int kTileIndex, InputCase kCase>
BLOCKGEMM_DEVICE void RunFused(const MultiplyParams& params, const TokenTile& tile, int row_tile,
                               uint8_t* shared) {
  constexpr PortableTile kTile = kPortableTiles[kTileIndex];
  __shared__ uint32_t warp_maxima[kTile.warps];
  __shared__ float multipliers[kTile.warps];
  const PrepareParams& prepare = params.prepare;
  uint8_t* const values = shared + kTile.partial_sum_bytes();
  uint8_t* const scales =
      values + prepare.groups.tile_tokens.value() * Bf16RowPitch(prepare.k_tiles);
  const Operands operands{
      values, Fragment<kPacking>::kFloatScale ? reinterpret_cast<float*>(scales) : nullptr,
      multipliers, Fragment<kPacking>::kSwizzled};
  const Team team{prepare.row_warps_log2};
  const int token = team.index();
  const auto finish_preparing = [&](auto preparer) {
    const RowWriter writer(operands, prepare.k_tiles, token, team.rank());
    const RowScaler scaler = preparer.Scaler(tile.matrix);
    const uint32_t largest = preparer.Largest(warp_maxima);
    preparer.Write(largest, scaler, writer, multipliers + token);
  };
  const auto multiply = [&](PortableWarp<kPacking, kTileIndex>& warp) {
    __syncthreads();
    warp.Multiply(operands);
    warp.Finish(reinterpret_cast<float4*>(shared));
  };
  if constexpr (kCase == InputCase::kGeneral) {
    PortableWarp<kPacking, kTileIndex> warp(params, tile, row_tile);
    WithPreparer<kCase, kTile.held_chunks>(prepare, prepare.x, tile.first_row + token,
                                           token < tile.tokens, finish_preparing);
    multiply(warp);
  } else {
    WithPreparer<kCase, kTile.held_chunks>(
        prepare, prepare.x, tile.first_row + token, token < tile.tokens, [&](auto preparer) {
          PortableWarp<kPacking, kTileIndex> warp(params, tile, row_tile);
          finish_preparing(preparer);
          multiply(warp);
        });
  }
}

// The grid is [token tile, row tile], tokens fastest, so that blocks that share weights run
// together.
template <Packing kPacking, int kTileIndex, int kCaseIndex>
__global__ void __launch_bounds__(kPortableTiles[kTileIndex].warps* kLanes,
                                  kPortableTiles[kTileIndex].blocks_per_multiprocessor())
    Portable(const __grid_constant__ MultiplyParams params) {
  const PrepareParams& prepare = params.prepare;
  AwaitTiles(params);
  const TokenTile tile = FindTokenTile(prepare.groups, blockIdx.x);
  const int row_tile = blockIdx.z * gridDim.y + blockIdx.y;
  if (tile.tokens <= 0 || row_tile >= params.row_tiles) return;

  if constexpr (kPortableTiles[kTileIndex].fused()) {
    RunFused<kPacking, kTileIndex, InputCase{kCaseIndex}>(params, tile, row_tile, DynamicShared());
  } else {
    PortableWarp<kPacking, kTileIndex> warp(params, tile, row_tile);
    const int64_t first = tile.first_row;
    const Operands operands{prepare.operands.values + first * Bf16RowPitch(prepare.k_tiles),
                            prepare.operands.block_scales + first * prepare.k_tiles,
                            prepare.operands.multipliers + first};
    WaitForPreviousKernel();
    warp.Multiply(operands);
    warp.Finish(reinterpret_cast<float4*>(DynamicShared()));
  }
}

template <Packing kPacking, int kTileIndex, int kCaseIndex>
const void* PortableKernelFor() {
  constexpr InputCase kCompiled = kPortableTiles[kTileIndex].fused()
                                      ? FusedCase(kPacking, InputCase{kCaseIndex})
                                      : InputCase::kGeneral;
  return Handle(Portable<kPacking, kTileIndex, static_cast<int>(kCompiled)>);
}

template <Packing kPacking>
const void* PortableKernel(int tile, InputCase input_case) {
  static const auto kernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{PortableKernelFor<kPacking, kIndex / kInputCases, kIndex % kInputCases>()...};
  }
  (std::make_index_sequence<kPortableTiles.size() * kInputCases>());
  return kernels[tile * kInputCases + static_cast<int>(input_case)];
}

}  // namespace blockgemm::gpu

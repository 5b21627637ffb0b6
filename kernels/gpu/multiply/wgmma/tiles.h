// The tiles that the wgmma kernel is compiled for, and the resources that follow from them.
#pragma once

#include <array>

#include "kernels/gpu/steps/params.h"

namespace blockgemm::gpu {

inline constexpr int kWarpgroup = 128;
inline constexpr int kMaxStages = 8;

// What one block of the wgmma kernel computes.
struct WgmmaTile {
  int row_groups;  // Of 64 rows.
  int depth = 1;   // Warpgroups that share rows and split K.
  int tokens;
  int chunks = 1;  // Instructions side by side that cover the width.
  // A warpgroup takes 64 rows and all tokens, or, swapped, 64 tokens and all rows.
  bool swapped = false;
  bool fused = false;  // The block prepares its own tokens, and keeps them in shared memory.

  BLOCKGEMM_HOST_DEVICE constexpr int rows() const { return row_groups * kBlockRows; }
  BLOCKGEMM_HOST_DEVICE constexpr int width() const { return swapped ? rows() : tokens; }
  BLOCKGEMM_HOST_DEVICE constexpr int blocks() const { return row_groups * depth; }
  BLOCKGEMM_HOST_DEVICE constexpr int consumers() const {
    return swapped ? tokens / kBlockRows : blocks();
  }
  BLOCKGEMM_HOST_DEVICE constexpr int own_tokens() const { return swapped ? kBlockRows : tokens; }
  BLOCKGEMM_HOST_DEVICE constexpr int own_rows() const { return swapped ? rows() : kBlockRows; }
  // Chunks only save registers for promoting, and each reads A again. Sums that are never promoted
  // do without, and so does plain FP8 while it has the registers.
  BLOCKGEMM_HOST_DEVICE constexpr WgmmaTile For(Packing packing, Unit unit) const {
    WgmmaTile tile = *this;
    const bool promotes = unit == Unit::kE4M3 || LayoutOf(packing).float_scale;
    if (!promotes || (packing == Packing::kFp8 && tokens <= 192)) tile.chunks = 1;
    return tile;
  }
  // With so few tokens, reading the weights is the limit.
  BLOCKGEMM_HOST_DEVICE constexpr bool streams() const { return tokens <= 64; }
  // Warpgroups that split K can go on to another tile only if their sums fit beside the ring.
  BLOCKGEMM_HOST_DEVICE constexpr bool may_persist() const { return depth == 1 || tokens <= 32; }
  // Sharing the wide operand with a second block pays only when it is very wide.
  BLOCKGEMM_HOST_DEVICE constexpr bool pairs() const { return width() > (swapped ? 64 : 128); }
  // Large accumulators need the registers of a whole producer warpgroup; otherwise two warps do.
  BLOCKGEMM_HOST_DEVICE constexpr bool borrows_registers() const {
    return width() >= (consumers() == 4 ? 64 : 128);
  }
  BLOCKGEMM_HOST_DEVICE constexpr int threads() const {
    return consumers() * kWarpgroup + (borrows_registers() ? kWarpgroup : 2 * kLanes);
  }
};

inline constexpr std::array<WgmmaTile, 31> kWgmmaTiles = {{
    // Few tokens, where reading the weights sets the pace.
    {.row_groups = 1, .depth = 4, .tokens = 8},
    {.row_groups = 2, .depth = 2, .tokens = 8},
    {.row_groups = 1, .depth = 2, .tokens = 16},
    {.row_groups = 1, .depth = 4, .tokens = 16},
    {.row_groups = 3, .tokens = 16},
    {.row_groups = 4, .tokens = 16},
    {.row_groups = 1, .depth = 2, .tokens = 32},
    {.row_groups = 1, .depth = 4, .tokens = 32},
    {.row_groups = 2, .depth = 2, .tokens = 32},
    {.row_groups = 1, .depth = 2, .tokens = 48},
    {.row_groups = 3, .tokens = 48},
    {.row_groups = 1, .depth = 2, .tokens = 64},
    {.row_groups = 2, .tokens = 64},
    {.row_groups = 3, .tokens = 64},
    {.row_groups = 4, .tokens = 64},
    // Many tokens, where the tensor cores do.
    {.row_groups = 1, .depth = 2, .tokens = 96},
    {.row_groups = 2, .tokens = 96},
    {.row_groups = 1, .depth = 2, .tokens = 128},
    {.row_groups = 2, .tokens = 128},
    {.row_groups = 2, .tokens = 160, .chunks = 2},
    {.row_groups = 2, .tokens = 192, .chunks = 2},
    {.row_groups = 2, .tokens = 224, .chunks = 2},
    {.row_groups = 2, .tokens = 256, .chunks = 2},
    {.row_groups = 1, .tokens = 128, .swapped = true},
    {.row_groups = 2, .tokens = 128, .swapped = true},
    {.row_groups = 4, .tokens = 128, .chunks = 2, .swapped = true},
    // A few tokens in one launch.
    {.row_groups = 1, .depth = 4, .tokens = 8, .fused = true},
    {.row_groups = 2, .depth = 2, .tokens = 8, .fused = true},
    {.row_groups = 4, .tokens = 8, .fused = true},
    {.row_groups = 3, .tokens = 8, .fused = true},
    {.row_groups = 1, .depth = 2, .tokens = 8, .fused = true},
}};

constexpr bool IsCompiled(const WgmmaTile& tile, Packing packing, Unit unit) {
  if (IsPlain(packing)) return false;
  if (tile.swapped) return unit == Unit::kE4M3 && LayoutOf(packing).float_scale;
  if (unit == Unit::kE4M3) return HasE4M3Decoder(packing);
  // bf16 fragments and a second set of sums do not both fit in registers at the larger sizes.
  const int most_tokens = tile.consumers() > 2 ? 32 : tile.borrows_registers() ? 128 : 64;
  return packing != Packing::kFp8Block || tile.tokens <= most_tokens;
}

// Shared memory of a wgmma block, in bytes:
//
//   [barriers][factors of each warpgroup, twice][stage][stage]...
//   stage = [X, `depth` tiles][blocks, row_groups * depth][X's block scales]
//
// Swapped, the blocks' codes lie end to end, and 16 bytes for each chunk's scale come last. Fused,
// a stage has only blocks.
struct WgmmaShared {
  static constexpr int kSumsBarrier = 3 * kMaxStages * 8;
  static constexpr int kBarrierBytes = kSumsBarrier + 16;
  static constexpr int kSwizzlePeriod = 1024;  // X must start on a multiple of this.

  BLOCKGEMM_HOST_DEVICE constexpr WgmmaShared(const WgmmaTile& tile, Packing packing, Unit unit)
      : factor_bytes((tile.own_tokens() + 2 * tile.own_rows()) * 4),
        first_stage(Align(kBarrierBytes + tile.consumers() * 2 * factor_bytes)),
        x_tile_bytes(tile.fused ? 0 : tile.tokens * kTileK * SizeOf(unit)),
        x_scale_bytes(LayoutOf(packing).float_scale && !tile.fused ? tile.tokens * 4 : 0),
        block_bytes(tile.swapped ? LayoutOf(packing).code_bytes() : LayoutOf(packing).bytes()),
        blocks(tile.depth * x_tile_bytes),
        x_scales(blocks + tile.blocks() * block_bytes),
        weight_scales(x_scales + tile.depth * x_scale_bytes),
        stage_bytes(Align(weight_scales + (tile.swapped ? tile.chunks * 16 : 0))) {}

  BLOCKGEMM_HOST_DEVICE static constexpr int Align(int bytes) {
    return CeilDiv(bytes, kSwizzlePeriod) * kSwizzlePeriod;
  }

  int factor_bytes;
  int first_stage;
  int x_tile_bytes;
  int x_scale_bytes;
  int block_bytes;
  // Within a stage:
  int blocks;
  int x_scales;
  int weight_scales;
  int stage_bytes;
};

// What a fused wgmma block keeps behind its stages, in bytes:
//
//   [a maximum for each warp][8 multipliers][8 block scales for each tile of K][values][slack]
//
// In an unsorted layer there is one token, and its gated row follows.
struct ResidentShared {
  static constexpr int kMultipliers = 16 * 4;
  static constexpr int kBlockScales = 128;
  // wgmma reads eight tokens, however few there are, and memcheck takes them for one run of bytes.
  static constexpr int kSlack = 256;

  BLOCKGEMM_HOST_DEVICE static constexpr int Values(int k_tiles, Packing packing) {
    return kBlockScales + (LayoutOf(packing).float_scale ? k_tiles * 8 * 4 : 0);
  }
  BLOCKGEMM_HOST_DEVICE static constexpr int64_t Bytes(int k_tiles, Packing packing, Unit unit,
                                                       int tokens) {
    return Values(k_tiles, packing) + int64_t{tokens} * k_tiles * kTileK * SizeOf(unit) + kSlack;
  }
  static constexpr int GatedBytes(int k_tiles) { return k_tiles * kTileK * 2; }
};

}  // namespace blockgemm::gpu

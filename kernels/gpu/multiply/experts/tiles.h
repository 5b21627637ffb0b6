// The tiles that the experts kernel is compiled for, its shared memory and its parameters.
#pragma once

#include <array>

#include "kernels/gating.h"
#include "kernels/gpu/multiply/wgmma/tiles.h"

namespace blockgemm::gpu {

struct ExpertTile {
  int blocks;            // Of 64 rows of the weight.
  int tokens;            // At most.
  int step;              // A tile costs as much as its tokens, rounded up to a multiple of this.
  bool swapped = false;  // Tokens are the 64-row operand. Only FP8 weights can be the other.
  int resident = 1;      // Thread blocks to a multiprocessor.

  BLOCKGEMM_HOST_DEVICE constexpr int rows() const { return blocks * kBlockRows; }
  BLOCKGEMM_HOST_DEVICE constexpr int consumers() const { return swapped ? 2 : blocks; }
  BLOCKGEMM_HOST_DEVICE constexpr int threads() const { return (consumers() + 1) * kWarpgroup; }
  // What a consumer thread swaps at once with one of another warpgroup.
  BLOCKGEMM_HOST_DEVICE constexpr int traded_bytes() const { return swapped ? 4 : 16; }

  // As the wgmma kernel's loop knows it, when it has `width` tokens.
  BLOCKGEMM_HOST_DEVICE constexpr WgmmaTile AtWidth(int width) const {
    return {.row_groups = blocks, .tokens = width, .chunks = swapped ? 2 : 1, .swapped = swapped};
  }
};

inline constexpr std::array<ExpertTile, 5> kExpertTiles = {{
    {.blocks = 4, .tokens = 128, .step = 64, .swapped = true},
    {.blocks = 2, .tokens = 32, .step = 16, .resident = 2},
    {.blocks = 4, .tokens = 64, .step = 16},
    {.blocks = 4, .tokens = 96, .step = 16},
    {.blocks = 2, .tokens = 176, .step = 16},  // The most whose sums fit the registers twice.
}};

constexpr bool IsCompiled(const ExpertTile& tile, Packing packing, Unit unit) {
  if (LayoutOf(packing).swizzled) return tile.swapped && unit == Unit::kE4M3;
  if (tile.swapped) return false;
  if (unit == Unit::kBf16) return IsSpread(packing) || IsInt4(packing);
  // Promoting takes a second set of sums, and four consumers have few registers each.
  return packing == Packing::kLiftedMxfp4 && (tile.consumers() <= 2 || tile.tokens <= 64);
}

// Shared memory of a block, in bytes:
//
//   [barriers][slots][exchange][stage][stage]...[staged outputs]
struct ExpertShared {
  static constexpr int kSlots = 3;
  static constexpr int kSlotBarriers = 2 * kMaxStages * 8;
  static constexpr int kFirstSlot = 256;
  // The spare 32 bytes put the four tokens that half a warp writes into different banks.
  static constexpr int kStagedPitch = 256 * 2 + 32;
  static constexpr int kStagedBytes = 128 * kStagedPitch;

  BLOCKGEMM_HOST_DEVICE constexpr ExpertShared(const ExpertTile& tile, Packing packing, Unit unit)
      : slot_bytes(32 + (tile.tokens + 2 * tile.rows()) * 4),
        exchange(kFirstSlot + kSlots * slot_bytes),
        ring(tile.AtWidth(tile.tokens), packing, unit) {
    const int exchange_bytes = 2 * tile.consumers() * kWarpgroup * tile.traded_bytes();
    ring.first_stage = WgmmaShared::Align(exchange + exchange_bytes);
  }

  int slot_bytes;
  int exchange;
  WgmmaShared ring;
};

struct ExpertParams : MultiplyParams {
  // For the wgmma kernel's loop: its blocks work alone, and keep no tokens of their own.
  static constexpr bool paired = false;
  static constexpr int resident = 0;

  // As in Gather.
  const int32_t* sources;
  int32_t* claimed;
  bool gates;
  bool is_silu;  // In halves.
  Gate gate;
  Handover handover;
  int32_t* reports;
  const int32_t* awaits;

  int up_blocks;  // From a block of the gate's rows to that of up's, or 0 if blocks go in order.
  int listed_tiles;
  Divisor row_tiles_divisor;
  int stages;
  int staged;  // Where bf16 outputs wait in shared memory for bulk stores, or 0.
};

// Takes ExpertParams. `tile` indexes kExpertTiles.
template <Packing kPacking, Unit kUnit>
const void* ExpertsKernel(int tile, InputCase input_case);

}  // namespace blockgemm::gpu

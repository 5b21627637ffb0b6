// How the experts kernel's producers tell its consumers which output tile comes next.
#pragma once

#include "kernels/gpu/multiply/experts/tiles.h"
#include "kernels/gpu/multiply/wgmma/ring.cuh"

namespace blockgemm::gpu {

// The loop over K is compiled for each width that a tile may have. All share one ring.
template <Packing kPackingValue, Unit kUnitValue, int kTileIndex,
          int kWidth = kExpertTiles[kTileIndex].tokens>
struct ExpertConfig {
  using Params = ExpertParams;
  template <int kOtherWidth>
  using AtWidth = ExpertConfig<kPackingValue, kUnitValue, kTileIndex, kOtherWidth>;

  static constexpr Packing kPacking = kPackingValue;
  static constexpr Unit kUnit = kUnitValue;
  static constexpr ExpertTile kWhole = kExpertTiles[kTileIndex];
  static constexpr ExpertShared kLayout{kWhole, kPacking, kUnit};
  static constexpr WgmmaTile kTile = kWhole.AtWidth(kWidth).For(kPacking, kUnit);
  static constexpr WgmmaShared kShared = kLayout.ring;
  static constexpr bool kFloatScale = LayoutOf(kPacking).float_scale;
  static constexpr int kConsumers = kWhole.consumers();
  static constexpr int kRows = kWhole.rows();
  static constexpr bool kFetchesAhead = kConsumers * kWhole.resident <= 2;
  static constexpr bool kHasOtherLoops = true;
  static constexpr bool kOperandsApart = false;
};

// An output tile, with all that its epilogue needs.
template <typename Config>
struct Slot {
  TokenTile tile;       // Without tokens when the work is done.
  int first_block;      // Counted in the order of RowBlock.
  bool shares_weights;  // With another tile of tokens.
  alignas(16) float row_multipliers[Config::kWhole.tokens];
  float column_multipliers[Config::kRows];
  float bias[Config::kRows];
};

// fp8_block has all its scales in its blocks.
template <typename Config>
BLOCKGEMM_DEVICE bool HasColumnFactors(const ExpertParams& params) {
  return !Config::kFloatScale || params.finish.bias != nullptr;
}

// Where the weight has the gate's rows first and up's after them, their blocks are taken in turn,
// so that a tile has both operands of its results.
BLOCKGEMM_DEVICE int RowBlock(const ExpertParams& params, int index) {
  return params.up_blocks == 0 ? index : index / 2 + index % 2 * params.up_blocks;
}

// One thread's position among the slots. A slot is full when its tile's first stage is, and empty
// once every consumer has finished the tile.
template <typename Config>
class Slots {
  static_assert(sizeof(Slot<Config>) == Config::kLayout.slot_bytes);

 public:
  BLOCKGEMM_DEVICE explicit Slots(uint8_t* shared) : shared_(shared) {}

  BLOCKGEMM_DEVICE Slot<Config>& current() const {
    return reinterpret_cast<Slot<Config>*>(shared_ + ExpertShared::kFirstSlot)[index_];
  }
  BLOCKGEMM_DEVICE void WaitUntilEmpty() const { WaitForPhase(empty(), lap_ ^ 1); }
  BLOCKGEMM_DEVICE void WaitUntilFinished() const { WaitForPhase(empty(), lap_); }
  BLOCKGEMM_DEVICE void Release() const { Arrive(empty()); }

  BLOCKGEMM_DEVICE Slots Next() const {
    Slots next = *this;
    const bool wraps = index_ == ExpertShared::kSlots - 1;
    next.index_ = wraps ? 0 : index_ + 1;
    next.lap_ ^= int{wraps};
    return next;
  }

  BLOCKGEMM_DEVICE Slots Previous() const {
    Slots previous = *this;
    previous.index_ = (index_ == 0 ? ExpertShared::kSlots : index_) - 1;
    previous.lap_ ^= int{index_ == 0};
    return previous;
  }

 private:
  BLOCKGEMM_DEVICE uint32_t empty() const {
    return SharedAddress(shared_) + ExpertShared::kSlotBarriers + index_ * 8;
  }

  uint8_t* shared_;
  int index_ = 0;
  int lap_ = 0;
};

}  // namespace blockgemm::gpu

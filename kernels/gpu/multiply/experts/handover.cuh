// The first product's epilogue as the second's prepare step. A swapped tile yields 128 gated values
// of each token, which are one block of fp8_block, and one line of operands.cuh's E4M3 tiles.
#pragma once

#include "kernels/gpu/multiply/experts/trade.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {

// A lane's share of 64 gated values in bf16: for each of its two tokens, four of every 16.
struct GatedChunk {
  uint2 fours[2][4];
};

template <typename Config>
class HandoverWriter {
 public:
  BLOCKGEMM_DEVICE HandoverWriter(const Handover& handover, uint8_t* shared)
      : handover_(handover), trader_(shared) {}

  // The lane's tokens are `token` and the eighth after it. It has both of their chunks, or else the
  // other warpgroup has one, and the second of `gated` is zeros.
  BLOCKGEMM_DEVICE void Write(const Slot<Config>& slot, int token, bool has_both,
                              const GatedChunk (&gated)[2]) {
    const uint32_t both = Largest(has_both, gated);
    const int k_tile = slot.first_block / Config::kWhole.blocks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (token + half * 8 >= slot.tile.tokens) break;
      const int row = slot.tile.first_row + token + half * 8;
      const int line = row * handover_.k_tiles + k_tile;
      const uint32_t largest = (half == 0 ? both << 16 : both) & 0x7FFF0000;
      const BlockScale block = ScaleOfBlock(recipe(), {}, FloatFromBits(largest));
      WriteLine(handover_.operands.values + int64_t{line} * kTileK, block, has_both,
                gated[0].fours[half], gated[1].fours[half]);
      if (Lane() % 4 != 0) continue;
      // No tile sees a whole row, so it is a block's scale that spoils one that is not finite.
      handover_.operands.block_scales[line] =
          largest < kInfinityBits ? block.decode : FloatFromBits(kNanBits);
      if (k_tile == 0) handover_.operands.multipliers[row] = 1.0F;
    }
  }

 private:
  BLOCKGEMM_DEVICE Recipe recipe() const {
    return Assume(static_cast<InputCase>(Format::kFp8Block), handover_.recipe);
  }

  // Of each token's block, in a half of the word and with any sign.
  BLOCKGEMM_DEVICE uint32_t Largest(bool has_both, const GatedChunk (&gated)[2]) {
    constexpr auto kLarger = LargerMagnitudes<true>;
    uint32_t pairs[2] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint2 four = gated[i / 8].fours[i % 2][i / 2 % 4];
      pairs[i % 2] = kLarger(pairs[i % 2], kLarger(four.x, four.y));
    }
    uint32_t both =
        kLarger(Permute(pairs[0], pairs[1], 0x5410), Permute(pairs[0], pairs[1], 0x7632));
    if (!has_both) both = kLarger(both, trader_.Trade(both, threadIdx.x / kLanes % 4, 2 * kLanes));
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2)
      both = kLarger(both, BitsOf(FromLaneXor(FloatFromBits(both), lanes)));
    return both;
  }

  // A unit of 16 bytes holds four values of every 32: half from each chunk.
  BLOCKGEMM_DEVICE void WriteLine(uint8_t* line, const BlockScale& block, bool has_both,
                                  const uint2 (&first)[4], const uint2 (&second)[4]) const {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      const auto codes = [&](const uint2(&fours)[4]) {
        const uint2 low = fours[strip];
        const uint2 high = fours[strip + 2];
        Chunk chunk = Widen({low.x, low.y, high.x, high.y}, /*is_bf16=*/true);
        ApplyScale</*kWriterRounds=*/true>(recipe(), block, 1.0F, chunk);
        return uint2{PackE4M3x4(chunk.values), PackE4M3x4(chunk.values + 4)};
      };
      uint4* const unit =
          reinterpret_cast<uint4*>(line) + (Lane() % 2 * 4 + strip * 2 + Lane() / 2 % 2);
      const uint2 own = codes(first);
      if (has_both) {
        const uint2 rest = codes(second);
        *unit = {own.x, own.y, rest.x, rest.y};
      } else {
        reinterpret_cast<uint2*>(unit)[threadIdx.x / kWarpgroup] = own;
      }
    }
  }

  const Handover& handover_;
  Trader<Config, uint32_t> trader_;
};

}  // namespace blockgemm::gpu

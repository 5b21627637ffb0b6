// Copies one output tile's operands into the experts kernel's ring, for a producer thread.
//
// A prepared row of X is one line of 128 bytes for each tile of K, or two in bf16. Eight threads
// copy a line, and swizzle it on the way. Warp j also asks for the tile's j-th block of weights.
//
// Beside running tensor cores a producer gets through few instructions in the time of a stage, and
// each is one that a consumer did not get. So the loop has no branch on the width and reads nothing
// from shared memory.
#pragma once

#include "kernels/gpu/multiply/experts/slots.cuh"

namespace blockgemm::gpu {

BLOCKGEMM_DEVICE uint32_t ProducerThread() { return threadIdx.x % kWarpgroup; }

// The prepared row of a tile's token. Any token outside the tile gets that of its last.
BLOCKGEMM_DEVICE uint32_t SourceRow(const ExpertParams& params, const TokenTile& tile,
                                    uint32_t token) {
  const int row = tile.first_row + min(token, tile.tokens - 1);
  return params.sources == nullptr ? row : params.sources[row];
}

template <typename Config>
class TileLoader {
  static constexpr int kTokens = Config::kWhole.tokens;
  static constexpr int kStep = Config::kWhole.step;
  static constexpr int kLinesPerTile = SizeOf(Config::kUnit);
  static constexpr int kPassTokens = kWarpgroup / 8;  // Those that the warpgroup copies at once.
  static constexpr int kBlockPitch = Config::kShared.block_bytes;

 public:
  // Each thread arrives for its copies, and one of each warp for its block of weights.
  static constexpr int kArrivals = kWarpgroup + kWarpgroup / kLanes;

  // `weights` is the warp's row of blocks, if it has one.
  BLOCKGEMM_DEVICE TileLoader(const ExpertParams& params, const Slot<Config>& slot,
                              const uint8_t* weights, int warp)
      : params_(params),
        tokens_(slot.tile.tokens),
        weights_(weights),
        policy_(slot.shares_weights ? kEvictNormal : kEvictFirst),
        warp_(warp) {
    const TokenTile tile = slot.tile;
    const auto first_line = [&](uint32_t token) {
      return SourceRow(params, tile, token) * (params.prepare.k_tiles * kLinesPerTile);
    };
    const uint32_t thread = Kept(ProducerThread());
    first_scale_ = first_line(thread);
#pragma unroll
    for (int pass = 0; pass < kTokens / kPassTokens; ++pass)
      first_lines_[pass] = first_line(pass * kPassTokens + thread / 8);
  }

  // Tiles `first` to `end` of K, at the narrowest width that covers the tokens.
  template <int kWidth = kTokens>
  BLOCKGEMM_DEVICE void Request(Ring<Config>& ring, int first, int end) const {
    if constexpr (kWidth > kStep) {
      if (tokens_ <= kWidth - kStep) return Request<kWidth - kStep>(ring, first, end);
    }
#pragma unroll 1
    for (int k_tile = first; k_tile < end; ++k_tile, ring = ring.Next()) {
      ring.WaitUntilEmpty();
      RequestWeights(ring, k_tile);
      RequestTokens<kWidth>(ring, k_tile);
      ArriveAfterOwnCopies(ring.full());
    }
  }

 private:
  BLOCKGEMM_DEVICE void RequestWeights(const Ring<Config>& ring, int k_tile) const {
    if (!ElectLane()) return;
    const int block_bytes = LayoutIn<Config::kPacking>(params_).bytes();
    const int copied = Config::kWhole.swapped ? kBlockPitch : block_bytes;
    ArriveAndExpect(ring.full(), weights_ == nullptr ? 0 : copied);
    if (weights_ == nullptr) return;
    const uint8_t* block = weights_ + k_tile * block_bytes;
    const uint32_t to = SharedAddress(ring.stage()) + Config::kShared.blocks + warp_ * kBlockPitch;
    BulkCopy(to, block, copied, ring.full(), policy_);
    if constexpr (Config::kFloatScale) {
      StartCopy(reinterpret_cast<float*>(ring.stage() + Config::kShared.weight_scales) + warp_,
                reinterpret_cast<const float*>(block + copied));
    }
  }

  // Places past the last token get zeros, which the tensor cores multiply with the least power.
  template <int kWidth>
  BLOCKGEMM_DEVICE void RequestTokens(const Ring<Config>& ring, int k_tile) const {
    const Operands& operands = params_.prepare.operands;
    const uint32_t thread = ProducerThread();
    const int own = thread / 8;
    const uint8_t* from = operands.values + (k_tile * kLinesPerTile * 128 + thread % 8 * 16);
    const uint32_t to = SharedAddress(ring.stage()) + own * 128 + (thread % 8 ^ own % 8) * 16;
#pragma unroll
    for (int pass = 0; pass < kWidth / kPassTokens; ++pass) {
      const int first = pass * kPassTokens;
      const bool exists = first < kWidth - kStep || first + own < tokens_;
      const uint8_t* source = Advance(from, first_lines_[pass], 128);
#pragma unroll
      for (int line = 0; line < kLinesPerTile; ++line) {
        StartCopyOrZeros(exists, to + (line * kWidth + first) * 128, source + line * 128);
      }
    }
    if (Config::kFloatScale && thread < tokens_) {
      StartCopy(reinterpret_cast<float*>(ring.stage() + Config::kShared.x_scales) + thread,
                operands.block_scales + (first_scale_ + k_tile));
    }
  }

  const ExpertParams& params_;
  int tokens_;
  const uint8_t* weights_;
  uint64_t policy_;
  int warp_;
  uint32_t first_scale_;
  uint32_t first_lines_[kTokens / kPassTokens];
};

}  // namespace blockgemm::gpu

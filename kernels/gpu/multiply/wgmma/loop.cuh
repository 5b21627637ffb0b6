// A consumer warpgroup's loop over K.
//
// The tensor cores stay busy when a warpgroup gets from its last instruction to its next in less
// time than the others' instructions take. With four warpgroups that is easy. With two, whose tiles
// are too large for more, the next stage is fetched while the instructions run.
//
// Beside running tensor cores an addition takes about 2.3 cycles and a step of decoding 3.5. That
// leaves room to promote every tile, or to decode it, but not for both: MXFP4 is promoted after
// every second tile.
#pragma once

#include <type_traits>

#include "kernels/gpu/multiply/wgmma/stage.cuh"

namespace blockgemm::gpu {

template <typename Config>
class MainLoop {
  using Stages = StageConsumer<Config>;
  using Decoded = typename Stages::Decoded;
  static constexpr Unit kUnit = Config::kUnit;
  static constexpr bool kSwapped = Config::kTile.swapped;
  static constexpr int kWidth = Config::kTile.width();
  static constexpr int kChunks = Config::kTile.chunks;
  static constexpr int kChunkSums = kWidth / kChunks / 2;
  static constexpr bool kPromotes = kUnit == Unit::kE4M3 || Config::kFloatScale;
  static constexpr bool kPromotesPairs = kUnit == Unit::kE4M3 && Stages::kDecodes;
  static constexpr bool kScalesByColumn = Config::kFloatScale && !kSwapped;
  // As many of X's block scales as there are registers to fetch ahead.
  static constexpr bool kFewRegisters =
      kWidth > 192 || kUnit == Unit::kBf16 || Config::kConsumers > 2;
  static constexpr int kEarlyScales = kScalesByColumn ? kChunkSums / (kFewRegisters ? 4 : 2) : 0;

 public:
  BLOCKGEMM_DEVICE MainLoop(const typename Config::Params& params, uint8_t* shared,
                            uint32_t warpgroup)
      : k_tiles_(params.prepare.k_tiles),
        ring_(shared, params.stages),
        stages_(params, shared, ring_, warpgroup) {}

  BLOCKGEMM_DEVICE static constexpr float Gain() {
    if constexpr (kUnit == Unit::kBf16) {
      return Decoder<Config::kPacking>::kBf16Gain;
    } else {
      return Decoder<Config::kPacking>::kE4M3Gain;
    }
  }

  // Sums every `stride`-th tile of K from `first` on.
  BLOCKGEMM_DEVICE void Run(int first, int stride) {
#pragma unroll
    for (int i = 0; i < kChunks * kChunkSums; ++i) sums_[i / kChunkSums][i % kChunkSums] = 0.0F;
    Define(fresh_);
    k_tile_ = first;
    stride_ = stride;
    if (!Has(0)) return;
    if constexpr (!Config::kFetchesAhead) return RunInTurn();
    Decoded decoded;
    stages_.template Fetch</*kFirst=*/true>(ring_, decoded);
    if constexpr (kPromotesPairs && kChunks > 1) {
      RunPairsByChunk(decoded);
    } else {
      RunAhead(decoded);
    }
  }

  // Between runs whose warpgroups split K. The last stage may have had no tile for this one, and
  // must still be let go of.
  BLOCKGEMM_DEVICE void PassUnusedStage(int first) {
    if (k_tile_ - first >= k_tiles_) return;
    ring_.WaitUntilFull();
    stages_.Release(ring_);
    ring_ = ring_.Next();
  }

  // Where the next Run starts.
  BLOCKGEMM_DEVICE Ring<Config>& ring() { return ring_; }

  BLOCKGEMM_DEVICE float4 Quad(int octet) const {
    const float* sums = &sums_[octet * 4 / kChunkSums][octet * 4 % kChunkSums];
    return {sums[0], sums[1], sums[2], sums[3]};
  }

 private:
  // The assembler keeps registers that some path reads before writing alive from the kernel's
  // start. That is harmless for one loop, but a kernel with several would hold those of all at
  // once.
  template <typename Registers>
  BLOCKGEMM_DEVICE static void Define(Registers& registers) {
    if constexpr (Config::kHasOtherLoops) memset(&registers, 0, sizeof(registers));
  }

  // Whether there is a tile so many past the current one.
  BLOCKGEMM_DEVICE bool Has(int ahead) const { return k_tile_ + ahead * stride_ < k_tiles_; }

  BLOCKGEMM_DEVICE void Advance() {
    ring_ = ring_.Next();
    k_tile_ += stride_;
  }

  // Calls step(is_second) for the tiles two at a time, and promotes where that goes by pairs.
  template <typename Step>
  BLOCKGEMM_DEVICE void ForEachPair(Step step) {
#pragma unroll 1
    do {
      step(std::false_type());
      if (Has(0)) {
        step(std::true_type());
      } else if (!kPromotesPairs) {
        break;
      }
      if constexpr (kPromotesPairs) Promote(0);
    } while (Has(0));
  }

  BLOCKGEMM_DEVICE void RunInTurn() {
    ForEachPair([&](auto is_second) {
      Decoded decoded;
      stages_.Fetch(ring_, decoded);
      MultiplyStage<is_second()>(decoded, [] {});
    });
  }

  BLOCKGEMM_DEVICE void RunAhead(Decoded& even) {
    Decoded odd;
    Define(odd);
    ForEachPair([&](auto is_second) {
      const Ring<Config> next = ring_.Next();
      MultiplyStage<is_second()>(is_second() ? odd : even, [&] {
        // This branch also keeps the assembler from moving the wait in front of the decoding.
        if (Has(1)) stages_.Fetch(next, is_second() ? even : odd);
      });
    });
  }

  // The chunks share their fresh sums, so each takes both tiles of a pair before the next begins.
  // That needs a ring of three stages, if there are so many tiles.
  BLOCKGEMM_DEVICE void RunPairsByChunk(Decoded& first) {
    static_assert(kChunks == 2);
#pragma unroll 1
    while (Has(1)) {
      const Ring<Config> next = ring_.Next();
      Decoded second;
      Start<false>(ring_, first, 0);
      next.WaitUntilFull();
      stages_.Decode(stages_.Read(next), second);
      Start<true>(next, second, 0);
      // Loads from shared memory are slow beside wgmma, so these start a chunk ahead of their use.
      // Past the last tile they repeat it.
      const Ring<Config> third = Has(2) ? next.Next() : next;
      third.WaitUntilFull();
      auto weights = stages_.Read(third);
      Pin(weights.scales);
      for (uint32_t& word : weights.words) Pin(word);
      WaitForFresh();
      Promote(0);

      Start<false>(ring_, first, 1);
      Start<true>(next, second, 1);
      WaitForWgmmas<1>();
      stages_.Release(ring_);
      if (Has(2)) stages_.Decode(weights, first);
      WaitForFresh();
      stages_.Release(next);
      Promote(1);
      Advance();
      Advance();
    }
    if (!Has(0)) return;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Start<false>(ring_, first, chunk);
      WaitForFresh();
      Promote(chunk);
    }
    stages_.Release(ring_);
    Advance();
  }

  template <bool kAdds>
  BLOCKGEMM_DEVICE void Start(const Ring<Config>& ring, const Decoded& decoded, int chunk) {
    if constexpr (!kAdds) Pin(fresh_);
    BeginWgmmas();
    stages_.template Issue<kAdds>(ring, k_tile_, decoded, chunk, fresh_);
    CommitWgmmas();
  }

  BLOCKGEMM_DEVICE void WaitForFresh() {
    WaitForWgmmas<0>();
    Pin(fresh_);
  }

  BLOCKGEMM_DEVICE void Promote(int chunk) {
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) sums_[chunk][i] += fresh_[i];
  }

  // One tile of K. meanwhile() runs while its last instructions are in flight.
  template <bool kSecond, typename Meanwhile>
  BLOCKGEMM_DEVICE void MultiplyStage(const Decoded& decoded, Meanwhile meanwhile) {
    if constexpr (Config::kFloatScale) {
      MultiplyAndScale(decoded, meanwhile);
    } else if constexpr (kPromotes) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        Start<kPromotesPairs && kSecond>(ring_, decoded, chunk);
        if (chunk == kChunks - 1) meanwhile();
        WaitForFresh();
        if (chunk == kChunks - 1) stages_.Release(ring_);
        if constexpr (!kPromotesPairs) Promote(chunk);
      }
    } else {
      for (auto& sums : sums_) Pin(sums);
      BeginWgmmas();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        stages_.template Issue<true>(ring_, k_tile_, decoded, chunk, sums_[chunk]);
      }
      CommitWgmmas();
      meanwhile();
      WaitForWgmmas<0>();
      for (auto& sums : sums_) Pin(sums);
      stages_.Release(ring_);
    }
    Advance();
  }

  // The product of both block scales, for this lane's two tokens of an octet.
  BLOCKGEMM_DEVICE float2 Scales(int chunk, int octet, float weight_scale) const {
    const float2 x = (reinterpret_cast<const float2*>(stages_.XScales(ring_, k_tile_)) +
                      Lane() % 4)[chunk * kChunkSums + octet * 4];
    return {x.x * weight_scale, x.y * weight_scale};
  }

  template <typename Meanwhile>
  BLOCKGEMM_DEVICE void MultiplyAndScale(const Decoded& decoded, Meanwhile meanwhile) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const bool last = chunk == kChunks - 1;
      Start<false>(ring_, decoded, chunk);
      float2 early[kEarlyScales / 2 + 1];
#pragma unroll
      for (int octet = 0; octet < kEarlyScales / 2; ++octet) {
        early[octet] = Scales(chunk, octet, decoded.weight_scales[0]);
        Pin(early[octet].x);
        Pin(early[octet].y);
      }
      float by_row[2];
      if constexpr (kSwapped) {
        by_row[0] = decoded.token_scales.x * decoded.weight_scales[chunk];
        by_row[1] = decoded.token_scales.y * decoded.weight_scales[chunk];
        Pin(by_row);
      }
      if (last) meanwhile();
      WaitForFresh();
      if (last && kSwapped) stages_.Release(ring_);
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) {
        float& sum = sums_[chunk][i];
        if constexpr (kSwapped) {
          sum = fmaf(fresh_[i], by_row[i / 2 % 2], sum);
        } else {
          const float2 scales = i / 4 < kEarlyScales / 2
                                    ? early[i / 4]
                                    : Scales(chunk, i / 4, decoded.weight_scales[0]);
          sum = fmaf(fresh_[i], i % 2 == 0 ? scales.x : scales.y, sum);
        }
      }
    }
    if constexpr (!kSwapped) stages_.Release(ring_);
  }

  int k_tiles_;
  int k_tile_;
  int stride_;
  Ring<Config> ring_;
  Stages stages_;
  float sums_[kChunks][kChunkSums];
  float fresh_[kChunkSums];  // What the units have added since the last promotion.
};

}  // namespace blockgemm::gpu

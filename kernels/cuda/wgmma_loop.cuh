// A consumer warpgroup's loop over K.
//
// A warp gets little done behind its own wgmmas. The tensor cores stay busy when a warpgroup gets
// from its last instruction to its next in less time than the others' instructions take. With four
// warpgroups that is easy. With two, whose tiles are too large for more, the next stage is fetched
// while the last instruction drains.
#pragma once

#include "kernels/cuda/wgmma_pipeline.cuh"
#include "kernels/gpu/decoders.cuh"

namespace blockgemm::gpu {

template <typename Config>
class MainLoop {
  static constexpr Unit kUnit = Config::kUnit;
  static constexpr int kDepth = Config::kTile.depth;
  static constexpr int kTokens = Config::kTile.tokens;
  static constexpr int kChunks = Config::kTile.chunks;
  static constexpr int kChunkTokens = kTokens / kChunks;
  static constexpr int kChunkSums = kChunkTokens / 2;
  static constexpr int kSteps = 4 * SizeOf(kUnit);  // Instructions along a tile of K.
  using Weights = Fragment<Config::kPacking>;
  using WeightDecoder = Decoder<Config::kPacking>;
  static constexpr bool kPromotes = kUnit == Unit::kE4M3 || Weights::kFloatScale;
  static constexpr bool kNeedsDecoding =
      kUnit == Unit::kBf16 || Config::kPacking == Packing::kMxfp4;
  static constexpr bool kTakesTurns = Config::kConsumers == 2 && kDepth == 1;
  // As many of X's block scales as there are registers to fetch ahead.
  static constexpr bool kFewRegisters =
      kTokens > 192 || kUnit == Unit::kBf16 || Config::kConsumers > 2;
  static constexpr int kEarlyScales =
      Weights::kFloatScale ? kChunkSums / (kFewRegisters ? 4 : 2) : 0;

  struct Decoded {
    uint32_t a[kSteps * 4];
    float scale;
  };

 public:
  BLOCKGEMM_DEVICE MainLoop(const MultiplyParams& params, uint8_t* shared, uint32_t warpgroup)
      : params_(params),
        ring_(shared, params.stages),
        warpgroup_(warpgroup),
        x_(OperandDescriptor(SharedAddress(ring_.stage()) +
                             warpgroup % kDepth * Config::kShared.x_tile_bytes)),
        tells_partner_(params.paired && Lane() == 0),
        partner_empty_(InBlock(ring_.empty(), params.paired ? PairRank() ^ 1 : 0)) {
    // Pinned, or the compiler would save registers by working these out again in every stage.
    Pin(place_.codes);
    if constexpr (Weights::kRowScales > 0) Pin(place_.scales);
    Pin(partner_empty_);
    if (warpgroup_ == 1) PassTurn();
  }

  BLOCKGEMM_DEVICE static constexpr float Gain() {
    if constexpr (kUnit == Unit::kBf16) {
      return WeightDecoder::kBf16Gain;
    } else {
      return WeightDecoder::kE4M3Gain;
    }
  }

  // Sums one stage for every `stride` tiles of K, or part of that, in `left`.
  BLOCKGEMM_DEVICE void Run(int left, int stride) {
#pragma unroll
    for (int i = 0; i < kChunks * kChunkSums; ++i) sums_[i / kChunkSums][i % kChunkSums] = 0.0F;
    if (left <= 0) return;
    Decoded decoded;
    if constexpr (Config::kConsumers > 2) {
#pragma unroll 1
      for (; left > 0; left -= stride) {
        ring_.WaitUntilFull();
        Decode(Read(ring_), decoded);
        MultiplyStage(
            decoded, [](int) {}, [] {});
      }
    } else {
      ring_.WaitUntilFull();
      Decode(Read(ring_), decoded);
      RunAhead(left, stride, decoded);
    }
  }

  BLOCKGEMM_DEVICE float4 Quad(int octet) const {
    const float* sums = &sums_[octet * 4 / kChunkSums][octet * 4 % kChunkSums];
    return {sums[0], sums[1], sums[2], sums[3]};
  }

 private:
  // FP8 weights need no work, so they are loaded into the registers that have just come free.
  BLOCKGEMM_DEVICE void RunAhead(int left, int stride, Decoded& decoded) requires(!kNeedsDecoding) {
#pragma unroll 1
    do {
      left -= stride;
      const Ring<Config> next = ring_.Next();
      MultiplyStage(
          decoded,
          [&](int chunk) {
            if ((chunk == kChunks - 1 || Weights::kFloatScale) && left > 0) next.WaitUntilFull();
          },
          [&] {
            if (left > 0) Decode(Read(next), decoded);
          });
    } while (left > 0);
  }

  // Others are decoded into a second set, a row behind each chunk if the chunks are waited for
  // apart.
  BLOCKGEMM_DEVICE void RunAhead(int left, int stride, Decoded& even) requires kNeedsDecoding {
    constexpr int kShares = kPromotes ? kChunks : 1;
    Decoded odd;
    const auto step = [&](Decoded& current, Decoded& following) {
      left -= stride;
      const Ring<Config> next = ring_.Next();
      MultiplyStage(
          current,
          [&](int chunk) {
            // This branch also keeps the assembler from moving the wait in front of the decoding.
            if (left <= 0) return;
            if (chunk == 0) next.WaitUntilFull();
            Decode(Read(next), following, chunk, kShares);
          },
          [] {});
      return left > 0;
    };
#pragma unroll 1
    while (step(even, odd) && step(odd, even)) {
    }
  }

  BLOCKGEMM_DEVICE Weights Read(const Ring<Config>& ring) const {
    Weights weights;
    weights.Read(ring.stage() + Config::kShared.blocks + warpgroup_ * Config::kBlockBytes, place_,
                 [](const uint8_t* address) { return *reinterpret_cast<const uint4*>(address); });
    return weights;
  }

  // With two shares, a share is one of the lane's two rows.
  BLOCKGEMM_DEVICE void Decode(const Weights& weights, Decoded& decoded, int share = 0,
                               int shares = 1) const {
    const WeightDecoder decoder{params_.element};
#pragma unroll
    for (int index = 0; index < kSteps * 4; ++index) {
      const int row = index % 2;
      const int unit = index / 2;  // Of X's row in operands.cuh.
      if (row % shares != share) continue;
      if constexpr (kUnit == Unit::kBf16) {
        decoded.a[index] = decoder.Bf16(weights, row, unit % 4, unit / 4);
      } else {
        decoded.a[index] = decoder.E4M3(weights, row, unit % 4, unit / 4);
      }
      Pin(decoded.a[index]);
    }
    if constexpr (Weights::kFloatScale) decoded.scale = weights.FloatScale();
  }

  // Two warpgroups issue in turn. Left alone they interleave, finish together, and idle together.
  BLOCKGEMM_DEVICE void TakeTurn() const {
    if constexpr (kTakesTurns) SyncThreads(kTurnBarrier + warpgroup_, 2 * kWarpgroup);
  }
  BLOCKGEMM_DEVICE void PassTurn() const {
    if constexpr (kTakesTurns) SignalThreads(kTurnBarrier + 1 - warpgroup_, 2 * kWarpgroup);
  }

  // Every lane arrives for its own loads, the one form that racecheck can follow. In a pair the
  // other
  // block's producer writes X here too, which only the warp's wgmmas have read.
  BLOCKGEMM_DEVICE void Release() const {
    Arrive(ring_.empty());
    ArriveInClusterIf(tells_partner_, partner_empty_ + ring_.index() * 8);
  }

  // Starts the instructions of one chunk of tokens.
  template <bool kAdds>
  BLOCKGEMM_DEVICE void Issue(const Decoded& decoded, int chunk, float (&sums)[kChunkSums]) const {
    const uint32_t x =
        x_ + ring_.index() * (Config::kShared.stage_bytes / 16) + chunk * kChunkTokens * 128 / 16;
    Wgmma<kUnit, kAdds>(sums, decoded.a, x);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      Wgmma<kUnit, true>(sums, decoded.a + step * 4,
                         x + (step / 4 * kTokens * 128 + step % 4 * 32) / 16);
    }
  }

  // The product of both block scales, for this lane's two tokens of an octet.
  BLOCKGEMM_DEVICE float2 Scales(int chunk, int octet, float weight_scale) const {
    const auto* scales =
        reinterpret_cast<const float2*>(ring_.stage() + Config::kShared.x_scales +
                                        warpgroup_ % kDepth * Config::kShared.x_scale_bytes);
    const float2 x = (scales + Lane() % 4)[chunk * kChunkSums + octet * 4];
    return {x.x * weight_scale, x.y * weight_scale};
  }

  // One tile of K. meanwhile(chunk) runs while a chunk's last instruction is in flight, and
  // afterwards() once `decoded` is free again.
  template <typename Meanwhile, typename Afterwards>
  BLOCKGEMM_DEVICE void MultiplyStage(Decoded& decoded, Meanwhile meanwhile,
                                      Afterwards afterwards) requires kPromotes {
    const float weight_scale = decoded.scale;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const bool last = chunk == kChunks - 1;
      Pin(fresh_);
      TakeTurn();
      BeginWgmmas();
      Issue<false>(decoded, chunk, fresh_);
      CommitWgmmas();
      PassTurn();
      float2 early[kEarlyScales / 2 + 1];
#pragma unroll
      for (int octet = 0; octet < kEarlyScales / 2; ++octet) {
        early[octet] = Scales(chunk, octet, weight_scale);
        Pin(early[octet].x);
        Pin(early[octet].y);
      }
      meanwhile(chunk);
      WaitForWgmmas();
      Pin(fresh_);
      if (last && !Weights::kFloatScale) Release();
      if (last) afterwards();
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) {
        float& sum = sums_[chunk][i];
        if constexpr (Weights::kFloatScale) {
          const float2 scales =
              i / 4 < kEarlyScales / 2 ? early[i / 4] : Scales(chunk, i / 4, weight_scale);
          sum = fmaf(fresh_[i], i % 2 == 0 ? scales.x : scales.y, sum);
        } else {
          sum += fresh_[i];
        }
      }
    }
    if constexpr (Weights::kFloatScale) Release();
    ring_ = ring_.Next();
  }

  template <typename Meanwhile, typename Afterwards>
  BLOCKGEMM_DEVICE void MultiplyStage(Decoded& decoded, Meanwhile meanwhile,
                                      Afterwards) requires(!kPromotes) {
    for (auto& sums : sums_) Pin(sums);
    TakeTurn();
    BeginWgmmas();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) Issue<true>(decoded, chunk, sums_[chunk]);
    CommitWgmmas();
    PassTurn();
    meanwhile(0);
    WaitForWgmmas();
    for (auto& sums : sums_) Pin(sums);
    Release();
    ring_ = ring_.Next();
  }

  const MultiplyParams& params_;
  Ring<Config> ring_;
  uint32_t warpgroup_;
  uint32_t x_;  // The descriptor of this warpgroup's X in stage 0.
  typename Weights::Place place_ = Weights::PlaceIn(threadIdx.x / kLanes % 4);
  bool tells_partner_;
  uint32_t partner_empty_;  // Stage 0's barrier in the other block of a pair.
  float sums_[kChunks][kChunkSums];
  float fresh_[kChunkSums];  // What the units have added since the last promotion.
};

}  // namespace blockgemm::gpu

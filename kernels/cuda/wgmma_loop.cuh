// A consumer warpgroup's loop over K.
//
// A warp gets little done behind its own wgmmas. The tensor cores stay busy when a warpgroup gets
// from its last instruction to its next in less time than the others' instructions take. With four
// warpgroups that is easy. With two, whose tiles are too large for more, the next stage is fetched
// while the last instruction drains.
#pragma once

#include "kernels/cuda/wgmma_pipeline.cuh"
#include "kernels/cuda/wgmma_resident.cuh"
#include "kernels/gpu/decoders.cuh"

namespace blockgemm::gpu {

template <typename Config>
class MainLoop {
  static constexpr Unit kUnit = Config::kUnit;
  static constexpr int kDepth = Config::kTile.depth;
  static constexpr bool kSwapped = Config::kTile.swapped;
  static constexpr bool kFused = Config::kTile.fused;
  static constexpr int kWidth = Config::kTile.width();
  static constexpr int kChunks = Config::kTile.chunks;
  static constexpr int kChunkWidth = kWidth / kChunks;
  static constexpr int kChunkSums = kChunkWidth / 2;
  static constexpr int kSteps = 4 * SizeOf(kUnit);  // Instructions along a tile of K.
  using Weights = Fragment<Config::kPacking>;
  using WeightDecoder = Decoder<Config::kPacking>;
  static constexpr bool kPromotes = kUnit == Unit::kE4M3 || Weights::kFloatScale;
  static constexpr bool kNeedsDecoding =
      kUnit == Unit::kBf16 || Config::kPacking == Packing::kMxfp4;
  static constexpr bool kTakesTurns = Config::kConsumers == 2 && kDepth == 1;
  static constexpr bool kScalesByColumn = Weights::kFloatScale && !kSwapped;
  // As many of X's block scales as there are registers to fetch ahead.
  static constexpr bool kFewRegisters =
      kWidth > 192 || kUnit == Unit::kBf16 || Config::kConsumers > 2;
  static constexpr int kEarlyScales = kScalesByColumn ? kChunkSums / (kFewRegisters ? 4 : 2) : 0;

  struct Decoded {
    uint32_t a[kSteps * 4];
    float2 scales;  // Of the lane's two rows of A.
  };

 public:
  BLOCKGEMM_DEVICE MainLoop(const MultiplyParams& params, uint8_t* shared, uint32_t warpgroup)
      : params_(params),
        ring_(shared, params.stages),
        resident_(params, shared),
        warpgroup_(warpgroup),
        b_(OperandDescriptor(SharedAddress(ring_.stage()) +
                             (kSwapped ? Config::kShared.blocks
                                       : warpgroup % kDepth * Config::kShared.x_tile_bytes))),
        tells_partner_(params.paired && Lane() == 0),
        partner_empty_(InBlock(ring_.empty(), params.paired ? PairRank() ^ 1 : 0)) {
    // Pinned, or the compiler would save registers by working these out again in every stage.
    if constexpr (Weights::kSwizzled) place_.codes = MatrixRowOffset();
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
    k_tile_ = params_.prepare.k_tiles - left;
    stride_ = stride;
    Decoded decoded;
    if constexpr (Config::kConsumers > 2) {
#pragma unroll 1
      for (; left > 0; left -= stride) {
        ring_.WaitUntilFull();
        Fetch(ring_, decoded);
        MultiplyStage(
            decoded, [](int) {}, [] {});
      }
    } else {
      // The first weights are decoded while X is on its way.
      ring_.WaitForWeights();
      Fetch(ring_, decoded);
      ring_.WaitForOperands();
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
            if ((chunk == kChunks - 1 || kScalesByColumn) && left > 0) next.WaitUntilFull();
          },
          [&] {
            if (left > 0) Fetch(next, decoded);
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
            Fetch(next, following, chunk, kShares);
          },
          [] {});
      return left > 0;
    };
#pragma unroll 1
    while (step(even, odd) && step(odd, even)) {
    }
  }

  // The row that this lane names when its warp loads the first step of A from swizzled rows.
  BLOCKGEMM_DEVICE static uint32_t MatrixRowOffset() {
    const uint32_t lane = Lane();
    return (threadIdx.x / kLanes % 4 * kWarpRows + lane % 16) * kTileK +
           (lane / 16 ^ lane % 8) * 16;
  }

  // Swapped, this is 64 tokens of X, which lie like a block of weights.
  BLOCKGEMM_DEVICE Weights Read(const Ring<Config>& ring) const {
    const uint8_t* block = ring.stage() + (kSwapped ? 0 : Config::kShared.blocks) +
                           warpgroup_ * Config::kShared.block_bytes;
    Weights weights;
    if constexpr (Weights::kSwizzled) {
#pragma unroll
      for (int unit = 0; unit < 8; unit += 2) {
        const uint4 words = LoadMatrices(SharedAddress(block) + (place_.codes ^ unit * 16));
        weights.words[unit] = words.x;
        weights.words[unit + 8] = words.y;
        weights.words[unit + 1] = words.z;
        weights.words[unit + 9] = words.w;
      }
      if constexpr (!kSwapped) weights.ReadScales(block, place_);
    } else {
      weights.Read(block, place_,
                   [](const uint8_t* address) { return *reinterpret_cast<const uint4*>(address); });
    }
    return weights;
  }

  BLOCKGEMM_DEVICE const float* XScales(const Ring<Config>& ring) const {
    if constexpr (kFused) return resident_.BlockScales(k_tile_);
    return reinterpret_cast<const float*>(ring.stage() + Config::kShared.x_scales +
                                          warpgroup_ % kDepth * Config::kShared.x_scale_bytes);
  }

  // With two shares, a share is one of the lane's two rows.
  BLOCKGEMM_DEVICE void Fetch(const Ring<Config>& ring, Decoded& decoded, int share = 0,
                              int shares = 1) const {
    const Weights weights = Read(ring);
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
    if constexpr (kSwapped) {
      const float* own = XScales(ring) + threadIdx.x / kLanes * kWarpRows + Lane() / 4;
      decoded.scales = {own[0], own[8]};
    } else if constexpr (Weights::kFloatScale) {
      decoded.scales = {weights.FloatScale(), weights.FloatScale()};
    }
  }

  // Two warpgroups issue in turn. Left alone they interleave, finish together, and idle together.
  BLOCKGEMM_DEVICE void TakeTurn() const {
    if constexpr (kTakesTurns) SyncThreads(kTurnBarrier + warpgroup_, 2 * kWarpgroup);
  }
  BLOCKGEMM_DEVICE void PassTurn() const {
    if constexpr (kTakesTurns) SignalThreads(kTurnBarrier + 1 - warpgroup_, 2 * kWarpgroup);
  }

  // Every lane arrives for its own loads, the one form that racecheck can follow. In a pair, the
  // other block's producer writes here too.
  BLOCKGEMM_DEVICE void Release() const {
    Arrive(ring_.empty());
    if constexpr (Config::kTile.pairs())
      ArriveInClusterIf(tells_partner_, partner_empty_ + ring_.index() * 8);
  }

  // Starts the instructions of one chunk.
  template <bool kAdds>
  BLOCKGEMM_DEVICE void Issue(const Decoded& decoded, int chunk, float (&sums)[kChunkSums]) const {
    const uint32_t b =
        b_ + ring_.index() * (Config::kShared.stage_bytes / 16) + chunk * kChunkWidth * 128 / 16;
    const auto descriptor = [&](int step) {
      if constexpr (kFused) return resident_.Descriptor(k_tile_, step);
      return kSwizzledRows | (b + (step / 4 * kWidth * 128 + step % 4 * 32) / 16);
    };
    Wgmma<kUnit, kAdds>(sums, decoded.a, descriptor(0));
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      Wgmma<kUnit, true>(sums, decoded.a + step * 4, descriptor(step));
    }
  }

  BLOCKGEMM_DEVICE void Advance() {
    ring_ = ring_.Next();
    k_tile_ += stride_;
  }

  // The product of both block scales, for this lane's two tokens of an octet.
  BLOCKGEMM_DEVICE float2 Scales(int chunk, int octet, float weight_scale) const {
    const float2 x = (reinterpret_cast<const float2*>(XScales(ring_)) +
                      Lane() % 4)[chunk * kChunkSums + octet * 4];
    return {x.x * weight_scale, x.y * weight_scale};
  }

  // One tile of K. meanwhile(chunk) runs while a chunk's last instruction is in flight, and
  // afterwards() once `decoded` is free again.
  template <typename Meanwhile, typename Afterwards>
  BLOCKGEMM_DEVICE void MultiplyStage(Decoded& decoded, Meanwhile meanwhile,
                                      Afterwards afterwards) requires kPromotes {
    const float2 a_scales = decoded.scales;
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
        early[octet] = Scales(chunk, octet, a_scales.x);
        Pin(early[octet].x);
        Pin(early[octet].y);
      }
      float by_row[2];
      if constexpr (kSwapped) {
        const float weight_scale = reinterpret_cast<const float*>(
            ring_.stage() + Config::kShared.weight_scales)[chunk * 4];
        by_row[0] = a_scales.x * weight_scale;
        by_row[1] = a_scales.y * weight_scale;
        Pin(by_row);
      }
      meanwhile(chunk);
      WaitForWgmmas();
      Pin(fresh_);
      if (last && !kScalesByColumn) Release();
      if (last) afterwards();
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) {
        float& sum = sums_[chunk][i];
        if constexpr (kSwapped) {
          sum = fmaf(fresh_[i], by_row[i / 2 % 2], sum);
        } else if constexpr (kScalesByColumn) {
          const float2 scales =
              i / 4 < kEarlyScales / 2 ? early[i / 4] : Scales(chunk, i / 4, a_scales.x);
          sum = fmaf(fresh_[i], i % 2 == 0 ? scales.x : scales.y, sum);
        } else {
          sum += fresh_[i];
        }
      }
    }
    if constexpr (kScalesByColumn) Release();
    Advance();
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
    Advance();
  }

  const MultiplyParams& params_;
  Ring<Config> ring_;
  ResidentTokens<Config> resident_;
  int k_tile_;
  int stride_;
  uint32_t warpgroup_;
  uint32_t b_;  // The descriptor of this warpgroup's B in stage 0.
  typename Weights::Place place_ = Weights::PlaceIn(threadIdx.x / kLanes % 4);
  bool tells_partner_;
  uint32_t partner_empty_;  // Stage 0's barrier in the other block of a pair.
  float sums_[kChunks][kChunkSums];
  float fresh_[kChunkSums];  // What the units have added since the last promotion.
};

}  // namespace blockgemm::gpu

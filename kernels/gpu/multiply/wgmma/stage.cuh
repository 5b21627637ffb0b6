// What a consumer warpgroup does with one stage of the ring: fetch its A, start the instructions on
// it, and let go of it.
#pragma once

#include "kernels/gpu/multiply/wgmma/resident.cuh"
#include "kernels/gpu/multiply/wgmma/ring.cuh"
#include "kernels/gpu/steps/decoders.cuh"

namespace blockgemm::gpu {

template <typename Config>
class StageConsumer {
  static constexpr Unit kUnit = Config::kUnit;
  static constexpr WgmmaShared kShared = Config::kShared;
  static constexpr int kDepth = Config::kTile.depth;
  static constexpr bool kSwapped = Config::kTile.swapped;
  static constexpr int kWidth = Config::kTile.width();
  static constexpr int kChunkWidth = kWidth / Config::kTile.chunks;
  static constexpr int kSteps = 4 * SizeOf(kUnit);  // Instructions along a tile of K.
  // Swapped, A is 64 tokens of X, which lie like a block of weights.
  static constexpr int kFirstA = kSwapped ? 0 : kShared.blocks;
  static constexpr int kFirstB = kSwapped ? kShared.blocks : 0;
  static constexpr int kBlockBytes = kShared.block_bytes;

 public:
  using Weights = Fragment<Config::kPacking>;
  // Otherwise the units take A from shared memory.
  static constexpr bool kDecodes = kUnit == Unit::kBf16 || !Weights::kSwizzled;

  struct Decoded {
    uint32_t a[kDecodes ? kSteps * 4 : 1];
    float2 token_scales;  // Swapped, of the lane's two tokens.
    float weight_scales[Config::kTile.chunks];
  };

  BLOCKGEMM_DEVICE StageConsumer(const typename Config::Params& params, uint8_t* shared,
                                 const Ring<Config>& first, uint32_t warpgroup)
      : decoder_{params.element},
        resident_(params, shared),
        warpgroup_(warpgroup),
        a_(OperandDescriptor(SharedAddress(first.stage()) + OwnA())),
        b_(OperandDescriptor(SharedAddress(first.stage()) + kFirstB +
                             warpgroup % kDepth * Config::kShared.x_tile_bytes)),
        place_(Weights::PlaceIn(params, threadIdx.x / kLanes % 4)),
        tells_partner_(params.paired && Lane() == 0),
        partner_empty_(InBlock(first.empty(), params.paired ? RankInCluster() ^ 1 : 0)) {
    if constexpr (IsInt4(Config::kPacking)) {
      // One copy brings the blocks that split K, so they lie as close as they do in the weight.
      const uint32_t before = warpgroup % kDepth * LayoutIn<Config::kPacking>(params).bytes();
      place_ = {place_.codes + before, place_.scales + before, place_.zero_points + before};
    }
    // Pinned, or the compiler would save registers by working these out again in every stage.
    if constexpr (Weights::kSwizzled) place_.codes = MatrixRowOffset();
    if constexpr (kDecodes) Pin(place_.codes);
    if constexpr (Weights::kRowScales > 0 || IsInt4(Config::kPacking)) Pin(place_.scales);
    if constexpr (Weights::kZeroPoints) Pin(place_.zero_points);
    Pin(partner_empty_);
  }

  BLOCKGEMM_DEVICE Weights Read(const Ring<Config>& ring) const {
    const uint8_t* block = ring.stage() + OwnA();
    Weights weights{};
    if constexpr (!Weights::kSwizzled) {
      weights.Read(block, place_,
                   [](const uint8_t* address) { return *reinterpret_cast<const uint4*>(address); });
    } else if constexpr (!kSwapped) {
#pragma unroll
      for (int unit = 0; kDecodes && unit < 8; unit += 2) {
        const uint4 words = LoadMatrices(SharedAddress(block) + (place_.codes ^ unit * 16));
        weights.words[unit] = words.x;
        weights.words[unit + 8] = words.y;
        weights.words[unit + 1] = words.z;
        weights.words[unit + 9] = words.w;
      }
      weights.ReadScales(block, place_);
    }
    return weights;
  }

  BLOCKGEMM_DEVICE void Decode(const Weights& weights, Decoded& decoded) const {
#pragma unroll
    for (int index = 0; index < kSteps * 4; ++index) {
      const int row = index % 2;
      const int unit = index / 2;  // Of X's row in operands.cuh.
      if constexpr (kUnit == Unit::kBf16) {
        decoded.a[index] = decoder_.Bf16(weights, row, unit % 4, unit / 4);
      } else {
        decoded.a[index] = decoder_.E4M3(weights, row, unit % 4, unit / 4);
      }
      Pin(decoded.a[index]);
    }
  }

  // Waits for the stage, and for X only once the loads of the weights are under way. kFirst leaves
  // that wait until they are decoded too, as X is then still far off.
  template <bool kFirst = false>
  BLOCKGEMM_DEVICE void Fetch(const Ring<Config>& ring, Decoded& decoded) const {
    ring.WaitForWeights();
    const Weights weights = Read(ring);
    if constexpr (!kFirst) ring.WaitForOperands();
    if constexpr (kDecodes) Decode(weights, decoded);
    if constexpr (kFirst) ring.WaitForOperands();
    if constexpr (kSwapped) {
      const float* own = XScales(ring, 0) + threadIdx.x / kLanes * kWarpRows + Lane() / 4;
      decoded.token_scales = {own[0], own[8]};
      const uint8_t* scales = ring.stage() + Config::kShared.weight_scales;
#pragma unroll
      for (int chunk = 0; chunk < Config::kTile.chunks; ++chunk) {
        decoded.weight_scales[chunk] = *reinterpret_cast<const float*>(scales + chunk * 16);
      }
    } else if constexpr (Weights::kFloatScale) {
      decoded.weight_scales[0] = weights.FloatScale();
    }
  }

  // `k_tile` matters only to a fused block, whose X is not in the stage.
  BLOCKGEMM_DEVICE const float* XScales(const Ring<Config>& ring, int k_tile) const {
    if constexpr (Config::kTile.fused) return resident_.BlockScales(k_tile);
    return reinterpret_cast<const float*>(ring.stage() + Config::kShared.x_scales +
                                          warpgroup_ % kDepth * Config::kShared.x_scale_bytes);
  }

  // Starts the instructions of one chunk.
  template <bool kAdds>
  BLOCKGEMM_DEVICE void Issue(const Ring<Config>& ring, int k_tile, const Decoded& decoded,
                              int chunk, float (&sums)[kChunkWidth / 2]) const {
    const uint32_t stage = ring.index() * (Config::kShared.stage_bytes / 16);
    const auto a = [&](int step) {
      if constexpr (kDecodes) {
        return decoded.a + step * 4;
      } else {
        constexpr bool kAligned = kBlockBytes % WgmmaShared::kSwizzlePeriod == 0;
        return SwizzledRowsFrom(kAligned ? 0 : OwnA()) | (a_ + stage + step * 2);
      }
    };
    const auto b = [&](int step) {
      if constexpr (Config::kTile.fused) return resident_.Descriptor(k_tile, step);
      const int row = step / 4 * kWidth + chunk * kChunkWidth;
      return kSwizzledRows | (b_ + stage + (row * 128 + step % 4 * 32) / 16);
    };
    Wgmma<kUnit, kAdds>(sums, a(0), b(0));
#pragma unroll
    for (int step = 1; step < kSteps; ++step) Wgmma<kUnit, true>(sums, a(step), b(step));
  }

  // Every lane arrives for its own loads, the one form that racecheck can follow. In a pair, the
  // other block's producer writes here too.
  BLOCKGEMM_DEVICE void Release(const Ring<Config>& ring) const {
    Arrive(ring.empty());
    if constexpr (Config::kTile.pairs())
      ArriveInClusterIf(tells_partner_, partner_empty_ + ring.index() * 8);
  }

 private:
  // For INT4, of the first block in the warpgroup's rows, and `place_` has the rest of the way.
  BLOCKGEMM_DEVICE uint32_t OwnA() const {
    const uint32_t block = IsInt4(Config::kPacking) ? warpgroup_ / kDepth * kDepth : warpgroup_;
    return kFirstA + block * kBlockBytes;
  }

  // The row that this lane names when its warp loads the first step of A from swizzled rows.
  BLOCKGEMM_DEVICE static uint32_t MatrixRowOffset() {
    const uint32_t lane = Lane();
    return (threadIdx.x / kLanes % 4 * kWarpRows + lane % 16) * kTileK +
           (lane / 16 ^ lane % 8) * 16;
  }

  Decoder<Config::kPacking> decoder_;
  ResidentTokens<Config> resident_;
  uint32_t warpgroup_;
  uint32_t a_;  // The descriptors of this warpgroup's operands in stage 0.
  uint32_t b_;
  typename Weights::Place place_;
  bool tells_partner_;
  uint32_t partner_empty_;  // Stage 0's barrier in the other block of a pair.
};

}  // namespace blockgemm::gpu

// The Hopper multiply.
//
// wgmma takes A from registers and B from shared memory, and only B's width is free. So the weights
// are A: they pass through registers, where they are decoded, and the tokens are B, 8 to 256 wide.
// Two producer warps feed a ring of stages with plain bulk copies; packing and prepare have already
// put both operands in shared-memory order, so no tensor maps are needed.
//
// Each consumer warpgroup owns 64 rows. While one decodes or adds, another keeps the tensor cores
// busy. FP8 units carry only about 14 bits in their sums, so they start afresh for each 128 k and
// the result is promoted: added to float32 sums by ordinary instructions, with any float32 block
// scales.
//
// K can be split over a block's warpgroups and over a cluster's blocks, part p taking every
// parts-th tile. The parts then meet in shared memory and are added in order. Without a split the
// block is persistent, and the next tile's loads overlap this one's stores.
#pragma once

#include <utility>

#include "kernels/cuda/wgmma_pipeline.cuh"
#include "kernels/gpu/decoders.cuh"
#include "kernels/gpu/entry_points.h"
#include "kernels/gpu/finish.cuh"

namespace blockgemm::gpu {

template <typename Config>
class Consumer {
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
  // With only two warpgroups, decoding has to hide behind a warpgroup's own instructions too.
  static constexpr bool kDecodesAhead = Config::kConsumers == 2;

  struct Decoded {
    uint32_t a[kSteps * 4];
    float scale;
  };

  // Copied in while the tile is multiplied, so that finish waits for no load.
  struct Factors {
    float row_multipliers[kTokens];
    float column_multipliers[kBlockRows];
    float bias[kBlockRows];
  };
  static_assert(sizeof(Factors) == Config::kShared.factor_bytes);

 public:
  BLOCKGEMM_DEVICE Consumer(const MultiplyParams& params, uint8_t* shared, int warp)
      : params_(params),
        shared_(shared),
        ring_(shared, params.stages),
        warpgroup_(warp / 4),
        warp_(warp % 4),
        part_(SplitRank(params) * kDepth + warpgroup_ % kDepth),
        parts_(params.k_split * kDepth),
        to_producer_(InBlock(SharedAddress(shared), params.paired ? Lane() % 2 : ClusterRank())) {}

  BLOCKGEMM_DEVICE void Run() {
    int turn = 0;
    ForEachOutputTile(params_, [&](const OutputTile& tile) {
      // Two buffers, as a fast warp may start the next tile while a slow one still finishes.
      Factors& factors =
          reinterpret_cast<Factors*>(shared_ + WgmmaShared::kBarrierBytes)[warpgroup_ * 2 + turn];
      turn ^= 1;
      RequestFactors(tile, factors);
      Multiply();
      WaitForOwnCopies();
      if (parts_ > 1) {
        FinishParts(tile, factors);
      } else {
        SyncThreads(2 + warpgroup_, kWarpgroup);
        params_.finish.plain ? Finish<true>(tile, factors) : Finish<false>(tile, factors);
      }
    });
    // A block's shared memory must outlive its neighbours' use of it.
    if (params_.cluster_log2 > 0) SyncClusterRelaxed();
  }

 private:
  BLOCKGEMM_DEVICE int Thread() const { return warp_ * kLanes + Lane(); }

  // In a pair, both blocks' producers write to this stage, so one lane tells each.
  BLOCKGEMM_DEVICE void Release() const {
    __syncwarp();
    ArriveInClusterIf(Lane() <= int{params_.paired},
                      to_producer_ + ring_.empty() - SharedAddress(shared_));
  }

  BLOCKGEMM_DEVICE int FirstColumn(const OutputTile& tile) const {
    return (tile.row_tile * Config::kTile.row_groups + warpgroup_ / kDepth) * kBlockRows;
  }

  BLOCKGEMM_DEVICE void RequestFactors(const OutputTile& tile, Factors& factors) const {
    const FinishParams& finish = params_.finish;
    const int index = Thread() % kBlockRows;
    const int64_t column =
        int64_t{tile.tokens.matrix} * finish.n + min(FirstColumn(tile) + index, finish.n - 1);
    if (Thread() < kBlockRows) {
      StartCopy(factors.column_multipliers + index, finish.column_multipliers + column);
    } else if (finish.bias != nullptr) {
      StartCopy(factors.bias + index, finish.bias + column);
    } else {
      factors.bias[index] = 0.0F;
    }
    WaitForPreviousKernel();
    const float* multipliers = params_.prepare.operands.multipliers + tile.tokens.first_row;
#pragma unroll
    for (int first = 0; first < kTokens; first += kWarpgroup) {
      const int token = first + Thread();
      if (token < tile.tokens.tokens)
        StartCopy(factors.row_multipliers + token, multipliers + token);
    }
  }

  BLOCKGEMM_DEVICE void Decode(const Ring<Config>& ring, Decoded& decoded) const {
    ring.WaitUntilFull();
    Weights weights;
    weights.Read(ring.stage() + Config::kShared.blocks + warpgroup_ * Config::kBlockBytes, warp_,
                 [](const uint8_t* address) { return *reinterpret_cast<const uint4*>(address); });
    const WeightDecoder decoder{params_.element};
#pragma unroll
    for (int index = 0; index < kSteps * 4; ++index) {
      const int row = index % 2;
      const int unit = index / 2;  // Of X's row in operands.cuh.
      if constexpr (kUnit == Unit::kBf16) {
        decoded.a[index] = decoder.Bf16(weights, row, unit % 4, unit / 4);
      } else {
        decoded.a[index] = decoder.E4M3(weights, row, unit % 4, unit / 4);
      }
    }
    if constexpr (Weights::kFloatScale) decoded.scale = weights.FloatScale();
  }

  // Starts the instructions of one chunk of tokens.
  template <bool kAdds>
  BLOCKGEMM_DEVICE void Issue(const Decoded& decoded, int chunk, float (&sums)[kChunkSums]) const {
    const uint64_t x = OperandDescriptor(SharedAddress(ring_.stage()) +
                                         warpgroup_ % kDepth * Config::kShared.x_tile_bytes) +
                       chunk * kChunkTokens * 128 / 16;
    Wgmma<kUnit, kAdds>(sums, decoded.a, x);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      Wgmma<kUnit, true>(sums, decoded.a + step * 4,
                         x + (step / 4 * kTokens * 128 + step % 4 * 32) / 16);
    }
  }

  BLOCKGEMM_DEVICE void Promote(const float (&fresh)[kChunkSums], float weight_scale, int chunk) {
    float(&sums)[kChunkSums] = sums_[chunk];
    if constexpr (Weights::kFloatScale) {
      const auto* x_scales =
          reinterpret_cast<const float2*>(ring_.stage() + Config::kShared.x_scales +
                                          warpgroup_ % kDepth * Config::kShared.x_scale_bytes);
#pragma unroll
      for (int i = 0; i < kChunkSums; i += 4) {
        const float2 x = x_scales[chunk * kChunkSums + i + Lane() % 4];
        const float scales[2] = {x.x * weight_scale, x.y * weight_scale};
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i + j] = fmaf(fresh[i + j], scales[j % 2], sums[i + j]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) sums[i] += fresh[i];
    }
  }

  // One tile of K. `meanwhile` runs while the last instructions are in flight.
  template <typename Meanwhile>
  BLOCKGEMM_DEVICE void MultiplyStage(Decoded& decoded, Meanwhile meanwhile) {
    Pin(decoded.a);
    if constexpr (kPromotes) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const bool last = chunk == kChunks - 1;
        Pin(fresh_);
        BeginWgmmas();
        Issue<false>(decoded, chunk, fresh_);
        CommitWgmmas();
        if (last) meanwhile();
        WaitForWgmmas();
        Pin(fresh_);
        if (last && !Weights::kFloatScale) Release();
        Promote(fresh_, decoded.scale, chunk);
      }
      if constexpr (Weights::kFloatScale) Release();
    } else {
      for (auto& sums : sums_) Pin(sums);
      BeginWgmmas();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) Issue<true>(decoded, chunk, sums_[chunk]);
      CommitWgmmas();
      meanwhile();
      WaitForWgmmas();
      for (auto& sums : sums_) Pin(sums);
      Release();
    }
    ring_.Advance();
  }

  BLOCKGEMM_DEVICE void Multiply() {
#pragma unroll
    for (int i = 0; i < kChunks * kChunkSums; ++i) sums_[i / kChunkSums][i % kChunkSums] = 0.0F;
    int left = params_.prepare.k_tiles - part_;  // This part has a tile for every parts_ of these.
    if constexpr (kDecodesAhead) {
      if (left <= 0) return;
      Decoded even;
      Decoded odd;
      const auto step = [&](Decoded& current, Decoded& next) {
        left -= parts_;
        MultiplyStage(current, [&] {
          // This branch also keeps the assembler from moving the wait in front of the decoding.
          if (left <= 0) return;
          Ring<Config> ahead = ring_;
          ahead.Advance();
          Decode(ahead, next);
          Pin(next.a);
        });
        return left > 0;
      };
      Decode(ring_, even);
#pragma unroll 1
      while (step(even, odd) && step(odd, even)) {
      }
    } else {
#pragma unroll 1
      for (; left > 0; left -= parts_) {
        Decoded decoded;
        Decode(ring_, decoded);
        MultiplyStage(decoded, [] {});
      }
    }
  }

  BLOCKGEMM_DEVICE ColumnPair Columns(const OutputTile& tile, const Factors& factors) const {
    float gain = params_.finish.alpha;
    if constexpr (kUnit == Unit::kBf16) {
      gain *= WeightDecoder::kBf16Gain;
    } else {
      gain *= WeightDecoder::kE4M3Gain;
    }
    const int pair = Thread() / 4;
    const float2 multipliers = reinterpret_cast<const float2*>(factors.column_multipliers)[pair];
    return {FirstColumn(tile) + pair * 2,
            {multipliers.x * gain, multipliers.y * gain},
            reinterpret_cast<const float2*>(factors.bias)[pair]};
  }

  BLOCKGEMM_DEVICE float4 Quad(int octet) const {
    const float* sums = &sums_[octet * 4 / kChunkSums][octet * 4 % kChunkSums];
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  template <bool kPlain>
  BLOCKGEMM_DEVICE void FinishOctet(const OutputTile& tile, const Factors& factors,
                                    const ColumnPair& columns, int octet,
                                    const float4& sums) const {
    const int token = octet * 8 + Lane() % 4 * 2;
    FinishQuad<kPlain>(params_.finish, columns, tile.tokens, token,
                       *reinterpret_cast<const float2*>(factors.row_multipliers + token), sums);
  }

  template <bool kPlain>
  BLOCKGEMM_DEVICE void Finish(const OutputTile& tile, const Factors& factors) const {
    const ColumnPair columns = Columns(tile, factors);
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) {
      FinishOctet<kPlain>(tile, factors, columns, octet, Quad(octet));
    }
  }

  // The parts take the octets of tokens in turn, each adding up its own from all parts.
  BLOCKGEMM_DEVICE void FinishParts(const OutputTile& tile, const Factors& factors) const {
    constexpr int kConsumerThreads = Config::kConsumers * kWarpgroup;
    const auto place = [&](int warpgroup, int octet) {
      return reinterpret_cast<float4*>(shared_ + Config::kShared.first_stage) +
             (warpgroup * kTokens / 8 + octet) * kWarpgroup + Thread();
    };
    SyncThreads(1, kConsumerThreads);  // The stages are free.
#pragma unroll
    for (int octet = 0; octet < kTokens / 8; ++octet) *place(warpgroup_, octet) = Quad(octet);
    const bool in_cluster = params_.k_split > 1;
    in_cluster ? SyncCluster() : SyncThreads(1, kConsumerThreads);

    const ColumnPair columns = Columns(tile, factors);
    const int first_warpgroup = warpgroup_ - warpgroup_ % kDepth;
#pragma unroll 2
    for (int octet = part_; octet * 8 < tile.tokens.tokens; octet += parts_) {
      const float4 sums = SumParts(parts_, [&](int part) {
        const float4* own = place(first_warpgroup + part % kDepth, octet);
        return in_cluster ? LoadFromCluster(InBlock(SharedAddress(own), part / kDepth)) : *own;
      });
      params_.finish.plain ? FinishOctet<true>(tile, factors, columns, octet, sums)
                           : FinishOctet<false>(tile, factors, columns, octet, sums);
    }
  }

  const MultiplyParams& params_;
  uint8_t* shared_;
  Ring<Config> ring_;
  int warpgroup_;  // Row group * kDepth + place along K.
  int warp_;       // Within the warpgroup.
  int part_;
  int parts_;
  uint32_t to_producer_;  // The shared memory of the block that this lane releases stages to.
  float sums_[kChunks][kChunkSums];
  float fresh_[kChunkSums];  // What the FP8 units have added since the last promotion.
};

template <Packing kPacking, Unit kUnit, int kTileIndex>
__global__ void __launch_bounds__(kWgmmaTiles[kTileIndex].threads(), 1)
    WgmmaMultiply(const __grid_constant__ MultiplyParams params) {
  using Config = WgmmaConfig<kPacking, kUnit, kTileIndex>;
  extern __shared__ __align__(WgmmaShared::kSwizzlePeriod) uint8_t wgmma_shared[];
  const Ring<Config> ring(wgmma_shared, params.stages);
  const int warp = Warp();
  if (warp == 0) ring.InitBarriers(params.paired);
  __syncthreads();
  if (params.paired) SyncClusterRelaxed();

  const int producer = warp - Config::kConsumers * 4;
  if (producer >= 0) {
    if constexpr (Config::kBorrowsRegisters) ShrinkRegisters<Config::kConsumers == 2 ? 24 : 32>();
    if (producer == 0) ProduceWeights(params, ring);
    if (producer == 1) ProduceOperands(params, ring);
  } else {
    if constexpr (Config::kBorrowsRegisters) GrowRegisters<Config::kConsumers == 2 ? 240 : 112>();
    Consumer<Config>(params, wgmma_shared, warp).Run();
  }
}

template <Packing kPacking, Unit kUnit, int kTileIndex>
const void* WgmmaKernelIfCompiled() {
  if constexpr (IsCompiled(kWgmmaTiles[kTileIndex], kPacking, kUnit)) {
    return reinterpret_cast<const void*>(WgmmaMultiply<kPacking, kUnit, kTileIndex>);
  }
  return nullptr;
}

template <Packing kPacking, Unit kUnit>
const void* WgmmaKernel(int tile) {
  return [tile]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{WgmmaKernelIfCompiled<kPacking, kUnit, kIndex>()...}[tile];
  }
  (std::make_index_sequence<kWgmmaTiles.size()>());
}

}  // namespace blockgemm::gpu

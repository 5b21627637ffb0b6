// The experts kernel's consumer for FP8, which the tensor cores read from shared memory as it is.
//
// Tokens are the 64-row operand, so a lane has two of them and needs only their block scales. The
// tile's 256 rows of the weight are two chunks. With more than 64 tokens a warpgroup takes half of
// the tokens and both chunks; with fewer it takes all of them and one chunk, in half the time.
#pragma once

#include "kernels/gpu/multiply/experts/handover.cuh"
#include "kernels/gpu/steps/finish.cuh"
#include "kernels/gpu/steps/gate.cuh"

namespace blockgemm::gpu {

template <typename Config>
class SwappedConsumer {
  static constexpr int kChunkRows = 2 * kBlockRows;
  static constexpr int kChunkSums = kChunkRows / 2;
  static constexpr int kStrips = kChunkRows / kWarpRows;
  using Sums = float[2][kChunkSums];

 public:
  BLOCKGEMM_DEVICE SwappedConsumer(const ExpertParams& params, uint8_t* shared, uint32_t warpgroup)
      : params_(params),
        shared_(shared),
        warpgroup_(warpgroup),
        handover_(params.handover, shared) {}

  BLOCKGEMM_DEVICE void Run(const Slot<Config>& slot, int tokens, Ring<Config>& ring) {
    const bool wide = tokens > kBlockRows;
    first_token_ = (wide ? warpgroup_ * kBlockRows : 0) + threadIdx.x / kLanes % 4 * kWarpRows;
    first_chunk_ = wide ? 0 : warpgroup_;
    Sums sums = {};
    if (wide) {
      Multiply<2>(ring, sums);
    } else {
      Multiply<1>(ring, sums);
    }
    if (first_token_ >= tokens) return;
    const auto for_each_chunk = [&](auto finish) {
      finish(first_chunk_, sums[0]);
      if (wide) finish(1, sums[1]);
    };
    if (params_.gates) {
      FinishGated(slot, wide, sums);
    } else if (params_.staged != 0) {
      WaitUntilStoresAreRead();
      __syncwarp();
      for_each_chunk([&](int chunk, const auto& own) { Stage(slot, chunk, own); });
      StoreStaged(slot, wide ? 2 : 1);
    } else {
      for_each_chunk([&](int chunk, const auto& own) { Store(slot, chunk, own); });
    }
  }

  BLOCKGEMM_DEVICE void Drain() const { WaitForOwnStores(); }

 private:
  using ChunkSums = float[kChunkSums];

  // This lane's two tokens, for `half` 0 and 1.
  BLOCKGEMM_DEVICE int Token(int half) const { return first_token_ + Lane() / 4 + half * 8; }

  // One warpgroup adds its fresh sums to float32 while the tensor cores work for the other.
  template <int kChunks>
  BLOCKGEMM_DEVICE void Multiply(Ring<Config>& ring, Sums& sums) const {
    constexpr WgmmaShared kShared = Config::kShared;
    const uint32_t first_stage = SharedAddress(shared_) + kShared.first_stage;
    const uint32_t a =
        OperandDescriptor(first_stage + (kChunks == 2 ? warpgroup_ : 0) * kBlockRows * 128);
    const uint32_t b = OperandDescriptor(first_stage + kShared.blocks +
                                         (kChunks == 2 ? 0 : warpgroup_) * kChunkRows * 128);
    ChunkSums fresh = {};
#pragma unroll 1
    for (int k_tile = 0; k_tile < params_.prepare.k_tiles; ++k_tile, ring = ring.Next()) {
      const uint32_t stage = ring.index() * (kShared.stage_bytes / 16);
      ring.WaitUntilFull();
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint64_t own_a = kSwizzledRows | (a + stage);
        const uint64_t own_b = kSwizzledRows | (b + stage + chunk * kChunkRows * 128 / 16);
        Pin(fresh);
        BeginWgmmas();
        Wgmma<Unit::kE4M3, false>(fresh, own_a, own_b);
#pragma unroll
        for (int step = 1; step < 4; ++step)
          Wgmma<Unit::kE4M3, true>(fresh, own_a + step * 2, own_b + step * 2);
        CommitWgmmas();
        float scales[4] = {1.0F, 1.0F, 1.0F, 1.0F};  // [block of the chunk][token]
        if constexpr (Config::kFloatScale) {
          const float* x =
              reinterpret_cast<const float*>(ring.stage() + kShared.x_scales) + Token(0);
          const float2 w = reinterpret_cast<const float2*>(
              ring.stage() + kShared.weight_scales)[kChunks == 2 ? chunk : warpgroup_];
#pragma unroll
          for (int i = 0; i < 4; ++i) scales[i] = x[i % 2 * 8] * (i < 2 ? w.x : w.y);
          Pin(scales);
        }
        WaitForWgmmas<0>();
        Pin(fresh);
        if (chunk == kChunks - 1) Arrive(ring.empty());
#pragma unroll
        for (int i = 0; i < kChunkSums; ++i) {
          sums[chunk][i] = fmaf(fresh[i], scales[i / 32 * 2 + i / 2 % 2], sums[chunk][i]);
        }
      }
    }
  }

  // Of every strip of 16 rows a lane has four adjacent ones. Gives them for both its tokens.
  BLOCKGEMM_DEVICE void FinishStrip(const Slot<Config>& slot, int chunk, const ChunkSums& sums,
                                    int strip, float4 (&y)[2]) const {
    const int four = (chunk * kStrips + strip) * 4 + Lane() % 4;
    const float4 columns = reinterpret_cast<const float4*>(slot.column_multipliers)[four];
    const float4 bias = reinterpret_cast<const float4*>(slot.bias)[four];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row = slot.row_multipliers[Token(half)];
      const float* even = sums + strip * 8 + half * 2;
      const float* odd = even + 4;
      y[half] = {Scaled(even[0], row, columns.x, bias.x), Scaled(odd[0], row, columns.y, bias.y),
                 Scaled(even[1], row, columns.z, bias.z), Scaled(odd[1], row, columns.w, bias.w)};
    }
  }

  BLOCKGEMM_DEVICE static uint2 InBf16(const float4& y) {
    return {PackBf16x2(y.x, y.y), PackBf16x2(y.z, y.w)};
  }

  BLOCKGEMM_DEVICE void Store(const Slot<Config>& slot, int chunk, const ChunkSums& sums) const {
    const FinishParams& finish = params_.finish;
    const TokenTile tile = slot.tile;
    const int column = slot.first_block * kBlockRows + chunk * kChunkRows + Lane() % 4 * 4;
    const int64_t first = (int64_t{tile.first_row + Token(0)} * finish.n + column) / 4;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float4 y[2];
      FinishStrip(slot, chunk, sums, strip, y);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (Token(half) >= tile.tokens || column + strip * kWarpRows >= finish.n) continue;
        const int64_t index = first + half * 2 * finish.n + strip * 4;
        if (finish.output_case == OutputCase::kF32) {
          static_cast<float4*>(finish.y)[index] = y[half];
        } else {
          static_cast<uint2*>(finish.y)[index] = InBf16(y[half]);
        }
      }
    }
  }

  // With a short K the stores would take as long as the sums. So each warp leaves its 16 tokens in
  // shared memory, from where they go out while it multiplies the next tile.
  BLOCKGEMM_DEVICE uint8_t* StagedRow(int row) const {
    return shared_ + params_.staged +
           (threadIdx.x / kLanes * kWarpRows + row) * ExpertShared::kStagedPitch;
  }

  BLOCKGEMM_DEVICE void Stage(const Slot<Config>& slot, int chunk, const ChunkSums& sums) const {
    uint8_t* const first = StagedRow(Lane() / 4) + (chunk * kChunkRows + Lane() % 4 * 4) * 2;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float4 y[2];
      FinishStrip(slot, chunk, sums, strip, y);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        reinterpret_cast<uint2*>(first + half * 8 * ExpertShared::kStagedPitch)[strip * 4] =
            InBf16(y[half]);
      }
    }
  }

  BLOCKGEMM_DEVICE void StoreStaged(const Slot<Config>& slot, int chunks) const {
    PublishToWgmma();
    __syncwarp();
    const int n = params_.finish.n;
    const int token = first_token_ + Lane();
    const int column = slot.first_block * kBlockRows + first_chunk_ * kChunkRows;
    if (Lane() >= kWarpRows || token >= slot.tile.tokens || column >= n) return;
    StartBulkStore(static_cast<uint16_t*>(params_.finish.y) +
                       (int64_t{slot.tile.first_row + token} * n + column),
                   SharedAddress(StagedRow(Lane())) + first_chunk_ * kChunkRows * 2,
                   min(chunks * kChunkRows, n - column) * 2);
  }

  // The gating takes as long as several tiles of K, so the usual one has code of its own.
  BLOCKGEMM_DEVICE void FinishGated(const Slot<Config>& slot, bool wide, const Sums& sums) {
    GatedChunk gated[2] = {};
    const auto gate_with = [&](auto gate_four) {
      GateChunk(slot, first_chunk_, sums[0], gate_four, gated[0]);
      if (wide) GateChunk(slot, 1, sums[1], gate_four, gated[1]);
    };
    if (params_.is_silu) {
      gate_with([](const float4& gates, const float4& ups) { return SiluOfFour(gates, ups); });
    } else {
      gate_with([&](const float4& low, const float4& high) {
        return GateFour(params_.gate, params_.up_blocks != 0, low, high);
      });
    }
    if (params_.handover.operands.values != nullptr)
      return handover_.Write(slot, Token(0), wide, gated);
    StoreGated(slot, first_chunk_, gated[0]);
    if (wide) StoreGated(slot, 1, gated[1]);
  }

  // In halves, a chunk's first block has the gates and its second their ups. Interleaved, a lane's
  // four rows are two gates, each with its up.
  template <typename GateOfFour>
  BLOCKGEMM_DEVICE void GateChunk(const Slot<Config>& slot, int chunk, const ChunkSums& sums,
                                  GateOfFour gate_four, GatedChunk& gated) const {
#pragma unroll
    for (int strip = 0; strip < kStrips / 2; ++strip) {
      float4 lows[2];
      float4 highs[2];
      FinishStrip(slot, chunk, sums, strip, lows);
      FinishStrip(slot, chunk, sums, strip + kStrips / 2, highs);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        gated.fours[half][strip] = gate_four(lows[half], highs[half]);
    }
  }

  BLOCKGEMM_DEVICE void StoreGated(const Slot<Config>& slot, int chunk,
                                   const GatedChunk& gated) const {
    const TokenTile tile = slot.tile;
    const bool halves = params_.up_blocks != 0;
    const int inner = params_.finish.n / 2;
    const int column = (slot.first_block / 2 + chunk) * kBlockRows + Lane() % 4 * (halves ? 4 : 2);
    const int strip_columns = halves ? kWarpRows : kWarpRows / 2;
    const int second_pair = halves ? 2 : kBlockRows / 2;
    uint16_t* const first = static_cast<uint16_t*>(params_.finish.y) +
                            (int64_t{tile.first_row + Token(0)} * inner + column);
#pragma unroll
    for (int strip = 0; strip < kStrips / 2; ++strip) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int offset = strip * strip_columns;
        const int left = Token(half) < tile.tokens ? inner - column : 0;
        uint16_t* const place = first + (half * 8 * inner + offset);
        StoreIf(offset < left, place, gated.fours[half][strip].x);
        StoreIf(offset + second_pair < left, place + second_pair, gated.fours[half][strip].y);
      }
    }
  }

  const ExpertParams& params_;
  uint8_t* shared_;
  uint32_t warpgroup_;
  HandoverWriter<Config> handover_;
  int first_token_;  // Of this warp.
  int first_chunk_;
};

}  // namespace blockgemm::gpu

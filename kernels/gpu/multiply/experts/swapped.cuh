// The experts kernel's consumer for FP8, which the tensor cores read from shared memory as it is.
//
// Tokens are the 64-row operand, so a lane has two of them and needs only their block scales. The
// tile's 256 rows of the weight are two chunks. With more than 64 tokens a warpgroup takes half of
// the tokens and both chunks; with fewer it takes all of them and one chunk, in half the time.
#pragma once

#include "kernels/gpu/multiply/experts/handover.cuh"
#include "kernels/gpu/multiply/experts/staged.cuh"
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
        handover_(params.handover, shared),
        staged_(params, shared) {}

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
    for_each_chunk([&](int chunk, ChunkSums& own) { ApplyFactors(slot, chunk, own); });
    if (params_.gates) {
      FinishGated(slot, wide, sums);
    } else if (params_.staged != 0) {
      staged_.WaitUntilFree();
      Stage(0, sums[0]);
      if (wide) Stage(1, sums[1]);
      staged_.Schedule(slot.tile, first_token_,
                       slot.first_block * kBlockRows + first_chunk_ * kChunkRows,
                       wide ? 2 * kChunkRows : kChunkRows);
    } else {
      for_each_chunk([&](int chunk, const ChunkSums& own) { Store(slot, chunk, own); });
    }
  }

  BLOCKGEMM_DEVICE void Drain() { staged_.Drain(); }

 private:
  using ChunkSums = float[kChunkSums];

  // What the loop needs of a stage.
  struct Fetched {
    uint32_t a;  // The descriptors of this warpgroup's operands.
    uint32_t b;
    float2 token_scales = {1.0F, 1.0F};
    float2 block_scales[2] = {{1.0F, 1.0F}, {1.0F, 1.0F}};  // Of each chunk.
  };

  // This lane's two tokens, for `half` 0 and 1.
  BLOCKGEMM_DEVICE int Token(int half) const { return first_token_ + Lane() / 4 + half * 8; }

  template <int kChunks>
  BLOCKGEMM_DEVICE Fetched Fetch(const Ring<Config>& ring) const {
    constexpr WgmmaShared kShared = Config::kShared;
    const uint32_t own_tokens = kChunks == 2 ? warpgroup_ * kBlockRows : 0;
    const uint32_t own_chunk = kChunks == 2 ? 0 : warpgroup_;
    const uint32_t stage = OperandDescriptor(SharedAddress(ring.stage()));
    Fetched fetched{stage + own_tokens * 128 / 16,
                    stage + (kShared.blocks + own_chunk * kChunkRows * 128) / 16};
    ring.WaitUntilFull();
    if constexpr (Config::kFloatScale) {
      const auto* x = reinterpret_cast<const float*>(ring.stage() + kShared.x_scales);
      const auto* w = reinterpret_cast<const float2*>(ring.stage() + kShared.weight_scales);
      fetched.token_scales = {x[Token(0)], x[Token(1)]};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk)
        fetched.block_scales[chunk] = w[own_chunk + chunk];
    }
    return fetched;
  }

  // One warpgroup adds its fresh sums to float32 while the tensor cores work for the other. That
  // leaves no time to spare, so all else is done while its own instructions run.
  template <int kChunks>
  BLOCKGEMM_DEVICE void Multiply(Ring<Config>& ring, Sums& sums) {
    const int k_tiles = params_.prepare.k_tiles;
    ChunkSums fresh = {};
    Fetched fetched = Fetch<kChunks>(ring);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring = ring.Next()) {
      const auto fetch_next = [&] {
        if (k_tile + 1 < k_tiles) fetched = Fetch<kChunks>(ring.Next());
      };
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint64_t a = kSwizzledRows | fetched.a;
        const uint64_t b = kSwizzledRows | (fetched.b + chunk * kChunkRows * 128 / 16);
        Pin(fresh);
        BeginWgmmas();
        Wgmma<Unit::kE4M3, false>(fresh, a, b);
#pragma unroll
        for (int step = 1; step < 4; ++step)
          Wgmma<Unit::kE4M3, true>(fresh, a + step * 2, b + step * 2);
        CommitWgmmas();
        const float2 w = fetched.block_scales[chunk];
        const float2 x = fetched.token_scales;
        float products[4] = {w.x * x.x, w.x * x.y, w.y * x.x, w.y * x.y};
        if constexpr (Config::kFloatScale) Pin(products);
        if (chunk == 0) staged_.StoreDue(k_tile);
        if (chunk == 1) fetch_next();
        WaitForWgmmas<0>();
        Pin(fresh);
        if (chunk == kChunks - 1) Arrive(ring.empty());
        // A narrow tile is bound by memory, and must not hold a stage while it waits for the next.
        if (kChunks == 1) fetch_next();
#pragma unroll
        for (int i = 0; i < kChunkSums; ++i) {
          sums[chunk][i] = fmaf(fresh[i], products[i / 32 * 2 + i / 2 % 2], sums[chunk][i]);
        }
      }
    }
  }

  // Of every strip of 16 rows a lane has four adjacent ones. Gives where the i-th is among the
  // sums.
  BLOCKGEMM_DEVICE static constexpr int IndexOf(int strip, int half, int i) {
    return strip * 8 + i % 2 * 4 + half * 2 + i / 2;
  }

  BLOCKGEMM_DEVICE static float4 Four(const ChunkSums& y, int strip, int half) {
    return {y[IndexOf(strip, half, 0)], y[IndexOf(strip, half, 1)], y[IndexOf(strip, half, 2)],
            y[IndexOf(strip, half, 3)]};
  }

  // Turns sums into outputs. Leaving out a bias of zero can change only the sign of a zero.
  BLOCKGEMM_DEVICE void ApplyFactors(const Slot<Config>& slot, int chunk, ChunkSums& sums) const {
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) sums[i] *= slot.row_multipliers[Token(i / 2 % 2)];
    if (!HasColumnFactors<Config>(params_)) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int first = chunk * kChunkRows + strip * kWarpRows + Lane() % 4 * 4;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums[IndexOf(strip, i / 4, i % 4)];
        sum = fmaf(sum, slot.column_multipliers[first + i % 4], slot.bias[first + i % 4]);
      }
    }
  }

  BLOCKGEMM_DEVICE static uint2 InBf16(const float4& y) {
    return {PackBf16x2(y.x, y.y), PackBf16x2(y.z, y.w)};
  }

  BLOCKGEMM_DEVICE void Store(const Slot<Config>& slot, int chunk, const ChunkSums& y) const {
    const FinishParams& finish = params_.finish;
    const TokenTile tile = slot.tile;
    const int column = slot.first_block * kBlockRows + chunk * kChunkRows + Lane() % 4 * 4;
    const int64_t first = (int64_t{tile.first_row + Token(0)} * finish.n + column) / 4;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (Token(half) >= tile.tokens || column + strip * kWarpRows >= finish.n) continue;
        const int64_t index = first + half * 2 * finish.n + strip * 4;
        if (finish.output_case == OutputCase::kF32) {
          static_cast<float4*>(finish.y)[index] = Four(y, strip, half);
        } else {
          static_cast<uint2*>(finish.y)[index] = InBf16(Four(y, strip, half));
        }
      }
    }
  }

  BLOCKGEMM_DEVICE void Stage(int own_chunk, const ChunkSums& y) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint16_t* const first =
          staged_.Row(Lane() / 4 + half * 8) + own_chunk * kChunkRows + Lane() % 4 * 4;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        *reinterpret_cast<uint2*>(first + strip * kWarpRows) = InBf16(Four(y, strip, half));
    }
  }

  // The gating takes as long as several tiles of K, so the usual one has code of its own.
  BLOCKGEMM_DEVICE void FinishGated(const Slot<Config>& slot, bool wide, const Sums& y) {
    GatedChunk gated[2] = {};
    const auto gate_with = [&](auto gate_four) {
      GateChunk(y[0], gate_four, gated[0]);
      if (wide) GateChunk(y[1], gate_four, gated[1]);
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
  BLOCKGEMM_DEVICE static void GateChunk(const ChunkSums& y, GateOfFour gate_four,
                                         GatedChunk& gated) {
#pragma unroll
    for (int strip = 0; strip < kStrips / 2; ++strip) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
        gated.fours[half][strip] =
            gate_four(Four(y, strip, half), Four(y, strip + kStrips / 2, half));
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
  StagedRows staged_;
  int first_token_;  // Of this warp.
  int first_chunk_;
};

}  // namespace blockgemm::gpu

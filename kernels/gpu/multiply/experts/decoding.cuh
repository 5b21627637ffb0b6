// The experts kernel's consumer for 4-bit codes. A warpgroup decodes 64 rows of the weight, and
// runs the wgmma kernel's loop at the narrowest width that covers the tile's tokens.
#pragma once

#include "kernels/gpu/multiply/experts/trade.cuh"
#include "kernels/gpu/multiply/wgmma/loop.cuh"
#include "kernels/gpu/steps/finish.cuh"
#include "kernels/gpu/steps/gate.cuh"

namespace blockgemm::gpu {

template <typename Config>
class DecodingConsumer {
  static constexpr int kTokens = Config::kWhole.tokens;
  static constexpr int kStep = Config::kWhole.step;
  static constexpr int kOctets = kTokens / 8;
  static constexpr int kStepOctets = 2;
  static_assert(kStep == kStepOctets * 8);
  using Quads = float4[kOctets];

 public:
  BLOCKGEMM_DEVICE DecodingConsumer(const ExpertParams& params, uint8_t* shared, uint32_t warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup), trader_(shared) {}

  BLOCKGEMM_DEVICE void Run(const Slot<Config>& slot, int tokens, Ring<Config>& ring) {
    const int block = FromLane(slot.first_block, 0) + warpgroup_;
    if (block >= params_.row_blocks) return PassStages(ring);
    Quads quads;
    Multiply<kTokens>(slot, tokens, ring, quads);

    const int pair = warpgroup_ * (kBlockRows / 2) + Thread() / 4;
    const ColumnPair columns{static_cast<int>(block * kBlockRows + Thread() / 4 * 2),
                             reinterpret_cast<const float2*>(slot.column_multipliers)[pair],
                             reinterpret_cast<const float2*>(slot.bias)[pair]};
    if (params_.gates) return FinishGated(slot, tokens, columns, quads);
    const auto finish = [&](auto finisher) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (octet % kStepOctets == 0 && octet * 8 >= tokens) break;
        finisher.Octet(octet, {1.0F, 1.0F}, quads[octet]);
      }
    };
    if (params_.finish.output_case == OutputCase::kBf16) {
      finish(Finisher<OutputCase::kBf16>(params_.finish, slot.tile, columns, Gain()));
    } else {
      finish(Finisher<OutputCase::kF32>(params_.finish, slot.tile, columns, Gain()));
    }
  }

  BLOCKGEMM_DEVICE void Drain() const {}

 private:
  BLOCKGEMM_DEVICE static uint32_t Thread() { return threadIdx.x % kWarpgroup; }
  BLOCKGEMM_DEVICE static constexpr float Gain() { return MainLoop<Config>::Gain(); }

  // For a warpgroup past the last row.
  BLOCKGEMM_DEVICE void PassStages(Ring<Config>& ring) const {
#pragma unroll 1
    for (int k_tile = 0; k_tile < params_.prepare.k_tiles; ++k_tile, ring = ring.Next()) {
      ring.WaitUntilFull();
      Arrive(ring.empty());
    }
  }

  // Applies the tokens' multipliers too. That frees the epilogue, which all widths share, from the
  // registers that any one width's instructions need.
  template <int kWidth>
  BLOCKGEMM_DEVICE void Multiply(const Slot<Config>& slot, int tokens, Ring<Config>& ring,
                                 Quads& quads) const {
    if constexpr (kWidth > kStep) {
      if (tokens <= kWidth - kStep) return Multiply<kWidth - kStep>(slot, tokens, ring, quads);
    }
    using Narrowed = typename Config::template AtWidth<kWidth>;
    MainLoop<Narrowed> loop(params_, shared_, warpgroup_);
    loop.ring() = Ring<Narrowed>(ring);
    loop.Run(0, 1);
    ring = Ring<Config>(loop.ring());
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      quads[octet] = {};
      if (octet >= kWidth / 8) continue;
      const float4 sums = loop.Quad(octet);
      const float2 rows =
          reinterpret_cast<const float2*>(slot.row_multipliers)[octet * 4 + Lane() % 4];
      quads[octet] = {sums.x * rows.x, sums.y * rows.y, sums.z * rows.x, sums.w * rows.y};
    }
  }

  // A lane has two adjacent columns of two tokens. Interleaved, the columns are a gate and its up.
  // In halves they are two gates, or two ups in the next warpgroup, and the two trade one token.
  BLOCKGEMM_DEVICE void FinishGated(const Slot<Config>& slot, int tokens, const ColumnPair& columns,
                                    const Quads& quads) {
    const bool halves = params_.up_blocks != 0;
    const bool has_ups = halves && warpgroup_ % 2 == 1;
    const int inner = params_.finish.n / 2;
    const int column =
        halves ? columns.first / (2 * kBlockRows) * kBlockRows + columns.first % kBlockRows
               : columns.first / 2;
    const int token = Lane() % 4 * 2 + has_ups;
    const int left = column < inner ? tokens - token : 0;
    uint16_t* const first = static_cast<uint16_t*>(params_.finish.y) +
                            (int64_t{slot.tile.first_row + token} * inner + column);
    const float2 multipliers = {columns.multipliers.x * Gain(), columns.multipliers.y * Gain()};
    // Unrolled, this would not fit the instruction cache.
#pragma unroll 1
    for (int done = 0; done < tokens; done += kStep) {
      float4 both[kStepOctets];  // Two gates and their ups.
      OutputsFrom<0>(done / 8, quads, multipliers, columns.bias, both);
      if (halves) Trade(has_ups, both[0], both[1]);
      const float4 gates = {both[0].x, both[0].y, both[1].x, both[1].y};
      const float4 ups = {both[0].z, both[0].w, both[1].z, both[1].w};
      const uint2 four = params_.is_silu ? SiluOfFour(gates, ups)
                                         : GateFour(params_.gate, /*halves=*/true, gates, ups);
      const uint32_t gated[] = {four.x, four.y};
#pragma unroll
      for (int i = 0; i < kStepOctets; ++i) {
        const int row = done + i * 8;
        uint16_t* const place = Advance(first, row, inner * 2);
        StoreIf(halves && row < left, place, gated[i]);
        StoreHalfIf(!halves && row < left, place, gated[i]);
        StoreHalfIf(!halves && row + 1 < left, place + inner, gated[i] >> 16);
      }
    }
  }

  // Of a step's tokens from `octet` on. Registers cannot be indexed, so each step has its own code.
  template <int kOctet>
  BLOCKGEMM_DEVICE static void OutputsFrom(int octet, const Quads& quads, const float2& multipliers,
                                           const float2& bias, float4 (&y)[kStepOctets]) {
    if constexpr (kOctet + kStepOctets < kOctets) {
      if (octet > kOctet)
        return OutputsFrom<kOctet + kStepOctets>(octet, quads, multipliers, bias, y);
    }
#pragma unroll
    for (int i = 0; i < kStepOctets; ++i) {
      const float4& sums = quads[kOctet + i];
      y[i] = {fmaf(sums.x, multipliers.x, bias.x), fmaf(sums.y, multipliers.x, bias.x),
              fmaf(sums.z, multipliers.y, bias.y), fmaf(sums.w, multipliers.y, bias.y)};
    }
  }

  // Leaves the gates' warpgroup with the even tokens, and the ups' with the odd ones.
  BLOCKGEMM_DEVICE void Trade(bool has_ups, float4& a, float4& b) {
    const float4 got =
        trader_.Trade(has_ups ? float4{a.x, a.z, b.x, b.z} : float4{a.y, a.w, b.y, b.w},
                      warpgroup_ / 2, 2 * kWarpgroup);
    a = has_ups ? float4{got.x, got.y, a.y, a.w} : float4{a.x, a.z, got.x, got.y};
    b = has_ups ? float4{got.z, got.w, b.y, b.w} : float4{b.x, b.z, got.z, got.w};
  }

  const ExpertParams& params_;
  uint8_t* shared_;
  uint32_t warpgroup_;
  Trader<Config, float4> trader_;
};

}  // namespace blockgemm::gpu

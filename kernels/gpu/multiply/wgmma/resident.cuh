// The tokens of a fused wgmma block, which prepares them itself and keeps them in shared memory.
// Every block repeats that work. For a few tokens it is over before the first weights have all
// arrived, and the call is spared a launch.
//
//   values:  [k tile][i][j][token][t]    in the words of operands.cuh, without swizzle
//
// wgmma reads eight tokens where there may be one. What it takes for the others are later values,
// and their sums are never stored.
//
// In an unsorted expert layer a tile is one route. The second product first gates that route's row
// of the first, into shared memory.
#pragma once

#include "kernels/gpu/multiply/wgmma/ring.cuh"
#include "kernels/gpu/steps/gate.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {

template <typename Config>
class ResidentTokens {
  static constexpr int kTileUnits = 8 * SizeOf(Config::kUnit);  // Of 16 bytes, for one token.

 public:
  BLOCKGEMM_DEVICE ResidentTokens(const typename Config::Params& params, uint8_t* shared)
      : params_(params), prepare_(params.prepare), shared_(shared + params.resident) {}

  // By all consumers. A team has several warps, so that its barrier also holds back the writing
  // until nobody reads the previous tile's tokens.
  template <InputCase kCase>
  BLOCKGEMM_DEVICE void Prepare(const TokenTile& tile) const {
    const auto sync = [] { SyncThreads(kConsumerBarrier, Config::kConsumers * kWarpgroup); };
    const Team team{prepare_.row_warps_log2};
    const int token = team.index();
    const uint8_t* x = prepare_.x;
    int row = tile.first_row / params_.routes_per_row;
    if (params_.first_product != nullptr) {
      GateRow</*kBatch=*/2>(params_.gate, threadIdx.x, Config::kConsumers * kWarpgroup, prepare_.k,
                            params_.first_product, row, reinterpret_cast<uint16_t*>(gated()));
      sync();
      x = gated();
      row = 0;
    }
    WithPreparer<kCase>(prepare_, x, row + token, token < tile.tokens, [&](auto preparer) {
      const Writer writer(*this, token, team.rank());
      const RowScaler scaler = preparer.Scaler(tile.matrix);
      const uint32_t largest = preparer.Largest(reinterpret_cast<uint32_t*>(shared_), sync);
      preparer.Write(largest, scaler, writer, multipliers() + token);
    });
    PublishToWgmma();
    sync();
  }

  BLOCKGEMM_DEVICE float* multipliers() const {
    return reinterpret_cast<float*>(shared_ + ResidentShared::kMultipliers);
  }

  BLOCKGEMM_DEVICE float* BlockScales(int k_tile) const {
    return reinterpret_cast<float*>(shared_ + ResidentShared::kBlockScales) + k_tile * 8;
  }

  // Of B, for an instruction's step within a tile of K.
  BLOCKGEMM_DEVICE uint64_t Descriptor(int k_tile, int step) const {
    return OperandDescriptor(SharedAddress(values()), tokens()) +
           (k_tile * kTileUnits + step * 2) * tokens();
  }

 private:
  class Writer {
   public:
    static constexpr bool kRoundsToE4M3 = Config::kUnit == Unit::kE4M3;

    BLOCKGEMM_DEVICE Writer(const ResidentTokens& resident, int token, int chunk)
        : unit_words_(resident.tokens() * 4),
          values_(resident.values() + ((chunk >> 4) * kTileUnits + (chunk & 3)) * unit_words_ +
                  token * 4 + (chunk >> 2 & 3)),
          scales_(resident.BlockScales(chunk >> 4) + token),
          writes_scales_(Config::kFloatScale && (chunk & 15) == 0) {}

    BLOCKGEMM_DEVICE void Write(uint32_t tiles_on, const float (&values)[kChunkK],
                                float scale) const {
#pragma unroll
      for (int i = 0; i < kTileUnits / 4; ++i) {
        values_[(tiles_on * kTileUnits + i * 4) * unit_words_] =
            OperandWord<Config::kUnit>(values, i);
      }
      if (writes_scales_) scales_[tiles_on * 8] = scale;
    }

   private:
    uint32_t unit_words_;
    uint32_t* values_;
    float* scales_;
    bool writes_scales_;
  };

  BLOCKGEMM_DEVICE uint32_t tokens() const { return prepare_.groups.tile_tokens.value(); }
  BLOCKGEMM_DEVICE uint32_t* values() const {
    return reinterpret_cast<uint32_t*>(shared_ +
                                       ResidentShared::Values(prepare_.k_tiles, Config::kPacking));
  }

  BLOCKGEMM_DEVICE uint8_t* gated() const {
    return shared_ + ResidentShared::Bytes(prepare_.k_tiles, Config::kPacking, Config::kUnit, 1);
  }

  const typename Config::Params& params_;
  const PrepareParams& prepare_;
  uint8_t* shared_;
};

}  // namespace blockgemm::gpu

// Hopper's kernel for a few tokens and a short K, where a call lasts little longer than one trip to
// memory. At about 3 ns an instruction for a warp that runs alone, it is written for the shortest
// path: one launch, no loop, and every load requested at the start.
//
// Warp w takes tile w of K for all of the block's strips of 16 rows. The values that a lane feeds
// to the matrix instruction are whole scale blocks of one token, so it quantizes them in its own
// registers while the weights are on their way. Operands and order of summation are the portable
// kernel's, which stands in for the general case of X.
#pragma once

#include <utility>

#include "kernels/gpu/multiply/short_k/lane_quantize.cuh"
#include "kernels/gpu/multiply/short_k/tiles.h"
#include "kernels/gpu/steps/finish.cuh"
#include "kernels/gpu/steps/multiply_tile.cuh"

namespace blockgemm::gpu {

// The grid is [run of strips][tile of tokens].
template <Packing kPacking, int kTileIndex, InputCase kCase>
class ShortBlock {
  static constexpr ShortTile kTile = kShortTiles[kTileIndex];
  static constexpr int kWarps = kTile.warps;
  static constexpr int kOctets = kTile.octets;
  static constexpr int kStrips = kTile.strips;
  static constexpr int kQuads = kStrips * kOctets;
  using Weights = Fragment<kPacking>;

 public:
  struct Shared {
    float4 partial_sums[kQuads][kWarps][kLanes];
    float4 columns[kStrips * kWarpRows / 2];  // Multiplier and bias of two rows of the weight.
    uint4 maxima[kTile.tokens()][kWarps / 4];
    float2 row_multipliers[kTile.tokens() / 2];
  };

  BLOCKGEMM_DEVICE ShortBlock(const MultiplyParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  // Loads return in order, so X, which is needed first and is likely in L2, goes before the
  // weights. No branch may come before its first use: the assembler counts all loads that cross one
  // together, and X would wait for the weights. The branch after it keeps those from moving down.
  BLOCKGEMM_DEVICE void Run() {
    RequestTokens();
    RequestWeights();
    FindMaxima();
    RequestColumns();
    Quantize();
    Multiply();
    Finish();
  }

 private:
  BLOCKGEMM_DEVICE static uint32_t Part() { return threadIdx.x / kLanes; }
  BLOCKGEMM_DEVICE static uint32_t OwnToken(int octet) { return octet * 8 + Lane() / 4U; }
  BLOCKGEMM_DEVICE static uint32_t FirstToken() { return blockIdx.x * kTile.tokens(); }
  BLOCKGEMM_DEVICE static uint32_t FirstStrip() { return blockIdx.y * kStrips; }

  BLOCKGEMM_DEVICE void RequestTokens() {
    constexpr uint32_t kLaneStep = Weights::kSwizzled ? 1 : 4;
    constexpr uint32_t kChunkStep = Weights::kSwizzled ? 4 : 1;
    const PrepareParams& prepare = params_.prepare;
    const uint32_t row_chunks = prepare.k / uint32_t{kChunkK};
    const uint32_t first = Part() * kTileChunks + Lane() % 4U * kLaneStep;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint32_t row = FirstToken() + OwnToken(octet);
      const uint4* from =
          reinterpret_cast<const uint4*>(prepare.x) + (uint64_t{row} * row_chunks + first);
      const int left = row < prepare.m ? row_chunks - first : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        x_[octet][j] = LoadIf(j * int{kChunkStep} < left, from + j * kChunkStep);
      }
    }
  }

  // Warps past the end of K, and strips past N, ask for the last ones.
  BLOCKGEMM_DEVICE void RequestWeights() {
    const uint32_t k_tile = min(Part(), params_.prepare.k_tiles - 1U);
#pragma unroll
    for (int r = 0; r < kStrips; ++r) {
      const uint32_t strip = FirstStrip() + r;
      const uint32_t row_block = min(strip / 4, params_.row_blocks - 1U);
      const uint32_t block =
          row_block * params_.block_row_bytes + k_tile * LayoutIn<kPacking>(params_).bytes();
      weights_[r].Read(params_.blocks + block, Weights::PlaceIn(params_, strip % 4),
                       [](const uint8_t* address) { return LoadOnce(address); });
    }
  }

  // Early, because these are as cold as the weights.
  BLOCKGEMM_DEVICE void RequestColumns() const {
    static_assert(kStrips * kWarpRows <= kWarps * kLanes);
    const FinishParams& finish = params_.finish;
    if (threadIdx.x >= kStrips * kWarpRows) return;
    const uint32_t column = min(FirstStrip() * kWarpRows + threadIdx.x, finish.n - 1U);
    float* const pair = reinterpret_cast<float*>(shared_.columns) + threadIdx.x * 2;
    StartCopy(pair, finish.column_multipliers + column);
    if (finish.bias != nullptr) {
      StartCopy(pair + 1, finish.bias + column);
    } else {
      pair[1] = 0.0F;
    }
  }

  BLOCKGEMM_DEVICE void FindMaxima() {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      maxima_[octet] = MaximaOf(x_[octet]);
      if (Lane() % 4 == 0) {
        reinterpret_cast<uint32_t*>(shared_.maxima[OwnToken(octet)])[Part()] = maxima_[octet].tile;
      }
    }
  }

  BLOCKGEMM_DEVICE void Quantize() {
    const Recipe recipe = Assume(kCase, params_.prepare.recipe);
    const RowScaler scaler(params_.prepare, recipe, params_.prepare.given_scale, false);
    __syncthreads();
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      uint32_t largest = 0;
#pragma unroll
      for (const uint4& four : shared_.maxima[OwnToken(octet)]) {
        largest = max(max(largest, max(four.x, four.y)), max(four.z, four.w));
      }
      const GlobalScale global = scaler.ScaleOf(recipe, largest);
      const int shift = RowShift(recipe, largest);
      if (threadIdx.x % 4 == 0 && threadIdx.x < kLanes) {
        reinterpret_cast<float*>(shared_.row_multipliers)[OwnToken(octet)] =
            RowMultiplier(global, shift, largest);
      }
      const float scale =
          QuantizeInLane(recipe, global, PowerOfTwo(shift), maxima_[octet], x_[octet]);
#pragma unroll
      for (int i = 0; Weights::kFloatScale && i < 2; ++i) {
        x_scales_[octet][i] = __shfl_sync(kAllLanes, scale, (Lane() % 4 * 2 + i) * 4);
      }
#pragma unroll
      for (uint4& chunk : x_[octet]) Pin(chunk);
    }
  }

  // The branch also keeps the assembler from mixing decoding, which waits for memory, into
  // Quantize.
  BLOCKGEMM_DEVICE void Multiply() const {
    float sums[kStrips][kOctets][4] = {};
    if (Part() < params_.prepare.k_tiles) {
      MultiplyTile(
          Decoder<kPacking>{params_.element}, weights_, sums,
          [&](int octet, int j) { return x_[octet][j]; },
          [&](int octet, int i) { return x_scales_[octet][i]; });
    }
#pragma unroll
    for (int r = 0; r < kStrips; ++r) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float(&quad)[4] = sums[r][octet];
        shared_.partial_sums[r * kOctets + octet][Part()][Lane()] = {quad[0], quad[1], quad[2],
                                                                     quad[3]};
      }
    }
  }

  // The warps take the quads in turn, so that each stays with one octet of tokens.
  BLOCKGEMM_DEVICE void Finish() const {
    const int octet = Part() % kOctets;
    const int first_row = FirstToken() + octet * 8;
    const TokenTile tile{0, first_row, params_.prepare.m - first_row};
    WaitForOwnCopies();
    __syncthreads();
    const float2 row_multipliers = shared_.row_multipliers[octet * 4 + Lane() % 4];
    WithOutputCase(params_.finish, [&]<OutputCase kOutput>(Output<kOutput>) {
#pragma unroll
      for (int first = 0; first < kQuads; first += kWarps) {
        const uint32_t quad = first + Part();
        if (first + kWarps > kQuads && quad >= kQuads) return;
        const uint32_t pair = quad / kOctets * 8 + Lane() / 4U;
        const float4 factors = shared_.columns[pair];
        const ColumnPair columns{static_cast<int>(FirstStrip() * kWarpRows + pair * 2),
                                 {factors.x, factors.z},
                                 {factors.y, factors.w}};
        Finisher<kOutput>(params_.finish, tile, columns, Decoder<kPacking>::kBf16Gain)
            .Octet(0, row_multipliers,
                   SumParts<kWarps>(&shared_.partial_sums[quad][0][Lane()], kLanes));
      }
    });
  }

  const MultiplyParams& params_;
  Shared& shared_;
  uint4 x_[kOctets][4];         // As loaded, and then as operands.
  float x_scales_[kOctets][2];  // Of the tokens whose sums this lane holds.
  LaneMaxima maxima_[kOctets];
  Weights weights_[kStrips];
};

template <Packing kPacking, int kTileIndex, int kCaseIndex>
__global__ void __launch_bounds__(kShortTiles[kTileIndex].warps* kLanes, 1)
    ShortMultiply(const __grid_constant__ MultiplyParams params) {
  using Block = ShortBlock<kPacking, kTileIndex, InputCase{kCaseIndex}>;
  __shared__ typename Block::Shared shared;
  Block(params, shared).Run();
}

template <Packing kPacking, int kTileIndex, int kCaseIndex>
const void* ShortKernelIfCompiled() {
  if constexpr (FusedCase(kPacking, InputCase{kCaseIndex}) != InputCase::kGeneral) {
    return Handle(ShortMultiply<kPacking, kTileIndex, kCaseIndex>);
  }
  return nullptr;
}

template <Packing kPacking>
const void* ShortKernel(int tile, InputCase input_case) {
  static const auto kernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{
        ShortKernelIfCompiled<kPacking, kIndex / kInputCases, kIndex % kInputCases>()...};
  }
  (std::make_index_sequence<kShortTiles.size() * kInputCases>());
  return kernels[tile * kInputCases + static_cast<int>(input_case)];
}

}  // namespace blockgemm::gpu

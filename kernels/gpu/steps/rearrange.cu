// Prepare for X that arrives as E4M3 codes and goes to FP8 units: its words only change places. No
// row is searched for NaN, which spreads through the tensor cores to all of that row of Y.
#include "kernels/gpu/steps/entry_points.h"
#include "kernels/gpu/steps/groups.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {
namespace {

constexpr int kUnits = kTileK / 16;  // Of a token's line, and so the lanes that share one.
constexpr int kTurnTiles = kLanes / kUnits;
constexpr int kTurns = kRearrangedTiles / kTurnTiles;

// An infinite scale would give infinities, where a row that is not finite must give NaN.
BLOCKGEMM_DEVICE float FiniteOrNan(float scale) {
  return MagnitudeBits(scale) < kInfinityBits ? scale : FloatFromBits(kNanBits);
}

BLOCKGEMM_DEVICE float MultiplierOf(const PrepareParams& params, int matrix, int row) {
  const float given =
      params.given_scales == nullptr ? params.given_scale : params.given_scales[matrix];
  const float global =
      RowScaler(params, params.recipe, given, /*has_codes=*/true).ScaleOf(params.recipe, 0).decode;
  if (params.recipe.format != Format::kFp8Channel) return global;
  return global * FiniteOrNan(reinterpret_cast<const float*>(params.x_scales)[row]);
}

// A warp takes kRearrangedTiles tiles of one row, and a lane one 16-byte unit of a line, which
// operands.cuh makes from a word of each quarter of the tile.
__global__ void __launch_bounds__(kPrepareWarps* kLanes, 1)
    Rearrange(const __grid_constant__ PrepareParams params) {
  LetNextKernelStart();
  const int row = blockIdx.x * kPrepareWarps + Warp();
  const int first_tile = blockIdx.y * kRearrangedTiles + Lane() / kUnits;
  const int unit = Lane() % kUnits;
  const int row_words = row < params.m ? params.k / 4 : 0;
  const uint32_t* codes = reinterpret_cast<const uint32_t*>(params.x) + int64_t{row} * row_words;
  const bool has_block_scales = params.operands.block_scales != nullptr && unit == 0;

  uint4 units[kTurns];
  float scales[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int k_tile = first_tile + turn * kTurnTiles;
    const auto word = [&](int quarter) {
      const int index = k_tile * (kTileK / 4) + quarter * kUnits + unit % 4 * 2 + unit / 4;
      return index < row_words ? codes[index] : 0;
    };
    units[turn] = {word(0), word(1), word(2), word(3)};
    if (has_block_scales && k_tile * (kTileK / 4) < row_words) {
      scales[turn] =
          reinterpret_cast<const float*>(params.x_scales)[int64_t{row} * params.k_tiles + k_tile];
    }
  }
  PrefetchWeights(params.prefetch);
  ClearArrivals(params);
  if (row >= params.m) return;

  const Group group = FindGroup<false>(params.groups, row);
  const Divisor& tokens = params.groups.tile_tokens;
  const int tile = (row - group.first_row) / tokens;
  const int token = row - group.first_row - tile * tokens.value();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int k_tile = first_tile + turn * kTurnTiles;
    if (k_tile >= params.k_tiles) break;
    const int64_t line =
        (int64_t{group.first_tile + tile} * params.k_tiles + k_tile) * tokens.value() + token;
    reinterpret_cast<uint4*>(params.operands.values)[line * kUnits + (unit ^ token % kUnits)] =
        units[turn];
    if (has_block_scales) params.operands.block_scales[line] = FiniteOrNan(scales[turn]);
  }
  if (first_tile == 0 && unit == 0)
    params.operands.multipliers[row] = MultiplierOf(params, group.matrix, row);
}

}  // namespace

const void* RearrangeKernel() { return Handle(Rearrange); }

}  // namespace blockgemm::gpu

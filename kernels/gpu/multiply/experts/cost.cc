#include "kernels/gpu/multiply/experts/cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/gpu/multiply/cost.h"
#include "kernels/gpu/multiply/experts/tiles.h"

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond, from sweeps of bench/layers.csv and shards.csv on an H100.
constexpr double kStart = 5000;
constexpr double kMemoryRate = 3100;
constexpr double kBetweenTiles = 500;
// However short K is, a block must claim each tile and look it up. Its first tiles do not count,
// since they start while the kernel before still runs. Both are set for the ranking, not timed.
constexpr double kLeastPerTile = 3800;
constexpr double kEarlyTiles = 8;
// Of one 64-row block and tile of K.
constexpr double kSwappedPerToken = 1.8;
constexpr double kTensorPerTokenByte = 1.15;
// Decoding, and what of it the tensor cores' work does not hide. Two consumers to a multiprocessor
// fill fewer of each other's waits than four.
constexpr double kDecodePerByte = 65;
constexpr double kDecodePerByteOfTwo = 130;
constexpr double kExposedDecode = 80;
constexpr double kExposedDecodeOfTwo = 150;
constexpr double kLatency = 250;

// With other families a layer prepares X for every route, and gates in a pass of its own. Their
// estimates leave that out, so this family is credited with it.
constexpr double kNetOfSavedSteps = 0.85;
// A handover takes this family in both products, so each is credited with what it saves. A Problem
// does not show the gating, so this assumes the usual one; dense layers seldom take both.
constexpr double kSavedByHandover = 4000;

double BlockTime(const ExpertTile& tile, Unit unit, double width) {
  if (tile.swapped) return width * kSwappedPerToken;
  const bool two = tile.consumers() * tile.resident <= 2;
  return Overlap(
      {width * SizeOf(unit) * kTensorPerTokenByte + (two ? kExposedDecodeOfTwo : kExposedDecode),
       SizeOf(unit) * (two ? kDecodePerByteOfTwo : kDecodePerByte)});
}

}  // namespace

double ExpertsTime(const Device& device, const Variant& variant, const Problem& problem) {
  const ExpertTile& tile = kExpertTiles[variant.tile];
  const int k_tiles = KTiles(problem.shape);
  const auto experts = static_cast<double>(problem.groups);
  const double rows = static_cast<double>(problem.m) / experts;
  const double token_tiles = std::ceil(rows / tile.tokens);
  const double width = std::ceil(rows / tile.step) * tile.step / token_tiles;
  const double row_blocks = std::ceil(static_cast<double>(problem.shape.n) / kBlockRows);
  const double tiles = experts * token_tiles * std::ceil(row_blocks / tile.blocks);

  const double block = BlockTime(tile, variant.unit, width);
  const double rounds = std::ceil(tiles / device.multiprocessors);
  const double busiest = TimeOfBlocks(rounds, tile.resident, k_tiles * tile.blocks * block,
                                      k_tiles * kLatency + kBetweenTiles);
  const double claiming = std::max(rounds / tile.resident - kEarlyTiles, 0.0) * kLeastPerTile;
  const double bytes = experts * row_blocks * k_tiles * LayoutOf(problem.shape).bytes();
  const bool may_hand_over = problem.groups > 1 && problem.shape.format == Format::kFp8Block;
  return kStart - (may_hand_over ? kSavedByHandover : 0) +
         kNetOfSavedSteps * Overlap({bytes / kMemoryRate, busiest, claiming});
}

}  // namespace blockgemm::gpu

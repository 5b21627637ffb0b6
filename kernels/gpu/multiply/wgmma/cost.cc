#include "kernels/gpu/multiply/wgmma/cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/gpu/multiply/cost.h"

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond. bench/fit_cost_model.py fits them to sweeps on an H100.
constexpr double kMemoryLatency = 45.8;
constexpr double kMemoryRate = 3990;
constexpr double kMultiprocessorRate = 128;
constexpr double kSharedRate = 1700;

// Of one 64-row block and tile of K.
constexpr double kTensorPerTokenByte = 0.89;
constexpr double kPromotePerToken = 0.152;
constexpr double kPromotePairsPerToken = 0.0107;
constexpr double kScalePerToken = 1.38;
constexpr double kSwappedPerRow = 0.00117;
constexpr double kFetch = 71.2;
constexpr double kFetchUndecoded = 107;
constexpr double kFold = 36;
constexpr double kWidenFp4 = 98.9;
constexpr double kWidenFp8 = 114;
constexpr double kStageLatency = 2.94;
constexpr double kChunkLatency = 2.21;
constexpr double kScaleLatency = 28.3;
// The share of ordinary instructions that the tensor cores do not hide: from one warp, and from
// all.
constexpr double kLoneExposed = 0.0672;
constexpr double kOrdinaryExposed = 0.212;
constexpr double kFoldExposed = 71.9;

constexpr double kWgmmaStart = 836;
constexpr double kWalkStart = 893;
constexpr double kStorePerToken = 4.45;
constexpr double kPartsStart = 2.28;
constexpr double kPartsPerToken = 1.73;
constexpr double kClusterStart = 18.8;
constexpr double kClusterPerBlock = 213;
constexpr double kClusterPerToken = 8.54;
constexpr double kExchangeStart = 1930;
constexpr double kExchangePerToken = 9.44;
constexpr double kPairStart = 745;
constexpr double kRingFills = 1820;
constexpr double kResidentStart = 523;
constexpr double kResidentPerTile = 28.7;
constexpr double kResidentPerFp4Tile = 28;
constexpr double kResidentPerFp8BlockTile = 20.3;

// The time in which a fused wgmma block prepares its tokens.
double ResidentTime(const WgmmaTile& tile, const WgmmaSchedule& schedule, const Recipe& recipe) {
  double per_tile = kResidentPerTile;
  if (recipe.quantizes && recipe.element == Element::kE2M1) per_tile += kResidentPerFp4Tile;
  if (recipe.quantizes && recipe.format == Format::kFp8Block) per_tile += kResidentPerFp8BlockTile;
  return kResidentStart + per_tile * schedule.tile_tokens * schedule.k_tiles / tile.consumers();
}

Load WgmmaLoad(const Device& device, const Variant& variant, const WgmmaSchedule& schedule,
               const Problem& problem) {
  const WgmmaTile tile =
      kWgmmaTiles[variant.tile].For(PackingOf(InfoOf(problem.shape)), variant.unit);
  const BlockLayout layout = LayoutOf(problem.shape);
  const bool fp4 = layout.row_words == 4;
  const bool bf16 = variant.unit == Unit::kBf16;
  const double decode =
      bf16 ? kFetch + (fp4 ? kWidenFp4 : kWidenFp8) : (fp4 ? kFetch + kFold : kFetchUndecoded);
  const bool scales_by_token = layout.float_scale && !tile.swapped;
  const double add = fp4 ? kPromotePairsPerToken : kPromotePerToken;
  const double promote = (bf16 && !layout.float_scale ? 0 : add) +
                         (scales_by_token ? kScalePerToken : 0) +
                         (tile.swapped ? kSwappedPerRow : 0);
  const double ordinary = decode + promote * tile.width();
  const double tensor = kTensorPerTokenByte * tile.width() * SizeOf(variant.unit);
  const double x_bytes = tile.fused ? 0 : tile.depth * tile.tokens * kTileK * SizeOf(variant.unit);
  const double weight_bytes = tile.blocks() * layout.bytes();
  const double steps = CeilDiv(schedule.k_tiles, variant.parts);

  double ends = kWgmmaStart + kStorePerToken * tile.tokens * tile.row_groups / variant.k_split;
  if (variant.parts > 1) ends += kPartsStart + kPartsPerToken * tile.tokens * tile.consumers();
  if (schedule.exchange != 0) {
    ends += kExchangeStart + kExchangePerToken * tile.tokens * tile.consumers();
  } else if (variant.k_split > 1) {
    ends += kClusterStart + kClusterPerBlock * variant.k_split +
            kClusterPerToken * tile.tokens * tile.consumers();
  }
  if (variant.paired) ends += kPairStart;
  // While a fused block prepares, memory idles only once its ring is full.
  const double prepare = tile.fused ? ResidentTime(tile, schedule, problem.recipe) : 0;
  const double stalled = Overlap({prepare, kRingFills}) - kRingFills;
  const double between_tiles = (schedule.persistent ? ends - kWgmmaStart : ends) + prepare;

  const double usable = BlocksAtOnce(device, schedule.exchange != 0 ? 1 : schedule.cluster);
  const int row_units = CeilDiv(schedule.row_tiles, PairsRows(variant) ? 2 : 1);
  const double tiles = static_cast<double>(schedule.token_tiles) * row_units * schedule.cluster;
  const double multicast_bytes = variant.paired ? (tile.swapped ? weight_bytes : x_bytes) : 0;
  const double rounds = std::ceil(tiles / usable);
  const bool two_fit = !schedule.persistent && tile.consumers() * tile.tokens <= 64 &&
                       tile.consumers() < 4 &&
                       2 * schedule.shared_bytes <= device.shared_bytes_per_block;
  const double resident = two_fit ? 2 : 1;
  const double exposed = ordinary * kOrdinaryExposed + (fp4 && !bf16 ? kFoldExposed : 0);
  // What the units read from shared memory, if they take both operands from there.
  const double read_bytes =
      bf16 || fp4 ? 0 : tile.consumers() * (tile.chunks * kBlockRows + tile.width()) * kTileK;
  const double throughput =
      Overlap({tile.consumers() * (tensor + exposed), tile.consumers() * ordinary,
               (read_bytes + x_bytes + weight_bytes) / kSharedRate,
               (x_bytes + weight_bytes) / kMultiprocessorRate});
  const double refill = kMemoryLatency / (schedule.stages - 1);
  const double latency = kStageLatency + kChunkLatency * tile.chunks +
                         (scales_by_token ? kScaleLatency : 0) + tensor + ordinary * kLoneExposed;
  const double waves = std::ceil(rounds / resident);
  const double last_share =
      schedule.persistent ? 1 / waves : 1 - (waves - 1) * resident * usable / tiles;
  return {prepare - stalled +
              steps * TimeOfBlocks(rounds, resident, throughput, Overlap({latency, refill})) +
              (waves - 1) * between_tiles,
          tiles * steps * (weight_bytes + x_bytes - multicast_bytes / 2),
          ends + stalled + (rounds > 1 ? kWalkStart : 0), 1 / waves, last_share};
}

}  // namespace

double WgmmaTime(const Device& device, const Variant& variant, const WgmmaSchedule& schedule,
                 const Problem& problem) {
  return CallTime(variant, problem, WgmmaLoad(device, variant, schedule, problem), kMemoryRate);
}

}  // namespace blockgemm::gpu

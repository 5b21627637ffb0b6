#include "kernels/gpu/multiply/wgmma/cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/gpu/multiply/cost.h"

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond. bench/fit_cost_model.py fits them to sweeps on an H100.
constexpr double kMemoryLatency = 15.9;
constexpr double kRefillRate = 40.7;  // Of one stage.
constexpr double kMemoryRate = 3570;
constexpr double kMultiprocessorRate = 166;
// Memory delivers less to a second and a third block that load the same weights, to clusters that
// crowd onto part of the GPU, and to fewer multiprocessors.
constexpr double kSlowerPerReader = 0.487;
constexpr double kSlowerInLargeClusters = 0.0661;
constexpr double kBusyShareExponent = 0.206;

// Of one 64-row block and tile of K.
constexpr double kTensorPerTokenByte = 0.732;
constexpr double kPromotePerToken = 0.185;
constexpr double kPromotePairsPerToken = 0.00735;
constexpr double kScalePerToken = 1.29;
constexpr double kSwappedPerRow = 0.0017;
constexpr double kFetch = 59.5;
constexpr double kFetchUndecoded = 67.6;
constexpr double kFold = 29;
constexpr double kWidenFp4 = 114;
constexpr double kWidenFp8 = 175;
constexpr double kStageLatency = 2.5;
constexpr double kChunkLatency = 2.07;
constexpr double kScaleLatency = 27.5;
// The share of ordinary instructions that the tensor cores do not hide: from one warp, and from
// all.
constexpr double kLoneExposed = 0.0473;
constexpr double kOrdinaryExposed = 0.651;
constexpr double kFoldExposed = 52;

constexpr double kWgmmaStart = 1480;
constexpr double kWalkStart = 760;
constexpr double kStorePerToken = 4.87;
constexpr double kPartsStart = 19.3;
constexpr double kPartsPerToken = 1.4;
constexpr double kClusterStart = 11.3;
constexpr double kClusterPerBlock = 81.8;
constexpr double kClusterPerToken = 10.2;
constexpr double kExchangeStart = 1450;
constexpr double kExchangePerToken = 9.88;
constexpr double kPairStart = 845;
constexpr double kRingFills = 1950;
constexpr double kResidentStart = 874;
constexpr double kResidentPerTile = 29.9;
constexpr double kResidentPerFp4Tile = 12;
constexpr double kResidentPerFp8BlockTile = 11.2;

// The time in which a fused wgmma block prepares its tokens.
double ResidentTime(const WgmmaTile& tile, const WgmmaSchedule& schedule, const Recipe& recipe) {
  double per_tile = kResidentPerTile;
  if (recipe.quantizes && recipe.element == Element::kE2M1) per_tile += kResidentPerFp4Tile;
  if (recipe.quantizes && recipe.format == Format::kFp8Block) per_tile += kResidentPerFp8BlockTile;
  return kResidentStart + per_tile * schedule.tile_tokens * schedule.k_tiles / tile.consumers();
}

// The output tiles, and the rounds in which the GPU takes them.
struct Rounds {
  Rounds(const Device& device, const Variant& variant, const WgmmaSchedule& schedule)
      : usable(BlocksAtOnce(device, schedule.exchange != 0 ? 1 : schedule.cluster)),
        tiles(static_cast<double>(schedule.token_tiles) *
              CeilDiv(schedule.row_tiles, PairsRows(variant) ? 2 : 1) * schedule.cluster),
        count(std::ceil(tiles / usable)) {}

  double usable;  // Multiprocessors.
  double tiles;
  double count;
};

double MemoryRate(const Device& device, const Variant& variant, const WgmmaSchedule& schedule,
                  const Problem& problem) {
  const Rounds rounds(device, variant, schedule);
  const double busy_share = rounds.tiles / rounds.count / device.multiprocessors;
  const double readers =
      static_cast<double>(schedule.token_tiles) / static_cast<double>(problem.groups);
  return kMemoryRate * std::pow(busy_share, kBusyShareExponent) /
         (1 + kSlowerPerReader * std::min(readers - 1, 2.0)) /
         (1 + (variant.k_split > 2 ? kSlowerInLargeClusters : 0));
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

  const auto [usable, tiles, rounds] = Rounds(device, variant, schedule);
  const double multicast_bytes = variant.paired ? (tile.swapped ? weight_bytes : x_bytes) : 0;
  const bool two_fit = !schedule.persistent && tile.consumers() * tile.tokens <= 64 &&
                       tile.consumers() < 4 &&
                       2 * schedule.shared_bytes <= device.shared_bytes_per_block;
  const double resident = two_fit ? 2 : 1;
  const double exposed = ordinary * kOrdinaryExposed + (fp4 && !bf16 ? kFoldExposed : 0);
  const double throughput =
      Overlap({tile.consumers() * (tensor + exposed), tile.consumers() * ordinary,
               (x_bytes + weight_bytes) / kMultiprocessorRate});
  const double refill =
      (kMemoryLatency + (x_bytes + weight_bytes) / kRefillRate) / (schedule.stages - 1);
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
  return CallTime(variant, problem, WgmmaLoad(device, variant, schedule, problem),
                  MemoryRate(device, variant, schedule, problem));
}

}  // namespace blockgemm::gpu

#include "kernels/gpu/multiply/wgmma/cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/gpu/multiply/cost.h"
#include "kernels/uneven.h"

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond. bench/fit_cost_model.py fits them to sweeps on an H100.
constexpr double kMemoryLatency = 17.9;
constexpr double kRefillRate = 43;  // Of one stage.
constexpr double kMemoryRate = 3730;
constexpr double kMultiprocessorRate = 144;
// Memory delivers less to a second and a third block that load the same weights, to waves of blocks
// that each start with an empty ring, to fewer multiprocessors, and in short copies. Large stages
// cost too, unless the tile is fused and has no X to wait for behind them.
constexpr double kSlowerPerReader = 0.427;
constexpr double kSlowerInWaves = 0.186;
constexpr double kBusyShareExponent = 0.284;
constexpr double kShortCopyBytes = 2140;
constexpr double kSlowerPerStageByte = 0.00000133;

// Of one 64-row block and tile of K.
constexpr double kTensorPerTokenByte = 0.736;
constexpr double kPromotePerToken = 0.0976;
constexpr double kPromotePairsPerToken = 0.00755;
constexpr double kScalePerToken = 1.38;
constexpr double kSwappedPerRow = 0.00168;
constexpr double kFetch = 50.6;
constexpr double kFetchUndecoded = 52.1;
constexpr double kFold = 29;
constexpr double kWidenFp4 = 105;
constexpr double kWidenFp8 = 127;
constexpr double kStageLatency = 2.5;
constexpr double kChunkLatency = 2.07;
constexpr double kScaleLatency = 27.5;
// The share of ordinary instructions that the tensor cores do not hide: from one warp, and from
// all.
constexpr double kLoneExposed = 0.0472;
constexpr double kOrdinaryExposed = 0.844;
constexpr double kFoldExposed = 38.7;

constexpr double kWgmmaStart = 1050;
constexpr double kWalkStart = 165;
constexpr double kStorePerToken = 6.53;
constexpr double kPartsStart = 506;
constexpr double kPartsPerToken = 0.536;
constexpr double kClusterStart = 11.4;
constexpr double kClusterPerBlock = 117;
constexpr double kClusterPerToken = 7.9;
constexpr double kExchangeStart = 1490;
constexpr double kExchangePerToken = 12.8;
constexpr double kPairStart = 798;
constexpr double kRingFills = 1890;
constexpr double kResidentStart = 791;
constexpr double kResidentPerTile = 34.5;
constexpr double kResidentPerFp4Tile = 37.7;
constexpr double kResidentPerFp8BlockTile = 10.6;

// Set by hand, from layers and uneven stacks, which the fit omits.
constexpr int kLookUp = 250;      // Of a tile's matrix.
constexpr int kNoPrefetch = 700;  // Only in one round does a layer ask for its next weights.

double RoutingTime(const Variant& variant, const Problem& problem, double rounds) {
  if (rounds == 1 || !(problem.in_layer || HasUnevenGroups(problem))) return 0;
  const bool unsorted = problem.in_layer && variant.feed == Feed::kFused;
  return kLookUp * (rounds - 1) + (unsorted ? kNoPrefetch : 0);
}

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
  const WgmmaTile& tile = kWgmmaTiles[variant.tile];
  const double copy_bytes = tile.depth * LayoutOf(problem.shape).bytes();
  const double short_copies = kShortCopyBytes / copy_bytes;
  const double slowdown =
      (1 + kSlowerPerReader * std::min(readers - 1, 2.0)) *
      (1 + (rounds.count > 1 && !schedule.persistent ? kSlowerInWaves : 0)) *
      (1 + short_copies * short_copies) *
      (1 + (tile.fused ? 0 : kSlowerPerStageByte * copy_bytes * tile.row_groups));
  return kMemoryRate * std::pow(busy_share, kBusyShareExponent) / slowdown;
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
  // Blocks take the tiles of tokens in turn, but uneven groups one after another.
  const bool keeps_tokens = schedule.persistent && schedule.blocks % schedule.token_tiles == 0 &&
                            (problem.in_layer || !HasUnevenGroups(problem));
  const double between_tiles =
      (schedule.persistent ? ends - kWgmmaStart : ends) + (keeps_tokens ? 0 : prepare);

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
          ends + stalled + (rounds > 1 ? kWalkStart : 0) + RoutingTime(variant, problem, rounds),
          1 / waves, last_share};
}

}  // namespace

double WgmmaTime(const Device& device, const Variant& variant, const WgmmaSchedule& schedule,
                 const Problem& problem) {
  return CallTime(variant, problem, WgmmaLoad(device, variant, schedule, problem),
                  MemoryRate(device, variant, schedule, problem));
}

}  // namespace blockgemm::gpu

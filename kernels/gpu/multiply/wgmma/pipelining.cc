#include "kernels/gpu/multiply/wgmma/pipelining.h"

#include <algorithm>

namespace blockgemm::gpu {
namespace {

// When memory is the limit, deeper queues only share it less fairly: some multiprocessors end
// early, and the rest cannot use the bandwidth that they leave.
constexpr int kBytesInFlight = 8100 << 10;  // Of all blocks together.
// A ring that leaves room for a second block.
constexpr int kSharedRingBytes = 48 << 10;
constexpr int kLeastStages = 4;
// Clusters of two always fit, so a tile that needs a counter has at least three blocks.
constexpr int kMostExchangingBlocks = 3 * kArrivalCounters;

// The partial sums that a block adds up, in fours.
int PartialQuads(const WgmmaTile& tile, int64_t m, int k_split) {
  const auto tokens = static_cast<int>(std::min<int64_t>(m, tile.tokens));
  return tile.consumers() * kWarpgroup * CeilDiv(tokens, 8 * k_split) * k_split;
}

int TileTokens(const Device& device, const Variant& variant, const Problem& problem, bool even) {
  const WgmmaTile& tile = kWgmmaTiles[variant.tile];
  if (tile.fused)
    return FusedTileTokens(MostResidentTokens(device, variant, problem.shape), problem, even);
  return tile.tokens * (variant.paired && tile.swapped ? 2 : 1);
}

// No more than finish in as few rounds, since a thin last round could not keep memory busy. If they
// are a multiple of the tiles of tokens, a fused block stays with one and prepares it only once.
int64_t ClustersForEvenRounds(const WgmmaTile& tile, int64_t work, int64_t token_tiles, int room) {
  const int64_t fewest = CeilDiv(work, CeilDiv<int64_t>(work, room));
  const int64_t in_step = CeilDiv(fewest, token_tiles) * token_tiles;
  return tile.fused && in_step <= room ? in_step : fewest;
}

}  // namespace

// A cluster must lie within one group of 16 or 18 multiprocessors, which leaves some over.
int BlocksAtOnce(const Device& device, int cluster) {
  const int usable = cluster > 2 ? device.multiprocessors * 9 / 10 : device.multiprocessors;
  return usable / cluster * cluster;
}

int64_t MostExchangeBytes(int64_t m) {
  int quads = 0;
  for (const WgmmaTile& tile : kWgmmaTiles)
    quads = std::max({quads, PartialQuads(tile, m, 3), PartialQuads(tile, m, 4)});
  return 256 + int64_t{kMostExchangingBlocks} * quads * 16;
}

int MostStages(const Device& device, const WgmmaShared& shared, int other_bytes) {
  const int room = device.shared_bytes_per_block - shared.first_stage - other_bytes;
  return std::min(kMaxStages, room / shared.stage_bytes);
}

int MostResidentTokens(const Device& device, const Variant& variant, const WeightShape& shape) {
  const Packing packing = PackingOf(InfoOf(shape));
  const WgmmaTile& tile = kWgmmaTiles[variant.tile];
  const WgmmaShared shared(tile, packing, variant.unit);
  const int room =
      device.shared_bytes_per_block - shared.first_stage - kLeastStages * shared.stage_bytes;
  int tokens = tile.consumers() * 2;
  while (tokens > 0 && ResidentShared::Bytes(KTiles(shape), packing, variant.unit, tokens) > room) {
    --tokens;
  }
  return tokens;
}

WgmmaSchedule::WgmmaSchedule(const Device& device, const Variant& variant, const Problem& problem,
                             const OperandCases& cases)
    : Schedule(variant, problem, cases.even, TileTokens(device, variant, problem, cases.even)) {
  const WgmmaTile& tile = kWgmmaTiles[variant.tile];
  cluster = variant.paired ? 2 : variant.k_split;
  const int64_t work = token_tiles * (PairsRows(variant) ? CeilDiv(row_tiles, 2) : row_tiles);
  // Whole sums leave from registers, for which the general epilogue is too long.
  const bool in_registers = variant.parts == 1 && (cases.stored_columns >= 2 || tile.swapped);
  const bool split_in_rounds =
      tile.depth > 1 && tile.may_persist() && cluster == 1 && work > device.multiprocessors;
  persistent = in_registers || split_in_rounds;
  const int room = device.multiprocessors / cluster;
  int64_t clusters = work;
  if (persistent && work > room)
    clusters = cases.even ? ClustersForEvenRounds(tile, work, token_tiles, room) : room;
  blocks = clusters * cluster;
  threads = tile.threads();
  if (!tile.fused)
    workspace = Workspace::For(problem.m, token_tiles * tile_tokens, k_tiles, variant.form);
  bool one_wave = blocks <= BlocksAtOnce(device, cluster);
  // Blocks that would all fit, but not as clusters, exchange their partial sums through L2.
  if (!one_wave && blocks <= std::min(device.multiprocessors, kMostExchangingBlocks) &&
      !tile.fused && problem.shape.l == 1 && !cases.listed && cases.spare_room) {
    one_wave = true;
    exchange = CeilDiv<int64_t>(workspace.bytes, 256) * 256;
    exchange_pitch = PartialQuads(tile, problem.m, variant.k_split);
    workspace.bytes = exchange + blocks * exchange_pitch * 16;
  }
  DivideShared(device, variant, problem, CeilDiv(work, std::max<int64_t>(clusters, 1)),
               cases.even && one_wave, cases.unsorted);
}

void WgmmaSchedule::DivideShared(const Device& device, const Variant& variant,
                                 const Problem& problem, int64_t block_tiles, bool alone,
                                 bool unsorted) {
  const WgmmaTile& tile = kWgmmaTiles[variant.tile];
  const Packing packing = PackingOf(InfoOf(problem.shape));
  const WgmmaShared shared(tile, packing, variant.unit);
  const auto resident_bytes = static_cast<int>(
      (tile.fused ? ResidentShared::Bytes(k_tiles, packing, variant.unit, tile_tokens) : 0) +
      (unsorted ? ResidentShared::GatedBytes(k_tiles) : 0));
  const int sum_bytes =
      persistent && tile.depth == 1 ? 0 : PartialQuads(tile, tile.tokens, variant.k_split) * 16;
  const int weight_bytes = shared.x_scales - shared.blocks;
  const bool streams = tile.streams() && token_tiles <= problem.groups;

  int most = MostStages(device, shared, resident_bytes);
  if (streams && !alone) {
    most = std::min(most, std::max(kLeastStages, 1 + CeilDiv(kSharedRingBytes, weight_bytes)));
  }
  // Partial sums with room of their own spare a barrier. Others replace the stages, which a
  // persistent block is already filling again.
  const int beside_sums = MostStages(device, shared, resident_bytes + sum_bytes);
  stages =
      static_cast<int>(std::clamp<int64_t>(CeilDiv(k_tiles, variant.parts) * block_tiles, 2, most));
  const bool apart = persistent || ((tile.tokens <= 32 || (alone && tile.streams())) &&
                                    beside_sums >= std::min(stages, kLeastStages));
  if (apart) stages = std::min(stages, beside_sums);
  stages_in_flight =
      streams && alone
          ? std::clamp(kBytesInFlight / weight_bytes / std::max<int>(blocks, 1), 2, stages)
          : stages;

  const int ring_end = shared.first_stage + stages * shared.stage_bytes;
  partial_sums = apart ? ring_end : shared.first_stage;
  resident = std::max(ring_end, partial_sums + sum_bytes);
  shared_bytes = resident + resident_bytes;
  // Where two blocks fit a multiprocessor, some are placed so while other multiprocessors idle.
  if (alone) {
    shared_bytes = std::max(shared_bytes, device.shared_bytes_per_block / 2 + 1024);
  }
}

}  // namespace blockgemm::gpu

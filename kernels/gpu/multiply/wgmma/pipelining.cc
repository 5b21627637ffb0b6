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

int TileTokens(const Device& device, const Variant& variant, const Problem& problem, bool even) {
  const WgmmaTile& tile = kWgmmaTiles[variant.tile];
  if (tile.fused)
    return FusedTileTokens(MostResidentTokens(device, variant, problem.shape), problem, even);
  return tile.tokens * (variant.paired && tile.swapped ? 2 : 1);
}

}  // namespace

// A cluster must lie within one group of 16 or 18 multiprocessors, which leaves some over.
int BlocksAtOnce(const Device& device, int cluster) {
  const int usable = cluster > 2 ? device.multiprocessors * 9 / 10 : device.multiprocessors;
  return usable / cluster * cluster;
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
  persistent = variant.parts == 1 && (cases.stored_columns >= 2 || tile.swapped);
  cluster = variant.paired ? 2 : variant.k_split;
  const int64_t work = token_tiles * (PairsRows(variant) ? CeilDiv(row_tiles, 2) : row_tiles);
  const int64_t clusters =
      persistent ? std::min<int64_t>(work, device.multiprocessors / cluster) : work;
  blocks = clusters * cluster;
  threads = tile.threads();
  if (!tile.fused)
    workspace = Workspace::For(problem.m, token_tiles * tile_tokens, k_tiles, variant.form);
  DivideShared(device, variant, problem, CeilDiv(work, std::max<int64_t>(clusters, 1)),
               cases.even && blocks <= BlocksAtOnce(device, cluster));
}

void WgmmaSchedule::DivideShared(const Device& device, const Variant& variant,
                                 const Problem& problem, int64_t block_tiles, bool alone) {
  const WgmmaTile& tile = kWgmmaTiles[variant.tile];
  const Packing packing = PackingOf(InfoOf(problem.shape));
  const WgmmaShared shared(tile, packing, variant.unit);
  const auto resident_bytes = static_cast<int>(
      tile.fused ? ResidentShared::Bytes(k_tiles, packing, variant.unit, tile_tokens) : 0);
  const int sum_bytes = persistent
                            ? 0
                            : tile.consumers() * kBlockRows * 4 * 8 *
                                  CeilDiv(tile.tokens / 8, variant.k_split) * variant.k_split;
  const int weight_bytes = shared.x_scales - shared.blocks;
  const bool streams = tile.streams() && token_tiles <= problem.groups;

  int most = MostStages(device, shared, resident_bytes);
  if (streams && !alone) {
    most = std::min(most, std::max(kLeastStages, 1 + CeilDiv(kSharedRingBytes, weight_bytes)));
  }
  // Partial sums with room of their own spare a barrier. Others replace the stages.
  const int beside_sums = MostStages(device, shared, resident_bytes + sum_bytes);
  stages =
      static_cast<int>(std::clamp<int64_t>(CeilDiv(k_tiles, variant.parts) * block_tiles, 2, most));
  const bool apart = (tile.tokens <= 32 || (alone && tile.streams())) &&
                     beside_sums >= std::min(stages, kLeastStages);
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

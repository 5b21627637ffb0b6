#include "kernels/gpu/multiply/portable/cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/gpu/multiply/cost.h"
#include "kernels/gpu/multiply/portable/tiles.h"

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond. bench/fit_cost_model.py fits them to sweeps on an H100.
constexpr double kMmaMemoryRate = 2640;
constexpr double kMmaStart = 2710;
constexpr double kMmaWiden = 149;
constexpr double kMmaPerToken = 0.0743;
constexpr double kMmaLatency = 397;
constexpr double kMmaMultiprocessorRate = 28.4;
constexpr double kMmaPerPart = 0.342;
constexpr double kFusedStart = 1.06;
constexpr double kFusedPerTile = 0.324;
constexpr double kFusedPerTurn = 100;
constexpr double kFusedFp8Block = 14;

Load PortableLoad(const Device& device, const Variant& variant, const Schedule& schedule,
                  const Problem& problem) {
  const PortableTile& tile = kPortableTiles[variant.tile];
  const BlockLayout layout = LayoutOf(problem.shape);
  const double tokens = std::min<double>(schedule.tile_tokens, CeilDiv(problem.m, problem.groups));
  const double steps = CeilDiv(schedule.k_tiles, variant.parts);
  const double quads = tile.warps * tile.warp_tiles / 4.0;
  const double x_bytes = tokens * schedule.k_tiles * kTileK * 2;
  const double bytes = steps * quads * layout.bytes() + x_bytes;
  const double compute = steps * quads * (kMmaWiden + kMmaPerToken * tile.tokens());

  double fused = 0;
  if (tile.fused()) {
    const int team_warps = tile.warps / schedule.tile_tokens;
    fused = kFusedStart + kFusedPerTurn * CeilDiv(schedule.k_tiles, 2 * team_warps) +
            kFusedPerTile * tokens * schedule.k_tiles * (layout.float_scale ? kFusedFp8Block : 1);
  }
  const double ends = kMmaStart + kMmaPerPart * variant.parts;
  const double rounds = std::ceil(static_cast<double>(schedule.blocks) / device.multiprocessors);
  const double resident = tile.blocks_per_multiprocessor();
  const double latency = kMmaLatency * steps * tile.warp_tiles * layout.row_words / 2 /
                         std::max(tile.loads_ahead, layout.row_words / 2);
  return {
      TimeOfBlocks(rounds, resident, Overlap({compute, bytes / kMmaMultiprocessorRate}), latency) +
          (rounds - 1) * fused + (std::ceil(rounds / resident) - 1) * ends,
      static_cast<double>(schedule.blocks) * bytes, ends + fused};
}

}  // namespace

double PortableTime(const Device& device, const Variant& variant, const Schedule& schedule,
                    const Problem& problem) {
  return CallTime(variant, problem, PortableLoad(device, variant, schedule, problem),
                  kMmaMemoryRate);
}

}  // namespace blockgemm::gpu

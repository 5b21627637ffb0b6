#include "kernels/gpu/multiply/scaled/cost.h"

#include <cmath>

#include "kernels/gpu/multiply/scaled/tiles.h"

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond. This kernel has not been timed: the numbers are the
// portable kernel's on an H100, rounded, so that the two compare by the work that they do.
constexpr double kLaunches = 3700;
constexpr double kMemoryRate = 3000;
constexpr double kMultiprocessorRate = 50;
constexpr double kLoadLatency = 500;
constexpr double kPerPart = 50;

}  // namespace

double ScaledTime(const Device& device, const Variant& variant, const Schedule& schedule,
                  const Problem& problem) {
  const double k = schedule.k_tiles * kTileK;
  const double row_bytes = 1.0 * schedule.k_tiles * LayoutOf(problem.shape).bytes() / kBlockRows;
  const double code_bytes = variant.unit == Unit::kE2M1 ? 0.5 : 1;
  const auto n = static_cast<double>(problem.shape.n);
  const double memory = static_cast<double>(problem.groups) * n * row_bytes / kMemoryRate;
  // Each wave loads its own weights and tokens.
  const ScaledTile& tile = kScaledTiles[variant.tile];
  const int row_waves = tile.waves / variant.k_split;
  const double bytes =
      row_waves * (tile.wave_rows() * row_bytes + tile.tokens() * k * code_bytes / 2);
  const double latency =
      kLoadLatency * CeilDiv(schedule.k_tiles, variant.k_split * tile.tiles_ahead);
  const double rounds = std::ceil(static_cast<double>(schedule.blocks) / device.multiprocessors);
  const double block =
      std::hypot(bytes / kMultiprocessorRate, latency) + kPerPart * variant.k_split;
  return kLaunches + std::hypot(memory, rounds * block);
}

}  // namespace blockgemm::gpu

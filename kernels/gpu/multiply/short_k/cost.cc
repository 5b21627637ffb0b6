#include "kernels/gpu/multiply/short_k/cost.h"

#include <algorithm>
#include <cmath>

#include "kernels/gpu/multiply/cost.h"
#include "kernels/gpu/multiply/short_k/tiles.h"

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond. bench/fit_cost_model.py fits them to sweeps on an H100.
// They are of a warp alone on its scheduler.
constexpr double kShortStart = 640;
constexpr double kShortPerStrip = 180;
constexpr double kShortPerOctet = 7.36;
constexpr double kShortPerPairedOctet = 7.01;
constexpr double kShortPerFloatOctet = 87.6;
constexpr double kShortPerNvfp4Octet = 682;
constexpr double kShortPerQuad = 11.9;
constexpr double kShortSharing = 0.463;  // What a second warp adds.
constexpr double kShortMultiprocessorRate = 93.2;
constexpr double kShortPerWeightByte = 0.000198;

double QuantizeOctet(const Recipe& recipe) {
  if (!recipe.quantizes) return kShortPerOctet;
  if (recipe.format == Format::kNvfp4) return kShortPerOctet + kShortPerNvfp4Octet;
  const bool in_pairs = InfoOf(recipe.format).scale_type == ScaleType::kE8M0;
  return kShortPerOctet + (in_pairs ? kShortPerPairedOctet : kShortPerFloatOctet);
}

}  // namespace

// Little overlaps in so short a kernel.
double ShortTime(const Device& device, const Variant& variant, const Schedule& schedule,
                 const Problem& problem) {
  const ShortTile& tile = kShortTiles[variant.tile];
  const double strip_bytes = LayoutOf(problem.shape).bytes() / 4.0;
  const double tokens = std::min<double>(tile.tokens(), static_cast<double>(problem.m));
  const double bytes = schedule.k_tiles * (tile.strips * strip_bytes + tokens * kTileK * 2);
  const double warp = tile.octets * QuantizeOctet(problem.recipe) +
                      tile.strips * (kShortPerStrip + tile.octets * kShortPerQuad);
  const double rounds = std::ceil(static_cast<double>(schedule.blocks) / device.multiprocessors);
  const double others = rounds * tile.warps / 4 - 1;
  const double weight_bytes = schedule.row_tiles * tile.strips * strip_bytes * schedule.k_tiles;
  return LaunchTime() +
         (kShortStart + warp * (1 + others * kShortSharing) +
          rounds * bytes / kShortMultiprocessorRate + weight_bytes * kShortPerWeightByte);
}

}  // namespace blockgemm::gpu

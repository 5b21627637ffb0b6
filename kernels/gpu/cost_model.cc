#include "kernels/gpu/cost_model.h"

#include <algorithm>
#include <cmath>

namespace blockgemm::gpu {

double EstimateMicroseconds(const Device& device, const Variant& variant, const Problem& problem) {
  const Schedule schedule(device, variant, problem, true);
  const Packing packing = PackingOf(problem.shape.format);
  const double block_bytes = LayoutOf(packing).bytes();
  const double clock = 1750;
  const double tiles = double(schedule.token_tiles) * schedule.row_tiles;
  const bool wgmma = variant.family == Family::kWgmma;
  const int split = wgmma ? variant.k_split : 1;
  const double sms = split == 4 ? 120 : device.multiprocessors;
  const double waves = std::ceil(tiles * split / sms);
  const double steps =
      std::ceil(double(schedule.k_tiles) / variant.parts()) * variant.parts() / split;
  const double blocks = steps * variant.rows() / 64.0;
  const double tensor =
      std::max(8, schedule.tile_tokens) * 2.0 * SizeOf(variant.unit) * (wgmma ? 1.08 : 2);
  const double decode = variant.unit == Unit::kBf16 ? 200 : 140;
  const double x_bytes = steps * std::min<double>(schedule.tile_tokens, wgmma ? 256 : problem.m) *
                         128 * SizeOf(variant.unit) / (variant.paired ? 2 : 1);
  const double feed = (blocks * block_bytes + x_bytes) / 36;
  const double dram =
      problem.groups * std::ceil(problem.shape.n / 64.0) * schedule.k_tiles * block_bytes / 3.2e6;
  const double extra = (variant.fused() ? schedule.tile_tokens * schedule.k_tiles * 16.0 : 0) +
                       (split > 1 ? 900 : 0) + (wgmma ? 600 + schedule.tile_tokens * 6 : 200);
  const double sm = waves * (std::max(blocks * std::max(tensor, decode), feed) + extra) / clock;
  return 1.4 + (variant.fused() ? 0 : 1.0) + std::cbrt(dram * dram * dram + sm * sm * sm);
}

}  // namespace blockgemm::gpu

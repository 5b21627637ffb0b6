#include "kernels/gpu/multiply/family.h"

#include <algorithm>

namespace blockgemm::gpu {
namespace {

int64_t AlignUp(int64_t bytes) { return CeilDiv<int64_t>(bytes, 256) * 256; }

int64_t TokenTiles(const Problem& problem, bool even, int tile_tokens) {
  if (even)
    return problem.groups * CeilDiv<int64_t>(CeilDiv(problem.m, problem.groups), tile_tokens);
  // Each group wastes less than one tile.
  return (problem.m + std::min(problem.groups, problem.m) * (tile_tokens - 1)) / tile_tokens;
}

}  // namespace

Workspace Workspace::For(int64_t m, int64_t slots, int k_tiles, OperandForm form) {
  const int64_t block_scales = kMultipliers + AlignUp(m * 4);
  const int64_t values = block_scales + AlignUp(slots * k_tiles * 4);
  const int pitch = form == OperandForm::kE4M3Tiles ? k_tiles * kTileK : Bf16RowPitch(k_tiles);
  return {block_scales, values, values + slots * pitch};
}

Schedule::Schedule(const Variant& variant, const Problem& problem, bool even, int tile_tokens)
    : k_tiles(KTiles(problem.shape)),
      tile_tokens(tile_tokens),
      token_step(tile_tokens),
      token_tiles(TokenTiles(problem, even, tile_tokens)),
      row_tiles(static_cast<int>(CeilDiv<int64_t>(problem.shape.n, variant.rows))),
      blocks(token_tiles * row_tiles) {
  const int64_t rows = variant.feed == Feed::kFused ? 0 : problem.m;
  workspace = Workspace::For(rows, rows, k_tiles, variant.form);
}

bool SuitsFp8Units(const Problem& problem) {
  const auto fits = [](Format format, Element element) {
    return format != Format::kNvfp4 && element != Element::kE5M2;
  };
  return problem.accumulation != Accumulation::kPrecise && !problem.wide_scales &&
         problem.recipe.quantizes && fits(problem.recipe.format, problem.recipe.element) &&
         fits(problem.shape.format, problem.shape.element);
}

bool SuitsScaledUnits(Unit unit, const Problem& problem) {
  const Recipe& recipe = problem.recipe;
  return problem.accumulation != Accumulation::kPrecise && recipe.quantizes &&
         recipe.element == (unit == Unit::kE2M1 ? Element::kE2M1 : Element::kE4M3) &&
         InfoOf(recipe.format).scale_type == InfoOf(problem.shape.format).scale_type;
}

int FusedTileTokens(int most, const Problem& problem, bool even) {
  const uint64_t group_rows = even ? CeilDiv(problem.m, problem.groups) : problem.m;
  return static_cast<int>(std::min(std::bit_floor<uint64_t>(most), std::bit_ceil(group_rows)));
}

Launch TileLaunch(const Device& device, const Product& product) {
  constexpr int kMostBlocksInY = 32768;
  const Schedule& schedule = product.schedule;
  const int layers = CeilDiv(schedule.row_tiles, kMostBlocksInY);
  const bool follows_ours =
      product.variant->feed != Feed::kFused || product.unsorted.first_product != nullptr;
  return {.grid = dim3(schedule.token_tiles, CeilDiv(schedule.row_tiles, layers), layers),
          .threads = schedule.threads,
          .shared_bytes = schedule.shared_bytes,
          .cluster = schedule.cluster,
          .starts_early = follows_ours && device.architecture >= kHopper};
}

absl::Status EnqueueOnTiles(const Device& device, const Product& product, void* stream) {
  const Variant& variant = *product.variant;
  const Schedule& schedule = product.schedule;
  MultiplyParams params = product.params;
  params.k_split_log2 = Log2(variant.k_split);
  params.prepare.row_warps_log2 =
      Log2(std::max(schedule.threads / kLanes / schedule.tile_tokens, 1));
  return Enqueue(variant.family->Kernel(variant, product.packing, product.cases.input),
                 TileLaunch(device, product), &params, stream);
}

}  // namespace blockgemm::gpu

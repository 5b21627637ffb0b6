#include "kernels/gpu/plan/product.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "base/errors.h"
#include "kernels/gpu/layout/pack.h"
#include "kernels/gpu/plan/tactics.h"

namespace blockgemm::gpu {
namespace {

// What memory delivers before multiply is under way. X and its operands would queue behind more.
constexpr int kPrefetchBytes = 8000 << 10;
constexpr int kPrefetchSoonerBytes = 4000 << 10;  // When it is fused, or follows a sort.
// A short call gets this and a fraction of its weight, and a large X leaves less time to spare.
constexpr int kPrefetchShortBytes = 2000 << 10;
constexpr int kPrefetchFraction = 4;
constexpr int kPrefetchLessPerValue = 4;

template <typename T>
const T* PartOf(const PackedWeight& weight, int64_t offset) {
  return reinterpret_cast<const T*>(static_cast<const uint8_t*>(weight.data()) + offset);
}

// Everything but the groups, the workspace and the launch's shape.
PrepareParams DescribeInput(const PackedWeight& weight, const GemmOptions& options,
                            const Rows& rows) {
  const int64_t k = weight.spec().shape.k;
  const GlobalScales& given = options.activation.input_scale;
  const Recipe& recipe = options.activation.recipe;
  const bool has_plain_codes = recipe.element == Element::kE4M3 &&
                               recipe.format != Format::kMxfp8 &&
                               IsAligned(rows.x_scales, sizeof(float));
  const bool vectors = k % kChunkK == 0 && IsAligned(rows.x, 16) &&
                       (options.x_quantized ? has_plain_codes : SizeOf(options.x_type) == 2);
  return {.x = static_cast<const uint8_t*>(rows.x),
          .m = static_cast<int>(rows.m),
          .k = static_cast<int>(k),
          .k_tiles = static_cast<int>(CeilDiv<int64_t>(k, kTileK)),
          .input_case = InputCaseOf(
              recipe, k, vectors && !options.x_quantized && options.x_type == DType::kBf16),
          .type = options.x_type,
          .quantized = options.x_quantized,
          .vectors = vectors,
          .recipe = recipe,
          .given_kind = given.kind,
          .given_scale = given.values.empty() ? 1.0F : given.values[0],
          .given_scales = given.values.size() > 1
                              ? PartOf<float>(weight, PackedOffsets(weight.spec()).input_scales)
                              : nullptr,
          .x_scales = static_cast<const uint8_t*>(rows.x_scales)};
}

FinishParams DescribeOutput(const PackedWeight& weight, const GemmOptions& options,
                            const Rows& rows) {
  const WeightSpec& spec = weight.spec();
  const PackedOffsets offsets(spec);
  const float* own_bias = spec.bias.empty() ? nullptr : PartOf<float>(weight, offsets.bias);
  const void* c = options.beta == 0.0F ? nullptr : rows.c;
  const uintptr_t pair_bytes = SizeOf(options.y_type) * 2UL;
  const bool in_pairs = spec.shape.n % 2 == 0 && IsAligned(rows.y, pair_bytes) &&
                        IsAligned(c, pair_bytes) &&
                        (c == nullptr || options.c_type == options.y_type);
  const OutputCase pairs_case =
      c == nullptr ? static_cast<OutputCase>(options.y_type) : OutputCase::kWithC;
  return {.column_multipliers = PartOf<float>(weight, offsets.multipliers),
          .bias = options.bias != nullptr ? options.bias : own_bias,
          .c = c,
          .y = rows.y,
          .n = static_cast<int>(spec.shape.n),
          .alpha = options.alpha,
          .beta = options.beta,
          .c_type = options.c_type,
          .y_type = options.y_type,
          .output_case = in_pairs ? pairs_case : OutputCase::kGeneral};
}

int StoredColumns(const FinishParams& finish) {
  if (finish.output_case == OutputCase::kGeneral) return 1;
  return finish.n % 4 == 0 && IsAligned(finish.y, SizeOf(finish.y_type) * 4UL) ? 4 : 2;
}

// The head of each block row that multiply's first wave will read.
Prefetch FirstWeights(const Device& device, const Product& product) {
  const Variant& variant = *product.variant;
  const MultiplyParams& params = product.params;
  const Groups& groups = params.prepare.groups;
  if (groups.rows != nullptr || groups.expert_ids != nullptr) return {};
  const bool listed = groups.tiles != nullptr;
  const int64_t block_rows = int64_t{std::min(groups.count, params.prepare.m)} * params.row_blocks;
  const int64_t idle =
      (variant.feed == Feed::kFused || listed ? kPrefetchSoonerBytes : kPrefetchBytes) -
      int64_t{params.prepare.m} * params.prepare.k * kPrefetchLessPerValue;
  if (idle <= 0) return {};
  const int bytes = static_cast<int>(std::min(
      idle, kPrefetchShortBytes + block_rows * params.block_row_bytes / kPrefetchFraction));
  const int sharers = CeilDiv(groups.even_rows.value(), product.schedule.tile_tokens);
  const int64_t wave_rows = int64_t{device.multiprocessors} * variant.rows / sharers;
  // Several waves of an expert's short rows pass while L2 still holds what was asked for.
  const int64_t wanted =
      std::max<int64_t>(wave_rows / kBlockRows, listed ? bytes / params.block_row_bytes : 0);
  const int streams = static_cast<int>(std::clamp<int64_t>(wanted, 1, block_rows));
  const int share = CeilDiv(bytes / streams, 128) * 128;
  return {params.blocks, params.block_row_bytes, std::min(share, params.block_row_bytes), streams};
}

}  // namespace

absl::StatusOr<Product> PlanProduct(const Device& device, const PackedWeight& weight,
                                    const Variant& asked, const GemmOptions& options,
                                    const Rows& rows, const Grouping& grouping,
                                    const LaunchContext& context) {
  const WeightShape& shape = weight.spec().shape;
  const Problem problem{shape, weight.wide_scales(), rows.m, grouping.unsorted ? rows.m : shape.l,
                        options.activation.recipe};
  const PrepareParams input = DescribeInput(weight, options, rows);
  const FinishParams finish = DescribeOutput(weight, options, rows);
  OperandCases cases{.input = input.input_case,
                     .stored_columns = StoredColumns(finish),
                     .even = grouping.rows == nullptr && grouping.tiles == nullptr,
                     .listed = grouping.tiles != nullptr,
                     .unsorted = grouping.unsorted,
                     .routes_per_row = grouping.routes_per_row};
  const Packing packing = PackingOn(device, weight.spec());
  const Variant* const variant =
      VariantToRun(device, asked, packing, problem, cases, context.workspace_bytes);
  if (variant == nullptr) {
    return Invalid("the workspace has %d bytes, too few for tactic %s on these operands",
                   context.workspace_bytes, asked.name);
  }
  Schedule schedule = variant->family->ScheduleOf(device, *variant, problem, cases);
  if (context.workspace_bytes < schedule.workspace.bytes) {
    cases.spare_room = false;
    schedule = variant->family->ScheduleOf(device, *variant, problem, cases);
  }
  const Workspace& workspace = schedule.workspace;
  if (context.workspace_bytes < workspace.bytes || !IsAligned(context.workspace, 256)) {
    return Invalid("the workspace has %d bytes; tactic %s needs %d, aligned to 256",
                   context.workspace_bytes, variant->name, workspace.bytes);
  }
  if (schedule.token_tiles * schedule.row_tiles * schedule.cluster >
      std::numeric_limits<int>::max()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("m is ", rows.m, ", which takes tactic ", variant->name, " past 2^31 tiles"));
  }

  const BlockLayout layout = LayoutOf(packing, LayoutOf(shape).groups);
  auto* const scratch = static_cast<uint8_t*>(context.workspace);
  const MultiplyParams params{.prepare = input,
                              .finish = finish,
                              .blocks = PartOf<uint8_t>(weight, 0),
                              .block_row_bytes = schedule.k_tiles * layout.bytes(),
                              .row_blocks = static_cast<int>(CeilDiv<int64_t>(shape.n, kBlockRows)),
                              .row_tiles = schedule.row_tiles,
                              .element = shape.element,
                              .tile_groups = static_cast<uint8_t>(layout.groups)};
  Product product{variant, packing, problem, cases, schedule, params, scratch};
  PrepareParams& prepare = product.params.prepare;
  prepare.call_largest = reinterpret_cast<uint32_t*>(scratch);
  prepare.groups = {.rows = grouping.rows,
                    .count = static_cast<int>(shape.l),
                    .even_rows = Divisor(CeilDiv(rows.m, shape.l)),
                    .even_tiles = Divisor(CeilDiv(schedule.token_tiles, shape.l)),
                    .tile_tokens = Divisor(schedule.tile_tokens),
                    .tiles = grouping.tiles,
                    .expert_ids = grouping.expert_ids};
  prepare.prefetch = FirstWeights(device, product);
  prepare.operands = {
      .values = scratch + workspace.values,
      .block_scales =
          layout.float_scale ? reinterpret_cast<float*>(scratch + workspace.block_scales) : nullptr,
      .multipliers = reinterpret_cast<float*>(scratch + Workspace::kMultipliers),
      .meets_swizzled = layout.swizzled};
  variant->family->Arrange(product);
  return product;
}

}  // namespace blockgemm::gpu

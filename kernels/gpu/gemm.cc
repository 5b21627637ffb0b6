#include "kernels/gpu/gemm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <limits>

#include "absl/strings/str_cat.h"
#include "kernels/gpu/entry_points.h"
#include "kernels/gpu/kernel_table.h"
#include "kernels/gpu/pack.h"
#include "kernels/gpu/runtime.h"
#include "kernels/status.h"

namespace blockgemm::gpu {
namespace {

int Knob(const char* name, int fallback) {
  const char* v = getenv(name);
  return v ? atoi(v) : fallback;
}  // KNOB

bool IsAligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

int Log2(int power_of_two) { return std::countr_zero(static_cast<unsigned>(power_of_two)); }

struct Launch {
  dim3 grid;
  int threads = kPrepareWarps * kLanes;
  int shared_bytes = 0;
  int cluster = 1;
  bool starts_early = false;  // Before the previous kernel ends; it then waits where it must.
};

absl::Status Enqueue(const void* kernel, const Launch& launch, void* params, void* stream) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (launch.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{launch.grid,
                                  dim3(launch.threads),
                                  static_cast<size_t>(launch.shared_bytes),
                                  static_cast<cudaStream_t>(stream),
                                  attributes.data(),
                                  count};
  return Check(cudaLaunchKernelExC(&config, kernel, &params), "launch a kernel");
}

template <typename T>
const T* PartOf(const PackedWeight& weight, int64_t offset) {
  return reinterpret_cast<const T*>(static_cast<const uint8_t*>(weight.data()) + offset);
}

// Everything but the groups and the workspace.
PrepareParams DescribeInput(const PackedWeight& weight, const GemmOptions& options,
                            const Rows& rows) {
  const int64_t k = weight.spec().shape.k;
  const GlobalScales& given = options.activation.input_scale;
  return {.x = static_cast<const uint8_t*>(rows.x),
          .x_scales = static_cast<const uint8_t*>(rows.x_scales),
          .m = static_cast<int>(rows.m),
          .k = static_cast<int>(k),
          .k_tiles = static_cast<int>(CeilDiv<int64_t>(k, kTileK)),
          .type = options.x_type,
          .quantized = options.x_quantized,
          .vectors = !options.x_quantized && SizeOf(options.x_type) == 2 && k % kChunkK == 0 &&
                     IsAligned(rows.x, 16),
          .recipe = options.activation.recipe,
          .given_kind = given.kind,
          .given_scale = given.values.empty() ? 1.0F : given.values[0],
          .given_scales = given.values.size() > 1
                              ? PartOf<float>(weight, PackedOffsets(weight.spec()).input_scales)
                              : nullptr};
}

FinishParams DescribeOutput(const PackedWeight& weight, const GemmOptions& options,
                            const Rows& rows) {
  const WeightSpec& spec = weight.spec();
  const PackedOffsets offsets(spec);
  const float* own_bias = spec.bias.empty() ? nullptr : PartOf<float>(weight, offsets.bias);
  const void* c = options.beta == 0.0F ? nullptr : rows.c;
  return {.column_multipliers = PartOf<float>(weight, offsets.multipliers),
          .bias = options.bias != nullptr ? options.bias : own_bias,
          .c = c,
          .y = rows.y,
          .n = static_cast<int>(spec.shape.n),
          .alpha = options.alpha,
          .beta = options.beta,
          .c_type = options.c_type,
          .y_type = options.y_type,
          .plain = c == nullptr && SizeOf(options.y_type) == 2 && spec.shape.n % 2 == 0 &&
                   IsAligned(rows.y, 4)};
}

// With few rows, latency counts: a thread gets one chunk, and blocks share a long row. With many,
// bandwidth does: a thread gets as many chunks as it can hold.
Launch SpreadRows(const Device& device, PrepareParams& params) {
  const int warp_turns = CeilDiv(params.k_tiles * kTileK, kLanes * kChunkK);
  const bool few = int64_t{params.m} * warp_turns <=
                   int64_t{device.multiprocessors} * kPrepareWarps * Knob("K_FEW", 4);
  const auto at_most = [](int wanted, int limit) {
    return std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(wanted))), limit);
  };
  const int row_warps = at_most(few ? warp_turns : CeilDiv(warp_turns, kHeldChunks), kPrepareWarps);
  params.row_warps_log2 = Log2(row_warps);
  params.slices = few ? at_most(CeilDiv(warp_turns, row_warps), Knob("K_SLICES", kHeldChunks)) : 1;
  return {.grid = dim3(CeilDiv(params.m, kPrepareWarps / row_warps), params.slices)};
}

absl::Status EnqueuePrepare(const Device& device, const Variant& variant, PrepareParams params,
                            void* stream) {
  const Launch launch = SpreadRows(device, params);
  if (params.recipe.source == ScaleSource::kCall && !params.quantized) {
    BLOCKGEMM_RETURN_IF_ERROR(
        Check(cudaMemsetAsync(params.call_largest, 0, 4, static_cast<cudaStream_t>(stream)),
              "clear a call's scale"));
    BLOCKGEMM_RETURN_IF_ERROR(
        Enqueue(MeasureCallKernel(), {.grid = launch.grid.x}, &params, stream));
  }
  if (variant.fused()) return absl::OkStatus();
  return Enqueue(PrepareKernel(variant.form()), launch, &params, stream);
}

Launch ArrangePortable(const Schedule& schedule, MultiplyParams& params) {
  constexpr int kMostBlocksInY = 32768;
  params.prepare.row_warps_log2 = Log2(std::max(kPortableWarps / schedule.tile_tokens, 1));
  const int layers = CeilDiv(schedule.row_tiles, kMostBlocksInY);
  return {.grid = dim3(params.token_tiles, CeilDiv(schedule.row_tiles, layers), layers)};
}

Launch ArrangeWgmma(const Variant& variant, const Schedule& schedule, Packing packing,
                    MultiplyParams& params) {
  const int kEarlyBytes = Knob("K_EARLY", 64)
                          << 10;  // What a multiprocessor reads while prepare runs.
  const int64_t kBandBytes = Knob("K_BAND", 16) << 20;  // Of X, that stay in L2.
  const int stage_bytes = kWgmmaTiles[variant.tile].consumers() * LayoutOf(packing).bytes();
  const int64_t token_tile_bytes =
      int64_t{schedule.tile_tokens} * schedule.k_tiles * kTileK * SizeOf(variant.unit);
  params.stages = std::max(2, std::min(schedule.stages, Knob("K_STAGES", 16)));
  params.early_stages = CeilDiv(kEarlyBytes, stage_bytes);
  params.band_tiles =
      static_cast<int>(std::clamp<int64_t>(kBandBytes / token_tile_bytes, 1, params.token_tiles));
  params.cluster_log2 = Log2(schedule.cluster);
  params.weights_read_once = Knob("K_ONCE", 1) && params.token_tiles <= params.prepare.groups.count;
  params.paired = variant.paired;
  return {.grid = dim3(schedule.blocks), .cluster = schedule.cluster};
}

absl::Status CheckCall(const Device& device, const PackedWeight& weight, const Tactic& tactic,
                       const GemmOptions& options, const Problem& problem, bool even) {
  if (problem.m < 0 || problem.m > kMaxM) {
    return absl::InvalidArgumentError(
        absl::StrCat("m is ", problem.m, "; it must be 0 to ", kMaxM));
  }
  if (even && problem.m % problem.groups != 0) {
    return absl::InvalidArgumentError(absl::StrCat("m is ", problem.m, ", which ", problem.groups,
                                                   " matrices cannot share; pass group_rows"));
  }
  if (tactic.id < 0 || tactic.id >= std::ssize(Variants()) ||
      !IsValid(device, Variants()[tactic.id], problem)) {
    return absl::InvalidArgumentError(absl::StrCat("tactic ", std::string(tactic.name),
                                                   " is not valid for this weight and activation"));
  }
  if (const Recipe& recipe = problem.recipe;
      recipe.quantizes &&
      (recipe.format == Format::kFp8Block) != (problem.shape.format == Format::kFp8Block)) {
    return absl::InvalidArgumentError("fp8_block activations and weights go only with each other");
  }
  const GlobalScales& given = options.activation.input_scale;
  if (given.values.size() > 1 && given != weight.spec().activation.input_scale) {
    return absl::InvalidArgumentError("input_scale has several values; only a weight's own may");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Gemm(const Device& device, const PackedWeight& weight, const Tactic& tactic,
                  const GemmOptions& options, const Rows& rows, const int32_t* group_rows,
                  const LaunchContext& context) {
  const WeightShape& shape = weight.spec().shape;
  const Problem problem{shape, weight.wide_scales(), rows.m, shape.l, options.activation.recipe};
  const bool even = group_rows == nullptr || shape.l == 1;
  BLOCKGEMM_RETURN_IF_ERROR(CheckCall(device, weight, tactic, options, problem, even));
  if (rows.m == 0) return absl::OkStatus();

  const Variant& variant = Variants()[tactic.id];
  const Schedule schedule(device, variant, problem, even);
  const Workspace workspace = schedule.workspace(variant, rows.m);
  if (context.workspace_bytes < workspace.bytes || !IsAligned(context.workspace, 256)) {
    return absl::InvalidArgumentError(absl::StrCat("the workspace has ", context.workspace_bytes,
                                                   " bytes; tactic ", variant.name, " needs ",
                                                   workspace.bytes, ", aligned to 256"));
  }
  if (schedule.token_tiles * schedule.row_tiles * schedule.cluster >
      std::numeric_limits<int>::max()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("m is ", rows.m, ", which takes tactic ", variant.name, " past 2^31 tiles"));
  }

  const Packing packing = PackingOf(shape.format);
  auto* const scratch = static_cast<uint8_t*>(context.workspace);
  MultiplyParams params{.prepare = DescribeInput(weight, options, rows),
                        .finish = DescribeOutput(weight, options, rows),
                        .blocks = PartOf<uint8_t>(weight, 0),
                        .element = shape.element,
                        .row_blocks = static_cast<int>(CeilDiv<int64_t>(shape.n, kBlockRows)),
                        .row_tiles = schedule.row_tiles,
                        .token_tiles = static_cast<int>(schedule.token_tiles),
                        .k_split = variant.k_split};
  params.prepare.call_largest = reinterpret_cast<uint32_t*>(scratch);
  params.prepare.groups = {even ? nullptr : group_rows, static_cast<int>(shape.l),
                           static_cast<int>(rows.m / shape.l), schedule.tile_tokens};
  params.prepare.operands = {scratch + workspace.values,
                             LayoutOf(packing).float_scale
                                 ? reinterpret_cast<float*>(scratch + workspace.block_scales)
                                 : nullptr,
                             reinterpret_cast<float*>(scratch + Workspace::kMultipliers)};
  BLOCKGEMM_RETURN_IF_ERROR(EnqueuePrepare(device, variant, params.prepare, context.stream));

  Launch launch = variant.family == Family::kPortable
                      ? ArrangePortable(schedule, params)
                      : ArrangeWgmma(variant, schedule, packing, params);
  launch.threads = schedule.threads;
  launch.shared_bytes = schedule.shared_bytes;
  launch.starts_early = !variant.fused() && device.architecture >= 90;
  return Enqueue(MultiplyKernel(variant, packing), launch, &params, context.stream);
}

}  // namespace blockgemm::gpu

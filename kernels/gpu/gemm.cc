#include "kernels/gpu/gemm.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/gpu/plan/prepare.h"
#include "kernels/gpu/plan/product.h"
#include "kernels/gpu/plan/tactics.h"

namespace blockgemm::gpu {
namespace {

absl::Status CheckCall(const PackedWeight& weight, const GemmOptions& options,
                       const Problem& problem, bool even) {
  if (problem.m < 0 || problem.m > kMaxM) {
    return absl::InvalidArgumentError(
        absl::StrCat("m is ", problem.m, "; it must be 0 to ", kMaxM));
  }
  if (even && problem.m % problem.groups != 0) {
    return absl::InvalidArgumentError(absl::StrCat("m is ", problem.m, ", which ", problem.groups,
                                                   " matrices cannot share; pass group_rows"));
  }
  if (const Recipe& recipe = problem.recipe;
      recipe.quantizes &&
      (recipe.format == Format::kFp8Block) != (problem.shape.format == Format::kFp8Block)) {
    return absl::InvalidArgumentError("fp8_block activations and weights go only with each other");
  }
  if (problem.recipe.quantizes && problem.shape.format == Format::kInt4) {
    return absl::InvalidArgumentError("int4 is weight-only, and takes no quantized activations");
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
  BLOCKGEMM_RETURN_IF_ERROR(CheckCall(weight, options, problem, even));
  BLOCKGEMM_ASSIGN_OR_RETURN(const Variant* variant, VariantOf(device, tactic, problem));
  if (rows.m == 0) return absl::OkStatus();

  BLOCKGEMM_ASSIGN_OR_RETURN(const Product product,
                             PlanProduct(device, weight, *variant, options, rows,
                                         {.rows = even ? nullptr : group_rows}, context));
  BLOCKGEMM_RETURN_IF_ERROR(EnqueuePrepare(device, product, context.stream));
  return EnqueueMultiply(device, product, context.stream);
}

}  // namespace blockgemm::gpu

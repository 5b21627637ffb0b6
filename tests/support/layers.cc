#include "tests/support/layers.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/formats/names.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

constexpr float kIntegerMagnitude = 0x1p-7F;  // Of X.

// `scale` is a power of two.
void SetOwnQ(const Recipe& recipe, float scale, WeightOptions& options) {
  options.activation = Must(ParseActivation(ToString(recipe)));
  if (recipe.source != ScaleSource::kGiven) return;
  for (int expert = 0; expert < options.shape.l; ++expert) {
    options.activation.input_scale.values.push_back(std::ldexp(scale, expert % 3));
  }
}

}  // namespace

TestLayer RandomLayer(const LayerPlan& plan, Random& random) {
  const auto make = [&](Format format, int64_t n, int64_t k, float input_scale) {
    WeightShape shape = ShapeOf(format, n, k, plan.experts);
    if (format == Format::kInt4) shape.scale_groups = random.Pick(kEveryScaleGroups);
    TestWeight weight =
        RandomWeight(shape, plan.values, random, 1 / std::sqrt(static_cast<float>(k)));
    if (plan.recipe) SetOwnQ(*plan.recipe, input_scale, weight.options);
    if (plan.biases) weight.options.bias = SmallIntegers(plan.experts * n, random);
    for (float& bias : weight.options.bias) bias /= 4;
    return weight;
  };
  return {make(plan.format, (plan.gated ? 2 : 1) * plan.inner, plan.k, kIntegerMagnitude / 4),
          make(plan.down_format.value_or(plan.format), plan.n, plan.inner, 0.25F), plan.values};
}

FfnRows FfnCall::RowsOf(int64_t first, int64_t count, void* y) const {
  return {count, x.data() + first * k * SizeOf(options.x_type),
          expert_ids.data() + first * options.top_k, expert_weights.data() + first * options.top_k,
          y};
}

FfnCall FfnCall::Slice(int64_t first, int64_t count) const {
  const auto range = [&]<typename T>(const std::vector<T>& values, int64_t width) {
    return std::vector<T>(values.begin() + first * width, values.begin() + (first + count) * width);
  };
  return {options,
          count,
          k,
          range(x, k * SizeOf(options.x_type)),
          range(expert_ids, options.top_k),
          range(expert_weights, options.top_k)};
}

std::string FfnCall::Describe() const {
  constexpr size_t kIdsShown = 24;
  return absl::StrFormat("tokens=%d k=%d top_k=%d gating=%d layout=%d x=%s y=%s ids=%s%s", m, k,
                         options.top_k, static_cast<int>(options.gating.function),
                         static_cast<int>(options.gating.layout), NameOf(options.x_type),
                         NameOf(options.y_type),
                         absl::StrJoin(absl::MakeSpan(expert_ids).subspan(0, kIdsShown), ","),
                         expert_ids.size() > kIdsShown ? ",..." : "");
}

FfnCall RandomFfnCall(const TestLayer& layer, int64_t m, const FfnOptions& options,
                      Random& random) {
  const WeightSpec spec = Must(ResolveWeightSpec(layer.gate_up.options));
  const CallPlan plan{.m = m,
                      .values = layer.values,
                      .magnitude = layer.values == Values::kIntegers ? kIntegerMagnitude : 2,
                      .x_type = options.x_type};
  FfnCall call{options, m, spec.shape.k, RandomCall(spec, plan, random).x, {}, {}};
  for (int64_t route = 0; route < m * options.top_k; ++route) {
    const int expert = random.Between(0, static_cast<int>(spec.shape.l) - 1);
    call.expert_ids.push_back(random.OneIn(6) ? -1 : expert);
    call.expert_weights.push_back(random.Uniform() - 0.25F);
  }
  return call;
}

}  // namespace blockgemm::test

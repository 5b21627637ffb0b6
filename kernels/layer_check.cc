#include "kernels/layer_check.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "kernels/activation.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/names.h"
#include "kernels/source.h"
#include "kernels/tactics.h"
#include "kernels/weights/made_up.h"

namespace blockgemm {
namespace {

constexpr int64_t kExperts = 2;
constexpr int64_t kHidden = 160;
constexpr int64_t kInner = 64;
// A whole block of Q, which the first product may quantize for the second.
constexpr int64_t kHandedOverInner = 128;
constexpr int kTopK = 2;
// A few routes, and more than one tile of them.
constexpr int64_t kTokenCounts[] = {3, 210};

absl::StatusOr<WeightSpec> SpecOf(const WeightShape& kind, bool weight_only, int64_t n, int64_t k) {
  WeightOptions options{.shape = {kind.format, kind.element, kExperts, n, k, kind.scale_groups},
                        .activation = {.none = weight_only}};
  // A scale that is measured for each call would rule some kernels out.
  if (!weight_only && DefaultRecipe(kind.format).source == ScaleSource::kCall)
    options.activation.input_scale.values = {1};
  return ResolveWeightSpec(options);
}

struct Twins {
  Tactic of_layers;
  Tactic of_products;
};

std::vector<Twins> TwinsFor(const Backend& backend, const WeightSpec& spec,
                            absl::FunctionRef<bool(std::string_view)> is_off) {
  std::vector<Tactic> in_layer = backend.Tactics(
      {.shape = spec.shape, .m = 1, .recipe = spec.activation.recipe, .in_layer = true});
  std::erase_if(in_layer, [&](const Tactic& tactic) { return is_off(tactic.family); });
  std::vector<Twins> twins;
  for (const Tactic& tactic : in_layer) {
    if (!tactic.fuses_layer) continue;
    const auto twin = std::ranges::find_if(in_layer, [&](const Tactic& other) {
      return other.order == tactic.order && !other.fuses_layer;
    });
    if (twin != in_layer.end()) twins.push_back({tactic, *twin});
  }
  return twins;
}

class MadeUpCall {
 public:
  MadeUpCall(int64_t tokens, std::minstd_rand& random)
      : x_(tokens * kHidden), ids_(tokens * kTopK), weights_(tokens * kTopK, 0.5F) {
    std::normal_distribution<float> normal;
    for (uint16_t& value : x_) value = EncodeBf16(normal(random));
    for (int32_t& id : ids_) id = static_cast<int32_t>(random() % kExperts);
  }

  absl::StatusOr<std::vector<uint16_t>> Run(Backend& backend, const Weight& gate_up,
                                            const Weight& down, const Tactic& tactic) const {
    std::vector<uint16_t> y(x_.size());
    const FfnRows rows{std::ssize(x_) / kHidden, x_.data(), ids_.data(), weights_.data(), y.data()};
    BLOCKGEMM_RETURN_IF_ERROR(
        backend.RunFfn({&gate_up, tactic}, {&down, tactic}, {.top_k = kTopK}, {rows}).status());
    return y;
  }

 private:
  std::vector<uint16_t> x_;
  std::vector<int32_t> ids_;
  std::vector<float> weights_;
};

}  // namespace

absl::Status CheckLayerTactics(
    Backend& backend, const WeightShape& like,
    absl::FunctionRef<bool(std::string_view family)> is_off,
    absl::FunctionRef<void(const Tactic&, const std::string& kind, const std::string& fault)>
        record) {
  std::minstd_rand random;
  for (const auto& [weight_only, inner] :
       {std::pair(false, kInner), {false, kHandedOverInner}, {true, kInner}}) {
    if (!weight_only && !DefaultRecipe(like.format).quantizes) continue;
    BLOCKGEMM_ASSIGN_OR_RETURN(const WeightSpec first,
                               SpecOf(like, weight_only, 2 * inner, kHidden));
    BLOCKGEMM_ASSIGN_OR_RETURN(const WeightSpec second, SpecOf(like, weight_only, kHidden, inner));
    const std::vector<Twins> all_twins = TwinsFor(backend, first, is_off);
    if (all_twins.empty()) continue;
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto gate_up, backend.Load(MadeUpSource(first), 1));
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto down, backend.Load(MadeUpSource(second), 1));
    for (const auto& [tactic, twin] : all_twins) {
      for (const int64_t tokens : kTokenCounts) {
        // New values each time, and the twin last, so that no stale result can pass.
        const MadeUpCall call(tokens, random);
        const auto y = call.Run(backend, *gate_up, *down, tactic);
        const auto expected = y.ok() ? call.Run(backend, *gate_up, *down, twin) : y;
        const std::string fault =
            !expected.ok()    ? expected.status().ToString()
            : *y != *expected ? absl::StrFormat("its bits differ from those of %s", twin.name)
                              : "";
        record(tactic,
               absl::StrFormat("a layer of %s with Q %s, m=%d", NameOf(like.format),
                               ToString(first.activation.recipe), tokens),
               fault);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace blockgemm

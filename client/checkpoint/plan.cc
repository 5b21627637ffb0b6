#include "client/checkpoint/plan.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/errors.h"
#include "base/status.h"
#include "client/checkpoint/producers/config.h"
#include "client/checkpoint/producers/producer.h"
#include "client/checkpoint/select.h"
#include "kernels/source.h"

namespace blockgemm::checkpoint {
namespace {

using enum Q::Kind;

// Whether a user's Q leaves room for a calibrated scale: "nvfp4" does, and "nvfp4:row" does not.
bool TakesStoredScale(const ActivationRequest& request, Format format) {
  return !request.none && !request.source && request.power_of_two != true &&
         request.input_scale.values.empty() && request.format.value_or(format) == format &&
         (InfoOf(format).has_global_scale || format == Format::kFp8Channel);
}

bool HasInputScale(const Layer& layer) { return layer.matrices[0].input_scale.has_value(); }

void PrepareQ(const PlanOptions& options, std::vector<Layer>& layers) {
  const bool calibrated = std::ranges::any_of(layers, [](const Layer& layer) {
    return layer.q.kind == kStaticIfStored && HasInputScale(layer);
  });
  for (Layer& layer : layers) {
    if (layer.q.kind == kStaticIfStored) layer.q.kind = calibrated ? kStatic : kStaticOrNone;
    if (options.activation) layer.q = {};
    // Scales that will not be used must not stand in the way of fusing.
    if (options.activation ? !TakesStoredScale(*options.activation, layer.shape.format)
                           : !layer.q.is_static()) {
      for (Matrix& matrix : layer.matrices) matrix.input_scale.reset();
    }
  }
}

absl::StatusOr<ActivationRequest> ChooseActivation(const Layer& layer, const PlanOptions& options) {
  if (layer.q.kind == kUnknown) return Invalid("%s", layer.q.text);
  GlobalScales stored{.kind = layer.input_scale_kind};
  for (const Matrix& matrix : layer.matrices) {
    if (matrix.input_scale) stored.values.push_back(*matrix.input_scale);
  }
  const bool has_stored = !stored.values.empty();
  if ((has_stored || layer.q.kind == kStatic) && stored.values.size() != layer.matrices.size()) {
    return Invalid("its activations are scaled statically, but an input scale is missing");
  }

  ActivationRequest request{.none = !has_stored};
  if (options.activation) {
    request = *options.activation;
  } else if (layer.q.kind == kDynamic) {
    BLOCKGEMM_ASSIGN_OR_RETURN(request, ParseActivation(layer.q.text));
  }
  if (has_stored) request.input_scale = std::move(stored);
  BLOCKGEMM_RETURN_IF_ERROR(
      ResolveWeightActivation(layer.shape, options.batch_invariant, request).status());
  return request;
}

absl::Status CheckName(std::string_view name) {
  constexpr size_t kMaxNameBytes = 256;
  const auto legal = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view("._/-").find(c) != std::string_view::npos;
  };
  if (!name.empty() && name.size() <= kMaxNameBytes && std::ranges::all_of(name, legal)) {
    return absl::OkStatus();
  }
  return Invalid("a name must be 1 to %d characters of A-Z a-z 0-9 . _ / -", kMaxNameBytes);
}

absl::Status Finish(const PlanOptions& options, Layer& layer) {
  layer.name = options.prefix + layer.name;
  BLOCKGEMM_RETURN_IF_ERROR(CheckName(layer.name));
  if (layer.dense && options.element) layer.shape.element = *options.element;
  if (layer.dense) layer.shape.scale_groups = options.scale_groups;
  BLOCKGEMM_RETURN_IF_ERROR(CheckShape(layer.shape));
  auto activation = ChooseActivation(layer, options);
  if (!activation.ok()) {
    return Invalid(
        "%s%s", activation.status().message(),
        options.activation ? "" : "; choose a way with --activation, such as --activation none");
  }
  layer.activation = *std::move(activation);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Plan> MakePlan(Checkpoint& checkpoint, const PlanOptions& options) {
  for (const Producer& producer : Producers()) {
    if (producer.split_shared != nullptr) producer.split_shared(checkpoint.tensors);
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const PatternSet harmless, PatternSet::Parse(options.harmless));
  BLOCKGEMM_ASSIGN_OR_RETURN(const Config config, ReadConfig(checkpoint, harmless));
  BLOCKGEMM_ASSIGN_OR_RETURN(Plan plan, SelectLayers(checkpoint, config, options, harmless));
  plan.notes.assign(config.notes().begin(), config.notes().end());
  PrepareQ(options, plan.layers);
  BLOCKGEMM_ASSIGN_OR_RETURN(plan.layers, Fuse(std::move(plan.layers), options.fusions));
  for (Layer& layer : plan.layers) {
    const absl::Status status = Finish(options, layer);
    BLOCKGEMM_RETURN_IF_ERROR(InLayer(layer.name, status));
  }
  std::ranges::sort(plan.layers, {}, &Layer::name);
  const auto twin = std::ranges::adjacent_find(plan.layers, {}, &Layer::name);
  if (twin != plan.layers.end()) return Invalid("two layers would be named %s", twin->name);
  return plan;
}

}  // namespace blockgemm::checkpoint

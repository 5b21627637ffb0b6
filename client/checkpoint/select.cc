#include "client/checkpoint/select.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "base/errors.h"
#include "base/status.h"
#include "client/checkpoint/axes.h"
#include "client/checkpoint/read_layer.h"
#include "client/checkpoint/source.h"

namespace blockgemm::checkpoint {
namespace {

bool ScalesWeights(Role role) {
  return role == Role::kScales || role == Role::kGlobalScale || role == Role::kGlobalDivisor;
}

bool IsKnownPart(const Part& part) {
  return part.known != nullptr && part.known->role != Role::kValues &&
         part.known->role != Role::kBlocks;
}

class Selector {
 public:
  Selector(const Checkpoint& checkpoint, const Config& config, const PlanOptions& options,
           const PatternSet& include, const PatternSet& harmless)
      : checkpoint_(checkpoint),
        config_(config),
        options_(options),
        include_(include),
        harmless_(harmless),
        exact_names_(options.include.begin(), options.include.end()) {}

  absl::StatusOr<Plan> Run() && {
    for (const auto& [name, tensor] : checkpoint_.tensors) {
      BLOCKGEMM_RETURN_IF_ERROR(RefuseSigns(name));
      if (tensor.rank() >= 2) Claim(Source(checkpoint_, config_, name));
    }
    for (const auto& [name, tensor] : checkpoint_.tensors) {
      const Source source(checkpoint_, config_, name);
      BLOCKGEMM_ASSIGN_OR_RETURN(const std::string reason, WhySkipped(source));
      if (reason.empty()) BLOCKGEMM_RETURN_IF_ERROR(InLayer(name, AddLayer(source)));
    }
    // Scales and biases are known for what they are only once their layer has been read.
    for (const auto& [name, tensor] : checkpoint_.tensors) {
      if (!used_.contains(&tensor))
        BLOCKGEMM_RETURN_IF_ERROR(Skip(Source(checkpoint_, config_, name)));
    }
    for (const std::string& name : checkpoint_.unlisted)
      plan_.skipped.push_back({name, "not in the index"});
    return std::move(plan_);
  }

 private:
  // A tensor that we cannot account for, unless the user vouches for it.
  absl::Status Refuse(std::string_view tensor_name, std::string_view why) const {
    BLOCKGEMM_ASSIGN_OR_RETURN(const bool excused, harmless_.AnyMatches(std::string(tensor_name)));
    if (excused) return absl::OkStatus();
    return Invalid("%s %s; if it does not change the product, pass --harmless %s", tensor_name, why,
                   tensor_name.substr(tensor_name.rfind('.') + 1));
  }

  absl::Status RefuseSigns(const std::string& name) const {
    for (const Producer& producer : Producers()) {
      for (const auto& [text, refusal] : producer.signs) {
        if (name.find(text) == std::string::npos) continue;
        // One that lies in no module may concern every layer.
        const size_t dot = name.rfind('.');
        BLOCKGEMM_ASSIGN_OR_RETURN(const bool included, Included(name.substr(0, dot), name));
        BLOCKGEMM_ASSIGN_OR_RETURN(const bool excused, harmless_.AnyMatches(name));
        if (!excused && (included || dot == std::string::npos))
          return Invalid("%s %s", name, refusal);
      }
    }
    return absl::OkStatus();
  }

  // Notes whose a tensor is, whether or not that layer is to be loaded.
  void Claim(const Source& source) {
    const bool quantized = source.HoldsCodes();
    if (!quantized && !IsDense(source.tensor().type)) return;
    auto& claimed = quantized ? of_quantized_ : of_dense_;
    if (quantized) claimed.insert(&source.tensor());
    for (const Part& part : source.parts()) {
      if (IsKnownPart(part)) claimed.insert(part.tensor);
    }
  }

  absl::StatusOr<bool> Included(const std::string& layer, const std::string& tensor) const {
    if (include_.empty()) return true;
    const std::string fused = FusedName(NameOf(layer), options_.fusions);
    for (const std::string* name : {&layer, &tensor, &fused}) {
      const absl::StatusOr<bool> matches = include_.AnyMatches(*name);
      if (matches.value_or(true)) return matches;
    }
    return false;
  }

  std::string NameOf(const std::string& layer) const {
    return options_.fusions.experts ? NameForStacking(config_.architecture, layer) : layer;
  }

  bool NamedExactly(const Source& source) const {
    return exact_names_.contains(source.layer_name()) ||
           exact_names_.contains(source.tensor_name());
  }

  absl::StatusOr<std::string> WhySkipped(const Source& source) const {
    const TensorView& tensor = source.tensor();
    BLOCKGEMM_ASSIGN_OR_RETURN(const bool included,
                               Included(source.layer_name(), source.tensor_name()));
    if (!included) return "not matched by --include";
    if (source.HoldsCodes()) return "";
    if (of_quantized_.contains(&tensor)) return "no part of its layer's product";
    if (!IsDense(tensor.type)) {
      return tensor.rank() < 2 ? "not a matrix"
                               : absl::StrFormat("unsupported type %s", tensor.type_name);
    }
    if (!NamedExactly(source)) {
      BLOCKGEMM_ASSIGN_OR_RETURN(const std::string_view reason, WhyNotDenseLayer(source));
      if (!reason.empty()) return std::string(reason);
    }
    return options_.format ? "" : "dense; --format would quantize it";
  }

  // Whatever lies beside codes may change their meaning.
  absl::Status AccountForQuantized(const Source& source) {
    const std::string prefix = source.layer_name() + (source.is_bare() ? "_" : ".");
    const auto& unlisted = checkpoint_.unlisted;
    for (auto it = unlisted.lower_bound(prefix); it != unlisted.end() && it->starts_with(prefix);
         ++it) {
      BLOCKGEMM_RETURN_IF_ERROR(Refuse(*it, "lies beside it in a shard, but is not in the index"));
    }
    for (const Part& part : source.parts()) {
      if (IsKnownPart(part)) {
        if (part.known->role != Role::kHarmless) used_.insert(part.tensor);
      } else if (part.known != nullptr || !of_quantized_.contains(part.tensor)) {
        BLOCKGEMM_RETURN_IF_ERROR(
            Refuse(part.tensor_name, "lies beside it, and load does not know what it means"));
      }
    }
    return absl::OkStatus();
  }

  // Dense modules have parameters of all kinds. Only scales matter: codes may have been widened.
  absl::Status AccountForDense(const Source& source) {
    for (const Part& part : source.parts()) {
      if (part.known == nullptr) continue;
      if (part.known->role == Role::kBias) used_.insert(part.tensor);
      const bool scales_it = part.known->role == Role::kScales
                                 ? part.tensor->rank() >= 2
                                 : part.tensor->size() == 1 || source.tensor().rank() == 3;
      if (ScalesWeights(part.known->role) && (!part.known->common || scales_it)) {
        BLOCKGEMM_RETURN_IF_ERROR(Refuse(
            part.tensor_name, "lies beside dense values, which may have been divided by it"));
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddLayer(const Source& source) {
    const bool quantized = source.HoldsCodes();
    const Hints hints = {options_.activation.value_or(ActivationRequest{}).format,
                         options_.scale_layout, NamedExactly(source)};
    absl::StatusOr<Layer> layer = quantized || !options_.format
                                      ? ReadQuantizedLayer(source, hints)
                                      : ReadDenseLayer(source, *options_.format);
    // A strange tensor is the likelier cause of a missing one, so it is named as well.
    const absl::Status accounted =
        quantized ? AccountForQuantized(source) : AccountForDense(source);
    if (!layer.ok() && !accounted.ok())
      return Invalid("%s. Also, %s", layer.status().message(), accounted.message());
    BLOCKGEMM_RETURN_IF_ERROR(layer.status());
    BLOCKGEMM_RETURN_IF_ERROR(accounted);
    used_.insert(&source.tensor());
    layer->name = NameOf(layer->name);
    plan_.layers.push_back(*std::move(layer));
    return absl::OkStatus();
  }

  // Codes, scales or a bias that belong to no layer are what is left of one, and the model is not
  // whole.
  bool IsOrphan(const Source& source) const {
    const TensorView& tensor = source.tensor();
    if (of_quantized_.contains(&tensor) || of_dense_.contains(&tensor)) return false;
    const bool is_fp8 = tensor.type == Scalar::kE4M3 || tensor.type == Scalar::kE5M2 ||
                        tensor.type == Scalar::kE8M0;
    if (is_fp8 && tensor.rank() >= 2) return true;
    const TensorName* ending = EndingOf(checkpoint_.container, source.tensor_name());
    if (ending == nullptr || of_quantized_.empty()) return false;
    if (ending->role == Role::kBias) {  // Other modules than projections may have only a bias.
      const std::string& name = source.tensor_name();
      return (name.ends_with("_proj.bias") || name.ends_with("_proj_bias")) &&
             !checkpoint_.tensors.contains(name.substr(0, name.size() - ending->name.size()) +
                                           "weight");
    }
    if (ending->common)
      return ScalesWeights(ending->role) && tensor.rank() >= 2 && tensor.type == Scalar::kBytes;
    return ScalesWeights(ending->role) ||
           (ending->role == Role::kZeroPoint && tensor.type == Scalar::kI32);
  }

  absl::Status Skip(const Source& source) {
    const std::string& name = source.tensor_name();
    BLOCKGEMM_ASSIGN_OR_RETURN(const bool included, Included(source.layer_name(), name));
    if (included && IsOrphan(source)) {
      BLOCKGEMM_RETURN_IF_ERROR(Refuse(name,
                                       "is part of a layer whose other tensors are missing, or "
                                       "have names that load does not know"));
    }
    BLOCKGEMM_ASSIGN_OR_RETURN(std::string reason, WhySkipped(source));
    plan_.skipped.push_back({name, std::move(reason)});
    return absl::OkStatus();
  }

  const Checkpoint& checkpoint_;
  const Config& config_;
  const PlanOptions& options_;
  const PatternSet& include_;
  const PatternSet& harmless_;
  const absl::flat_hash_set<std::string> exact_names_;
  absl::flat_hash_set<const TensorView*> of_quantized_;  // Codes, and their known parts.
  absl::flat_hash_set<const TensorView*> of_dense_;      // The known parts of dense tensors.
  absl::flat_hash_set<const TensorView*> used_;
  Plan plan_;
};

}  // namespace

absl::StatusOr<Plan> SelectLayers(const Checkpoint& checkpoint, const Config& config,
                                  const PlanOptions& options, const PatternSet& harmless) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const PatternSet include, PatternSet::Parse(options.include));
  return Selector(checkpoint, config, options, include, harmless).Run();
}

}  // namespace blockgemm::checkpoint

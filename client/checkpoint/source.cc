#include "client/checkpoint/source.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/errors.h"
#include "base/status.h"
#include "client/checkpoint/axes.h"
#include "kernels/source.h"

namespace blockgemm::checkpoint {

const TensorName* EndingOf(Container container, std::string_view tensor_name) {
  const size_t leaf = tensor_name.rfind('.') + 1;
  for (size_t start = leaf; start < tensor_name.size(); ++start) {
    if (start != leaf && tensor_name[start - 1] != '_') continue;
    if (const TensorName* known = FindTensorName(container, tensor_name.substr(start)))
      return known;
  }
  return nullptr;
}

Source::Source(const Checkpoint& checkpoint, const Config& config, const std::string& tensor_name)
    : checkpoint_(checkpoint),
      config_(config),
      tensor_name_(tensor_name),
      tensor_(checkpoint.tensors.at(tensor_name)) {
  Location location = Locate();
  layer_name_ = std::move(location.layer);
  role_ = location.role;
  if (tensor_.rank() < 2) return;
  for (const std::string& prefix : location.prefixes) CollectParts(prefix);
}

Location Source::Locate() {
  for (const Producer& producer : Producers()) {
    if (producer.locate == nullptr) continue;
    if (std::optional<Location> location = producer.locate(tensor_name_))
      return *std::move(location);
  }
  const TensorName* ending = EndingOf(checkpoint_.container, tensor_name_);
  is_bare_ = ending == nullptr || (ending->role != Role::kValues && ending->role != Role::kBlocks);
  if (is_bare_) return {tensor_name_, {tensor_name_ + "_", tensor_name_ + "."}};
  const std::string stem = tensor_name_.substr(0, tensor_name_.size() - ending->name.size());
  return {stem.empty() ? checkpoint_.stem : stem.substr(0, stem.size() - 1), {stem}, ending->role};
}

void Source::CollectParts(const std::string& prefix) {
  const size_t earlier = parts_.size();
  const auto& tensors = checkpoint_.tensors;
  for (auto it = tensors.lower_bound(prefix); it != tensors.end() && it->first.starts_with(prefix);
       ++it) {
    const auto& [tensor_name, tensor] = *it;
    const std::string_view name = std::string_view(tensor_name).substr(prefix.size());
    // w2_md.weight belongs to another module than w2_weight does.
    const bool elsewhere = prefix.ends_with('_') && name.find('.') != std::string_view::npos &&
                           !tensor_name.starts_with(tensor_name_ + ".");
    const auto seen = parts_.begin() + static_cast<ptrdiff_t>(earlier);
    if (&tensor == &tensor_ || elsewhere ||
        std::ranges::find(parts_.begin(), seen, &tensor, &Part::tensor) != seen) {
      continue;
    }
    parts_.push_back({tensor_name, name, &tensor, FindTensorName(checkpoint_.container, name)});
  }
}

std::string_view Source::leaf() const {
  return std::string_view(layer_name_).substr(layer_name_.rfind('.') + 1);
}

absl::StatusOr<const Part*> Source::Find(std::initializer_list<Role> roles) const {
  const Part* found = nullptr;
  for (const Role role : roles) {
    for (const Part& part : parts_) {
      if (part.known == nullptr || part.known->role != role) continue;
      if (found != nullptr) {
        return Invalid("it has both %s and %s; remove the one that does not apply", found->name,
                       part.name);
      }
      found = &part;
    }
  }
  return found;
}

bool Source::HoldsCodes() const {
  if (IsDense(tensor_.type) || tensor_.rank() < 2) return false;
  const bool has_scales = Find({Role::kScales}).value_or(parts_.data()) != nullptr;
  const bool is_narrow = tensor_.type != Scalar::kOther && SizeOf(tensor_.type) == 1;
  const bool has_words = tensor_.type == Scalar::kI32 && !is_bare_;
  return has_scales || has_words || (is_narrow && (!is_bare_ || IsExpertStack(*this)));
}

absl::StatusOr<Layer> Source::MakeLayer(const TensorView& data) const {
  if (data.rank() != 2 && data.rank() != 3) {
    return Invalid(
        "the shape is %s; a weight is [N, K] or [L, N, K], so leave it out with --include",
        ToString(data.shape));
  }
  const TensorView stack = data.rank() == 3 ? data : data.Repeated(0, 1);
  Layer layer{.name = layer_name_,
              .shape = {.l = stack.shape[0], .n = stack.shape[1], .k = stack.shape[2]}};
  BLOCKGEMM_RETURN_IF_ERROR(CheckShape(layer.shape));

  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* part, Find({Role::kBias}));
  const TensorView* bias = part == nullptr ? nullptr : part->tensor;
  const Dimensions rows(data.shape.begin(), data.shape.end() - 1);
  if (bias != nullptr && (!IsDense(bias->type) || bias->shape != rows)) {
    return Invalid("the bias is %s; it must be floats of shape %s", bias->Describe(),
                   ToString(rows));
  }
  for (int64_t i = 0; i < layer.shape.l; ++i) {
    Segment segment{stack[i]};
    if (bias != nullptr) segment.bias = data.rank() == 3 ? (*bias)[i] : *bias;
    layer.matrices.push_back({{std::move(segment)}});
  }
  return layer;
}

}  // namespace blockgemm::checkpoint

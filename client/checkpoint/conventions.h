// How producers name and shape a layer's tensors. docs/checkpoints.md has the table.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/checkpoint/layer.h"

namespace blockgemm::checkpoint {

// A tensor that holds a layer's values, and the way to its scales and bias.
class Source {
 public:
  // `used` collects every tensor that becomes part of a layer.
  Source(const Checkpoint& checkpoint, const std::string& tensor_name,
         std::unordered_set<const TensorView*>& used);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const std::string& tensor_name() const { return tensor_name_; }
  const TensorView& tensor() const { return tensor_; }
  // "mlp.up_proj" for "mlp.up_proj.weight" or "mlp.up_proj_blocks".
  const std::string& layer_name() const { return layer_name_; }
  // "weight", "weight_packed" or "blocks"; empty for a tensor that is named like its layer.
  std::string_view role() const { return role_; }

  // The layer's tensor with that role, such as "weight_scale", or null. Marks it used.
  const TensorView* Take(std::string_view role) const;
  bool Has(std::string_view role) const { return Find(role) != nullptr; }

  // A layer of `data`, [n, columns] or [l, n, columns], with its bias. The caller adds the rest.
  absl::StatusOr<Layer> MakeLayer(const TensorView& data) const;

 private:
  const TensorView* Find(std::string_view role) const;

  const Checkpoint& checkpoint_;
  const std::string& tensor_name_;
  const TensorView& tensor_;
  std::unordered_set<const TensorView*>& used_;
  std::string_view role_;
  std::string stem_;  // What precedes a role, separator included.
  std::string layer_name_;
};

// Refuses a checkpoint whose tensors show a scheme such as AWQ or GPTQ.
absl::Status RefuseForeignSchemes(const Checkpoint& checkpoint);

// Whether the tensor holds quantized codes, as opposed to dense values, scales or anything else.
bool HoldsCodes(const Source& source);

// `wanted` is the format of Q, where one was asked for. It settles what the tensors leave open.
absl::StatusOr<Layer> ReadQuantizedLayer(const Source& source, std::optional<Format> wanted);

// Why a dense tensor is not taken for a linear layer's weight; empty if it is.
std::string_view WhyNotDenseLayer(const Source& source);
absl::StatusOr<Layer> ReadDenseLayer(const Source& source, Format format);

}  // namespace blockgemm::checkpoint

// From a layer's tensors to what is uploaded. docs/guide/checkpoints.md has the rules.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/checkpoint/layer.h"
#include "client/checkpoint/source.h"

namespace blockgemm::checkpoint {

inline constexpr std::string_view kRequantize = "load the unquantized model with --format";

// What the user has said, where the files may leave it open.
struct Hints {
  std::optional<Format> activation_format;
  std::optional<Layout> scale_layout;
  bool named_exactly = false;  // By --include. A stack in no known order is then [L, N, K].
};

absl::StatusOr<Layer> ReadQuantizedLayer(const Source& source, const Hints& hints);
absl::StatusOr<Layer> ReadInt4Layer(const Source& source, const Scheme& scheme);

// Why a dense tensor is not taken for a linear layer's weight; empty if it is.
absl::StatusOr<std::string_view> WhyNotDenseLayer(const Source& source);
absl::StatusOr<Layer> ReadDenseLayer(const Source& source, Format format);

}  // namespace blockgemm::checkpoint

#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace blockgemm::checkpoint {

// Selects layers. A glob matches any run of whole dotted parts of a name, so "down_proj",
// "layers.1" and "model.layers.*.mlp" all select model.layers.1.mlp.down_proj. After "re:" comes a
// regular expression that must match from the name's start, as in compressed-tensors.
class Pattern {
 public:
  static absl::StatusOr<Pattern> Parse(std::string_view text);

  bool Matches(const std::string& name) const { return matches_(name); }

 private:
  explicit Pattern(std::function<bool(const std::string&)> matches)
      : matches_(std::move(matches)) {}

  std::function<bool(const std::string&)> matches_;
};

bool AnyMatches(const std::vector<Pattern>& patterns, const std::string& name);

}  // namespace blockgemm::checkpoint

// Decides what to upload from a checkpoint, and finds every fault that shows without reading
// values.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/fuse.h"
#include "client/checkpoint/layer.h"
#include "client/checkpoint/readers/checkpoint.h"

namespace blockgemm::checkpoint {

struct PlanOptions {
  std::optional<Format> format;  // For dense weights, which are skipped without it.
  std::optional<Element> element;
  ScaleGroups scale_groups;
  std::optional<ActivationRequest> activation;  // In place of the checkpoint's.
  bool batch_invariant = false;
  // Patterns; none is everything. An exact name also admits a dense tensor that would be skipped.
  std::vector<std::string> include;
  // Patterns of tensors, config keys and header entries that may be passed over though unknown.
  std::vector<std::string> harmless;
  std::optional<Layout> scale_layout;  // Of MX and NVFP4 scales, where the files do not say.
  std::string prefix;
  Fusions fusions;
};

struct Skipped {
  std::string tensor;
  std::string reason;
};

struct Plan {
  std::vector<Layer> layers;  // By name. They view the checkpoint, which must outlive them.
  std::vector<Skipped> skipped;
  std::vector<std::string> notes;  // What the config asks for that is not carried over.
};

// May cut some of the checkpoint's views into several.
absl::StatusOr<Plan> MakePlan(Checkpoint& checkpoint, const PlanOptions& options);

}  // namespace blockgemm::checkpoint

// Decides what to upload from a checkpoint, and finds every fault that shows without reading
// values.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/checkpoint.h"
#include "client/checkpoint/fuse.h"
#include "client/checkpoint/layer.h"

namespace blockgemm::checkpoint {

struct PlanOptions {
  std::optional<Format> format;  // For dense weights, which are skipped without it.
  std::optional<Element> element;
  std::optional<ActivationRequest> activation;  // In place of the checkpoint's.
  bool batch_invariant = false;
  // Patterns; none is everything. An exact name also admits a dense tensor that would be skipped.
  std::vector<std::string> include;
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
};

absl::StatusOr<Plan> MakePlan(const Checkpoint& checkpoint, const PlanOptions& options);

}  // namespace blockgemm::checkpoint

// The part of the self-test for kernels that only feed-forward layers have.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/backend.h"

namespace blockgemm {

// Runs a small layer in the format of `like` with each such tactic, and demands the bits that a
// kernel for single products gives in the same order of summation. Tells `record` of every run,
// with its fault if any. Families for which `is_off` holds are neither tested nor trusted.
absl::Status CheckLayerTactics(
    Backend& backend, const WeightShape& like,
    absl::FunctionRef<bool(std::string_view family)> is_off,
    absl::FunctionRef<void(const Tactic&, const std::string& kind, const std::string& fault)>
        record);

}  // namespace blockgemm

// Back ends trust their arguments, so every claim of a request is checked here.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/messages.h"
#include "server/engine/call.h"

namespace blockgemm::server {

// Checks `request` against the weights in call.work, and sets the call's shape, options, operands
// and problems. Reads no tensor's bytes, and allocates nothing that grows with them.
absl::Status Validate(const GemmRequest& request, Call& call);
absl::Status Validate(const FfnRequest& request, Call& call);

// Gives a validated call a float32 bias and a row-major quantized X.
absl::Status ConvertOperands(const GemmRequest& request, GemmWork& gemm);

// The m of a shape that must be [m, k].
absl::StatusOr<int64_t> RowsOfX(std::string_view field, const Dims& shape, int64_t k);

// RESOURCE_EXHAUSTED past kMaxM.
absl::Status CheckRowLimit(int64_t m);

}  // namespace blockgemm::server

// Back ends trust their arguments, so every claim of a request is checked here.
#pragma once

#include "absl/status/status.h"
#include "proto/messages.h"
#include "server/engine/call.h"

namespace blockgemm::server {

// Checks `request` against call.stored, and sets the call's options, rows, groups and problem.
// Reads no tensor's bytes, and allocates nothing that grows with them.
absl::Status Validate(const GemmRequest& request, Call& call);

// Gives a validated call a float32 bias and a row-major quantized X.
absl::Status ConvertOperands(const GemmRequest& request, Call& call);

// RESOURCE_EXHAUSTED past kMaxM.
absl::Status CheckRowLimit(int64_t m);

}  // namespace blockgemm::server

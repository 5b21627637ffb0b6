// The vendor's runtime, and its errors as statuses. Host code includes this, never a vendor header.
#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/status/status.h"

namespace blockgemm::gpu {

// RESOURCE_EXHAUSTED when out of memory, UNAVAILABLE otherwise. `action` says what was tried.
absl::Status Check(cudaError_t error, std::string_view action);

}  // namespace blockgemm::gpu

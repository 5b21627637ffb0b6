// The GPU back end, with its real kernels, packer and planner, on the lane model.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace blockgemm::lanes {

// `gpu` is sm_89, sm_100, sm_120, gfx942 or gfx950. Scratch memory is poisoned before every call.
absl::StatusOr<std::unique_ptr<Backend>> OpenModel(std::string_view gpu);

}  // namespace blockgemm::lanes

// The GPUs that the lane model's runtime pretends to have, and their memory.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace blockgemm::lanes {

// By ordinal.
inline constexpr std::array<cudaDeviceProp, 5> kGpus = {{
    {"sm_89", 8, 9, 32, 58, 48 << 10, 99 << 10, size_t{24} << 30},
    {"sm_100", 10, 0, 32, 148, 48 << 10, 227 << 10, size_t{180} << 30},
    {"sm_120", 12, 0, 32, 170, 48 << 10, 99 << 10, size_t{32} << 30},
    {"gfx942", 9, 42, 64, 304, 64 << 10, 64 << 10, size_t{192} << 30},
    {"gfx950", 9, 50, 64, 256, 160 << 10, 160 << 10, size_t{288} << 30},
}};

// Those that are live, oldest first.
std::vector<absl::Span<uint8_t>> Allocations();

}  // namespace blockgemm::lanes

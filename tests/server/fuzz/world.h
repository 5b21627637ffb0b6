// What the targets and their samples agree on.
#pragma once

#include <cstdint>

namespace blockgemm::fuzz {

// For each format there is a weight of [kN, kK] with the format's name, and stacks of kExperts
// named "gate_up" and "down" that make a layer.
inline constexpr int64_t kN = 3;
inline constexpr int64_t kK = 32;
inline constexpr int64_t kExperts = 2;

inline constexpr int64_t kRegionDataBytes = 4096;

// The start of a Region input.
struct ClientWords {
  uint32_t submitted_step = 0;  // Less one, so that zeros are a valid header.
  uint32_t cancelled = 0;
  uint32_t client_asleep = 0;
  uint32_t extra_request_bytes = 0;  // Claimed beyond those that follow.
};

}  // namespace blockgemm::fuzz

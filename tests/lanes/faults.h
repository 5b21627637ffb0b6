// Mistakes that a kernel could make, for showing that the tests would notice.
#pragma once

#include <cstdint>

namespace blockgemm::lanes {

enum class Fault : uint8_t {
  kNone,
  kWrongScaleByte,  // A scaled instruction takes the next byte of its scale register.
  kSwappedNibbles,  // In every byte of weights that is streamed from memory.
  kMissingBarrier,  // __syncthreads does nothing.
};

inline Fault injected_fault = Fault::kNone;

}  // namespace blockgemm::lanes

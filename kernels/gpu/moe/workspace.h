// How a feed-forward layer divides its workspace.
#pragma once

#include <cstdint>

#include "kernels/ffn.h"

namespace blockgemm::gpu {

// Offsets in bytes, enough for any tactics and routing. A kernel starts before the one ahead of it
// ends, so only the two largest parts overlap: the second product is written from the gate's
// results, which come after the last read of the first one's operands.
struct FfnWorkspace {
  struct Step {
    int64_t operands;
    int64_t operand_bytes;
    int64_t tiles;
    int64_t product;
  };

  FfnWorkspace(const WeightShape& gate_up, const WeightShape& down, const FfnOptions& options,
               int64_t rows);

  Step first;
  Step second;
  int64_t claimed;
  int64_t routes;
  int64_t sources;
  int64_t weighted;
  int64_t gated;
  int64_t bytes = 0;
};

}  // namespace blockgemm::gpu

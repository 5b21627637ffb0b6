// Which packing of packed_layout.h a weight gets, and where its parts lie. Pure host code.
#pragma once

#include <cstdint>

#include "kernels/gpu/device.h"
#include "kernels/gpu/layout/packed_layout.h"
#include "kernels/weight.h"

namespace blockgemm::gpu {

// Of the weight's blocks, on a GPU where it has them.
BlockLayout LayoutOf(const WeightShape& shape);

// Whether cuBLASLt could serve the weight, on some GPU that this build has kernels for.
bool MayLiePlain(const WeightShape& shape);
// A weight may yet be lifted or spread, which changes no size and no tactic on bf16 units.
Packing PackingOn(const Device& device, const WeightShape& shape);
Packing PackingOn(const Device& device, const WeightSpec& spec);

// Where the parts of a weight lie in its one allocation, in bytes. The blocks come first.
struct PackedOffsets {
  explicit PackedOffsets(const WeightSpec& spec);

  // Of the blocks that hold rows `row` (a multiple of kBlockRows) and up.
  int64_t Blocks(int64_t matrix, int64_t row) const {
    return matrix * matrix_bytes + row / kBlockRows * block_row_bytes;
  }

  int64_t block_row_bytes;
  int64_t matrix_bytes;
  int64_t multipliers;   // float32 [l, n]: every scale of a row that its blocks do not hold
  int64_t bias;          // float32 [l, n], if any
  int64_t input_scales;  // float32 [l], if any
  int64_t total;
};

}  // namespace blockgemm::gpu

// Finds the codes and block scales that no weight may hold.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "kernels/weight.h"

namespace blockgemm {

// "row 3, block 1", after "matrix 2, " in a stack.
std::string DescribeBlock(const WeightShape& shape, int64_t matrix, int64_t row, int64_t block);

// Refuses NaN and Inf codes, scales that are negative or not finite, and values that their block
// scale takes past float32. For INT4: scales that are not finite, and zero points that are no code.
absl::Status CheckSlab(const WeightShape& shape, const WeightSlab& slab);

}  // namespace blockgemm

// What the choice of a tactic assumes of rows that fall unevenly on a stack's matrices.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/call.h"

namespace blockgemm {

// The rows that `groups` matrices would have if each were some standard deviations above the mean,
// where the rows past a matrix's first fall at random.
inline int64_t RowsOfBusyGroups(int64_t rows, int64_t groups, int deviations) {
  const double spread = deviations * std::sqrt(std::max<int64_t>(rows - groups, 0) * (groups - 1));
  return std::min(rows + static_cast<int64_t>(spread), kMaxM);
}

// A problem does not hold each matrix's rows, but may show that they differ.
inline bool HasUnevenGroups(const Problem& problem) {
  return problem.groups < problem.shape.l || problem.m % problem.groups != 0;
}

}  // namespace blockgemm

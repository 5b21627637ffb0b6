// The benchmark's input: a CSV file with one product per line.
#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/weight.h"

namespace blockgemm::bench {

struct Shape {
  WeightShape weight;
  int64_t m = 0;           // Rows per matrix; their mean if `uneven`.
  std::string activation;  // Empty for the format's default.
  bool uneven = false;
};

// Needs the columns format, m, n, k and l, knows activation, uneven and scale_groups, and ignores
// the rest.
// Shapes that share a weight come out next to each other, and otherwise in the file's order.
absl::StatusOr<std::vector<Shape>> ReadShapes(std::istream& csv);

// The rows of each matrix. Uneven counts are skewed as a router's are, and the same in every run.
std::vector<int32_t> GroupRows(const Shape& shape);

}  // namespace blockgemm::bench

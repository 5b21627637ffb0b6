// INT4 as its producers store it, eight codes or zero points to a 32-bit word, read as the server
// takes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "client/checkpoint/producers/scheme.h"
#include "client/checkpoint/readers/tensor.h"
#include "kernels/weight.h"

namespace blockgemm::checkpoint {

inline constexpr int kCodesInWord = 8;

// One matrix. Every view has N on its first axis, whichever way round the file has it.
struct PackedInt4 {
  // Rows [first, first + count) of a weight of `shape`, in the file or in `scratch`.
  std::string_view ReadCodes(const WeightShape& shape, int64_t first, int64_t count,
                             std::string& scratch) const;
  std::string_view ReadScales(const WeightShape& shape, int64_t first, int64_t count,
                              std::string& scratch) const;

  int ZeroPointAt(int64_t row, int64_t group) const;
  // Whether taking one from each zero point has taken any below zero.
  bool ZeroPointsBorrow() const;

  Int4Scheme scheme;
  TensorView codes;                       // [N, K / 8], or AWQ's [N / 8, K]
  TensorView scales;                      // [N, groups]
  std::optional<TensorView> zero_points;  // [N / 8, groups]
};

}  // namespace blockgemm::checkpoint

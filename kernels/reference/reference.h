// The truth that back ends are tested against: float64 on the decoded operands, slow and plain.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/call.h"
#include "kernels/weight.h"

namespace blockgemm::reference {

// One element of Y before its rounding, with the terms of the accuracy bounds.
struct Expected {
  double value = 0;        // NaN throughout a row of X that is not finite.
  double abs_sum = 0;      // |alpha| * sum of |x * w|
  double row_spread = 0;   // |alpha| * (the row's largest |x|) * sum of |w|
  double abs_addends = 0;  // |bias| + |beta * C|
};

// How far an output of type `y_type` may lie from `expected.value`: the bound of the class, plus
// the roundings of the finishing steps and of the output.
double Tolerance(const Expected& expected, AccuracyClass accuracy, DType y_type);

// The class's relative Frobenius error on normal data, before the output's rounding.
double FrobeniusLimit(AccuracyClass accuracy);

// Whether `actual` is within Tolerance, NaN where it should be, or Inf where `y_type` overflows.
bool Accepts(const Expected& expected, AccuracyClass accuracy, DType y_type, float actual);

// Keeps a copy of the quantized weight and decodes rows on demand.
class Matrices {
 public:
  static absl::StatusOr<Matrices> Read(const WeightSource& source, int threads = 1);

  const WeightSpec& spec() const { return spec_; }
  // With every scale applied.
  std::vector<double> Row(int64_t matrix, int64_t row) const;

 private:
  Matrices() = default;

  WeightSpec spec_;
  std::vector<WeightSlab> slabs_;
};

// Q(X) as [m, k], with every scale applied. A row that is not finite is all NaN.
std::vector<double> DecodeActivations(const GemmOptions& options, const Rows& rows, int64_t k,
                                      absl::Span<const int32_t> group_rows = {});

// One call, with the arguments of Backend::Run. Copies X, C and the bias, and borrows `weight`.
// Construction costs m * k and an element costs k, so large products can be spot-checked.
class Product {
 public:
  Product(const Matrices& weight, const GemmOptions& options, const Rows& rows,
          absl::Span<const int32_t> group_rows = {});

  Expected At(int64_t row, int64_t column) const;
  // [m, n]. 0 threads is one per core.
  std::vector<Expected> All(int threads = 0) const;

 private:
  Expected Dot(int64_t row, int64_t column, const std::vector<double>& w, double abs_w) const;

  const Matrices& weight_;
  double alpha_;
  double beta_;
  std::vector<int64_t> matrix_of_row_;
  std::vector<double> x_;
  std::vector<double> largest_x_;
  std::vector<float> c_;
  std::vector<float> bias_;
};

}  // namespace blockgemm::reference

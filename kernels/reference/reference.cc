#include "kernels/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/parallel.h"
#include "base/status.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/quantize.h"
#include "kernels/weights/segments.h"

namespace blockgemm::reference {
namespace {

struct OutputType {
  double relative_error;  // Half a unit in the last place.
  double absolute_error;  // The same among subnormals.
  double max;
};

OutputType OutputTypeOf(DType type) {
  if (type == DType::kBf16) return {0x1p-8, 0x1p-134, 0x1.FEp127};
  if (type == DType::kF16) return {0x1p-11, 0x1p-25, 65504};
  return {0x1p-24, 0x1p-150, 0x1.FFFFFEp127};
}

void DecodeRow(const FormatInfo& info, Element element, const uint8_t* codes, const uint8_t* scales,
               double multiplier, absl::Span<double> out) {
  const int64_t k = std::ssize(out);
  const int64_t block_k = info.block_k == 0 ? k : info.block_k;
  for (int64_t first = 0; first < k; first += block_k) {
    const auto [scale, zero_point] = GroupAt(info.scale_type, scales, first / block_k);
    for (int64_t i = first; i < std::min(k, first + block_k); ++i) {
      out[i] = CodeValue(element, CodeAt(element, codes, i), zero_point) * (scale * multiplier);
    }
  }
}

std::vector<int64_t> MatrixOfEachRow(int64_t m, absl::Span<const int32_t> group_rows) {
  std::vector<int64_t> matrices;
  for (int64_t matrix = 0; matrix < std::ssize(group_rows); ++matrix) {
    matrices.insert(matrices.end(), group_rows[matrix], matrix);
  }
  matrices.resize(m);
  return matrices;
}

void DecodeActivationRow(const GemmOptions& options, const Activation& activation, const Rows& rows,
                         int64_t row, int64_t matrix, absl::Span<double> out) {
  const Recipe& recipe = activation.recipe;
  const int64_t k = std::ssize(out);
  const int64_t code_bytes = CodeBytesPerRow(recipe.element, k);
  const int64_t scale_bytes = ScaleBytesPerRow(recipe.format, k);
  if (options.x_quantized) {
    DecodeRow(InfoOf(recipe.format), recipe.element,
              static_cast<const uint8_t*>(rows.x) + row * code_bytes,
              static_cast<const uint8_t*>(rows.x_scales) + row * scale_bytes,
              InputScaleOf(activation, matrix).decode, out);
    return;
  }
  std::vector<float> dense(k);
  DecodeDense(options.x_type, rows.x, row * k, absl::MakeSpan(dense));
  if (!recipe.quantizes) {
    std::ranges::transform(dense, out.begin(), [](float x) { return DecodeBf16(EncodeBf16(x)); });
    return;
  }
  std::vector<uint8_t> codes(code_bytes);
  std::vector<uint8_t> scales(scale_bytes);
  const float multiplier =
      QuantizeActivationRow(activation, matrix, dense, codes.data(), scales.data());
  DecodeRow(InfoOf(recipe.format), recipe.element, codes.data(), scales.data(), multiplier, out);
}

double AbsSum(const std::vector<double>& values) {
  return std::transform_reduce(values.begin(), values.end(), 0.0, std::plus{},
                               [](double value) { return std::abs(value); });
}

}  // namespace

double Tolerance(const Expected& expected, AccuracyClass accuracy, DType y_type) {
  double sum = 0x1p-11 * expected.abs_sum;
  if (accuracy == AccuracyClass::kRounded) sum += 0x1p-7 * expected.abs_sum;
  if (accuracy == AccuracyClass::kNarrow) {
    sum = 0x1p-5 * expected.abs_sum + 0x1p-17 * expected.row_spread;
  }
  const double finished = sum + 0x1p-22 * expected.abs_addends;
  const OutputType output = OutputTypeOf(y_type);
  return finished + output.relative_error * (std::abs(expected.value) + finished) +
         output.absolute_error;
}

double FrobeniusLimit(AccuracyClass accuracy) {
  if (accuracy == AccuracyClass::kRounded) return 4e-3;
  return accuracy == AccuracyClass::kPrecise ? 1e-4 : 1e-3;
}

bool Accepts(const Expected& expected, AccuracyClass accuracy, DType y_type, float actual) {
  if (std::isnan(expected.value) || std::isnan(actual)) {
    return std::isnan(expected.value) && std::isnan(actual);
  }
  const double tolerance = Tolerance(expected, accuracy, y_type);
  if (std::isinf(actual)) {
    const double toward_actual = actual > 0 ? expected.value : -expected.value;
    return toward_actual + tolerance > OutputTypeOf(y_type).max;
  }
  return std::isfinite(expected.value) && std::abs(actual - expected.value) <= tolerance;
}

absl::StatusOr<Matrices> Matrices::Read(const WeightSource& source, int threads) {
  Matrices weight;
  weight.spec_ = source.spec();
  const int64_t per_matrix = CeilDiv(weight.spec_.shape.n, kSlabRows);
  weight.slabs_.resize(weight.spec_.shape.l * per_matrix);
  BLOCKGEMM_RETURN_IF_ERROR(ForEachSlab(source, threads, [&](const WeightSlab& slab, int) {
    weight.slabs_[slab.matrix * per_matrix + slab.first_row / kSlabRows] = slab;
    return absl::OkStatus();
  }));
  return weight;
}

std::vector<double> Matrices::Row(int64_t matrix, int64_t row) const {
  const WeightShape& shape = spec_.shape;
  const WeightSlab& slab = slabs_[matrix * CeilDiv(shape.n, kSlabRows) + row / kSlabRows];
  const int64_t offset = row - slab.first_row;
  const int64_t scale_row = offset / InfoOf(shape.format).block_rows;
  std::vector<double> values(shape.k);
  DecodeRow(InfoOf(shape), shape.element,
            slab.codes.data() + offset * CodeBytesPerRow(shape.element, shape.k),
            slab.scales.data() + scale_row * ScaleBytesPerRow(shape),
            GlobalMultiplier(spec_, matrix, row), absl::MakeSpan(values));
  return values;
}

std::vector<double> DecodeActivations(const GemmOptions& options, const Rows& rows, int64_t k,
                                      absl::Span<const int32_t> group_rows) {
  const Activation activation =
      WithGivenScale(options.activation, options.x_type, rows.x, rows.m, k);
  const std::vector<int64_t> matrices = MatrixOfEachRow(rows.m, group_rows);
  std::vector<double> x(rows.m * k);
  for (int64_t row = 0; row < rows.m; ++row) {
    const absl::Span<double> values = absl::MakeSpan(x).subspan(row * k, k);
    DecodeActivationRow(options, activation, rows, row, matrices[row], values);
    if (!std::ranges::all_of(values, [](double value) { return std::isfinite(value); })) {
      std::ranges::fill(values, NAN);
    }
  }
  return x;
}

Product::Product(const Matrices& weight, const GemmOptions& options, const Rows& rows,
                 absl::Span<const int32_t> group_rows)
    : weight_(weight),
      alpha_(options.alpha),
      beta_(options.beta),
      matrix_of_row_(MatrixOfEachRow(rows.m, group_rows)),
      x_(DecodeActivations(options, rows, weight.spec().shape.k, group_rows)),
      largest_x_(rows.m),
      bias_(weight.spec().bias) {
  const WeightShape& shape = weight.spec().shape;
  for (int64_t row = 0; row < rows.m; ++row) {
    for (int64_t i = 0; i < shape.k; ++i) {
      largest_x_[row] = std::max(largest_x_[row], std::abs(x_[row * shape.k + i]));
    }
  }
  if (options.bias != nullptr) {
    bias_.resize(shape.l * shape.n);
    DecodeDense(DType::kF32, options.bias, 0, absl::MakeSpan(bias_));
  }
  if (beta_ != 0) {
    c_.resize(rows.m * shape.n);
    DecodeDense(options.c_type, rows.c, 0, absl::MakeSpan(c_));
  }
}

Expected Product::Dot(int64_t row, int64_t column, const std::vector<double>& w,
                      double abs_w) const {
  const int64_t n = weight_.spec().shape.n;
  const double* x = &x_[row * w.size()];
  const double sum = std::transform_reduce(w.begin(), w.end(), x, 0.0);
  const double abs_sum = std::transform_reduce(w.begin(), w.end(), x, 0.0, std::plus{},
                                               [](double a, double b) { return std::abs(a * b); });
  const double bias = bias_.empty() ? 0 : bias_[matrix_of_row_[row] * n + column];
  const double old = c_.empty() ? 0 : beta_ * c_[row * n + column];
  return {.value = alpha_ * sum + bias + old,
          .abs_sum = std::abs(alpha_) * abs_sum,
          .row_spread = std::abs(alpha_) * largest_x_[row] * abs_w,
          .abs_addends = std::abs(bias) + std::abs(old)};
}

Expected Product::At(int64_t row, int64_t column) const {
  const std::vector<double> w = weight_.Row(matrix_of_row_[row], column);
  return Dot(row, column, w, AbsSum(w));
}

std::vector<Expected> Product::All(int threads) const {
  const int64_t m = std::ssize(matrix_of_row_);
  const int64_t n = weight_.spec().shape.n;
  std::vector<Expected> y(m * n);
  ParallelFor(n, ThreadsOrCores(threads), [&](int64_t column, int) {
    std::vector<double> w;
    double abs_w = 0;
    for (int64_t row = 0; row < m; ++row) {
      if (row == 0 || matrix_of_row_[row] != matrix_of_row_[row - 1]) {
        w = weight_.Row(matrix_of_row_[row], column);
        abs_w = AbsSum(w);
      }
      y[row * n + column] = Dot(row, column, w, abs_w);
    }
  });
  return y;
}

}  // namespace blockgemm::reference

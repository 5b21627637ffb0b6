#include "bench/gemm/spot_check.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <random>

#include "base/parallel.h"
#include "kernels/formats/codec.h"
#include "kernels/formats/quantize.h"

namespace blockgemm::bench {
namespace {

constexpr int64_t kSampledRows = 32;
constexpr int64_t kSamples = 512;
// The element bounds are worst cases that unrelated numbers can meet, so the sample as a whole must
// also be within its class's Frobenius bound plus bf16's rounding.
constexpr double kOutputRounding = 0x1p-8;

// One index from each of `count` equal stretches of [0, size), and so rising. Has both ends.
std::vector<int64_t> Spread(int64_t size, int64_t count, std::mt19937& generator) {
  count = std::min(count, size);
  std::vector<int64_t> indices(count);
  for (int64_t i = 0; i < count; ++i) {
    indices[i] =
        std::uniform_int_distribution(size * i / count, size * (i + 1) / count - 1)(generator);
  }
  indices.front() = 0;
  indices.back() = size - 1;
  return indices;
}

bool AllFinite(absl::Span<const uint16_t> y) {
  constexpr int64_t kChunk = 1 << 20;
  const int64_t chunks = CeilDiv(std::ssize(y), kChunk);
  std::atomic<bool> finite = true;
  ParallelFor(chunks, ThreadsOrCores(0), [&](int64_t chunk, int /*thread*/) {
    const auto is_finite = [](uint16_t bits) { return std::isfinite(DecodeBf16(bits)); };
    if (!std::ranges::all_of(y.subspan(chunk * kChunk, kChunk), is_finite)) finite = false;
  });
  return finite;
}

}  // namespace

SpotCheck::SpotCheck(const reference::Matrices& weight, const Call& call) {
  const WeightShape& shape = call.problem.shape;
  std::mt19937 generator;
  const std::vector<int64_t> rows = Spread(call.problem.m, kSampledRows, generator);

  // The reference sees a call of the sampled rows alone.
  std::vector<uint16_t> x;
  std::vector<int32_t> group_rows(shape.l);
  int64_t matrix = 0;
  int64_t matrix_end = call.group_rows[0];
  for (const int64_t row : rows) {
    while (row >= matrix_end) matrix_end += call.group_rows[++matrix];
    ++group_rows[matrix];
    const absl::Span<const uint16_t> values = call.x.subspan(row * shape.k, shape.k);
    x.insert(x.end(), values.begin(), values.end());
  }
  if (shape.l == 1) group_rows.clear();
  GemmOptions options = call.options;
  options.activation =
      WithGivenScale(options.activation, options.x_type, call.x.data(), call.problem.m, shape.k);
  const reference::Product product(weight, options, {.m = std::ssize(rows), .x = x.data()},
                                   group_rows);

  std::vector<int64_t> sampled_row_of;
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    for (const int64_t column : Spread(shape.n, kSamples / std::ssize(rows), generator)) {
      samples_.push_back({.index = rows[i] * shape.n + column});
      sampled_row_of.push_back(i);
    }
  }
  ParallelFor(std::ssize(samples_), ThreadsOrCores(0), [&](int64_t i, int /*thread*/) {
    samples_[i].expected = product.At(sampled_row_of[i], samples_[i].index % shape.n);
  });
}

Verdict SpotCheck::Judge(absl::Span<const uint16_t> y, AccuracyClass accuracy) const {
  double error_squares = 0;
  double value_squares = 0;
  bool within_bounds = true;
  for (const auto& [index, expected] : samples_) {
    const float actual = DecodeBf16(y[index]);
    error_squares += (actual - expected.value) * (actual - expected.value);
    value_squares += expected.value * expected.value;
    within_bounds &= reference::Accepts(expected, accuracy, DType::kBf16, actual);
  }
  const double error = std::sqrt(error_squares / value_squares);
  if (!AllFinite(y)) return {"not finite", error};
  return {within_bounds && error <= reference::FrobeniusLimit(accuracy) + kOutputRounding ? "ok"
                                                                                          : "wrong",
          error};
}

}  // namespace blockgemm::bench

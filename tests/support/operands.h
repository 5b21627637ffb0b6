// Weights and calls that own their bytes, and seeded ways to make them.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "kernels/call.h"
#include "kernels/source.h"
#include "tests/support/random.h"

namespace blockgemm::test {

using Bytes = std::vector<uint8_t>;

inline constexpr std::array kDTypes = {DType::kBf16, DType::kF16, DType::kF32};

enum class Values : uint8_t {
  // Small integers under power-of-two scales. Every recipe keeps them so, and every partial sum
  // fits the 13 bits of FP8 units, so results must equal the reference.
  kIntegers,
  kNormal,
  kPositive,   // Rounding errors do not cancel.
  kFullRange,  // Every finite code, under scales of every kind.
  kWide,       // Blocks of one row lie up to 2^40 apart.
};

Bytes Dense(DType type, absl::Span<const float> values);

// `count` bytes, each drawn from `alphabet`.
Bytes RandomBytes(int64_t count, const Bytes& alphabet, Random& random);

WeightShape ShapeOf(Format format, int64_t n, int64_t k, int64_t l = 1);
// One shape of each format, one more for E5M2, and one for INT4 with none of its defaults.
std::vector<WeightShape> EveryKind(int64_t n, int64_t k, int64_t l = 1);

struct TestWeight {
  // Borrows this weight.
  absl::StatusOr<std::unique_ptr<WeightSource>> Source() const;
  // The same quantized weight in other layouts, with 0xFF for padding.
  TestWeight In(const WeightLayouts& other) const;

  WeightOptions options;
  std::optional<DType> dense_type;
  Bytes data;
  Bytes scales;
  WeightLayouts layouts;
};

// kNormal and kPositive are dense and multiplied by `magnitude`; the others are quantized.
TestWeight RandomWeight(const WeightShape& shape, Values values, Random& random,
                        float magnitude = 1);
// Quantized, with every scale 1.
TestWeight WeightOf(const WeightShape& shape,
                    const std::function<float(int64_t row, int64_t column)>& code_value);
TestWeight Ones(const WeightShape& shape);
TestWeight Identity(Format format, int64_t size);

struct Call {
  // Both borrow this call.
  GemmOptions Options() const;
  Rows RowsOf(int64_t first, int64_t count, void* y) const;

  // A range of rows as a call of its own.
  Call Slice(int64_t first, int64_t count) const;
  std::string Describe() const;

  GemmOptions options;  // Without the bias.
  int64_t m = 0;
  int64_t n = 0;
  Bytes x;
  Bytes x_scales;
  Bytes c;
  std::vector<float> bias;
  std::vector<int32_t> group_rows;
  bool in_layer = false;  // Its tactics are those of a feed-forward layer.
};

struct CallPlan {
  int64_t m = 1;                    // Ignored if there are group_rows.
  std::vector<int32_t> group_rows;  // For a stack.
  std::optional<Recipe> recipe;     // Else the weight's own Q.
  Values values = Values::kNormal;
  float magnitude = 1;
  bool x_quantized = false;
  DType x_type = DType::kBf16;
  DType c_type = DType::kF32;
  DType y_type = DType::kF32;
  float alpha = 1;
  float beta = 0;
  bool bias = false;
};

Call RandomCall(const WeightSpec& weight, const CallPlan& plan, Random& random);

// The dense rows `x`, with float32 output.
Call CallOf(const WeightShape& shape, const Activation& activation, absl::Span<const float> x,
            DType x_type = DType::kBf16);

// Integers from -8 to 8.
std::vector<float> SmallIntegers(int64_t count, Random& random);

}  // namespace blockgemm::test

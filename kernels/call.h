// One product, Y = alpha * Q(X) * W^T + bias + beta * C, and the ways to run it.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/formats/types.h"
#include "kernels/weight.h"

namespace blockgemm {

struct GemmOptions {
  Activation activation;
  // X holds codes of activation.recipe's format and element, and input_scale is its global scale.
  bool x_quantized = false;
  DType x_type = DType::kBf16;
  DType c_type = DType::kBf16;
  DType y_type = DType::kBf16;
  float alpha = 1.0F;
  float beta = 0.0F;            // With 0, C is not read.
  const float* bias = nullptr;  // [l, n], in place of the weight's.

  bool operator==(const GemmOptions&) const = default;
};

// Row-major, unpadded operands. C may be Y itself when their types agree.
struct Rows {
  int64_t m = 0;
  const void* x = nullptr;         // [m, k], or [m, CodeBytesPerRow] when quantized
  const void* x_scales = nullptr;  // [m, ScalesPerRow] when quantized
  const void* c = nullptr;         // [m, n]
  void* y = nullptr;               // [m, n]
};

enum class Accumulation : uint8_t { kDefault, kPrecise, kFast };

// kPrecise: 16-bit units or a CPU. kNarrow: FP8 or FP4 units. kRounded: 16-bit units, on INT4
// values that had to be rounded for them. docs/reference/accuracy.md has the bounds.
enum class AccuracyClass : uint8_t { kPrecise, kNarrow, kRounded };

// All that the choice of a tactic depends on.
struct Problem {
  WeightShape shape;
  bool wide_scales = false;
  int64_t m = 0;
  int64_t groups = 1;  // Matrices that receive rows.
  Recipe recipe;
  Accumulation accumulation = Accumulation::kDefault;
  bool in_layer = false;  // A product of a feed-forward layer, which prepares X for it.
  // Some kernels take only a dense bf16 X, or only a C of Y's type. Where these two are wrong,
  // another kernel stands in for such a tactic, with the same bits.
  bool x_is_bf16 = true;
  bool converts_c = false;
  int64_t routes = 0;  // In a layer: its rows, to which `m` adds a margin for uneven routing.

  bool operator==(const Problem&) const = default;
};

// A kernel with its tile and K split. One that is valid for a problem is valid at every m.
struct Tactic {
  int id = 0;             // Means something only to the back end that listed it.
  std::string_view name;  // Static storage.
  AccuracyClass accuracy = AccuracyClass::kPrecise;
  int order = 0;  // Tactics of one order sum alike: they give a row the same bits at every m.
  int64_t workspace_bytes = 0;  // For the problem that it was listed for.
  std::string_view family;      // Tactics of one kernel, such as "wgmma". Static storage.
  // If this kernel cannot take the problem's X or C: the tactic of the same order that runs
  // instead.
  std::string_view runs_as;
  // It saves launches of a layer, which the tuning of a single product cannot weigh.
  bool fuses_layer = false;
};

}  // namespace blockgemm

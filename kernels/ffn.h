// A gated feed-forward layer, dense or over routed experts:
//
//   y[t] = sum over j of p[t,j] * down[e](gating(gate_up[e](x[t]))),   e = expert_ids[t,j]
//
// gate_up is [l, 2 * inner, k] and down is [l, n, inner]. Each product uses its weight's own Q and
// bias and yields float32. The gating's result is rounded to bf16, and Y is rounded once.
#pragma once

#include <cstdint>

#include "kernels/call.h"
#include "kernels/formats/types.h"
#include "kernels/weight.h"

namespace blockgemm {

inline constexpr int kMaxTopK = 256;

enum class Gating : uint8_t { kSilu, kGeluTanh, kClampedSwiglu };
enum class GateLayout : uint8_t { kHalves, kInterleaved };

struct GatingOptions {
  Gating function = Gating::kSilu;
  GateLayout layout = GateLayout::kHalves;
  // For kClampedSwiglu alone.
  float alpha = 1.702F;
  float limit = 7.0F;

  bool operator==(const GatingOptions&) const = default;
};

struct FfnOptions {
  GatingOptions gating;
  int top_k = 0;  // 0 for a dense layer, whose weights have one matrix each.
  DType x_type = DType::kBf16;
  DType y_type = DType::kBf16;

  bool operator==(const FfnOptions&) const = default;
};

// Row-major, unpadded operands.
struct FfnRows {
  int64_t m = 0;
  const void* x = nullptr;                // [m, k]
  const int32_t* expert_ids = nullptr;    // [m, top_k]; -1 adds nothing.
  const float* expert_weights = nullptr;  // [m, top_k]
  void* y = nullptr;                      // [m, n]
};

// One of a layer's two products, with a tactic for its FfnProblemOf.
struct FfnStep {
  const Weight* weight = nullptr;
  Tactic tactic;
};

}  // namespace blockgemm

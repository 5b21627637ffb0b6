#include "kernels/gating.h"

#include <numbers>

#include "kernels/ffn.h"

namespace blockgemm {

Gate Gate::Of(const GatingOptions& options, int64_t inner) {
  const bool halves = options.layout == GateLayout::kHalves;
  Gate gate{.stride = halves ? 1 : 2, .up_offset = halves ? static_cast<int>(inner) : 1};
  if (options.function == Gating::kGeluTanh) {
    // (1 + tanh(z)) / 2 is sigmoid(2z), and z is sqrt(2 / pi) * (g + 0.044715 * g^3).
    constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    gate.linear = static_cast<float>(kLinear);
    gate.cubic = static_cast<float>(kLinear * 0.044715);
  } else if (options.function == Gating::kClampedSwiglu) {
    gate.limit = options.limit;
    gate.linear = options.alpha;
    gate.up_addend = 1.0F;
  }
  return gate;
}

}  // namespace blockgemm

#include "kernels/reference/ffn.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/formats/codec.h"
#include "kernels/formats/quantize.h"

namespace blockgemm::reference {
namespace {

// One token's visit to one expert.
struct Route {
  int64_t token;
  int32_t expert;
  double weight;
};

std::vector<Route> RoutesOf(const FfnRows& rows, int top_k) {
  std::vector<Route> routes;
  for (int64_t token = 0; token < rows.m; ++token) {
    if (top_k == 0) routes.push_back({token, 0, 1});
    for (int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
      if (rows.expert_ids[i] == -1) continue;
      routes.push_back({token, rows.expert_ids[i], rows.expert_weights[i]});
    }
  }
  return routes;
}

// Multiplies single rows of x[m, k], under the Q that the whole of it would get.
class RowProducts {
 public:
  RowProducts(const Matrices& weight, DType type, const void* x, int64_t m)
      : weight_(weight),
        options_{.activation =
                     WithGivenScale(weight.spec().activation, type, x, m, weight.spec().shape.k),
                 .x_type = type},
        x_(static_cast<const uint8_t*>(x)) {}

  std::vector<Expected> Of(int64_t row, int32_t matrix) const {
    const WeightShape& shape = weight_.spec().shape;
    std::vector<int32_t> group_rows(shape.l);
    group_rows[matrix] = 1;
    const Rows rows{.m = 1, .x = x_ + row * shape.k * SizeOf(options_.x_type)};
    return Product(weight_, options_, rows, group_rows).All(1);
  }

 private:
  const Matrices& weight_;
  GemmOptions options_;
  const uint8_t* x_;
};

}  // namespace

double Gated(const GatingOptions& options, double gate, double up) {
  if (options.function == Gating::kSilu) return gate / (1 + std::exp(-gate)) * up;
  if (options.function == Gating::kGeluTanh) {
    const double z = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate);
    return gate / (1 + std::exp(-2 * z)) * up;  // 1 + tanh(z) would cancel for a negative z.
  }
  const double limit = options.limit;
  const double g = std::min(gate, limit);
  return g / (1 + std::exp(-options.alpha * g)) * (std::clamp(up, -limit, limit) + 1);
}

std::vector<Expected> Ffn(const Matrices& gate_up, const Matrices& down, const FfnOptions& options,
                          const FfnRows& rows) {
  const int64_t inner = down.spec().shape.k;
  const int64_t n = down.spec().shape.n;
  const bool halves = options.gating.layout == GateLayout::kHalves;
  const std::vector<Route> routes = RoutesOf(rows, options.top_k);

  const RowProducts first(gate_up, options.x_type, rows.x, rows.m);
  std::vector<uint16_t> gated;
  for (const Route& route : routes) {
    const std::vector<Expected> both = first.Of(route.token, route.expert);
    for (int64_t i = 0; i < inner; ++i) {
      const double gate = both[halves ? i : 2 * i].value;
      const double up = both[halves ? inner + i : 2 * i + 1].value;
      gated.push_back(EncodeBf16(static_cast<float>(Gated(options.gating, gate, up))));
    }
  }

  const RowProducts second(down, DType::kBf16, gated.data(), std::ssize(routes));
  std::vector<Expected> y(rows.m * n);
  for (int64_t index = 0; index < std::ssize(routes); ++index) {
    const auto [token, expert, weight] = routes[index];
    const std::vector<Expected> terms = second.Of(index, expert);
    for (int64_t column = 0; column < n; ++column) {
      const Expected& term = terms[column];
      Expected& sum = y[token * n + column];
      sum.value += weight * term.value;
      sum.abs_sum += std::abs(weight) * term.abs_sum;
      sum.row_spread += std::abs(weight) * term.row_spread;
      // A bias is rounded again with each addition that follows it.
      sum.abs_addends += std::abs(weight) * term.abs_addends * std::max(options.top_k, 1);
    }
  }
  return y;
}

}  // namespace blockgemm::reference

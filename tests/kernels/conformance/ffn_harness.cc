#include "tests/kernels/conformance/ffn_harness.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/str_format.h"
#include "kernels/formats/quantize.h"
#include "kernels/gating.h"
#include "kernels/reference/ffn.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr uint8_t kPoison = 0x7B;
constexpr int64_t kMostUnsortedRoutes = 300;  // Past the most that a layer leaves unsorted.

int64_t TokenRoutes(const FfnCall& call) { return std::max(call.options.top_k, 1); }

int ExpertOf(const FfnCall& call, int64_t route) {
  return call.options.top_k == 0 ? 0 : call.expert_ids[route];
}

// The routes that have an expert, sorted by it.
std::vector<int64_t> SortedRoutes(const FfnCall& call) {
  std::vector<int64_t> routes(call.m * TokenRoutes(call));
  std::iota(routes.begin(), routes.end(), 0);
  std::erase_if(routes, [&](int64_t route) { return ExpertOf(call, route) == -1; });
  std::ranges::sort(routes, {}, [&](int64_t route) { return ExpertOf(call, route); });
  return routes;
}

// One of the layer's products, as yet without its X.
Call ProductOf(const WeightSpec& spec, const FfnCall& call) {
  Call product = CallOf(spec.shape, spec.activation, {});
  product.in_layer = true;
  product.group_rows.resize(spec.shape.l);
  for (const int64_t route : SortedRoutes(call)) {
    ++product.m;
    ++product.group_rows[ExpertOf(call, route)];
  }
  return product;
}

// What the harness of plain products needs to describe a failure.
Call Outline(const FfnTrial& trial, const FfnCall& call) {
  const WeightSpec& spec = trial.down.weight->spec();
  return {.options = {.activation = spec.activation, .y_type = call.options.y_type},
          .m = call.m,
          .n = spec.shape.n};
}

std::string Describe(const FfnTrial& trial, const FfnCall& call) {
  return absl::StrFormat("(a layer with gate_up on %s, %s)", trial.gate_up.tactic.name,
                         call.Describe());
}

std::vector<Trial> OwnTrials(std::vector<Trial> trials, const Backend* backend) {
  std::erase_if(trials, [&](const Trial& trial) { return trial.backend != backend; });
  return trials;
}

std::vector<Trial> UnsortedTrials(const Subject& subject, Call product, const Backend* backend) {
  product.m = 1;
  product.group_rows.clear();
  std::vector<Trial> trials = OwnTrials(subject.Trials(product), backend);
  std::erase_if(trials, [](const Trial& trial) { return !trial.tactic.name.ends_with("_fused"); });
  return trials;
}

}  // namespace

Output FfnTrial::Run(const FfnCall& call, std::vector<int64_t> piece_rows) const {
  const int64_t n = down.weight->spec().shape.n;
  const int64_t y_row_bytes = n * SizeOf(call.options.y_type);
  if (piece_rows.empty()) piece_rows = {call.m};
  // Pieces lie apart, in inputs and in Y, as those of different callers do.
  std::vector<FfnCall> callers;
  std::vector<FfnRows> pieces;
  callers.reserve(piece_rows.size());
  Bytes buffer(call.m * y_row_bytes + (std::ssize(piece_rows) + 1) * kGuardBytes, kPoison);
  int64_t first = 0;
  for (const int64_t rows : piece_rows) {
    const FfnCall& caller = callers.emplace_back(call.Slice(first, rows));
    pieces.push_back(
        caller.RowsOf(0, rows, &buffer[first * y_row_bytes + std::ssize(callers) * kGuardBytes]));
    first += rows;
  }
  const absl::Status status = down.backend
                                  ->RunFfn({gate_up.weight, gate_up.tactic},
                                           {down.weight, down.tactic}, call.options, pieces)
                                  .status();
  if (!status.ok()) Fail(call, status.ToString());
  if (absl::IsUnavailable(status)) Must(status);  // Nothing more can be learned from this device.

  Output y(call.m * n);
  absl::Span<float> rest = absl::MakeSpan(y);
  for (const FfnRows& piece : pieces) {
    DecodeDense(call.options.y_type, piece.y, 0, rest.first(piece.m * n));
    rest.remove_prefix(piece.m * n);
    std::memset(piece.y, kPoison, piece.m * y_row_bytes);
  }
  if (buffer != Bytes(buffer.size(), kPoison)) Fail(call, "wrote outside Y");
  return y;
}

Output FfnTrial::Compose(const FfnCall& call) const {
  const std::vector<int64_t> routes = SortedRoutes(call);
  const DType x_type = call.options.x_type;
  Call first = ProductOf(gate_up.weight->spec(), call);
  first.options.x_type = x_type;
  const bool weighs_input = call.options.weights_on_input && call.options.top_k > 0;
  std::vector<float> inputs(call.m * TokenRoutes(call) * call.k);
  for (int64_t route = 0; route < call.m * TokenRoutes(call); ++route) {
    const absl::Span<float> row = absl::MakeSpan(inputs).subspan(route * call.k, call.k);
    DecodeDense(x_type, call.x.data(), route / TokenRoutes(call) * call.k, row);
    for (float& value : row) value *= weighs_input ? call.expert_weights[route] : 1;
  }
  const Bytes x = Dense(x_type, inputs);
  first.options.activation = WithGivenScale(first.options.activation, x_type, x.data(),
                                            call.m * TokenRoutes(call), call.k);
  const int64_t row_bytes = call.k * SizeOf(x_type);
  for (const int64_t route : routes) {
    first.x.insert(first.x.end(), x.begin() + route * row_bytes,
                   x.begin() + (route + 1) * row_bytes);
  }
  const Output both = gate_up.Run(first);

  const int64_t inner = down.weight->spec().shape.k;
  const Gate gate = Gate::Of(call.options.gating, inner);
  std::vector<float> gated;
  for (int64_t row = 0; row < first.m; ++row) {
    const float* own = &both[row * first.n];
    for (int i = 0; i < inner; ++i) {
      gated.push_back(gate(own[gate.GateIndex(i)], own[gate.UpIndex(i)]));
    }
  }
  Call second = ProductOf(down.weight->spec(), call);
  second.x = Dense(DType::kBf16, gated);
  if (call.options.round_expert_outputs) second.options.y_type = DType::kBf16;
  const Output terms = down.Run(second);

  std::vector<int64_t> rows(routes.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::sort(rows, {}, [&](int64_t row) { return routes[row]; });
  Output y(call.m * second.n);
  for (const int64_t row : rows) {
    const float weight =
        call.options.top_k == 0 || weighs_input ? 1 : call.expert_weights[routes[row]];
    float* sums = &y[routes[row] / TokenRoutes(call) * second.n];
    for (int64_t i = 0; i < second.n; ++i) sums[i] += weight * terms[row * second.n + i];
  }
  DecodeDense(call.options.y_type, Dense(call.options.y_type, y).data(), 0, absl::MakeSpan(y));
  return y;
}

void FfnTrial::ExpectSameBits(const FfnCall& call, const Output& actual,
                              absl::Span<const float> expected, const std::string& what) const {
  down.ExpectSameBits(Outline(*this, call), actual, expected, what + " " + Describe(*this, call));
}

void FfnTrial::Fail(const FfnCall& call, const std::string& message) const {
  down.Fail(Outline(*this, call), message + " " + Describe(*this, call));
}

LayerSubject::LayerSubject(const TestLayer& layer)
    : gate_up_(layer.gate_up),
      down_(layer.down),
      gate_up_truth_(Must(reference::Matrices::Read(*Must(layer.gate_up.Source())))),
      down_truth_(Must(reference::Matrices::Read(*Must(layer.down.Source())))) {}

std::vector<FfnTrial> LayerSubject::Trials(const FfnCall& call, int stride) const {
  const Call first = ProductOf(gate_up_.spec(), call);
  const Call second = ProductOf(down_.spec(), call);
  const std::vector<Trial> first_choices = gate_up_.Choices(first);
  const std::vector<Trial> second_choices = down_.Choices(second);
  std::vector<FfnTrial> trials;
  for (size_t index = 0; index < Backends().size(); ++index) {
    trials.push_back({first_choices[index], second_choices[index]});
    // One list runs backwards, so that unlike kernels and tiles meet.
    std::vector<Trial> firsts = OwnTrials(gate_up_.Trials(first), Backends()[index].get());
    std::vector<Trial> seconds = OwnTrials(down_.Trials(second), Backends()[index].get());
    for (size_t i = 0; i < std::max(firsts.size(), seconds.size()); i += stride) {
      trials.push_back({firsts[i % firsts.size()], *(seconds.rbegin() + i % seconds.size())});
    }
    // A stride would seldom meet the few tactics that only layers have.
    const auto is_other = [](const Trial& trial) { return trial.tactic.family != "experts"; };
    std::erase_if(firsts, is_other);
    std::erase_if(seconds, is_other);
    for (size_t i = 0; i < std::min(firsts.size(), seconds.size()); ++i)
      trials.push_back({firsts[i], seconds[i]});
    // Those for unsorted routes are offered only to a few, but must work on any number.
    firsts = UnsortedTrials(gate_up_, first, Backends()[index].get());
    seconds = UnsortedTrials(down_, second, Backends()[index].get());
    if (call.m * TokenRoutes(call) > kMostUnsortedRoutes) continue;
    for (size_t i = 0; i < firsts.size() && !seconds.empty(); i += std::min(stride, 7))
      trials.push_back({firsts[i], *(seconds.rbegin() + i % seconds.size())});
  }
  return trials;
}

std::vector<reference::Expected> LayerSubject::Expected(const FfnCall& call) const {
  return reference::Ffn(gate_up_truth_, down_truth_, call.options, call.RowsOf(0, call.m, nullptr));
}

void LayerSubject::CheckBits(const FfnCall& call, int stride) const {
  for (const FfnTrial& trial : Trials(call, stride)) {
    // In this order, the scratch holds another call's leavings when the layer runs.
    const Output composed = trial.Compose(call);
    trial.ExpectSameBits(call, trial.Run(call), composed, "separate products");
  }
}

void LayerSubject::Check(const FfnCall& call, int stride) const {
  CheckBits(call, stride);
  const std::vector<reference::Expected> expected = Expected(call);
  const int64_t n = down_.spec().shape.n;
  for (const FfnTrial& trial : Trials(call, stride)) {
    const Output y = trial.Run(call);
    for (int64_t i = 0; i < std::ssize(y); ++i) {
      if (reference::Accepts(expected[i], trial.down.tactic.accuracy, call.options.y_type, y[i])) {
        continue;
      }
      trial.Fail(call, absl::StrFormat("[%d,%d]=%.9g, and the reference has %.9g", i / n, i % n,
                                       y[i], expected[i].value));
      break;
    }
  }
}

}  // namespace blockgemm::test

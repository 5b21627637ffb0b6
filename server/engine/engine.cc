#include "server/engine/engine.h"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>
#include <utility>
#include <variant>

#include "base/errors.h"
#include "base/status.h"
#include "kernels/formats/quantize.h"
#include "server/engine/validate.h"
#include "server/weights/recovery.h"

namespace blockgemm::server {
namespace {

// Multiply-adds in one launch: about a millisecond of a GPU, and some tens of a CPU.
constexpr int64_t kGpuLaunchProducts = int64_t{1} << 38;
constexpr int64_t kCpuLaunchProducts = int64_t{1} << 31;
// A slice any thinner would spend its time reading the weight again.
constexpr int64_t kMinLaunchRows = 96;

// Which matrices get rows is hidden from a mapped caller, so it must not decide the order of
// summation. Within the order that was chosen without it, it may decide the tile.
Tactic FitToRouting(Planner& planner, const Problem& routed, const Problem& unrouted,
                    const Tactic& chosen) {
  if (routed == unrouted) return chosen;
  const auto plan = planner.PlanFor(routed, {.order = chosen.order});
  return plan.ok() ? plan->tactic : chosen;
}

UsageMeter& MeterOf(const GemmWork& gemm) { return *gemm.product.stored->meter; }
UsageMeter& MeterOf(const FfnWork& ffn) { return *ffn.gate_up.stored->meter; }

void RecordExperts(const GemmWork& gemm) {
  if (!gemm.group_rows.empty()) MeterOf(gemm).experts().Add(gemm.group_rows);
}

void RecordExperts(const FfnWork& ffn) {
  const int64_t experts = ffn.down.problem.shape.l;
  if (experts == 1) return;
  std::array<int32_t, 1 + kMaxMatrices> counts;  // From the id -1 on.
  std::fill_n(counts.begin(), 1 + experts, 0);
  for (const int32_t id : ffn.routing.expert_ids) ++counts[1 + id];
  const auto rows = absl::MakeConstSpan(counts).subspan(1, experts);
  MeterOf(ffn).experts().Add(rows);
  if (ffn.expert_tokens != nullptr) ffn.expert_tokens->Add(rows);
}

}  // namespace

Engine::Engine(Backend& backend, Metrics& metrics, const Options& options)
    : backend_(backend),
      metrics_(metrics),
      launch_products_(backend.device().id == "cpu" ? kCpuLaunchProducts : kGpuLaunchProducts),
      registry_(backend, options),
      planner_(backend, metrics, TuningFileOf(options)),
      scheduler_(Launcher(backend, planner_, metrics.roofline()), metrics, options.max_merge),
      in_flight_(
          "max_in_flight_bytes",
          options.max_in_flight_bytes == 0 ? kDefaultInFlightBytes : options.max_in_flight_bytes,
          absl::StatusCode::kUnavailable) {}

int64_t Engine::AffordableRows(int64_t products_per_row, int64_t least) const {
  const auto affordable = static_cast<uint64_t>(launch_products_ / products_per_row);
  // A power of two fills whole tiles.
  return std::max(least, static_cast<int64_t>(std::bit_floor(affordable)));
}

int64_t Engine::LaunchRows(const WeightShape& shape, const GemmOptions& options) const {
  return std::min(AffordableRows(shape.n * shape.k, kMinLaunchRows),
                  backend_.MaxRows(shape, options));
}

absl::StatusOr<int64_t> Engine::LaunchTokens(const FfnWork& ffn, int64_t tokens) const {
  const WeightShape& gate_up = ffn.gate_up.problem.shape;
  const WeightShape& down = ffn.down.problem.shape;
  const int64_t most = backend_.MaxFfnRows(gate_up, down, ffn.options);
  const int64_t top_k = std::max(ffn.options.top_k, 1);
  if (most < 1) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "routing.top_k: is %d; one token of this layer then exceeds the device's workspace",
        ffn.options.top_k));
  }
  // The intermediate's scale is known only once all of it is, so such a call cannot be sliced.
  if (ffn.gate_up.has_call_scale() || ffn.down.has_call_scale()) {
    if (tokens <= most) return most;
    return absl::ResourceExhaustedError(absl::StrFormat(
        "m: is %d; with a scale per call this layer takes %d tokens at once, so send fewer or "
        "upload the weights with an input_scale",
        tokens, most));
  }
  // Each slice reads every expert again, so each expert should get its share of rows.
  const int64_t least = std::max(kMinLaunchRows, kMinLaunchRows * gate_up.l / top_k);
  return std::min(most, AffordableRows(top_k * (gate_up.n * gate_up.k + down.n * down.k), least));
}

absl::Status Engine::Reserve(Call& call, OutputLimit output_limit) {
  if (call.y_bytes() > output_limit.bytes) {
    if (output_limit.needed != nullptr) *output_limit.needed = call.y_bytes();
    return absl::ResourceExhaustedError(
        absl::StrFormat("y: [%d, %d] takes %d bytes; %s leaves room for %d, so send fewer rows",
                        call.m, call.n, call.y_bytes(), output_limit.name, output_limit.bytes));
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(call.admission,
                             in_flight_.Reserve("the call", call.operand_bytes + call.y_bytes()));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Call>> Engine::Admit(const GemmRequest& request,
                                                    OutputLimit output_limit) {
  auto call = std::make_unique<Call>();
  auto& gemm = std::get<GemmWork>(call->work);
  Product& product = gemm.product;
  BLOCKGEMM_ASSIGN_OR_RETURN(product.stored, registry_.Find(request.weight, request.version));
  BLOCKGEMM_RETURN_IF_ERROR(Validate(request, *call));
  ForEachOperand(request, [&call](Bytes operand) { call->operand_bytes += std::ssize(operand); });
  BLOCKGEMM_RETURN_IF_ERROR(Reserve(*call, output_limit));

  const WeightSpec& spec = product.weight().spec();
  Problem unrouted = product.problem;
  unrouted.groups = std::min(unrouted.m, spec.shape.l);
  BLOCKGEMM_ASSIGN_OR_RETURN(const Planner::Plan plan,
                             planner_.PlanFor(unrouted, {.name = request.tactic,
                                                         .batch_invariant = spec.batch_invariant}));
  gemm.tactic_is_pinned = !request.tactic.empty();
  product.tactic = gemm.tactic_is_pinned
                       ? plan.tactic
                       : FitToRouting(planner_, product.problem, unrouted, plan.tactic);
  call->metrics = plan.metrics;

  BLOCKGEMM_RETURN_IF_ERROR(ConvertOperands(request, gemm));
  GemmOptions& options = gemm.options;
  call->launch_rows = LaunchRows(spec.shape, options);
  if (call->m > call->launch_rows && !options.x_quantized) {
    // A per-call scale must come from all of the rows, not from each slice.
    options.activation =
        WithGivenScale(options.activation, options.x_type, gemm.x, call->m, spec.shape.k);
  }
  return call;
}

absl::StatusOr<std::unique_ptr<Call>> Engine::Admit(FfnRequest& request, OutputLimit output_limit) {
  auto call = std::make_unique<Call>();
  auto& ffn = call->work.emplace<FfnWork>();
  BLOCKGEMM_ASSIGN_OR_RETURN(std::tie(ffn.gate_up.stored, ffn.down.stored),
                             registry_.FindLayer(request));
  BLOCKGEMM_RETURN_IF_ERROR(Validate(request, *call));
  BLOCKGEMM_ASSIGN_OR_RETURN(call->launch_rows, LaunchTokens(ffn, call->m));
  if (request.routing) ffn.routing = *std::move(request.routing);
  call->operand_bytes = std::ssize(request.x.data) + std::ssize(BytesOf(ffn.routing.expert_ids)) +
                        std::ssize(BytesOf(ffn.routing.expert_weights));
  BLOCKGEMM_RETURN_IF_ERROR(Reserve(*call, output_limit));

  const auto step = [&](const Product& product) {
    const Weight& weight = product.weight();
    return Planner::Layer::Step{
        UnroutedFfnProblemOf(weight, call->m, ffn.options.top_k, request.accumulation),
        weight.spec().batch_invariant};
  };
  const Planner::Layer layer = {step(ffn.gate_up), step(ffn.down), call->m, ffn.options.top_k};
  BLOCKGEMM_ASSIGN_OR_RETURN(const Planner::LayerPlan plan, planner_.PlanFor(layer));
  ffn.gate_up.tactic =
      FitToRouting(planner_, ffn.gate_up.problem, layer.gate_up.problem, plan.gate_up);
  ffn.down.tactic = FitToRouting(planner_, ffn.down.problem, layer.down.problem, plan.down);
  ffn.expert_tokens = plan.expert_tokens;
  call->metrics = plan.metrics;
  return call;
}

void Engine::Record(const Call& call) {
  metrics_.CountBytes(call.operand_bytes, call.status.ok() ? call.y_bytes() : 0);
  if (call.m == 0) return;
  call.metrics->Observe(call.cost, call.timings, call.rows_done > 0);
  std::visit(
      [&call](const auto& work) {
        MeterOf(work).Add(call.cost, call.rows_done, call.timings);
        if (call.status.ok()) RecordExperts(work);
      },
      call.work);
}

absl::StatusOr<Clock::time_point> DeadlineAfter(Clock::time_point arrival, double seconds) {
  constexpr double kForever = 1e9;  // Much more would overflow the clock.
  if (seconds == 0 || seconds >= kForever) return Clock::time_point::max();
  if (seconds > 0) {
    return arrival + duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  }
  return Invalid("timeout_seconds: is %g; it must be positive, or 0 for none", seconds);
}

}  // namespace blockgemm::server

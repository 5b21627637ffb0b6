#include "server/engine/engine.h"

#include <algorithm>
#include <bit>

#include "kernels/errors.h"
#include "kernels/formats/quantize.h"
#include "kernels/status.h"
#include "server/engine/validate.h"

namespace blockgemm::server {
namespace {

// Multiply-adds in one launch: about a millisecond of a GPU, and some tens of a CPU.
constexpr int64_t kGpuLaunchProducts = int64_t{1} << 38;
constexpr int64_t kCpuLaunchProducts = int64_t{1} << 31;
// A slice any thinner would spend its time reading the weight again.
constexpr int64_t kMinLaunchRows = 96;

}  // namespace

Engine::Engine(Backend& backend, Metrics& metrics, const Options& options)
    : backend_(backend),
      launch_products_(backend.device().id == "cpu" ? kCpuLaunchProducts : kGpuLaunchProducts),
      registry_(backend, options),
      planner_(backend, metrics, options.tuning_file),
      scheduler_(Launcher(backend, planner_), metrics, options.max_merge),
      in_flight_("max_in_flight_bytes", options.max_in_flight_bytes,
                 absl::StatusCode::kUnavailable) {}

int64_t Engine::LaunchRows(const WeightShape& shape, const GemmOptions& options) const {
  const auto affordable = static_cast<uint64_t>(launch_products_ / (shape.n * shape.k));
  // A power of two fills whole tiles.
  const auto rows = std::max(kMinLaunchRows, static_cast<int64_t>(std::bit_floor(affordable)));
  return std::min(rows, backend_.MaxRows(shape, options));
}

absl::StatusOr<std::unique_ptr<Call>> Engine::Admit(const GemmRequest& request,
                                                    OutputLimit output_limit) {
  auto call = std::make_unique<Call>();
  BLOCKGEMM_ASSIGN_OR_RETURN(call->stored, registry_.Find(request.weight, request.version));
  BLOCKGEMM_RETURN_IF_ERROR(Validate(request, *call));
  const WeightSpec& spec = call->weight().spec();
  int64_t bytes = call->y_bytes();
  if (bytes > output_limit.bytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("y: [%d, %d] takes %d bytes; %s leaves room for %d, so send fewer rows",
                        call->rows.m, spec.shape.n, bytes, output_limit.name, output_limit.bytes));
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(
      const Planner::Plan plan,
      planner_.PlanFor(call->problem,
                       {.name = request.tactic, .batch_invariant = spec.batch_invariant}));
  call->tactic = plan.tactic;
  call->tactic_is_pinned = !request.tactic.empty();
  call->latency = plan.latency;

  ForEachOperand(request, [&bytes](Bytes operand) { bytes += std::ssize(operand); });
  BLOCKGEMM_ASSIGN_OR_RETURN(call->admission, in_flight_.Reserve("the call", bytes));
  BLOCKGEMM_RETURN_IF_ERROR(ConvertOperands(request, *call));
  GemmOptions& options = call->options;
  call->launch_rows = LaunchRows(spec.shape, options);
  if (call->rows.m > call->launch_rows && !options.x_quantized) {
    // A per-call scale must come from all of the rows, not from each slice.
    options.activation = WithGivenScale(options.activation, options.x_type, call->rows.x,
                                        call->rows.m, spec.shape.k);
  }
  return call;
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

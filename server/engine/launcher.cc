#include "server/engine/launcher.h"

#include <algorithm>

#include "kernels/formats/quantize.h"

namespace blockgemm::server {
namespace {

const void* Advance(const void* operand, int64_t bytes) {
  return operand == nullptr ? nullptr : static_cast<const uint8_t*>(operand) + bytes;
}

Rows RowRange(const Call& call, int64_t first, int64_t count) {
  const GemmOptions& options = call.options;
  const Recipe& recipe = options.activation.recipe;
  const WeightShape& shape = call.problem.shape;
  const int64_t x_row = options.x_quantized ? CodeBytesPerRow(recipe.element, shape.k)
                                            : shape.k * SizeOf(options.x_type);
  return {.m = count,
          .x = Advance(call.rows.x, first * x_row),
          .x_scales = Advance(call.rows.x_scales, first * ScaleBytesPerRow(recipe.format, shape.k)),
          .c = Advance(call.rows.c, first * shape.n * SizeOf(options.c_type)),
          .y = static_cast<uint8_t*>(call.rows.y) + first * shape.n * SizeOf(options.y_type)};
}

int64_t EndOfSlice(const Call& call) {
  return std::min(call.rows.m, call.rows_done + call.launch_rows);
}

}  // namespace

bool CanMerge(const Call& first, const Call& second) {
  // Equal options also rule out a call's own bias, which has an address of its own.
  return first.stored == second.stored && first.options == second.options &&
         first.options.activation.recipe.source != ScaleSource::kCall &&
         first.problem.accumulation == second.problem.accumulation &&
         first.tactic.order == second.tactic.order &&
         first.tactic_is_pinned == second.tactic_is_pinned &&
         (!first.tactic_is_pinned || first.tactic.id == second.tactic.id);
}

// A launch wants the rows of each matrix together, so the calls on a stack are interleaved:
// every call's rows for matrix 0, then every call's rows for matrix 1.
int64_t Launcher::ListPieces(absl::Span<Call* const> calls) {
  const int64_t matrices = calls.front()->problem.shape.l;
  pieces_.clear();
  group_rows_.assign(matrices, 0);
  group_starts_.assign(calls.size(), 0);
  int64_t rows = 0;
  const Call* previous = nullptr;
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (size_t i = 0; i < calls.size(); ++i) {
      const Call& call = *calls[i];
      const int64_t first = std::max(group_starts_[i], call.rows_done);
      group_starts_[i] += matrices == 1 ? call.rows.m : call.group_rows[matrix];
      const int64_t count = std::min(group_starts_[i], EndOfSlice(call)) - first;
      if (count <= 0) continue;
      if (previous == &call) {
        pieces_.back().m += count;
      } else {
        pieces_.push_back(RowRange(call, first, count));
      }
      previous = &call;
      group_rows_[matrix] += static_cast<int32_t>(count);
      rows += count;
    }
  }
  if (matrices == 1) group_rows_.clear();
  return rows;
}

// Within the calls' order of summation, the launch is free to take the tile that suits its size.
Tactic Launcher::TacticFor(const Call& first, int64_t rows) {
  if (rows == first.rows.m || first.tactic_is_pinned) return first.tactic;
  Problem problem = first.problem;
  problem.m = rows;
  problem.groups = CountGroups(group_rows_);
  const auto plan = planner_.PlanFor(problem, {.order = first.tactic.order});
  return plan.ok() ? plan->tactic : first.tactic;
}

void Launcher::Launch(absl::Span<Call* const> calls) {
  const Call& first = *calls.front();
  const int64_t rows = ListPieces(calls);
  const absl::StatusOr<RunTimes> times =
      backend_.Run(first.weight(), TacticFor(first, rows), first.options, pieces_, group_rows_);
  for (Call* call : calls) {
    call->status = times.status();
    if (!times.ok()) continue;
    call->rows_done = EndOfSlice(*call);
    call->merged_calls = static_cast<int>(calls.size());
    call->timings.copy_in += times->copy_in;
    call->timings.device += times->device;
    call->timings.copy_out += times->copy_out;
  }
}

}  // namespace blockgemm::server

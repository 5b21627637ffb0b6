// A Gemm call, from its admission to its answer.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/call.h"
#include "proto/messages.h"
#include "server/metrics/metrics.h"
#include "server/weights/ledger.h"
#include "server/weights/registry.h"

namespace blockgemm::server {

using Clock = std::chrono::steady_clock;

// The matrices that receive rows, as Problem counts them.
inline int64_t CountGroups(absl::Span<const int32_t> group_rows) {
  return std::max<int64_t>(1, std::ranges::count_if(group_rows, [](int32_t m) { return m > 0; }));
}

struct Call {
  // Set by Engine::Admit, and valid as Backend::Run needs it. The call borrows the request's bytes.
  WeightHandle stored;
  GemmOptions options;
  Rows rows;
  std::vector<int32_t> group_rows;  // Empty unless the weight is a stack.
  Problem problem;
  Tactic tactic;  // Had it run alone and whole. It always runs in this tactic's order.
  bool tactic_is_pinned = false;
  int64_t launch_rows = 0;  // The most rows in one launch.
  const ShapeLatency* latency = nullptr;
  Ledger::Entry admission;
  // Operands that had to be converted.
  std::vector<float> bias;
  std::vector<uint8_t> x_codes;
  std::vector<uint8_t> x_scales;

  // Set by the front, with rows.y.
  Clock::time_point arrival;
  Clock::time_point deadline = Clock::time_point::max();
  std::function<bool()> cancelled;  // Called from any thread, until the call is finished.

  // Set by the scheduler. The front may read them, and destroy the call, once `finished` is set.
  int64_t rows_done = 0;
  absl::Status status;
  Timings timings;
  int merged_calls = 0;
  std::atomic<bool> finished = false;

  const Weight& weight() const { return *stored->weight; }
  int64_t y_bytes() const { return rows.m * problem.shape.n * SizeOf(options.y_type); }

  // Of a call that succeeded. Y's bytes are left for the front to attach.
  GemmResult Result() const {
    return {.y = {options.y_type, {rows.m, problem.shape.n}},
            .version = stored->version,
            .tactic = std::string(tactic.name),
            .timings = timings,
            .merged_calls = merged_calls};
  }

  void Record() const {
    if (rows.m > 0) latency->Observe(timings, rows_done > 0);
  }
};

}  // namespace blockgemm::server

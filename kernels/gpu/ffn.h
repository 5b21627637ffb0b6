// A whole feed-forward layer on device pointers and a stream. kernels/ffn.h says what it computes.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/ffn.h"
#include "kernels/gpu/gemm.h"

namespace blockgemm::gpu {

// The most that m * max(top_k, 1) may be.
inline constexpr int64_t kMaxRoutes = int64_t{1} << 20;

// Enough workspace for `m` tokens with any tactics and routing. Grows with m.
int64_t FfnWorkspaceBytes(const WeightShape& gate_up, const WeightShape& down,
                          const FfnOptions& options, int64_t m);
// Enough for exactly this pair of tactics, which is often much less.
int64_t FfnStepsWorkspaceBytes(const FfnStep& gate_up, const FfnStep& down,
                               const FfnOptions& options, int64_t m);

// Enqueues one layer. It neither allocates nor synchronizes, so a graph can capture it and be
// replayed with another routing. Both weights are PackedWeights, and each tactic is one of those
// listed for its weight's own Q, at any m.
//
// Pointers are readable by the device and aligned to their element type. The host never sees the
// ids, so one that is neither -1 nor an expert's is not refused: its token gets a row of NaN.
absl::Status Ffn(const Device& device, const FfnStep& gate_up, const FfnStep& down,
                 const FfnOptions& options, const FfnRows& rows, const LaunchContext& context);

}  // namespace blockgemm::gpu

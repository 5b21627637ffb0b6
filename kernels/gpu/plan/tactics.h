// Which variants may serve a problem, and which one runs. gemm.h declares the list that callers
// see.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/gpu/multiply/family.h"

namespace blockgemm::gpu {

// The variant behind `tactic`, if the problem allows it.
absl::StatusOr<const Variant*> VariantOf(const Device& device, const Tactic& tactic,
                                         const Problem& problem);

// Whether a layer's product can do without sort and gate. If only one of the two can, neither does.
bool RunsUnsorted(const Device& device, const Variant& variant, const Problem& problem);

// `asked` if it takes these operands, as it does when it was chosen for the true Problem and the
// pointers are aligned. Otherwise the fastest variant that takes them, gives the same bits and
// needs at most `room` bytes of workspace; null if there is none. `packing` is the weight's own,
// which a Problem does not tell.
const Variant* VariantToRun(const Device& device, const Variant& asked, Packing packing,
                            const Problem& problem, const OperandCases& cases, int64_t room);

// The version of prepare for X. `aligned_bf16`: it is dense bf16, and starts on 16 bytes.
InputCase InputCaseOf(const Recipe& recipe, int64_t k, bool aligned_bf16);

// Enough for `m` rows in any grouping, under tiles of up to `tile_tokens`.
int64_t PaddedWorkspaceBytes(const WeightShape& shape, int64_t m, int tile_tokens);

}  // namespace blockgemm::gpu

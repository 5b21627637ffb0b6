#include "kernels/gpu/moe/workspace.h"

#include <algorithm>
#include <utility>

#include "kernels/gpu/gemm.h"
#include "kernels/gpu/moe/params.h"
#include "kernels/gpu/plan/tactics.h"

namespace blockgemm::gpu {
namespace {

// What a product's operands may waste on the last tile of each expert. Hundreds of experts under
// the widest tile would take a gigabyte.
constexpr int64_t kPaddingBytes = 128 << 20;

}  // namespace

FfnWorkspace::FfnWorkspace(const WeightShape& gate_up, const WeightShape& down,
                           const FfnOptions& options, int64_t rows) {
  const auto take = [this](int64_t size) {
    return std::exchange(bytes, bytes + CeilDiv<int64_t>(size, 256) * 256);
  };
  const auto operand_bytes = [rows](const WeightShape& shape) {
    return std::min(MaxWorkspaceBytes(shape, rows),
                    PaddedWorkspaceBytes(shape, rows, kNarrowTile) + kPaddingBytes);
  };
  first.operand_bytes = operand_bytes(gate_up);
  second.operand_bytes = operand_bytes(down);
  const DType term_type = options.round_expert_outputs ? DType::kBf16 : DType::kF32;
  first.operands = second.product =
      take(std::max(first.operand_bytes, rows * down.n * SizeOf(term_type)));
  first.product = take(rows * gate_up.n * SizeOf(DType::kF32));
  second.operands = take(second.operand_bytes);
  first.tiles = take(rows * int64_t{sizeof(TokenTile)});
  second.tiles = take(rows * int64_t{sizeof(TokenTile)});
  claimed = take(2 * sizeof(int32_t));
  routes = take(rows * int64_t{sizeof(Route)});
  sources = take(rows * int64_t{sizeof(int32_t)});
  weighted = take(options.weights_on_input ? rows * gate_up.k * SizeOf(options.x_type) : 0);
  gated = take(rows * down.k * SizeOf(DType::kBf16));
}

}  // namespace blockgemm::gpu

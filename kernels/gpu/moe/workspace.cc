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

int64_t PaddedBytes(const WeightShape& shape, int64_t rows) {
  return std::min(MaxWorkspaceBytes(shape, rows),
                  PaddedWorkspaceBytes(shape, rows, kNarrowTile) + kPaddingBytes);
}

int64_t GatheredBytes(const WeightShape& shape, int64_t rows, OperandForm form) {
  return Workspace::For(rows, rows, KTiles(shape), form).bytes;
}

}  // namespace

std::optional<Fusion> Fusion::Of(const WeightSpec& gate_up, const Variant& first,
                                 const WeightSpec& down, const Variant& second,
                                 const FfnOptions& options) {
  const Gate gate = Gate::Of(options.gating, down.shape.k);
  if (first.feed != Feed::kGathered || second.feed != Feed::kGathered || !first.family->Gates(gate))
    return std::nullopt;
  const bool by_route =
      options.weights_on_input || gate_up.activation.input_scale.values.size() > 1;
  return Fusion{first.form, second.form, by_route ? 1 : std::max(options.top_k, 1),
                first.family->HandsOver(first, gate, second, down)};
}

FfnWorkspace::FfnWorkspace(const WeightShape& gate_up, const WeightShape& down,
                           const FfnOptions& options, int64_t rows,
                           const std::optional<Fusion>& fusion) {
  const auto take = [this](int64_t size) {
    return std::exchange(bytes, bytes + CeilDiv<int64_t>(size, 256) * 256);
  };
  const DType term_type = options.round_expert_outputs ? DType::kBf16 : DType::kF32;
  const int64_t term_bytes = rows * down.n * SizeOf(term_type);
  if (fusion) {
    first.operand_bytes = GatheredBytes(gate_up, rows / fusion->routes_per_row, fusion->first_form);
    second.operand_bytes = GatheredBytes(down, rows, fusion->second_form);
    first.operands = take(first.operand_bytes);
    second.product = take(term_bytes);
  } else {
    first.operand_bytes = PaddedBytes(gate_up, rows);
    second.operand_bytes = PaddedBytes(down, rows);
    first.operands = second.product = take(std::max(first.operand_bytes, term_bytes));
  }
  first.product = take(fusion ? 0 : rows * gate_up.n * SizeOf(DType::kF32));
  second.operands = take(second.operand_bytes);
  first.tiles = take(rows * int64_t{sizeof(TokenTile)});
  second.tiles = take(rows * int64_t{sizeof(TokenTile)});
  claimed = take(2 * sizeof(int32_t));
  progress = take((2 * down.l + rows) * int64_t{sizeof(int32_t)});
  routes = take(rows * int64_t{sizeof(Route)});
  sources = take(rows * int64_t{sizeof(int32_t)});
  weighted = take(options.weights_on_input ? rows * gate_up.k * SizeOf(options.x_type) : 0);
  gated = take(fusion && fusion->hands_over ? 0 : rows * down.k * SizeOf(DType::kBf16));
}

}  // namespace blockgemm::gpu

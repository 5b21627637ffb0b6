#include <algorithm>
#include <cmath>
#include <utility>

#include "base/errors.h"
#include "base/status.h"
#include "client/mapped/mapped.h"
#include "client/mapped/session.h"
#include "kernels/formats/quantize.h"
#include "kernels/gpu/ffn.h"
#include "kernels/layer.h"
#include "proto/wire/work.h"

namespace blockgemm {
namespace {

using mapping::TallyWriter;

// A longer layer goes in slices, as on the server, since its workspace comes out of the KV cache.
constexpr int64_t kMaxFfnWorkspaceBytes = int64_t{1} << 30;

absl::Status CheckRows(int64_t m) {
  if (m >= 0 && m <= kMaxM) return absl::OkStatus();
  return Invalid("m: is %d; it must lie from 0 to %d", m, kMaxM);
}

absl::Status CheckWorkspace(const StreamContext& context, int64_t launch_bytes) {
  const int64_t needed = TallyWriter::kWorkspaceBytes + launch_bytes;
  const bool aligned = reinterpret_cast<uintptr_t>(context.workspace) % alignof(uint64_t) == 0;
  if (context.workspace != nullptr && aligned && context.workspace_bytes >= needed) {
    return absl::OkStatus();
  }
  return Invalid("workspace: has %d bytes at %p; this call needs %d, aligned to 256",
                 context.workspace_bytes, context.workspace, needed);
}

absl::StatusOr<Activation> ActivationOf(const WeightSpec& spec,
                                        const MappedGemm::Settings& settings) {
  const ActivationRequest& asked = settings.activation;
  if (!settings.x_quantized) return ResolveCallActivation(spec, asked);
  const Format format = asked.format.value_or(spec.shape.format);
  return ResolveQuantizedX(spec.shape, format, asked.element.value_or(InfoOf(format).element),
                           asked.input_scale);
}

template <typename T>
T* Advance(T* data, int64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data) + bytes);
}

}  // namespace

absl::StatusOr<MappedGemm> MappedGemm::Create(MappedWeight weight, const Settings& settings) {
  MappedGemm gemm(std::move(weight));
  GemmOptions& options = gemm.options_;
  options.x_quantized = settings.x_quantized;
  if (!settings.x_quantized) options.x_type = settings.x_type;
  options.y_type = settings.y_type;
  options.alpha = settings.alpha;
  options.beta = settings.beta.value_or(settings.c_type ? 1.0F : 0.0F);
  if (options.beta != 0) options.c_type = settings.c_type.value_or(options.c_type);
  BLOCKGEMM_ASSIGN_OR_RETURN(options.activation, ActivationOf(gemm.weight_.spec(), settings));
  for (const auto& [field, value] : {std::pair{"alpha", options.alpha}, {"beta", options.beta}}) {
    if (!std::isfinite(value)) return Invalid("%s: is %g; it must be finite", field, value);
  }
  if (options.beta != 0 && !settings.c_type) {
    return Invalid("beta: is %g, but the call has no c for it to multiply", options.beta);
  }
  gemm.accumulation_ = settings.accumulation;
  gemm.tactic_ = settings.tactic;
  return gemm;
}

int64_t MappedGemm::XRowBytes() const {
  const int64_t k = weight_.spec().shape.k;
  return options_.x_quantized ? CodeBytesPerRow(options_.activation.recipe.element, k)
                              : k * SizeOf(options_.x_type);
}

int64_t MappedGemm::XScaleRowBytes() const {
  if (!options_.x_quantized) return 0;
  return ScaleBytesPerRow(options_.activation.recipe.format, weight_.spec().shape.k);
}

absl::StatusOr<Tactic> MappedGemm::TacticFor(int64_t m) const {
  BLOCKGEMM_RETURN_IF_ERROR(CheckRows(m));
  const mapping::Lease& lease = *weight_.lease_;
  // The counts of a stack lie on the device. The server, too, chooses without a look at them.
  const int64_t rows = std::max<int64_t>(m, 1);
  const Problem problem = ProblemOf(*lease.weight, options_, rows,
                                    std::min(rows, weight_.spec().shape.l), accumulation_);
  return lease.chooser->Choose(problem, {tactic_, weight_.spec().batch_invariant});
}

absl::StatusOr<int64_t> MappedGemm::WorkspaceBytes(int64_t m) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Tactic tactic, TacticFor(m));
  return TallyWriter::kWorkspaceBytes +
         weight_.lease_->session->device().GemmWorkspaceBytes(tactic);
}

absl::Status MappedGemm::Enqueue(const Operands& operands, const StreamContext& context) const {
  const mapping::Lease& lease = *weight_.lease_;
  const WeightShape& shape = weight_.spec().shape;
  SharingDevice& device = lease.session->device();
  BLOCKGEMM_RETURN_IF_ERROR(lease.CheckMapped());
  BLOCKGEMM_ASSIGN_OR_RETURN(const Tactic tactic, TacticFor(operands.m));
  if (operands.m == 0) return absl::OkStatus();
  BLOCKGEMM_RETURN_IF_ERROR(CheckWorkspace(context, device.GemmWorkspaceBytes(tactic)));
  for (const auto& [field, missing] :
       {std::pair{"x", operands.x == nullptr},
        {"x_scales", operands.x_scales == nullptr && XScaleRowBytes() > 0},
        {"c", operands.c == nullptr && options_.beta != 0},
        {"group_rows", operands.group_rows == nullptr && shape.l > 1},
        {"y", operands.y == nullptr}}) {
    if (missing) return Invalid("%s: is missing, and this call needs it", field);
  }

  GemmOptions options = options_;
  options.bias = operands.bias;
  const Rows rows = {operands.m, operands.x, operands.x_scales, operands.c, operands.y};
  const CallShape labels = {static_cast<int64_t>(shape.format), rows.m, shape.n, shape.k};
  // How a stack's rows are grouped is known only to the device, so take them to fall at random.
  const int64_t matrices = shape.l > 1 ? UnroutedFfnProblemOf(*lease.weight, rows.m, 1).groups : 1;
  const Work work = WorkOf(shape, rows.m, matrices, UnitOf(tactic, device.info().id));
  return lease.session->tally().Count(labels, work, context, [&](const StreamContext& rest) {
    return device.Gemm(*lease.weight, tactic, options, rows, operands.group_rows, rest);
  });
}

absl::StatusOr<MappedFfn> MappedFfn::Create(MappedWeight gate_up, MappedWeight down,
                                            const FfnOptions& options, Accumulation accumulation) {
  const WeightShape& shape = gate_up.spec().shape;
  BLOCKGEMM_RETURN_IF_ERROR(CheckLayerShapes(shape, down.spec().shape, options.gating.function));
  BLOCKGEMM_RETURN_IF_ERROR(CheckGating(options.gating));
  if (const int least = shape.l > 1 ? 1 : 0; options.top_k < least || options.top_k > kMaxTopK) {
    return Invalid("routing.top_k: is %d; with %d experts it must lie from %d to %d", options.top_k,
                   shape.l, least, kMaxTopK);
  }
  const std::string& first = gate_up.lease_->session->device().info().id;
  if (const std::string& second = down.lease_->session->device().info().id; first != second) {
    return Invalid("gate_up: is on %s and down is on %s; they must share a device", first, second);
  }
  MappedFfn ffn(std::move(gate_up), std::move(down));
  ffn.options_ = options;
  ffn.options_.weights_on_input = options.weights_on_input && options.top_k > 0;
  ffn.accumulation_ = accumulation;
  return ffn;
}

struct MappedFfn::Plan {
  FfnStep gate_up;
  FfnStep down;
  int64_t experts = 0;  // That a routing is expected to reach.
  int64_t tokens = 0;   // Of a slice.
  int64_t launch_bytes = 0;
};

absl::StatusOr<MappedFfn::Plan> MappedFfn::PlanFor(int64_t m) const {
  BLOCKGEMM_RETURN_IF_ERROR(CheckRows(m));
  Plan plan{};
  if (m == 0) return plan;
  bool has_call_scale = false;
  for (const auto& [mapped, step] : {std::pair(&gate_up_, &plan.gate_up), {&down_, &plan.down}}) {
    const mapping::Lease& lease = *mapped->lease_;
    BLOCKGEMM_RETURN_IF_ERROR(lease.CheckMapped());
    const Problem problem = UnroutedFfnProblemOf(*lease.weight, m, options_.top_k, accumulation_);
    step->weight = lease.weight.get();
    BLOCKGEMM_ASSIGN_OR_RETURN(
        step->tactic,
        lease.chooser->Choose(problem, {.batch_invariant = mapped->spec().batch_invariant}));
    plan.experts = problem.groups;
    has_call_scale |= problem.recipe.source == ScaleSource::kCall;
  }
  const SharingDevice& device = gate_up_.lease_->session->device();
  const auto bytes = [&](int64_t tokens) {
    return device.FfnWorkspaceBytes(plan.gate_up, plan.down, options_, tokens);
  };
  int64_t most = m;
  if (!has_call_scale) {  // That would tie all rows together.
    most = std::min(m, gpu::kMaxRoutes / std::max(options_.top_k, 1));
    while (most > 1 && bytes(most) > kMaxFfnWorkspaceBytes) most = most * 7 / 8;
  }
  plan.tokens = CeilDiv(m, CeilDiv(m, most));
  plan.launch_bytes = bytes(plan.tokens);
  return plan;
}

absl::StatusOr<int64_t> MappedFfn::WorkspaceBytes(int64_t m) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Plan plan, PlanFor(m));
  return TallyWriter::kWorkspaceBytes + plan.launch_bytes;
}

absl::Status MappedFfn::Enqueue(const FfnRows& rows, const StreamContext& context) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Plan plan, PlanFor(rows.m));
  const int64_t tokens = plan.tokens;
  if (tokens == 0) return absl::OkStatus();
  BLOCKGEMM_RETURN_IF_ERROR(CheckWorkspace(context, plan.launch_bytes));
  const int64_t top_k = options_.top_k;
  if (rows.x == nullptr || rows.y == nullptr ||
      (top_k > 0 && (rows.expert_ids == nullptr || rows.expert_weights == nullptr))) {
    return Invalid("x, y, and with a top_k expert_ids and expert_weights: one is missing");
  }

  mapping::Session& session = *gate_up_.lease_->session;
  Work work;
  for (const FfnStep* step : {&plan.gate_up, &plan.down}) {
    work.Add(WorkOf(step->weight->spec().shape, rows.m * std::max<int64_t>(top_k, 1),
                    plan.experts * CeilDiv(rows.m, tokens),
                    UnitOf(step->tactic, session.device().info().id)));
  }

  const WeightShape& first = gate_up_.spec().shape;
  const WeightShape& second = down_.spec().shape;
  const CallShape labels = {
      static_cast<int64_t>(first.format), rows.m, second.n, first.k, second.k, second.l, top_k};
  return session.tally().Count(labels, work, context, [&](const StreamContext& rest) {
    for (int64_t done = 0; done < rows.m; done += tokens) {
      const FfnRows slice = {std::min(tokens, rows.m - done),
                             Advance(rows.x, done * first.k * SizeOf(options_.x_type)),
                             rows.expert_ids + done * top_k, rows.expert_weights + done * top_k,
                             Advance(rows.y, done * second.n * SizeOf(options_.y_type))};
      BLOCKGEMM_RETURN_IF_ERROR(
          session.device().Ffn(plan.gate_up, plan.down, options_, slice, rest));
    }
    return absl::OkStatus();
  });
}

}  // namespace blockgemm

// blockgemm._mapped: client/mapped for Python. _mapped.pyi is its contract. It takes addresses, and
// so knows nothing of torch.
#include "client/python/mapped/binding.h"
// Python's header comes first.

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/status.h"
#include "client/mapped/mapped.h"
#include "client/python/mapped/ordered.h"
#include "kernels/formats/names.h"
#include "kernels/layer.h"

namespace blockgemm::python {
namespace {

using Text = std::string_view;
using Name = std::optional<std::string_view>;

// Parses names, and keeps the first failure.
struct Names {
  template <typename Enum, typename Field>
  void Set(Text field, Name name, Field& to) {
    if (!name) return;
    const absl::StatusOr<Enum> value = Parse<Enum>(field, *name);
    status.Update(value.status());
    if (value.ok()) to = *value;
  }

  absl::Status status;
};

absl::StatusOr<Mapper> Open(Text socket, Text ticket, Text device, int cpu_threads) {
  return Mapper::Open(socket, ticket, device, cpu_threads);
}

absl::StatusOr<MappedWeight> Map(Object<Mapper> mapper, Text name, Text version) {
  return mapper->Map(name, version);
}

absl::StatusOr<MappedWeight> MapSuccessor(Object<Mapper> mapper, Object<MappedWeight> old,
                                          Text version) {
  return mapper->MapSuccessor(*old, version);
}

int64_t AwaitsTakeover(Object<MappedWeight> weight) { return weight->awaits_takeover() ? 1 : 0; }
absl::Status TakeOver(Object<MappedWeight> weight) { return weight->TakeOver(); }

absl::StatusOr<ActivationRequest> Activation(Name format, Name element, Name rule, Name source,
                                             std::optional<bool> power_of_two, Text scales,
                                             bool divides) {
  ActivationRequest request{.none = format == "none", .power_of_two = power_of_two};
  Names names;
  if (!request.none) names.Set<Format>("activation.format", format, request.format);
  names.Set<Element>("activation.element", element, request.element);
  names.Set<MxRule>("activation.rule", rule, request.rule);
  names.Set<ScaleSource>("activation.scale_source", source, request.source);
  BLOCKGEMM_RETURN_IF_ERROR(names.status);
  auto& values = request.input_scale.values;
  values.resize(scales.size() / sizeof(float));
  std::memcpy(values.data(), scales.data(), values.size() * sizeof(float));
  if (divides) request.input_scale.kind = ScaleKind::kDivisor;
  return request;
}

absl::StatusOr<MappedGemm> Gemm(Object<MappedWeight> weight, Name x_type, Text y_type, Name c_type,
                                Object<ActivationRequest> activation, float alpha,
                                std::optional<float> beta, Name accumulation, Name tactic) {
  MappedGemm::Settings settings{.x_quantized = !x_type,
                                .activation = *activation,
                                .alpha = alpha,
                                .beta = beta,
                                .tactic = std::string(tactic.value_or(""))};
  Names names;
  names.Set<DType>("the type of x", x_type, settings.x_type);
  names.Set<DType>("out_dtype", y_type, settings.y_type);
  names.Set<DType>("the type of c", c_type, settings.c_type);
  names.Set<Accumulation>("accumulation", accumulation, settings.accumulation);
  BLOCKGEMM_RETURN_IF_ERROR(names.status);
  return MappedGemm::Create(*weight, settings);
}

absl::StatusOr<MappedFfn> Ffn(Object<MappedWeight> gate_up, Object<MappedWeight> down, Text x_type,
                              Text y_type, int top_k, Text gating, bool interleaved,
                              std::optional<float> alpha, std::optional<float> limit,
                              bool weights_on_input, bool round_expert_outputs, Name accumulation) {
  const auto* function =
      std::ranges::find(kGatings, gating, [](Gating each) { return InfoOf(each).name; });
  if (function == std::end(kGatings)) return Invalid("gating: these kernels have no %s", gating);
  const GatingOptions usual;
  FfnOptions options{.gating = {*function, interleaved ? GateLayout::kInterleaved : usual.layout,
                                alpha.value_or(usual.alpha), limit.value_or(usual.limit)},
                     .top_k = top_k,
                     .weights_on_input = weights_on_input,
                     .round_expert_outputs = round_expert_outputs};
  Accumulation sums = Accumulation::kDefault;
  Names names;
  names.Set<DType>("the type of x", x_type, options.x_type);
  names.Set<DType>("out_dtype", y_type, options.y_type);
  names.Set<Accumulation>("accumulation", accumulation, sums);
  BLOCKGEMM_RETURN_IF_ERROR(names.status);
  return MappedFfn::Create(*gate_up, *down, options, sums);
}

int64_t XRowBytes(Object<MappedGemm> gemm) { return gemm->XRowBytes(); }
int64_t XScaleRowBytes(Object<MappedGemm> gemm) { return gemm->XScaleRowBytes(); }

template <typename Call>
absl::StatusOr<int64_t> WorkspaceBytes(Object<Call> call, int64_t m) {
  return call->WorkspaceBytes(m);
}

absl::Status RunGemm(Object<MappedGemm> gemm, int64_t m, const void* x, void* y, void* workspace,
                     int64_t workspace_bytes, void* stream, const void* c, const float* bias,
                     const int32_t* group_rows, const void* x_scales) {
  return gemm->Enqueue({m, x, x_scales, c, bias, group_rows, y},
                       {workspace, workspace_bytes, stream});
}

absl::Status RunFfn(Object<MappedFfn> ffn, int64_t m, const void* x, void* y, void* workspace,
                    int64_t workspace_bytes, void* stream, const int32_t* expert_ids,
                    const float* expert_weights) {
  return ffn->Enqueue({m, x, expert_ids, expert_weights, y}, {workspace, workspace_bytes, stream});
}

std::vector<PyMethodDef> Functions() {
  std::vector<PyMethodDef> functions = OrderedCallFunctions();
  functions.insert(
      functions.end(),
      {Bind<Open>("open"), Bind<Map>("map"), Bind<MapSuccessor>("map_successor"),
       Bind<AwaitsTakeover>("awaits_takeover"), Bind<TakeOver>("take_over"),
       Bind<Activation>("activation"), Bind<Gemm>("gemm"), Bind<XRowBytes>("x_row_bytes"),
       Bind<XScaleRowBytes>("x_scale_row_bytes"),
       Bind<WorkspaceBytes<MappedGemm>>("gemm_workspace_bytes"), Bind<RunGemm>("run_gemm"),
       Bind<Ffn>("ffn"), Bind<WorkspaceBytes<MappedFfn>>("ffn_workspace_bytes"),
       Bind<RunFfn>("run_ffn"), PyMethodDef{}});
  return functions;
}

}  // namespace
}  // namespace blockgemm::python

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier): Python's choice.
PyMODINIT_FUNC PyInit__mapped() {
  static std::vector<PyMethodDef> functions = blockgemm::python::Functions();
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "blockgemm._mapped", nullptr, -1,
                                   functions.data()};
  return PyModule_Create(&definition);
}

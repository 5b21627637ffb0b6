#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/wire/convert.h"

namespace blockgemm {
namespace {

// Reads fields and remembers the first that is wrong. A field's name comes in two parts, which are
// joined only for an error.
class Decoder {
 public:
  explicit Decoder(Bytes region = {}) : region_(region) {}

  template <typename T>
  absl::StatusOr<T> Finish(T value) {
    if (!status_.ok()) return status_;
    return value;
  }

  void Fail(const std::string& message) { status_.Update(absl::InvalidArgumentError(message)); }

  // A wire enum lists the values of its plain twin in order, after UNSPECIFIED.
  template <typename Plain, typename Wire>
  Plain Required(const char* parent, const char* field, Wire value) {
    const auto& names = *google::protobuf::GetEnumDescriptor<Wire>();
    if (value > 0 && value < names.value_count()) return static_cast<Plain>(value - 1);
    std::string legal;
    for (int i = 1; i < names.value_count(); ++i) {
      absl::StrAppend(&legal, i == 1 ? "" : ", ", names.value(i)->name());
    }
    Fail(absl::StrCat(parent, field, " is ", static_cast<int>(value), "; it must be one of ",
                      legal));
    return {};
  }

  template <typename Plain, typename Wire>
  std::optional<Plain> Optional(const char* parent, const char* field, Wire value) {
    if (value == 0) return std::nullopt;
    return Required<Plain>(parent, field, value);
  }

  // The plain enum has a default of its own where the wire has UNSPECIFIED.
  Accumulation Read(v1::Accumulation value) {
    Optional<Accumulation>("", "accumulation", value);
    return static_cast<Accumulation>(value);
  }

  GlobalScales Read(const char* parent, const v1::GlobalScale& scale) {
    return {.values = {scale.values().begin(), scale.values().end()},
            .kind = Optional<ScaleKind>(parent, "kind", scale.kind()).value_or(ScaleKind{})};
  }

  ScaleGroups Read(const v1::ScaleGroups& groups) {
    const ScaleGroups usual;
    return {groups.size() == 0 ? usual.size : groups.size(),
            Optional<DType>("scale_groups.", "scale_type", groups.scale_type())
                .value_or(usual.scale_type),
            groups.zero_points()};
  }

  Tensor Read(const char* parent, const v1::Tensor& tensor) {
    return {.type = Required<DType>(parent, "type", tensor.type()),
            .shape = {tensor.shape().begin(), tensor.shape().end()},
            .data = tensor.has_region() ? Read(parent, tensor.region()) : BytesOf(tensor.data())};
  }

  QuantizedTensor Read(const char* parent, const v1::QuantizedTensor& tensor) {
    const auto layout = [&](const char* field, v1::Layout value) {
      return Optional<Layout>(parent, field, value).value_or(Layout::kRowMajor);
    };
    return {.format = Required<Format>(parent, "format", tensor.format()),
            .element = Optional<Element>(parent, "element", tensor.element()),
            .shape = {tensor.shape().begin(), tensor.shape().end()},
            .data = tensor.has_data_region() ? Read(parent, tensor.data_region())
                                             : BytesOf(tensor.data()),
            .data_layout = layout("data_layout", tensor.data_layout()),
            .scales = tensor.has_scales_region() ? Read(parent, tensor.scales_region())
                                                 : BytesOf(tensor.scales()),
            .scale_layout = layout("scale_layout", tensor.scale_layout()),
            .global_scale = Read("global_scale.", tensor.global_scale()),
            .segment_rows = {tensor.segment_rows().begin(), tensor.segment_rows().end()},
            .scale_groups = Read(tensor.scale_groups())};
  }

  DenseWeight Read(const v1::DenseWeight& weight) {
    return {.values = Read("dense.values.", weight.values()),
            .format = Required<Format>("dense.", "format", weight.format()),
            .element = Optional<Element>("dense.", "element", weight.element()),
            .global_scale = Read("global_scale.", weight.global_scale()),
            .segment_rows = {weight.segment_rows().begin(), weight.segment_rows().end()},
            .scale_groups = Read(weight.scale_groups())};
  }

  ActivationRequest Read(const v1::Activation& activation) {
    const char* parent = "activation.";
    ActivationRequest request = {
        .none = activation.weight_only(),
        .format = Optional<Format>(parent, "format", activation.format()),
        .element = Optional<Element>(parent, "element", activation.element()),
        .rule = Optional<MxRule>(parent, "rule", activation.rule()),
        .source = Optional<ScaleSource>(parent, "scale_source", activation.scale_source()),
        .input_scale = Read("activation.input_scale.", activation.input_scale())};
    if (activation.has_power_of_two()) request.power_of_two = activation.power_of_two();
    return request;
  }

  template <typename Message>
  WeightShape ReadShape(const char* parent, const Message& message, int64_t l) {
    const auto format = Required<Format>(parent, "format", message.format());
    const auto element = Optional<Element>(parent, "element", message.element());
    return {format,      element.value_or(InfoOf(format).element),
            l,           message.n(),
            message.k(), Read(message.scale_groups())};
  }

 private:
  Bytes Read(const char* parent, const v1::RegionSpan& span) {
    const absl::StatusOr<Bytes> bytes = Decode(parent, span, region_);
    status_.Update(bytes.status());
    return bytes.value_or(Bytes());
  }

  Bytes region_;
  absl::Status status_;
};

Activation Resolved(const ActivationRequest& request) {
  if (request.none) return {};
  const Recipe unused;
  return {.recipe = {.quantizes = true,
                     .format = request.format.value_or(unused.format),
                     .element = request.element.value_or(unused.element),
                     .rule = request.rule.value_or(unused.rule),
                     .source = request.source.value_or(unused.source),
                     .power_of_two = request.power_of_two.value_or(unused.power_of_two)},
          .input_scale = request.input_scale};
}

Timings DecodeTimings(const v1::Timings& timings) {
  return {.queue = absl::Seconds(timings.queue_seconds()),
          .copy_in = absl::Seconds(timings.copy_in_seconds()),
          .device = absl::Seconds(timings.device_seconds()),
          .copy_out = absl::Seconds(timings.copy_out_seconds()),
          .total = absl::Seconds(timings.total_seconds())};
}

TacticInfo DecodeTactic(const v1::Tactic& tactic) {
  // A class that this client does not know is taken for the least accurate.
  const bool known = tactic.accuracy() != 0 && v1::AccuracyClass_IsValid(tactic.accuracy());
  return {.name = tactic.name(),
          .accuracy =
              known ? static_cast<AccuracyClass>(tactic.accuracy() - 1) : AccuracyClass::kNarrow,
          .workspace_bytes = tactic.workspace_bytes(),
          .order = tactic.order()};
}

}  // namespace

absl::StatusOr<Bytes> Decode(std::string_view parent, const v1::RegionSpan& span, Bytes region) {
  const auto size = static_cast<int64_t>(region.size());
  if (region.empty()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%sregion is set, but this call did not come through one", parent));
  }
  if (span.offset() < 0 || span.size() < 0 || span.offset() > size - span.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%sregion has %d bytes at offset %d; the data area has %d bytes", parent,
                        span.size(), span.offset(), size));
  }
  return region.subspan(span.offset(), span.size());
}

absl::StatusOr<GemmRequest> Decode(const v1::GemmRequest& request, Bytes region) {
  Decoder in(region);
  GemmRequest plain = {.weight = request.weight(),
                       .output_type = in.Optional<DType>("", "output_type", request.output_type()),
                       .alpha = request.has_alpha() ? request.alpha() : 1.0F,
                       .group_rows = {request.group_rows().begin(), request.group_rows().end()},
                       .activation = in.Read(request.activation()),
                       .accumulation = in.Read(request.accumulation()),
                       .tactic = request.tactic(),
                       .version = request.version()};
  if (request.has_x()) {
    plain.x = in.Read("x.", request.x());
  } else if (request.has_quantized_x()) {
    plain.x = in.Read("quantized_x.", request.quantized_x());
  } else {
    in.Fail("the call has neither x nor quantized_x");
  }
  if (request.has_beta()) plain.beta = request.beta();
  if (request.has_c()) plain.c = in.Read("c.", request.c());
  if (request.has_bias()) plain.bias = in.Read("bias.", request.bias());
  return in.Finish(std::move(plain));
}

absl::StatusOr<GemmResult> Decode(const v1::GemmResponse& response, Bytes region) {
  Decoder in(region);
  return in.Finish(GemmResult{.y = in.Read("y.", response.y()),
                              .version = response.version(),
                              .tactic = response.tactic(),
                              .timings = DecodeTimings(response.timings()),
                              .merged_calls = response.merged_calls()});
}

absl::StatusOr<FfnRequest> Decode(const v1::FfnRequest& request, Bytes region) {
  Decoder in(region);
  if (!request.has_x()) in.Fail("the call has no x");
  FfnRequest plain = {.gate_up_weight = request.gate_up_weight(),
                      .down_weight = request.down_weight(),
                      .x = in.Read("x.", request.x()),
                      .output_type = in.Optional<DType>("", "output_type", request.output_type()),
                      .accumulation = in.Read(request.accumulation()),
                      .gate_up_version = request.gate_up_version(),
                      .down_version = request.down_version(),
                      .round_expert_outputs = request.round_expert_outputs()};
  GatingOptions& gating = plain.gating;
  gating.function = in.Optional<Gating>("", "gating", request.gating()).value_or(gating.function);
  gating.layout =
      in.Optional<GateLayout>("", "gate_layout", request.gate_layout()).value_or(gating.layout);
  if (request.has_gating_alpha()) gating.alpha = request.gating_alpha();
  if (request.has_gating_limit()) gating.limit = request.gating_limit();
  if (request.has_routing()) {
    const v1::Routing& routing = request.routing();
    plain.weights_on_input = routing.input_weights_size() > 0;
    if (plain.weights_on_input && routing.expert_weights_size() > 0) {
      in.Fail("routing has both expert_weights and input_weights; it takes one of them");
    }
    const auto& weights =
        plain.weights_on_input ? routing.input_weights() : routing.expert_weights();
    plain.routing = {routing.top_k(),
                     {routing.expert_ids().begin(), routing.expert_ids().end()},
                     {weights.begin(), weights.end()}};
  }
  return in.Finish(std::move(plain));
}

absl::StatusOr<FfnResult> Decode(const v1::FfnResponse& response, Bytes region) {
  Decoder in(region);
  return in.Finish(FfnResult{.y = in.Read("y.", response.y()),
                             .gate_up_version = response.gate_up_version(),
                             .down_version = response.down_version(),
                             .timings = DecodeTimings(response.timings()),
                             .merged_calls = response.merged_calls()});
}

absl::StatusOr<GemmResult> Decode(const v1::GemmStreamResponse& response, Bytes region) {
  if (response.has_error()) return Decode(response.error());
  return Decode(response.gemm(), region);
}

absl::StatusOr<FfnResult> DecodeFfn(const v1::GemmStreamResponse& response, Bytes region) {
  if (response.has_error()) return Decode(response.error());
  return Decode(response.ffn(), region);
}

absl::StatusOr<WeightInfo> Decode(const v1::WeightInfo& info) {
  Decoder in;
  return in.Finish(
      WeightInfo{.name = info.name(),
                 .version = info.version(),
                 .shape = in.ReadShape("", info, info.l()),
                 .activation = Resolved(in.Read(info.activation())),
                 .batch_invariant = info.batch_invariant(),
                 .has_bias = info.has_bias(),
                 .global_scale = in.Read("global_scale.", info.global_scale()),
                 .segment_rows = {info.segment_rows().begin(), info.segment_rows().end()},
                 .device_bytes = info.device_bytes()});
}

ModelWeight Decode(const v1::ModelWeight& weight) {
  return {weight.name(), weight.version(), weight.fingerprint(), weight.elsewhere()};
}

ModelInfo Decode(const v1::ModelInfo& info) {
  ModelInfo model = {.name = info.name(),
                     .version = info.version(),
                     .fingerprint = info.fingerprint(),
                     .missing = {info.missing().begin(), info.missing().end()},
                     .device_bytes = info.device_bytes(),
                     .mapped_bytes = info.mapped_bytes()};
  for (const v1::ModelWeight& weight : info.weights()) model.weights.push_back(Decode(weight));
  for (const v1::HeldVersion& held : info.held()) {
    model.held.push_back({.version = held.version(),
                          .holders = {held.holders().begin(), held.holders().end()},
                          .device_bytes = held.device_bytes(),
                          .evicted = held.evicted()});
  }
  return model;
}

absl::StatusOr<TacticQuery> Decode(const v1::Problem& problem) {
  Decoder in;
  TacticQuery query = {.weight = problem.weight(),
                       .m = problem.m(),
                       .activation = in.Read(problem.activation()),
                       .accumulation = in.Read(problem.accumulation())};
  if (problem.has_shape()) {
    const v1::WeightShape& shape = problem.shape();
    query.weight = in.ReadShape("shape.", shape, shape.has_l() ? shape.l() : 1);
  } else if (!problem.has_weight()) {
    in.Fail("the problem has neither a weight nor a shape");
  }
  return in.Finish(std::move(query));
}

TacticList Decode(const v1::ListTacticsResponse& response) {
  TacticList list = {.chosen = response.chosen()};
  for (const v1::Tactic& tactic : response.tactics()) list.tactics.push_back(DecodeTactic(tactic));
  return list;
}

TuneProgress Decode(const v1::TuneResponse& response) {
  return {.tactic = DecodeTactic(response.tactic()),
          .time = absl::Seconds(response.seconds()),
          .completed = response.completed(),
          .total = response.total(),
          .best = response.best(),
          .tuning_json = response.tuning_json(),
          .operations = response.operations(),
          .weight_bytes = response.weight_bytes()};
}

ServerInfo Decode(const v1::ServerInfo& info) {
  ServerInfo plain = {.build = info.build(),
                      .instance_id = info.instance_id(),
                      .device = info.device(),
                      .device_model = info.device_model(),
                      .device_memory_bytes = info.device_memory_bytes(),
                      .weight_bytes = info.weight_bytes(),
                      .weight_count = info.weight_count(),
                      .shared_memory = info.shared_memory()};
  for (const int format : info.formats()) {
    // A newer server may have formats that this client cannot name.
    if (format != 0 && v1::Format_IsValid(format)) {
      plain.formats.push_back(static_cast<Format>(format - 1));
    }
  }
  for (const auto& [name, member] : kLimitFields) {
    const auto* field = v1::Limits::descriptor()->FindFieldByName(std::string(name));
    plain.limits.*member = v1::Limits::GetReflection()->GetInt64(info.limits(), field);
  }
  const v1::Ceilings& ceilings = info.ceilings();
  if (ceilings.has_memory_bytes_per_second()) {
    plain.ceilings.memory_bytes_per_second = ceilings.memory_bytes_per_second();
  }
  for (const auto& [unit, rate] : ceilings.operations_per_second()) {
    plain.ceilings.operations_per_second[unit] = rate;
  }
  return plain;
}

Usage Decode(const v1::Usage& usage) {
  Usage plain = {.name = usage.name(),
                 .start_seconds = usage.start_seconds(),
                 .calls = usage.calls(),
                 .rows = usage.rows(),
                 .operations = usage.operations(),
                 .weight_bytes = usage.weight_bytes(),
                 .device_seconds = usage.device_seconds()};
  if (usage.has_ideal_seconds()) plain.ideal_seconds = usage.ideal_seconds();
  plain.latency_counts.assign(usage.latency_counts().begin(), usage.latency_counts().end());
  plain.expert_rows.assign(usage.expert_rows().begin(), usage.expert_rows().end());
  return plain;
}

absl::Status Decode(const v1::CallError& error) {
  const auto code = static_cast<absl::StatusCode>(error.code());
  return {code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code, error.message()};
}

absl::StatusOr<UploadRequest> Decode(const v1::UploadHeader& header) {
  Decoder in;
  UploadRequest request = {.name = header.name(),
                           .activation = in.Read(header.activation()),
                           .batch_invariant = header.batch_invariant(),
                           .update = header.update()};
  if (header.has_dense()) {
    request.weight = in.Read(header.dense());
  } else if (header.has_quantized()) {
    request.weight = in.Read("quantized.", header.quantized());
  } else {
    in.Fail("the header has neither a dense nor a quantized weight");
  }
  if (header.has_bias()) request.bias = in.Read("bias.", header.bias());
  return in.Finish(std::move(request));
}

absl::StatusOr<UploadPart> Decode(v1::Part part) {
  Decoder in;
  return in.Finish(in.Required<UploadPart>("chunk.", "part", part));
}

}  // namespace blockgemm

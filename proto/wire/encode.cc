#include <algorithm>
#include <cstdint>
#include <string>
#include <variant>

#include "proto/wire/convert.h"

namespace blockgemm {
namespace {

// A wire enum lists the values of its plain twin in order, after UNSPECIFIED.
template <typename Wire, typename Plain>
Wire ToWire(Plain value) {
  return static_cast<Wire>(static_cast<int>(value) + 1);
}

template <typename Wire, typename Plain>
Wire ToWire(const std::optional<Plain>& value) {
  return value ? ToWire<Wire>(*value) : Wire{};
}

// UNSPECIFIED stands for the plain enum's own default.
v1::Accumulation ToWire(Accumulation value) { return static_cast<v1::Accumulation>(value); }

template <typename Values, typename Field>
void Assign(const Values& values, Field* field) {
  field->Add(values.begin(), values.end());
}

void EncodeSpan(Bytes bytes, Bytes region, v1::RegionSpan& out) {
  out.set_offset(bytes.data() - region.data());
  out.set_size(static_cast<int64_t>(bytes.size()));
}

void EncodeScale(const GlobalScales& scale, v1::GlobalScale& out) {
  Assign(scale.values, out.mutable_values());
  out.set_kind(ToWire<v1::ScaleKind>(scale.kind));
}

template <typename Plain, typename Message>
void EncodeSegments(const Plain& plain, Message& out) {
  if (!plain.global_scale.values.empty()) {
    EncodeScale(plain.global_scale, *out.mutable_global_scale());
  }
  Assign(plain.segment_rows, out.mutable_segment_rows());
}

// Other formats have them only by the caller's mistake, which the server then names.
template <typename Message>
void EncodeGroups(Format format, const ScaleGroups& groups, Message& out) {
  if (format != Format::kInt4 && groups == ScaleGroups{}) return;
  out.mutable_scale_groups()->set_size(groups.size);
  out.mutable_scale_groups()->set_scale_type(ToWire<v1::DataType>(groups.scale_type));
  out.mutable_scale_groups()->set_zero_points(groups.zero_points);
}

void Describe(const Tensor& tensor, v1::Tensor& out) {
  out.set_type(ToWire<v1::DataType>(tensor.type));
  Assign(tensor.shape, out.mutable_shape());
}

void Describe(const QuantizedTensor& tensor, v1::QuantizedTensor& out) {
  out.set_format(ToWire<v1::Format>(tensor.format));
  out.set_element(ToWire<v1::Element>(tensor.element));
  Assign(tensor.shape, out.mutable_shape());
  out.set_data_layout(ToWire<v1::Layout>(tensor.data_layout));
  out.set_scale_layout(ToWire<v1::Layout>(tensor.scale_layout));
  EncodeSegments(tensor, out);
  EncodeGroups(tensor.format, tensor.scale_groups, out);
}

void EncodeTensor(const Tensor& tensor, Bytes region, v1::Tensor& out) {
  Describe(tensor, out);
  if (Contains(region, tensor.data)) {
    EncodeSpan(tensor.data, region, *out.mutable_region());
  } else if (!tensor.data.empty()) {
    out.set_data(tensor.data.data(), tensor.data.size());
  }
}

void EncodeTensor(const QuantizedTensor& tensor, Bytes region, v1::QuantizedTensor& out) {
  Describe(tensor, out);
  if (Contains(region, tensor.data)) {
    EncodeSpan(tensor.data, region, *out.mutable_data_region());
  } else if (!tensor.data.empty()) {
    out.set_data(tensor.data.data(), tensor.data.size());
  }
  if (Contains(region, tensor.scales)) {
    EncodeSpan(tensor.scales, region, *out.mutable_scales_region());
  } else if (!tensor.scales.empty()) {
    out.set_scales(tensor.scales.data(), tensor.scales.size());
  }
}

void EncodeActivation(const ActivationRequest& request, v1::Activation& out) {
  out.set_weight_only(request.none);
  out.set_format(ToWire<v1::Format>(request.format));
  out.set_element(ToWire<v1::Element>(request.element));
  out.set_rule(ToWire<v1::ScaleRule>(request.rule));
  out.set_scale_source(ToWire<v1::ScaleSource>(request.source));
  if (request.power_of_two) out.set_power_of_two(*request.power_of_two);
  if (!request.input_scale.values.empty()) {
    EncodeScale(request.input_scale, *out.mutable_input_scale());
  }
}

// Names only the options that the format has, so that the result is a legal request.
ActivationRequest RequestFor(const Activation& activation) {
  const Recipe& recipe = activation.recipe;
  if (!recipe.quantizes) return {.none = true};
  ActivationRequest request = {
      .format = recipe.format, .element = recipe.element, .input_scale = activation.input_scale};
  const FormatInfo info = InfoOf(recipe.format);
  if (info.scale_type == ScaleType::kE8M0) request.rule = recipe.rule;
  if (info.has_global_scale || info.block_k == 0) request.source = recipe.source;
  if (recipe.power_of_two) request.power_of_two = true;
  return request;
}

void EncodeTimings(const Timings& timings, v1::Timings& out) {
  out.set_queue_seconds(absl::ToDoubleSeconds(timings.queue));
  out.set_copy_in_seconds(absl::ToDoubleSeconds(timings.copy_in));
  out.set_device_seconds(absl::ToDoubleSeconds(timings.device));
  out.set_copy_out_seconds(absl::ToDoubleSeconds(timings.copy_out));
  out.set_total_seconds(absl::ToDoubleSeconds(timings.total));
}

void EncodeTactic(const TacticInfo& tactic, v1::Tactic& out) {
  out.set_name(tactic.name);
  out.set_accuracy(ToWire<v1::AccuracyClass>(tactic.accuracy));
  out.set_workspace_bytes(tactic.workspace_bytes);
  out.set_order(tactic.order);
}

}  // namespace

bool Contains(Bytes outer, Bytes inner) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(inner.data()) - reinterpret_cast<uintptr_t>(outer.data());
  return !inner.empty() && offset < outer.size() && inner.size() <= outer.size() - offset;
}

void Encode(const GemmRequest& request, v1::GemmRequest& out, Bytes region) {
  out.set_weight(request.weight);
  if (!request.version.empty()) out.set_version(request.version);
  if (const auto* dense = std::get_if<Tensor>(&request.x)) {
    EncodeTensor(*dense, region, *out.mutable_x());
  } else {
    EncodeTensor(std::get<QuantizedTensor>(request.x), region, *out.mutable_quantized_x());
  }
  out.set_output_type(ToWire<v1::DataType>(request.output_type));
  out.set_alpha(request.alpha);
  if (request.beta) out.set_beta(*request.beta);
  if (request.c) EncodeTensor(*request.c, region, *out.mutable_c());
  if (request.bias) EncodeTensor(*request.bias, region, *out.mutable_bias());
  Assign(request.group_rows, out.mutable_group_rows());
  EncodeActivation(request.activation, *out.mutable_activation());
  out.set_accumulation(ToWire(request.accumulation));
  if (!request.tactic.empty()) out.set_tactic(request.tactic);
}

void Encode(const GemmResult& result, v1::GemmResponse& out, Bytes region) {
  EncodeTensor(result.y, region, *out.mutable_y());
  out.set_version(result.version);
  out.set_tactic(result.tactic);
  out.set_merged_calls(result.merged_calls);
  EncodeTimings(result.timings, *out.mutable_timings());
}

void Encode(const FfnRequest& request, v1::FfnRequest& out, Bytes region) {
  out.set_gate_up_weight(request.gate_up_weight);
  out.set_down_weight(request.down_weight);
  if (!request.gate_up_version.empty()) out.set_gate_up_version(request.gate_up_version);
  if (!request.down_version.empty()) out.set_down_version(request.down_version);
  EncodeTensor(request.x, region, *out.mutable_x());
  out.set_output_type(ToWire<v1::DataType>(request.output_type));
  if (request.routing) {
    v1::Routing& routing = *out.mutable_routing();
    routing.set_top_k(request.routing->top_k);
    Assign(request.routing->expert_ids, routing.mutable_expert_ids());
    Assign(request.routing->expert_weights, request.weights_on_input
                                                ? routing.mutable_input_weights()
                                                : routing.mutable_expert_weights());
  }
  out.set_gating(ToWire<v1::Gating>(request.gating.function));
  out.set_gate_layout(ToWire<v1::GateLayout>(request.gating.layout));
  out.set_gating_alpha(request.gating.alpha);
  out.set_gating_limit(request.gating.limit);
  out.set_round_expert_outputs(request.round_expert_outputs);
  out.set_accumulation(ToWire(request.accumulation));
}

void Encode(const FfnResult& result, v1::FfnResponse& out, Bytes region) {
  EncodeTensor(result.y, region, *out.mutable_y());
  out.set_gate_up_version(result.gate_up_version);
  out.set_down_version(result.down_version);
  out.set_merged_calls(result.merged_calls);
  EncodeTimings(result.timings, *out.mutable_timings());
}

void Encode(const WeightInfo& info, v1::WeightInfo& out) {
  out.set_name(info.name);
  out.set_version(info.version);
  out.set_format(ToWire<v1::Format>(info.shape.format));
  out.set_element(ToWire<v1::Element>(info.shape.element));
  out.set_l(info.shape.l);
  out.set_n(info.shape.n);
  out.set_k(info.shape.k);
  EncodeActivation(RequestFor(info.activation), *out.mutable_activation());
  out.set_batch_invariant(info.batch_invariant);
  out.set_has_bias(info.has_bias);
  EncodeSegments(info, out);
  EncodeGroups(info.shape.format, info.shape.scale_groups, out);
  out.set_device_bytes(info.device_bytes);
}

void Encode(const ModelWeight& weight, v1::ModelWeight& out) {
  out.set_name(weight.name);
  out.set_version(weight.version);
  out.set_fingerprint(weight.fingerprint);
  out.set_elsewhere(weight.elsewhere);
}

void Encode(const ModelInfo& info, v1::ModelInfo& out) {
  out.set_name(info.name);
  out.set_version(info.version);
  out.set_fingerprint(info.fingerprint);
  for (const ModelWeight& weight : info.weights) Encode(weight, *out.add_weights());
  out.mutable_missing()->Add(info.missing.begin(), info.missing.end());
  out.set_device_bytes(info.device_bytes);
  out.set_mapped_bytes(info.mapped_bytes);
  for (const HeldVersion& held : info.held) {
    v1::HeldVersion& entry = *out.add_held();
    entry.set_version(held.version);
    entry.mutable_holders()->Add(held.holders.begin(), held.holders.end());
    entry.set_device_bytes(held.device_bytes);
    entry.set_evicted(held.evicted);
  }
}

void Encode(const TacticQuery& query, v1::Problem& out) {
  if (const auto* shape = std::get_if<WeightShape>(&query.weight)) {
    v1::WeightShape& described = *out.mutable_shape();
    described.set_format(ToWire<v1::Format>(shape->format));
    described.set_element(ToWire<v1::Element>(shape->element));
    described.set_l(shape->l);
    described.set_n(shape->n);
    described.set_k(shape->k);
    EncodeGroups(shape->format, shape->scale_groups, described);
  } else {
    out.set_weight(std::get<std::string>(query.weight));
  }
  out.set_m(query.m);
  EncodeActivation(query.activation, *out.mutable_activation());
  out.set_accumulation(ToWire(query.accumulation));
}

void Encode(const TacticList& list, v1::ListTacticsResponse& out) {
  for (const TacticInfo& tactic : list.tactics) EncodeTactic(tactic, *out.add_tactics());
  out.set_chosen(list.chosen);
}

void Encode(const TuneProgress& progress, v1::TuneResponse& out) {
  EncodeTactic(progress.tactic, *out.mutable_tactic());
  out.set_seconds(absl::ToDoubleSeconds(progress.time));
  out.set_completed(progress.completed);
  out.set_total(progress.total);
  out.set_best(progress.best);
  out.set_tuning_json(progress.tuning_json);
  out.set_operations(progress.operations);
  out.set_weight_bytes(progress.weight_bytes);
}

void Encode(const ServerInfo& info, v1::ServerInfo& out) {
  out.set_build(info.build);
  out.set_instance_id(info.instance_id);
  out.set_device(info.device);
  out.set_device_model(info.device_model);
  for (const Format format : info.formats) out.add_formats(ToWire<v1::Format>(format));
  out.set_device_memory_bytes(info.device_memory_bytes);
  out.set_weight_bytes(info.weight_bytes);
  out.set_weight_count(info.weight_count);
  out.set_shared_memory(info.shared_memory);
  v1::Limits& limits = *out.mutable_limits();
  for (const auto& [name, member] : kLimitFields) {
    const auto* field = v1::Limits::descriptor()->FindFieldByName(std::string(name));
    v1::Limits::GetReflection()->SetInt64(&limits, field, info.limits.*member);
  }
  const auto& [memory, operations] = info.ceilings;
  if (memory) out.mutable_ceilings()->set_memory_bytes_per_second(*memory);
  for (const auto& [unit, rate] : operations) {
    (*out.mutable_ceilings()->mutable_operations_per_second())[unit] = rate;
  }
}

void Encode(const Usage& usage, v1::Usage& out) {
  out.set_name(usage.name);
  out.set_start_seconds(usage.start_seconds);
  out.set_calls(usage.calls);
  out.set_rows(usage.rows);
  out.set_operations(usage.operations);
  out.set_weight_bytes(usage.weight_bytes);
  out.set_device_seconds(usage.device_seconds);
  if (usage.ideal_seconds) out.set_ideal_seconds(*usage.ideal_seconds);
  out.mutable_latency_counts()->Add(usage.latency_counts.begin(), usage.latency_counts.end());
  out.mutable_expert_rows()->Add(usage.expert_rows.begin(), usage.expert_rows.end());
}

void Encode(const absl::Status& failure, v1::CallError& out) {
  out.set_code(failure.raw_code());
  out.set_message(std::string(failure.message()));
}

void Encode(const UploadRequest& request, v1::UploadHeader& out) {
  out.set_name(request.name);
  if (const auto* dense = std::get_if<DenseWeight>(&request.weight)) {
    v1::DenseWeight& weight = *out.mutable_dense();
    Describe(dense->values, *weight.mutable_values());
    weight.set_format(ToWire<v1::Format>(dense->format));
    weight.set_element(ToWire<v1::Element>(dense->element));
    EncodeSegments(*dense, weight);
    EncodeGroups(dense->format, dense->scale_groups, weight);
  } else {
    Describe(std::get<QuantizedTensor>(request.weight), *out.mutable_quantized());
  }
  if (request.bias) Describe(*request.bias, *out.mutable_bias());
  EncodeActivation(request.activation, *out.mutable_activation());
  out.set_batch_invariant(request.batch_invariant);
  out.set_update(request.update);
}

void EncodeTimeout(absl::Duration timeout, v1::GemmStreamRequest& out) {
  if (timeout == absl::InfiniteDuration()) return;
  // On the wire, 0 means none.
  out.set_timeout_seconds(absl::ToDoubleSeconds(std::max(timeout, absl::Nanoseconds(1))));
}

v1::Part Encode(UploadPart part) { return ToWire<v1::Part>(part); }

}  // namespace blockgemm

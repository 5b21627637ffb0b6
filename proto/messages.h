// The wire contract as plain C++, shared by the client's interface and the server's engine.
// blockgemm.proto documents every field. Tensors borrow their bytes.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "kernels/activation.h"
#include "kernels/call.h"
#include "kernels/ffn.h"
#include "kernels/formats/layout.h"
#include "kernels/formats/types.h"
#include "kernels/weight.h"

namespace blockgemm {

using Bytes = absl::Span<const uint8_t>;
using MutableBytes = absl::Span<uint8_t>;
using Dims = absl::InlinedVector<int64_t, 3>;

// The bytes of a vector, an array, a string or a span.
template <typename Container>
Bytes BytesOf(const Container& values) {
  return {reinterpret_cast<const uint8_t*>(values.data()), values.size() * sizeof(*values.data())};
}

// Row-major and unpadded.
struct Tensor {
  DType type = DType::kBf16;
  Dims shape;
  Bytes data;
};

struct QuantizedTensor {
  Format format = Format::kMxfp4;
  std::optional<Element> element;  // Default: the format's.
  Dims shape;                      // In values, not bytes.
  Bytes data;
  Layout data_layout = Layout::kRowMajor;
  Bytes scales;
  Layout scale_layout = Layout::kRowMajor;
  GlobalScales global_scale;          // Default 1. A weight may also have [l, segments].
  std::vector<int64_t> segment_rows;  // Weights only.
  ScaleGroups scale_groups = {};      // INT4 only.
};

// A weight for the server to quantize.
struct DenseWeight {
  Tensor values;
  Format format = Format::kMxfp4;
  std::optional<Element> element;
  GlobalScales global_scale;  // Default: measured.
  std::vector<int64_t> segment_rows;
  ScaleGroups scale_groups = {};
};

struct UploadRequest {
  std::string name;
  std::variant<DenseWeight, QuantizedTensor> weight;  // [n, k] or [l, n, k]
  std::optional<Tensor> bias;                         // [n] or [l, n]
  ActivationRequest activation;                       // One input scale, or one per matrix.
  bool batch_invariant = false;
  std::string update;  // The id of the model's update to stage it in, if any.
};

enum class UploadPart : uint8_t { kData, kScales, kBias };

// The bytes that the request's tensors have, indexed by UploadPart.
inline std::array<Bytes, 3> PartsOf(const UploadRequest& request) {
  const Bytes bias = request.bias ? request.bias->data : Bytes();
  if (const auto* quantized = std::get_if<QuantizedTensor>(&request.weight)) {
    return {quantized->data, quantized->scales, bias};
  }
  return {std::get<DenseWeight>(request.weight).values.data, Bytes(), bias};
}

struct WeightInfo {
  std::string name;
  std::string version;
  WeightShape shape;
  Activation activation;
  bool batch_invariant = false;
  bool has_bias = false;
  GlobalScales global_scale;
  std::vector<int64_t> segment_rows;
  int64_t device_bytes = 0;
};

struct ModelWeight {
  std::string name;
  std::string version;
  std::string fingerprint;
  bool elsewhere = false;
};

struct HeldVersion {
  std::string version;
  std::vector<std::string> holders;
  int64_t device_bytes = 0;
  bool evicted = false;
};

struct ModelInfo {
  bool whole() const { return missing.empty(); }

  std::string name;
  std::string version;
  std::string fingerprint;
  std::vector<ModelWeight> weights;
  std::vector<std::string> missing;
  int64_t device_bytes = 0;
  int64_t mapped_bytes = 0;
  std::vector<HeldVersion> held;
};

// One version of a whole model.
struct ModelSnapshot {
  ModelInfo model;
  std::vector<WeightInfo> weights;
};

struct CommitOptions {
  std::string fingerprint;
  bool keep_others = false;
};

struct GemmRequest {
  std::string weight;
  std::variant<Tensor, QuantizedTensor> x;  // [m, k]
  std::optional<DType> output_type;         // Default: that of X, or bf16 for a quantized X.
  float alpha = 1.0F;
  std::optional<float> beta;  // Default 1 with C.
  std::optional<Tensor> c;
  std::optional<Tensor> bias;
  std::vector<int64_t> group_rows;
  ActivationRequest activation;
  Accumulation accumulation = Accumulation::kDefault;
  std::string tactic;
  std::string version;
};

struct Timings {
  absl::Duration queue;
  absl::Duration copy_in;
  absl::Duration device;
  absl::Duration copy_out;
  absl::Duration total;
};

struct GemmResult {
  Tensor y;
  std::shared_ptr<const void> storage;  // Keeps y alive, unless y lies in the caller's memory.
  std::string version;
  std::string tactic;
  Timings timings;
  int merged_calls = 0;
};

struct Routing {
  int top_k = 0;
  std::vector<int32_t> expert_ids;    // [m, top_k]
  std::vector<float> expert_weights;  // [m, top_k]
};

struct FfnRequest {
  std::string gate_up_weight;
  std::string down_weight;
  Tensor x;                          // [m, k]
  std::optional<DType> output_type;  // Default: that of X.
  std::optional<Routing> routing;    // None for a dense layer.
  GatingOptions gating;
  Accumulation accumulation = Accumulation::kDefault;
  std::string gate_up_version;
  std::string down_version;
  // As in FfnOptions.
  bool weights_on_input = false;
  bool round_expert_outputs = false;
};

struct FfnResult {
  Tensor y;
  std::shared_ptr<const void> storage;  // As in GemmResult.
  std::string gate_up_version;
  std::string down_version;
  Timings timings;
  int merged_calls = 0;
};

// Calls `visit` on each run of bytes that a GemmRequest or an FfnRequest, const or not, borrows.
template <typename Request, typename Visit>
void ForEachOperand(Request& request, Visit visit) {
  if constexpr (std::same_as<std::remove_const_t<Request>, FfnRequest>) {
    visit(request.x.data);
  } else {
    std::visit([&visit](auto& x) { visit(x.data); }, request.x);
    if (auto* quantized = std::get_if<QuantizedTensor>(&request.x)) visit(quantized->scales);
    if (request.c) visit(request.c->data);
    if (request.bias) visit(request.bias->data);
  }
}

// The bytes of X, or null if X is quantized.
inline Bytes* DenseX(FfnRequest& request) { return &request.x.data; }
inline Bytes* DenseX(GemmRequest& request) {
  auto* dense = std::get_if<Tensor>(&request.x);
  return dense == nullptr ? nullptr : &dense->data;
}

struct TacticQuery {
  std::variant<std::string, WeightShape> weight;  // A name, or a weight that need not exist.
  int64_t m = 1;
  ActivationRequest activation;
  Accumulation accumulation = Accumulation::kDefault;
};

struct TacticInfo {
  std::string name;
  AccuracyClass accuracy = AccuracyClass::kPrecise;
  int64_t workspace_bytes = 0;
  int order = 0;
};

struct TacticList {
  std::vector<TacticInfo> tactics;  // The heuristic's choice first.
  std::string chosen;               // What a call that names no tactic gets now.
};

struct TuneProgress {
  TacticInfo tactic;
  absl::Duration time;
  int completed = 0;
  int total = 0;
  std::string best;         // So far.
  std::string tuning_json;  // In the last step: a tuning file that holds just this choice.
  double operations = 0;    // Of the timed launch. 0 from a server that does not say.
  double weight_bytes = 0;
};

struct Limits {
  int64_t max_message_bytes = 0;
  int64_t max_in_flight_bytes = 0;
  int64_t max_weight_bytes = 0;
  int64_t max_upload_bytes = 0;
  int64_t max_rpcs = 0;
  int64_t stream_depth = 0;
  int64_t max_merge = 0;
  int64_t max_m = 0;
  int64_t max_n = 0;
  int64_t max_k = 0;
  int64_t max_l = 0;
  int64_t max_shm_regions = 0;
  int64_t shm_region_bytes = 0;
  int64_t max_metric_shapes = 0;
  int64_t max_top_k = 0;
};

// Every limit, by its name in the contract.
inline constexpr auto kLimitFields = std::to_array<std::pair<std::string_view, int64_t Limits::*>>({
    {"max_message_bytes", &Limits::max_message_bytes},
    {"max_in_flight_bytes", &Limits::max_in_flight_bytes},
    {"max_weight_bytes", &Limits::max_weight_bytes},
    {"max_upload_bytes", &Limits::max_upload_bytes},
    {"max_rpcs", &Limits::max_rpcs},
    {"stream_depth", &Limits::stream_depth},
    {"max_merge", &Limits::max_merge},
    {"max_m", &Limits::max_m},
    {"max_n", &Limits::max_n},
    {"max_k", &Limits::max_k},
    {"max_l", &Limits::max_l},
    {"max_shm_regions", &Limits::max_shm_regions},
    {"shm_region_bytes", &Limits::shm_region_bytes},
    {"max_metric_shapes", &Limits::max_metric_shapes},
    {"max_top_k", &Limits::max_top_k},
});

struct Ceilings {
  std::optional<double> memory_bytes_per_second;
  std::map<std::string, double> operations_per_second;  // By arithmetic unit.
};

struct ServerInfo {
  std::string build;
  std::string instance_id;
  std::string device;
  std::string device_model;
  std::vector<Format> formats;
  int64_t device_memory_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t weight_count = 0;
  bool shared_memory = false;
  Limits limits;
  Ceilings ceilings;
};

struct Usage {
  std::string name;
  double start_seconds = 0;
  int64_t calls = 0;
  int64_t rows = 0;
  double operations = 0;
  double weight_bytes = 0;
  double device_seconds = 0;
  std::optional<double> ideal_seconds;
  std::vector<int64_t> latency_counts;
  std::vector<int64_t> expert_rows;
};

struct UsageList {
  std::vector<Usage> weights;
  std::vector<Usage> mapped_shapes;
  std::vector<double> latency_bounds_seconds;
  double now_seconds = 0;
};

}  // namespace blockgemm

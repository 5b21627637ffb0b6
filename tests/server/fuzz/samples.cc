#include <array>
#include <utility>

#include "kernels/formats/names.h"
#include "kernels/source.h"
#include "proto/wire/convert.h"
#include "server/fronts/inference/inference.pb.h"
#include "tests/server/fuzz/targets.h"
#include "tests/server/fuzz/world.h"

namespace blockgemm::fuzz {
namespace {

// Zeros are valid values, codes and scales alike. They also stand for a region's data area.
constexpr std::array<uint8_t, kRegionDataBytes> kZeros = {};

Bytes Zeros(int64_t count) { return Bytes(kZeros).first(count); }

Tensor Dense(int64_t rows, int64_t columns) {
  return {DType::kBf16, {rows, columns}, Zeros(rows * columns * SizeOf(DType::kBf16))};
}

QuantizedTensor Quantized(Format format, int64_t rows) {
  const QuantizedSizes sizes =
      QuantizedBytes({format, InfoOf(format).element, 1, rows, kK}).value();
  return {.format = format,
          .shape = {rows, kK},
          .data = Zeros(sizes.data_bytes),
          .scales = Zeros(sizes.scale_bytes)};
}

// With a `region`, operands are spans of it.
std::vector<v1::GemmStreamRequest> Calls(Bytes region) {
  std::vector<v1::GemmStreamRequest> calls;
  const auto add = [&](const GemmRequest& request) {
    Encode(request, *calls.emplace_back().mutable_gemm(), region);
  };
  for (const Format format : kFormats) {
    const std::string name(NameOf(format));
    add({.weight = name,
         .x = Dense(2, kK),
         .alpha = 2,
         .beta = 3,
         .c = Dense(2, kN),
         .bias = Dense(1, kN)});
    if (DefaultRecipe(format).quantizes) {
      add({.weight = name, .x = Quantized(format, 1), .output_type = DType::kF32});
    }
  }
  add({.weight = "nvfp4", .x = Dense(1, kK), .activation = {.input_scale = {{0.5F}}}});
  add({.weight = "gate_up", .x = Dense(3, kK), .group_rows = {1, 2}, .activation = {.none = true}});
  const FfnRequest layer = {.gate_up_weight = "gate_up",
                            .down_weight = "down",
                            .x = Dense(2, kK),
                            .routing = Routing{2, {0, 1, 1, -1}, {0.5F, 0.5F, 1, 0}}};
  Encode(layer, *calls.emplace_back().mutable_ffn(), region);
  return calls;
}

}  // namespace

std::vector<std::string> CallSamples() {
  std::vector<std::string> samples;
  for (const v1::GemmStreamRequest& call : Calls({})) samples.push_back(call.SerializeAsString());
  return samples;
}

std::vector<std::string> InferSamples() {
  inference::ModelInferRequest request;
  request.set_model_name("mxfp4");
  auto& x = *request.add_inputs();
  x.set_name("x");
  x.set_datatype("BF16");
  x.add_shape(1);
  x.add_shape(kK);
  request.add_raw_input_contents(std::string(kK * SizeOf(DType::kBf16), '\0'));
  std::vector samples = {request.SerializeAsString()};

  request.set_model_name("gate_up");
  request.set_model_version("1");
  request.set_id("7");
  request.add_outputs()->set_name("y");
  auto& parameters = *request.mutable_parameters();
  parameters["accumulation"].set_string_param("precise");
  parameters["group_rows"].set_string_param("0,1");
  parameters["output_datatype"].set_string_param("FP16");
  parameters["timeout"].set_int64_param(0);
  (*x.mutable_parameters())["binary_data_size"].set_int64_param(kK * SizeOf(DType::kBf16));
  samples.push_back(request.SerializeAsString());

  request.clear_raw_input_contents();
  x.set_datatype("FP32");
  x.mutable_contents()->mutable_fp32_contents()->Resize(kK, 1);
  samples.push_back(request.SerializeAsString());
  return samples;
}

std::vector<std::string> RegionSamples() {
  std::vector<std::string> samples;
  for (v1::GemmStreamRequest& call : Calls(kZeros)) {
    v1::RegionSpan& y = call.has_ffn() ? *call.mutable_ffn()->mutable_output()
                                       : *call.mutable_gemm()->mutable_output();
    y.set_offset(kRegionDataBytes - 128);
    y.set_size(128);
    samples.push_back(std::string(sizeof(ClientWords), '\0') + call.SerializeAsString());
  }
  return samples;
}

std::vector<std::string> UploadSamples() {
  std::vector<std::string> samples;
  const auto add = [&samples](const UploadRequest& request) {
    v1::UploadHeader header;
    Encode(request, header);
    const auto [data, scales, bias] = PartsOf(request);
    if (header.has_dense()) {
      header.mutable_dense()->mutable_values()->set_data(std::string(data.size(), '\0'));
    } else {
      header.mutable_quantized()->set_data(std::string(data.size(), '\0'));
      header.mutable_quantized()->set_scales(std::string(scales.size(), '\0'));
    }
    if (request.bias) header.mutable_bias()->set_data(std::string(bias.size(), '\0'));
    samples.push_back(header.SerializeAsString());
  };
  for (const Format format : kFormats) {
    add({.name = "w", .weight = DenseWeight{Dense(kN, kK), format}, .bias = Dense(1, kN)});
    add({.name = "w", .weight = Quantized(format, kN), .activation = {.none = true}});
  }
  add({.name = "w",
       .weight = DenseWeight{.values = Dense(kN, kK),
                             .format = Format::kInt4,
                             .scale_groups = {32, DType::kF16, true}}});
  add({.name = "w",
       .weight = DenseWeight{.values = {DType::kBf16, {2, kN, 1}, Zeros(4 * kN)},
                             .format = Format::kNvfp4,
                             .global_scale = {{1, 2, 3, 4}},
                             .segment_rows = {1, kN - 1}},
       .activation = {.input_scale = {{1, 2}, ScaleKind::kDivisor}},
       .batch_invariant = true});
  return samples;
}

}  // namespace blockgemm::fuzz

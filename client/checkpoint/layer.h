// A weight as it will be uploaded, made of views of the checkpoint's tensors.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "base/errors.h"
#include "client/checkpoint/packed_int4.h"
#include "client/checkpoint/producers/scheme.h"
#include "client/checkpoint/readers/tensor.h"
#include "client/checkpoint/scales.h"
#include "kernels/activation.h"
#include "kernels/weight.h"

namespace blockgemm::checkpoint {

// The rows that came from one tensor. A matrix has several once layers are fused.
struct Segment {
  TensorView data;                  // [rows, k], or [rows, bytes of codes]
  std::optional<ScaleGrid> scales;  // Unless the format has only a global one.
  std::optional<TensorView> bias;   // [rows]
  float global_scale = 1.0F;
  std::optional<PackedInt4> int4;  // In place of the scales and all of `data` but its shape.
};

struct Matrix {
  std::vector<Segment> segments;
  std::optional<float> input_scale;
};

struct Layer {
  std::string name;
  WeightShape shape;
  std::optional<Scalar> dense;  // bf16, f16 or f32, if the server is to quantize it.
  ScaleKind global_scale_kind = ScaleKind::kMultiplier;
  ScaleKind input_scale_kind = ScaleKind::kMultiplier;
  std::vector<Matrix> matrices;  // shape.l of them, segmented alike.
  Q q;                           // What the checkpoint asks for.
  ActivationRequest activation;  // What was settled on.
};

// Puts a layer's name in front of a failure's message.
inline absl::Status InLayer(std::string_view name, const absl::Status& status) {
  return status.ok() ? status : Invalid("%s: %s", name, status.message());
}

}  // namespace blockgemm::checkpoint

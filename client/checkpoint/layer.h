// A weight as it will be uploaded, made of views of the checkpoint's tensors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/checkpoint/config.h"
#include "client/checkpoint/tensor.h"
#include "kernels/activation.h"
#include "kernels/weight.h"

namespace blockgemm::checkpoint {

// The rows that came from one tensor. A matrix has several once layers are fused.
struct Segment {
  TensorView data;                   // [rows, k], or [rows, bytes of codes]
  std::optional<TensorView> scales;  // Row-major block scales.
  std::optional<TensorView> bias;    // [rows]
  float global_scale = 1.0F;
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
  Scheme scheme;                 // What the checkpoint asks for.
  ActivationRequest activation;  // What was settled on.
};

}  // namespace blockgemm::checkpoint

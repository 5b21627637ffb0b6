// Checks an uploaded weight and presents it to a back end.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/activation.h"
#include "kernels/formats/layout.h"
#include "kernels/weight.h"

namespace blockgemm {

// A WeightSpec as a user gives it: unchecked, with defaults left out.
struct WeightOptions {
  WeightShape shape;
  ActivationRequest activation;
  bool batch_invariant = false;
  std::vector<int64_t> segment_rows;  // Empty is one segment.
  // One for all, or [l, segments]. If empty they are measured from a dense weight, and otherwise 1.
  GlobalScales global_scales;
  std::vector<float> bias;  // Empty, or [l, n].
};

struct WeightLayouts {
  Layout data = Layout::kRowMajor;
  Layout scales = Layout::kRowMajor;
};

struct QuantizedSizes {
  int64_t data_bytes = 0;
  int64_t scale_bytes = 0;
};

// INVALID_ARGUMENT for a shape that is empty or overflows, or an element that the format lacks;
// RESOURCE_EXHAUSTED past kMaxMatrices, kMaxN or kMaxK.
absl::Status CheckShape(const WeightShape& shape);

// The bytes that an upload must bring, padding included. Both check their arguments first.
absl::StatusOr<int64_t> DenseBytes(const WeightShape& shape, DType type);
absl::StatusOr<QuantizedSizes> QuantizedBytes(const WeightShape& shape,
                                              const WeightLayouts& layouts = {});

// Every check that needs no values, for refusing an upload at its header. The sources below call
// it too, and their spec() differs only in a dense weight's measured global scales.
absl::StatusOr<WeightSpec> ResolveWeightSpec(WeightOptions options);

// Both sources borrow their bytes, at any alignment. Bad values and block scales are reported by
// Read, so by Backend::Load.

// `values` is row-major [l, n, k]. Measuring global scales reads it once, on up to `threads`.
absl::StatusOr<std::unique_ptr<WeightSource>> MakeDenseSource(WeightOptions options, DType type,
                                                              absl::Span<const uint8_t> values,
                                                              int threads = 1);

absl::StatusOr<std::unique_ptr<WeightSource>> MakeQuantizedSource(
    WeightOptions options, absl::Span<const uint8_t> data, absl::Span<const uint8_t> scales,
    const WeightLayouts& layouts = {});

}  // namespace blockgemm

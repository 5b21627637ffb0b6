// The recipes applied to whole rows, on the host. Dense pointers may have any alignment.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/formats/recipe.h"
#include "kernels/formats/types.h"
#include "kernels/weight.h"

namespace blockgemm {

// Bytes in one unpadded row of block scales.
constexpr int64_t ScaleBytesPerRow(Format format, int64_t k) {
  return ScalesPerRow(format, k) * SizeOf(InfoOf(format).scale_type);
}

// Reads out.size() values, starting with value number `first`.
void DecodeDense(DType type, const void* values, int64_t first, absl::Span<float> out);
// Rounds to nearest, ties to even, and writes from value number `first` on.
void EncodeDense(DType type, absl::Span<const float> values, void* out, int64_t first = 0);

// NaN or Inf if any value is.
float LargestMagnitude(absl::Span<const float> values);

// Quantizes finite, row-major rows of `k` values that share their block scales: one row, or up to
// a block's rows of a weight. Writes [rows, CodeBytesPerRow] codes and ScalesPerRow scales.
// `global` matters in formats with a global scale, and in fp8_channel with a given one.
void QuantizeRows(const Recipe& recipe, const GlobalScale& global, absl::Span<const float> values,
                  int64_t k, uint8_t* codes, uint8_t* scales);

// The same for one row of an INT4 weight.
void QuantizeInt4Row(const FormatInfo& info, absl::Span<const float> row, uint8_t* codes,
                     uint8_t* scales);

// The given scale that serves one matrix of a stack; 1 if there is none.
GlobalScale InputScaleOf(const Activation& activation, int64_t matrix);

// Quantizes one row of X, bound for `matrix`. Returns the multiplier that comes on top of codes and
// block scales, or NaN, with nothing written, if the row is not finite. `activation` quantizes,
// and not per call: see WithGivenScale.
float QuantizeActivationRow(const Activation& activation, int64_t matrix,
                            absl::Span<const float> row, uint8_t* codes, uint8_t* scales);

// Turns a per-call scale into the given scale that quantizes the finite rows of x[m, k] to the same
// bits, so that a call can be cut into slices or merged. Any other Q is returned as it is.
Activation WithGivenScale(const Activation& activation, DType type, const void* x, int64_t m,
                          int64_t k);

// The number that MeasuredScale says to store, with its kind.
GlobalScales MeasureGlobalScale(const Recipe& recipe, float largest);

}  // namespace blockgemm

// Looks up the global scales of a weight.
#pragma once

#include <cstdint>

#include "kernels/formats/recipe.h"
#include "kernels/weight.h"

namespace blockgemm {

// The index into spec.global_scales.values that serves a row, in a format with global scales.
inline int64_t GlobalScaleIndex(const WeightSpec& spec, int64_t matrix, int64_t row) {
  int64_t segment = 0;
  while (row >= spec.segment_rows[segment]) row -= spec.segment_rows[segment++];
  return matrix * std::ssize(spec.segment_rows) + segment;
}

// The scale with which a dense row is quantized.
inline GlobalScale GlobalScaleOf(const WeightSpec& spec, int64_t matrix, int64_t row) {
  const GlobalScales& scales = spec.global_scales;
  if (scales.values.empty()) return {};
  return GivenScale(scales.values[GlobalScaleIndex(spec, matrix, row)], scales.kind);
}

// What a row's global scale multiplies its values by; 1 in a format without.
inline double GlobalMultiplier(const WeightSpec& spec, int64_t matrix, int64_t row) {
  if (spec.global_scales.values.empty()) return 1;
  const double scale = spec.global_scales.values[GlobalScaleIndex(spec, matrix, row)];
  return spec.global_scales.kind == ScaleKind::kDivisor ? 1 / scale : scale;
}

}  // namespace blockgemm

#include "kernels/weights/slab_check.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/names.h"

namespace blockgemm {
namespace {

// The largest magnitude among `count` codes from `first` on; NaN if one is not finite.
float LargestValue(Element element, const uint8_t* row, int64_t first, int64_t count) {
  uint8_t largest = 0;  // Without their sign, codes order as their values do.
  if (element == Element::kE2M1) {
    for (int64_t i = first; i < first + count; ++i) {
      largest = std::max<uint8_t>(largest, CodeAt(element, row, i) & 0x7);
    }
  } else {
    for (int64_t i = first; i < first + count; ++i) {
      largest = std::max<uint8_t>(largest, row[i] & 0x7F);
    }
  }
  return Decode(element, largest);
}

// Every code is valid, and a scale may be negative, as AutoRound's are.
absl::Status CheckInt4Slab(const WeightShape& shape, const WeightSlab& slab) {
  constexpr float kLargestScale = 0x1p118F;  // As for a global scale.
  const ScaleType type = InfoOf(shape).scale_type;
  const int64_t per_row = ScalesPerRow(shape);
  for (int64_t i = 0; i < slab.rows * per_row; ++i) {
    const auto [scale, zero_point] = GroupAt(type, slab.scales.data(), i);
    if (std::abs(scale) <= kLargestScale && zero_point <= kLargestInt4Code) continue;
    const std::string where =
        DescribeBlock(shape, slab.matrix, slab.first_row + i / per_row, i % per_row);
    if (zero_point > kLargestInt4Code) {
      return Invalid("scales: the zero point of %s is %d; it must be 0 to 15", where, zero_point);
    }
    return Invalid("scales: the scale of %s is %g; it must be finite in %s, and at most 2^118",
                   where, scale, NameOf(shape.scale_groups.scale_type));
  }
  return absl::OkStatus();
}

}  // namespace

std::string DescribeBlock(const WeightShape& shape, int64_t matrix, int64_t row, int64_t block) {
  return absl::StrFormat("%srow %d, block %d",
                         shape.l > 1 ? absl::StrFormat("matrix %d, ", matrix) : "", row, block);
}

absl::Status CheckSlab(const WeightShape& shape, const WeightSlab& slab) {
  if (shape.format == Format::kInt4) return CheckInt4Slab(shape, slab);
  const FormatInfo info = InfoOf(shape.format);
  const int64_t block_k = info.block_k == 0 ? shape.k : info.block_k;
  const int64_t row_bytes = CodeBytesPerRow(shape.element, shape.k);
  const int64_t scales_per_row = ScalesPerRow(shape.format, shape.k);
  for (int64_t row = 0; row < slab.rows; ++row) {
    const uint8_t* codes = &slab.codes[row * row_bytes];
    const int64_t first_scale = row / info.block_rows * scales_per_row;
    // An upper bound for the row, so that a block's own codes are seldom looked at.
    const float bound = shape.element == Element::kE2M1
                            ? InfoOf(shape.element).max
                            : LargestValue(shape.element, codes, 0, shape.k);
    for (int64_t block = 0, first = 0; first < shape.k; ++block, first += block_k) {
      const auto where = [&] {
        return DescribeBlock(shape, slab.matrix, slab.first_row + row, block);
      };
      const float scale = ScaleAt(info.scale_type, slab.scales.data(), first_scale + block);
      if (!std::isfinite(scale) || std::signbit(scale)) {
        return Invalid("scales: the scale of %s is %g; it must be finite and not negative", where(),
                       scale);
      }
      if (std::isfinite(bound * scale)) continue;
      const float largest =
          LargestValue(shape.element, codes, first, std::min(block_k, shape.k - first));
      if (std::isnan(largest)) return Invalid("data: %s holds a NaN or Inf code", where());
      if (std::isinf(largest * scale)) {
        return Invalid("data: %s holds %g, which its scale %g takes past float32", where(), largest,
                       scale);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace blockgemm

// A weight of pseudo-random values, for timing a shape that nobody has uploaded.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <random>
#include <utility>

#include "kernels/formats/int4.h"
#include "kernels/weight.h"

namespace blockgemm {

class MadeUpSource final : public WeightSource {
 public:
  explicit MadeUpSource(WeightSpec spec) : spec_(std::move(spec)) {}

  const WeightSpec& spec() const override { return spec_; }

  absl::Status Read(WeightSlab& slab) const override {
    const WeightShape& shape = spec_.shape;
    const FormatInfo info = InfoOf(shape);
    std::mt19937_64 random(slab.matrix * shape.n + slab.first_row);

    const int64_t row_bytes = CodeBytesPerRow(shape.element, shape.k);
    const bool nibbles = HasNibbles(shape.element);
    slab.codes.resize(slab.rows * row_bytes);
    for (size_t i = 0; i < slab.codes.size(); i += sizeof(uint64_t)) {
      // Without its top exponent bit an FP8 code is finite and below 2.
      const uint64_t bits = random() & (nibbles ? ~uint64_t{0} : 0xBFBF'BFBF'BFBF'BFBF);
      std::memcpy(&slab.codes[i], &bits, std::min(sizeof(bits), slab.codes.size() - i));
    }
    if (nibbles && shape.k % 2 == 1) {
      for (int64_t row = 1; row <= slab.rows; ++row) slab.codes[row * row_bytes - 1] &= 0x0F;
    }

    const int64_t scales = ScaleRows(shape, slab.rows) * ScalesPerRow(shape);
    slab.scales.resize(scales * SizeOf(info.scale_type));
    for (int64_t i = 0; i < scales; ++i) {
      const auto step = static_cast<int>(random() % 4);
      const float scale = info.scale_type == ScaleType::kE8M0
                              ? PowerOfTwo(step - 7)
                              : static_cast<float>(step + 1) / (nibbles ? 16 : 128);
      StoreGroup(info.scale_type, {scale, kMiddleInt4Code - 1 + step / 2}, slab.scales.data(), i);
    }
    return absl::OkStatus();
  }

 private:
  WeightSpec spec_;
};

}  // namespace blockgemm

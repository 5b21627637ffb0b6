#include "kernels/cpu/prepare.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/formats/codec.h"
#include "kernels/formats/quantize.h"

namespace blockgemm::cpu {
namespace {

using CodeValues = std::array<float, 256>;

CodeValues Tabulate(Element element) {
  CodeValues values = {};
  for (int code = 0; code < 1 << InfoOf(element).bits; ++code) values[code] = Decode(element, code);
  return values;
}

void DecodeRow(const Recipe& recipe, const uint8_t* codes, const uint8_t* scales,
               absl::Span<float> row) {
  static const std::array kTables = {Tabulate(Element::kE2M1), Tabulate(Element::kE4M3),
                                     Tabulate(Element::kE5M2)};
  const Element element = recipe.element;
  const CodeValues& values = kTables[static_cast<size_t>(element)];
  const FormatInfo info = InfoOf(recipe.format);
  const int64_t k = std::ssize(row);
  const int64_t block_k = info.block_k == 0 ? k : info.block_k;
  float* out = row.data();
  for (int64_t block = 0, i = 0; i < k; ++block) {
    const float scale = ScaleAt(info.scale_type, scales, block);
    for (const int64_t end = std::min(k, i + block_k); i < end; ++i) {
      out[i] = values[CodeAt(element, codes, i)] * scale;
    }
  }
}

}  // namespace

float RowPreparer::Prepare(const GemmOptions& options, const Activation& activation,
                           const Rows& rows, int64_t row, int64_t matrix, absl::Span<float> out) {
  const Recipe& recipe = activation.recipe;
  const int64_t k = std::ssize(out);
  const int64_t code_bytes = CodeBytesPerRow(recipe.element, k);
  const int64_t scale_bytes = ScaleBytesPerRow(recipe.format, k);
  float multiplier = 1;
  if (options.x_quantized) {
    multiplier = InputScaleOf(activation, matrix).decode;
    DecodeRow(recipe, static_cast<const uint8_t*>(rows.x) + row * code_bytes,
              static_cast<const uint8_t*>(rows.x_scales) + row * scale_bytes, out);
  } else if (recipe.quantizes) {
    codes_.resize(code_bytes);
    scales_.resize(scale_bytes);
    DecodeDense(options.x_type, rows.x, row * k, out);
    multiplier = QuantizeActivationRow(activation, matrix, out, codes_.data(), scales_.data());
    if (!std::isnan(multiplier)) DecodeRow(recipe, codes_.data(), scales_.data(), out);
  } else {
    DecodeDense(options.x_type, rows.x, row * k, out);
    for (float& value : out) value = DecodeBf16(EncodeBf16(value));
  }
  if (std::isfinite(LargestMagnitude(out))) return multiplier;
  std::ranges::fill(out, 0.0F);
  return NAN;
}

}  // namespace blockgemm::cpu

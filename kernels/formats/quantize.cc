#include "kernels/formats/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/formats/codec.h"
#include "kernels/formats/int4.h"

namespace blockgemm {
namespace {

template <float (*kDecode)(uint16_t)>
void Decode16(const uint8_t* bytes, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, bytes + 2 * i, sizeof(bits));
    out[i] = kDecode(bits);
  }
}

template <uint16_t (*kEncode)(float)>
void Encode16(const float* values, int64_t count, uint8_t* bytes) {
  for (int64_t i = 0; i < count; ++i) {
    const uint16_t bits = kEncode(values[i]);
    std::memcpy(bytes + 2 * i, &bits, sizeof(bits));
  }
}

// The element is a constant so that the compiler can vectorize the loop.
template <Element kElement>
void EncodeBytes(const float* values, int64_t count, BlockScale scale, uint8_t* __restrict codes) {
  for (int64_t i = 0; i < count; ++i) codes[i] = Encode(kElement, ToCodeRange(values[i], scale));
}

// encode(first, size, nibbles) gives each of `size` values a byte, and this packs those in pairs.
template <typename Encode>
void EncodeNibbles(int64_t count, uint8_t* codes, Encode encode) {
  constexpr int64_t kStep = 32;
  for (int64_t first = 0; first < count; first += kStep) {
    const int64_t size = std::min(kStep, count - first);
    std::array<uint8_t, kStep> nibbles = {};
    encode(first, size, nibbles.data());
    for (int64_t i = 0; i < (size + 1) / 2; ++i) {
      codes[first / 2 + i] = nibbles[2 * i] | nibbles[2 * i + 1] << 4;
    }
  }
}

void EncodeBlock(Element element, const float* values, int64_t count, BlockScale scale,
                 uint8_t* codes) {
  if (element == Element::kE4M3) return EncodeBytes<Element::kE4M3>(values, count, scale, codes);
  if (element == Element::kE5M2) return EncodeBytes<Element::kE5M2>(values, count, scale, codes);
  EncodeNibbles(count, codes, [&](int64_t first, int64_t size, uint8_t* nibbles) {
    EncodeBytes<Element::kE2M1>(values + first, size, scale, nibbles);
  });
}

}  // namespace

void DecodeDense(DType type, const void* values, int64_t first, absl::Span<float> out) {
  if (out.empty()) return;
  const uint8_t* bytes = static_cast<const uint8_t*>(values) + first * SizeOf(type);
  if (type == DType::kBf16) Decode16<DecodeBf16>(bytes, std::ssize(out), out.data());
  if (type == DType::kF16) Decode16<DecodeF16>(bytes, std::ssize(out), out.data());
  if (type == DType::kF32) std::memcpy(out.data(), bytes, out.size() * sizeof(float));
}

void EncodeDense(DType type, absl::Span<const float> values, void* out, int64_t first) {
  if (values.empty()) return;
  uint8_t* bytes = static_cast<uint8_t*>(out) + first * SizeOf(type);
  if (type == DType::kBf16) Encode16<EncodeBf16>(values.data(), std::ssize(values), bytes);
  if (type == DType::kF16) Encode16<EncodeF16>(values.data(), std::ssize(values), bytes);
  if (type == DType::kF32) std::memcpy(bytes, values.data(), values.size() * sizeof(float));
}

float LargestMagnitude(absl::Span<const float> values) {
  int32_t largest = 0;  // Signed, which baseline x86 can compare in vectors.
  for (const float value : values) {
    largest = std::max(largest, static_cast<int32_t>(MagnitudeBits(value)));
  }
  return FloatFromBits(largest);
}

void QuantizeRows(const Recipe& recipe, const GlobalScale& global, absl::Span<const float> values,
                  int64_t k, uint8_t* codes, uint8_t* scales) {
  const FormatInfo info = InfoOf(recipe.format);
  const int64_t rows = std::ssize(values) / k;
  const int64_t block_k = info.block_k == 0 ? k : info.block_k;
  const int64_t row_bytes = CodeBytesPerRow(recipe.element, k);

  for (int64_t block = 0, first = 0; first < k; ++block, first += block_k) {
    const int64_t count = std::min(block_k, k - first);
    float largest = 0;
    for (int64_t row = 0; row < rows; ++row) {
      largest = std::max(largest, LargestMagnitude(values.subspan(row * k + first, count)));
    }
    const BlockScale scale = StoredScaleOf(recipe, global, largest);
    StoreScale(info.scale_type, scale.decode, scales, block);
    for (int64_t row = 0; row < rows; ++row) {
      EncodeBlock(recipe.element, &values[row * k + first], count, scale,
                  codes + row * row_bytes + CodeBytesPerRow(recipe.element, first));
    }
  }
}

void QuantizeInt4Row(const FormatInfo& info, absl::Span<const float> row, uint8_t* codes,
                     uint8_t* scales) {
  const size_t size = info.block_k == 0 ? row.size() : info.block_k;
  for (size_t start = 0; start < row.size(); start += size) {
    const absl::Span<const float> values = row.subspan(start, size);
    const auto [least, most] = std::ranges::minmax(values);
    const ScaleGroup group =
        Int4GroupFor(info.scale_type, std::min(0.0F, least), std::max(0.0F, most));
    StoreGroup(info.scale_type, group, scales, static_cast<int64_t>(start / size));
    EncodeNibbles(std::ssize(values), codes + start / 2,
                  [&](int64_t first, int64_t count, uint8_t* nibbles) {
                    for (int64_t i = 0; i < count; ++i) {
                      nibbles[i] = EncodeInt4(group, values[first + i]);
                    }
                  });
  }
}

GlobalScale InputScaleOf(const Activation& activation, int64_t matrix) {
  const GlobalScales& given = activation.input_scale;
  if (given.values.empty()) return {};
  return GivenScale(given.values[given.values.size() == 1 ? 0 : matrix], given.kind);
}

float QuantizeActivationRow(const Activation& activation, int64_t matrix,
                            absl::Span<const float> row, uint8_t* codes, uint8_t* scales) {
  const float largest = LargestMagnitude(row);
  if (!std::isfinite(largest)) return NAN;
  const Recipe& recipe = activation.recipe;
  const GlobalScale global = recipe.source == ScaleSource::kGiven ? InputScaleOf(activation, matrix)
                                                                  : MeasuredScale(recipe, largest);
  QuantizeRows(recipe, global, row, std::ssize(row), codes, scales);
  return InfoOf(recipe.format).has_global_scale ? global.decode : 1.0F;
}

Activation WithGivenScale(const Activation& activation, DType type, const void* x, int64_t m,
                          int64_t k) {
  if (!activation.recipe.quantizes || activation.recipe.source != ScaleSource::kCall) {
    return activation;
  }
  std::vector<float> row(k);
  float largest = 0;
  for (int64_t i = 0; i < m; ++i) {
    DecodeDense(type, x, i * k, absl::MakeSpan(row));
    const float own = LargestMagnitude(row);
    if (std::isfinite(own)) largest = std::max(largest, own);
  }
  Activation given{activation.recipe, MeasureGlobalScale(activation.recipe, largest)};
  given.recipe.source = ScaleSource::kGiven;
  given.recipe.power_of_two = false;
  return given;
}

GlobalScales MeasureGlobalScale(const Recipe& recipe, float largest) {
  const GlobalScale scale = MeasuredScale(recipe, largest);
  if (recipe.format == Format::kNvfp4) return {{scale.encode}, ScaleKind::kDivisor};
  return {{scale.decode}, ScaleKind::kMultiplier};
}

}  // namespace blockgemm

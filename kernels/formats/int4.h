// INT4: a value is (code - zero point) * scale, and a group of values shares both. One definition
// for host and device.
#pragma once

#include "kernels/formats/codec.h"
#include "kernels/formats/types.h"

namespace blockgemm {

inline constexpr int kLargestInt4Code = 15;
inline constexpr int kMiddleInt4Code = 8;  // The zero point of a weight that stores none.

// Any format's block, so that one formula decodes them all. Only INT4 has a zero point.
struct ScaleGroup {
  float scale;
  int zero_point;
};

// Group `index` of an array of any scale type, at any alignment.
BLOCKGEMM_HOST_DEVICE ScaleGroup GroupAt(ScaleType type, const uint8_t* scales, int64_t index) {
  if (!IsInt4(type)) return {ScaleAt(type, scales, index), 0};
  const uint8_t* cell = scales + index * SizeOf(type);
  const auto bits = static_cast<uint16_t>(cell[0] | cell[1] << 8);
  return {IsF16(type) ? DecodeF16(bits) : DecodeBf16(bits),
          HasZeroPoints(type) ? cell[2] : kMiddleInt4Code};
}

// The inverse, for a scale that is exact in `type`.
BLOCKGEMM_HOST_DEVICE void StoreGroup(ScaleType type, const ScaleGroup& group, uint8_t* scales,
                                      int64_t index) {
  if (!IsInt4(type)) return StoreScale(type, group.scale, scales, index);
  uint8_t* cell = scales + index * SizeOf(type);
  const uint16_t bits = IsF16(type) ? EncodeF16(group.scale) : EncodeBf16(group.scale);
  cell[0] = static_cast<uint8_t>(bits);
  cell[1] = static_cast<uint8_t>(bits >> 8);
  if (HasZeroPoints(type)) cell[2] = static_cast<uint8_t>(group.zero_point);
}

// Before its scale: the value of any format's code.
BLOCKGEMM_HOST_DEVICE float CodeValue(Element element, uint8_t code, int zero_point) {
  return element == Element::kUint4 ? static_cast<float>(code - zero_point) : Decode(element, code);
}

// The code nearest to `from_middle` + 8, ties to even, saturating.
BLOCKGEMM_HOST_DEVICE uint8_t NearestInt4Code(float from_middle) {
  constexpr float kRounder = 0x1.8p23F;  // Its last place is 1, so the adder does the rounding.
  const float raised = from_middle > -8.0F ? from_middle : -8.0F;
  const float clamped = raised < 7.0F ? raised : 7.0F;
  return static_cast<uint8_t>(static_cast<int>(clamped + kRounder - kRounder) + kMiddleInt4Code);
}

// The group for values from `least` to `most`, which include zero, by compressed-tensors' rule:
// the 15 steps span that range, or without zero points its larger half and the mirror image.
BLOCKGEMM_HOST_DEVICE ScaleGroup Int4GroupFor(ScaleType type, float least, float most) {
  const float step =
      HasZeroPoints(type) ? (most - least) / 15.0F : fabsf(most > -least ? most : least) / 7.5F;
  const float scale = IsF16(type) ? DecodeF16(EncodeF16(step)) : DecodeBf16(EncodeBf16(step));
  const bool shifts = HasZeroPoints(type) && scale != 0.0F;
  return {scale, shifts ? NearestInt4Code(-8.0F - least / scale) : kMiddleInt4Code};
}

BLOCKGEMM_HOST_DEVICE uint8_t EncodeInt4(const ScaleGroup& group, float value) {
  // A group whose scale is zero holds nothing but zeros, or values too small for its type.
  const float divisor = group.scale == 0.0F ? 1.0F : group.scale;
  return NearestInt4Code(value / divisor + static_cast<float>(group.zero_point - kMiddleInt4Code));
}

}  // namespace blockgemm

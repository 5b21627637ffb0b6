// Conversions between float32 and the narrow number types: one definition for host and device.
// Bit-exactness needs IEEE arithmetic, so build without fast-math and without FMA contraction.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/formats/types.h"

namespace blockgemm {

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7F800000;  // Also the mask of the exponent field.
inline constexpr uint32_t kNanBits = 0x7FC00000;

BLOCKGEMM_HOST_DEVICE uint32_t BitsOf(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

BLOCKGEMM_HOST_DEVICE float FloatFromBits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// Orders like the magnitude, with Inf and NaN above every finite value, so one integer maximum
// finds both a row's largest value and whether the row is finite.
BLOCKGEMM_HOST_DEVICE uint32_t MagnitudeBits(float value) { return BitsOf(value) & ~kSignBit; }

// For exponents from -126 to 127.
BLOCKGEMM_HOST_DEVICE float PowerOfTwo(int exponent) {
  return FloatFromBits(static_cast<uint32_t>(exponent + 127) << 23);
}

// -127 for zero and subnormals.
BLOCKGEMM_HOST_DEVICE int ExponentOf(float value) {
  return static_cast<int>(MagnitudeBits(value) >> 23) - 127;
}

struct ElementInfo {
  int bits;
  int mantissa_bits;
  int min_exponent;  // Of the least normal value.
  int max_exponent;
  float max;
};

// For the floating-point elements. int4.h has the other.
BLOCKGEMM_HOST_DEVICE constexpr ElementInfo InfoOf(Element element) {
  if (element == Element::kE2M1) return {4, 1, 0, 2, 6.0F};
  if (element == Element::kE4M3) return {8, 3, -6, 8, 448.0F};
  return {8, 2, -14, 15, 57344.0F};
}

// The nearest value of an element type, ties to the even code, saturating. Zero loses its sign.
// Adding a constant whose last place is the grid's step makes the float adder do the rounding.
BLOCKGEMM_HOST_DEVICE float RoundToGrid(float value, const ElementInfo& grid) {
  const float least_normal = PowerOfTwo(grid.min_exponent);
  const float magic = 1.5F * PowerOfTwo(23 - grid.mantissa_bits);
#ifdef __CUDA_ARCH__
#if __CUDA_ARCH__ >= 860
  float clamped;
  asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(clamped) : "f"(value), "f"(grid.max));
#else
  const float clamped = fminf(fmaxf(value, -grid.max), grid.max);
#endif
  const float binade = fmaxf(FloatFromBits(BitsOf(clamped) & kInfinityBits), least_normal);
  return fmaf(binade, -magic, fmaf(binade, magic, clamped));  // The products are exact.
#else
  // On a host fminf and fmaxf are library calls, which keep a loop from being vectorized.
  const float raised = value > -grid.max ? value : -grid.max;
  const float clamped = raised < grid.max ? raised : grid.max;
  const float own_binade = FloatFromBits(BitsOf(clamped) & kInfinityBits);
  const float binade = own_binade > least_normal ? own_binade : least_normal;
  return (clamped + binade * magic) - binade * magic;
#endif
}

// The code nearest to a value that is not NaN. A negative value that rounds to zero keeps its sign.
BLOCKGEMM_HOST_DEVICE uint8_t Encode(Element element, float value) {
  const ElementInfo grid = InfoOf(element);
  const float magnitude = RoundToGrid(fabsf(value), grid);
  const int own_exponent = ExponentOf(magnitude);
  const int exponent = own_exponent < grid.min_exponent ? grid.min_exponent : own_exponent;
  const int steps = static_cast<int>(magnitude * PowerOfTwo(grid.mantissa_bits - exponent));
  const int sign = static_cast<int>(BitsOf(value) >> 31) << (grid.bits - 1);
  return static_cast<uint8_t>(sign + ((exponent - grid.min_exponent) << grid.mantissa_bits) +
                              steps);
}

// Codes past the largest finite value, E5M2's infinities among them, decode to NaN.
BLOCKGEMM_HOST_DEVICE float Decode(Element element, uint8_t code) {
  const ElementInfo grid = InfoOf(element);
  const int sign_bit = 1 << (grid.bits - 1);
  const int field = (code & (sign_bit - 1)) >> grid.mantissa_bits;
  const int binade = field == 0 ? 0 : field - 1;
  const int steps = (code & (sign_bit - 1)) - (binade << grid.mantissa_bits);
  const float magnitude =
      static_cast<float>(steps) * PowerOfTwo(binade + grid.min_exponent - grid.mantissa_bits);
  if (magnitude > grid.max) return FloatFromBits(kNanBits);
  return (code & sign_bit) != 0 ? -magnitude : magnitude;
}

BLOCKGEMM_HOST_DEVICE uint8_t CodeAt(Element element, const uint8_t* row, int64_t k) {
  return HasNibbles(element) ? (row[k / 2] >> (k % 2 * 4)) & 0xF : row[k];
}

BLOCKGEMM_HOST_DEVICE float DecodeE8M0(uint8_t byte) {
  if (byte == 0xFF) return FloatFromBits(kNanBits);
  return FloatFromBits(byte == 0 ? 1U << 22 : uint32_t{byte} << 23);
}

// Element `index` of an array of block scales, at any alignment.
BLOCKGEMM_HOST_DEVICE float ScaleAt(ScaleType type, const uint8_t* scales, int64_t index) {
  if (type == ScaleType::kNone) return 1.0F;
  if (type == ScaleType::kE8M0) return DecodeE8M0(scales[index]);
  if (type == ScaleType::kE4M3) return Decode(Element::kE4M3, scales[index]);
  float scale;
  memcpy(&scale, scales + index * 4, sizeof(scale));
  return scale;
}

// The inverse, for a scale that is exact in `type`.
BLOCKGEMM_HOST_DEVICE void StoreScale(ScaleType type, float scale, uint8_t* scales, int64_t index) {
  if (type == ScaleType::kE8M0) scales[index] = BitsOf(scale) >> 23;
  if (type == ScaleType::kE4M3) scales[index] = Encode(Element::kE4M3, scale);
  if (type == ScaleType::kF32) memcpy(scales + 4 * index, &scale, sizeof(scale));
}

BLOCKGEMM_HOST_DEVICE float DecodeBf16(uint16_t bits) {
  return FloatFromBits(uint32_t{bits} << 16);
}

BLOCKGEMM_HOST_DEVICE uint16_t EncodeBf16(float value) {
  if (MagnitudeBits(value) > kInfinityBits) return 0x7FFF;
  const uint32_t bits = BitsOf(value);
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

BLOCKGEMM_HOST_DEVICE float DecodeF16(uint16_t bits) {
  const uint32_t shifted = (bits & 0x7FFFU) << 13;
  const bool finite = (bits & 0x7C00) != 0x7C00;
  const uint32_t magnitude =
      finite ? BitsOf(FloatFromBits(shifted) * PowerOfTwo(112)) : shifted | kInfinityBits;
  return FloatFromBits(magnitude | (bits & 0x8000U) << 16);
}

BLOCKGEMM_HOST_DEVICE uint16_t EncodeF16(float value) {
  if (MagnitudeBits(value) > kInfinityBits) return 0x7FFF;
  // Saturating at 2^16 lands on the bits of Inf.
  const float rounded = RoundToGrid(fabsf(value), {16, 10, -14, 16, 65536.0F});
  const uint32_t magnitude = BitsOf(rounded * PowerOfTwo(-112)) >> 13;
  return static_cast<uint16_t>(magnitude | (BitsOf(value) & kSignBit) >> 16);
}

}  // namespace blockgemm

// The quantization recipes: from a largest magnitude to a scale, and from a value to its code's
// value. A quantized value is code * BlockScale::decode * GlobalScale::decode. Every step is one
// float32 operation, in the order of the library that each recipe comes from.
#pragma once

#include "kernels/formats/codec.h"
#include "kernels/formats/types.h"

namespace blockgemm {

// The scale that spans at least a whole row. Formats with block scales alone leave it at 1.
struct GlobalScale {
  float encode = 1.0F;
  float decode = 1.0F;
  bool divides = false;  // Values are divided by `encode`, not multiplied.
};

struct BlockScale {
  float encode = 1.0F;
  float decode = 1.0F;  // Exact in the format's scale type.
  bool divides = false;
};

// 1 / value, rounded correctly from 2^-126 to below 2^126, which spares a GPU a division's branch.
BLOCKGEMM_HOST_DEVICE float Reciprocal(float value) {
#ifdef __CUDA_ARCH__
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
  return fmaf(guess, fmaf(-guess, value, 1.0F), guess);
#else
  return 1.0F / value;
#endif
}

// As IEEE division for values from 2^-100 with a normal quotient, given the rounded `reciprocal`,
// but without a GPU's branches: a fused multiply-add finds the first guess's residual. Smaller
// values get the code zero either way.
BLOCKGEMM_HOST_DEVICE float Quotient(float value, float divisor, float reciprocal) {
  const float guess = value * reciprocal;
  return fmaf(fmaf(-guess, divisor, value), reciprocal, guess);
}

BLOCKGEMM_HOST_DEVICE GlobalScale GivenScale(float value, ScaleKind kind) {
  if (kind == ScaleKind::kDivisor) return {value, 1.0F / value};
  return {1.0F / value, value};
}

// From the largest finite magnitude of a row, a call or a matrix. The number to store is `encode`
// (a divisor) for nvfp4, and `decode` (a multiplier) otherwise.
BLOCKGEMM_HOST_DEVICE GlobalScale MeasuredScale(const Recipe& recipe, float largest) {
  const float max = InfoOf(recipe.element).max;
  const float nonzero = fmaxf(largest, PowerOfTwo(-100));
  if (recipe.format == Format::kNvfp4) {
    const float sixteenth = nonzero / 16;  // In Reciprocal's range.
    const float divisor = Quotient(2688.0F / 16, sixteenth, Reciprocal(sixteenth));
    return {divisor, Reciprocal(divisor)};
  }
  const float multiplier = Quotient(nonzero, max, 1.0F / max);
  if (recipe.format == Format::kFp8Channel) {
    const float scale = fmaxf(multiplier, 1.0F / (448.0F * 512.0F));
    return {scale, scale, true};
  }
  if (recipe.format != Format::kFp8Tensor) return {};
  if (!recipe.power_of_two) return {Reciprocal(multiplier), multiplier};
  const int exponent = ExponentOf(max / nonzero);
  return {PowerOfTwo(exponent), PowerOfTwo(-exponent)};
}

// The exponent field of the least power of two that is not below `value`.
BLOCKGEMM_HOST_DEVICE uint32_t CeilExponentField(float value) {
  const uint32_t bits = BitsOf(value);
  return bits <= 1U << 22 ? 0 : (bits + 0x7FFFFF) >> 23;
}

BLOCKGEMM_HOST_DEVICE uint8_t MxScaleByte(const Recipe& recipe, float largest) {
  const ElementInfo grid = InfoOf(recipe.element);
  if (recipe.rule == MxRule::kRceil) {
    const float inverse_max = recipe.element == Element::kE2M1 ? 1.0F / 6.0F : 1.0F / 448.0F;
    return static_cast<uint8_t>(CeilExponentField(largest * inverse_max));
  }
  const uint32_t half_step = recipe.rule == MxRule::kEven ? 1U << (22 - grid.mantissa_bits) : 0;
  const int byte = static_cast<int>((BitsOf(largest) + half_step) >> 23) - grid.max_exponent;
  return static_cast<uint8_t>(byte < 0 ? 0 : byte);
}

// From the largest magnitude of a finite block. Formats without blocks pass the global scale on.
BLOCKGEMM_HOST_DEVICE BlockScale ScaleOfBlock(const Recipe& recipe, const GlobalScale& global,
                                              float largest) {
  if (recipe.format == Format::kMxfp4 || recipe.format == Format::kMxfp8) {
    const int byte = MxScaleByte(recipe, largest);
    // A finite block's byte is at most 253, which spares DecodeE8M0's special cases but one.
    return {PowerOfTwo(127 - byte), fmaxf(PowerOfTwo(byte - 127), DecodeE8M0(0))};
  }
  if (recipe.format == Format::kNvfp4) {
    const float scale =
        RoundToGrid(global.encode * (largest * (1.0F / 6.0F)), InfoOf(Element::kE4M3));
    // The least scale over the largest G is 2^-127, just short of Reciprocal's range.
    const float lift = global.encode > 1.0F ? 2.0F : 1.0F;
    const float encode = Reciprocal(scale * Reciprocal(global.encode) * lift) * lift;
    return {scale == 0.0F ? 0.0F : encode, scale};
  }
  if (recipe.format == Format::kFp8Block) {
    float scale = Quotient(fmaxf(largest, 1e-4F), 448.0F, 1.0F / 448.0F);
    if (recipe.power_of_two) scale = FloatFromBits(CeilExponentField(scale) << 23);
    return {scale, scale, true};
  }
  return {global.encode, 1.0F, global.divides};
}

// The same for a block of rows that store their scales. A scale for each row is the recipe's global
// scale, in a block scale's place.
BLOCKGEMM_HOST_DEVICE BlockScale StoredScaleOf(const Recipe& recipe, const GlobalScale& global,
                                               float largest) {
  if (recipe.format != Format::kFp8Channel) return ScaleOfBlock(recipe, global, largest);
  const GlobalScale row =
      recipe.source == ScaleSource::kRow ? MeasuredScale(recipe, largest) : global;
  return {row.encode, row.decode, row.divides};
}

// What Encode or RoundToGrid then takes.
BLOCKGEMM_HOST_DEVICE float ToCodeRange(float value, const BlockScale& scale) {
  return scale.divides ? value / scale.encode : value * scale.encode;
}

}  // namespace blockgemm

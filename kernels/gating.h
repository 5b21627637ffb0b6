// The step between a feed-forward layer's two products: one definition for host and device. It uses
// only operations that IEEE 754 rounds exactly, so every back end gets the same bits.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/formats/codec.h"

namespace blockgemm {

struct GatingOptions;

// For values from 1 to 2^125. A division has a branch, which keeps a GPU from overlapping several.
// Negating the bits gives a guess within 6%; the first step cubes its error and the second squares.
BLOCKGEMM_HOST_DEVICE float NewtonReciprocal(float value) {
  const float guess = FloatFromBits(0x7EF311C7 - BitsOf(value));
  const float error = fmaf(-value, guess, 1.0F);
  const float better = fmaf(fmaf(error, error, error), guess, guess);
  return fmaf(fmaf(-value, better, 1.0F), better, better);
}

// Within 2^-21 of the truth, or 0 below e^-86. Each vendor's expf rounds in its own way.
BLOCKGEMM_HOST_DEVICE float Sigmoid(float value) {
  constexpr float kReach = 86.0F;      // e^86 is below 2^125.
  constexpr float kMagic = 0x1.8p23F;  // Adding it rounds to an integer, in the low bits.
  const float power = fmaxf(-value, -kReach);
  // e^power is 2^twos * e^rest. ln 2 comes in two parts, and the rest is small enough for a series.
  const float shifted = fmaf(power, 0x1.715476p0F, kMagic);
  const float twos = shifted - kMagic;
  const float rest = fmaf(twos, 0x1.05C61p-29F, fmaf(twos, -0x1.62E43p-1F, power));
  float series = fmaf(rest, 1.0F / 720, 1.0F / 120);
  series = fmaf(rest, fmaf(rest, fmaf(rest, series, 1.0F / 24), 1.0F / 6), 0.5F);
  series = fmaf(rest, fmaf(rest, series, 1.0F), 1.0F);
  const float scale = PowerOfTwo(static_cast<int>(BitsOf(shifted) - BitsOf(kMagic)));
  const float sigmoid = NewtonReciprocal(fmaf(series, scale, 1.0F));
  return value < -kReach ? 0.0F : sigmoid;
}

// Every gating function is, with g = min(gate, limit) and u = clamp(up, -limit, limit),
//
//   g * sigmoid(linear * g + cubic * g^3) * (u + up_addend)
struct Gate {
  // For rows of 2 * inner values.
  static Gate Of(const GatingOptions& options, int64_t inner);

  // Where a row holds the operands of its i-th result.
  BLOCKGEMM_HOST_DEVICE int GateIndex(int i) const { return i * stride; }
  BLOCKGEMM_HOST_DEVICE int UpIndex(int i) const { return i * stride + up_offset; }

  // Comparisons let a NaN through, where fminf would drop it.
  BLOCKGEMM_HOST_DEVICE float operator()(float gate, float up) const {
    const float g = gate > limit ? limit : gate;
    const float u = fabsf(up) > limit ? copysignf(limit, up) : up;
    return g * Sigmoid(g * fmaf(cubic * g, g, linear)) * (u + up_addend);
  }

  int stride = 1;
  int up_offset = 0;
  float limit = INFINITY;
  float linear = 1.0F;
  float cubic = 0.0F;
  float up_addend = 0.0F;
};

}  // namespace blockgemm

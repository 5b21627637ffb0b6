// The vectorized inner loops, compiled for several instruction sets and chosen at run time.
#pragma once

#include <cstdint>

#include "kernels/cpu/packed_weight.h"
#include "kernels/formats/codec.h"

namespace blockgemm::cpu {

// Both add a tile's products in the order of k and then the tiles in order, so their bits agree.
enum class Kernel : uint8_t {
  kFused,   // Decodes in registers, again for every kFusedRows rows of X.
  kStaged,  // Decodes a tile once, into the L1 cache.
};

inline constexpr int kFusedRows = 2;

// Floating-point codes are read as the bits of a float16, which leaves them too small by this
// factor.
inline float DecodeGain(Element element) {
  return element == Element::kUint4 ? 1 : PowerOfTwo(InfoOf(element).min_exponent + 14);
}

struct PanelProduct {
  const TileLayout* layout;
  const uint8_t* panel;
  const float* x;  // [rows, x_stride], zero-padded to whole tiles
  int64_t x_stride;
  int64_t rows;
  float* sums;  // [rows, kPanelRows]. Receives X * panel^T / DecodeGain.
};

void Multiply(Kernel kernel, const PanelProduct& product);

}  // namespace blockgemm::cpu

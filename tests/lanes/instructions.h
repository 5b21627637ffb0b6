// What both vendors' instructions are modelled with.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/formats/codec.h"
#include "tests/lanes/machine.h"

namespace blockgemm::lanes {

// Within 32 lanes.
struct Shuffle {
  static void Run(auto lane) {
    for (int i = 0; i < 32; ++i) lane(i).result = lane(lane(i).source & 31).value;
  }

  uint32_t value;
  int source;
  uint32_t result;
};

struct Ballot {
  static void Run(auto lane) {
    uint32_t mask = 0;
    for (int i = 0; i < 32; ++i) mask |= uint32_t{lane(i).condition} << i;
    for (int i = 0; i < 32; ++i) lane(i).result = mask;
  }

  bool condition;
  uint32_t result;
};

inline float Bf16At(const uint32_t* words, int index) {
  return DecodeBf16(words[index / 2] >> index % 2 * 16);
}

inline float CodeValue(Element element, const uint32_t* words, int index) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, 2> values{};
    for (int code = 0; code < 256; ++code) {
      values[0][code] = Decode(Element::kE2M1, code % 16);
      values[1][code] = Decode(Element::kE4M3, code);
    }
    return values;
  }();
  return tables[static_cast<int>(element)]
               [CodeAt(element, reinterpret_cast<const uint8_t*>(words), index)];
}

inline uint8_t ScaleByte(uint32_t word, int index) {
  return word >> 8 * (injected_fault == Fault::kWrongScaleByte ? index ^ 1 : index);
}

// No vendor says in which order its units add. A double keeps the model's own rounding out of it.
template <typename T, int kK>
float AddProducts(float sum, const T (&a)[kK], const T (&b)[kK]) {
  double parts[4] = {sum};
  for (int k = 0; k < kK; k += 4) {
    for (int i = 0; i < 4; ++i) parts[i] += static_cast<double>(a[k + i]) * b[k + i];
  }
  return static_cast<float>((parts[0] + parts[1]) + (parts[2] + parts[3]));
}

// A word of weights as it arrives from memory.
inline uint32_t Loaded(uint32_t word) {
  if (injected_fault != Fault::kSwappedNibbles) return word;
  return (word & 0x0F0F0F0F) << 4 | (word >> 4 & 0x0F0F0F0F);
}

}  // namespace blockgemm::lanes

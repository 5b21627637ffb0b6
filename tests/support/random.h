// Random test data that is the same with every standard library, and cheap in bulk.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <iterator>

namespace blockgemm::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // SplitMix64.
  uint64_t Bits() {
    uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  // Both ends included.
  int Between(int low, int high) {
    return low + static_cast<int>((Bits() >> 32) * (high - low + 1) >> 32);
  }
  bool OneIn(int count) { return Between(1, count) == 1; }
  float PowerOfTwo(int low, int high) { return std::ldexp(1.0F, Between(low, high)); }
  float Uniform() { return static_cast<float>(Bits() >> 40) * 0x1p-24F; }

  // Close to N(0, 1): a binomial, smoothed by a uniform.
  float Normal() {
    return (static_cast<float>(__builtin_popcountll(Bits())) - 32.5F + Uniform()) / 4;
  }

  template <typename Range>
  auto Pick(const Range& choices) {
    return std::data(choices)[Between(0, static_cast<int>(std::size(choices)) - 1)];
  }
  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return Pick<std::initializer_list<T>>(choices);
  }

 private:
  uint64_t state_;
};

}  // namespace blockgemm::test

// What a launch asks of a device, counted alike by the server, mapped callers and the command.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <string_view>

#include "kernels/call.h"
#include "kernels/formats/types.h"
#include "kernels/weight.h"

namespace blockgemm {

enum class ArithmeticUnit : uint8_t { kF32, kBf16, kFp8, kFp4 };
inline constexpr auto kUnitNames = std::to_array<std::string_view>({"f32", "bf16", "fp8", "fp4"});

// `device` is a DeviceInfo's id.
inline ArithmeticUnit UnitOf(const Tactic& tactic, std::string_view device) {
  if (device == "cpu") return ArithmeticUnit::kF32;
  if (tactic.accuracy != AccuracyClass::kNarrow) return ArithmeticUnit::kBf16;
  return tactic.family.ends_with("_fp4") ? ArithmeticUnit::kFp4 : ArithmeticUnit::kFp8;
}

// In doubles, since a GPU's operations would overflow 64 bits within hours.
struct Work {
  std::array<double, kUnitNames.size()> operations = {};  // By ArithmeticUnit.
  double weight_bytes = 0;

  double all_operations() const { return std::reduce(operations.begin(), operations.end()); }

  void Add(const Work& other, double times = 1) {
    for (size_t i = 0; i < operations.size(); ++i) operations[i] += other.operations[i] * times;
    weight_bytes += other.weight_bytes * times;
  }
};

inline double OperationsOf(const WeightShape& shape, int64_t rows) {
  return 2 * static_cast<double>(rows) * static_cast<double>(shape.n * shape.k);
}

// Codes and block scales, without any back end's padding.
inline double WeightBytesOf(const WeightShape& shape, int64_t matrices) {
  return static_cast<double>(matrices * (shape.n * CodeBytesPerRow(shape.element, shape.k) +
                                         ScaleRows(shape, shape.n) * ScaleBytesPerRow(shape)));
}

// Of one product, in which `matrices` of the stack receive `rows` rows between them.
inline Work WorkOf(const WeightShape& shape, int64_t rows, int64_t matrices, ArithmeticUnit unit) {
  Work work = {.weight_bytes = WeightBytesOf(shape, matrices)};
  work.operations[static_cast<size_t>(unit)] = OperationsOf(shape, rows);
  return work;
}

}  // namespace blockgemm

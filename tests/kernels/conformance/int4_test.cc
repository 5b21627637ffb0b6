// Every size of group, type of scale and kind of zero point. The other files try two of them.

#include "kernels/formats/int4.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/formats/names.h"
#include "tests/kernels/conformance/harness.h"

namespace blockgemm::test {
namespace {

WeightShape Int4Shape(const ScaleGroups& groups, int64_t n, int64_t k, int64_t l = 1) {
  return {Format::kInt4, Element::kUint4, l, n, k, groups};
}

float RoundToBf16(float value) { return DecodeBf16(EncodeBf16(value)); }

TEST(Int4, EveryKindOfGroupOnRaggedAndWholeShapes) {
  Random random(60);
  for (const ScaleGroups& groups : kEveryScaleGroups) {
    SCOPED_TRACE(ToString(groups));
    const auto [n, k] = random.Pick<std::pair<int, int>>({{70, 200}, {130, 424}, {64, 1152}});
    const Subject subject(RandomWeight(Int4Shape(groups, n, k, 2), Values::kIntegers, random));
    const CallPlan plan{.group_rows = {3, 18}, .values = Values::kIntegers};
    subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality,
                  {.poisons_scratch = false});
  }
}

TEST(Int4, AValueIsItsCodeLessItsZeroPointTimesItsScale) {
  const WeightShape shape = Int4Shape({32, DType::kF16, true}, 1, 34);
  TestWeight weight{.options = {.shape = shape},
                    .data = Bytes(17, 0xF0),
                    .scales = {0x00, 0x38, 3, 0x00, 0xC0, 15}};  // 0.5 and -2
  std::vector<float> x(4 * shape.k);
  x[0] = x[shape.k + 1] = x[2 * shape.k + 32] = x[3 * shape.k + 33] = 1;
  EXPECT_THAT(Subject(weight).Check(CallOf(shape, {}, x), Demand::kEquality),
              testing::ElementsAre(-1.5, 6, 30, 0));
}

// Each output is one value of the weight. The rounded class is these two roundings and no others.
TEST(Int4, OnlyTheScaleAndTheValueAreRounded) {
  constexpr int64_t kN = 24;
  constexpr int64_t kK = 136;
  Random random(61);
  std::vector<float> identity(kK * kK);
  for (int64_t i = 0; i < kK; ++i) identity[i * kK + i] = 1;
  for (const ScaleGroups& groups : kEveryScaleGroups) {
    const WeightShape shape = Int4Shape(groups, kN, kK);
    const FormatInfo info = InfoOf(shape);
    const TestWeight weight = RandomWeight(shape, Values::kFullRange, random);
    Output exact(kK * kN);
    Output rounded(kK * kN);
    for (int64_t i = 0; i < kK * kN; ++i) {
      const int64_t row = i % kN;
      const int64_t column = i / kN;
      const auto [scale, zero_point] =
          GroupAt(info.scale_type, weight.scales.data(),
                  row * ScalesPerRow(shape) + (info.block_k == 0 ? 0 : column / info.block_k));
      const auto steps = static_cast<float>(
          CodeAt(shape.element, &weight.data[row * kK / 2], column) - zero_point);
      exact[i] = steps * scale;
      rounded[i] = info.block_k == 0 ? exact[i] : RoundToBf16(steps * RoundToBf16(scale));
    }
    const Subject subject(weight);
    const Call call = CallOf(shape, {}, identity);
    int listed = 0;
    for (const Trial& trial : subject.Trials(call)) {
      if (listed++ % 5 != 0) continue;
      const bool rounds = trial.tactic.accuracy == AccuracyClass::kRounded;
      EXPECT_TRUE(trial.Run(call) == (rounds ? rounded : exact))
          << ToString(groups) << " " << trial.tactic.name;
    }
  }
}

}  // namespace
}  // namespace blockgemm::test

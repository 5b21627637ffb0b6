// Types, quantized X, the finishing terms, stacks and layouts: one at a time, then mixed at random.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "kernels/formats/names.h"
#include "tests/kernels/conformance/harness.h"

namespace blockgemm::test {
namespace {

void CheckExactly(const Subject& subject, CallPlan plan, Random& random, const RunMode& mode = {}) {
  plan.values = Values::kIntegers;
  subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality, {.run = mode});
}

TEST(Options, EveryQAndPairOfTypes) {
  Random random(10);
  for (const WeightShape& shape : EveryKind(50, 200)) {
    const Subject subject(RandomWeight(shape, Values::kIntegers, random));
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      CheckExactly(subject, {.m = 6, .recipe = recipe, .x_type = random.Pick(kDTypes)}, random);
    }
    for (const DType x_type : kDTypes) {
      for (const DType y_type : kDTypes) {
        CheckExactly(subject, {.m = 3, .x_type = x_type, .y_type = y_type}, random);
      }
    }
  }
}

TEST(Options, QuantizedX) {
  Random random(11);
  for (const int64_t k : {77, 512, 2312}) {
    for (const WeightShape& shape : EveryKind(70, k)) {
      const Subject subject(RandomWeight(shape, Values::kIntegers, random));
      Recipe last;
      for (const Recipe& recipe : LegalRecipes(shape.format)) {
        const bool same_codes = recipe.format == last.format && recipe.element == last.element;
        if (!recipe.quantizes || (last.quantizes && same_codes)) continue;
        last = recipe;
        CheckExactly(subject, {.m = 13, .recipe = recipe, .x_quantized = true}, random);
        for (const Values values : {Values::kFullRange, Values::kWide}) {
          const CallPlan plan{.m = 5, .recipe = recipe, .values = values, .x_quantized = true};
          subject.Check(RandomCall(subject.spec(), plan, random), Demand::kBounds);
        }
      }
    }
  }
}

// Units that apply scales themselves take neither a sign nor a scale that the row's shift
// overflows.
TEST(Options, QuantizedXWithUnusualScales) {
  Random random(19);
  for (const Format format : {Format::kMxfp4, Format::kMxfp8, Format::kNvfp4}) {
    const Subject subject(RandomWeight(ShapeOf(format, 20, 128), Values::kIntegers, random));
    const CallPlan plan{.m = 2, .values = Values::kIntegers, .x_quantized = true};
    Call call = RandomCall(subject.spec(), plan, random);
    if (format == Format::kNvfp4) {
      call.x_scales[0] = 0;
      call.x_scales[1] |= 0x80;
    } else {
      std::fill_n(call.x.begin(), CodeBytesPerRow(InfoOf(format).element, 32), 0);
      call.x_scales[0] = 254;
    }
    subject.Check(call, Demand::kEquality);
  }
}

TEST(Options, AlphaBiasAndC) {
  Random random(12);
  for (const WeightShape& shape : EveryKind(276, 296)) {
    TestWeight weight = RandomWeight(shape, Values::kIntegers, random);
    weight.options.bias = SmallIntegers(shape.n, random);
    const Subject subject(weight);
    CheckExactly(subject, {.m = 5, .alpha = -0.5F}, random);
    CheckExactly(subject, {.m = 5, .alpha = 0, .bias = true}, random);
    for (const DType type : kDTypes) {
      CheckExactly(subject, {.m = 5, .c_type = type, .beta = -2}, random);
      CheckExactly(subject, {.m = 5, .c_type = type, .y_type = type, .beta = 1}, random,
                   {.in_place = true});
    }
  }
}

// Every lane of a wide tile has several batches of C to load.
TEST(Options, CUnderManyRows) {
  Random random(20);
  for (const Format format : {Format::kMxfp4, Format::kFp8Block, Format::kFp8Tensor}) {
    const Subject subject(RandomWeight(ShapeOf(format, 332, 264), Values::kIntegers, random));
    for (const DType type : kDTypes) {
      CheckExactly(subject, {.m = 301, .c_type = type, .y_type = type, .beta = -2}, random,
                   {.in_place = type != DType::kF16});
    }
  }
}

TEST(Options, QuantizedXInManyTiles) {
  Random random(21);
  for (const Format format : {Format::kFp8Block, Format::kFp8Channel, Format::kFp8Tensor}) {
    const Subject subject(RandomWeight(ShapeOf(format, 40, 2184, 3), Values::kIntegers, random));
    CheckExactly(subject, {.group_rows = {270, 0, 9}, .x_quantized = true}, random);
  }
}

TEST(Options, CIsNotReadWhenBetaIsZero) {
  Random random(13);
  const Subject subject(RandomWeight(ShapeOf(Format::kMxfp4, 40, 300), Values::kIntegers, random));
  Call call = RandomCall(subject.spec(), {.m = 4, .values = Values::kIntegers}, random);
  call.c = Dense(DType::kF32, std::vector<float>(call.m * call.n, NAN));
  subject.Check(call, Demand::kEquality, {.run = {.in_place = true}});
}

TEST(Options, OperandsAtOddAddresses) {
  Random random(14);
  for (const WeightShape& shape : EveryKind(64, 256)) {
    const Subject subject(RandomWeight(shape, Values::kIntegers, random));
    CheckExactly(subject, {.m = 4, .beta = 1}, random, {.in_place = true, .misalignment = 1});
  }
}

TEST(Stacks, RaggedEmptyAndEqualGroups) {
  Random random(15);
  const std::vector<std::vector<int32_t>> groupings = {
      {1, 1, 1, 1, 1}, {20, 20, 20, 20, 20}, {0, 0, 3, 0, 0}, {0, 137, 0, 1, 18}, {9, 2, 33, 1, 0}};
  for (const WeightShape& shape : EveryKind(140, 270, 5)) {
    TestWeight weight = RandomWeight(shape, Values::kIntegers, random);
    weight.options.bias = SmallIntegers(shape.l * shape.n, random);
    const Subject subject(weight);
    for (const std::vector<int32_t>& group_rows : groupings) {
      CheckExactly(subject, {.group_rows = group_rows}, random);
    }
    CheckExactly(subject, {.group_rows = groupings[3], .recipe = Recipe{}, .bias = true}, random);
  }
}

TEST(Stacks, ManyMatricesOfWhichFewHaveRows) {
  Random random(16);
  const Subject subject(
      RandomWeight(ShapeOf(Format::kMxfp4, 20, 64, 1100), Values::kIntegers, random));
  std::vector<int32_t> group_rows(1100);
  for (const int matrix : {0, 31, 32, 255, 256, 700, 1024, 1099}) {
    group_rows[matrix] = random.Between(1, 12);
  }
  CheckExactly(subject, {.group_rows = group_rows}, random);
}

TEST(Stacks, ScalesPerMatrixAndSegment) {
  Random random(17);
  for (const Format format : {Format::kNvfp4, Format::kFp8Tensor, Format::kFp8Channel}) {
    for (const ScaleKind kind : {ScaleKind::kMultiplier, ScaleKind::kDivisor}) {
      TestWeight weight = RandomWeight(ShapeOf(format, 300, 150, 2), Values::kIntegers, random);
      weight.options.activation.input_scale = {{0.5F, 4}, kind};
      if (InfoOf(format).has_global_scale) {
        weight.options.segment_rows = {131, 1, 168};
        weight.options.global_scales = {{1, 2, 4, 8, 0.5F, 0.25F}, kind};
      }
      const Subject subject(weight);
      CheckExactly(subject, {.group_rows = {3, 10}}, random);
      // These inputs saturate or round differently under the other matrix's input scale.
      const CallPlan plan{.group_rows = {4, 4}, .magnitude = 400};
      subject.Check(RandomCall(subject.spec(), plan, random), Demand::kFrobenius);
    }
  }
}

TEST(Layouts, PaddingChangesNothing) {
  struct Case {
    WeightShape shape;
    WeightLayouts layouts;
  };
  const std::vector<Case> cases = {
      {ShapeOf(Format::kMxfp4, 48, 320, 2), {Layout::kAiterWeight, Layout::kAiterScale}},
      {ShapeOf(Format::kMxfp4, 160, 512), {.scales = Layout::kMfma16}},
      {ShapeOf(Format::kMxfp8, 160, 256), {.scales = Layout::kMfma32}},
      {ShapeOf(Format::kNvfp4, 130, 100, 2), {.scales = Layout::k128x4}},
      {ShapeOf(Format::kNvfp4, 13, 100), {.scales = Layout::k8x4}},
      {ShapeOf(Format::kNvfp4, 256, 96), {Layout::kTrtllmWeight, Layout::kTrtllmScale}},
      {ShapeOf(Format::kFp8Block, 300, 200), {.scales = Layout::kColumnMajor}},
  };
  Random random(18);
  for (const auto& [shape, layouts] : cases) {
    const TestWeight weight = RandomWeight(shape, Values::kIntegers, random);
    const Subject plain(weight);
    const Subject arranged(weight.In(layouts));
    CallPlan plan{.m = 5, .values = Values::kIntegers};
    if (shape.l > 1) plan.group_rows = {2, 3};
    const Call call = RandomCall(plain.spec(), plan, random);
    EXPECT_EQ(arranged.Check(call, Demand::kEquality), plain.Check(call, Demand::kEquality))
        << NameOf(layouts.scales);
  }
}

// Small sizes are as likely as large ones, and so are multiples of a tile and their neighbours.
int RandomSize(int log2_limit, Random& random) {
  const int size = random.Between(1, 1 << random.Between(1, log2_limit));
  return random.OneIn(3) ? CeilDiv(size, 32) * 32 + random.Between(-1, 1) : size;
}

TEST(Properties, RandomShapesAndOptions) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int l = random.OneIn(3) ? random.Between(2, 6) : 1;
    const int n = RandomSize(9, random);
    const int k = RandomSize(12, random);
    const WeightShape shape = random.Pick(EveryKind(n, k, l));
    const Values values =
        random.Pick({Values::kIntegers, Values::kIntegers, Values::kNormal, Values::kFullRange});
    TestWeight weight = RandomWeight(shape, values, random);
    if (random.OneIn(2)) weight.options.bias = SmallIntegers(shape.l * n, random);
    const Subject subject(weight);

    const bool exact = values == Values::kIntegers;
    const Recipe recipe = random.Pick(LegalRecipes(shape.format));
    CallPlan plan{.m = RandomSize(8, random),
                  .recipe = recipe,
                  .values = values,
                  .x_quantized = recipe.quantizes && random.OneIn(4),
                  .x_type = random.Pick(kDTypes),
                  .c_type = random.Pick(kDTypes),
                  .y_type = random.Pick(kDTypes),
                  .alpha = random.Pick({1.0F, exact ? -2.0F : -0.3F}),
                  .beta = random.Pick({0.0F, 0.0F, exact ? 0.5F : 1.7F}),
                  .bias = random.OneIn(4)};
    for (int matrix = 0; matrix < l && l > 1; ++matrix) {
      plan.group_rows.push_back(random.OneIn(3) ? 0 : RandomSize(6, random));
    }
    subject.Check(RandomCall(subject.spec(), plan, random),
                  exact ? Demand::kEquality : Demand::kBounds);
  }
}

}  // namespace
}  // namespace blockgemm::test

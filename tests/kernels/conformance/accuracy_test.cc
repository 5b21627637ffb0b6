// Every format and Q against the reference, over ragged shapes and hard data.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "tests/kernels/conformance/harness.h"

namespace blockgemm::test {
namespace {

struct Size {
  int64_t m;
  int64_t n;
  int64_t k;
};

// The default Q and weight-only, between which the tactics differ most.
std::vector<Recipe> MainRecipes(Format format) {
  if (!DefaultRecipe(format).quantizes) return {Recipe{}};
  return {DefaultRecipe(format), Recipe{}};
}

void CheckIntegers(std::initializer_list<Size> sizes) {
  Random random(1);
  for (const auto [m, n, k] : sizes) {
    for (const WeightShape& shape : EveryKind(n, k)) {
      const Subject subject(RandomWeight(shape, Values::kIntegers, random));
      for (const Recipe& recipe : MainRecipes(shape.format)) {
        const CallPlan plan{.m = m, .recipe = recipe, .values = Values::kIntegers};
        subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality);
      }
    }
  }
}

TEST(Small, EveryTacticOfEveryFormat) {
  Random random(2);
  std::vector<WeightShape> shapes = EveryKind(72, 648);
  std::ranges::copy(EveryKind(72, 200), std::back_inserter(shapes));  // For tactics of short rows.
  std::set<std::tuple<Backend*, Format, Element, bool, std::string_view>> launched;
  for (const WeightShape& shape : shapes) {
    const Subject subject(RandomWeight(shape, Values::kIntegers, random));
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      std::set<Backend*> prepared;  // Each Q runs at least once.
      const auto is_new = [&](const Trial& trial) {
        const bool first = prepared.insert(trial.backend).second;
        return launched
                   .emplace(trial.backend, shape.format, shape.element,
                            shape.scale_groups.zero_points, trial.tactic.name)
                   .second ||
               first;
      };
      const CallPlan plan{.m = 19, .recipe = recipe, .values = Values::kIntegers};
      subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality,
                    {.poisons_scratch = false, .wanted = is_new});
    }
  }
}

TEST(Small, AStackWithEveryOperand) {
  Random random(3);
  for (const WeightShape& shape : EveryKind(21, 133, 3)) {
    const Subject subject(RandomWeight(shape, Values::kIntegers, random));
    const CallPlan plan{.group_rows = {2, 0, 9},
                        .values = Values::kIntegers,
                        .x_quantized = DefaultRecipe(shape.format).quantizes,
                        .y_type = DType::kF16,
                        .beta = 1,
                        .bias = true};
    int listed = 0;
    subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality,
                  {.poisons_scratch = false, .wanted = [&](auto&) { return listed++ % 16 == 0; }});
  }
}

// Its warpgroups split K, and the last stage of the first tile has nothing for some of them.
TEST(Small, ASplitBlockTakesASecondTileOnAGpu) {
  if (Backends().back()->device().id == "cpu") GTEST_SKIP() << "there is no GPU";
  Random random(10);
  const auto splits_in_block = [](const Trial& trial) {
    return testing::Value(std::string(trial.tactic.name), testing::ContainsRegex("n64_k[24]x1"));
  };
  const Subject subject(
      RandomWeight(ShapeOf(Format::kFp8Block, 8500, 640), Values::kIntegers, random));
  subject.Check(RandomCall(subject.spec(), {.m = 2, .values = Values::kIntegers}, random),
                Demand::kEquality, {.poisons_scratch = false, .wanted = splits_in_block});
}

TEST(Shapes, SmallerThanABlock) {
  CheckIntegers({{1, 1, 1}, {2, 3, 15}, {3, 17, 33}, {9, 7, 127}});
}

TEST(Shapes, WholeTiles) { CheckIntegers({{8, 64, 128}, {32, 256, 512}, {128, 128, 2048}}); }

// On an H100, a split of K in three or in four then fits the GPU, but not as clusters.
TEST(Shapes, NearlyAWaveOfSplitTilesOnAGpu) {
  if (Backends().back()->device().id == "cpu") GTEST_SKIP() << "there is no GPU";
  Random random(9);
  for (const Format format : {Format::kMxfp4, Format::kFp8Block, Format::kFp8Tensor}) {
    for (const auto [m, n, k] : {Size{27, 5120, 520}, Size{140, 4090, 520}, Size{3, 2600, 1300}}) {
      const Subject subject(RandomWeight(ShapeOf(format, n, k), Values::kIntegers, random));
      const CallPlan plan{.m = m, .values = Values::kIntegers, .x_quantized = m == 3};
      subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality);
    }
  }
}

TEST(Shapes, JustPastATile) { CheckIntegers({{17, 65, 129}, {33, 257, 290}, {65, 130, 1153}}); }

// Some kernels take only rows of X and Y that are whole vectors, and hand other calls on.
TEST(Shapes, RaggedInWholeVectors) {
  CheckIntegers({{1, 4, 8}, {19, 76, 200}, {5, 130, 968}, {140, 300, 520}});
}

TEST(Shapes, MoreTokensThanMostTilesHold) { CheckIntegers({{131, 66, 130}}); }

TEST(Shapes, SeveralTilesEachWay) { CheckIntegers({{300, 531, 260}, {131, 777, 96}}); }

// A persistent block then takes several tiles, whole and ragged.
TEST(Shapes, MoreTilesThanAGpuHasBlocks) {
  Random random(7);
  std::vector<int32_t> group_rows(360);
  for (size_t i = 0; i < group_rows.size(); ++i) group_rows[i] = i % 60 == 0 ? 301 : i % 7;
  for (const Format format : {Format::kMxfp4, Format::kNvfp4, Format::kFp8Block, Format::kInt4}) {
    const WeightShape shape = ShapeOf(format, 264, 40, std::ssize(group_rows));
    const Subject subject(RandomWeight(shape, Values::kIntegers, random));
    for (const DType y_type : {DType::kBf16, DType::kF32}) {
      const CallPlan plan{
          .group_rows = group_rows, .values = Values::kIntegers, .y_type = y_type, .bias = true};
      subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality);
    }
  }
}

// A block's ring of weights then wraps in the middle of a tile, and fused it prepares other tokens.
TEST(Shapes, ABlockStreamsSeveralTilesOnAGpu) {
  if (Backends().back()->device().id == "cpu") GTEST_SKIP() << "there is no GPU";
  Random random(8);
  for (const Format format : {Format::kMxfp4, Format::kFp8Block, Format::kInt4}) {
    const Subject subject(RandomWeight(ShapeOf(format, 34000, 1304), Values::kIntegers, random));
    for (const int64_t m : {2, 19}) {
      const CallPlan plan{.m = m, .values = Values::kIntegers};
      subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality);
    }
  }
}

// Some warpgroups of a split then never get any of K. An odd N takes the general epilogue.
TEST(Shapes, ABlockStreamsSeveralShortTilesOnAGpu) {
  if (Backends().back()->device().id == "cpu") GTEST_SKIP() << "there is no GPU";
  Random random(11);
  for (const Format format : {Format::kNvfp4, Format::kFp8Tensor}) {
    for (const auto [m, n, k] : {Size{1, 26001, 120}, Size{11, 26000, 384}, Size{40, 9001, 256}}) {
      const Subject subject(RandomWeight(ShapeOf(format, n, k), Values::kIntegers, random));
      const CallPlan plan{.m = m, .values = Values::kIntegers, .beta = 1, .bias = true};
      subject.Check(RandomCall(subject.spec(), plan, random), Demand::kEquality);
    }
  }
}

// Of 16 parts, some are empty at 5 and 17 steps of 128, and all have several at 69.
TEST(Shapes, SplitsOfKWithEmptyAndLongParts) {
  CheckIntegers({{5, 40, 640}, {1, 300, 2100}, {20, 70, 4736}, {3, 33, 8801}});
}

TEST(Accuracy, EveryQOnNormalData) {
  Random random(4);
  for (const WeightShape& shape : EveryKind(150, 1000)) {
    const Subject subject(RandomWeight(shape, Values::kNormal, random));
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      const CallPlan plan{.m = 21, .recipe = recipe, .x_type = DType::kF32};
      subject.Check(RandomCall(subject.spec(), plan, random), Demand::kFrobenius);
    }
  }
}

// Checks one weight of each kind with the main recipes.
void CheckData(Size size, Values values, Demand demand, float w_magnitude = 1,
               float x_magnitude = 1) {
  Random random(5);
  for (const WeightShape& shape : EveryKind(size.n, size.k)) {
    if (w_magnitude != 1 && IsF16(InfoOf(shape).scale_type)) continue;  // Past its scales' range.
    const Subject subject(RandomWeight(shape, values, random, w_magnitude));
    for (const Recipe& recipe : MainRecipes(shape.format)) {
      const CallPlan plan{
          .m = size.m, .recipe = recipe, .values = values, .magnitude = x_magnitude};
      subject.Check(RandomCall(subject.spec(), plan, random), demand);
    }
  }
}

TEST(Accuracy, EveryCodeAndScale) {
  for (const int64_t k : {488, 700}) CheckData({11, 140, k}, Values::kFullRange, Demand::kBounds);
}

TEST(Accuracy, ScalesThatSpanAWideRange) {
  for (const int64_t k : {488, 700}) CheckData({11, 140, k}, Values::kWide, Demand::kBounds);
}

// A GPU may lay such a weight out differently, and a call may still ask for any Q.
TEST(Accuracy, Mxfp4UploadedWeightOnly) {
  Random random(6);
  for (const auto& [values, demand] : {std::pair{Values::kIntegers, Demand::kEquality},
                                       {Values::kFullRange, Demand::kBounds},
                                       {Values::kWide, Demand::kBounds}}) {
    for (const int64_t k : {488, 1153}) {
      TestWeight weight = RandomWeight(ShapeOf(Format::kMxfp4, 140, k), values, random);
      weight.options.activation.none = true;
      const Subject subject(weight);
      for (const Recipe& recipe : MainRecipes(Format::kMxfp4)) {
        const CallPlan plan{.m = 21, .recipe = recipe, .values = values};
        subject.Check(RandomCall(subject.spec(), plan, random), demand);
      }
    }
  }
}

TEST(Accuracy, TheLongestSum) {
  CheckData({4, 16, 65536}, Values::kNormal, Demand::kFrobenius);
  CheckData({2, 8, 65536}, Values::kPositive, Demand::kBounds);
}

TEST(Accuracy, ExtremeMagnitudes) {
  for (const float w : {0x1p-27F, 0x1p27F}) {
    for (const float x : {0x1p-27F, 0x1p27F}) {
      CheckData({5, 40, 296}, Values::kNormal, Demand::kFrobenius, w, x);
    }
  }
}

// The worst case of FP8 units: each term after the first is just too small to join their sum.
TEST(Accuracy, SmallTermsBehindALargeOne) {
  constexpr int64_t kK = 1024;
  std::vector<float> x;
  for (int binades = 11; binades <= 16; ++binades) {
    x.push_back(1);
    x.insert(x.end(), kK - 1, std::ldexp(1.875F, -binades));
  }
  for (const WeightShape& shape : EveryKind(8, kK)) {
    const Subject subject(Ones(shape));
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      subject.Check(CallOf(shape, {recipe}, x), Demand::kBounds);
    }
  }
}

// The zeros of X hide the weight's large blocks, so the small ones alone make up the result.
TEST(Accuracy, SmallBlocksBesideLargeOnesAreKept) {
  for (const Format format : {Format::kMxfp4, Format::kMxfp8}) {
    for (const int span : {4, 8, 12, 13, 14, 15, 16, 17, 18, 20, 28}) {
      Random random(span);
      TestWeight weight = RandomWeight(ShapeOf(format, 24, 128), Values::kFullRange, random);
      for (size_t i = 0; i < weight.scales.size(); ++i) weight.scales[i] = 127 + span * (i % 2);
      const Subject subject(weight);
      std::vector<float> x(size_t{64} * 128);
      for (size_t row = 0; row < 64; ++row) x[row * 128 + row / 32 * 64 + row % 32] = 1;
      subject.Check(CallOf(subject.spec().shape, subject.spec().activation, x), Demand::kEquality);
    }
  }
}

// Matrix-vector products in NVFP4 with float16 output, as in GPU MODE's nvfp4_gemv task. Its own
// inputs are never negative and leave every high nibble zero, so signed data follows.
void CheckGemv(int64_t n, int64_t k, int64_t l) {
  Random random(1111);
  const WeightShape shape = ShapeOf(Format::kNvfp4, n, k, l);
  const Bytes codes = {0, 1, 2, 3};
  const Bytes scales = {0x00, 0x38, 0x40};  // 0, 1 and 2
  const Subject task(TestWeight{.options = {.shape = shape},
                                .data = RandomBytes(l * n * k / 2, codes, random),
                                .scales = RandomBytes(l * n * k / 16, scales, random)});
  const CallPlan plan{.group_rows = std::vector<int32_t>(l > 1 ? l : 0, 1),
                      .values = Values::kFullRange,
                      .x_quantized = true,
                      .y_type = DType::kF16};
  Call call = RandomCall(task.spec(), plan, random);
  call.options.activation.input_scale = {{1.0F}};
  call.x = RandomBytes(l * k / 2, codes, random);
  call.x_scales = RandomBytes(l * k / 16, scales, random);
  task.Check(call, Demand::kOneInThousand);

  const Subject full_range(RandomWeight(shape, Values::kFullRange, random));
  full_range.Check(RandomCall(full_range.spec(), plan, random), Demand::kBounds);
}

TEST(Gemv, TestShapes) {
  for (const int64_t k : {256, 1536, 3072}) CheckGemv(128, k, 1);
  CheckGemv(256, 7168, 1);
  CheckGemv(2432, 4608, 2);
  CheckGemv(384, 7168, 2);
  for (const int64_t k : {512, 4096, 1536}) CheckGemv(512, k, 2);
}

TEST(Gemv, BenchmarkShapesOnAGpu) {
  if (Backends().back()->device().id == "cpu") GTEST_SKIP() << "there is no GPU";
  CheckGemv(7168, 16384, 1);
  CheckGemv(4096, 7168, 8);
  CheckGemv(7168, 2048, 4);
}

}  // namespace
}  // namespace blockgemm::test

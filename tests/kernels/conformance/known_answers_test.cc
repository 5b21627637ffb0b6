// Inputs of the kinds that have broken other GEMM libraries, with answers that are known
// without running anything. They check the reference as well as the back ends.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/formats/names.h"
#include "tests/kernels/conformance/harness.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

using testing::Each;
using testing::ElementsAre;

// The value that the format's Q keeps exactly in a constant row.
float Plain(Format format) { return InfoOf(format).element == Element::kE2M1 ? 6 : 7; }

Activation PlainQ(Format format) {
  if (format != Format::kNvfp4) return {DefaultRecipe(format)};
  return Must(ResolveWeightActivation(ShapeOf(format, 1, 1), false, {.input_scale = {{1.0F}}}));
}

Call PlainCall(const WeightShape& shape, int64_t m) {
  return CallOf(shape, PlainQ(shape.format), std::vector<float>(m * shape.k, Plain(shape.format)));
}

std::vector<double> PlainProduct(const TestWeight& weight, int64_t m) {
  return Subject(weight).Check(PlainCall(weight.options.shape, m), Demand::kEquality);
}

TEST(KnownAnswers, ConstantOperands) {
  EXPECT_THAT(PlainProduct(Ones(ShapeOf(Format::kMxfp4, 16, 96)), 1), Each(576));
  EXPECT_THAT(PlainProduct(Ones(ShapeOf(Format::kMxfp4, 16, 128)), 1), Each(768));
  EXPECT_THAT(PlainProduct(Ones(ShapeOf(Format::kMxfp4, 16, 288)), 1), Each(1728));
  EXPECT_THAT(PlainProduct(Ones(ShapeOf(Format::kMxfp4, 64, 768)), 32), Each(4608));
  EXPECT_THAT(PlainProduct(Ones(ShapeOf(Format::kNvfp4, 464, 464)), 3), Each(2784));
  EXPECT_THAT(PlainProduct(Ones(ShapeOf(Format::kFp8Block, 128, 1152)), 1), Each(8064));
}

TEST(KnownAnswers, OneRowAfterManyNanRows) {
  const WeightShape shape = ShapeOf(Format::kNvfp4, 128, 64);
  const Subject subject(Ones(shape));
  const Call nans = CallOf(shape, PlainQ(shape.format), std::vector<float>(128 * shape.k, NAN));
  const Call plain = PlainCall(shape, 1);
  for (const Trial& trial : subject.Trials(plain)) {
    trial.ExpectSameBits(nans, trial.Run(nans), Output(nans.m * shape.n, NAN), "NaN");
    trial.ExpectSameBits(plain, trial.Run(plain), Output(shape.n, 384), "384");
  }
}

TEST(KnownAnswers, NoRows) {
  const WeightShape shape = ShapeOf(Format::kFp8Block, 16, 128, 3);
  const Subject subject(Ones(shape));
  for (const int32_t m : {0, 3}) {
    Call call = PlainCall(shape, m);
    call.group_rows = {0, m, 0};
    EXPECT_EQ(subject.Check(call, Demand::kEquality), std::vector<double>(m * shape.n, 896));
  }
}

TEST(KnownAnswers, MoreRowsThanAGridDimensionHolds) {
  const WeightShape shape = ShapeOf(Format::kFp8Block, 16, 128);
  const Subject subject(Ones(shape));
  for (const int64_t m : {65536, 262141}) {
    const Call whole = PlainCall(shape, m);
    for (const Trial& trial : subject.Choices(whole)) {
      const Call call = whole.Slice(0, std::min(m, trial.backend->MaxRows(shape, whole.options)));
      trial.ExpectSameBits(call, trial.Run(call), Output(call.m * shape.n, 896), "896");
    }
  }
}

TEST(KnownAnswers, ZeroBlocksAndRows) {
  for (const WeightShape& shape : EveryKind(1, 256)) {
    const Subject subject(Ones(shape));
    std::vector<float> x(2 * shape.k);
    std::fill_n(&x[128], 128, Plain(shape.format));
    EXPECT_THAT(subject.Check(CallOf(shape, PlainQ(shape.format), x), Demand::kEquality),
                ElementsAre(128 * Plain(shape.format), 0));
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      if (recipe.source == ScaleSource::kGiven) continue;  // The others measure a largest of 0.
      const Call zeros = CallOf(shape, {recipe}, std::vector<float>(shape.k));
      EXPECT_THAT(subject.Check(zeros, Demand::kEquality), ElementsAre(0));
    }
  }
}

TEST(KnownAnswers, ADenseWeightThatIsAlmostAllZero) {
  for (const Format format : kFormats) {
    const WeightShape shape = ShapeOf(format, 256, 256);
    std::vector<float> w(shape.n * shape.k);
    w[0] = format == Format::kInt4 ? -7.5F : Plain(format);  // Whose nearest code is -8.
    const Subject subject(TestWeight{
        .options = {.shape = shape}, .dense_type = DType::kF32, .data = Dense(DType::kF32, w)});
    // NVFP4's measured global scale, 448, has no exact reciprocal.
    const Demand demand = format == Format::kNvfp4 ? Demand::kFrobenius : Demand::kEquality;
    const std::vector<double> y = subject.Check(PlainCall(shape, 1), demand);
    EXPECT_DOUBLE_EQ(y[0], (format == Format::kInt4 ? -8 : Plain(format)) * Plain(format));
    EXPECT_THAT(absl::MakeSpan(y).subspan(1), Each(0));
  }
}

TEST(KnownAnswers, EveryE8M0Scale) {
  TestWeight weight = Ones(ShapeOf(Format::kMxfp4, 255, 32));
  std::iota(weight.scales.begin(), weight.scales.end(), 0);
  const std::vector<double> y = PlainProduct(weight, 1);
  EXPECT_EQ(y[134], 24576);
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(y[byte], std::ldexp(192.0, byte - 127));
}

TEST(KnownAnswers, TiesAndScaleRules) {
  const WeightShape shape = ShapeOf(Format::kMxfp4, 1, 32);
  const Subject subject(Ones(shape));
  const auto sum = [&](std::vector<float> x, MxRule rule) {
    x.resize(shape.k);
    const Activation q = Must(ResolveCallActivation(subject.spec(), {.rule = rule}));
    return subject.Check(CallOf(shape, q, x), Demand::kEquality).front();
  };
  EXPECT_EQ(sum({6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5}, MxRule::kEven), 20);
  EXPECT_EQ(sum({7}, MxRule::kEven), 8);
  EXPECT_EQ(sum({7}, MxRule::kRceil), 8);
  EXPECT_EQ(sum({7}, MxRule::kFloor), 6);
}

TEST(KnownAnswers, GlobalScaleConventionsAndSegments) {
  TestWeight weight = Ones(ShapeOf(Format::kNvfp4, 32, 16));
  weight.options.global_scales = {{4.0F}, ScaleKind::kDivisor};
  EXPECT_THAT(PlainProduct(weight, 1), Each(24));
  weight.options.global_scales = {{4.0F}, ScaleKind::kMultiplier};
  EXPECT_THAT(PlainProduct(weight, 1), Each(384));

  weight.options.segment_rows = {16, 16};
  weight.options.global_scales = {{1.0F, 0.25F}};
  std::vector<double> halves(16, 96);
  halves.resize(32, 24);
  EXPECT_EQ(PlainProduct(weight, 1), halves);
}

TEST(KnownAnswers, OddColumnsAreHighNibbles) {
  const WeightShape shape = ShapeOf(Format::kMxfp4, 1, 32);
  TestWeight weight{.options = {.shape = shape}, .data = Bytes(16), .scales = {127}};
  weight.data[0] = 0x72;
  std::vector<float> x(shape.k);
  x[1] = 6;
  EXPECT_THAT(Subject(weight).Check(CallOf(shape, PlainQ(shape.format), x), Demand::kEquality),
              ElementsAre(36));
}

TEST(KnownAnswers, TheIdentityReturnsQOfX) {
  Random random(30);
  const Subject subject(Identity(Format::kMxfp4, 64));
  const Call call = RandomCall(subject.spec(), {.m = 300}, random);
  for (int64_t m = 1; m <= call.m; ++m) {
    const Call slice = call.Slice(0, m);
    ASSERT_EQ(subject.Check(slice, Demand::kOneTerm, {.poisons_scratch = false}),
              reference::DecodeActivations(slice.options, slice.RowsOf(0, m, nullptr), 64));
  }
}

// Each output is one quantized value of X, so one code that rounds the wrong way shows.
TEST(KnownAnswers, EveryQuantizerMatchesTheHostsBitForBit) {
  Random random(31);
  for (const Format format : kFormats) {
    const Subject subject(Identity(format, 296));
    for (const Recipe& recipe : LegalRecipes(format)) {
      for (const DType type : {DType::kBf16, DType::kF32}) {
        const CallPlan plan{
            .m = 40, .recipe = recipe, .values = Values::kFullRange, .x_type = type};
        subject.Check(RandomCall(subject.spec(), plan, random), Demand::kOneTerm);
      }
    }
  }
}

// MS-AMP's own tests: power-of-two scales, either FP8 type in either operand, and tiny shapes.
TEST(KnownAnswers, MsAmp) {
  Random random(32);
  for (const Element w_element : {Element::kE4M3, Element::kE5M2}) {
    for (const Element x_element : {Element::kE4M3, Element::kE5M2}) {
      const WeightShape shape{Format::kFp8Tensor, w_element, 1, 4, 2};
      const Subject ones(Ones(shape));
      const Activation q =
          Must(ResolveCallActivation(ones.spec(), {.element = x_element, .power_of_two = true}));
      Call call = CallOf(shape, q, std::vector<float>(6, 1), DType::kF32);
      call.options.c_type = DType::kF32;
      call.c = Dense(DType::kF32, std::vector<float>(12, 1));
      for (const float beta : {0.0F, 1.0F}) {
        call.options.beta = beta;
        EXPECT_EQ(ones.Check(call, Demand::kEquality, {.run = {.in_place = true}}),
                  std::vector<double>(12, 2 + beta));
      }
    }
  }

  // A 4 -> 8 layer, initialized as torch does, stays within 0.1 of the unquantized product.
  const WeightShape shape = ShapeOf(Format::kFp8Tensor, 8, 4);
  std::vector<float> w(32);
  std::vector<float> x(16);
  std::ranges::generate(w, [&] { return random.Uniform() - 0.5F; });
  std::ranges::generate(x, [&] { return random.Normal(); });
  const Subject layer(TestWeight{.options = {.shape = shape, .activation = {.power_of_two = true}},
                                 .dense_type = DType::kF32,
                                 .data = Dense(DType::kF32, w)});
  const std::vector<double> y =
      layer.Check(CallOf(shape, layer.spec().activation, x, DType::kF32), Demand::kBounds);
  for (size_t i = 0; i < y.size(); ++i) {
    EXPECT_NEAR(y[i], std::inner_product(&x[i / 8 * 4], &x[i / 8 * 4] + 4, &w[i % 8 * 4], 0.0),
                0.1);
  }
}

}  // namespace
}  // namespace blockgemm::test

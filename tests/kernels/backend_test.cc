// What the conformance suite leaves: opening a device, the CPU's own promises, and the bounds by
// which the suite judges.

#include "kernels/backend.h"

#include <gtest/gtest.h>

#include <cmath>

#include "hwy/targets.h"
#include "kernels/formats/quantize.h"
#include "kernels/reference/reference.h"
#include "kernels/tactics.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

// Float32 results of each tactic in turn.
std::vector<float> RunOnCpu(const WeightSource& source, const Call& call, int threads) {
  const auto backend = Must(OpenBackend("cpu", {.cpu_threads = threads}));
  const auto weight = Must(backend->Load(source, threads));
  std::vector<float> y;
  for (const Tactic& tactic : backend->Tactics(ProblemOf(*weight, {}, call.m))) {
    y.resize(y.size() + call.m * call.n);
    const Rows rows = call.RowsOf(0, call.m, &y[y.size() - call.m * call.n]);
    Must(backend->Run(*weight, tactic, call.Options(), {rows}, {}));
  }
  return y;
}

TEST(OpenBackend, ANamedDeviceIsNeverReplaced) {
  EXPECT_EQ(Must(OpenBackend("cpu"))->device().id, "cpu");
  EXPECT_TRUE(OpenBackend("auto").ok());
  EXPECT_THAT(OpenBackend("cuda:999").status(), IsError(absl::StatusCode::kNotFound, "cuda"));
  EXPECT_THAT(OpenBackend("hip:999").status(), IsError(absl::StatusCode::kNotFound, "hip:999"));
  for (const char* device : {"", "gpu", "cuda", "cuda:", "cuda:-1", "cuda:0x"}) {
    EXPECT_THAT(OpenBackend(device).status(), IsInvalid("auto, cpu, cuda:N")) << device;
  }
}

TEST(Cpu, BitsDoNotDependOnTheThreadCount) {
  Random random(1);
  const TestWeight weight =
      RandomWeight(ShapeOf(Format::kFp8Block, 300, 700), Values::kNormal, random);
  const auto source = Must(weight.Source());
  const Call call = RandomCall(source->spec(), {.m = 200}, random);
  const std::vector<float> alone = RunOnCpu(*source, call, 1);
  for (const int threads : {2, 7}) EXPECT_TRUE(RunOnCpu(*source, call, threads) == alone);
}

TEST(Cpu, EveryInstructionSetIsRight) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    Random random(2);
    for (const WeightShape& shape : EveryKind(70, 300)) {
      const TestWeight weight = RandomWeight(shape, Values::kFullRange, random);
      const auto source = Must(weight.Source());
      const Call call = RandomCall(source->spec(), {.m = 9}, random);
      const reference::Matrices matrices = Must(reference::Matrices::Read(*source));
      const reference::Product product(matrices, call.options, call.RowsOf(0, call.m, nullptr));
      const std::vector<float> y = RunOnCpu(*source, call, 1);
      for (int64_t i = 0; i < std::ssize(y); ++i) {
        ASSERT_TRUE(reference::Accepts(product.At(i / call.n % call.m, i % call.n),
                                       AccuracyClass::kPrecise, DType::kF32, y[i]))
            << hwy::TargetName(target);
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Cpu, TimesEveryRecipeOnAStack) {
  const auto backend = Must(OpenBackend("cpu"));
  const TestWeight ones = Ones(ShapeOf(Format::kNvfp4, 40, 100, 3));
  const auto weight = Must(backend->Load(*Must(ones.Source()), 1));
  for (const Recipe& recipe : LegalRecipes(Format::kNvfp4)) {
    const Problem problem = ProblemOf(*weight, recipe, 5, 2);
    EXPECT_TRUE(backend->Time(*weight, problem, backend->Tactics(problem).front()).ok());
  }
  const Problem huge = ProblemOf(*weight, {}, kMaxM);
  EXPECT_THAT(backend->Time(*weight, huge, backend->Tactics(huge).front()).status(),
              IsError(absl::StatusCode::kResourceExhausted, "at most"));
}

TEST(Cpu, AWeightTakesLittleMoreThanItsQuantizedBytes) {
  const auto backend = Must(OpenBackend("cpu"));
  for (const WeightShape& shape : EveryKind(2112, 7168)) {
    const QuantizedSizes sizes = Must(QuantizedBytes(shape));
    EXPECT_LE(backend->WeightBytes({.shape = shape}),
              (sizes.data_bytes + sizes.scale_bytes) * 21 / 20);
  }
}

TEST(Reference, GivesTheTermsOfTheBounds) {
  const WeightShape shape = ShapeOf(Format::kMxfp4, 1, 2);
  TestWeight weight = WeightOf(shape, [](int64_t, int64_t column) { return column == 0 ? 3 : -2; });
  weight.options.bias = {-10};
  const reference::Matrices matrices = Must(reference::Matrices::Read(*Must(weight.Source())));
  Call call = CallOf(shape, {}, {1, 4});
  call.options.alpha = -2;
  call.options.beta = 0.5;
  call.c = Dense(call.options.c_type, {6});
  const reference::Expected y =
      reference::Product(matrices, call.options, call.RowsOf(0, 1, nullptr)).At(0, 0);
  EXPECT_THAT(y, testing::FieldsAre(-2 * (3 - 8) - 10 + 3, 2 * (3 + 8), 2 * 4 * (3 + 2), 10 + 3));
}

TEST(Reference, AcceptsNothingPastTheBound) {
  const auto accepts = [](double value, float actual, DType type = DType::kF32,
                          AccuracyClass accuracy = AccuracyClass::kPrecise) {
    return reference::Accepts({.value = value, .abs_sum = 2048}, accuracy, type, actual);
  };
  EXPECT_TRUE(accepts(10, 11));
  EXPECT_FALSE(accepts(10, 11.001F));
  EXPECT_TRUE(accepts(10, 74, DType::kF32, AccuracyClass::kNarrow));
  EXPECT_FALSE(accepts(10, 75, DType::kF32, AccuracyClass::kNarrow));
  EXPECT_FALSE(accepts(10, NAN));
  EXPECT_FALSE(accepts(NAN, 0));
  EXPECT_TRUE(accepts(NAN, NAN));
  EXPECT_TRUE(accepts(70000, INFINITY, DType::kF16));
  EXPECT_FALSE(accepts(70000, -INFINITY, DType::kF16));
  EXPECT_FALSE(accepts(60000, INFINITY, DType::kF16));
}

}  // namespace
}  // namespace blockgemm::test

#include "kernels/activation.h"

#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "kernels/formats/names.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

WeightSpec SpecOf(Format format, const ActivationRequest& own = {}, bool batch_invariant = false) {
  return Must(ResolveWeightSpec(
      {.shape = ShapeOf(format, 8, 64, 2), .activation = own, .batch_invariant = batch_invariant}));
}

absl::StatusOr<Activation> Override(const WeightSpec& weight, std::string_view text) {
  return ResolveCallActivation(weight, Must(ParseActivation(text)));
}

std::string NameOfOverride(const WeightSpec& weight, std::string_view text) {
  return ToString(Must(Override(weight, text)).recipe);
}

TEST(Activation, Defaults) {
  std::vector<std::string> names;
  names.reserve(kFormats.size());
  for (const Format format : kFormats) names.push_back(ToString(SpecOf(format).activation.recipe));
  EXPECT_THAT(names, testing::ElementsAre("mxfp4:even", "nvfp4:row", "mxfp8:rceil", "fp8_block",
                                          "fp8_channel:row", "fp8_tensor:e4m3:call", "none"));
}

TEST(Activation, EveryLegalRecipeIsReachedByItsName) {
  for (const Format format : kFormats) {
    for (const Recipe& recipe : LegalRecipes(format)) {
      ActivationRequest request = Must(ParseActivation(ToString(recipe)));
      if (recipe.source == ScaleSource::kGiven) request.input_scale = {{2.0F}};
      EXPECT_EQ(SpecOf(format, request).activation.recipe, recipe) << ToString(recipe);
    }
  }
}

TEST(Activation, ACallInheritsWhatItLeavesOut) {
  const WeightSpec calibrated = SpecOf(Format::kNvfp4, {.input_scale = {{2, 3}}});
  EXPECT_EQ(Must(Override(calibrated, "")), calibrated.activation);
  EXPECT_EQ(Must(Override(calibrated, "nvfp4")), calibrated.activation);
  EXPECT_EQ(Must(Override(calibrated, "nvfp4:row")), Activation{DefaultRecipe(Format::kNvfp4)});
  EXPECT_EQ(Must(Override(calibrated, "none")), Activation{});

  EXPECT_EQ(NameOfOverride(SpecOf(Format::kMxfp4, {.rule = MxRule::kFloor}), "mxfp8"),
            "mxfp8:rceil");
  EXPECT_EQ(NameOfOverride(SpecOf(Format::kMxfp4, {.none = true}), ""), "none");
  EXPECT_EQ(NameOfOverride(SpecOf(Format::kMxfp4, {.none = true}), "mxfp4"), "mxfp4:even");
  EXPECT_EQ(
      NameOfOverride(SpecOf(Format::kFp8Tensor, {.input_scale = {{2.0F}}}), "fp8_tensor:pow2"),
      "fp8_tensor:e4m3:call:pow2");
  const WeightSpec ms_amp = SpecOf(Format::kFp8Tensor, {.power_of_two = true});
  EXPECT_EQ(ToString(Must(ResolveCallActivation(ms_amp, {.input_scale = {{2.0F}}})).recipe),
            "fp8_tensor:e4m3:given");
}

TEST(Activation, ErrorsSayWhatIsLegal) {
  const WeightSpec mxfp4 = SpecOf(Format::kMxfp4);
  const WeightSpec nvfp4 = SpecOf(Format::kNvfp4);
  EXPECT_THAT(Override(mxfp4, "nvfp4").status(), IsInvalid("nvfp4:row", "mxfp8:floor", "none"));
  EXPECT_THAT(Override(nvfp4, "nvfp4:floor").status(), IsInvalid("nvfp4:floor", "nvfp4:call"));
  EXPECT_THAT(Override(nvfp4, "nvfp4:given").status(), IsInvalid("input_scale: is missing"));
  EXPECT_THAT(ResolveCallActivation(mxfp4, {.input_scale = {{1.0F}}}).status(),
              IsInvalid("input_scale"));
  EXPECT_THAT(ResolveCallActivation(nvfp4, {.input_scale = {{1, 2}}}).status(),
              IsInvalid("takes one"));
  EXPECT_THAT(ResolveCallActivation(nvfp4, {.none = true, .input_scale = {{1.0F}}}).status(),
              IsInvalid("none", "input_scale"));
  EXPECT_THAT(
      ResolveCallActivation(nvfp4, {.source = ScaleSource::kRow, .input_scale = {{1.0F}}}).status(),
      IsInvalid("measured per row"));
  EXPECT_THAT(ResolveWeightActivation(nvfp4.shape, false, {.input_scale = {{1, 2, 3}}}).status(),
              IsInvalid("3 values", "2 matrices"));
  for (const float bad : {0.0F, -1.0F, NAN, INFINITY, 0x1p-113F, 0x1p119F}) {
    EXPECT_THAT(ResolveCallActivation(nvfp4, {.input_scale = {{bad}}}).status(),
                IsInvalid("input_scale[0]", "2^-112"));
  }
  EXPECT_THAT(ParseActivation("int8").status(), IsInvalid("int8", "mxfp4"));
  EXPECT_THAT(ParseActivation("mxfp4:even:floor").status(), IsInvalid("\"floor\""));
}

TEST(Activation, ABatchInvariantWeightRefusesPerCallScales) {
  EXPECT_THAT(Override(SpecOf(Format::kNvfp4, {}, true), "nvfp4:call").status(),
              IsInvalid("batch_invariant"));
  EXPECT_THAT(ResolveWeightActivation(ShapeOf(Format::kFp8Tensor, 1, 1), true, {}).status(),
              IsInvalid("batch_invariant", "input_scale"));
}

TEST(Activation, QuantizedX) {
  const auto resolve = [](Format weight, Format x, Element element, const GlobalScales& scale) {
    return ResolveQuantizedX(ShapeOf(weight, 1, 1), x, element, scale);
  };
  EXPECT_EQ(Must(resolve(Format::kNvfp4, Format::kNvfp4, Element::kE2M1, {})).input_scale,
            GlobalScales{{1.0F}});
  EXPECT_THAT(resolve(Format::kMxfp4, Format::kNvfp4, Element::kE2M1, {}).status(),
              IsInvalid("x.format", "mxfp4 or mxfp8"));
  EXPECT_THAT(resolve(Format::kMxfp8, Format::kMxfp8, Element::kE5M2, {}).status(),
              IsInvalid("x.element", "e4m3"));
  EXPECT_THAT(resolve(Format::kMxfp4, Format::kMxfp4, Element::kE2M1, {{2.0F}}).status(),
              IsInvalid("x.global_scale", "none"));
}

}  // namespace
}  // namespace blockgemm::test

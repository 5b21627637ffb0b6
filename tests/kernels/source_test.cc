#include "kernels/source.h"

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "kernels/formats/quantize.h"
#include "kernels/reference/reference.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

absl::StatusOr<reference::Matrices> Read(const TestWeight& weight) {
  const auto source = weight.Source();
  if (!source.ok()) return source.status();
  return reference::Matrices::Read(**source, 3);
}

// All that a digest of the weight would see.
Bytes Content(const TestWeight& weight) {
  Bytes content;
  Must(ForEachSlab(*Must(weight.Source()), 1, [&](const WeightSlab& slab, int) {
    content.insert(content.end(), slab.codes.begin(), slab.codes.end());
    content.insert(content.end(), slab.scales.begin(), slab.scales.end());
    return absl::OkStatus();
  }));
  return content;
}

TestWeight DenseOf(const WeightShape& shape, const std::vector<float>& values,
                   DType type = DType::kF32) {
  return {.options = {.shape = shape}, .dense_type = type, .data = Dense(type, values)};
}

TEST(Source, ADenseWeightStaysCloseInEveryFormatAndType) {
  Random random(1);
  for (const WeightShape& shape : EveryKind(130, 161, 2)) {
    // Slabs and matrices differ in size, so that a scale in the wrong place shows.
    std::vector<float> values = SmallIntegers(shape.l * shape.n * shape.k, random);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const int64_t row = i / shape.k;
      values[i] *= (row < shape.n ? 1.0F : 64.0F) * (row % shape.n < kSlabRows ? 1.0F : 4.0F);
    }
    const reference::Matrices weight = Must(Read(DenseOf(shape, values)));
    // Of the row's largest value. INT4's scale is rounded, which may clip that one a little.
    const double step = shape.format == Format::kInt4
                            ? 1 / 7.0
                            : std::ldexp(1.0, -InfoOf(shape.element).mantissa_bits);
    for (int64_t row = 0; row < shape.l * shape.n; ++row) {
      const auto original = absl::MakeConstSpan(values).subspan(row * shape.k, shape.k);
      const std::vector<double> decoded = weight.Row(row / shape.n, row % shape.n);
      for (int64_t i = 0; i < shape.k; ++i) {
        ASSERT_NEAR(decoded[i], original[i], LargestMagnitude(original) * step / 2);
      }
    }
    for (const DType type : {DType::kBf16, DType::kF16}) {
      EXPECT_TRUE(Content(DenseOf(shape, values, type)) == Content(DenseOf(shape, values)));
    }
  }
}

TEST(Source, GlobalScalesAreMeasuredPerMatrixAndSegment) {
  TestWeight weight = DenseOf(ShapeOf(Format::kNvfp4, 2, 1, 2), {21, -42, 0, 10.5});
  EXPECT_EQ(Must(Read(weight)).spec().global_scales,
            (GlobalScales{{64, 256}, ScaleKind::kDivisor}));
  weight.options.segment_rows = {1, 1};
  EXPECT_THAT(Must(Read(weight)).spec().global_scales.values,
              testing::ElementsAre(128, 64, 2688 * 0x1p100F, 256));
  weight.options.global_scales = {{0.5F}};
  EXPECT_EQ(Must(Read(weight)).spec().global_scales, (GlobalScales{{0.5, 0.5, 0.5, 0.5}}));
  EXPECT_EQ(Must(Read(DenseOf(ShapeOf(Format::kFp8Tensor, 1, 2), {1, -7}))).spec().global_scales,
            GlobalScales{{1.0F / 64}});
}

TEST(Source, PaddingIsNotContent) {
  Random random(2);
  const TestWeight plain =
      RandomWeight(ShapeOf(Format::kMxfp4, 160, 191, 2), Values::kFullRange, random);
  TestWeight other_nibble = plain;
  other_nibble.data.back() ^= 0xF0;
  for (const Layout scales : {Layout::kAiterScale, Layout::k128x4, Layout::k8x4}) {
    EXPECT_TRUE(Content(other_nibble.In({Layout::kAiterWeight, scales})) == Content(plain));
  }
}

TEST(Source, BadScalesAndCodesAreNamed) {
  const auto with_scale = [](Format format, int64_t n, int64_t k, int64_t index, uint8_t byte) {
    TestWeight weight = Ones(ShapeOf(format, n, k));
    weight.scales[index] = byte;
    return Read(weight).status();
  };
  EXPECT_THAT(with_scale(Format::kNvfp4, 2, 32, 3, 0x7F), IsInvalid("row 1, block 1", "nan"));
  EXPECT_THAT(with_scale(Format::kNvfp4, 2, 32, 2, 0xB8), IsInvalid("row 1, block 0", "-1"));
  EXPECT_THAT(with_scale(Format::kMxfp4, 200, 32, 150, 255), IsInvalid("row 150, block 0"));
  EXPECT_THAT(with_scale(Format::kFp8Block, 200, 200, 15, 0x7F),
              IsInvalid("row 128, block 1", "inf"));

  for (const WeightShape& shape : EveryKind(3, 300, 2)) {
    if (HasNibbles(shape.element)) continue;
    TestWeight weight = Ones(shape);
    weight.data.back() = shape.element == Element::kE5M2 ? 0xFC : 0x7F;
    EXPECT_THAT(Read(weight).status(), IsInvalid("matrix 1, row 2", "NaN or Inf"));
  }

  TestWeight huge = Ones(ShapeOf(Format::kMxfp4, 1, 64));
  huge.scales = {254, 254};
  EXPECT_TRUE(Read(huge).ok());
  huge.data.back() = 0x40;
  EXPECT_THAT(Read(huge).status(), IsInvalid("row 0, block 1", "past float32"));
}

TEST(Source, Int4TakesOnlyItsOwnGroups) {
  const auto check = [](Format format, const ScaleGroups& groups) {
    return CheckShape({format, InfoOf(format).element, 1, 8, 64, groups});
  };
  EXPECT_THAT(check(Format::kInt4, {.size = 48}), IsInvalid("48", "32, 64, 128"));
  EXPECT_THAT(check(Format::kInt4, {.scale_type = DType::kF32}), IsInvalid("float32"));
  EXPECT_THAT(check(Format::kMxfp4, {.zero_points = true}), IsInvalid("only int4"));

  TestWeight weight = Ones({Format::kInt4, Element::kUint4, 1, 2, 64, {32, DType::kF16, true}});
  weight.scales[3 * 3 + 2] = 16;
  EXPECT_THAT(Read(weight).status(), IsInvalid("row 1, block 1", "zero point"));
  weight.scales[3 + 1] = 0x7C;
  EXPECT_THAT(Read(weight).status(), IsInvalid("row 0, block 1", "inf"));
}

TEST(Source, TheEarliestBadDenseValueIsNamed) {
  for (const WeightShape& shape : EveryKind(1000, 40)) {
    std::vector<float> values(shape.n * shape.k, 1);
    values[300 * shape.k + 35] = -INFINITY;
    for (int64_t row = 301; row < shape.n; ++row) values[row * shape.k] = NAN;
    EXPECT_THAT(Read(DenseOf(shape, values)).status(), IsInvalid("row 300", "-inf at column 35"));
  }
  EXPECT_THAT(Read(DenseOf(ShapeOf(Format::kMxfp4, 1, 1), {FLT_MAX})).status(),
              IsInvalid("past float32"));
}

TEST(Source, SizesAreCheckedIn64Bits) {
  const auto check = [](int64_t n, int64_t k, int64_t l = 1) {
    return DenseBytes(ShapeOf(Format::kMxfp4, n, k, l), DType::kF32).status();
  };
  EXPECT_THAT(check(0, 32), IsInvalid("at least 1"));
  EXPECT_THAT(check(4, -32), IsInvalid("-32"));
  EXPECT_THAT(check(int64_t{1} << 59, 32), IsInvalid("overflows"));
  EXPECT_THAT(check(1, kMaxK + 1), IsError(absl::StatusCode::kResourceExhausted, "1048576"));
  EXPECT_TRUE(check(kMaxN, kMaxK, kMaxMatrices).ok());
  EXPECT_THAT(CheckShape({.format = static_cast<Format>(99), .n = 1, .k = 1}), IsInvalid("99"));
  EXPECT_THAT(CheckShape({Format::kMxfp8, Element::kE5M2, 1, 1, 1}), IsInvalid("e5m2", "use e4m3"));

  const QuantizedSizes sizes =
      Must(QuantizedBytes(ShapeOf(Format::kNvfp4, 130, 101, 3), {.scales = Layout::k128x4}));
  EXPECT_EQ(sizes.data_bytes, 3 * 130 * 51);
  EXPECT_EQ(sizes.scale_bytes, 3 * 256 * 8);

  TestWeight weight = Ones(ShapeOf(Format::kMxfp4, 4, 64));
  weight.scales.pop_back();
  EXPECT_THAT(weight.Source().status(), IsInvalid("scales: has 7 bytes", "take 8"));
  weight.dense_type = DType::kBf16;
  EXPECT_THAT(weight.Source().status(), IsInvalid("data: has 128 bytes", "take 512"));
}

TEST(Source, BadOptionsAreNamed) {
  const auto check = [](WeightOptions options, Format format = Format::kNvfp4) {
    options.shape = ShapeOf(format, 4, 16, 2);
    return ResolveWeightSpec(options).status();
  };
  EXPECT_THAT(check({.segment_rows = {1, 2}}), IsInvalid("segment_rows", "n = 4"));
  EXPECT_THAT(check({.segment_rows = {5, -1}}), IsInvalid("positive"));
  EXPECT_THAT(check({.segment_rows = {INT64_MAX, INT64_MAX, 6}}), IsInvalid("segment_rows"));
  EXPECT_THAT(check({.segment_rows = {2, 2}, .global_scales = {{1, 2}}}), IsInvalid("one, or 4"));
  EXPECT_THAT(check({.global_scales = {{1, 0}}}), IsInvalid("global_scale[1]", "2^118"));
  EXPECT_THAT(check({.global_scales = {{1.0F}}}, Format::kMxfp4), IsInvalid("mxfp4 has no global"));
  EXPECT_THAT(check({.bias = {1, 2, 3, 4}}), IsInvalid("bias", "= 8"));
  EXPECT_THAT(check({.bias = {0, 0, 0, 0, 0, NAN, 0, 0}}), IsInvalid("bias[5]"));
}

}  // namespace
}  // namespace blockgemm::test

// Codecs against tables built from the formats' definitions, recipes against published examples,
// and layouts.

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <set>
#include <string>

#include "absl/strings/escaping.h"
#include "kernels/activation.h"
#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

// The magnitudes of codes 0 to count - 1, by the textbook formula.
std::vector<double> Table(int mantissa_bits, int bias, int count) {
  std::vector<double> table(count);
  for (int code = 0; code < count; ++code) {
    const int field = code >> mantissa_bits;
    const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
    table[code] =
        field == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, field - bias);
  }
  return table;
}

// Checks every code, every midpoint and the floats next to it, with both signs.
void ExpectCodec(const std::vector<double>& table, int sign_bit,
                 const std::function<int(float)>& encode, const std::function<float(int)>& decode) {
  for (int code = 0; code < std::ssize(table); ++code) {
    for (const int sign : {0, sign_bit}) {
      const float unit = sign == 0 ? 1 : -1;
      const float value = unit * static_cast<float>(table[code]);
      ASSERT_EQ(BitsOf(decode(sign | code)), BitsOf(value)) << code;
      ASSERT_EQ(encode(value), sign | code);
      if (code == 0) continue;
      const float midpoint = unit * static_cast<float>((table[code - 1] + table[code]) / 2);
      ASSERT_EQ(encode(midpoint), sign | (code - code % 2));
      ASSERT_EQ(encode(std::nextafter(midpoint, 0.0F)), sign | (code - 1));
      ASSERT_EQ(encode(std::nextafter(midpoint, unit * INFINITY)), sign | code);
    }
  }
}

void ExpectElement(Element element, const std::vector<double>& table, int sign_bit) {
  ExpectCodec(
      table, sign_bit, [=](float value) { return Encode(element, value); },
      [=](int code) { return Decode(element, code); });
  EXPECT_EQ(InfoOf(element).max, table.back());
  for (const float large : {1.2F * InfoOf(element).max, 3e38F, INFINITY}) {
    EXPECT_EQ(Encode(element, large), table.size() - 1);
    EXPECT_EQ(Encode(element, -large), sign_bit + table.size() - 1);
  }
  EXPECT_EQ(Encode(element, -1e-45F), sign_bit);
  for (int code = static_cast<int>(table.size()); code < sign_bit; ++code) {
    EXPECT_TRUE(std::isnan(Decode(element, code)) && std::isnan(Decode(element, sign_bit | code)));
  }
}

TEST(Codec, E2M1) { ExpectElement(Element::kE2M1, {0, 0.5, 1, 1.5, 2, 3, 4, 6}, 0x8); }
TEST(Codec, E4M3) { ExpectElement(Element::kE4M3, Table(3, 7, 0x7F), 0x80); }
TEST(Codec, E5M2) { ExpectElement(Element::kE5M2, Table(2, 15, 0x7C), 0x80); }

TEST(Codec, Float16) {
  ExpectCodec(Table(10, 15, 0x7C00), 0x8000, EncodeF16, DecodeF16);
  EXPECT_EQ(EncodeF16(65519.99F), 0x7BFF);
  EXPECT_EQ(EncodeF16(65520), 0x7C00);
  EXPECT_EQ(DecodeF16(EncodeF16(-INFINITY)), -INFINITY);
  EXPECT_TRUE(std::isnan(DecodeF16(EncodeF16(NAN))));
}

TEST(Codec, Bfloat16) {
  ExpectCodec(Table(7, 127, 0x7F80), 0x8000, EncodeBf16, DecodeBf16);
  EXPECT_EQ(EncodeBf16(3.4e38F), 0x7F80);
  // A NaN whose payload lies wholly in the dropped bits must not become Inf.
  EXPECT_TRUE(std::isnan(DecodeBf16(EncodeBf16(FloatFromBits(kInfinityBits + 1)))));
}

TEST(Codec, E8M0) {
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(DecodeE8M0(byte), std::ldexp(1.0, byte - 127));
  EXPECT_TRUE(std::isnan(DecodeE8M0(255)));
}

// The scale's bytes, a space and the codes, in hexadecimal.
std::string Quantized(Format format, const ActivationRequest& request, float first) {
  const Activation q = Must(ResolveWeightActivation(ShapeOf(format, 1, 8), false, request));
  const std::vector<float> row = {first, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -0.125};
  Bytes codes(CodeBytesPerRow(q.recipe.element, 8));
  Bytes scales(ScaleBytesPerRow(format, 8));
  QuantizeActivationRow(WithGivenScale(q, DType::kF32, row.data(), 1, 8), 0, row, codes.data(),
                        scales.data());
  const auto hex = [](const Bytes& bytes) {
    return absl::BytesToHexString(std::string(bytes.begin(), bytes.end()));
  };
  return hex(scales) + " " + hex(codes);
}

TEST(Recipes, WorkedExamples) {
  EXPECT_EQ(Quantized(Format::kMxfp4, {}, 5), "7f 06224c86");
  EXPECT_EQ(Quantized(Format::kMxfp4, {}, 6.5), "7f 07224c86");
  EXPECT_EQ(Quantized(Format::kMxfp4, {.rule = MxRule::kRceil}, 6.5), "80 05112a84");
  EXPECT_EQ(Quantized(Format::kMxfp4, {}, 7), "80 06112a84");
  EXPECT_EQ(Quantized(Format::kMxfp4, {.rule = MxRule::kFloor}, 7), "7f 07224c86");
  EXPECT_EQ(Quantized(Format::kNvfp4, {.input_scale = {{256.0F}, ScaleKind::kDivisor}}, 5),
            "75 17325c86");
  EXPECT_EQ(Quantized(Format::kFp8Block, {}, 5), "6edb363c 7e5b686ef2767ad3");
  EXPECT_EQ(Quantized(Format::kFp8Channel, {}, 5), "6edb363c 7e5b686ef2767ad3");
  EXPECT_EQ(Quantized(Format::kFp8Block, {.power_of_two = true}, 5), "0000803c 7a58646aee7276d0");
  EXPECT_EQ(Quantized(Format::kFp8Tensor, {.power_of_two = true}, 5), " 7a58646aee7276d0");
}

TEST(Recipes, MxScalesFollowTheirDefinitionsForEveryBfloat16) {
  for (const Format format : {Format::kMxfp4, Format::kMxfp8}) {
    Recipe recipe = DefaultRecipe(format);
    const ElementInfo grid = InfoOf(recipe.element);
    for (uint16_t bits = 0; bits < 0x7F80; ++bits) {
      const float largest = DecodeBf16(bits);
      const auto expect = [&](MxRule rule, double exponent) {
        recipe.rule = rule;
        ASSERT_EQ(MxScaleByte(recipe, largest), std::max(exponent + 127, 0.0)) << largest;
      };
      const double half_step = std::exp2(std::logb(largest) - grid.mantissa_bits - 1);
      expect(MxRule::kFloor, std::logb(largest) - grid.max_exponent);
      expect(MxRule::kEven, std::logb(largest + half_step) - grid.max_exponent);
      expect(MxRule::kRceil, std::ceil(std::log2(double{largest} / grid.max)));
    }
  }
}

TEST(Recipes, AnFp8BlockScaleIsAnExactQuotientForEveryMantissa) {
  const Recipe recipe = DefaultRecipe(Format::kFp8Block);
  for (const float binade : {0x1p-13F, 1.0F, 0x1p127F}) {
    for (uint32_t mantissa = 0; mantissa < 1U << 23; ++mantissa) {
      const float largest = FloatFromBits(BitsOf(binade) | mantissa);
      ASSERT_EQ(ScaleOfBlock(recipe, {}, largest).decode, largest / 448.0F) << largest;
    }
  }
}

TEST(Recipes, MeasuredScalesAreExactQuotientsForEveryMantissa) {
  const Recipe nvfp4 = DefaultRecipe(Format::kNvfp4);
  Recipe e5m2 = DefaultRecipe(Format::kFp8Tensor);
  e5m2.element = Element::kE5M2;
  for (const float binade : {0x1p-100F, 0x1p127F}) {
    for (uint32_t mantissa = 0; mantissa < 1U << 23; ++mantissa) {
      const float largest = FloatFromBits(BitsOf(binade) | mantissa);
      ASSERT_EQ(MeasuredScale(nvfp4, largest).encode, 2688.0F / largest) << largest;
      ASSERT_EQ(MeasuredScale(e5m2, largest).decode, largest / 57344.0F) << largest;
    }
  }
}

TEST(Recipes, MeasuredScales) {
  Recipe ms_amp = DefaultRecipe(Format::kFp8Tensor);
  ms_amp.power_of_two = true;
  EXPECT_EQ(MeasuredScale(ms_amp, 10).encode, 32);
  EXPECT_EQ(MeasuredScale(ms_amp, 10000).encode, 1.0F / 32);
  EXPECT_EQ(MeasuredScale(DefaultRecipe(Format::kNvfp4), 10.5F).encode, 256);
  EXPECT_EQ(MeasuredScale(DefaultRecipe(Format::kNvfp4), 0).encode, 2688 * 0x1p100F);
  EXPECT_EQ(MeasuredScale(DefaultRecipe(Format::kFp8Tensor), 7).decode, 1.0F / 64);
  EXPECT_EQ(MeasuredScale(DefaultRecipe(Format::kFp8Channel), 0).decode, 1.0F / (448 * 512));
}

TEST(Layouts, OffsetsArePublishedAndDistinct) {
  const std::vector<std::pair<std::string, int64_t>> offsets = {
      {"row_major", 10605},   {"column_major", 11685}, {"aiter_weight", 10845},
      {"aiter_scale", 11606}, {"mfma16", 11606},       {"mfma32", 11670},
      {"128x4", 13909},       {"8x4", 10613},          {"trtllm_weight", 10861},
      {"trtllm_scale", 13973}};
  for (const auto& [name, offset] : offsets) {
    const Layout layout = Must(Parse<Layout>("layout", name));
    const StoredMatrix matrix = Must(
        name.ends_with("weight") ? StoredMatrix::OfCodes("", layout, Element::kE2M1, 256, 128)
                                 : StoredMatrix::OfScales("", layout, Format::kNvfp4, 256, 1024));
    EXPECT_EQ(matrix.ByteOffset(165, 45), offset) << name;
    std::set<int64_t> seen;
    for (int64_t i = 0; i < matrix.bytes(); ++i) seen.insert(matrix.ByteOffset(i / 64, i % 64));
    EXPECT_EQ(std::ssize(seen), 256 * 64) << name;
    EXPECT_EQ(*seen.rbegin(), 256 * 64 - 1) << name;
  }
}

TEST(Layouts, RefuseWhatTheyCannotHold) {
  EXPECT_THAT(StoredMatrix::OfCodes("f", Layout::k128x4, Element::kE2M1, 128, 128).status(),
              IsInvalid("f: 128x4", "row_major, aiter_weight, trtllm_weight"));
  EXPECT_THAT(StoredMatrix::OfScales("f", Layout::k128x4, Format::kFp8Block, 1, 128).status(),
              IsInvalid("fp8_block", "row_major, column_major"));
  EXPECT_THAT(StoredMatrix::OfCodes("f", Layout::kAiterWeight, Element::kE2M1, 17, 64).status(),
              IsInvalid("multiple of 16 rows", "17"));
  EXPECT_THAT(StoredMatrix::OfScales("f", Layout::kMfma32, Format::kMxfp4, 32, 96).status(),
              IsInvalid("multiple of 8"));
  for (const int64_t rows : {int64_t{-1}, int64_t{1} << 59}) {
    EXPECT_THAT(StoredMatrix::OfCodes("f", Layout::kRowMajor, Element::kE2M1, rows, 32).status(),
                IsInvalid("overflows"));
  }
}

TEST(Names, ParseBackAndListThemselves) {
  for (const Format format : kFormats) EXPECT_EQ(Must(Parse<Format>("", NameOf(format))), format);
  EXPECT_EQ(NameOf(Format::kFp8Channel), "fp8_channel");
  EXPECT_EQ(NameOf(DType::kF16), "float16");
  EXPECT_THAT(Parse<MxRule>("rule", "ceil").status(),
              IsInvalid("rule: \"ceil\"", "even, floor, rceil"));
}

}  // namespace
}  // namespace blockgemm::test

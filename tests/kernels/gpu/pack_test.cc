#include "kernels/gpu/layout/pack.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/formats/codec.h"
#include "kernels/gpu/load/row_packer.h"
#include "kernels/gpu/load/staging.h"
#include "kernels/reference/reference.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

// One slab of a weight, as the kernel would pack it.
struct PackedSlab {
  PackedSlab(const WeightSpec& spec, const WeightSlab& slab, gpu::Packing packing) {
    const gpu::PackedOffsets offsets(spec);
    std::vector<uint8_t> staging(gpu::StagingOffsets(spec.shape, slab.rows, 0).total);
    std::vector<uint8_t> weight(offsets.total, 0xFF);
    const gpu::PackParams params =
        StageForPacking(spec, slab, packing, staging.data(), weight.data());
    for (int row = 0; row < params.padded_rows(); ++row) {
      const gpu::RowPacker packer(params, row);
      uint32_t top = 0;
      for (int run = 0; run < packer.runs(); ++run) top = std::max(top, packer.ExponentField(run));
      for (int run = 0; run < packer.runs(); ++run) packer.Pack(run, top);
    }
    const int64_t count = int64_t{params.padded_rows() / gpu::kBlockRows} * params.slab.k_tiles;
    blocks.assign(params.blocks, params.blocks + count * params.layout.bytes());
    multipliers.assign(params.multipliers, params.multipliers + slab.rows);
    wide_scales = *params.wide_scales != 0;
  }

  std::vector<uint8_t> blocks;
  std::vector<float> multipliers;
  bool wide_scales;
};

// One value of a packed slab, found by the drawing in packed_layout.h and not by its functions.
double Unpack(const WeightShape& shape, const PackedSlab& slab, int64_t row, int64_t k) {
  const bool nibbles = shape.element == Element::kE2M1;
  const FormatInfo format = InfoOf(shape.format);
  const bool float_scale = shape.format == Format::kFp8Block;
  const int64_t row_scales = format.block_k == 0 || float_scale ? 0 : 32 / format.block_k;
  const int64_t code_bytes = nibbles ? 4096 : 8192;
  const int64_t block_bytes = code_bytes + 256 * row_scales + (float_scale ? 128 : 0);
  const uint8_t* block = &slab.blocks[(row / 64 * ((shape.k + 127) / 128) + k / 128) * block_bytes];

  const int64_t warp = row % 64 / 16;
  const int64_t lane = row % 16 / 2 * 4 + k % 128 / 32;
  const int64_t own = k % 32;
  const uint8_t* codes = block + warp * code_bytes / 4 + lane * 16;
  const int64_t unit = own % 8 / 4 * 4 + own / 8;
  const int64_t g = lane / 4;
  const uint8_t code =
      nibbles ? CodeAt(Element::kE2M1, codes + row % 2 * 512, own)
      : row_scales == 0
          ? block[((warp * 2 + row % 2) * 8 + g) * 128 + (unit ^ g) * 16 + lane % 4 * 4 + own % 4]
          : codes[unit / 2 * 512 + (unit % 2 * 2 + row % 2) * 4 + own % 4];

  double scale = float_scale ? ScaleAt(ScaleType::kF32, block + code_bytes, 0) : 1;
  if (row_scales > 0) {
    const int byte =
        block[code_bytes + ((warp * 32 + lane) * 2 + row % 2) * row_scales + own / format.block_k];
    scale = row_scales == 1 ? std::ldexp(1, -byte) : std::ldexp(8 + byte % 8, byte / 8 - 12);
  }
  return Decode(shape.element, code) * scale *
         (row < std::ssize(slab.multipliers) ? slab.multipliers[row] : 1);
}

PackedSlab PackOneSlab(const TestWeight& weight, gpu::Packing packing) {
  const auto source = Must(weight.Source());
  WeightSlab slab{.rows = weight.options.shape.n};
  Must(source->Read(slab));
  return {source->spec(), slab, packing};
}

TEST(Pack, KeepsEveryValueAndPadsWithZeros) {
  Random random(1);
  for (const WeightShape& shape : EveryKind(131, 275, 2)) {
    if (shape.format == Format::kInt4) continue;  // Its scales are rounded; see int4_test.cc.
    for (const Values values : {Values::kNormal, Values::kFullRange, Values::kWide}) {
      const TestWeight weight = RandomWeight(shape, values, random);
      const auto source = Must(weight.Source());
      const auto truth = Must(reference::Matrices::Read(*source));
      int wrong = 0;
      Must(ForEachSlab(*source, 1, [&](const WeightSlab& slab, int) {
        const PackedSlab packed(source->spec(), slab, gpu::PackingOf(InfoOf(shape)));
        for (int64_t row = 0; row < CeilDiv<int64_t>(slab.rows, 64) * 64; ++row) {
          std::vector<double> expected;
          if (row < slab.rows) expected = truth.Row(slab.matrix, slab.first_row + row);
          expected.resize(384);
          for (int64_t k = 0; k < std::ssize(expected); ++k) {
            // A global divisor is rounded once, into a multiplier.
            wrong += !(std::abs(Unpack(shape, packed, row, k) - expected[k]) <=
                       std::abs(expected[k]) * 0x1p-24);
          }
        }
        return absl::OkStatus();
      }));
      EXPECT_EQ(wrong, 0) << "format " << static_cast<int>(shape.format);
    }
  }
}

TEST(Pack, SpreadingMovesOnlyTheBitsOfCodesAndAsDrawn) {
  constexpr std::array<int, 16> kPlaceOfBit = {6, 7, 8, 15, 3,  4,  5,  12,
                                               0, 1, 2, 9,  13, 14, 10, 11};
  Random random(2);
  for (const gpu::Packing spread : {gpu::Packing::kSpreadMxfp4, gpu::Packing::kSpreadNvfp4}) {
    const Format format = spread == gpu::Packing::kSpreadMxfp4 ? Format::kMxfp4 : Format::kNvfp4;
    const TestWeight weight = RandomWeight(ShapeOf(format, 64, 128), Values::kFullRange, random);
    std::vector<uint8_t> expected = PackOneSlab(weight, gpu::Blocked(spread)).blocks;
    for (int byte = 0; byte < 4096; byte += 2) {
      const int nibbles = expected[byte] | expected[byte + 1] << 8;
      int moved = 0;
      for (int bit = 0; bit < 16; ++bit) moved |= (nibbles >> bit & 1) << kPlaceOfBit[bit];
      expected[byte] = static_cast<uint8_t>(moved);
      expected[byte + 1] = static_cast<uint8_t>(moved >> 8);
    }
    EXPECT_EQ(PackOneSlab(weight, spread).blocks, expected);
  }
}

TEST(Pack, LiftingMovesOnlySignsAndAsDrawn) {
  constexpr std::array<int, 8> kPlaceOfSign = {7, 15, 23, 31, 3, 11, 19, 27};
  Random random(3);
  const TestWeight weight =
      RandomWeight(ShapeOf(Format::kMxfp4, 64, 128), Values::kFullRange, random);
  const std::vector<uint8_t> nibbles = PackOneSlab(weight, gpu::Packing::kMxfp4).blocks;
  std::vector<uint8_t> expected = nibbles;
  for (int byte = 0; byte < 4096; ++byte) expected[byte] &= 0x77;
  for (int code = 0; code < 8192; ++code) {
    const int sign = nibbles[code / 2] >> (code % 2 * 4 + 3) & 1;
    const int place = code / 8 * 32 + kPlaceOfSign[code % 8];
    expected[place / 8] |= sign << place % 8;
  }
  EXPECT_EQ(PackOneSlab(weight, gpu::Packing::kLiftedMxfp4).blocks, expected);
}

TEST(Pack, ARowIsWideOnlyPastWhatE4M3HoldsAndZeroBlocksDoNotCount) {
  TestWeight weight = WeightOf(ShapeOf(Format::kMxfp4, 1, 128),
                               [](int64_t, int64_t k) { return k < 64 ? 1.0F : 0.0F; });
  for (const gpu::Packing packing : {gpu::Packing::kMxfp4, gpu::Packing::kLiftedMxfp4}) {
    weight.scales = {130, 119, 0, 250};
    EXPECT_FALSE(PackOneSlab(weight, packing).wide_scales);
    weight.scales[1] = 118;
    EXPECT_TRUE(PackOneSlab(weight, packing).wide_scales);
  }
}

}  // namespace
}  // namespace blockgemm::test

// Decoders: from a lane's share of a packed block to tensor-core operands. All but INT4's are
// exact.
//
// Widening drops a code's bits onto the low exponent and high mantissa bits of a bf16. That reads
// as the code's value times a fixed, tiny power of two, subnormal codes included. One packed
// multiply then applies the block scale and takes the power of two out again.
#pragma once

#include "kernels/formats/int4.h"
#include "kernels/gpu/steps/params.h"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {

BLOCKGEMM_DEVICE void Spread(const uint4& vector, uint32_t* words) {
  words[0] = vector.x;
  words[1] = vector.y;
  words[2] = vector.z;
  words[3] = vector.w;
}

// A lane's 32 values of two rows, with their scales.
template <Packing kPacking>
struct Fragment {
  static constexpr BlockLayout kLayout = LayoutOf(kPacking);
  static constexpr int kPieces = kLayout.row_words / 2;
  static constexpr int kRowScales = kLayout.row_scales;
  static constexpr bool kFloatScale = kLayout.float_scale;
  static constexpr bool kSwizzled = kLayout.swizzled;
  static constexpr bool kZeroPoints = kPacking == Packing::kAsymmetricInt4;

  uint32_t words[kPieces * 4];
  uint32_t scales;
  uint32_t zero_points;

  // Where this lane's bytes start within any block.
  struct Place {
    uint32_t codes;
    uint32_t scales;
    uint32_t zero_points;
  };

  BLOCKGEMM_DEVICE static Place PlaceIn(const MultiplyParams& params, uint32_t warp) {
    const BlockLayout block = LayoutIn<kPacking>(params);
    const uint32_t lane = MmaLane();
    const uint32_t unit = kSwizzled ? lane / 4 * 8 + (lane % 4 ^ lane / 4) : lane;
    const uint32_t codes = warp * block.warp_code_bytes() + unit * 16;
    if constexpr (IsInt4(kPacking)) {
      const int group = block.GroupIndex(warp, lane);
      return {codes, static_cast<uint32_t>(block.GroupScaleOffset(group)),
              static_cast<uint32_t>(block.ZeroPointOffset(group))};
    }
    return {codes, block.code_bytes() + (warp * kLanes + lane) * 2 * kRowScales};
  }

  // `load` fetches 16 bytes.
  template <typename Load>
  BLOCKGEMM_DEVICE void Read(const uint8_t* block, const Place& place, Load load) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 vector =
          kSwizzled ? load(block + (place.codes ^ piece % 2 * 64) + piece / 2 * 8 * kTileK)
                    : load(block + place.codes + piece * kLanes * 16);
      Spread(vector, words + piece * 4);
    }
    ReadScales(block, place);
  }

  BLOCKGEMM_DEVICE void ReadScales(const uint8_t* block, const Place& place) {
    if constexpr (kRowScales == 1) {
      scales = *reinterpret_cast<const uint16_t*>(block + place.scales);
    } else if constexpr (kRowScales == 2 || kFloatScale || IsInt4(kPacking)) {
      scales = *reinterpret_cast<const uint32_t*>(block + place.scales);
    }
    if constexpr (kZeroPoints) {
      zero_points = *reinterpret_cast<const uint16_t*>(block + place.zero_points);
    }
  }

  BLOCKGEMM_DEVICE uint32_t Word(int row, int word) const {
    return words[LayoutOf(kPacking).WordIndex(row, word)];
  }
  BLOCKGEMM_DEVICE uint32_t ScaleByte(int index) const {
    return Permute(scales, 0, 0x4440 + index);
  }
  BLOCKGEMM_DEVICE float FloatScale() const { return FloatFromBits(scales); }
};

BLOCKGEMM_DEVICE constexpr uint32_t InBothHalves(uint32_t bits) { return bits * 0x00010001; }

BLOCKGEMM_DEVICE constexpr uint32_t PowerOfTwoBf16x2(int exponent) {
  return InBothHalves((exponent + 127) << 7);
}

// Four drops as E8M0 scales of at most 1. Those past its range become its least, 2^-127.
BLOCKGEMM_DEVICE uint32_t DropsToE8M0(uint32_t drops) {
  return ~drops & (~drops >> 7 & 0x01010101) * 0x7F;
}

// Nibbles i and i + 4, times 2^-126. The multiply copies a nibble to two places at once: one puts
// its magnitude on bits 8 to 6, the other its sign on bit 15.
BLOCKGEMM_DEVICE uint32_t WidenE2M1(uint32_t word, int i) {
  const int shift = i % 2 * 4;
  const uint32_t nibbles = (word >> (i / 2 * 8)) & InBothHalves(0xF << shift);
  return (nibbles * (0x1040 >> shift)) & InBothHalves(0x81C0);
}

// The same from a spread word, in 9 instructions for all four where nibbles take 13. The last
// code's bits lie scattered, and one multiply moves them by three distances.
BLOCKGEMM_DEVICE uint32_t WidenSpreadE2M1(uint32_t word, int i) {
  const uint32_t placed = i < 3 ? word << (3 * i) : (word >> 10 & InBothHalves(0x1B)) * 0x4108;
  return placed & InBothHalves(0x81C0);
}

// The signs of a lifted word's codes 4i to 4i + 3, as E4M3 bytes have them.
BLOCKGEMM_DEVICE uint32_t LiftedSigns(uint32_t word, int i) { return word << (4 * i) & 0x80808080; }

// As WidenE2M1, from a lifted word. The permute also leaves a sign on bit 7, under the magnitude.
BLOCKGEMM_DEVICE uint32_t WidenLiftedE2M1(uint32_t word, int i) {
  const uint32_t signs = Permute(LiftedSigns(word, 0), LiftedSigns(word, 1), 0x4400 + i * 0x1111);
  const uint32_t placed = i < 2 ? word << (6 - 4 * i) : word >> (4 * i - 6);
  return SelectBits(InBothHalves(0x01C0), placed, signs);
}

// Byte i of each word, sign-extended and shifted up to bf16's mantissa.
BLOCKGEMM_DEVICE uint32_t WidenFp8(uint32_t low, uint32_t high, int i, int mantissa_bits) {
  const int shift = 7 - mantissa_bits;
  return (Permute(low, high, 0xC480 + i * 0x1111) << shift) & InBothHalves(0x8000 | 0x7F << shift);
}

// Bf16(fragment, row, j, i) and E4M3(fragment, row, j, i) give word i of chunk j, in the order of
// operands.cuh. A sum of such operands is to be multiplied by the decoder's gain.
template <Packing kPacking>
struct Decoder {
  static_assert(kPacking == Packing::kFp8 || kPacking == Packing::kFp8Block);
  static constexpr float kBf16Gain = 1.0F;
  static constexpr float kE4M3Gain = 1.0F;

  Element element;

  BLOCKGEMM_DEVICE uint32_t Bf16(const Fragment<kPacking>& fragment, int row, int j, int i) const {
    const bool e5m2 = kPacking == Packing::kFp8 && element == Element::kE5M2;
    return MultiplyBf16x2(
        WidenFp8(fragment.Word(row, 2 * j), fragment.Word(row, 2 * j + 1), i, e5m2 ? 2 : 3),
        PowerOfTwoBf16x2(e5m2 ? 112 : 120));
  }
};

template <>
struct Decoder<Packing::kMxfp8> {
  static constexpr float kBf16Gain = 1.0F;

  Element element;

  BLOCKGEMM_DEVICE uint32_t Bf16(const Fragment<Packing::kMxfp8>& fragment, int row, int j,
                                 int i) const {
    return MultiplyBf16x2(WidenFp8(fragment.Word(row, 2 * j), fragment.Word(row, 2 * j + 1), i, 3),
                          PowerOfTwoBf16x2(120) - fragment.ScaleByte(row) * InBothHalves(1 << 7));
  }
};

template <Packing kPacking>
BLOCKGEMM_DEVICE uint32_t WidenFp4(const Fragment<kPacking>& fragment, int row, int j, int i) {
  const uint32_t word = fragment.Word(row, j);
  if constexpr (kPacking == Packing::kLiftedMxfp4) return WidenLiftedE2M1(word, i);
  return IsSpread(kPacking) ? WidenSpreadE2M1(word, i) : WidenE2M1(word, i);
}

template <Packing kPacking>
requires(Blocked(kPacking) == Packing::kMxfp4) struct Decoder<kPacking> {
  static constexpr float kBf16Gain = 1.0F;
  static constexpr float kE4M3Gain = 1.0F / 64;

  Element element;

  BLOCKGEMM_DEVICE uint32_t Bf16(const Fragment<kPacking>& fragment, int row, int j, int i) const {
    return MultiplyBf16x2(WidenFp4(fragment, row, j, i),
                          PowerOfTwoBf16x2(126) - fragment.ScaleByte(row) * InBothHalves(1 << 7));
  }

  // Folds the block scale in: the eight magnitudes, times 2^(6 - drop), form a table of E4M3 bytes
  // that the codes index through one byte permute.
  BLOCKGEMM_DEVICE uint32_t E4M3(const Fragment<Packing::kLiftedMxfp4>& fragment, int row, int j,
                                 int i) const {
    const uint32_t drop = fragment.ScaleByte(row);
    const uint32_t low = 0x6C686000 - drop * 0x08080800;
    const uint32_t high = 0x7C787470 - drop * 0x08080808;
    const uint32_t word = fragment.Word(row, j);
    const uint32_t magnitudes = word & 0x77777777;
    return Permute(low, high, i == 0 ? magnitudes : HighHalf(magnitudes)) | LiftedSigns(word, i);
  }
};

template <Packing kPacking>
requires(kPacking == Packing::kNvfp4 ||
         kPacking == Packing::kSpreadNvfp4) struct Decoder<kPacking> {
  static constexpr float kBf16Gain = 256.0F;  // 448 * 2^126 would not fit a bf16.

  Element element;

  BLOCKGEMM_DEVICE uint32_t Bf16(const Fragment<kPacking>& fragment, int row, int j, int i) const {
    const uint32_t scale = PowerOfTwoBf16x2(118 - kNvfp4ScaleBias) +
                           fragment.ScaleByte(row * 2 + j / 2) * InBothHalves(1 << 4);
    return MultiplyBf16x2(WidenFp4(fragment, row, j, i), scale);
  }
};

// The low byte of a bf16 reads as that integer times 2^-133, so a mask alone widens a code, and
// leaves a high nibble 16 times too large. The one rounding is that of (code - zero point) * scale.
template <Packing kPacking>
requires(IsInt4(kPacking)) struct Decoder<kPacking> {
  static constexpr float kBf16Gain = 1 << (133 - kInt4ScaleExponent);

  Element element;

  BLOCKGEMM_DEVICE uint32_t Bf16(const Fragment<kPacking>& fragment, int row, int j, int i) const {
    constexpr uint32_t kSigns = InBothHalves(0x8000);
    const int shift = i % 2 * 4;
    const uint32_t codes = fragment.Word(row, j) >> (i / 2 * 8) & InBothHalves(0xF << shift);
    const uint32_t own = Permute(fragment.scales, 0, row == 0 ? 0x1010 : 0x3232);
    const uint32_t scale = shift == 0 ? own : MultiplyBf16x2(own, PowerOfTwoBf16x2(-4));
    if constexpr (Fragment<kPacking>::kZeroPoints) {
      const uint32_t zero_point = Permute(fragment.zero_points, 0, row == 0 ? 0x4040 : 0x4141);
      const uint32_t steps = FmaBf16x2(codes, PowerOfTwoBf16x2(0), (zero_point << shift) + kSigns);
      return FmaBf16x2(steps, scale, kSigns);
    } else {
      // Eight times the scale is exact, so one multiply-add also subtracts.
      return FmaBf16x2(codes, scale, MultiplyBf16x2(own, kSigns | InBothHalves(kMiddleInt4Code)));
    }
  }
};

}  // namespace blockgemm::gpu

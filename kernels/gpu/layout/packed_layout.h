// How a weight lies in device memory: one layout, read by every tactic.
//
// A matrix is cut into blocks of 64 rows by 128 values, zero-padded, K fastest. A block holds what
// four warps need for their tensor-core A fragments, in the order that they load it:
//
//   codes   [warp 4][piece 2 or 4][lane 32][16 bytes]
//   scales  [warp 4][lane 32][row 2][1 or 2 bytes], or one float32 for the block
//
// Lane 4g + t of warp w owns values 32t to 32t + 31 of rows 16w + 2g and 16w + 2g + 1. The order of
// k in a dot product is free if X agrees, so a lane can own whole scale blocks; and with adjacent
// rows it ends up with adjacent outputs, which it stores as one word.
//
// INT4 has 1, 2 or 4 groups to a tile, and its blocks differ in size accordingly. A scale for each
// row is the row's multiplier, over one group whose scale is 1.
//
//   scales       [warp 4][g 8][group][row 2][bf16]
//   zero points  [warp 4][g 8][group][row 2][1 byte], if the weight has them
//
// FP8 without one-byte scales is swizzled instead: laid out as operands.cuh's E4M3 tiles, with a
// warp's even rows before its odd ones, so that wgmma can take it from shared memory.
//
//   codes   [warp 4][row 2][g 8][unit (4i + j) ^ g][t 4][4 bytes]    k = 32t + 8j + 4i and on
//
// A lane that loads whole units then owns values 8t to 8t + 7 of every 32, under one scale.
//
// FP4 that is meant for Hopper's bf16 units is spread: each half of a word holds its four codes, a
// to d, where a bf16 needs them or one shift away. Capitals are signs, digits the other bits.
//
//   bit  15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
//         A  d1  d0   B   D  d2   C  a2  a1  a0  b2  b1  b0  c2  c1  c0
//
// MXFP4 that is meant for Hopper's FP8 units is lifted: a word's magnitudes stay in their nibbles,
// and its signs lie at the tops of bytes, where E4M3 needs them, or one shift away.
//
//   bit           31  27  23  19  15  11   7   3
//   sign of code   3   7   2   6   1   5   0   4
//
// A weight that cuBLASLt is to read has no blocks. It lies plain, padded to 128 rows and values:
//
//   codes   [row][k]
//   scales  in tiles of 128 rows by 4 blocks, as TiledScaleOffset says
#pragma once

#include <cstdint>

#include "kernels/formats/types.h"

namespace blockgemm::gpu {

inline constexpr int kLanes = 32;
inline constexpr int kWarpRows = 16;
inline constexpr int kBlockRows = 64;
inline constexpr int kTileK = 128;
inline constexpr int kLaneK = 32;

// Formats that differ only in their multipliers share a packing, and so a decoder.
enum class Packing : uint8_t {
  kMxfp4,
  kNvfp4,
  kMxfp8,
  kFp8Block,
  kFp8,
  kInt4,
  kAsymmetricInt4,
  kSpreadMxfp4,
  kSpreadNvfp4,
  kLiftedMxfp4,
  kPlainNvfp4,
  kPlainMxfp8,
  kPlainFp8
};
inline constexpr int kPackings = 13;

BLOCKGEMM_HOST_DEVICE constexpr bool IsPlain(Packing packing) {
  return packing >= Packing::kPlainNvfp4;
}

BLOCKGEMM_HOST_DEVICE constexpr bool IsSpread(Packing packing) {
  return packing == Packing::kSpreadMxfp4 || packing == Packing::kSpreadNvfp4;
}

BLOCKGEMM_HOST_DEVICE constexpr bool IsOnlyForHopper(Packing packing) {
  return IsSpread(packing) || packing == Packing::kLiftedMxfp4;
}

BLOCKGEMM_HOST_DEVICE constexpr bool IsInt4(Packing packing) {
  return packing == Packing::kInt4 || packing == Packing::kAsymmetricInt4;
}

// The packing that holds the same formats on any GPU.
BLOCKGEMM_HOST_DEVICE constexpr Packing Blocked(Packing packing) {
  if (packing == Packing::kSpreadMxfp4 || packing == Packing::kLiftedMxfp4) return Packing::kMxfp4;
  if (packing == Packing::kSpreadNvfp4 || packing == Packing::kPlainNvfp4) return Packing::kNvfp4;
  if (packing == Packing::kPlainMxfp8) return Packing::kMxfp8;
  return packing == Packing::kPlainFp8 ? Packing::kFp8 : packing;
}

constexpr bool HasE4M3Decoder(Packing packing) {
  return packing != Packing::kNvfp4 && packing != Packing::kMxfp8 && !IsSpread(packing) &&
         !IsInt4(packing);
}

BLOCKGEMM_HOST_DEVICE constexpr Packing PackingOf(const FormatInfo& info) {
  if (info.element == Element::kUint4) {
    return HasZeroPoints(info.scale_type) ? Packing::kAsymmetricInt4 : Packing::kInt4;
  }
  if (info.block_k == 0) return Packing::kFp8;
  if (info.scale_type == ScaleType::kF32) return Packing::kFp8Block;
  if (info.scale_type == ScaleType::kE4M3) return Packing::kNvfp4;
  return info.element == Element::kE2M1 ? Packing::kMxfp4 : Packing::kMxfp8;
}

struct BlockLayout {
  int row_words;     // 32-bit words that hold a lane's values of one row.
  int row_scales;    // One-byte scales over them.
  bool float_scale;  // One float32, padded so that every block starts on a line of the cache.
  bool swizzled;
  int groups = 0;       // Of INT4, in a tile of K.
  int group_bytes = 0;  // Of one group in one row.

  BLOCKGEMM_HOST_DEVICE constexpr int warp_code_bytes() const { return kLanes * 2 * row_words * 4; }
  BLOCKGEMM_HOST_DEVICE constexpr int code_bytes() const { return 4 * warp_code_bytes(); }
  BLOCKGEMM_HOST_DEVICE constexpr int bytes() const {
    return code_bytes() + 4 * kLanes * 2 * row_scales + (float_scale ? 128 : 0) +
           kBlockRows * groups * group_bytes;
  }

  // Within a block that is not swizzled.
  BLOCKGEMM_HOST_DEVICE constexpr int PieceOffset(int warp, int piece, int lane) const {
    return warp * warp_code_bytes() + (piece * kLanes + lane) * 16;
  }
  BLOCKGEMM_HOST_DEVICE constexpr int ScaleOffset(int warp, int lane) const {
    return code_bytes() + (warp * kLanes + lane) * 2 * row_scales;
  }

  // Of INT4: the index of a lane's pair of scales, and where that pair and its zero points lie.
  BLOCKGEMM_HOST_DEVICE constexpr int GroupIndex(int warp, int lane) const {
    return (warp * kLanes + lane) * groups >> 2;
  }
  BLOCKGEMM_HOST_DEVICE constexpr int GroupScaleOffset(int index) const {
    return code_bytes() + index * 4;
  }
  BLOCKGEMM_HOST_DEVICE constexpr int ZeroPointOffset(int index) const {
    return code_bytes() + kBlockRows * groups * 2 + index * 2;
  }

  // Where word `word` of a lane's row 0 or 1 stands among the words that it loads. Unswizzled FP8
  // is arranged so that each 16-byte piece is the A fragment of one FP8 instruction as it is.
  BLOCKGEMM_HOST_DEVICE constexpr int WordIndex(int row, int word) const {
    if (row_words == 4) return row * 4 + word;
    const int unit = word % 2 * 4 + word / 2;
    return swizzled ? row * 8 + unit : unit * 2 + row;
  }

  // Within a warp's codes, of word `word` of values 32t to 32t + 31 in row 2g + `row`.
  BLOCKGEMM_HOST_DEVICE constexpr int WordOffset(int g, int t, int row, int word) const {
    const int index = WordIndex(row, word);
    if (swizzled) return (row * 8 + g) * kTileK + (index % 8 ^ g) * 16 + t * 4;
    return (index / 4 * kLanes + g * 4 + t) * 16 + index % 4 * 4;
  }
};

// Shared memory is laid out for the most groups, so that one kernel serves every size of them.
inline constexpr int kMostTileGroups = kTileK / kLaneK;

BLOCKGEMM_HOST_DEVICE constexpr BlockLayout LayoutOf(Packing packing,
                                                     int groups = kMostTileGroups) {
  if (IsInt4(packing)) return {4, 0, false, false, groups, packing == Packing::kInt4 ? 2 : 3};
  if (Blocked(packing) == Packing::kMxfp4) return {4, 1, false, false};
  if (Blocked(packing) == Packing::kNvfp4) return {4, 2, false, false};
  if (Blocked(packing) == Packing::kMxfp8) return {8, 1, false, false};
  return {8, 0, packing == Packing::kFp8Block, !IsPlain(packing)};
}

inline constexpr int kPlainRows = 128;

struct PlainLayout {
  BLOCKGEMM_HOST_DEVICE constexpr PlainLayout(Packing packing, int64_t n, int k_tiles)
      : pitch(k_tiles * 4 * LayoutOf(packing).row_words * 4),
        row_scales(k_tiles * 4 * LayoutOf(packing).row_scales),
        scales(CeilDiv<int64_t>(n, kPlainRows) * kPlainRows * pitch) {}

  int pitch;       // Bytes of codes in a row.
  int row_scales;  // A multiple of 4.
  int64_t scales;  // Where they start.
};

// The layout 128x4 of docs/reference/formats.md, for rows of `row_scales` one-byte scales.
BLOCKGEMM_HOST_DEVICE constexpr int64_t TiledScaleOffset(int row, int scale, int row_scales) {
  return int64_t{row / 128} * 128 * row_scales + scale / 4 * 512 + row % 32 * 16 +
         row % 128 / 32 * 4 + scale % 4;
}

// An MX scale is stored as its drop: how many binades it lies below the largest scale in its row,
// which becomes the row's multiplier. Past this drop a value is zero in bf16 anyway.
inline constexpr int kMaxDrop = 246;
// Up to this drop, an MXFP4 value times 2^6 is a normal E4M3 number.
inline constexpr int kMaxFoldedDrop = 11;
// An NVFP4 scale is stored without subnormals, as five exponent bits of this bias and three
// mantissa bits, so that one multiply-add turns it into a bf16.
inline constexpr int kNvfp4ScaleBias = 9;
// INT4 codes are read as bf16 subnormals, which only huge scales bring back into range. So a row's
// scales are stored with the largest in this binade, and the row's multiplier makes up for it.
inline constexpr int kInt4ScaleExponent = 127;

}  // namespace blockgemm::gpu

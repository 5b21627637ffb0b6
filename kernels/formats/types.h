// The vocabulary shared by host and device code: number types, formats and quantization recipes.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define BLOCKGEMM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BLOCKGEMM_HOST_DEVICE inline
#endif

namespace blockgemm {

enum class DType : uint8_t { kBf16, kF16, kF32 };
enum class Element : uint8_t { kE2M1, kE4M3, kE5M2, kUint4 };
// The last four are INT4's. In the last two, a byte with the zero point follows each scale.
enum class ScaleType : uint8_t { kNone, kE8M0, kE4M3, kF32, kBf16, kF16, kBf16Zero, kF16Zero };
enum class Format : uint8_t { kMxfp4, kNvfp4, kMxfp8, kFp8Block, kFp8Channel, kFp8Tensor, kInt4 };
inline constexpr int kFormatCount = 7;
inline constexpr int kActivationFormatCount = 6;  // X can have these. The rest are weight-only.

// What each INT4 weight chooses for itself. Other formats keep the defaults.
struct ScaleGroups {
  static constexpr int kWholeRow = -1;

  int size = 128;                   // Values along K under one scale: 32, 64, 128 or kWholeRow.
  DType scale_type = DType::kBf16;  // Or kF16.
  bool zero_points = false;         // Without them, code 8 is zero.

  bool operator==(const ScaleGroups&) const = default;
};

struct FormatInfo {
  Element element;  // fp8_tensor also takes E5M2.
  ScaleType scale_type;
  int block_k;     // Values along K under one block scale; 0 for the whole row.
  int block_rows;  // Weight rows under one block scale. Activations always have their own.
  bool has_global_scale;
};

BLOCKGEMM_HOST_DEVICE constexpr FormatInfo InfoOf(Format format) {
  switch (format) {
    case Format::kMxfp4:
      return {Element::kE2M1, ScaleType::kE8M0, 32, 1, false};
    case Format::kNvfp4:
      return {Element::kE2M1, ScaleType::kE4M3, 16, 1, true};
    case Format::kMxfp8:
      return {Element::kE4M3, ScaleType::kE8M0, 32, 1, false};
    case Format::kFp8Block:
      return {Element::kE4M3, ScaleType::kF32, 128, 128, false};
    case Format::kFp8Channel:
      return {Element::kE4M3, ScaleType::kF32, 0, 1, false};
    case Format::kInt4:
      return {Element::kUint4, ScaleType::kBf16, 128, 1, false};
    case Format::kFp8Tensor:
      break;
  }
  return {Element::kE4M3, ScaleType::kNone, 0, 1, true};
}

// The format's row, with what a weight has chosen filled in.
constexpr FormatInfo InfoOf(Format format, const ScaleGroups& groups) {
  FormatInfo info = InfoOf(format);
  if (format != Format::kInt4) return info;
  const bool f16 = groups.scale_type == DType::kF16;
  info.scale_type = groups.zero_points ? (f16 ? ScaleType::kF16Zero : ScaleType::kBf16Zero)
                                       : (f16 ? ScaleType::kF16 : ScaleType::kBf16);
  info.block_k = groups.size == ScaleGroups::kWholeRow ? 0 : groups.size;
  return info;
}

BLOCKGEMM_HOST_DEVICE constexpr bool IsInt4(ScaleType type) { return type >= ScaleType::kBf16; }
BLOCKGEMM_HOST_DEVICE constexpr bool HasZeroPoints(ScaleType type) {
  return type >= ScaleType::kBf16Zero;
}
BLOCKGEMM_HOST_DEVICE constexpr bool IsF16(ScaleType type) {
  return type == ScaleType::kF16 || type == ScaleType::kF16Zero;
}

// Two codes to a byte, with even k in the low nibble.
BLOCKGEMM_HOST_DEVICE constexpr bool HasNibbles(Element element) {
  return element == Element::kE2M1 || element == Element::kUint4;
}

// How an MX block's largest magnitude becomes its E8M0 scale.
enum class MxRule : uint8_t { kEven, kFloor, kRceil };

// Where the scale that spans a whole row comes from, in nvfp4, fp8_channel and fp8_tensor.
enum class ScaleSource : uint8_t { kRow, kCall, kGiven };

// A multiplier D decodes as code * D, a divisor G as code / G. In float32 neither is the other's
// exact reciprocal, so a scale keeps the kind it came with.
enum class ScaleKind : uint8_t { kMultiplier, kDivisor };

// How values become codes and scales. Fields that `format` does not use keep their defaults, so
// that equal recipes compare equal.
struct Recipe {
  bool quantizes = false;  // False is weight-only: X is rounded to bf16 and nothing more.
  Format format = Format::kMxfp4;
  Element element = Element::kE2M1;
  MxRule rule = MxRule::kEven;
  ScaleSource source = ScaleSource::kRow;
  bool power_of_two = false;  // fp8_block: DeepSeek's ue8m0. fp8_tensor: MS-AMP's scale.

  bool operator==(const Recipe&) const = default;
};

template <typename T>
BLOCKGEMM_HOST_DEVICE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

BLOCKGEMM_HOST_DEVICE constexpr int SizeOf(DType type) { return type == DType::kF32 ? 4 : 2; }

BLOCKGEMM_HOST_DEVICE constexpr int SizeOf(ScaleType type) {
  if (IsInt4(type)) return HasZeroPoints(type) ? 3 : 2;
  return type == ScaleType::kF32 ? 4 : type == ScaleType::kNone ? 0 : 1;
}

// Bytes in one unpadded row of codes.
BLOCKGEMM_HOST_DEVICE constexpr int64_t CodeBytesPerRow(Element element, int64_t k) {
  return HasNibbles(element) ? CeilDiv<int64_t>(k, 2) : k;
}

BLOCKGEMM_HOST_DEVICE constexpr int64_t ScalesPerRow(const FormatInfo& info, int64_t k) {
  if (info.scale_type == ScaleType::kNone) return 0;
  return info.block_k == 0 ? 1 : CeilDiv<int64_t>(k, info.block_k);
}

BLOCKGEMM_HOST_DEVICE constexpr int64_t ScalesPerRow(Format format, int64_t k) {
  return ScalesPerRow(InfoOf(format), k);
}

}  // namespace blockgemm

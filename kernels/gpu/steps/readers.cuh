// Three ways to read a row of X in chunks of eight values, at offsets from a thread's first
// `chunk`. Past the row's end, or if it does not exist, they read zeros.
#pragma once

#include "kernels/formats/codec.h"
#include "kernels/gpu/steps/params.h"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {

struct Chunk {
  float values[kChunkK];
  float scale;  // The block's. One of float32 is applied to sums, and so is not in the values.
};

BLOCKGEMM_DEVICE float LoadFloat(DType type, const void* array, int64_t index) {
  if (type == DType::kF32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return type == DType::kBf16 ? DecodeBf16(bits) : WidenF16(bits);
}

// Eight bf16 or f16.
BLOCKGEMM_DEVICE Chunk Widen(const uint4& vector, bool is_bf16) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  Chunk chunk{{}, 1.0F};
#pragma unroll
  for (int i = 0; i < kChunkK; ++i) {
    const uint32_t high = i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000;
    chunk.values[i] = is_bf16 ? FloatFromBits(high) : WidenF16(high >> 16);
  }
  return chunk;
}

// Aligned bf16 or f16, held as loaded. kOnlyBf16 spares the test.
template <bool kOnlyBf16, int kHeldVectors>
class VectorReader {
 public:
  using Held = uint4;
  static constexpr int kHeld = kHeldVectors;
  static constexpr bool kReadsCodes = false;

  BLOCKGEMM_DEVICE VectorReader(const PrepareParams& params, const uint8_t* x, int row, int chunk,
                                bool exists)
      : left_(Kept(exists ? (params.k >> 3) - chunk : 0)),
        vectors_(reinterpret_cast<const uint4*>(x) + int64_t{row} * (params.k >> 3) + chunk),
        is_bf16_(kOnlyBf16 || params.type == DType::kBf16) {}

  BLOCKGEMM_DEVICE Held Load(int offset) const {
    return offset < left_ ? vectors_[offset] : uint4{};
  }

  // As MagnitudeBits.
  BLOCKGEMM_DEVICE uint32_t Largest(const Held& held) const {
    const uint32_t pair = LargestPair(held);
    const uint32_t high = LargerMagnitudes<kOnlyBf16>(pair, pair << 16) & 0x7FFF0000;
    return is_bf16_ ? high : BitsOf(WidenF16(high >> 16));
  }

  // Each in a half of the word, with any sign.
  BLOCKGEMM_DEVICE static uint32_t LargestOfBoth(const Held& low, const Held& high) {
    const uint32_t first = LargestPair(low);
    const uint32_t second = LargestPair(high);
    return LargerMagnitudes<kOnlyBf16>(Permute(first, second, 0x5410),
                                       Permute(first, second, 0x7632));
  }

  BLOCKGEMM_DEVICE Chunk Unpack(const Held& held) const { return Widen(held, is_bf16_); }

 private:
  BLOCKGEMM_DEVICE static uint32_t LargestPair(const Held& held) {
    const auto larger = LargerMagnitudes<kOnlyBf16>;
    return larger(larger(held.x, held.y), larger(held.z, held.w));
  }

  int left_;
  const uint4* vectors_;
  bool is_bf16_;
};

// Aligned E4M3 codes under float32 scales or none, as an engine's fused norm leaves them.
template <int kHeldVectors>
class Fp8Reader {
 public:
  using Held = uint4;  // Two words of codes, and the bits of their scale.
  static constexpr int kHeld = kHeldVectors;
  static constexpr bool kReadsCodes = true;

  BLOCKGEMM_DEVICE Fp8Reader(const PrepareParams& params, const uint8_t* x, int row, int chunk,
                             bool exists)
      : chunk_(chunk),
        chunks_(exists ? params.k >> 3 : 0),
        scale_shift_(params.recipe.format == Format::kFp8Block ? 4 : 31),
        codes_(reinterpret_cast<const uint2*>(x) + int64_t{row} * chunks_),
        scales_(params.recipe.format == Format::kFp8Tensor
                    ? nullptr
                    : reinterpret_cast<const uint32_t*>(params.x_scales) +
                          int64_t{row} * (((chunks_ - 1) >> scale_shift_) + 1)) {}

  BLOCKGEMM_DEVICE Held Load(int offset) const {
    const int chunk = chunk_ + offset;
    if (chunk >= chunks_) return {0, 0, BitsOf(1.0F), 0};
    const uint2 codes = codes_[chunk];
    return {codes.x, codes.y, scales_ == nullptr ? BitsOf(1.0F) : scales_[chunk >> scale_shift_],
            0};
  }

  // Nothing is measured of these codes, so this tells only whether they are finite.
  BLOCKGEMM_DEVICE uint32_t Largest(const Held& held) const {
    const auto nans = [](uint32_t codes) {
      return ((codes & 0x7F7F7F7F) + 0x01010101) & 0x80808080;
    };
    const bool is_finite =
        (nans(held.x) | nans(held.y)) == 0 && MagnitudeBits(FloatFromBits(held.z)) < kInfinityBits;
    return is_finite ? 0 : kNanBits;
  }

  BLOCKGEMM_DEVICE Chunk Unpack(const Held& held) const {
    Chunk chunk{{}, FloatFromBits(held.z)};
#pragma unroll
    for (int i = 0; i < kChunkK; ++i) {
      // Under float32's wider exponent, the code's fields stand for 2^-120 of its value.
      const auto code = static_cast<int32_t>((i < 4 ? held.x : held.y) << (24 - i % 4 * 8));
      chunk.values[i] = FloatFromBits(code >> 4 & 0x87F00000) * 0x1p120F;
    }
    return chunk;
  }

 private:
  int chunk_;
  int chunks_;
  int scale_shift_;  // From a chunk to its scale.
  const uint2* codes_;
  const uint32_t* scales_;
};

// Any type at any alignment and, if it may, X that arrives quantized.
template <bool kMayBeCodes>
class GeneralReader {
 public:
  using Held = Chunk;
  static constexpr int kHeld = 1;
  static constexpr bool kReadsCodes = kMayBeCodes;

  BLOCKGEMM_DEVICE GeneralReader(const PrepareParams& params, const uint8_t* x, int row, int chunk,
                                 bool exists)
      : params_(params), x_(x), row_(row), first_(exists ? chunk * kChunkK : params.k) {}

  BLOCKGEMM_DEVICE Held Load(int offset) const {
    const int first = first_ + offset * kChunkK;
    if (first >= params_.k) return {{}, 1.0F};
    if (kReadsCodes && params_.quantized) return LoadCodes(first);
    Chunk chunk{{}, 1.0F};
#pragma unroll
    for (int i = 0; i < kChunkK; ++i) {
      if (first + i >= params_.k) break;
      chunk.values[i] = LoadFloat(params_.type, x_, row_ * params_.k + first + i);
    }
    return chunk;
  }

  BLOCKGEMM_DEVICE uint32_t Largest(const Held& held) const {
    uint32_t largest = MagnitudeBits(held.scale) >= kInfinityBits ? kNanBits : 0;
#pragma unroll
    for (const float value : held.values) largest = max(largest, MagnitudeBits(value));
    return largest;
  }

  BLOCKGEMM_DEVICE Chunk Unpack(const Held& held) const { return held; }

 private:
  BLOCKGEMM_DEVICE Chunk LoadCodes(int first) const {
    const Recipe& recipe = params_.recipe;
    const FormatInfo format = InfoOf(recipe.format);
    const int block = format.block_k == 0 ? 0 : first / format.block_k;
    const float scale = ScaleAt(format.scale_type, params_.x_scales,
                                row_ * ScalesPerRow(recipe.format, params_.k) + block);
    const bool exact = format.scale_type != ScaleType::kF32;  // In bf16, once multiplied in.
    const uint8_t* codes = x_ + row_ * CodeBytesPerRow(recipe.element, params_.k);
    Chunk chunk{{}, scale};
#pragma unroll
    for (int i = 0; i < kChunkK; ++i) {
      if (first + i >= params_.k) break;
      const float value = Decode(recipe.element, CodeAt(recipe.element, codes, first + i));
      chunk.values[i] = exact ? value * scale : value;
    }
    return chunk;
  }

  const PrepareParams& params_;
  const uint8_t* x_;
  int64_t row_;
  int first_;
};

}  // namespace blockgemm::gpu

// The preshuffle into the layout of packed_layout.h. It is written for host and device, so that it
// can be tested without a GPU.
//
// A row is packed in runs of 32 values, which is what one lane of a multiply owns. Some formats
// store each scale relative to the row's largest, so all runs are looked at first.
#pragma once

#include "kernels/formats/int4.h"
#include "kernels/gpu/load/params.h"

namespace blockgemm::gpu {

class RowPacker {
 public:
  // A `row` past the slab's last is padding.
  BLOCKGEMM_HOST_DEVICE RowPacker(const PackParams& params, int row)
      : params_(params), slab_(params.slab), row_(row) {}

  BLOCKGEMM_HOST_DEVICE int runs() const { return slab_.k_tiles * kTileK / kLaneK; }

  // The exponent field of the run's scale, where the row's largest matters. MX blocks of zeros have
  // no say: checkpoints give them the least scale, which would make every row with one look wide.
  BLOCKGEMM_HOST_DEVICE uint32_t ExponentField(int run) const {
    if (scale_type() == ScaleType::kE8M0) return IsZero(CodesOf(run)) ? 0 : ScaleByte(run);
    if (!IsInt4(params_.packing)) return 0;
    const uint32_t field = EncodeBf16(Int4Group(run).scale) >> 7 & 0xFF;
    return field == 0 ? 1 : field;
  }

  // `top` is the largest of those fields.
  BLOCKGEMM_HOST_DEVICE void Pack(int run, uint32_t top) const {
    Codes codes = CodesOf(run);
    if (scale_type() == ScaleType::kE8M0) PackDrop(run, top, codes);
    if (scale_type() == ScaleType::kE4M3) PackNvfp4Scales(run, codes);
    if (IsInt4(params_.packing)) PackInt4Group(run, top);
    if (params_.layout.float_scale && row_ % kBlockRows == 0 && run % 4 == 0) {
      *reinterpret_cast<float*>(Block(run) + params_.layout.code_bytes()) =
          ScaleAt(ScaleType::kF32, slab_.scales, run / 4);
    }
    for (int i = 0; i < kMostWords; ++i) {
      if (i < params_.layout.row_words) *WordPlace(run, i) = Arranged(codes.words[i]);
    }
    if (run == 0 && row_ < slab_.rows) params_.multipliers[row_] = Multiplier(top);
  }

 private:
  static constexpr int kMostWords = 8;

  // Loops over the words never end early, so that they unroll and the words stay in registers.
  struct Codes {
    alignas(16) uint32_t words[kMostWords];
  };

  BLOCKGEMM_HOST_DEVICE ScaleType scale_type() const { return slab_.format.scale_type; }
  BLOCKGEMM_HOST_DEVICE int warp() const { return row_ % kBlockRows / kWarpRows; }
  BLOCKGEMM_HOST_DEVICE int LaneOf(int run) const { return row_ % kWarpRows / 2 * 4 + run % 4; }

  BLOCKGEMM_HOST_DEVICE Codes CodesOf(int run) const {
    struct alignas(16) Vector {
      uint32_t words[4];
    };
    const int vectors = params_.layout.row_words / 4;
    Codes codes = {};
    for (int i = 0; i < kMostWords / 4; ++i) {
      if (i >= vectors || row_ >= slab_.rows) continue;
      const Vector vector =
          reinterpret_cast<const Vector*>(slab_.codes + row_ * slab_.pitch())[run * vectors + i];
      memcpy(codes.words + i * 4, &vector, sizeof(vector));
    }
    return codes;
  }

  BLOCKGEMM_HOST_DEVICE bool IsZero(const Codes& codes) const {
    uint32_t any = 0;
    for (const uint32_t word : codes.words) any |= word;
    return (any & (HasNibbles(slab_.format.element) ? 0x77777777 : 0x7F7F7F7F)) == 0;
  }

  BLOCKGEMM_HOST_DEVICE bool HasScale(int index) const {
    return row_ < slab_.rows && index < slab_.row_scales;
  }

  BLOCKGEMM_HOST_DEVICE uint8_t ScaleByte(int index) const {
    return HasScale(index) ? slab_.scales[row_ * slab_.row_scales + index] : 0;
  }

  BLOCKGEMM_HOST_DEVICE ScaleGroup Int4Group(int run) const {
    const int size = slab_.format.block_k;
    const int index = size == 0 ? 0 : run * kLaneK / size;
    if (!HasScale(index)) return {0.0F, 0};
    const ScaleGroup group = GroupAt(scale_type(), slab_.scales, row_ * slab_.row_scales + index);
    return {size == 0 ? 1.0F : group.scale, group.zero_point};
  }

  // Every scale of the row that its blocks do not hold.
  BLOCKGEMM_HOST_DEVICE float Multiplier(uint32_t top) const {
    const bool is_relative = scale_type() == ScaleType::kE8M0 || IsInt4(params_.packing);
    const float own =
        slab_.format.block_k == 0 ? GroupAt(scale_type(), slab_.scales, row_).scale : 1.0F;
    return own * (is_relative ? DecodeE8M0(top) : params_.global_multipliers[row_]);
  }

  BLOCKGEMM_HOST_DEVICE uint8_t* Block(int run) const {
    const int64_t block = int64_t{row_ / kBlockRows} * slab_.k_tiles + run / 4;
    return params_.blocks + block * params_.layout.bytes();
  }

  BLOCKGEMM_HOST_DEVICE uint32_t* WordPlace(int run, int word) const {
    const BlockLayout& layout = params_.layout;
    uint8_t* const place =
        IsPlain(params_.packing)
            ? params_.blocks + row_ * slab_.pitch() + (run * layout.row_words + word) * 4
            : Block(run) + warp() * layout.warp_code_bytes() +
                  layout.WordOffset(LaneOf(run) / 4, run % 4, row_ % 2, word);
    return reinterpret_cast<uint32_t*>(place);
  }

  // Of the run's one-byte scale `i`.
  BLOCKGEMM_HOST_DEVICE uint8_t& ScalePlace(int run, int i) const {
    const int each = params_.layout.row_scales;
    if (IsPlain(params_.packing)) {
      return params_.plain_scales[TiledScaleOffset(row_, run * each + i, runs() * each)];
    }
    return Block(run)[params_.layout.ScaleOffset(warp(), LaneOf(run)) + row_ % 2 * each + i];
  }

  // A plain weight has E8M0 scales again, and the blocks that those cannot reach become zeros.
  BLOCKGEMM_HOST_DEVICE void PackDrop(int run, uint32_t top, Codes& codes) const {
    const int drop = IsZero(codes) ? 0 : static_cast<int>(top) - ScaleByte(run);
    if (Blocked(params_.packing) == Packing::kMxfp4 && drop > kMaxFoldedDrop)
      *params_.wide_scales = 1;
    if (!IsPlain(params_.packing)) {
      ScalePlace(run, 0) = drop < kMaxDrop ? drop : kMaxDrop;
      return;
    }
    if (drop > 127) codes = {};
    ScalePlace(run, 0) = drop > 127 ? 0 : 127 - drop;
  }

  // The stored form has no zero, so a zero scale moves into the codes.
  BLOCKGEMM_HOST_DEVICE void PackNvfp4Scales(int run, Codes& codes) const {
    for (int i = 0; i < 2; ++i) {
      const uint8_t byte = ScaleByte(run * 2 + i);
      const float scale = Decode(Element::kE4M3, byte);
      if (IsPlain(params_.packing)) {
        ScalePlace(run, i) = byte & 0x7F;  // The units would read the sign of -0 as a bit of it.
      } else if (scale == 0.0F) {
        ScalePlace(run, i) = codes.words[i * 2] = codes.words[i * 2 + 1] = 0;
      } else {
        ScalePlace(run, i) = (BitsOf(scale) >> 20) - ((127 - kNvfp4ScaleBias) << 3);
      }
    }
  }

  // The first run of each group stores it.
  BLOCKGEMM_HOST_DEVICE void PackInt4Group(int run, uint32_t top) const {
    const BlockLayout& layout = params_.layout;
    if (run % (kMostTileGroups / layout.groups) != 0) return;
    const ScaleGroup group = Int4Group(run);
    const int index = layout.GroupIndex(warp(), LaneOf(run));
    reinterpret_cast<uint16_t*>(Block(run) + layout.GroupScaleOffset(index))[row_ % 2] =
        EncodeBf16(group.scale / DecodeE8M0(top) * PowerOfTwo(kInt4ScaleExponent));
    if (HasZeroPoints(scale_type())) {
      Block(run)[layout.ZeroPointOffset(index) + row_ % 2] = group.zero_point;
    }
  }

  // With its bits moved as packed_layout.h draws it.
  BLOCKGEMM_HOST_DEVICE uint32_t Arranged(uint32_t word) const {
    if (params_.packing == Packing::kLiftedMxfp4) return Lifted(word);
    return IsSpread(params_.packing) ? Spread(word) : word;
  }

  BLOCKGEMM_HOST_DEVICE static uint32_t Lifted(uint32_t nibbles) {
    uint32_t word = nibbles & 0x77777777;
    for (int code = 0; code < 8; ++code)
      word |= (nibbles >> (code * 4 + 3) & 1) << (code % 4 * 8 + (code < 4 ? 7 : 3));
    return word;
  }

  BLOCKGEMM_HOST_DEVICE static uint32_t Spread(uint32_t nibbles) {
    const auto moved = [nibbles](uint32_t bits, int from, int to) {
      return (nibbles >> from & bits * 0x00010001) << to;
    };
    return moved(7, 0, 6) | moved(1, 3, 15) | moved(7, 4, 3) | moved(1, 7, 12) | moved(7, 8, 0) |
           moved(1, 11, 9) | moved(3, 12, 13) | moved(3, 14, 10);
  }

  const PackParams& params_;
  const StagedSlab& slab_;
  int row_;
};

}  // namespace blockgemm::gpu

// Quantizes a slab of a dense weight, by the recipes that the host uses. A thread takes chunks of
// 16 values, which is the smallest block of any format.
#include "kernels/formats/int4.h"
#include "kernels/gpu/load/params.h"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {
namespace {

constexpr int kValues = 16;
constexpr int kRowChunks = kTileK / kValues;
static_assert(kQuantizeThreads == kPlainRows * kRowChunks);

// As MagnitudeBits: of the most negative value and of the most positive, or of zero.
struct Range {
  uint32_t below = 0;
  uint32_t above = 0;

  BLOCKGEMM_DEVICE uint32_t largest() const { return max(below, above); }
  BLOCKGEMM_DEVICE Range With(const Range& other) const {
    return {max(below, other.below), max(above, other.above)};
  }
};

// The `index`-th chunk of what the block takes. One past the last row is empty.
class DenseChunk {
 public:
  BLOCKGEMM_DEVICE DenseChunk(const QuantizeParams& params, int index)
      : params_(params),
        row_(params.by_rows() ? blockIdx.x : index / kRowChunks),
        column_(params.by_rows() ? index * kValues
                                 : blockIdx.x * kTileK + index % kRowChunks * kValues),
        exists_(row_ < params.slab.rows && column_ < params.slab.k_tiles * kTileK) {
    if (!exists_) return;
    const int64_t first = int64_t{row_} * params.slab.k_tiles * kTileK + column_;
    const auto* from = reinterpret_cast<const uint4*>(params.values + first * SizeOf(params.type));
    if (params.type == DType::kF32) {
      const uint4 vectors[] = {from[0], from[1], from[2], from[3]};
      memcpy(values_, vectors, sizeof(values_));
      return;
    }
    const uint4 vectors[] = {from[0], from[1]};
    uint16_t halves[kValues];
    memcpy(halves, vectors, sizeof(halves));
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values_[i] = params.type == DType::kBf16 ? DecodeBf16(halves[i]) : DecodeF16(halves[i]);
    }
  }

  BLOCKGEMM_DEVICE Range range() const {
    Range range;
#pragma unroll
    for (const float value : values_) {
      const uint32_t magnitude = MagnitudeBits(value);
      range = range.With(BitsOf(value) == magnitude ? Range{0, magnitude} : Range{magnitude, 0});
    }
    return range;
  }

  // `range` is that of all values under the chunk's scale.
  BLOCKGEMM_DEVICE void Quantize(const Range& range) const {
    if (!exists_) return;
    if (range.largest() >= kInfinityBits) {
      *params_.not_finite = 1;
    } else if (const FormatInfo& format = params_.slab.format; format.element == Element::kUint4) {
      const ScaleGroup group =
          Int4GroupFor(format.scale_type, -FloatFromBits(range.below), FloatFromBits(range.above));
      Store(group, [&](float value) { return EncodeInt4(group, value); });
    } else {
      const BlockScale scale = StoredScaleOf(params_.recipe, params_.global_scales[row_],
                                             FloatFromBits(range.largest()));
      Store({scale.decode, 0},
            [&](float value) { return Encode(format.element, ToCodeRange(value, scale)); });
    }
  }

 private:
  template <typename CodeOf>
  BLOCKGEMM_DEVICE void Store(const ScaleGroup& group, CodeOf code_of) const {
    const StagedSlab& slab = params_.slab;
    const FormatInfo& format = slab.format;
    uint32_t bytes[kValues / 4] = {};
    uint32_t nibbles[kValues / 8] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const uint32_t code = code_of(values_[i]);
      bytes[i / 4] |= code << i % 4 * 8;
      nibbles[i / 8] |= code << i % 8 * 4;
    }
    uint8_t* const to = slab.codes + row_ * slab.pitch() + CodeBytesPerRow(format.element, column_);
    if (HasNibbles(format.element)) {
      *reinterpret_cast<uint2*>(to) = {nibbles[0], nibbles[1]};
    } else {
      *reinterpret_cast<uint4*>(to) = {bytes[0], bytes[1], bytes[2], bytes[3]};
    }
    const int block = format.block_k == 0 ? 0 : column_ / format.block_k;
    if (column_ == block * format.block_k && row_ % format.block_rows == 0 &&
        block < slab.row_scales) {
      StoreGroup(format.scale_type, group, slab.scales,
                 row_ / format.block_rows * slab.row_scales + block);
    }
  }

  const QuantizeParams& params_;
  int row_;
  int column_;
  bool exists_;
  float values_[kValues] = {};
};

BLOCKGEMM_DEVICE Range AcrossLanes(Range range, int lanes) {
  const auto other = [](uint32_t bits, int mask) {
    return BitsOf(FromLaneXor(FloatFromBits(bits), mask));
  };
  for (int mask = 1; mask < lanes; mask *= 2) {
    range = range.With({other(range.below, mask), other(range.above, mask)});
  }
  return range;
}

BLOCKGEMM_DEVICE Range AcrossBlock(Range range) {
  __shared__ uint2 of_warps[kQuantizeThreads / kLanes];
  range = AcrossLanes(range, kLanes);
  if (Lane() == 0) of_warps[threadIdx.x / kLanes] = {range.below, range.above};
  __syncthreads();
  for (const uint2& each : of_warps) range = range.With({each.x, each.y});
  return range;
}

__global__ void __launch_bounds__(kQuantizeThreads)
    QuantizeSlab(const __grid_constant__ QuantizeParams params) {
  const StagedSlab& slab = params.slab;
  const DenseChunk first(params, threadIdx.x);
  if (!params.by_rows()) {
    return first.Quantize(slab.format.block_rows > 1
                              ? AcrossBlock(first.range())
                              : AcrossLanes(first.range(), slab.format.block_k / kValues));
  }
  // Each read crosses the bus, so only the end of a very long row is read twice.
  const int second = threadIdx.x + kQuantizeThreads;
  const int chunks = slab.k_tiles * kRowChunks;
  Range row = first.range();
  for (int i = second; i < chunks; i += kQuantizeThreads)
    row = row.With(DenseChunk(params, i).range());
  row = AcrossBlock(row);
  first.Quantize(row);
  for (int i = second; i < chunks; i += kQuantizeThreads) DenseChunk(params, i).Quantize(row);
}

}  // namespace

const void* QuantizeSlabKernel() { return Handle(QuantizeSlab); }

}  // namespace blockgemm::gpu

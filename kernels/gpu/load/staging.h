// Lays a slab out in host memory for the kernels that load it. Pure host code.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/gpu/layout/pack.h"
#include "kernels/gpu/load/params.h"
#include "kernels/weight.h"
#include "kernels/weights/segments.h"

namespace blockgemm::gpu {

// Where the parts lie, in bytes.
struct StagingOffsets {
  // `value_bytes` is the size of a dense value, or 0 for a slab that comes quantized.
  StagingOffsets(const WeightShape& shape, int64_t rows, int value_bytes)
      : padded_k(CeilDiv<int64_t>(shape.k, kTileK) * kTileK),
        codes(kValues + rows * padded_k * value_bytes),
        scales(codes + rows * CodeBytesPerRow(shape.element, padded_k)),
        total(scales + ScaleRows(shape, rows) * ScaleBytesPerRow(shape)) {}

  static constexpr int64_t kFlag = 0;           // What the kernel found: one 32-bit word.
  static constexpr int64_t kGlobalScales = 16;  // One for each row, in the kernel's own form.
  static constexpr int64_t kValues = 2048;
  static_assert(kGlobalScales + kSlabRows * sizeof(GlobalScale) <= kValues);

  int64_t padded_k;
  int64_t codes;
  int64_t scales;
  int64_t total;
};

inline void CopyPadded(const uint8_t* from, int64_t rows, int64_t row_bytes, int64_t pitch,
                       uint8_t* to) {
  for (int64_t row = 0; row < rows; ++row, from += row_bytes, to += pitch) {
    std::fill(std::copy_n(from, row_bytes, to), to + pitch, 0);
  }
}

inline StagedSlab SlabIn(uint8_t* memory, const StagingOffsets& offsets, const WeightShape& shape,
                         int64_t rows) {
  FormatInfo format = InfoOf(shape);
  format.element = shape.element;
  return {memory + offsets.codes,
          memory + offsets.scales,
          static_cast<int>(rows),
          static_cast<int>(offsets.padded_k / kTileK),
          static_cast<int>(ScalesPerRow(shape)),
          format};
}

// Copies a slab to `memory`, from where it is to be packed into the allocation at `weight`.
inline PackParams StageForPacking(const WeightSpec& spec, const WeightSlab& slab, Packing packing,
                                  uint8_t* memory, uint8_t* weight) {
  const WeightShape& shape = spec.shape;
  const StagedSlab staged = SlabIn(memory, {shape, slab.rows, 0}, shape, slab.rows);
  CopyPadded(slab.codes.data(), slab.rows, CodeBytesPerRow(shape.element, shape.k), staged.pitch(),
             staged.codes);
  std::copy(slab.scales.begin(), slab.scales.end(), staged.scales);
  auto* const multipliers = reinterpret_cast<float*>(memory + StagingOffsets::kGlobalScales);
  for (int64_t row = 0; row < slab.rows; ++row) {
    multipliers[row] =
        static_cast<float>(GlobalMultiplier(spec, slab.matrix, slab.first_row + row));
  }

  static_assert(kSlabRows == kPlainRows);
  const PackedOffsets offsets(spec);
  const PlainLayout plain(packing, shape.n, staged.k_tiles);
  const int64_t row = slab.matrix * shape.n + slab.first_row;
  const bool is_plain = IsPlain(packing);
  return {.slab = staged,
          .global_multipliers = multipliers,
          .packing = packing,
          .layout = LayoutOf(packing, LayoutOf(shape).groups),
          .blocks =
              weight + (is_plain ? row * plain.pitch : offsets.Blocks(slab.matrix, slab.first_row)),
          .plain_scales = is_plain ? weight + plain.scales + row * plain.row_scales : nullptr,
          .multipliers = reinterpret_cast<float*>(weight + offsets.multipliers) + row,
          .wide_scales = reinterpret_cast<uint32_t*>(memory + StagingOffsets::kFlag)};
}

}  // namespace blockgemm::gpu

// What the host hands to the kernels that load a weight. They work on one slab, which they read
// from pinned host memory, so loading takes no room on the device. Its rows are padded with zeros
// to whole tiles of K.
#pragma once

#include <cstdint>

#include "kernels/formats/recipe.h"
#include "kernels/gpu/layout/packed_layout.h"

namespace blockgemm::gpu {

inline constexpr int kQuantizeThreads = 1024;  // One for every 16 values of a tile of a slab.
inline constexpr int kPackThreads = 256;

// A slab's codes and scales, as WeightSlab has them but for that padding.
struct StagedSlab {
  uint8_t* codes;
  uint8_t* scales;
  int rows;
  int k_tiles;
  int row_scales;
  FormatInfo format;  // With the weight's own element.

  BLOCKGEMM_HOST_DEVICE int64_t pitch() const {
    return k_tiles * CodeBytesPerRow(format.element, kTileK);
  }
};

struct QuantizeParams {
  StagedSlab slab;
  const uint8_t* values;
  DType type;
  Recipe recipe;
  const GlobalScale* global_scales;  // [rows]
  uint32_t* not_finite;              // Set if a value is, and otherwise left alone.

  // A block takes a tile of K in every row, or, where a scale spans a whole row, that row.
  BLOCKGEMM_HOST_DEVICE bool by_rows() const {
    return slab.format.block_k == 0 && slab.row_scales == 1;
  }
};

struct PackParams {
  StagedSlab slab;
  const float* global_multipliers;  // [rows]
  Packing packing;
  BlockLayout layout;
  // Where the slab's first row goes in each part of the weight.
  uint8_t* blocks;  // Or a plain weight's codes.
  uint8_t* plain_scales;
  float* multipliers;
  uint32_t* wide_scales;  // Set if a row has them, and otherwise left alone.

  BLOCKGEMM_HOST_DEVICE int padded_rows() const {
    const int unit = IsPlain(packing) ? kPlainRows : kBlockRows;
    return CeilDiv(slab.rows, unit) * unit;
  }
};

const void* QuantizeSlabKernel();  // Takes QuantizeParams.
const void* PackSlabKernel();      // Takes PackParams. Each warp packs one of the padded rows.

}  // namespace blockgemm::gpu

// What the host hands to the kernels.
#pragma once

#include <cstdint>

#include "kernels/formats/types.h"

namespace blockgemm::gpu {

// Which rows of X, the tokens, go to which matrix. No tile of tokens spans two matrices.
struct Groups {
  const int32_t* rows;  // [count]; null when each matrix has `even_rows`.
  int count;
  int even_rows;
  int tile_tokens;
};

// How prepare lays X out. operands.cuh draws each.
enum class OperandForm : uint8_t { kBf16Rows, kBf16Tiles, kE4M3Tiles };

struct Operands {
  uint8_t* values;
  float* block_scales;  // One per token and tile of K, for weights with float32 block scales.
  float* multipliers;   // [m]; NaN for a row that is not finite.
};

struct PrepareParams {
  const uint8_t* x;
  const uint8_t* x_scales;
  int m;
  int k;
  int k_tiles;
  DType type;
  bool quantized;
  bool vectors;  // X is 16-bit, and every row is whole, aligned 16-byte vectors.
  Recipe recipe;
  ScaleKind given_kind;
  float given_scale;
  const float* given_scales;  // One per matrix, in place of given_scale.
  uint32_t* call_largest;     // Bits of the largest magnitude in the call's finite rows.
  Groups groups;
  Operands operands;
  int row_warps_log2;  // Warps that share a row.
  int slices;          // Blocks that share a row: 1, 2 or 4.
};

struct FinishParams {
  const float* column_multipliers;  // [l, n]
  const float* bias;                // [l, n] or null
  const void* c;                    // Null when beta is 0.
  void* y;
  int n;
  float alpha;
  float beta;
  DType c_type;
  DType y_type;
  bool plain;  // No C, and Y takes two 16-bit columns in one aligned word.
};

struct MultiplyParams {
  PrepareParams prepare;
  FinishParams finish;
  const uint8_t* blocks;
  Element element;
  int row_blocks;  // Per matrix.
  int row_tiles;
  int token_tiles;  // An upper bound when groups.rows is set.
  int k_split;      // Warps of a portable block, or wgmma blocks of a cluster, that share K.
  // For wgmma alone:
  int stages;
  int early_stages;  // Stages of weights that are requested before X is ready.
  int band_tiles;    // Token tiles that are visited together.
  int cluster_log2;
  bool weights_read_once;
  bool paired;  // Two blocks with adjacent rows load X once for both.
};

}  // namespace blockgemm::gpu

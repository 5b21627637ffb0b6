// What the host hands to the kernels. Whatever it can work out for them, it does.
#pragma once

#include <cstdint>

#include "kernels/formats/types.h"
#include "kernels/gpu/compiled.h"
#include "kernels/gpu/layout/packed_layout.h"
#include "kernels/gpu/steps/divisor.h"
#include "kernels/gpu/vendor/unit.h"

namespace blockgemm::gpu {

inline constexpr int kPrepareWarps = 8;
inline constexpr int kChunkK = 8;      // Values that a thread of prepare handles at a time.
inline constexpr int kHeldChunks = 4;  // Chunks that it keeps in registers between its two passes.

// The spare 64 bytes put the two tokens that a quarter warp reads into different banks.
BLOCKGEMM_HOST_DEVICE constexpr int Bf16RowPitch(int k_tiles) { return k_tiles * kTileK * 2 + 64; }

struct Group {
  int matrix;
  int rows;
  int first_row;
  int first_tile;
};

struct alignas(16) TokenTile {
  int matrix;
  int first_row;
  int tokens;  // 0 for a tile past the last.
};

// Which rows of X, the tokens, go to which matrix. No tile of tokens spans two matrices.
struct Groups {
  const int32_t* rows;  // [count]; null when each matrix has `even_rows`.
  int count;
  Divisor even_rows;
  Divisor even_tiles;
  Divisor tile_tokens;
  const TokenTile* tiles;     // In a feed-forward layer: every tile, in place of the counts.
  const int32_t* expert_ids;  // In an unsorted layer: each row is a tile, and this its matrix.
};

// How prepare lays X out. operands.cuh and codes.cuh draw them.
enum class OperandForm : uint8_t { kBf16Rows, kBf16Tiles, kE4M3Tiles, kCodes };
inline constexpr int kOperandForms = 4;

// Whether any kernel reads the form, and so whether prepare is compiled to write it.
constexpr bool IsCompiled(OperandForm form) {
  if (form == OperandForm::kCodes) return kScaledArchitecture != 0 || kHasCublasLt;
  return form == OperandForm::kBf16Rows || kHasWgmma;
}

// How kCodes departs from the natural order, within a tile of K and its four runs of 32 values.
struct CodeOrder {
  bool evens_first : 1;  // A run of FP8 has its even words first, as in the packed weight.
  bool by_lane : 1;      // Quarter 0 of each run comes first, then quarter 1, and so on.
  bool for_library : 1;  // Scales go to Operands::block_scales, as TiledScaleOffset says.
};

struct Operands {
  uint8_t* values;
  float* block_scales;  // One per token and tile of K, for weights with float32 block scales.
  float* multipliers;   // [m]; NaN for a row that is not finite.
  bool meets_swizzled;  // The weights are swizzled, so a row keeps the order of its chunks.
};

// Lets the first product of an expert layer prepare X for the second, in its epilogue.
struct Handover {
  Operands operands;  // Without values if it does not.
  Recipe recipe;
  int k_tiles;
};

// What prepare is compiled for. Aligned bf16 rows have code of their own for each format's usual
// recipe, with half the instructions; one general version serves every other input. A Format
// converts by value.
enum class InputCase : uint8_t { kUnquantized = kActivationFormatCount, kGeneral };
inline constexpr int kInputCases = kActivationFormatCount + 2;

// `recipe` with the fields that a case fixes set to their values.
BLOCKGEMM_HOST_DEVICE constexpr Recipe Assume(InputCase input_case, Recipe recipe) {
  if (input_case == InputCase::kGeneral) return recipe;
  if (input_case == InputCase::kUnquantized) return {};
  recipe.quantizes = true;
  recipe.format = static_cast<Format>(input_case);
  recipe.element = InfoOf(recipe.format).element;
  recipe.rule = recipe.format == Format::kMxfp8 ? MxRule::kRceil : MxRule::kEven;
  return recipe;
}

// A kernel that prepares its own tokens has versions for weight-only calls and for its weights' own
// format of Q. MXFP4 weights meet MXFP8 activations as often as their own.
constexpr InputCase FusedCase(Packing packing, InputCase input_case) {
  const bool is_for_q = packing == Packing::kMxfp4 || packing == Packing::kLiftedMxfp4;
  if (is_for_q && input_case == static_cast<InputCase>(Format::kMxfp8)) return input_case;
  const bool foreign = input_case < InputCase::kUnquantized &&
                       PackingOf(InfoOf(static_cast<Format>(input_case))) != Blocked(packing);
  return foreign ? InputCase::kGeneral : input_case;
}

// The first bytes of the first streams of weights, which a call asks L2 to fetch as it starts.
struct Prefetch {
  const uint8_t* first;
  int stride;
  int bytes;
  int streams;
};

inline constexpr int kArrivalCounters = 48;

struct PrepareParams {
  const uint8_t* x;
  int m;
  int k;
  int k_tiles;
  int row_warps_log2;  // Warps that share a row.
  int slices;          // Blocks that share a row: 1, 2 or 4.
  InputCase input_case;
  DType type;
  bool quantized;
  bool vectors;  // Every row is whole, aligned chunks: of 16 bits, or of E4M3 without byte scales.
  Recipe recipe;
  ScaleKind given_kind;
  CodeOrder code_order;
  float given_scale;
  const float* given_scales;  // One per matrix, in place of given_scale.
  const uint8_t* x_scales;
  uint32_t* call_largest;  // Bits of the largest magnitude in the call's finite rows.
  int32_t* arrivals;       // kArrivalCounters of multiply's, to be cleared; or null.
  Groups groups;
  Operands operands;
  Prefetch prefetch;
};

// All but kGeneral take two columns of Y in one aligned store. The first three have no C, and a
// DType converts to them by value. kWithC has one of Y's type and alignment.
enum class OutputCase : uint8_t { kBf16, kF16, kF32, kWithC, kGeneral };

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
  OutputCase output_case;
};

// What every family's multiply takes. One that needs more derives its own from this.
struct MultiplyParams {
  PrepareParams prepare;
  FinishParams finish;
  const uint8_t* blocks;
  int block_row_bytes;
  int row_blocks;  // Per matrix.
  int row_tiles;
  int k_split_log2;  // Warps of a block that share K.
  Element element;
  bool waits_for_tiles;  // The previous kernel writes groups.tiles.
  uint8_t tile_groups;   // As in BlockLayout.
};

// The weight's own layout, which is a constant for every packing but INT4's.
template <Packing kPacking>
BLOCKGEMM_HOST_DEVICE constexpr BlockLayout LayoutIn(const MultiplyParams& params) {
  return LayoutOf(kPacking, params.tile_groups);
}

}  // namespace blockgemm::gpu

// The kernels that surround a feed-forward layer's two multiplies, and what the host hands to them:
//
//   [weigh] --> sort --> multiply --> gate --> multiply --> combine
//
// A route is one token's visit to one expert, numbered token * top_k + j. Sorted by expert, the
// routes are the rows of both products. A Handover leaves out gate. A few routes stay unsorted, and
// the multiplies then do the work of sort and gate.
#pragma once

#include <cstdint>

#include "kernels/gating.h"
#include "kernels/gpu/moe/listed_prefetch.h"
#include "kernels/gpu/steps/params.h"

namespace blockgemm::gpu {

inline constexpr int kFfnThreads = kPrepareWarps * kLanes;  // In a block of sort or gate.
inline constexpr int kMostGateWarps = 32;  // Where a few long rows have a block each.
inline constexpr int kCombineThreads = 128;
inline constexpr int kMostTerms = 256;      // Of a token.
inline constexpr int kCombinedColumns = 8;  // Of each thread.

// Where sort has put a route.
struct Route {
  static constexpr int kElsewhere = -1;
  static constexpr int kBadId = -2;

  // For an id that names no expert.
  BLOCKGEMM_HOST_DEVICE static int WithoutRow(int id) { return id == -1 ? kElsewhere : kBadId; }

  int row;      // Or one of the above.
  Group group;  // Its expert's, in the operands of the second product.
};

// The tiles of one product's tokens, in order, and then empty ones up to `count`.
struct TileList {
  TokenTile* tiles;
  int count;
  Divisor tokens;          // Of a tile, at most.
  Divisor step;            // As Schedule::token_step.
  Divisor operand_tokens;  // Of a tile of prepared operands, which is 1 if they are gathered.
};

// Lets a kernel start on an expert while the one before still works on others. Sort sets it up.
struct Progress {
  int32_t* unfinished;  // [experts]: output tiles of the first product. Null if kernels take turns.
  // Null unless gate takes part.
  int32_t* unprepared;   // [experts]: rows that it has yet to prepare.
  int32_t* row_experts;  // Of each sorted row, and -1 past the last.
};

// Gives each route a row of X of its own, times the route's weight. The grid is [route].
struct WeighParams {
  const void* x;
  const float* expert_weights;
  void* weighted;
  int k;
  Divisor top_k;
  DType type;
};
const void* WeighKernel();

// The grid has listing blocks, then placing blocks, then those that prepare rows.
struct SortParams {
  PrepareParams prepare;      // m counts the rows to prepare: routes, or with `sources` rows of X.
  const int32_t* expert_ids;  // Null in a dense layer.
  int route_count;
  Divisor routes_per_row;  // Of X.
  int listing_blocks;
  int placing_blocks;  // Without `sources` there are none: a block places the routes that it
                       // prepares.
  int placed_routes;   // By each of them.
  int block_rows;      // That each later block prepares.
  ListedPrefetch prefetch;
  TileList first_tiles;
  TileList second_tiles;
  Route* routes;
  int32_t* sources;  // Gets each sorted row's row of X, which is then prepared only once.
  int32_t* claimed;  // Both products' Gather::claimed, to be cleared.
  int row_tiles;     // Of the first product, for each of its tiles of tokens.
  Progress progress;
};
const void* SortKernel(OperandForm form, InputCase input_case);

struct GateParams {
  PrepareParams prepare;  // X is `gated`.
  const Route* routes;
  const float* first_product;  // Null if its epilogue has already written `gated`.
  uint16_t* gated;
  Gate gate;
  int block_routes;
  Progress progress;
  bool measures;  // Find the call's largest magnitude, and prepare nothing yet.
};
const void* GateKernel(OperandForm form, InputCase input_case);

// The grid is [token, run of columns].
struct CombineParams {
  const Route* routes;        // Null if they are unsorted, and each is its own row.
  const int32_t* expert_ids;  // Null in a dense layer.
  int experts;
  const float* expert_weights;  // Null for weights of 1.
  const void* second_product;
  void* y;
  int n;
  int top_k;
  DType y_type;
  bool vectors;  // Rows of Y and of the product are whole, aligned vectors.
};
// For a second product in bf16 or float32.
const void* CombineKernel(DType product_type);

}  // namespace blockgemm::gpu

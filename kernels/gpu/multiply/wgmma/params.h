// What the host hands to the wgmma kernel.
#pragma once

#include "kernels/gating.h"
#include "kernels/gpu/steps/params.h"

namespace blockgemm::gpu {

// The order of the work: down N within a band of token tiles, band after band. The
// blocks that run together then share their weights and their X in L2.
struct Walk {
  // One round of even groups needs no walk, which takes half a microsecond: the grid is then
  // [token tile][row tile or pair][block of a cluster].
  bool by_grid;
  int work;      // Output tiles, or pairs of them.
  int clusters;  // They take the pieces of work in turn.
  Divisor cluster_blocks;
  Divisor band_work;
  Divisor band_tiles;
  Divisor last_band_tiles;
  int last_band;
};

struct WgmmaParams : MultiplyParams {
  bool weights_read_once;
  bool persistent;     // A block takes many tiles.
  bool paired;         // Two blocks load their wide operand once for both.
  int k_split;         // Blocks that share K.
  void* exchange;      // If not null, they are no cluster, and each has a copy of its sums here.
  int exchange_pitch;  // In fours of sums.
  int partial_sums;    // Their offset in shared memory: that of the stages, or past them.
  int resident;        // Likewise, of the tokens that a fused block keeps.
  int stages;
  int stages_in_flight;
  int early_stages;  // Stages of weights that are requested before X is ready.
  Walk walk;
  // Of a fused block, as in UnsortedFeed.
  bool in_layer;
  Divisor routes_per_row;
  const float* first_product;
  Gate gate;
  Prefetch next_weights;
};

// Takes WgmmaParams. `tile` indexes kWgmmaTiles.
template <Packing kPacking, Unit kUnit>
const void* WgmmaKernel(int tile, InputCase input_case);

}  // namespace blockgemm::gpu

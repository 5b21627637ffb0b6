// How the wgmma kernel's blocks are launched, and how each divides its shared memory.
#pragma once

#include "kernels/gpu/multiply/family.h"
#include "kernels/gpu/multiply/wgmma/tiles.h"

namespace blockgemm::gpu {

// The blocks of a pair take adjacent rows, unless the tile is swapped: then they share out tokens.
inline bool PairsRows(const Variant& variant) {
  return variant.paired && !kWgmmaTiles[variant.tile].swapped;
}

// With one to a multiprocessor.
int BlocksAtOnce(const Device& device, int cluster);

// The most workspace that partial sums take, where they pass through L2.
int64_t MostExchangeBytes(int64_t m);

// The stages that fit beside `other_bytes`.
int MostStages(const Device& device, const WgmmaShared& shared, int other_bytes = 0);

// Tokens that a fused block can keep beside enough stages, with two warps to prepare each.
int MostResidentTokens(const Device& device, const Variant& variant, const WeightShape& shape);

struct WgmmaSchedule : Schedule {
  WgmmaSchedule(const Device& device, const Variant& variant, const Problem& problem,
                const OperandCases& cases);

  // As in WgmmaParams.
  bool persistent;
  int stages;
  int stages_in_flight;
  int partial_sums;
  int resident;
  int64_t exchange = 0;  // An offset in the workspace.
  int exchange_pitch = 0;

 private:
  // For a block that takes `block_tiles` output tiles, and may be `alone` on its multiprocessor.
  void DivideShared(const Device& device, const Variant& variant, const Problem& problem,
                    int64_t block_tiles, bool alone, bool unsorted);
};

}  // namespace blockgemm::gpu

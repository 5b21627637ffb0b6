// The two warps that fill the wgmma kernel's ring of stages.
#pragma once

#include "kernels/gpu/multiply/wgmma/params.h"
#include "kernels/gpu/multiply/wgmma/ring.cuh"
#include "kernels/gpu/multiply/wgmma/tiles.h"
#include "kernels/gpu/multiply/wgmma/walk.cuh"
#include "kernels/gpu/vendor/cuda/hopper.cuh"

namespace blockgemm::gpu {

template <Packing kPackingValue, Unit kUnitValue, int kTileIndex>
struct WgmmaConfig {
  using Params = WgmmaParams;
  static constexpr Packing kPacking = kPackingValue;
  static constexpr Unit kUnit = kUnitValue;
  static constexpr WgmmaTile kTile = kWgmmaTiles[kTileIndex].For(kPacking, kUnit);
  static constexpr WgmmaShared kShared{kTile, kPacking, kUnit};
  static constexpr bool kFloatScale = LayoutOf(kPacking).float_scale;
  static constexpr int kConsumers = kTile.consumers();
  static constexpr int kThreads = kTile.threads();
  static constexpr bool kBorrowsRegisters = kTile.borrows_registers();
  static constexpr bool kFetchesAhead = kConsumers <= 2;
  static constexpr bool kHasOtherLoops = false;
  // X counts on a barrier of its own, so that the weights can be waited for alone.
  static constexpr bool kOperandsApart = kTile.streams() && !kTile.fused;
};

// Calls visit(first k tile, count) for each stage of an output tile, once the stage is free.
template <typename Config, typename Visit>
BLOCKGEMM_DEVICE void FillStages(const WgmmaParams& params, Ring<Config>& ring, Visit visit) {
  constexpr int kDepth = Config::kTile.depth;
  const int k_tiles = params.prepare.k_tiles;
#pragma unroll 1
  for (int first = SplitRank<Config>(params) * kDepth; first < k_tiles;
       first += kDepth * params.k_split) {
    ring.WaitUntilEmpty();
    visit(first, kDepth == 1 ? 1 : min(kDepth, k_tiles - first));
    ring = ring.Next();
  }
}

// In a layer's first product, whose grid has a layer of blocks for each route. Memory would
// otherwise idle from its last weights until the second product is under way.
BLOCKGEMM_DEVICE void PrefetchNextWeights(const Prefetch& next, int expert) {
  const int blocks = gridDim.x * gridDim.y;
#pragma unroll 1
  for (int stream = blockIdx.y * gridDim.x + blockIdx.x; stream < next.streams; stream += blocks) {
    if (ElectLane())
      PrefetchToL2(next.first + (int64_t{expert} * next.streams + stream) * next.stride,
                   next.bytes);
  }
}

// Weights do not depend on prepare, so the first stages are requested at once. Only a few: copies
// complete in order, and X would have to wait behind all of them. A tile that streams keeps only a
// few in flight at any time, and so may go on to fill its ring while X is not ready.
template <typename Config>
BLOCKGEMM_DEVICE void ProduceWeights(const WgmmaParams& params, Ring<Config> ring,
                                     OutputTiles<Config> tiles) {
  constexpr WgmmaTile kTile = Config::kTile;
  constexpr WgmmaShared kShared = Config::kShared;
  constexpr int kRowGroups = kTile.row_groups;
  constexpr int kChunkGroups = CeilDiv(kRowGroups, kTile.chunks);
  constexpr int kPadding = Config::kFloatScale && !kTile.swapped ? 128 - 16 : 0;
  const uint64_t policy = params.weights_read_once ? kEvictFirst : kEvictNormal;
  const int block_bytes = LayoutIn<Config::kPacking>(params).bytes();
  int early_stages = params.early_stages;
  int spare_requests = params.stages_in_flight;
  Ring<Config> oldest = ring;
  tiles.ForEach([&](const OutputTile& tile) {
    const int first_block = tile.tokens.matrix * params.row_blocks;
    FillStages(params, ring, [&](int k_tile, int count) {
      if (early_stages-- == 0) WaitForPreviousKernel();
      if (kTile.streams() && --spare_requests < 0) {
        oldest.WaitForWeights();
        oldest = oldest.Next();
        spare_requests = 0;
      }
      if (!ElectLane()) return;
      const int bytes = count * (kTile.swapped ? kShared.block_bytes : block_bytes) - kPadding;
      ArriveAndExpect(ring.full(), kRowGroups * bytes + (kTile.swapped ? kTile.chunks * 16 : 0));
#pragma unroll
      for (int group = 0; group < kRowGroups; ++group) {
        // A warpgroup past the last row works on the last block, and stores nothing.
        const int row_block = min(tile.row_tile * kRowGroups + group, params.row_blocks - 1);
        const uint8_t* from = params.blocks +
                              int64_t{first_block + row_block} * params.block_row_bytes +
                              k_tile * block_bytes;
        const uint32_t stage = SharedAddress(ring.stage());
        const uint32_t to = stage + kShared.blocks + group * kTile.depth * kShared.block_bytes;
        if (kTile.swapped && group % kChunkGroups == 0) {
          BulkCopy(stage + kShared.weight_scales + group / kChunkGroups * 16, from + bytes, 16,
                   ring.full());
        }
        if (!kTile.swapped || !params.paired) {
          BulkCopy(to, from, bytes, ring.full(), policy);
        } else if (group % 2 == PairRank()) {
          BulkCopyToPair(to, from, bytes, ring.full(), policy);
        }
      }
    });
    if constexpr (Config::kTile.fused) PrefetchNextWeights(params.next_weights, tile.tokens.matrix);
  });
}

template <typename Config>
BLOCKGEMM_DEVICE void ProduceOperands(const WgmmaParams& params, Ring<Config> ring,
                                      OutputTiles<Config> tiles) {
  constexpr int kTileBytes = Config::kShared.x_tile_bytes;
  constexpr int kScaleBytes = Config::kShared.x_scale_bytes;
  const Operands& operands = params.prepare.operands;
  const bool takes_half = Config::kTile.swapped && params.paired;
  tiles.ForEach([&](const OutputTile& tile) {
    const int64_t first_tile = int64_t{tile.token_tile} * params.prepare.k_tiles;
    const auto index = [&](int k_tile) {
      return takes_half ? (first_tile + k_tile) * 2 + PairRank() : first_tile + k_tile;
    };
    WaitForPreviousKernel();
    FillStages(params, ring, [&](int k_tile, int count) {
      if (!ElectLane()) return;
      const uint32_t stage = SharedAddress(ring.stage());
      const uint8_t* from = operands.values + index(k_tile) * kTileBytes;
      ArriveAndExpect(ring.operands_full(), count * (kTileBytes + kScaleBytes));
      if (IsPaired<Config>(params) && !takes_half) {
        const int half = count * kTileBytes / 2;
        BulkCopyToPair(stage + PairRank() * half, from + PairRank() * half, half,
                       ring.operands_full());
      } else {
        BulkCopy(stage, from, count * kTileBytes, ring.operands_full());
      }
      if constexpr (kScaleBytes > 0) {
        BulkCopy(stage + Config::kShared.x_scales,
                 operands.block_scales + index(k_tile) * Config::kTile.tokens, count * kScaleBytes,
                 ring.operands_full());
      }
    });
  });
}

}  // namespace blockgemm::gpu

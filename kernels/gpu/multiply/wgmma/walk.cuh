// The output tiles that a block of the wgmma kernel takes.
#pragma once

#include "kernels/gpu/multiply/wgmma/params.h"
#include "kernels/gpu/multiply/wgmma/routes.cuh"
#include "kernels/gpu/steps/groups.cuh"
#include "kernels/gpu/vendor/cuda/hopper.cuh"

namespace blockgemm::gpu {

// A block's cluster either splits K or is a pair.
template <typename Config>
BLOCKGEMM_DEVICE bool IsPaired(const WgmmaParams& params) {
  return Config::kTile.pairs() && params.paired;
}

template <typename Config>
BLOCKGEMM_DEVICE int SplitRank(const WgmmaParams& params) {
  if (params.exchange != nullptr) return blockIdx.x;
  return IsPaired<Config>(params) ? 0 : RankInCluster();
}

BLOCKGEMM_DEVICE int PairRank() { return RankInCluster(); }

struct OutputTile {
  int row_tile;
  int token_tile;
  TokenTile tokens;
};

// Finds the first tile on construction. For whole warps.
template <typename Config>
class OutputTiles {
 public:
  BLOCKGEMM_DEVICE explicit OutputTiles(const WgmmaParams& params) : params_(params) {
    if (params.walk.by_grid) {
      const Groups& groups = params.prepare.groups;
      Place(blockIdx.y, blockIdx.z,
            HasRoutes() ? RouteTile(groups, blockIdx.z) : EvenTokenTile(groups, blockIdx.z));
      if (HasRoutes() && tile_.tokens.tokens == 0) work_ = params.walk.work;
    } else {
      AwaitTiles(params);
      if (HasRoutes()) present_routes_ = CountPresentRoutes(params.prepare);
      // Not %clusterid, which is assembled as a float32 product and fails past 12 million blocks.
      work_ = static_cast<int>(blockIdx.x) / params.walk.cluster_blocks;
      Seek();
    }
  }

  template <typename Visit>
  BLOCKGEMM_DEVICE void ForEach(Visit visit) {
#pragma unroll 1
    while (work_ < params_.walk.work) {
      visit(tile_);
      if constexpr (!Config::kTile.may_persist()) return;
      work_ += params_.walk.clusters;
      Seek();
    }
  }

 private:
  BLOCKGEMM_DEVICE bool HasRoutes() const {
    return Config::kTile.fused && params_.prepare.groups.expert_ids != nullptr;
  }

  // Moves on to the first piece of work that has tokens.
  BLOCKGEMM_DEVICE void Seek() {
    if (HasRoutes() && present_routes_ < params_.prepare.m) return SeekPresentRoute();
    const Walk& walk = params_.walk;
#pragma unroll 1
    for (; work_ < walk.work; work_ += walk.clusters) {
      const int band = work_ / walk.band_work;
      const int within = work_ - band * walk.band_work.value();
      const Divisor width = band == walk.last_band ? walk.last_band_tiles : walk.band_tiles;
      const int row_unit = within / width;
      const int token_tile = band * walk.band_tiles.value() + within - row_unit * width.value();
      const Groups& groups = params_.prepare.groups;
      const TokenTile tokens =
          HasRoutes() ? RouteTile(groups, token_tile) : FindTokenTile(groups, token_tile);
      if (tokens.tokens > 0) return Place(row_unit, token_tile, tokens);
    }
  }

  // Only the present routes' tiles are dealt out. A block may otherwise meet no other route than
  // one that is absent, and idle throughout.
  BLOCKGEMM_DEVICE void SeekPresentRoute() {
    if (work_ < present_routes_ * params_.row_tiles) {
      const int route = FindPresentRoute(params_.prepare, work_ % present_routes_);
      Place(work_ / present_routes_, route, RouteTile(params_.prepare.groups, route));
    } else {
      work_ = params_.walk.work;
    }
  }

  // A pair shares the wide operand: its blocks take adjacent rows, or, swapped, a tile's two halves
  // of the tokens. The second half may have none.
  BLOCKGEMM_DEVICE void Place(int row_unit, int token_tile, const TokenTile& tokens) {
    tile_ = {row_unit, token_tile, tokens};
    if constexpr (Config::kTile.swapped) {
      tile_.tokens.first_row += PairRank() * Config::kTile.tokens;
      tile_.tokens.tokens -= PairRank() * Config::kTile.tokens;
    } else if (IsPaired<Config>(params_)) {
      tile_.row_tile = row_unit * 2 + PairRank();
    }
  }

  const WgmmaParams& params_;
  int work_ = 0;
  int present_routes_ = 0;
  OutputTile tile_;
};

}  // namespace blockgemm::gpu

// The routes of an unsorted layer, each a tile of one token. A route is present if its expert is in
// this stack; where a model is spread over many GPUs, few are. Call these with whole warps.
#pragma once

#include "kernels/gpu/steps/params.h"
#include "kernels/gpu/vendor/cuda/primitives.cuh"

namespace blockgemm::gpu {

BLOCKGEMM_DEVICE TokenTile RouteTile(const Groups& groups, int route) {
  const int expert = groups.expert_ids[route];
  return {expert, route, expert >= 0 && expert < groups.count ? 1 : 0};
}

// A bit for each of the 32 routes from `first`.
BLOCKGEMM_DEVICE uint32_t PresentRoutes(const PrepareParams& params, int first) {
  const int route = first + Lane();
  return LanesWhere(route < params.m && RouteTile(params.groups, route).tokens > 0);
}

BLOCKGEMM_DEVICE int CountPresentRoutes(const PrepareParams& params) {
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < params.m; first += kLanes)
    count += __popc(PresentRoutes(params, first));
  return count;
}

// The present route that follows `earlier` others. There must be one.
BLOCKGEMM_DEVICE int FindPresentRoute(const PrepareParams& params, int earlier) {
#pragma unroll 1
  for (int first = 0;; first += kLanes) {
    const uint32_t present = PresentRoutes(params, first);
    const int up_to_lane = __popc(present << (kLanes - 1 - Lane()));
    if (earlier < __popc(present)) return first + FirstLaneWhere(up_to_lane > earlier);
    earlier -= __popc(present);
  }
}

}  // namespace blockgemm::gpu

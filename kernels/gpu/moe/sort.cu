// Sorts a layer's routes by expert and prepares X for the first product, in one launch.
//
// A product that gathers its tokens has each row of X prepared once, while other blocks place the
// routes. Any other has a row prepared for every route, by the block that places it.
#include "kernels/gpu/moe/census.cuh"
#include "kernels/gpu/steps/prepare.cuh"

namespace blockgemm::gpu {
namespace {

// Loads that a thread has in flight while it counts, and while it also holds a row of X.
constexpr int kManyIds = 16;
constexpr int kFewIds = 4;

BLOCKGEMM_DEVICE Route Unrouted(int id) { return {Route::WithoutRow(id), {}}; }

// Multiply cannot ask for weights before it has the list of tiles, so the listing blocks ask too.
BLOCKGEMM_DEVICE void PrefetchAndListTiles(const SortParams& params, const Census& census) {
  const int warp = Warp() * params.listing_blocks + blockIdx.x;
  const int warps = kPrepareWarps * params.listing_blocks;
  const ListedPrefetch& listed = params.prefetch;
  for (int stream = warp; stream < listed.prefetch.streams; stream += warps) {
    const TokenTile tile = census.TileAt(params.first_tiles, stream / listed.row_blocks);
    if (tile.tokens > 0 && Lane() == 0)
      PrefetchToL2(listed.StartOf(stream, tile.matrix), listed.prefetch.bytes);
  }
  const auto fill = [&](const TileList& list, int first) {
    for (int index = first; index < list.count; index += warps) {
      const TokenTile tile = census.TileAt(list, index);
      if (Lane() == 0) list.tiles[index] = tile;
    }
  };
  // Short lists go to different warps, and to those that had nothing to ask for.
  fill(params.first_tiles, warps - 1 - warp);
  fill(params.second_tiles, (warps + warps / 2 - 1 - warp) % warps);
  if (warp == 0 && Lane() < 2) params.claimed[Lane()] = 0;
  const Progress& progress = params.progress;
  const int experts = progress.unfinished == nullptr ? 0 : params.prepare.groups.count;
  for (int expert = warp * kLanes + Lane(); expert < experts; expert += warps * kLanes) {
    progress.unfinished[expert] = census.TilesOf(expert, params.first_tiles) * params.row_tiles;
    if (progress.unprepared != nullptr) progress.unprepared[expert] = census.RowsOf(expert);
  }
}

BLOCKGEMM_DEVICE void PlaceRoutes(const SortParams& params, const Census& census, int first) {
  census.TabulateGroups();
  const int end = min(first + params.placed_routes, params.route_count);
  int32_t* const row_experts = params.progress.row_experts;
#pragma unroll 1
  for (int index = first + threadIdx.x; index < end; index += kFfnThreads) {
    const int id = census.IdOf(index);
    Route route = Unrouted(id);
    if (census.IsExpert(id)) {
      route.group = census.SecondGroup(id);
      route.row = route.group.first_row + census.TakePlace(id);
      params.sources[route.row] = index / params.routes_per_row;
      if (row_experts != nullptr) row_experts[route.row] = id;
    }
    if (row_experts != nullptr && index >= census.Rows()) row_experts[index] = -1;
    params.routes[index] = route;
  }
}

// As many blocks to a multiprocessor as leave each thread the registers that it needs.
constexpr int SortingBlocks(OperandForm form, InputCase input) {
  if (form == OperandForm::kCodes) return 2;
  return input == InputCase::kGeneral ? 3 : 4;
}

template <OperandForm kForm, int kCaseIndex>
__global__ void __launch_bounds__(kFfnThreads, SortingBlocks(kForm, InputCase{kCaseIndex}))
    Sort(const __grid_constant__ SortParams params) {
  __shared__ uint32_t maxima[kPrepareWarps];
  __shared__ int ids[kFfnThreads];
  __shared__ int places[kFfnThreads];
  const PrepareParams& prepare = params.prepare;
  LetMultiplyStart<kForm>(prepare);
  const Census census(params, reinterpret_cast<int32_t*>(DynamicShared()));
  const int placing_block = static_cast<int>(blockIdx.x) - params.listing_blocks;
  const int block = placing_block - params.placing_blocks;
  if (block < 0) {
    const int first = max(placing_block, 0) * params.placed_routes;
    census.Count<kManyIds>(first);
    return placing_block < 0 ? PrefetchAndListTiles(params, census)
                             : PlaceRoutes(params, census, first);
  }

  const bool by_route = params.sources == nullptr;
  const Team team{prepare.row_warps_log2};
  const int first = block * params.block_rows;
  const int count = min(params.block_rows, prepare.m - first);
  const auto place_routes = [&] {
    const int thread = threadIdx.x;
    const int id = thread < count ? census.IdOf(first + thread) : -1;
    census.Count<kFewIds>(first);
    ids[thread] = id;
    if (census.IsExpert(id)) places[thread] = census.TakePlace(id);
    __syncthreads();
  };
  // Where the block's row `own` goes, or a negative row if nowhere.
  const auto destination = [&](int own) -> Route {
    if (!by_route) return {first + own, {}};
    Route route = Unrouted(ids[own]);
    Group group{};
    if (census.IsExpert(ids[own])) {
      census.FindGroups(ids[own], group, route.group);
      route.row = group.first_row + places[own];
    }
    if (team.rank() == 0) params.routes[first + own] = route;
    return {route.row, group};
  };
#pragma unroll 1
  for (int done = 0; done < count; done += kPrepareWarps >> team.warps_log2) {
    const int own = done + team.index();
    const int x_row = by_route ? (first + own) / params.routes_per_row : first + own;
    WithPreparer<InputCase{kCaseIndex}, kHeldChunks, /*kMayBeCodes=*/false>(
        prepare, prepare.x, x_row, own < count, [&](auto preparer) {
          if (done == 0 && by_route) place_routes();  // While X is on its way.
          const uint32_t largest = preparer.Largest(maxima);
          if (own >= count) return;
          const Route to = destination(own);
          if (to.row < 0) return;
          preparer.Write(
              largest, preparer.Scaler(to.group.matrix),
              WriterFor<kForm, InputCase{kCaseIndex}>(prepare, to.group, to.row, team.rank()),
              prepare.operands.multipliers + to.row);
        });
    __syncthreads();  // `maxima` is used again.
  }
}

}  // namespace

const void* SortKernel(OperandForm form, InputCase input_case) {
  return KernelFor(form, input_case,
                   []<OperandForm kForm, int kCaseIndex>(Version<kForm, kCaseIndex>) {
                     return Handle(Sort<kForm, kCaseIndex>);
                   });
}

}  // namespace blockgemm::gpu

// Finds the matrix that a row or a tile of tokens belongs to. Row counts are read on the device, so
// that a launch does not depend on them. Call these with whole warps.
#pragma once

#include "kernels/gpu/layout/packed_layout.h"
#include "kernels/gpu/steps/params.h"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {

BLOCKGEMM_DEVICE int SumUpToLane(int value) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int earlier = FromLane(value, Lane() - distance);
    if (Lane() >= distance) value += earlier;
  }
  return value;
}

BLOCKGEMM_DEVICE Group EvenGroup(const Groups& groups, int matrix) {
  const int rows = groups.even_rows.value();
  return {matrix, rows, matrix * rows, matrix * groups.even_tiles.value()};
}

// The group that holds tile `index` if kByTile, else row `index`. Past the last of uneven groups it
// has no rows.
template <bool kByTile>
BLOCKGEMM_DEVICE Group FindGroup(const Groups& groups, int index) {
  if (__builtin_expect(groups.rows == nullptr, true)) {
    return EvenGroup(groups, index / (kByTile ? groups.even_tiles : groups.even_rows));
  }
  int rows_before = 0;
  int tiles_before = 0;
  for (int first = 0; first < groups.count; first += kLanes) {
    const int rows = first + Lane() < groups.count ? groups.rows[first + Lane()] : 0;
    const int tiles = (rows + groups.tile_tokens.value() - 1) / groups.tile_tokens;
    const int end_row = rows_before + SumUpToLane(rows);
    const int end_tile = tiles_before + SumUpToLane(tiles);
    const int lane = FirstLaneWhere(index < (kByTile ? end_tile : end_row));
    if (lane >= 0) {
      return {first + lane, FromLane(rows, lane), FromLane(end_row - rows, lane),
              FromLane(end_tile - tiles, lane)};
    }
    rows_before = FromLane(end_row, kLanes - 1);
    tiles_before = FromLane(end_tile, kLanes - 1);
  }
  return {0, 0, 0, index};
}

BLOCKGEMM_DEVICE TokenTile TileOfGroup(const Groups& groups, const Group& group, int tile) {
  const int skipped = (tile - group.first_tile) * groups.tile_tokens.value();
  return {group.matrix, group.first_row + skipped,
          min(group.rows - skipped, groups.tile_tokens.value())};
}

BLOCKGEMM_DEVICE TokenTile EvenTokenTile(const Groups& groups, int tile) {
  return TileOfGroup(groups, EvenGroup(groups, tile / groups.even_tiles), tile);
}

BLOCKGEMM_DEVICE TokenTile FindTokenTile(const Groups& groups, int tile) {
  if (groups.tiles != nullptr) return groups.tiles[tile];
  return TileOfGroup(groups, FindGroup<true>(groups, tile), tile);
}

// Before multiply looks for a tile. In a feed-forward layer the next kernel is ours too, and may
// start as soon as the lists that it reads are written.
BLOCKGEMM_DEVICE void AwaitTiles(const MultiplyParams& params) {
  if (params.prepare.groups.tiles == nullptr) return;
  if (params.waits_for_tiles) WaitForPreviousKernel();
  LetNextKernelStart();
}

}  // namespace blockgemm::gpu

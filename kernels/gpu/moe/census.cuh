// One block's view of a layer's routing.
//
// Every block that needs it counts all ids for itself. That costs less than waiting for a launch
// that does, and tells the block where its own routes belong. The order within an expert varies
// from run to run, which no result depends on.
#pragma once

#include "kernels/gpu/moe/params.h"
#include "kernels/gpu/steps/groups.cuh"

namespace blockgemm::gpu {

class Census {
 public:
  // `shared` has two words for each expert, or four if the block calls TabulateGroups.
  BLOCKGEMM_DEVICE Census(const SortParams& params, int32_t* shared)
      : params_(params), rows_(shared) {}

  BLOCKGEMM_DEVICE int IdOf(int route) const {
    return params_.expert_ids == nullptr ? 0 : params_.expert_ids[route];
  }
  BLOCKGEMM_DEVICE bool IsExpert(int id) const { return id >= 0 && id < experts(); }

  // Counts each expert's routes: all, and those before `first`. For the whole block, whose threads
  // each have kBatch loads in flight.
  template <int kBatch>
  BLOCKGEMM_DEVICE void Count(int first) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < 2 * experts(); i += kFfnThreads) rows_[i] = 0;
    __syncthreads();
#pragma unroll 1
    for (int batch = threadIdx.x; batch < params_.route_count; batch += kBatch * kFfnThreads) {
      int ids[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int route = batch + i * kFfnThreads;
        ids[i] = route < params_.route_count ? IdOf(route) : -1;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!IsExpert(ids[i])) continue;
        atomicAdd(rows_ + ids[i], 1);
        if (batch + i * kFfnThreads < first) atomicAdd(earlier() + ids[i], 1);
      }
    }
    __syncthreads();
  }

  BLOCKGEMM_DEVICE int RowsOf(int expert) const { return rows_[expert]; }
  BLOCKGEMM_DEVICE int TilesOf(int expert, const TileList& list) const {
    return Tiles(rows_[expert], list.tokens);
  }

  // The next free place among an expert's rows, for one of this block's routes.
  BLOCKGEMM_DEVICE int TakePlace(int expert) const { return atomicAdd(earlier() + expert, 1); }

  // Finds every expert's group in the second product, for SecondGroup. For the whole block.
  BLOCKGEMM_DEVICE void TabulateGroups() const {
    int rows_before = 0;
    int tiles_before = 0;
#pragma unroll 1
    for (int first = 0; threadIdx.x < kLanes && first < experts(); first += kLanes) {
      const int expert = first + Lane();
      const int rows = expert < experts() ? rows_[expert] : 0;
      const int tiles = Tiles(rows, params_.second_tiles.operand_tokens);
      const int end_row = rows_before + SumUpToLane(rows);
      const int end_tile = tiles_before + SumUpToLane(tiles);
      if (expert < experts()) starts()[expert] = {end_row - rows, end_tile - tiles};
      rows_before = FromLane(end_row, kLanes - 1);
      tiles_before = FromLane(end_tile, kLanes - 1);
    }
    __syncthreads();
  }

  BLOCKGEMM_DEVICE Group SecondGroup(int expert) const {
    return {expert, rows_[expert], starts()[expert].row, starts()[expert].tile};
  }

  // Of all experts, after TabulateGroups.
  BLOCKGEMM_DEVICE int Rows() const { return starts()[experts() - 1].row + rows_[experts() - 1]; }

  // The rest are for whole warps.

  // An expert's rows are dealt to its tiles evenly, so that none is left with a thin remainder.
  BLOCKGEMM_DEVICE TokenTile TileAt(const TileList& list, int tile) const {
    const Groups groups{.rows = rows_, .count = experts(), .tile_tokens = list.tokens};
    const Group group = FindGroup<true>(groups, tile);
    if (group.rows == 0 || list.step.value() == list.tokens.value())
      return TileOfGroup(groups, group, tile);
    const int tiles = Tiles(group.rows, list.tokens);
    const int steps = Tiles(group.rows, list.step);
    const int index = tile - group.first_tile;
    const int each = steps / tiles;
    const int longer = steps - each * tiles;
    const int skipped = (index * each + min(index, longer)) * list.step.value();
    return {group.matrix, group.first_row + skipped,
            min(group.rows - skipped, (each + (index < longer)) * list.step.value())};
  }

  // An expert's group in each product's operands.
  BLOCKGEMM_DEVICE void FindGroups(int expert, Group& first, Group& second) const {
    int rows = 0;
    int first_tiles = 0;
    int second_tiles = 0;
#pragma unroll 1
    for (int other = Lane(); other < expert; other += kLanes) {
      rows += rows_[other];
      first_tiles += Tiles(rows_[other], params_.first_tiles.operand_tokens);
      second_tiles += Tiles(rows_[other], params_.second_tiles.operand_tokens);
    }
    first = {expert, rows_[expert], WarpSum(rows), WarpSum(first_tiles)};
    second = {expert, first.rows, first.first_row, WarpSum(second_tiles)};
  }

 private:
  struct Start {
    int row;
    int tile;
  };

  BLOCKGEMM_DEVICE static int Tiles(int rows, const Divisor& tokens) {
    return (rows + tokens.value() - 1) / tokens;
  }

  BLOCKGEMM_DEVICE static int WarpSum(int value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      value += FromLane(value, Lane() ^ distance);
    return value;
  }

  BLOCKGEMM_DEVICE int experts() const { return params_.prepare.groups.count; }
  BLOCKGEMM_DEVICE int32_t* earlier() const { return rows_ + experts(); }
  BLOCKGEMM_DEVICE Start* starts() const { return reinterpret_cast<Start*>(rows_ + 2 * experts()); }

  const SortParams& params_;
  int32_t* rows_;
};

}  // namespace blockgemm::gpu

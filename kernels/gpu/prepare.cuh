// Prepare: one row of X becomes operands, block scales and a multiplier. The first pass finds the
// row's largest magnitude, the second quantizes. Input type and recipe are run-time values.
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/formats/recipe.h"
#include "kernels/gpu/operands.cuh"
#include "kernels/gpu/params.h"
#include "kernels/gpu/readers.cuh"

namespace blockgemm::gpu {

// The warps of a block that share one row.
struct Team {
  int warps_log2;
  int first_warp;
  int rank;  // Of this thread.

  BLOCKGEMM_DEVICE explicit Team(int warps_log2)
      : warps_log2(warps_log2),
        first_warp(Warp() >> warps_log2 << warps_log2),
        rank(threadIdx.x - first_warp * kLanes) {}

  BLOCKGEMM_DEVICE int index() const { return first_warp >> warps_log2; }
  BLOCKGEMM_DEVICE int size() const { return kLanes << warps_log2; }

  // Every thread of the block must call this, once.
  BLOCKGEMM_DEVICE uint32_t Max(uint32_t value, uint32_t* shared) const {
    value = WarpMax(value);
    if (warps_log2 == 0) return value;
    if (Lane() == 0) shared[threadIdx.x / kLanes] = value;
    __syncthreads();
    return WarpMax(shared[first_warp + (Lane() & ((1 << warps_log2) - 1))]);
  }
};

// Reads the row from its end, so that its first chunks stay in `held` for the second pass.
template <typename Reader>
BLOCKGEMM_DEVICE uint32_t ScanRow(const Reader& reader, const Team& team, int chunks,
                                  typename Reader::Held (&held)[Reader::kHeld]) {
  const int batch = Reader::kHeld * team.size();
  uint32_t largest = 0;
  for (int first = (chunks - 1) & -batch; first >= 0; first -= batch) {
#pragma unroll
    for (int i = 0; i < Reader::kHeld; ++i)
      held[i] = reader.Load(first + i * team.size() + team.rank);
#pragma unroll
    for (int i = 0; i < Reader::kHeld; ++i) largest = max(largest, reader.Largest(held[i]));
  }
  return largest;
}

BLOCKGEMM_DEVICE GlobalScale RowScale(const PrepareParams& params, int matrix, float largest) {
  const Recipe& recipe = params.recipe;
  if (recipe.source == ScaleSource::kGiven) {
    const float given =
        params.given_scales == nullptr ? params.given_scale : params.given_scales[matrix];
    return GivenScale(given, params.given_kind);
  }
  if (params.quantized || !recipe.quantizes) return {};
  if (recipe.source == ScaleSource::kCall) largest = FloatFromBits(*params.call_largest);
  return MeasuredScale(recipe, largest);
}

// Unquantized and MX rows span all of float32's range. They are shifted so that their largest value
// lands in [224, 448): sums cannot overflow, and MXFP4 blocks down to 2^-14 of it are exact in
// E4M3.
BLOCKGEMM_DEVICE int RowShift(const Recipe& recipe, uint32_t largest_bits) {
  if (recipe.quantizes && InfoOf(recipe.format).scale_type != ScaleType::kE8M0) return 0;
  const int exponent = static_cast<int>((largest_bits + (1U << 21)) >> 23) - 127;
  return min(8 - exponent, 126);
}

// Replaces the values by code * block scale * gain. A block's chunks lie in adjacent lanes.
BLOCKGEMM_DEVICE void Quantize(const Recipe& recipe, const GlobalScale& global, float largest,
                               float gain, Chunk& chunk) {
  const FormatInfo format = InfoOf(recipe.format);
#pragma unroll
  for (int lanes = 1; lanes < kTileChunks; lanes *= 2) {
    if (lanes * kChunkK < format.block_k) largest = fmaxf(largest, FromLaneXor(largest, lanes));
  }
  const BlockScale block = ScaleOfBlock(recipe, global, largest);
  if (format.scale_type == ScaleType::kF32) {
    chunk.scale = block.decode;
  } else {
    gain *= block.decode;
  }
  if (block.divides) {
#pragma unroll
    for (float& value : chunk.values) value /= block.encode;
  } else {
#pragma unroll
    for (float& value : chunk.values) value *= block.encode;
  }
  const ElementInfo grid = InfoOf(recipe.element);
#pragma unroll
  for (float& value : chunk.values) value = RoundToGrid(value, grid) * gain;
}

struct RowJob {
  int row;
  int matrix;
  bool exists;  // A team without a row still takes part in the block's barrier.
  int slice;    // This block writes every slices-th turn of the team, starting here.
  int slices;
  float* multiplier;
};

template <typename Reader, typename Writer>
BLOCKGEMM_DEVICE void PrepareRowWith(const PrepareParams& params, const Team& team,
                                     const RowJob& job, const Writer& writer, uint32_t* shared) {
  const Reader reader(params, job.row);
  const int chunks = job.exists ? params.k_tiles * kTileChunks : 0;
  typename Reader::Held held[Reader::kHeld];
  const uint32_t largest = team.Max(ScanRow(reader, team, chunks, held), shared);
  if (!job.exists) return;

  const bool has_codes = Reader::kReadsCodes && params.quantized;
  const GlobalScale global = RowScale(params, job.matrix, FloatFromBits(largest));
  const int shift = RowShift(params.recipe, largest);
  const float gain = PowerOfTwo(shift);
  if (team.rank == 0 && job.slice == 0) {
    float multiplier = global.decode * PowerOfTwo(-shift);
    if (has_codes && InfoOf(params.recipe.format).block_k == 0) {
      multiplier *= reader.Unpack(held[0]).scale;
    }
    *job.multiplier = largest < kInfinityBits ? multiplier : FloatFromBits(kNanBits);
  }

  // Not unrolled: at these durations, fetching more instructions costs more than moving registers.
  const int first_in_warp = team.rank - Lane();
#pragma unroll 1
  for (int turn = 0; turn * team.size() + first_in_warp < chunks; ++turn) {
    const int index = turn * team.size() + team.rank;
    const typename Reader::Held current = held[0];
#pragma unroll
    for (int i = 1; i < Reader::kHeld; ++i) held[i - 1] = held[i];
    held[Reader::kHeld - 1] = reader.Load(index + Reader::kHeld * team.size());
    if ((turn & (job.slices - 1)) != job.slice) continue;
    Chunk chunk = reader.Unpack(current);
    if (params.recipe.quantizes && !has_codes) {
      Quantize(params.recipe, global, FloatFromBits(reader.Largest(current)), gain, chunk);
    } else {
#pragma unroll
      for (float& value : chunk.values) value *= gain;
    }
    if (index < chunks) writer.Write(index, chunk.values, chunk.scale);
  }
}

// Every thread of the block must call this, once. `shared` has a word for each warp.
template <typename Writer>
BLOCKGEMM_DEVICE void PrepareRow(const PrepareParams& params, const Team& team, const RowJob& job,
                                 const Writer& writer, uint32_t* shared) {
  if (params.vectors) {
    PrepareRowWith<VectorReader>(params, team, job, writer, shared);
  } else {
    PrepareRowWith<GeneralReader>(params, team, job, writer, shared);
  }
}

}  // namespace blockgemm::gpu

// Prepare: one row of X becomes operands, block scales and a multiplier. The first pass finds the
// row's largest magnitude, the second quantizes.
#pragma once

#include <array>
#include <utility>

#include "kernels/formats/recipe.h"
#include "kernels/gpu/compiled.h"
#include "kernels/gpu/steps/codes.cuh"
#include "kernels/gpu/steps/operands.cuh"
#include "kernels/gpu/steps/pairs.cuh"
#include "kernels/gpu/steps/params.h"
#include "kernels/gpu/steps/readers.cuh"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {

struct SyncBlock {
  BLOCKGEMM_DEVICE void operator()() const { __syncthreads(); }
};

// The warps of a block that share one row.
struct Team {
  int warps_log2;

  BLOCKGEMM_DEVICE int size() const { return kLanes << warps_log2; }
  BLOCKGEMM_DEVICE int index() const { return threadIdx.x >> (warps_log2 + 5); }
  BLOCKGEMM_DEVICE int rank() const { return threadIdx.x & (size() - 1); }

  // Every thread that `sync` waits for must call this, once. `shared` has a word for each warp.
  template <typename Sync>
  BLOCKGEMM_DEVICE uint32_t Max(uint32_t value, uint32_t* shared, Sync sync) const {
    value = WarpMax(value);
    if (warps_log2 == 0) return value;
    const int warp = threadIdx.x / kLanes;
    if (Lane() == 0) shared[warp] = value;
    sync();
    return WarpMax(shared[warp ^ (Lane() & ((1 << warps_log2) - 1))]);
  }
};

// Where each team of the grid has one row.
BLOCKGEMM_DEVICE int RowOf(const Team& team) {
  return blockIdx.x * (kPrepareWarps >> team.warps_log2) + team.index();
}

// Memory would otherwise idle until multiply is under way. Streams are dealt to the blocks first,
// so that all multiprocessors share the work of asking.
BLOCKGEMM_DEVICE void PrefetchWeights(const Prefetch& prefetch) {
  const uint32_t line = (Warp() * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y;
  const int64_t stream = int64_t{line} * gridDim.x + blockIdx.x;
  if (stream < prefetch.streams && Lane() == 0) {
    PrefetchToL2(prefetch.first + stream * prefetch.stride, prefetch.bytes);
  }
}

BLOCKGEMM_DEVICE void ClearArrivals(const PrepareParams& params) {
  if (params.arrivals != nullptr && blockIdx.x + blockIdx.y == 0 && threadIdx.x < kArrivalCounters)
    params.arrivals[threadIdx.x] = 0;
}

// Our multiplies may start beside the kernel that prepares X, and wait for it where they must. A
// library's kernel may take the same leave and not wait.
template <OperandForm kForm>
BLOCKGEMM_DEVICE void LetMultiplyStart(const PrepareParams& params) {
  if (kForm != OperandForm::kCodes || !params.code_order.for_library) LetNextKernelStart();
}

// An integer maximum is the same in any order, so the atomic keeps results repeatable.
BLOCKGEMM_DEVICE void JoinCallScale(const PrepareParams& params, const Team& team,
                                    uint32_t largest) {
  if (team.rank() == 0 && largest < kInfinityBits) atomicMax(params.call_largest, largest);
}

// Unquantized and MX rows span all of float32's range. They are shifted so that their largest value
// lands in [224, 448): sums cannot overflow, and MXFP4 blocks down to 2^-14 of it are exact in
// E4M3.
BLOCKGEMM_DEVICE int RowShift(const Recipe& recipe, uint32_t largest_bits) {
  if (recipe.quantizes && InfoOf(recipe.format).scale_type != ScaleType::kE8M0) return 0;
  const int exponent = static_cast<int>((largest_bits + (1U << 21)) >> 23) - 127;
  return min(8 - exponent, 126);
}

// Finds a row's global scale. All that does not depend on the row is done on construction, which
// can so hide behind the row's loads. X that arrives as codes has only the scale that it was given.
class RowScaler {
 public:
  BLOCKGEMM_DEVICE RowScaler(const PrepareParams& params, const Recipe& recipe, float given,
                             bool has_codes) {
    const FormatInfo format = InfoOf(recipe.format);
    if (!recipe.quantizes || (!format.has_global_scale && format.block_k != 0)) return;
    if (recipe.source == ScaleSource::kGiven) {
      known_ = GivenScale(given, params.given_kind);
    } else if (!has_codes && recipe.source == ScaleSource::kCall) {
      known_ = MeasuredScale(recipe, FloatFromBits(*params.call_largest));
    } else {
      measures_ = !has_codes;
    }
  }

  BLOCKGEMM_DEVICE GlobalScale ScaleOf(const Recipe& recipe, uint32_t largest_bits) const {
    return measures_ ? MeasuredScale(recipe, FloatFromBits(largest_bits)) : known_;
  }

 private:
  GlobalScale known_;
  bool measures_ = false;
};

BLOCKGEMM_DEVICE float RowMultiplier(const GlobalScale& global, int shift, uint32_t largest_bits) {
  return largest_bits < kInfinityBits ? global.decode * PowerOfTwo(-shift)
                                      : FloatFromBits(kNanBits);
}

// From each chunk's largest magnitude. A block's chunks lie in adjacent lanes.
BLOCKGEMM_DEVICE float LargestOfBlock(const Recipe& recipe, float largest) {
  const int block_k = InfoOf(recipe.format).block_k;
#pragma unroll
  for (int lanes = 1; lanes < kTileChunks; lanes *= 2) {
    if (lanes * kChunkK < block_k) largest = fmaxf(largest, FromLaneXor(largest, lanes));
  }
  return largest;
}

// The same for two chunks, with a bf16 for each.
BLOCKGEMM_DEVICE uint32_t LargestOfBlocks(const Recipe& recipe, uint32_t both) {
  const int block_k = InfoOf(recipe.format).block_k;
#pragma unroll
  for (int lanes = 1; lanes < kTileChunks; lanes *= 2) {
    if (lanes * kChunkK >= block_k) break;
    both = LargerMagnitudes<true>(both, BitsOf(FromLaneXor(FloatFromBits(both), lanes)));
  }
  return both;
}

// Replaces the values by code * block scale * gain.
template <bool kWriterRounds>
BLOCKGEMM_DEVICE void ApplyScale(const Recipe& recipe, const BlockScale& block, float gain,
                                 Chunk& chunk) {
  const FormatInfo format = InfoOf(recipe.format);
  if (format.scale_type == ScaleType::kF32) {
    chunk.scale = block.decode;
  } else {
    // Exact in bf16 unless it underflows there, when the kernels that multiply in bf16 see zero.
    gain = FloatFromBits(BitsOf(gain * block.decode) & 0xFFFF0000);
  }
  if (block.divides) {
    const float reciprocal = Reciprocal(block.encode);
#pragma unroll
    for (float& value : chunk.values) value = Quotient(value, block.encode, reciprocal);
  } else {
#pragma unroll
    for (float& value : chunk.values) value *= block.encode;
  }
  if (kWriterRounds && format.scale_type != ScaleType::kE8M0) return;
  const ElementInfo grid = InfoOf(recipe.element);
#pragma unroll
  for (float& value : chunk.values) value = RoundToGrid(value, grid) * gain;
}

// One thread's share of a row: chunk `rank` of each turn of its team. Constructing it starts the
// first loads, so whatever the caller does next hides their latency.
template <InputCase kCase, typename Reader>
class RowPreparer {
 public:
  // A team without a row still takes part in the block's barrier.
  BLOCKGEMM_DEVICE RowPreparer(const PrepareParams& params, const uint8_t* x, int row, bool exists)
      : params_(params),
        team_{params.row_warps_log2},
        reader_(params, x, row, team_.rank(), exists),
        turn_(Kept(team_.size())),
        chunks_(Kept(exists ? params.k_tiles * kTileChunks : 0)) {
    Load(0, held_);
  }

  // As MagnitudeBits. The contract is Team::Max's.
  template <typename Sync = SyncBlock>
  BLOCKGEMM_DEVICE uint32_t Largest(uint32_t* shared, Sync sync = {}) const {
    uint32_t largest = LargestOf(held_);
#pragma unroll 1
    for (int first = batch(); first < chunks_; first += batch()) {
      Batch later;
      Load(first, later);
      largest = max(largest, LargestOf(later));
    }
    return team_.Max(largest, shared, sync);
  }

  BLOCKGEMM_DEVICE RowScaler Scaler(int matrix) const {
    // A team without a row may be past the last matrix.
    const float* scales = params_.given_scales;
    const float given = scales == nullptr || chunks_ == 0 ? params_.given_scale : scales[matrix];
    return {params_, Assume(kCase, params_.recipe), given, has_codes()};
  }

  // Writes turns `slice`, `slice + slices` and so on, and the multiplier along with turn 0.
  template <typename Writer>
  BLOCKGEMM_DEVICE void Write(uint32_t largest, const RowScaler& scaler, const Writer& writer,
                              float* multiplier, int slice = 0, int slices = 1) {
    if (chunks_ == 0) return;
    const Recipe recipe = Assume(kCase, params_.recipe);
    const GlobalScale global = scaler.ScaleOf(recipe, largest);
    const int shift = RowShift(recipe, largest);
    if (team_.rank() == 0 && slice == 0) {
      float value = RowMultiplier(global, shift, largest);
      if (has_codes() && InfoOf(recipe.format).block_k == 0)
        value *= reader_.Unpack(held_[0]).scale;
      *multiplier = value;
    }

    const auto convert = [&](const Held& held, float block_largest) {
      return Convert<Writer>(recipe, global, PowerOfTwo(shift), held, block_largest);
    };
    const int left = Kept(chunks_ - team_.rank());
    const auto store = [&](int offset, const Chunk& chunk) {
      if (offset < left) writer.Write(offset / uint32_t{kTileChunks}, chunk.values, chunk.scale);
    };
    if constexpr (kIsUsual && Reader::kHeld % 2 == 0 && !std::is_same_v<Writer, CodeWriter>) {
      if (slices == 1 && chunks_ > turn_) return WriteInTwos(recipe, convert, store);
    }
#pragma unroll 1
    for (int turn = slice; turn * turn_ < chunks_; turn += slices) {
      const Held held = Turn(turn);
      const float own = FloatFromBits(reader_.Largest(held));
      const bool quantizes = recipe.quantizes && !has_codes();
      store(turn * turn_, convert(held, quantizes ? LargestOfBlock(recipe, own) : 0.0F));
    }
  }

 private:
  using Held = typename Reader::Held;
  using Batch = Held[Reader::kHeld];
  static constexpr bool kIsUsual = kCase != InputCase::kGeneral;

  BLOCKGEMM_DEVICE int batch() const { return Reader::kHeld * turn_; }
  BLOCKGEMM_DEVICE bool has_codes() const { return Reader::kReadsCodes && params_.quantized; }

  BLOCKGEMM_DEVICE void Load(int first, Batch& batch) const {
#pragma unroll
    for (int i = 0; i < Reader::kHeld; ++i) batch[i] = reader_.Load(first + i * turn_);
  }

  BLOCKGEMM_DEVICE uint32_t LargestOf(const Batch& batch) const {
    uint32_t largest = 0;
#pragma unroll
    for (const auto& held : batch) largest = max(largest, reader_.Largest(held));
    return largest;
  }

  // Selects word by word, since indexing, or selecting a whole vector, would put the batch in
  // memory.
  BLOCKGEMM_DEVICE Held Turn(int turn) const {
    Held held = held_[0];
    if constexpr (Reader::kHeld > 1) {
#pragma unroll
      for (int i = 1; i < Reader::kHeld; ++i) {
        const auto pick = [&](uint32_t own, uint32_t earlier) { return turn == i ? own : earlier; };
        const uint4& own = held_[i];
        held = {pick(own.x, held.x), pick(own.y, held.y), pick(own.z, held.z), pick(own.w, held.w)};
      }
    }
    if (turn >= Reader::kHeld) held = reader_.Load(turn * turn_);
    return held;
  }

  // Two turns share their shuffles, and fill each other's waits.
  template <typename ConvertChunk, typename Store>
  BLOCKGEMM_DEVICE void WriteInTwos(const Recipe& recipe, ConvertChunk convert, Store store) {
#pragma unroll 1
    for (int first = 0;;) {
#pragma unroll
      for (int i = 0; i < Reader::kHeld; i += 2) {
        const int offset = first + i * turn_;
        if (offset >= chunks_) return;
        uint32_t both = 0;
        if (recipe.quantizes)
          both = LargestOfBlocks(recipe, Reader::LargestOfBoth(held_[i], held_[i + 1]));
        const Chunk low = convert(held_[i], FloatFromBits(both << 16 & 0x7FFF0000));
        const Chunk high = convert(held_[i + 1], FloatFromBits(both & 0x7FFF0000));
        store(offset, low);
        store(offset + turn_, high);
      }
      first += batch();
      if (first >= chunks_) return;
      Load(first, held_);
    }
  }

  // `largest` is that of the chunk's block, if X is to be quantized.
  template <typename Writer>
  BLOCKGEMM_DEVICE Chunk Convert(const Recipe& recipe, const GlobalScale& global, float gain,
                                 const Held& held, float largest) const {
    constexpr bool kWritesCodes = std::is_same_v<Writer, CodeWriter>;
    if constexpr (kIsUsual && kComputesPairs && !kWritesCodes) {
      if (recipe.quantizes && InfoOf(recipe.format).scale_type == ScaleType::kE8M0) {
        const BlockScale block = ScaleOfBlock(recipe, global, largest);
        const auto pair = [&](uint32_t word) { return QuantizePair(recipe, block, gain, word); };
        return reader_.Unpack({pair(held.x), pair(held.y), pair(held.z), pair(held.w)});
      }
    }
    Chunk chunk = reader_.Unpack(held);
    if (recipe.quantizes && !has_codes()) {
      const BlockScale block = ScaleOfBlock(recipe, global, largest);
      if constexpr (kWritesCodes) {
        ApplyScale<true>(recipe, {block.encode, 1.0F, block.divides}, 1.0F, chunk);
        chunk.scale = block.decode * gain;
      } else {
        ApplyScale<Writer::kRoundsToE4M3>(recipe, block, gain, chunk);
      }
    } else if constexpr (kWritesCodes) {
      // Back to the codes that came, exactly. They take over the sign of a negative scale.
      const float scale = fabsf(chunk.scale);
#pragma unroll
      for (float& value : chunk.values) value = scale == 0.0F ? 0.0F : value / scale;
      chunk.scale = scale * gain;
    } else {
#pragma unroll
      for (float& value : chunk.values) value *= gain;
    }
    return chunk;
  }

  const PrepareParams& params_;
  Team team_;
  Reader reader_;
  int turn_;    // The chunks of one turn.
  int chunks_;  // With the zeros that fill the last tile of K.
  Batch held_;
};

// Calls `body` with the RowPreparer that suits the input, for a row of `x`.
template <InputCase kCase, int kHeld = kHeldChunks, bool kMayBeCodes = true, typename Body>
BLOCKGEMM_DEVICE void WithPreparer(const PrepareParams& params, const uint8_t* x, int row,
                                   bool exists, Body body) {
  if constexpr (kCase != InputCase::kGeneral) {
    body(RowPreparer<kCase, VectorReader<true, kHeld>>(params, x, row, exists));
  } else if (params.vectors && !params.quantized) {
    body(RowPreparer<kCase, VectorReader<false, kHeld>>(params, x, row, exists));
  } else if (kMayBeCodes && params.vectors) {
    if constexpr (kMayBeCodes) body(RowPreparer<kCase, Fp8Reader<kHeld>>(params, x, row, exists));
  } else {
    body(RowPreparer<kCase, GeneralReader<kMayBeCodes>>(params, x, row, exists));
  }
}

template <OperandForm kForm, InputCase kCase>
BLOCKGEMM_DEVICE auto WriterFor(const PrepareParams& params, const Group& group, int row,
                                int rank) {
  if constexpr (kForm == OperandForm::kBf16Rows) {
    return RowWriter(params.operands, params.k_tiles, row, rank);
  } else if constexpr (kForm == OperandForm::kCodes) {
    return CodeWriter(params, row, rank);
  } else {
    const Divisor& tokens = params.groups.tile_tokens;
    const int tile = (row - group.first_row) / tokens;
    constexpr Unit kUnit = kForm == OperandForm::kBf16Tiles ? Unit::kBf16 : Unit::kE4M3;
    constexpr bool kMayScale =
        kCase >= InputCase::kUnquantized || kCase == static_cast<InputCase>(Format::kFp8Block);
    return TileWriter<kUnit, kMayScale>(params.operands, params.k_tiles, tokens.value(),
                                        group.first_tile + tile,
                                        row - group.first_row - tile * tokens.value(), rank);
  }
}

// One of the ways in which a kernel that prepares is compiled.
template <OperandForm kForm, int kCaseIndex>
struct Version {};

template <OperandForm kForm, int kCaseIndex, typename KernelOf>
const void* IfCompiled(KernelOf kernel_of) {
  if constexpr (IsCompiled(kForm)) return kernel_of(Version<kForm, kCaseIndex>());
  return nullptr;
}

template <typename KernelOf, int... kIndex>
auto EveryVersion(KernelOf kernel_of, std::integer_sequence<int, kIndex...> /*unused*/) {
  return std::array{
      IfCompiled<static_cast<OperandForm>(kIndex / kInputCases), kIndex % kInputCases>(
          kernel_of)...};
}

// `kernel_of` maps a Version to its kernel.
template <typename KernelOf>
const void* KernelFor(OperandForm form, InputCase input_case, KernelOf kernel_of) {
  static const auto kernels =
      EveryVersion(kernel_of, std::make_integer_sequence<int, kOperandForms * kInputCases>());
  return kernels[static_cast<int>(form) * kInputCases + static_cast<int>(input_case)];
}

}  // namespace blockgemm::gpu

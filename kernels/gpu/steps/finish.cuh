// Finish: the ordered sum over a K split, multipliers, alpha, bias, beta * C, and one rounding.
// Every tactic ends here, so tactics that sum alike give the same bits.
#pragma once

#include <type_traits>

#include "kernels/gpu/steps/groups.cuh"
#include "kernels/gpu/steps/params.h"
#include "kernels/gpu/steps/readers.cuh"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {

BLOCKGEMM_DEVICE float4 Add(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Adds first[0], first[stride] and so on, in that order. `parts` is a power of two.
BLOCKGEMM_DEVICE float4 SumParts(const float4* first, int stride, int parts) {
  if (parts == 1) return first[0];
  float4 total = Add(first[0], first[stride]);
#pragma unroll 1
  for (int part = 2; part < parts; part += 2) {
    total = Add(Add(total, first[part * stride]), first[(part + 1) * stride]);
  }
  return total;
}

template <int kParts>
BLOCKGEMM_DEVICE float4 SumParts(const float4* first, int stride) {
  float4 total = first[0];
#pragma unroll
  for (int part = 1; part < kParts; ++part) total = Add(total, first[part * stride]);
  return total;
}

BLOCKGEMM_DEVICE void StoreFloat(DType type, void* array, int64_t index, float value) {
  if (type == DType::kF32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] =
        type == DType::kBf16 ? PackBf16x2(value, 0.0F) : PackF16x2(value, 0.0F);
  }
}

// The row's and the column's multipliers are applied in turn: their product could be 0 * Inf.
BLOCKGEMM_DEVICE float Scaled(float sum, float row_multiplier, float column_multiplier,
                              float bias) {
  return fmaf(sum * row_multiplier, column_multiplier, bias);
}

template <OutputCase kCase>
BLOCKGEMM_DEVICE uint32_t PackOutputs(float low, float high) {
  return kCase == OutputCase::kBf16 ? PackBf16x2(low, high) : PackF16x2(low, high);
}

// Two adjacent values of C or Y, as they lie in memory. Those of 16 bits take only the first word.
// Their type is chosen by predicates, so one unrolled epilogue serves all three.
BLOCKGEMM_DEVICE float2 LoadPair(DType type, bool exists, const void* address) {
  float2 pair = {};
  LoadIf(exists && type == DType::kF32, address, pair);
  LoadIf(exists && type != DType::kF32, address, pair.x);
  return pair;
}

// Stores values + beta * c, where `c` comes from LoadPair.
BLOCKGEMM_DEVICE void StoreWithC(const FinishParams& params, bool exists, void* address,
                                 const float2& values, const float2& c) {
  const bool is_f32 = params.y_type == DType::kF32;
  const bool is_bf16 = params.y_type == DType::kBf16;
  const uint32_t word = BitsOf(c.x);
  const float low = is_bf16 ? FloatFromBits(word << 16) : WidenF16(word);
  const float high = is_bf16 ? FloatFromBits(word & 0xFFFF0000) : WidenF16(word >> 16);
  const float2 y = {fmaf(params.beta, is_f32 ? c.x : low, values.x),
                    fmaf(params.beta, is_f32 ? c.y : high, values.y)};
  StoreIf(exists && is_f32, address, y);
  StoreIf(exists && !is_f32, address, is_bf16 ? PackBf16x2(y.x, y.y) : PackF16x2(y.x, y.y));
}

// The two adjacent columns of Y that a lane owns.
struct ColumnPair {
  int first;
  float2 multipliers;
  float2 bias;
};

// Columns past the last repeat it.
BLOCKGEMM_DEVICE ColumnPair LoadColumns(const FinishParams& finish, const TokenTile& tile,
                                        int column) {
  const int64_t first = int64_t{tile.matrix} * finish.n + min(column, finish.n - 1);
  const int64_t second = first + (column + 1 < finish.n);
  ColumnPair columns{
      column, {finish.column_multipliers[first], finish.column_multipliers[second]}, {}};
  if (finish.bias != nullptr) columns.bias = {finish.bias[first], finish.bias[second]};
  return columns;
}

// Finishes a lane's outputs, in quads as a matrix instruction leaves them: x and y for the first
// column of two tokens, z and w for the second.
template <OutputCase kCase>
class Finisher {
 public:
  // `gain` is the decoder's.
  BLOCKGEMM_DEVICE Finisher(const FinishParams& params, const TokenTile& tile,
                            const ColumnPair& columns, float gain)
      : params_(params),
        multipliers_{columns.multipliers.x * (params.alpha * gain),
                     columns.multipliers.y * (params.alpha * gain)},
        bias_(columns.bias),
        tokens_(columns.first < params.n ? tile.tokens - MmaLane() % 4 * 2 : 0),
        has_second_(columns.first + 1 < params.n),
        first_(int64_t{tile.first_row + MmaLane() % 4 * 2} * params.n + columns.first) {}

  // The octet's quad of C. Y may be C, so a load cannot move above an earlier store, and whoever
  // has several octets to finish does well to load all of theirs first.
  BLOCKGEMM_DEVICE float4 LoadC(int octet) const {
    if constexpr (kCase == OutputCase::kWithC) {
      const auto pair = [&](int token) {
        return LoadPair(params_.y_type, token < tokens_,
                        PlaceIn(params_.c, token, SizeOf(params_.y_type)));
      };
      const float2 even = pair(octet * 8);
      const float2 odd = pair(octet * 8 + 1);
      return {even.x, odd.x, even.y, odd.y};
    }
    if (kCase != OutputCase::kGeneral || params_.c == nullptr) return {};
    const auto load = [&](int token, int column) {
      const bool exists = token < tokens_ && (column == 0 || has_second_);
      return exists ? LoadFloat(params_.c_type, params_.c, IndexOf(token) + column) : 0.0F;
    };
    return {load(octet * 8, 0), load(octet * 8 + 1, 0), load(octet * 8, 1), load(octet * 8 + 1, 1)};
  }

  BLOCKGEMM_DEVICE void Octet(int octet, const float2& row_multipliers, const float4& sums,
                              const float4& c) const {
    Token(octet * 8, row_multipliers.x, {sums.x, sums.z}, {c.x, c.z});
    Token(octet * 8 + 1, row_multipliers.y, {sums.y, sums.w}, {c.y, c.w});
  }

  BLOCKGEMM_DEVICE void Octet(int octet, const float2& row_multipliers, const float4& sums) const {
    Octet(octet, row_multipliers, sums, LoadC(octet));
  }

 private:
  BLOCKGEMM_DEVICE int64_t IndexOf(int token) const { return first_ + int64_t{token} * params_.n; }

  BLOCKGEMM_DEVICE void Token(int token, float row_multiplier, const float2& sums,
                              const float2& c) const {
    const float first = Scaled(sums.x, row_multiplier, multipliers_.x, bias_.x);
    const float second = Scaled(sums.y, row_multiplier, multipliers_.y, bias_.y);
    if constexpr (kCase == OutputCase::kGeneral) {
      if (token >= tokens_) return;
      Store(IndexOf(token), first, c.x);
      if (has_second_) Store(IndexOf(token) + 1, second, c.y);
    } else if constexpr (kCase == OutputCase::kWithC) {
      StoreWithC(params_, token < tokens_, PlaceIn(params_.y, token, SizeOf(params_.y_type)),
                 {first, second}, c);
    } else if constexpr (kCase == OutputCase::kF32) {
      StoreIf(token < tokens_, PlaceIn(params_.y, token, 4), float2{first, second});
    } else {
      StoreIf(token < tokens_, PlaceIn(params_.y, token, 2), PackOutputs<kCase>(first, second));
    }
  }

  template <typename Void>
  BLOCKGEMM_DEVICE Void* PlaceIn(Void* array, int token, uint32_t value_bytes) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const uint8_t, uint8_t>;
    return Advance(static_cast<Byte*>(array) + first_ * value_bytes, token,
                   params_.n * value_bytes);
  }

  BLOCKGEMM_DEVICE void Store(int64_t index, float value, float c) const {
    if (params_.c != nullptr) value = fmaf(params_.beta, c, value);
    StoreFloat(params_.y_type, params_.y, index, value);
  }

  const FinishParams& params_;
  float2 multipliers_;
  float2 bias_;
  int tokens_;  // Counted from this lane's first.
  bool has_second_;
  int64_t first_;
};

template <OutputCase kCase>
struct Output {};

// Calls `body` with the output's case as a type. With kGeneral, that case also serves for kWithC.
// Without, the output must not be of that case.
template <bool kGeneral = true, typename Body>
BLOCKGEMM_DEVICE void WithOutputCase(const FinishParams& params, Body body) {
  if (params.output_case == OutputCase::kBf16) {
    body(Output<OutputCase::kBf16>());
  } else if (params.output_case == OutputCase::kF32) {
    body(Output<OutputCase::kF32>());
  } else if (params.output_case == OutputCase::kF16) {
    body(Output<OutputCase::kF16>());
  } else {
    body(Output < kGeneral ? OutputCase::kGeneral : OutputCase::kWithC > ());
  }
}

// Calls `body` with the Finisher that suits the output.
template <bool kGeneral = true, typename Body>
BLOCKGEMM_DEVICE void WithFinisher(const FinishParams& params, const TokenTile& tile,
                                   const ColumnPair& columns, float gain, Body body) {
  WithOutputCase<kGeneral>(params, [&]<OutputCase kCase>(Output<kCase>) {
    body(Finisher<kCase>(params, tile, columns, gain));
  });
}

// Finishes 16 columns of one octet, for a kernel that has loaded none of the factors beforehand.
BLOCKGEMM_DEVICE void FinishOctet(const MultiplyParams& params, const TokenTile& tile,
                                  int first_column, int octet, const float4& sums) {
  const int token = octet * 8 + MmaLane() % 4 * 2;
  if (token >= tile.tokens) return;
  const float* multipliers = params.prepare.operands.multipliers + tile.first_row;
  const float2 row_multipliers = {multipliers[token], multipliers[min(token + 1, tile.tokens - 1)]};
  WithFinisher(params.finish, tile,
               LoadColumns(params.finish, tile, first_column + MmaLane() / 4 * 2), 1.0F,
               [&](auto finisher) { finisher.Octet(octet, row_multipliers, sums); });
}

}  // namespace blockgemm::gpu

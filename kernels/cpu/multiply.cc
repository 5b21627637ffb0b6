#include "kernels/cpu/multiply.h"

#include <algorithm>

#include "kernels/formats/int4.h"

// Accumulators are arrays of vectors, which SVE's sizeless types cannot form.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/multiply.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"  // Includes this file once for each instruction set.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace blockgemm::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, kPanelRows / 2>;
using Words = hn::Rebind<int16_t, Floats>;
using Ints = hn::RebindToSigned<Floats>;
using FloatVec = hn::Vec<Floats>;
using WordVec = hn::Vec<Words>;

constexpr int kLanes = hn::MaxLanes(Floats());
// Twelve accumulators, two weights and one value of X fit AVX2's sixteen registers.
constexpr int kStagedRows = 6;
constexpr int kStagedVectors = 2;
// Enough independent sums to hide the latency of a multiply-add on one row.
constexpr int kFusedVectors = std::min<int>(4, kPanelRows / kLanes);

#define BLOCKGEMM_UNROLL _Pragma("GCC unroll 8")

// Moves code `index` of each word to a float16's sign, low exponent and high mantissa bits. The
// conversion then handles subnormals, for every element type and without a table.
template <Element kElement>
HWY_INLINE FloatVec DecodeLanes(WordVec words, int index) {
  constexpr ElementInfo kInfo = InfoOf(kElement);
  constexpr int kExponentBits = kInfo.bits - 1 - kInfo.mantissa_bits;
  constexpr int kMagnitude = ((1 << (kInfo.bits - 1)) - 1) << (10 - kInfo.mantissa_bits);
  const WordVec at_top = hn::ShiftLeftSame(words, 16 - kInfo.bits * (index + 1));
  const WordVec half = hn::And(hn::ShiftRight<5 - kExponentBits>(at_top),
                               hn::Set(Words(), static_cast<int16_t>(0x8000 | kMagnitude)));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), half));
}

template <>
HWY_INLINE FloatVec DecodeLanes<Element::kUint4>(WordVec words, int index) {
  const WordVec codes = hn::And(hn::ShiftRightSame(words, 4 * index), hn::Set(Words(), 0xF));
  return hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), codes));
}

// `index` counts a tile's scales.
HWY_INLINE FloatVec LoadScales(ScaleType type, const uint8_t* scales, int64_t index) {
  if (type == ScaleType::kNone) return hn::Set(Floats(), 1.0F);
  if (type == ScaleType::kF32) {
    return hn::LoadU(Floats(), reinterpret_cast<const float*>(scales) + index);
  }
  if (IsInt4(type)) {
    const WordVec bits = hn::LoadU(Words(), reinterpret_cast<const int16_t*>(scales) + index);
    if (IsF16(type)) {
      return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
    }
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Ints(), bits)));
  }
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Floats>(), scales + index);
  if (type == ScaleType::kE4M3) {
    return hn::Mul(DecodeLanes<Element::kE4M3>(hn::PromoteTo(Words(), bytes), 0),
                   hn::Set(Floats(), DecodeGain(Element::kE4M3)));
  }
  const auto bits = hn::ShiftLeft<23>(hn::PromoteTo(Ints(), bytes));
  return hn::BitCast(Floats(), hn::Max(bits, hn::Set(Ints(), 1 << 22)));  // Byte 0 is a subnormal.
}

HWY_INLINE FloatVec LoadZeroPoints(const TileLayout& layout, const uint8_t* tile, int64_t index) {
  if (!HasZeroPoints(layout.scale_type)) return hn::Set(Floats(), kMiddleInt4Code);
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Floats>(), tile + layout.zero_points + index);
  return hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), bytes));
}

// Hands `sink` the scaled weights of kVectors vectors of rows, from `lane` on, in the order of k.
template <Element kElement, int kVectors, typename Sink>
HWY_INLINE void DecodeTile(const TileLayout& layout, const uint8_t* tile, int64_t lane,
                           Sink& sink) {
  constexpr int kPerWord = HasNibbles(kElement) ? 4 : 2;
  const int16_t* codes = reinterpret_cast<const int16_t*>(tile) + lane;
  for (int64_t block = 0, k = 0; k < kTileK; ++block) {
    // Jumping between scales and codes hides the stream from the hardware's prefetcher.
    hwy::Prefetch(tile + layout.bytes + layout.code_bytes + block * kPanelRows);
    FloatVec scales[kVectors];
    [[maybe_unused]] FloatVec offsets[kVectors];  // INT4's zero points times their scales, exactly.
    BLOCKGEMM_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      const int64_t index = block * kPanelRows + lane + v * kLanes;
      scales[v] = LoadScales(layout.scale_type, tile + layout.code_bytes, index);
      if constexpr (kElement == Element::kUint4) {
        offsets[v] = hn::Mul(LoadZeroPoints(layout, tile, index), scales[v]);
      }
    }
    for (const int64_t end = k + layout.block_k; k < end; k += kPerWord, codes += kPanelRows) {
      hwy::Prefetch(reinterpret_cast<const uint8_t*>(codes) + layout.bytes);
      BLOCKGEMM_UNROLL
      for (int index = 0; index < kPerWord; ++index) {
        FloatVec weights[kVectors];
        BLOCKGEMM_UNROLL
        for (int64_t v = 0; v < kVectors; ++v) {
          const WordVec words = hn::LoadU(Words(), codes + v * kLanes);
          const FloatVec values = DecodeLanes<kElement>(words, index);
          if constexpr (kElement == Element::kUint4) {
            weights[v] = hn::MulSub(values, scales[v], offsets[v]);
          } else {
            weights[v] = hn::Mul(values, scales[v]);
          }
        }
        sink.Take(k + index, weights);
      }
    }
  }
}

// One tile's products for kRows rows of X, held in registers. Starting each tile from zero keeps
// the rounding error of a long sum near that of K / 128 additions.
template <int kRows, int kVectors>
class Accumulator {
 public:
  HWY_INLINE Accumulator(const float* x, int64_t x_stride) : x_(x), x_stride_(x_stride) {
    BLOCKGEMM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      BLOCKGEMM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[row][v] = hn::Zero(Floats());
    }
  }

  HWY_INLINE void Take(int64_t k, const FloatVec (&weights)[kVectors]) {
    BLOCKGEMM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const FloatVec x = hn::Set(Floats(), x_[row * x_stride_ + k]);
      BLOCKGEMM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[row][v] = hn::MulAdd(x, weights[v], sums_[row][v]);
    }
  }

  HWY_INLINE void AddTo(float* totals) const {
    BLOCKGEMM_UNROLL
    for (int64_t row = 0; row < kRows; ++row) {
      BLOCKGEMM_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        float* total = totals + row * kPanelRows + v * kLanes;
        hn::StoreU(hn::Add(hn::LoadU(Floats(), total), sums_[row][v]), Floats(), total);
      }
    }
  }

 private:
  const float* x_;
  int64_t x_stride_;
  FloatVec sums_[kRows][kVectors];
};

// A decoded strip of a tile, kStagedVectors wide.
struct Stage {
  HWY_INLINE void Take(int64_t k, const FloatVec (&decoded)[kStagedVectors]) {
    BLOCKGEMM_UNROLL
    for (int v = 0; v < kStagedVectors; ++v) weights[k][v] = decoded[v];
  }

  FloatVec weights[kTileK][kStagedVectors];
};

template <Element kElement, int kRows>
void MultiplyFused(const PanelProduct& product, int64_t row) {
  const TileLayout& layout = *product.layout;
  for (int64_t tile = 0; tile < layout.tiles_per_panel; ++tile) {
    for (int64_t lane = 0; lane < kPanelRows; lane += int64_t{kFusedVectors} * kLanes) {
      Accumulator<kRows, kFusedVectors> sums(product.x + row * product.x_stride + tile * kTileK,
                                             product.x_stride);
      DecodeTile<kElement, kFusedVectors>(layout, product.panel + tile * layout.bytes, lane, sums);
      sums.AddTo(product.sums + row * kPanelRows + lane);
    }
  }
}

// Multiplies the first min(rows, kRows) rows.
template <int kRows>
void MultiplyStage(const Stage& stage, const float* x, int64_t x_stride, int64_t rows,
                   float* totals) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyStage<kRows - 1>(stage, x, x_stride, rows, totals);
  }
  Accumulator<kRows, kStagedVectors> sums(x, x_stride);
  for (int64_t k = 0; k < kTileK; ++k) sums.Take(k, stage.weights[k]);
  sums.AddTo(totals);
}

template <Element kElement>
void MultiplyStaged(const PanelProduct& product) {
  const TileLayout& layout = *product.layout;
  Stage stage;
  for (int64_t tile = 0; tile < layout.tiles_per_panel; ++tile) {
    for (int64_t lane = 0; lane < kPanelRows; lane += int64_t{kStagedVectors} * kLanes) {
      DecodeTile<kElement, kStagedVectors>(layout, product.panel + tile * layout.bytes, lane,
                                           stage);
      for (int64_t row = 0; row < product.rows; row += kStagedRows) {
        MultiplyStage<kStagedRows>(stage, product.x + row * product.x_stride + tile * kTileK,
                                   product.x_stride, product.rows - row,
                                   product.sums + row * kPanelRows + lane);
      }
    }
  }
}

template <Element kElement>
void MultiplyElements(Kernel kernel, const PanelProduct& product) {
  if (kernel == Kernel::kStaged) return MultiplyStaged<kElement>(product);
  int64_t row = 0;
  for (; row + kFusedRows <= product.rows; row += kFusedRows) {
    MultiplyFused<kElement, kFusedRows>(product, row);
  }
  for (; row < product.rows; ++row) MultiplyFused<kElement, 1>(product, row);
}

void MultiplyPanel(Kernel kernel, const PanelProduct& product) {
  std::fill_n(product.sums, product.rows * kPanelRows, 0.0F);
  switch (product.layout->element) {
    case Element::kE2M1:
      return MultiplyElements<Element::kE2M1>(kernel, product);
    case Element::kE4M3:
      return MultiplyElements<Element::kE4M3>(kernel, product);
    case Element::kE5M2:
      return MultiplyElements<Element::kE5M2>(kernel, product);
    case Element::kUint4:
      return MultiplyElements<Element::kUint4>(kernel, product);
  }
}

}  // namespace
}  // namespace blockgemm::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace blockgemm::cpu {

HWY_EXPORT(MultiplyPanel);

void Multiply(Kernel kernel, const PanelProduct& product) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanel)(kernel, product);
}

}  // namespace blockgemm::cpu
#endif

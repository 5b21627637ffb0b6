// A weight before and after a back end takes it in.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kernels/formats/types.h"

namespace blockgemm {

// Every back end serves any shape within these, memory permitting.
inline constexpr int64_t kMaxK = int64_t{1} << 20;
inline constexpr int64_t kMaxN = int64_t{1} << 22;
inline constexpr int64_t kMaxMatrices = 4096;
inline constexpr int64_t kMaxM = int64_t{1} << 30;

struct GlobalScales {
  absl::InlinedVector<float, 1> values;
  ScaleKind kind = ScaleKind::kMultiplier;

  bool operator==(const GlobalScales&) const = default;
};

// Q, the quantization of activations.
struct Activation {
  Recipe recipe;
  // Empty unless recipe.source is kGiven. One value, or in a weight's own Q one per matrix.
  GlobalScales input_scale;

  bool operator==(const Activation&) const = default;
};

// A stack of `l` matrices of `n` rows by `k` values.
struct WeightShape {
  Format format = Format::kMxfp4;
  Element element = Element::kE2M1;
  int64_t l = 1;
  int64_t n = 0;
  int64_t k = 0;
  ScaleGroups scale_groups = {};

  bool operator==(const WeightShape&) const = default;
};

constexpr FormatInfo InfoOf(const WeightShape& shape) {
  return InfoOf(shape.format, shape.scale_groups);
}

// The rows of scales over so many rows of a weight, and the size of each.
constexpr int64_t ScaleRows(const WeightShape& shape, int64_t rows) {
  return CeilDiv<int64_t>(rows, InfoOf(shape).block_rows);
}
constexpr int64_t ScalesPerRow(const WeightShape& shape) {
  return ScalesPerRow(InfoOf(shape), shape.k);
}
constexpr int64_t ScaleBytesPerRow(const WeightShape& shape) {
  return ScalesPerRow(shape) * SizeOf(InfoOf(shape).scale_type);
}

// All of a weight but its codes and block scales, with every default resolved.
struct WeightSpec {
  WeightShape shape;
  Activation activation;
  bool batch_invariant = false;
  // In formats with a global scale: row counts that add up to n, and [l, segments] scales.
  std::vector<int64_t> segment_rows;
  GlobalScales global_scales;
  std::vector<float> bias;  // Empty, or [l, n].
};

inline constexpr int64_t kSlabRows = 128;

class SlabQuantizer;
class Weight;

// kSlabRows rows of one matrix, or fewer at its end: row-major, unpadded, finite. With an odd k the
// spare nibble of a 4-bit row is zero.
struct WeightSlab {
  int64_t matrix = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  std::vector<uint8_t> codes;          // [rows, CodeBytesPerRow]
  std::vector<uint8_t> scales;         // [ScaleRows, ScalesPerRow] of the scale type
  SlabQuantizer* quantizer = nullptr;  // The reader's offer to a source of dense values.
};

// Quantizes faster than the host, and to the same bits.
class SlabQuantizer {
 public:
  virtual ~SlabQuantizer() = default;
  // Fills the codes and scales of `slab`, which have their sizes, from its rows of dense `values`.
  // `finite` tells whether they all are; if not, the slab holds nothing of use.
  virtual absl::Status Quantize(const WeightSpec& spec, DType type, const uint8_t* values,
                                WeightSlab& slab, bool& finite) = 0;
};

// Yields a weight slab by slab, so that loading never holds a second whole copy.
class WeightSource {
 public:
  virtual ~WeightSource() = default;
  virtual const WeightSpec& spec() const = 0;
  // Fills `codes` and `scales` for the slab that the other fields name, or says which row and block
  // hold a bad value. Safe to call from several threads.
  virtual absl::Status Read(WeightSlab& slab) const = 0;
  // The weight of the same back end that this one is to replace, if any.
  virtual const Weight* predecessor() const { return nullptr; }
};

// Reads every slab once, on up to `threads` threads, and passes it to `visit` on the thread that
// read it, with that thread's index. Returns the failure of the earliest slab that has one.
absl::Status ForEachSlab(const WeightSource& source, int threads,
                         absl::FunctionRef<absl::Status(const WeightSlab&, int thread)> visit);
// The same with a thread for each of `slabs`, which it reads into.
absl::Status ForEachSlab(const WeightSource& source, absl::Span<WeightSlab> slabs,
                         absl::FunctionRef<absl::Status(const WeightSlab&, int thread)> visit);

// A weight in a back end's memory and private layout. Immutable.
class Weight {
 public:
  virtual ~Weight() = default;
  const WeightSpec& spec() const { return spec_; }
  virtual int64_t device_bytes() const = 0;
  // Whether the weight needs wider units than FP8: because some row's block scales lie too far
  // apart, or because it was laid out for weight-only calls.
  virtual bool wide_scales() const { return false; }

 protected:
  explicit Weight(WeightSpec spec) : spec_(std::move(spec)) {}

 private:
  WeightSpec spec_;
};

}  // namespace blockgemm

// A weight before and after a back end takes it in.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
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

  bool operator==(const WeightShape&) const = default;
};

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

// kSlabRows rows of one matrix, or fewer at its end: row-major, unpadded, finite. With an odd k the
// spare nibble of an E2M1 row is zero.
struct WeightSlab {
  int64_t matrix = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  std::vector<uint8_t> codes;   // [rows, CodeBytesPerRow]
  std::vector<uint8_t> scales;  // [ceil(rows / block_rows), ScalesPerRow] of the scale type
};

// Yields a weight slab by slab, so that loading never holds a second whole copy.
class WeightSource {
 public:
  virtual ~WeightSource() = default;
  virtual const WeightSpec& spec() const = 0;
  // Fills `codes` and `scales` for the slab that the other fields name, or says which row and block
  // hold a bad value. Safe to call from several threads.
  virtual absl::Status Read(WeightSlab& slab) const = 0;
};

// Reads every slab once, on up to `threads` threads, and passes it to `visit` on the thread that
// read it, with that thread's index. Returns the failure of the earliest slab that has one.
absl::Status ForEachSlab(const WeightSource& source, int threads,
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

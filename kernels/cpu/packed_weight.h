// A weight as the CPU kernels read it, still quantized.
//
// Vector lanes run across weight rows, so each output is summed in the order of k whatever the
// vector width. A panel is 32 rows, stored as tiles of 128 values along k, zero-padded:
//
//   tile = | word 0 of rows 0..31 | word 1 of rows 0..31 | ... | scale 0 of rows 0..31 | ... |
//
// A word is 16 bits of a row's codes. INT4's zero points, one byte each, follow the scales in the
// same order. Of scales that span a whole row, only INT4's are in the tiles, and repeat in each.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/weight.h"

namespace blockgemm::cpu {

inline constexpr int64_t kPanelRows = 32;
inline constexpr int64_t kTileK = 128;

struct TileLayout {
  explicit TileLayout(const WeightShape& shape);

  Element element;
  ScaleType scale_type;  // kNone if the tile holds no scales.
  int64_t block_k;       // At most kTileK.
  int64_t code_bytes;
  int64_t zero_points;  // Where they start.
  int64_t bytes;
  int64_t tiles_per_panel;
};

class PackedWeight final : public Weight {
 public:
  static int64_t Bytes(const WeightShape& shape);
  static absl::StatusOr<std::unique_ptr<Weight>> Load(const WeightSource& source, int threads);
  // `memory` has Bytes, aligned to 64.
  static absl::StatusOr<std::unique_ptr<Weight>> Load(const WeightSource& source, int threads,
                                                      std::shared_ptr<void> memory);
  // A weight that lies packed in `memory` already.
  PackedWeight(WeightSpec spec, std::shared_ptr<void> memory);

  int64_t device_bytes() const override { return Bytes(spec().shape); }

  const TileLayout& layout() const { return layout_; }
  // The tiles of the panel that holds a row.
  const uint8_t* Panel(int64_t matrix, int64_t row) const { return &tiles_[Offset(matrix, row)]; }
  // [n]: each row's channel scale or global multiplier, else 1.
  const float* RowScales(int64_t matrix) const { return &row_scales_[matrix * spec().shape.n]; }

  // So that a timing starts from memory, as a model's next layer would.
  void EvictFromCache() const;

 private:
  int64_t Offset(int64_t matrix, int64_t row) const;
  void Pack(const WeightSlab& slab);
  void PackInt4Groups(const uint8_t* groups, int64_t lane, uint8_t* panel) const;

  TileLayout layout_;
  std::shared_ptr<void> memory_;
  uint8_t* tiles_;
  float* row_scales_;  // They follow the tiles.
};

}  // namespace blockgemm::cpu

// The arrangements in which other libraries store codes and block scales. docs/reference/formats.md
// draws them. In a stack, each matrix is arranged and padded on its own.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kernels/formats/types.h"

namespace blockgemm {

enum class Layout : uint8_t {
  kRowMajor,
  kColumnMajor,
  kAiterWeight,
  kAiterScale,
  kMfma16,
  kMfma32,
  k128x4,
  k8x4,
  kTrtllmWeight,
  kTrtllmScale,
};

// Where the cells of one matrix lie. A cell is a byte of codes, or one scale.
class StoredMatrix {
 public:
  // Both refuse a layout that is not meant for the part, a shape that the layout cannot hold, and
  // a size that overflows. Errors start with `field`. `rows` counts rows of scales in OfScales.
  static absl::StatusOr<StoredMatrix> OfCodes(std::string_view field, Layout layout,
                                              Element element, int64_t rows, int64_t k);
  static absl::StatusOr<StoredMatrix> OfScales(std::string_view field, Layout layout, Format format,
                                               int64_t rows, int64_t k,
                                               const ScaleGroups& groups = {});

  Layout layout() const { return layout_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t row_bytes() const { return columns_ * cell_bytes_; }                    // Unpadded.
  int64_t bytes() const { return padded_rows_ * padded_columns_ * cell_bytes_; }  // As stored.
  int64_t ByteOffset(int64_t row, int64_t column) const;

  // INVALID_ARGUMENT, naming `field` and the size that is right, unless `size` is that of a stack
  // of `matrices`.
  absl::Status CheckSize(std::string_view field, int64_t size, int64_t matrices = 1) const;

  // Copies `count` rows, from `first` on, to `out`: row-major and unpadded. Reads no padding.
  void ReadRows(const uint8_t* stored, int64_t first, int64_t count, uint8_t* out) const;
  std::vector<uint8_t> ToRowMajor(const uint8_t* stored) const;
  // The inverse of ToRowMajor.
  std::vector<uint8_t> FromRowMajor(const uint8_t* plain, uint8_t padding = 0) const;

 private:
  StoredMatrix() = default;
  static absl::StatusOr<StoredMatrix> Make(std::string_view field, Layout layout, int64_t rows,
                                           int64_t columns, int cell_bytes);

  Layout layout_ = Layout::kRowMajor;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t padded_rows_ = 0;
  int64_t padded_columns_ = 0;
  int cell_bytes_ = 1;
};

}  // namespace blockgemm

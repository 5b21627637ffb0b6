#include "kernels/formats/layout.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>

#include "base/errors.h"
#include "base/status.h"
#include "kernels/formats/names.h"

namespace blockgemm {
namespace {

enum Use : uint8_t { kCodes = 1, kByteScales = 2, kFloatScales = 4 };

// A size must be a multiple of `multiple`, or is padded to one.
struct Extent {
  int multiple = 1;
  bool pads = false;
};

struct LayoutInfo {
  int uses;
  Extent rows;
  Extent columns;
};

// In the order of the enum.
constexpr std::array<LayoutInfo, 10> kLayouts = {{
    {kCodes | kByteScales | kFloatScales, {}, {}},  // row_major
    {kByteScales | kFloatScales, {}, {}},           // column_major
    {kCodes, {16}, {32}},                           // aiter_weight
    {kByteScales, {256, true}, {8, true}},          // aiter_scale
    {kByteScales, {32}, {8}},                       // mfma16
    {kByteScales, {32}, {8}},                       // mfma32
    {kByteScales, {128, true}, {4, true}},          // 128x4
    {kByteScales, {8, true}, {4, true}},            // 8x4
    {kCodes, {32}, {}},                             // trtllm_weight
    {kByteScales, {128}, {4, true}},                // trtllm_scale
}};

// Far above any real matrix, and low enough that padding it cannot overflow.
constexpr int64_t kMaxCells = int64_t{1} << 48;

absl::Status CheckUse(std::string_view field, Layout layout, Use use, std::string_view part) {
  const auto index = static_cast<size_t>(layout);
  if (index < kLayouts.size() && (kLayouts[index].uses & use) != 0) return absl::OkStatus();
  std::string legal;
  for (size_t i = 0; i < kLayouts.size(); ++i) {
    if ((kLayouts[i].uses & use) == 0) continue;
    legal.append(legal.empty() ? "" : ", ").append(NameOf(static_cast<Layout>(i)));
  }
  return Invalid("%s: %s is not a layout for %s; use one of %s", field, NameOf(layout), part,
                 legal);
}

absl::StatusOr<int64_t> Pad(std::string_view field, Layout layout, Extent extent, int64_t size,
                            std::string_view unit) {
  if (!extent.pads && size % extent.multiple != 0) {
    return Invalid("%s: %s needs a multiple of %d %s, and there are %d", field, NameOf(layout),
                   extent.multiple, unit, size);
  }
  return CeilDiv<int64_t>(size, extent.multiple) * extent.multiple;
}

// Where TensorRT-LLM stores row r, for an epilogue tile of 128.
int64_t ShuffledRow(int64_t r) { return r / 32 * 32 + r % 4 * 8 + r % 32 / 4; }

int64_t Offset128x4(int64_t r, int64_t c, int64_t columns) {
  return r / 128 * 128 * columns + c / 4 * 512 + r % 32 * 16 + r / 32 % 4 * 4 + c % 4;
}

// How many cells of a row, from an aligned column on, lie side by side.
int64_t RunOf(Layout layout, int64_t columns) {
  if (layout == Layout::kRowMajor || layout == Layout::kTrtllmWeight) return columns;
  return layout == Layout::kAiterWeight ? 16 : 1;
}

}  // namespace

absl::StatusOr<StoredMatrix> StoredMatrix::OfCodes(std::string_view field, Layout layout,
                                                   Element element, int64_t rows, int64_t k) {
  BLOCKGEMM_RETURN_IF_ERROR(CheckUse(field, layout, kCodes, "codes"));
  if (k < 1 || k > kMaxCells) return Invalid("%s: k is %d; it must be 1 to 2^48", field, k);
  return Make(field, layout, rows, CodeBytesPerRow(element, k), 1);
}

absl::StatusOr<StoredMatrix> StoredMatrix::OfScales(std::string_view field, Layout layout,
                                                    Format format, int64_t rows, int64_t k,
                                                    const ScaleGroups& groups) {
  const FormatInfo info = InfoOf(format, groups);
  const int cell_bytes = SizeOf(info.scale_type);
  BLOCKGEMM_RETURN_IF_ERROR(CheckUse(field, layout, cell_bytes == 1 ? kByteScales : kFloatScales,
                                     absl::StrFormat("the scales of %s", NameOf(format))));
  if (k < 1 || k > kMaxCells) return Invalid("%s: k is %d; it must be 1 to 2^48", field, k);
  return Make(field, layout, rows, ScalesPerRow(info, k), cell_bytes);
}

absl::StatusOr<StoredMatrix> StoredMatrix::Make(std::string_view field, Layout layout, int64_t rows,
                                                int64_t columns, int cell_bytes) {
  if (rows < 0 || rows > kMaxCells / std::max<int64_t>(columns, 1)) {
    return Invalid("%s: the shape [%d, %d] is negative or overflows", field, rows, columns);
  }
  const LayoutInfo& info = kLayouts[static_cast<size_t>(layout)];
  StoredMatrix matrix;
  matrix.layout_ = layout;
  matrix.rows_ = rows;
  matrix.columns_ = columns;
  matrix.cell_bytes_ = cell_bytes;
  BLOCKGEMM_ASSIGN_OR_RETURN(matrix.padded_rows_, Pad(field, layout, info.rows, rows, "rows"));
  BLOCKGEMM_ASSIGN_OR_RETURN(matrix.padded_columns_,
                             Pad(field, layout, info.columns, columns, "bytes in a row"));
  return matrix;
}

int64_t StoredMatrix::ByteOffset(int64_t row, int64_t column) const {
  const int64_t r = row;
  const int64_t c = column;
  const int64_t width = padded_columns_;
  switch (layout_) {
    case Layout::kRowMajor:
      break;
    case Layout::kColumnMajor:
      return (c * padded_rows_ + r) * cell_bytes_;
    case Layout::kAiterWeight:
      return r / 16 * 16 * width + c / 16 * 256 + r % 16 * 16 + c % 16;
    case Layout::kAiterScale:
    case Layout::kMfma16:
      return r / 32 * 32 * width + c / 8 * 256 + c % 4 * 64 + r % 16 * 4 + c / 4 % 2 * 2 +
             r / 16 % 2;
    case Layout::kMfma32:
      return r / 32 * 32 * width + c / 8 * 256 + c % 2 * 128 + r % 32 * 4 + c % 8 / 2;
    case Layout::k128x4:
      return Offset128x4(r, c, width);
    case Layout::k8x4:
      return r / 8 * 8 * width + c / 4 * 32 + r % 8 * 4 + c % 4;
    case Layout::kTrtllmWeight:
      return ShuffledRow(r) * width + c;
    case Layout::kTrtllmScale:
      return Offset128x4(ShuffledRow(r), c, width);
  }
  return (r * width + c) * cell_bytes_;
}

absl::Status StoredMatrix::CheckSize(std::string_view field, int64_t size, int64_t matrices) const {
  int64_t expected = 0;
  if (!__builtin_mul_overflow(bytes(), matrices, &expected) && size == expected) {
    return absl::OkStatus();
  }
  return Invalid("%s: has %d bytes; %d matrices of [%d, %d] %d-byte cells in %s take %d", field,
                 size, matrices, rows_, columns_, cell_bytes_, NameOf(layout_), expected);
}

void StoredMatrix::ReadRows(const uint8_t* stored, int64_t first, int64_t count,
                            uint8_t* out) const {
  const int64_t run = RunOf(layout_, columns_);
  for (int64_t row = first; row < first + count; ++row) {
    for (int64_t column = 0; column < columns_; column += run) {
      out = std::copy_n(stored + ByteOffset(row, column), run * cell_bytes_, out);
    }
  }
}

std::vector<uint8_t> StoredMatrix::ToRowMajor(const uint8_t* stored) const {
  std::vector<uint8_t> plain(rows_ * row_bytes());
  ReadRows(stored, 0, rows_, plain.data());
  return plain;
}

std::vector<uint8_t> StoredMatrix::FromRowMajor(const uint8_t* plain, uint8_t padding) const {
  std::vector<uint8_t> stored(bytes(), padding);
  for (int64_t row = 0; row < rows_; ++row) {
    for (int64_t column = 0; column < columns_; ++column, plain += cell_bytes_) {
      std::memcpy(&stored[ByteOffset(row, column)], plain, cell_bytes_);
    }
  }
  return stored;
}

}  // namespace blockgemm

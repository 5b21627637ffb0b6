#include "client/checkpoint/packed_int4.h"

#include <algorithm>
#include <cstring>

namespace blockgemm::checkpoint {
namespace {

constexpr uint32_t kOnes = 0x1111'1111;

const char* At(const TensorView& matrix, int64_t row, int64_t column) {
  return matrix.data + row * matrix.strides[0] + column * matrix.strides[1];
}

uint32_t WordAt(const TensorView& matrix, int64_t row, int64_t column) {
  uint32_t word = 0;
  std::memcpy(&word, At(matrix, row, column), sizeof(word));
  return word;
}

// Where a word that runs along N holds `row`. AWQ has the even rows in its lower half.
int ShiftOf(Int4Scheme::Packing packing, int64_t row) {
  const auto place = static_cast<int>(row % kCodesInWord);
  return 4 * (packing == Int4Scheme::Packing::kAwq ? place / 2 + place % 2 * 4 : place);
}

// Works in strips of K, so that the words stay in cache from row to row.
void ReadAwq(const TensorView& codes, int64_t first, int64_t count, char* to) {
  constexpr int64_t kStrip = 32;
  const int64_t k = codes.shape[1];
  const int64_t row_bytes = CeilDiv<int64_t>(k, 2);
  for (int64_t start = 0; start < k; start += kStrip) {
    for (int64_t row = first; row < first + count; ++row) {
      const int shift = ShiftOf(Int4Scheme::Packing::kAwq, row);
      const auto code = [&](int64_t column) {
        return column < k ? WordAt(codes, row / kCodesInWord, column) >> shift & 0xF : 0;
      };
      for (int64_t column = start; column < std::min(start + kStrip, k); column += 2) {
        to[(row - first) * row_bytes + column / 2] =
            static_cast<char>(code(column) | code(column + 1) << 4);
      }
    }
  }
}

}  // namespace

std::string_view PackedInt4::ReadCodes(const WeightShape& shape, int64_t first, int64_t count,
                                       std::string& scratch) const {
  const int64_t row_bytes = CodeBytesPerRow(shape.element, shape.k);
  if (scheme.packing == Int4Scheme::Packing::kAwq) {
    scratch.resize(count * row_bytes);
    ReadAwq(codes, first, count, scratch.data());
    return scratch;
  }
  // A word along K is four of our bytes as it stands.
  if (shape.k % kCodesInWord == 0) return ReadRows(codes, first, count, Scalar::kI32, scratch);
  TensorView bytes = codes;
  bytes.type = Scalar::kBytes;
  bytes.shape[1] = row_bytes;
  bytes.strides[1] = 1;
  return ReadRows(bytes, first, count, Scalar::kBytes, scratch);
}

std::string_view PackedInt4::ReadScales(const WeightShape& shape, int64_t first, int64_t count,
                                        std::string& scratch) const {
  const FormatInfo info = InfoOf(shape);
  const int64_t cells = ScalesPerRow(shape);
  if (!HasZeroPoints(info.scale_type) && cells == scales.shape[1]) {
    return ReadRows(scales, first, count, scales.type, scratch);
  }
  const int64_t repeats = info.block_k == 0 ? 1 : scheme.group_size / info.block_k;
  scratch.clear();
  for (int64_t row = first; row < first + count; ++row) {
    for (int64_t cell = 0; cell < cells; ++cell) {
      scratch.append(At(scales, row, cell / repeats), SizeOf(scales.type));
      if (HasZeroPoints(info.scale_type)) {
        scratch.push_back(static_cast<char>(ZeroPointAt(row, cell / repeats)));
      }
    }
  }
  return scratch;
}

int PackedInt4::ZeroPointAt(int64_t row, int64_t group) const {
  const uint32_t word =
      WordAt(*zero_points, row / kCodesInWord, group) + (scheme.zero_points_less_one ? kOnes : 0);
  return static_cast<int>(word >> ShiftOf(scheme.packing, row) & 0xF);
}

bool PackedInt4::ZeroPointsBorrow() const {
  if (!scheme.zero_points_less_one) return false;
  for (int64_t group = 0; group < zero_points->shape[1]; ++group) {
    for (int64_t i = 0; i < zero_points->shape[0]; ++i) {
      const uint32_t word = WordAt(*zero_points, i, group);
      if ((word & word >> 1 & word >> 2 & word >> 3 & kOnes) != 0) return true;
    }
  }
  return false;
}

}  // namespace blockgemm::checkpoint

#include "client/checkpoint/readers/tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/checkpoint/readers/errors.h"
#include "kernels/formats/codec.h"

namespace blockgemm::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);

template <typename T>
T Load(const char* from, bool big_endian) {
  std::array<char, sizeof(T)> bytes;
  std::memcpy(bytes.data(), from, sizeof(T));
  if (big_endian) std::ranges::reverse(bytes);
  return std::bit_cast<T>(bytes);
}

float LoadFloat(const TensorView& tensor, const char* from) {
  const auto byte = static_cast<uint8_t>(*from);
  switch (tensor.type) {
    case Scalar::kE4M3:
      return Decode(Element::kE4M3, byte);
    case Scalar::kE5M2:
      return Decode(Element::kE5M2, byte);
    case Scalar::kBf16:
      return DecodeBf16(Load<uint16_t>(from, tensor.big_endian));
    case Scalar::kF16:
      return DecodeF16(Load<uint16_t>(from, tensor.big_endian));
    case Scalar::kF32:
      return Load<float>(from, tensor.big_endian);
    case Scalar::kF64:
      return static_cast<float>(Load<double>(from, tensor.big_endian));
    case Scalar::kI32:
      return static_cast<float>(Load<int32_t>(from, tensor.big_endian));
    case Scalar::kI64:
      return static_cast<float>(Load<int64_t>(from, tensor.big_endian));
    default:  // Plain bytes are read as numbers only where they are scales.
      return DecodeE8M0(byte);
  }
}

// Works in strips of columns, so that a transposed source stays in cache from row to row.
template <typename Read>
void Gather(const TensorView& matrix, const char* from, int64_t rows, char* to, Read read) {
  constexpr int64_t kStrip = 64;
  const int64_t columns = matrix.shape[1];
  const int64_t row_stride = matrix.strides[0];
  const int64_t column_stride = matrix.strides[1];
  const int64_t strip = column_stride > row_stride ? kStrip : columns;
  for (int64_t start = 0; start < columns; start += strip) {
    const int64_t end = std::min(start + strip, columns);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = start; column < end; ++column) {
        const auto value = read(from + row * row_stride + column * column_stride);
        std::memcpy(to + (row * columns + column) * sizeof(value), &value, sizeof(value));
      }
    }
  }
}

}  // namespace

int SizeOf(Scalar type) {
  if (type == Scalar::kF64 || type == Scalar::kI64) return 8;
  if (type == Scalar::kF32 || type == Scalar::kI32) return 4;
  return IsDense(type) ? 2 : 1;
}

bool IsDense(Scalar type) { return type >= Scalar::kBf16; }

std::string ToString(const Dimensions& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

int64_t TensorView::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string TensorView::Describe() const {
  return absl::StrCat(std::string(type_name), " ", ToString(shape));
}

TensorView TensorView::operator[](int64_t i) const {
  TensorView slice = *this;
  slice.data += i * strides[0];
  slice.shape.erase(slice.shape.begin());
  slice.strides.erase(slice.strides.begin());
  return slice;
}

TensorView TensorView::Transposed() const {
  TensorView swapped = *this;
  std::swap(swapped.shape[rank() - 2], swapped.shape.back());
  std::swap(swapped.strides[rank() - 2], swapped.strides.back());
  return swapped;
}

TensorView TensorView::Repeated(int axis, int64_t extent) const {
  TensorView repeated = *this;
  repeated.shape.insert(repeated.shape.begin() + axis, extent);
  repeated.strides.insert(repeated.strides.begin() + axis, 0);
  return repeated;
}

TensorView TensorView::Squeezed() const {
  TensorView squeezed = *this;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1) continue;
    squeezed.shape.erase(squeezed.shape.begin() + axis);
    squeezed.strides.erase(squeezed.strides.begin() + axis);
  }
  return squeezed;
}

absl::Status LayOutRowMajor(TensorView& tensor, int64_t element_bytes, int64_t& bytes) {
  if (tensor.rank() > kMaxRank) return Invalid("%d axes; the limit is %d", tensor.rank(), kMaxRank);
  tensor.strides.resize(tensor.rank());
  int64_t stride = element_bytes;
  for (int axis = tensor.rank() - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    const int64_t extent = tensor.shape[axis];
    if (extent < 0 || __builtin_mul_overflow(stride, std::max<int64_t>(extent, 1), &stride)) {
      return Invalid("shape %s is negative or overflows 64 bits", ToString(tensor.shape));
    }
  }
  bytes = tensor.size() * element_bytes;
  return absl::OkStatus();
}

std::string_view ReadRows(const TensorView& matrix, int64_t first, int64_t count, Scalar type,
                          std::string& scratch) {
  const int64_t columns = matrix.shape[1];
  if (count == 0 || columns == 0) return {};
  const int64_t row_bytes = columns * SizeOf(type);
  const char* from = matrix.data + first * matrix.strides[0];
  if (type == matrix.type && !matrix.big_endian && matrix.unpack_row == nullptr &&
      (columns == 1 || matrix.strides[1] == SizeOf(type)) &&
      (count == 1 || matrix.strides[0] == row_bytes)) {
    return {from, static_cast<size_t>(count * row_bytes)};
  }

  scratch.resize(count * row_bytes);
  char* to = scratch.data();
  if (matrix.unpack_row != nullptr) {
    for (int64_t row = 0; row < count; ++row) {
      matrix.unpack_row(from + row * matrix.strides[0], columns, to + row * row_bytes);
    }
  } else if (type == Scalar::kF32) {
    Gather(matrix, from, count, to, [&](const char* at) { return LoadFloat(matrix, at); });
  } else if (type == Scalar::kI32) {
    Gather(matrix, from, count, to,
           [&](const char* at) { return Load<int32_t>(at, matrix.big_endian); });
  } else if (SizeOf(type) == 2) {
    Gather(matrix, from, count, to,
           [&](const char* at) { return Load<uint16_t>(at, matrix.big_endian); });
  } else {
    Gather(matrix, from, count, to, [](const char* at) { return *at; });
  }
  return scratch;
}

std::string_view ReadAll(const TensorView& tensor, Scalar type, std::string& scratch) {
  if (tensor.size() == 0) return {};
  if (tensor.rank() < 2) return ReadAll(tensor.Repeated(0, 1), type, scratch);
  if (tensor.rank() == 2) return ReadRows(tensor, 0, tensor.shape[0], type, scratch);
  scratch.clear();
  std::string slice;
  for (int64_t i = 0; i < tensor.shape[0]; ++i) scratch += ReadAll(tensor[i], type, slice);
  return scratch;
}

std::vector<float> ReadFloats(const TensorView& tensor) {
  std::string scratch;
  std::vector<float> values(tensor.size());
  const std::string_view bytes = ReadAll(tensor, Scalar::kF32, scratch);
  bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
  return values;
}

}  // namespace blockgemm::checkpoint

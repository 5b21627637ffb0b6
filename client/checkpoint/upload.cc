#include "client/checkpoint/upload.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"

namespace blockgemm::checkpoint {
namespace {

constexpr int64_t kPieceBytes = 4 << 20;

// Rows to send, which `read` finds in the file or puts in `scratch`.
struct Piece {
  using Read = std::function<absl::StatusOr<std::string_view>(int64_t first, int64_t count,
                                                              std::string& scratch)>;
  UploadPart part;
  int64_t rows;
  int64_t row_bytes;
  Read read;
};

Piece RowsOf(UploadPart part, const TensorView& matrix, Scalar type) {
  return {part, matrix.shape[0], matrix.shape[1] * SizeOf(type),
          [=](int64_t first, int64_t count, std::string& scratch) {
            return ReadRows(matrix, first, count, type, scratch);
          }};
}

bool HasBias(const Layer& layer) {
  return std::ranges::any_of(layer.matrices, [](const Matrix& matrix) {
    return std::ranges::any_of(matrix.segments,
                               [](const Segment& s) { return s.bias.has_value(); });
  });
}

// Stands in for a missing bias when a layer is fused with one that has its own.
TensorView Zeros(int64_t count) {
  static constexpr float kZero = 0.0F;
  return TensorView{.type = Scalar::kF32, .data = reinterpret_cast<const char*>(&kZero)}.Repeated(
      0, count);
}

// Scales that cannot be sent as they lie go as one long row.
Piece ScalesOf(const ScaleGrid& grid, int64_t n, const WeightShape& shape) {
  if (IsPlain(grid, shape.format)) {
    const bool floats = InfoOf(shape).scale_type == ScaleType::kF32;
    return RowsOf(UploadPart::kScales, grid.stored, floats ? Scalar::kF32 : grid.stored.type);
  }
  return {UploadPart::kScales, 1, ScaleRows(shape, n) * ScaleBytesPerRow(shape),
          [&grid, &shape, n](int64_t, int64_t,
                             std::string& scratch) -> absl::StatusOr<std::string_view> {
            BLOCKGEMM_ASSIGN_OR_RETURN(scratch, Rearrange(grid, shape.format, n, shape.k));
            return scratch;
          }};
}

// They borrow the layer.
std::vector<Piece> PiecesOf(const Layer& layer) {
  const WeightShape& shape = layer.shape;
  const bool has_bias = HasBias(layer);
  std::vector<Piece> pieces;
  for (const Matrix& matrix : layer.matrices) {
    for (const auto& [data, scales, bias, global_scale, int4] : matrix.segments) {
      const int64_t n = data.shape[0];
      if (int4) {
        pieces.push_back({UploadPart::kData, n, CodeBytesPerRow(shape.element, shape.k),
                          std::bind_front(&PackedInt4::ReadCodes, &*int4, shape)});
        pieces.push_back({UploadPart::kScales, n, ScaleBytesPerRow(shape),
                          std::bind_front(&PackedInt4::ReadScales, &*int4, shape)});
      } else {
        pieces.push_back(RowsOf(UploadPart::kData, data, layer.dense.value_or(data.type)));
      }
      if (scales) pieces.push_back(ScalesOf(*scales, n, shape));
      if (has_bias) {
        pieces.push_back(
            RowsOf(UploadPart::kBias, bias.value_or(Zeros(n)).Repeated(0, 1), Scalar::kF32));
      }
    }
  }
  return pieces;
}

UploadRequest HeaderOf(const Layer& layer, bool batch_invariant) {
  const auto [format, element, l, n, k, scale_groups] = layer.shape;
  GlobalScales global_scales{.kind = layer.global_scale_kind};
  std::vector<int64_t> segment_rows;
  if (InfoOf(format).has_global_scale) {
    for (const Segment& segment : layer.matrices[0].segments) {
      segment_rows.push_back(segment.data.shape[0]);
    }
    for (const Matrix& matrix : layer.matrices) {
      for (const Segment& each : matrix.segments) global_scales.values.push_back(each.global_scale);
    }
  }

  UploadRequest request{
      .name = layer.name, .activation = layer.activation, .batch_invariant = batch_invariant};
  const Dims shape = l == 1 ? Dims{n, k} : Dims{l, n, k};
  if (layer.dense) {
    request.weight = DenseWeight{.values = {DTypeOf(*layer.dense), shape},
                                 .format = format,
                                 .element = element,
                                 .segment_rows = std::move(segment_rows),
                                 .scale_groups = scale_groups};
  } else {
    request.weight = QuantizedTensor{.format = format,
                                     .element = element,
                                     .shape = shape,
                                     .global_scale = std::move(global_scales),
                                     .segment_rows = std::move(segment_rows),
                                     .scale_groups = scale_groups};
  }
  if (HasBias(layer)) request.bias = Tensor{DType::kF32, Dims(shape.begin(), shape.end() - 1)};
  return request;
}

}  // namespace

DType DTypeOf(Scalar type) {
  if (type == Scalar::kBf16) return DType::kBf16;
  return type == Scalar::kF16 ? DType::kF16 : DType::kF32;
}

int64_t UploadBytes(const Layer& layer) {
  int64_t bytes = 0;
  for (const Piece& piece : PiecesOf(layer)) bytes += piece.rows * piece.row_bytes;
  return bytes;
}

absl::StatusOr<WeightInfo> Upload(BeginUpload begin, const Layer& layer, bool batch_invariant,
                                  absl::FunctionRef<void(int64_t bytes)> on_sent) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto uploader, begin(HeaderOf(layer, batch_invariant)));
  std::string scratch;
  std::map<UploadPart, int64_t> offsets;
  for (const auto& [part, rows, row_bytes, read] : PiecesOf(layer)) {
    const int64_t step = std::max<int64_t>(kPieceBytes / row_bytes, 1);
    for (int64_t first = 0; first < rows; first += step) {
      BLOCKGEMM_ASSIGN_OR_RETURN(const std::string_view bytes,
                                 read(first, std::min(step, rows - first), scratch));
      BLOCKGEMM_RETURN_IF_ERROR(uploader->Write(part, offsets[part], BytesOf(bytes)));
      offsets[part] += std::ssize(bytes);
      on_sent(std::ssize(bytes));
    }
  }
  return uploader->Finish();
}

}  // namespace blockgemm::checkpoint

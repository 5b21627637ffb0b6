#include "client/cli/operands.h"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <utility>

#include "base/errors.h"
#include "base/file.h"
#include "base/status.h"
#include "client/checkpoint/upload.h"
#include "client/cli/interrupt.h"

namespace blockgemm::cli {
namespace {

using checkpoint::InFile;
using checkpoint::Scalar;
using checkpoint::TensorView;

// Arrays are sent by index. The mistakes below keep the number of bytes, so the server cannot tell.
absl::Status CheckOrientation(const TensorView& array, Layout layout, int64_t rows) {
  if (array.Squeezed().rank() < 2) return absl::OkStatus();
  const int last = array.rank() - 1;
  if (layout == Layout::kColumnMajor && array.strides[last] > array.strides[last - 1]) {
    return Invalid(
        "column_major is ambiguous in Fortran order; save it in C order, or indexed "
        "[row, block] and without --scale-layout");
  }
  if (layout == Layout::kRowMajor && array.shape[last] == rows && array.shape[last - 1] != rows) {
    return Invalid("the shape is %s; row_major needs %d rows", checkpoint::ToString(array.shape),
                   rows);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ActivationRequest> ActivationFlags::Request() const {
  BLOCKGEMM_ASSIGN_OR_RETURN(ActivationRequest request, ParseActivation(text));
  request.input_scale = input_scale;
  return request;
}

bool QuantizedFlags::describes_codes() const {
  return !scales_path.empty() || !shape.empty() || data_layout != Layout::kRowMajor ||
         scale_layout.value_or(Layout::kRowMajor) != Layout::kRowMajor ||
         !global_scale.values.empty();
}

absl::StatusOr<TensorView> NpyFiles::Open(const std::string& path, checkpoint::NpyHolds holds) {
  BLOCKGEMM_ASSIGN_OR_RETURN(checkpoint::MappedFile file, checkpoint::MappedFile::Open(path));
  auto tensor = checkpoint::ParseNpy(file.bytes(), holds);
  BLOCKGEMM_RETURN_IF_ERROR(InFile(path, tensor.status()));
  files_.push_back(std::move(file));
  return tensor;
}

Bytes NpyFiles::Read(const TensorView& tensor, Scalar type) {
  return BytesOf(ReadAll(tensor, type, converted_.emplace_back()));
}

absl::StatusOr<Tensor> NpyFiles::Dense(const std::string& path) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const TensorView tensor, Open(path));
  if (!IsDense(tensor.type)) return InFile(path, Invalid("it holds bytes, not floats"));
  return Tensor{DTypeOf(tensor.type), tensor.shape,
                Read(tensor, tensor.type == Scalar::kF64 ? Scalar::kF32 : tensor.type)};
}

absl::Status NpyFiles::ReadScales(const std::string& path, int64_t rows, QuantizedTensor& tensor) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const TensorView scales, Open(path));
  const ScaleType type = InfoOf(tensor.format, tensor.scale_groups).scale_type;
  Scalar sent_as = Scalar::kBytes;
  if (IsInt4(type) && !HasZeroPoints(type)) {
    if (SizeOf(scales.type) != 2)
      return InFile(path, Invalid("this format's scales are bfloat16 or float16"));
    sent_as = scales.type;
    tensor.scale_groups.scale_type = DTypeOf(scales.type);
  } else if (type == ScaleType::kF32) {
    sent_as = Scalar::kF32;
  }
  if (IsDense(scales.type) != IsDense(sent_as)) {
    return InFile(path,
                  Invalid("this format's scales are %s", IsDense(sent_as) ? "floats" : "bytes"));
  }
  BLOCKGEMM_RETURN_IF_ERROR(InFile(path, CheckOrientation(scales, tensor.scale_layout, rows)));
  tensor.scales = Read(scales, sent_as);
  return absl::OkStatus();
}

absl::StatusOr<QuantizedTensor> NpyFiles::Quantized(const std::string& path,
                                                    const QuantizedFlags& flags, bool is_weight) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const TensorView codes, Open(path));
  if (codes.type != Scalar::kBytes) return InFile(path, Invalid("codes are bytes, not floats"));
  if (!flags.format) return InFile(path, Invalid("it holds codes, so --format must name them"));
  const FormatInfo format = InfoOf(*flags.format);
  // NumPy keeps just this much of an FP8 type: E5M2 is 'f1', and the others are 'V1'.
  const bool is_e5m2 = codes.type_name.ends_with("f1");
  QuantizedTensor tensor{.format = *flags.format,
                         .element = is_e5m2 ? Element::kE5M2 : flags.element,
                         .shape = Dims(flags.shape.begin(), flags.shape.end()),
                         .data = Read(codes, Scalar::kBytes),
                         .data_layout = flags.data_layout,
                         .scale_layout = flags.scale_layout.value_or(Layout::kRowMajor),
                         .global_scale = flags.global_scale,
                         .scale_groups = flags.scale_groups};
  if (tensor.shape.empty() && codes.rank() > 0) {
    tensor.shape = codes.shape;
    if (HasNibbles(format.element)) tensor.shape.back() *= 2;
  }
  if (tensor.shape.size() < 2) return InFile(path, Invalid("--shape must give its rows and K"));
  const int64_t rows = tensor.shape[tensor.shape.size() - 2];
  BLOCKGEMM_RETURN_IF_ERROR(InFile(path, CheckOrientation(codes, flags.data_layout, rows)));
  if (!flags.scales_path.empty()) {
    const int64_t scale_rows = is_weight ? CeilDiv<int64_t>(rows, format.block_rows) : rows;
    BLOCKGEMM_RETURN_IF_ERROR(ReadScales(flags.scales_path, scale_rows, tensor));
  }
  return tensor;
}

absl::Status WriteFile(const std::string& path, const std::vector<Bytes>& contents) {
  // Renaming would replace a link or a device, such as /dev/stdout, and not write to it.
  std::error_code ignored;
  const auto existing = std::filesystem::symlink_status(path, ignored);
  if (!exists(existing) || is_regular_file(existing)) {
    const auto whole = DeferInterrupts();
    return ReplaceFile(path, contents);
  }
  std::ofstream file(path, std::ios::binary);
  for (const Bytes bytes : contents) {
    file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }
  file.close();
  return file ? absl::OkStatus() : FileError(errno, "write", path);
}

}  // namespace blockgemm::cli

#include <functional>
#include <numeric>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/checkpoint/npy.h"
#include "client/cli/commands.h"
#include "kernels/errors.h"
#include "kernels/formats/names.h"
#include "kernels/status.h"

namespace blockgemm::cli {
namespace {

using checkpoint::Scalar;

Scalar ScalarOf(DType type) {
  if (type == DType::kBf16) return Scalar::kBf16;
  return type == DType::kF16 ? Scalar::kF16 : Scalar::kF32;
}

// Joins all axes but the last into M, and returns them as they were.
Dims FlattenRows(Dims& shape) {
  if (shape.empty()) return {};  // The server says what is wrong with a scalar.
  Dims rows(shape.begin(), shape.end() - 1);
  shape = {std::accumulate(rows.begin(), rows.end(), int64_t{1}, std::multiplies()), shape.back()};
  return rows;
}

// Returns the leading axes of X.
absl::StatusOr<Dims> SetX(const GemmFlags& flags, NpyFiles& files, GemmRequest& request) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const checkpoint::TensorView x, files.Open(flags.x_path));
  if (x.type == Scalar::kBytes || flags.quantized.format || flags.quantized.describes_codes()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(QuantizedTensor codes,
                               files.Quantized(flags.x_path, flags.quantized, /*is_weight=*/false));
    Dims rows = {codes.shape[0]};
    request.x = std::move(codes);
    // NumPy alone cannot read bf16, the server's default here.
    request.output_type = request.output_type.value_or(DType::kF32);
    return rows;
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(request.x, files.Dense(flags.x_path));
  return FlattenRows(std::get<Tensor>(request.x).shape);
}

}  // namespace

absl::Status Gemm(const Client& client, const GemmFlags& flags) {
  NpyFiles files;
  GemmRequest request = flags.request;
  BLOCKGEMM_ASSIGN_OR_RETURN(request.activation, flags.activation.Request());
  BLOCKGEMM_ASSIGN_OR_RETURN(Dims shape, SetX(flags, files, request));
  if (!flags.c_path.empty()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(request.c, files.Dense(flags.c_path));
    FlattenRows(request.c->shape);
  }
  if (!flags.bias_path.empty()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(request.bias, files.Dense(flags.bias_path));
  }

  CallOptions options;
  if (flags.timeout_seconds) options.timeout = absl::Seconds(*flags.timeout_seconds);
  BLOCKGEMM_ASSIGN_OR_RETURN(const GemmResult result, client.Gemm(request, options));
  shape.push_back(result.y.shape[1]);
  const std::string header = checkpoint::NpyHeader(ScalarOf(result.y.type), shape);
  BLOCKGEMM_RETURN_IF_ERROR(WriteFile(flags.output_path, {BytesOf(header), result.y.data}));
  // On standard error, since Y itself may be going to standard output.
  absl::FPrintF(stderr, "Wrote %s: %s %s, by tactic %s in %.1f us on the device\n",
                flags.output_path, NameOf(result.y.type), checkpoint::ToString(shape),
                result.tactic.empty() ? "none" : result.tactic,
                absl::ToDoubleMicroseconds(result.timings.device));
  return absl::OkStatus();
}

}  // namespace blockgemm::cli

#include "server/weights/upload.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <utility>
#include <variant>

#include "base/errors.h"
#include "base/status.h"
#include "server/weights/checks.h"

namespace blockgemm::server {
namespace {

constexpr std::array<std::string_view, 3> kPartNames = {"data", "scales", "bias"};
// Bounds the bookkeeping for a client that sends scattered single bytes.
constexpr size_t kMaxFragments = size_t{1} << 20;

// For a DenseWeight or a QuantizedTensor.
template <typename Described>
absl::StatusOr<WeightOptions> OptionsOf(const Described& weight, const Dims& shape) {
  if (shape.size() != 2 && shape.size() != 3) {
    return Invalid("shape: is %s; a weight is [n, k] or [l, n, k]", Listed(shape));
  }
  return WeightOptions{.shape = {.format = weight.format,
                                 .element = weight.element.value_or(InfoOf(weight.format).element),
                                 .l = shape.size() == 3 ? shape.front() : 1,
                                 .n = shape[shape.size() - 2],
                                 .k = shape.back(),
                                 .scale_groups = weight.scale_groups},
                       .segment_rows = weight.segment_rows,
                       .global_scales = weight.global_scale};
}

}  // namespace

absl::StatusOr<Upload> Upload::Begin(const UploadRequest& request,
                                     std::shared_ptr<UploadMemory> memory, Ledger& host_bytes) {
  Upload upload;
  BLOCKGEMM_RETURN_IF_ERROR(upload.Describe(request));
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto sizes, upload.PartSizes());
  // A local caller writes whole elements to each part.
  std::array<int64_t, 3> starts = {};
  for (size_t i = 1; i < starts.size(); ++i) {
    const int64_t end = starts[i - 1] + sizes[i - 1];
    starts[i] = sizes[i] == 0 ? end : CeilDiv<int64_t>(end, sizeof(float)) * sizeof(float);
  }
  BLOCKGEMM_RETURN_IF_ERROR(memory->Fit(starts.back() + sizes.back(), host_bytes));
  upload.memory_ = std::move(memory);
  const std::array<Bytes, 3> inline_parts = PartsOf(request);
  for (size_t i = 0; i < sizes.size(); ++i) {
    upload.parts_[i] = upload.memory_->bytes().subspan(starts[i], sizes[i]);
    BLOCKGEMM_ASSIGN_OR_RETURN(
        uint8_t * start, upload.Claim(static_cast<UploadPart>(i), 0, std::ssize(inline_parts[i])));
    std::copy(inline_parts[i].begin(), inline_parts[i].end(), start);
  }
  return upload;
}

absl::Status Upload::Describe(const UploadRequest& request) {
  BLOCKGEMM_RETURN_IF_ERROR(CheckName(request.name));
  name_ = request.name;
  if (const auto* dense = std::get_if<DenseWeight>(&request.weight)) {
    BLOCKGEMM_ASSIGN_OR_RETURN(options_, OptionsOf(*dense, dense->values.shape));
    dense_type_ = dense->values.type;
  } else {
    const auto& quantized = std::get<QuantizedTensor>(request.weight);
    BLOCKGEMM_ASSIGN_OR_RETURN(options_, OptionsOf(quantized, quantized.shape));
    layouts_ = {quantized.data_layout, quantized.scale_layout};
  }
  options_.activation = request.activation;
  options_.batch_invariant = request.batch_invariant;
  BLOCKGEMM_ASSIGN_OR_RETURN(spec_, ResolveWeightSpec(options_));
  if (!request.bias) return absl::OkStatus();
  bias_type_ = request.bias->type;
  return CheckBiasShape(*request.bias, spec_.shape);
}

absl::StatusOr<std::array<int64_t, 3>> Upload::PartSizes() const {
  const WeightShape& shape = spec_.shape;
  const int64_t bias = bias_type_ ? shape.l * shape.n * SizeOf(*bias_type_) : 0;
  if (dense_type_) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const int64_t values, DenseBytes(shape, *dense_type_));
    return std::array<int64_t, 3>{values, 0, bias};
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const QuantizedSizes sizes, QuantizedBytes(shape, layouts_));
  return std::array{sizes.data_bytes, sizes.scale_bytes, bias};
}

absl::StatusOr<uint8_t*> Upload::Claim(UploadPart part, int64_t offset, int64_t size) {
  const std::string_view name = kPartNames[static_cast<size_t>(part)];
  const MutableBytes memory = parts_[static_cast<size_t>(part)];
  auto& claimed = claimed_[static_cast<size_t>(part)];
  const int64_t total = std::ssize(memory);
  if (offset < 0 || offset > total - size) {
    return Invalid("%s: has %d bytes at offset %d; with this shape and layout it takes %d in all",
                   name, size, offset, total);
  }
  if (size == 0) return memory.data();

  int64_t start = offset;
  int64_t end = offset + size;
  auto next = claimed.upper_bound(start);
  const bool has_previous = next != claimed.begin();
  if ((has_previous && std::prev(next)->second > start) ||
      (next != claimed.end() && next->first < end)) {
    return Invalid("%s: bytes %d to %d overlap an earlier chunk", name, start, end);
  }
  if (has_previous && std::prev(next)->second == start) start = std::prev(next)->first;
  if (next != claimed.end() && next->first == end) {
    end = next->second;
    claimed.erase(next);
  }
  claimed[start] = end;
  if (claimed.size() > kMaxFragments) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s: lies in more than %d separate pieces; send larger chunks", name, kMaxFragments));
  }
  return memory.data() + offset;
}

absl::StatusOr<std::unique_ptr<WeightSource>> Upload::Source(int threads) const {
  for (size_t i = 0; i < parts_.size(); ++i) {
    const auto& claimed = claimed_[i];
    const int64_t total = std::ssize(parts_[i]);
    const int64_t gap = claimed.contains(0) ? claimed.at(0) : 0;
    if (gap == total) continue;
    const auto next = claimed.upper_bound(gap);
    return Invalid("%s: bytes %d to %d are missing; with this shape and layout it takes %d in all",
                   kPartNames[i], gap, next == claimed.end() ? total : next->first, total);
  }

  WeightOptions options = options_;
  const auto [data, scales, bias] = parts_;
  if (bias_type_) options.bias = ToFloats(*bias_type_, bias);
  if (dense_type_) return MakeDenseSource(std::move(options), *dense_type_, data, threads);
  return MakeQuantizedSource(std::move(options), data, scales, layouts_);
}

}  // namespace blockgemm::server

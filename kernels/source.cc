#include "kernels/source.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "base/errors.h"
#include "base/parallel.h"
#include "base/status.h"
#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "kernels/weights/segments.h"
#include "kernels/weights/slab_check.h"

namespace blockgemm {
namespace {

constexpr int64_t kMaxSegments = 1024;

void Resize(const WeightShape& shape, WeightSlab& slab) {
  slab.codes.resize(slab.rows * CodeBytesPerRow(shape.element, shape.k));
  slab.scales.resize(ScaleRows(shape, slab.rows) * ScaleBytesPerRow(shape));
}

struct StoredParts {
  StoredMatrix data;
  StoredMatrix scales;
};

absl::StatusOr<StoredParts> PartsOf(const WeightShape& shape, const WeightLayouts& layouts) {
  BLOCKGEMM_RETURN_IF_ERROR(CheckShape(shape));
  BLOCKGEMM_ASSIGN_OR_RETURN(
      const StoredMatrix data,
      StoredMatrix::OfCodes("data_layout", layouts.data, shape.element, shape.n, shape.k));
  BLOCKGEMM_ASSIGN_OR_RETURN(
      const StoredMatrix scales,
      StoredMatrix::OfScales("scale_layout", layouts.scales, shape.format,
                             ScaleRows(shape, shape.n), shape.k, shape.scale_groups));
  return StoredParts{data, scales};
}

absl::Status ResolveGlobalScales(WeightSpec& spec) {
  const WeightShape& shape = spec.shape;
  std::vector<int64_t>& segments = spec.segment_rows;
  GlobalScales& scales = spec.global_scales;
  if (!InfoOf(shape.format).has_global_scale) {
    if (!scales.values.empty() || !segments.empty()) {
      return Invalid("%s: %s has no global scale; only nvfp4 and fp8_tensor do",
                     segments.empty() ? "global_scale" : "segment_rows", NameOf(shape.format));
    }
    scales = {};
    return absl::OkStatus();
  }

  if (segments.empty()) segments = {shape.n};
  if (std::ssize(segments) > kMaxSegments) {
    return Invalid("segment_rows: has %d segments; the limit is %d", segments.size(), kMaxSegments);
  }
  int64_t left = shape.n;
  for (const int64_t rows : segments) left = rows >= 1 && rows <= left ? left - rows : -1;
  if (left != 0) {
    return Invalid("segment_rows: is [%s]; the counts must be positive and add up to n = %d",
                   absl::StrJoin(segments, ", "), shape.n);
  }

  BLOCKGEMM_RETURN_IF_ERROR(CheckGlobalScales("global_scale", scales));
  const size_t count = shape.l * segments.size();
  if (scales.values.empty()) scales = {{1.0F}};
  if (scales.values.size() == 1) scales.values.resize(count, float{scales.values[0]});
  if (scales.values.size() != count) {
    return Invalid("global_scale: has %d values; give one, or %d for %d matrices of %d segments",
                   scales.values.size(), count, shape.l, segments.size());
  }
  return absl::OkStatus();
}

absl::Status CheckBias(const WeightShape& shape, const std::vector<float>& bias) {
  if (!bias.empty() && std::ssize(bias) != shape.l * shape.n) {
    return Invalid("bias: has %d values; it needs l * n = %d", bias.size(), shape.l * shape.n);
  }
  const auto bad = std::ranges::find_if(bias, [](float value) { return !std::isfinite(value); });
  if (bad == bias.end()) return absl::OkStatus();
  return Invalid("bias[%d]: is %g; it must be finite", bad - bias.begin(), *bad);
}

absl::Status CheckScaleGroups(const WeightShape& shape) {
  const ScaleGroups& groups = shape.scale_groups;
  if (shape.format != Format::kInt4) {
    if (groups == ScaleGroups{}) return absl::OkStatus();
    return Invalid(
        "scale_groups: %s has blocks of its own; only int4 takes a group size, a scale "
        "type or zero points",
        NameOf(shape.format));
  }
  if (groups.scale_type != DType::kBf16 && groups.scale_type != DType::kF16) {
    return Invalid("scale_groups.scale_type: is %s; it must be bfloat16 or float16",
                   NameOf(groups.scale_type));
  }
  if (std::ranges::count(kEveryScaleGroups, groups) > 0) return absl::OkStatus();
  return Invalid(
      "scale_groups.size: the group size is %d; it must be 32, 64, 128, or -1 for a whole row",
      groups.size);
}

class DenseSource final : public WeightSource {
 public:
  DenseSource(WeightSpec spec, DType type, const uint8_t* values)
      : spec_(std::move(spec)),
        recipe_(RecipeOfWeight(spec_.shape)),
        type_(type),
        values_(values) {}

  const WeightSpec& spec() const override { return spec_; }

  // Rows that are not finite are passed over here, and reported by Read.
  void MeasureGlobalScales(int threads) {
    const WeightShape& shape = spec_.shape;
    std::vector<float> largest(spec_.global_scales.values.size());
    std::vector<std::vector<float>> buffers(std::max(threads, 1));
    absl::Mutex mutex;
    ParallelFor(shape.l * shape.n, threads, [&](int64_t row, int thread) {
      buffers[thread].resize(shape.k);
      DecodeDense(type_, values_, row * shape.k, absl::MakeSpan(buffers[thread]));
      const float own = LargestMagnitude(buffers[thread]);
      float& shared = largest[GlobalScaleIndex(spec_, row / shape.n, row % shape.n)];
      const absl::MutexLock lock(&mutex);
      if (std::isfinite(own)) shared = std::max(shared, own);
    });
    for (size_t i = 0; i < largest.size(); ++i) {
      const GlobalScales measured = MeasureGlobalScale(recipe_, largest[i]);
      spec_.global_scales.values[i] = measured.values[0];
      spec_.global_scales.kind = measured.kind;
    }
  }

  absl::Status Read(WeightSlab& slab) const override {
    Resize(spec_.shape, slab);
    bool done = false;
    if (slab.quantizer != nullptr) {
      BLOCKGEMM_RETURN_IF_ERROR(
          slab.quantizer->Quantize(spec_, type_, Row(slab.matrix, slab.first_row), slab, done));
    }
    // Only the host can say which value is not finite.
    if (!done) BLOCKGEMM_RETURN_IF_ERROR(Quantize(slab));
    return CheckSlab(spec_.shape, slab);  // A value near float32's largest can round past it.
  }

 private:
  const uint8_t* Row(int64_t matrix, int64_t row) const {
    return values_ + (matrix * spec_.shape.n + row) * spec_.shape.k * SizeOf(type_);
  }

  absl::Status Quantize(WeightSlab& slab) const {
    const WeightShape& shape = spec_.shape;
    const FormatInfo info = InfoOf(shape);
    std::vector<float> values;
    for (int64_t offset = 0; offset < slab.rows; offset += info.block_rows) {
      const int64_t row = slab.first_row + offset;
      values.resize(std::min<int64_t>(info.block_rows, slab.rows - offset) * shape.k);
      DecodeDense(type_, Row(slab.matrix, row), 0, absl::MakeSpan(values));
      if (!std::isfinite(LargestMagnitude(values))) return NotFinite(slab.matrix, row, values);
      uint8_t* codes = slab.codes.data() + offset * CodeBytesPerRow(shape.element, shape.k);
      uint8_t* scales = slab.scales.data() + offset / info.block_rows * ScaleBytesPerRow(shape);
      if (shape.format == Format::kInt4) {
        QuantizeInt4Row(info, values, codes, scales);
      } else {
        QuantizeRows(recipe_, GlobalScaleOf(spec_, slab.matrix, row), values, shape.k, codes,
                     scales);
      }
    }
    return absl::OkStatus();
  }

  absl::Status NotFinite(int64_t matrix, int64_t first_row, const std::vector<float>& rows) const {
    const WeightShape& shape = spec_.shape;
    const auto bad = std::ranges::find_if(rows, [](float value) { return !std::isfinite(value); });
    const int64_t row = first_row + (bad - rows.begin()) / shape.k;
    const int64_t column = (bad - rows.begin()) % shape.k;
    const int block_k = InfoOf(shape).block_k;
    return Invalid("data: %s holds %g at column %d; weights must be finite",
                   DescribeBlock(shape, matrix, row, block_k == 0 ? 0 : column / block_k), *bad,
                   column);
  }

  WeightSpec spec_;
  Recipe recipe_;
  DType type_;
  const uint8_t* values_;
};

class QuantizedSource final : public WeightSource {
 public:
  QuantizedSource(WeightSpec spec, const StoredParts& parts, const uint8_t* data,
                  const uint8_t* scales)
      : spec_(std::move(spec)), parts_(parts), data_(data), scales_(scales) {}

  const WeightSpec& spec() const override { return spec_; }

  absl::Status Read(WeightSlab& slab) const override {
    const WeightShape& shape = spec_.shape;
    Resize(shape, slab);
    parts_.data.ReadRows(data_ + slab.matrix * parts_.data.bytes(), slab.first_row, slab.rows,
                         slab.codes.data());
    parts_.scales.ReadRows(scales_ + slab.matrix * parts_.scales.bytes(),
                           ScaleRows(shape, slab.first_row), ScaleRows(shape, slab.rows),
                           slab.scales.data());
    if (HasNibbles(shape.element) && shape.k % 2 == 1) {
      for (int64_t row = 1; row <= slab.rows; ++row) {
        slab.codes[row * parts_.data.row_bytes() - 1] &= 0xF;
      }
    }
    return CheckSlab(shape, slab);
  }

 private:
  WeightSpec spec_;
  StoredParts parts_;
  const uint8_t* data_;
  const uint8_t* scales_;
};

}  // namespace

absl::Status CheckShape(const WeightShape& shape) {
  if (std::ranges::find(kFormats, shape.format) == kFormats.end()) {
    return Invalid("format: %d is not a format", static_cast<int>(shape.format));
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckElement("element", shape.format, shape.element));
  BLOCKGEMM_RETURN_IF_ERROR(CheckScaleGroups(shape));
  const std::string text = absl::StrFormat("[l, n, k] = [%d, %d, %d]", shape.l, shape.n, shape.k);
  if (shape.l < 1 || shape.n < 1 || shape.k < 1) {
    return Invalid("shape: is %s; each must be at least 1", text);
  }
  if (shape.l > INT64_MAX / SizeOf(DType::kF32) / shape.n / shape.k) {
    return Invalid("shape: is %s, whose size overflows 64 bits", text);
  }
  if (shape.l > kMaxMatrices || shape.n > kMaxN || shape.k > kMaxK) {
    return absl::ResourceExhaustedError(absl::StrFormat("shape: is %s; the limits are [%d, %d, %d]",
                                                        text, kMaxMatrices, kMaxN, kMaxK));
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> DenseBytes(const WeightShape& shape, DType type) {
  BLOCKGEMM_RETURN_IF_ERROR(CheckShape(shape));
  return shape.l * shape.n * shape.k * SizeOf(type);
}

absl::StatusOr<QuantizedSizes> QuantizedBytes(const WeightShape& shape,
                                              const WeightLayouts& layouts) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const StoredParts parts, PartsOf(shape, layouts));
  return QuantizedSizes{shape.l * parts.data.bytes(), shape.l * parts.scales.bytes()};
}

absl::StatusOr<WeightSpec> ResolveWeightSpec(WeightOptions options) {
  BLOCKGEMM_RETURN_IF_ERROR(CheckShape(options.shape));
  BLOCKGEMM_RETURN_IF_ERROR(CheckBias(options.shape, options.bias));
  WeightSpec spec{.shape = options.shape,
                  .batch_invariant = options.batch_invariant,
                  .segment_rows = std::move(options.segment_rows),
                  .global_scales = std::move(options.global_scales),
                  .bias = std::move(options.bias)};
  BLOCKGEMM_ASSIGN_OR_RETURN(
      spec.activation,
      ResolveWeightActivation(spec.shape, spec.batch_invariant, options.activation));
  BLOCKGEMM_RETURN_IF_ERROR(ResolveGlobalScales(spec));
  return spec;
}

absl::StatusOr<std::unique_ptr<WeightSource>> MakeDenseSource(WeightOptions options, DType type,
                                                              absl::Span<const uint8_t> values,
                                                              int threads) {
  const WeightShape shape = options.shape;
  BLOCKGEMM_ASSIGN_OR_RETURN(const int64_t bytes, DenseBytes(shape, type));
  if (std::ssize(values) != bytes) {
    return Invalid("data: has %d bytes; [%d, %d, %d] values of %s take %d", values.size(), shape.l,
                   shape.n, shape.k, NameOf(type), bytes);
  }
  const bool measures =
      InfoOf(shape.format).has_global_scale && options.global_scales.values.empty();
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightSpec spec, ResolveWeightSpec(std::move(options)));
  auto source = std::make_unique<DenseSource>(std::move(spec), type, values.data());
  if (measures) source->MeasureGlobalScales(threads);
  return source;
}

absl::StatusOr<std::unique_ptr<WeightSource>> MakeQuantizedSource(WeightOptions options,
                                                                  absl::Span<const uint8_t> data,
                                                                  absl::Span<const uint8_t> scales,
                                                                  const WeightLayouts& layouts) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const StoredParts parts, PartsOf(options.shape, layouts));
  BLOCKGEMM_RETURN_IF_ERROR(parts.data.CheckSize("data", std::ssize(data), options.shape.l));
  BLOCKGEMM_RETURN_IF_ERROR(parts.scales.CheckSize("scales", std::ssize(scales), options.shape.l));
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightSpec spec, ResolveWeightSpec(std::move(options)));
  return std::make_unique<QuantizedSource>(std::move(spec), parts, data.data(), scales.data());
}

}  // namespace blockgemm

// From words of 4-bit integers to a layer. Words show neither their order nor the width of their
// codes, so the config decides here, and the tensors must bear it out.
#include <algorithm>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/status.h"
#include "client/checkpoint/read_layer.h"
#include "kernels/formats/int4.h"
#include "kernels/formats/names.h"

namespace blockgemm::checkpoint {
namespace {

using enum Int4Scheme::Packing;

// compressed-tensors fills up a row's last word, and stores the true shape beside it.
absl::StatusOr<int64_t> ColumnsOf(const Source& source, const PackedInt4& packed) {
  if (packed.scheme.packing == kAwq) return packed.codes.shape[1];
  const int64_t most = packed.codes.shape[1] * kCodesInWord;
  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* part, source.Find({Role::kShape}));
  if (part == nullptr || packed.scheme.packing == kGptq) return most;
  if (part->tensor->shape == Dimensions{2} && SizeOf(part->tensor->type) > 1) {
    const std::vector<float> extents = ReadFloats(*part->tensor);
    if (extents[0] == static_cast<float>(packed.codes.shape[0]) &&
        extents[1] <= static_cast<float>(most) &&
        extents[1] > static_cast<float>(most - kCodesInWord)) {
      return static_cast<int64_t>(extents[1]);
    }
  }
  return Invalid("%s is not the shape of 4-bit codes in %s; save the model again", part->name,
                 source.tensor().Describe());
}

// Repeating a scale loses nothing, so any multiple of one of our sizes will do.
absl::StatusOr<int> GroupSizeFor(int64_t size, int64_t k) {
  for (const ScaleGroups& groups : kEveryScaleGroups) {
    if (groups.size == size) return groups.size;
  }
  if (size >= k) return ScaleGroups::kWholeRow;
  for (const ScaleGroups& groups : kEveryScaleGroups) {
    if (groups.size > 0 && size % groups.size == 0) return groups.size;
  }
  return Invalid("its groups of %d are unsupported, since they are no multiple of 32; %s", size,
                 kRequantize);
}

absl::Status CheckGroupOrder(const Source& source, int64_t k, int64_t group_size) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* part, source.Find({Role::kGroupIndex}));
  if (part == nullptr) return absl::OkStatus();
  const TensorView& indices = *part->tensor;
  if (indices.shape != Dimensions{k} || SizeOf(indices.type) == 1) {
    return Invalid("%s is %s; 4-bit codes would need %d integers", part->name, indices.Describe(),
                   k);
  }
  int64_t column = 0;
  for (const float group : ReadFloats(indices)) {
    if (const int64_t in_order = column++ / group_size; group != static_cast<float>(in_order)) {
      return Invalid(
          "%s shows reordered groups, which load does not follow; quantize the model with "
          "desc_act=False, or with static_groups=True",
          part->name);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckZeroPoints(const Source& source, const PackedInt4& packed) {
  if (!packed.zero_points) {
    if (packed.scheme.symmetric) return absl::OkStatus();
    return Invalid("its zero points are missing; are they in another shard?");
  }
  const int64_t rows = packed.scales.shape[0];
  const int64_t groups = packed.scales.shape[1];
  if (packed.zero_points->type != Scalar::kI32 ||
      packed.zero_points->shape != Dimensions{CeilDiv<int64_t>(rows, kCodesInWord), groups}) {
    return Invalid("its zero points are not 4 bits for each of %d groups in %d rows, packed in I32",
                   groups, rows);
  }
  if (!source.config().zero_points_may_borrow && packed.ZeroPointsBorrow()) {
    return Invalid(
        "a zero point is stored as 15, which GPTQ's first format leaves ambiguous; quantize the "
        "model with sym=True, or with GPTQModel");
  }
  if (!packed.scheme.symmetric) return absl::OkStatus();
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t row = 0; row < rows; ++row) {
      if (const int zero = packed.ZeroPointAt(row, group); zero != kMiddleInt4Code) {
        return Invalid(
            "its config says that it is symmetric, and a zero point reads as %d, not %d; restore "
            "the model's own config",
            zero, kMiddleInt4Code);
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<PackedInt4> Gather(const Source& source, const Int4Scheme& scheme) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* scales, source.Find({Role::kScales}));
  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* zero_points, source.Find({Role::kZeroPoint}));
  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* global,
                             source.Find({Role::kGlobalScale, Role::kGlobalDivisor}));
  if (scales == nullptr) return Invalid("its scales are missing; are they in another shard?");
  if (global != nullptr) return Invalid("it is int4 with a second scale, which only NVFP4 has");
  if (source.tensor().type != Scalar::kI32 || source.tensor().rank() != 2) {
    return Invalid("its config says 4-bit integers, which must be a matrix of I32, not %s; %s",
                   source.tensor().Describe(), kRequantize);
  }
  if (scales->tensor->type != Scalar::kBf16 && scales->tensor->type != Scalar::kF16) {
    return Invalid(
        "its scales are %s, and int4 has BF16 or F16; quantize the model in one of those",
        scales->tensor->Describe());
  }
  const auto along_n = [&](const TensorView& tensor) {
    return scheme.packing == kCompressedTensors || tensor.rank() != 2 ? tensor
                                                                      : tensor.Transposed();
  };
  PackedInt4 packed{scheme, along_n(source.tensor()), along_n(*scales->tensor)};
  if (zero_points != nullptr) packed.zero_points = along_n(*zero_points->tensor);
  return packed;
}

}  // namespace

absl::StatusOr<Layer> ReadInt4Layer(const Source& source, const Scheme& scheme) {
  if (!scheme.int4) {
    return Invalid(
        "its codes are %s, and no config says how integers are packed in them; restore "
        "the model's config.json",
        source.tensor().Describe());
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const PackedInt4 packed, Gather(source, *scheme.int4));
  const int64_t n = packed.codes.shape[0] * (packed.scheme.packing == kAwq ? kCodesInWord : 1);
  BLOCKGEMM_ASSIGN_OR_RETURN(const int64_t k, ColumnsOf(source, packed));
  BLOCKGEMM_ASSIGN_OR_RETURN(Layer layer, source.MakeLayer({.shape = {n, k}, .strides = {0, 0}}));

  const bool whole_row = packed.scheme.group_size == ScaleGroups::kWholeRow;
  const int64_t group_size = whole_row ? k : std::min(packed.scheme.group_size, k);
  if (packed.scales.shape != Dimensions{n, CeilDiv(k, group_size)}) {
    return Invalid(
        "its scales do not fit %d rows of %d 4-bit codes in groups of %d, as its config "
        "has it; restore the model's own config",
        n, k, group_size);
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckGroupOrder(source, k, group_size));
  BLOCKGEMM_RETURN_IF_ERROR(CheckZeroPoints(source, packed));

  layer.shape.format = Format::kInt4;
  layer.shape.element = Element::kUint4;
  ScaleGroups& groups = layer.shape.scale_groups;
  BLOCKGEMM_ASSIGN_OR_RETURN(groups.size, GroupSizeFor(packed.scheme.group_size, k));
  groups.scale_type = packed.scales.type == Scalar::kF16 ? DType::kF16 : DType::kBf16;
  groups.zero_points = !packed.scheme.symmetric;
  layer.q = scheme.q;
  layer.matrices[0].segments[0].int4 = packed;
  return layer;
}

}  // namespace blockgemm::checkpoint

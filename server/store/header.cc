#include "server/store/header.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status.h"
#include "kernels/formats/names.h"
#include "kernels/source.h"

namespace blockgemm::server {
namespace {

using Json = nlohmann::json;

constexpr const char* kMetadata = "__metadata__";
constexpr const char* kVersionField = "blockgemm_store_version";
constexpr size_t kChecksumDigits = 64;

constexpr std::array kTensorNames = {"segment_rows", "global_scale", "input_scale",
                                     "bias",         "scales",       "data"};

struct TensorType {
  std::string_view dtype;
  int64_t element_bytes;
  std::vector<int64_t> shape;

  int64_t bytes() const {
    return std::accumulate(shape.begin(), shape.end(), element_bytes, std::multiplies());
  }
};

// The lengths that a weight's shape does not settle.
struct Counts {
  int64_t segments;
  int64_t input_scales;
  bool has_bias;
};

Counts CountsOf(const WeightSpec& spec) {
  return {std::ssize(spec.segment_rows), std::ssize(spec.activation.input_scale.values),
          !spec.bias.empty()};
}

// By EntryTensor.
std::array<TensorType, kTensorNames.size()> TypesOf(const WeightShape& shape,
                                                    const Counts& counts) {
  const ScaleType type = InfoOf(shape).scale_type;
  const std::vector<int64_t> cells = {shape.l, ScaleRows(shape, shape.n), ScalesPerRow(shape)};
  TensorType scales = {type == ScaleType::kF32 ? "F32" : "U8", SizeOf(type), cells};
  if (HasZeroPoints(type)) {
    scales = {"U8", 1, {cells[0], cells[1], cells[2], SizeOf(type)}};
  } else if (IsInt4(type)) {
    scales.dtype = IsF16(type) ? "F16" : "BF16";
  }
  return {{{"I64", 8, {counts.segments}},
           {"F32", 4, {shape.l, counts.segments}},
           {"F32", 4, {counts.input_scales}},
           {"F32", 4, {shape.l, counts.has_bias ? shape.n : 0}},
           scales,
           {"U8", 1, {shape.l, shape.n, CodeBytesPerRow(shape.element, shape.k)}}}};
}

// Safetensors allows only strings in its metadata.
class Metadata {
 public:
  explicit Metadata(const Json& header) : fields_(header.at(kMetadata)) {}

  const std::string& Text(const char* field) const {
    return fields_.at(field).get_ref<const std::string&>();
  }

  template <typename Enum>
  absl::StatusOr<Enum> Choice(const char* field) const {
    return Parse<Enum>(field, Text(field));
  }

  absl::StatusOr<int64_t> Number(const char* field, int64_t least, int64_t most = INT64_MAX) const {
    const std::string& text = Text(field);
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && end == text.data() + text.size() && value >= least &&
        value <= most) {
      return value;
    }
    return Invalid("%s: is \"%.32s\"; it must be from %d to %d", field, text, least, most);
  }

 private:
  const Json& fields_;
};

absl::StatusOr<WeightShape> ReadShape(const Metadata& metadata) {
  WeightShape shape;
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.format, metadata.Choice<Format>("format"));
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.element, metadata.Choice<Element>("element"));
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.l, metadata.Number("l", 1));
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.n, metadata.Number("n", 1));
  BLOCKGEMM_ASSIGN_OR_RETURN(shape.k, metadata.Number("k", 1));
  if (shape.format == Format::kInt4) {
    BLOCKGEMM_ASSIGN_OR_RETURN(shape.scale_groups,
                               ParseScaleGroups("scale_groups", metadata.Text("scale_groups")));
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

absl::StatusOr<Recipe> ReadRecipe(const Metadata& metadata, Format format) {
  const std::string& text = metadata.Text("activation");
  for (const Recipe& recipe : LegalRecipes(format)) {
    if (ToString(recipe) == text) return recipe;
  }
  return Invalid("activation: \"%.64s\" is not legal with %s", text, NameOf(format));
}

// Of a tensor with one axis, or 0 if there is none.
absl::StatusOr<int64_t> LengthOf(const Json& header, EntryTensor tensor, int64_t most) {
  const char* name = kTensorNames[tensor];
  if (!header.contains(name)) return 0;
  const Json& length = header.at(name).at("shape").at(0);
  if (length.is_number_unsigned() && length.get<uint64_t>() <= static_cast<uint64_t>(most)) {
    return length.get<int64_t>();
  }
  return Invalid("%s: must have at most %d values", name, most);
}

// Another writer may have put the tensors in another order.
absl::StatusOr<Extent> Locate(const Json& header, const char* name, const TensorType& type,
                              int64_t tensor_bytes) {
  const int64_t bytes = type.bytes();
  if (bytes == 0) return Extent{};
  const Json& tensor = header.at(name);
  if (tensor.at("dtype") != Json(type.dtype) || tensor.at("shape") != Json(type.shape)) {
    return Invalid("%s: is not %s [%s]", name, type.dtype, absl::StrJoin(type.shape, ", "));
  }
  const Json& offsets = tensor.at("data_offsets");
  if (offsets.at(0).is_number_unsigned()) {
    const auto offset = offsets.at(0).get<int64_t>();
    if (offset >= 0 && offset <= tensor_bytes - bytes && offsets.at(1) == offset + bytes) {
      return Extent{offset, bytes};
    }
  }
  return Invalid("%s: its %d bytes do not lie in the %d that follow the header", name, bytes,
                 tensor_bytes);
}

absl::StatusOr<EntryHeader> ReadFields(const Json& json, int64_t tensor_bytes) {
  const Metadata metadata(json);
  BLOCKGEMM_ASSIGN_OR_RETURN(const int64_t version, metadata.Number(kVersionField, 1));
  if (version > kStoreFormatVersion) {
    return absl::UnimplementedError(absl::StrFormat(
        "it has format version %d, and this release reads up to %d; run a newer release, or move "
        "the file out of the store",
        version, kStoreFormatVersion));
  }

  EntryHeader header = {.name = metadata.Text("name"), .checksum = metadata.Text("checksum")};
  WeightSpec& spec = header.spec;
  BLOCKGEMM_ASSIGN_OR_RETURN(spec.shape, ReadShape(metadata));
  BLOCKGEMM_ASSIGN_OR_RETURN(spec.activation.recipe, ReadRecipe(metadata, spec.shape.format));
  BLOCKGEMM_ASSIGN_OR_RETURN(spec.batch_invariant, metadata.Number("batch_invariant", 0, 1));
  BLOCKGEMM_ASSIGN_OR_RETURN(spec.global_scales.kind,
                             metadata.Choice<ScaleKind>("global_scale_kind"));
  BLOCKGEMM_ASSIGN_OR_RETURN(spec.activation.input_scale.kind,
                             metadata.Choice<ScaleKind>("input_scale_kind"));

  Counts counts = {.has_bias = json.contains(kTensorNames[kBias])};
  BLOCKGEMM_ASSIGN_OR_RETURN(counts.segments, LengthOf(json, kSegmentRows, spec.shape.n));
  BLOCKGEMM_ASSIGN_OR_RETURN(counts.input_scales, LengthOf(json, kInputScale, spec.shape.l));
  const auto types = TypesOf(spec.shape, counts);
  for (size_t i = 0; i < types.size(); ++i) {
    BLOCKGEMM_ASSIGN_OR_RETURN(header.extents[i],
                               Locate(json, kTensorNames[i], types[i], tensor_bytes));
  }
  if (header.tensor_bytes() != tensor_bytes) {
    return Invalid("its tensors take %d bytes, but %d follow the header", header.tensor_bytes(),
                   tensor_bytes);
  }

  // Only now are these sizes known to be within the file's.
  spec.segment_rows.resize(counts.segments);
  spec.global_scales.values.resize(spec.shape.l * counts.segments);
  spec.activation.input_scale.values.resize(counts.input_scales);
  spec.bias.resize(counts.has_bias ? spec.shape.l * spec.shape.n : 0);
  return header;
}

}  // namespace

int64_t EntryHeader::tensor_bytes() const {
  return std::transform_reduce(extents.begin(), extents.end(), int64_t{0}, std::plus(),
                               std::mem_fn(&Extent::bytes));
}

EntryHeader HeaderOf(std::string name, const WeightSpec& spec) {
  EntryHeader header = {std::move(name), std::string(kChecksumDigits, '0'), spec};
  const auto types = TypesOf(spec.shape, CountsOf(spec));
  for (size_t i = 0; i < types.size(); ++i) {
    header.extents[i] = {header.tensor_bytes(), types[i].bytes()};
  }
  return header;
}

std::string ToJson(const EntryHeader& header) {
  const WeightSpec& spec = header.spec;
  Json json;
  Json& metadata = json[kMetadata];
  const bool is_int4 = spec.shape.format == Format::kInt4;
  metadata[kVersionField] = is_int4 ? "2" : "1";
  if (is_int4) metadata["scale_groups"] = ToString(spec.shape.scale_groups);
  metadata["name"] = header.name;
  metadata["checksum"] = header.checksum;
  metadata["format"] = NameOf(spec.shape.format);
  metadata["element"] = NameOf(spec.shape.element);
  metadata["l"] = std::to_string(spec.shape.l);
  metadata["n"] = std::to_string(spec.shape.n);
  metadata["k"] = std::to_string(spec.shape.k);
  metadata["activation"] = ToString(spec.activation.recipe);
  metadata["batch_invariant"] = spec.batch_invariant ? "1" : "0";
  metadata["global_scale_kind"] = NameOf(spec.global_scales.kind);
  metadata["input_scale_kind"] = NameOf(spec.activation.input_scale.kind);

  const auto types = TypesOf(spec.shape, CountsOf(spec));
  for (size_t i = 0; i < types.size(); ++i) {
    const auto [offset, bytes] = header.extents[i];
    if (bytes == 0) continue;
    Json& tensor = json[kTensorNames[i]];
    tensor["dtype"] = types[i].dtype;
    tensor["shape"] = types[i].shape;
    tensor["data_offsets"] = std::vector{offset, offset + bytes};
  }
  std::string text = json.dump();
  text.resize(CeilDiv<size_t>(text.size(), 8) * 8, ' ');
  return text;
}

absl::StatusOr<EntryHeader> ParseHeader(std::string_view json, int64_t tensor_bytes) try {
  absl::StatusOr<EntryHeader> header = ReadFields(Json::parse(json), tensor_bytes);
  if (header.ok() || absl::IsUnimplemented(header.status())) return header;
  return absl::DataLossError(header.status().message());
} catch (const Json::exception& error) {
  return absl::DataLossError(absl::StrFormat("its header is malformed: %.200s", error.what()));
}

}  // namespace blockgemm::server

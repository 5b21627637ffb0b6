#include "server/store/entry.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/errors.h"
#include "base/status.h"
#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "kernels/source.h"
#include "kernels/weights/slab_check.h"
#include "proto/messages.h"

namespace blockgemm::server {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// A file starts with its JSON's length.
using Length = std::array<uint64_t, 1>;
constexpr int64_t kJsonStart = sizeof(Length);
// Every format version keeps within this, so that any release can tell which it is looking at.
constexpr uint64_t kMaxJsonBytes = uint64_t{1} << 20;

template <typename Container>
MutableBytes MutableBytesOf(Container& values) {
  return {reinterpret_cast<uint8_t*>(values.data()), values.size() * sizeof(*values.data())};
}

// The tensors that are part of the spec, by EntryTensor.
std::array<MutableBytes, kScales> VectorsOf(WeightSpec& spec) {
  return {MutableBytesOf(spec.segment_rows), MutableBytesOf(spec.global_scales.values),
          MutableBytesOf(spec.activation.input_scale.values), MutableBytesOf(spec.bias)};
}

struct SlabExtents {
  Extent codes;
  Extent scales;
};

SlabExtents ExtentsOf(const EntryHeader& header, const WeightSlab& slab) {
  const WeightShape& shape = header.spec.shape;
  const auto in = [&](EntryTensor tensor, int64_t block_rows, int64_t row_bytes) {
    const int64_t first = slab.matrix * CeilDiv(shape.n, block_rows) + slab.first_row / block_rows;
    return Extent{header.extents[tensor].offset + first * row_bytes,
                  CeilDiv(slab.rows, block_rows) * row_bytes};
  };
  return {in(kData, 1, CodeBytesPerRow(shape.element, shape.k)),
          in(kScales, InfoOf(shape.format).block_rows, ScaleBytesPerRow(shape))};
}

// That an upload with these options would have resolved to this spec.
absl::Status CheckSpec(const WeightSpec& spec) {
  WeightOptions options = {.shape = spec.shape,
                           .batch_invariant = spec.batch_invariant,
                           .segment_rows = spec.segment_rows,
                           .bias = spec.bias};
  BLOCKGEMM_ASSIGN_OR_RETURN(options.activation, ParseActivation(ToString(spec.activation.recipe)));
  options.activation.input_scale = spec.activation.input_scale;
  BLOCKGEMM_ASSIGN_OR_RETURN(const WeightSpec resolved, ResolveWeightSpec(std::move(options)));
  if (resolved.activation != spec.activation || resolved.segment_rows != spec.segment_rows) {
    return Invalid("its options contradict one another");
  }
  // Those measured from a dense weight may lie outside the range in which they can be given.
  const auto usable = [](float scale) { return scale > 0 && std::isfinite(scale); };
  if (std::ranges::all_of(spec.global_scales.values, usable)) return absl::OkStatus();
  return Invalid("global_scale: must be positive and finite");
}

absl::Status AsDamage(const absl::Status& status) {
  return status.ok() ? status : absl::DataLossError(status.message());
}

}  // namespace

EntryWriter::EntryWriter(Replacement replacement, EntryHeader header, const WeightSource& source)
    : replacement_(std::move(replacement)),
      header_(std::move(header)),
      start_(kJsonStart + std::ssize(ToJson(header_))),
      source_(source) {}

absl::StatusOr<std::unique_ptr<EntryWriter>> EntryWriter::Create(Path path, std::string name,
                                                                 const WeightSource& source) {
  BLOCKGEMM_ASSIGN_OR_RETURN(Replacement file, Replacement::Begin(std::move(path)));
  std::unique_ptr<EntryWriter> writer(
      new EntryWriter(std::move(file), HeaderOf(std::move(name), source.spec()), source));
  BLOCKGEMM_RETURN_IF_ERROR(
      writer->file_.Allocate(writer->start_ + writer->header_.tensor_bytes()));
  return writer;
}

absl::Status EntryWriter::Read(WeightSlab& slab) const {
  BLOCKGEMM_RETURN_IF_ERROR(source_.Read(slab));
  const auto [codes, scales] = ExtentsOf(header_, slab);
  BLOCKGEMM_RETURN_IF_ERROR(file_.Write(start_ + codes.offset, slab.codes));
  return file_.Write(start_ + scales.offset, slab.scales);
}

absl::Status EntryWriter::Finish(std::string checksum) {
  header_.checksum = std::move(checksum);
  const std::string json = ToJson(header_);
  BLOCKGEMM_RETURN_IF_ERROR(file_.Write(0, BytesOf(Length{json.size()})));
  BLOCKGEMM_RETURN_IF_ERROR(file_.Write(kJsonStart, BytesOf(json)));
  const auto vectors = VectorsOf(header_.spec);
  for (size_t i = 0; i < vectors.size(); ++i) {
    BLOCKGEMM_RETURN_IF_ERROR(file_.Write(start_ + header_.extents[i].offset, vectors[i]));
  }
  return file_.Sync();
}

absl::StatusOr<EntryReader> EntryReader::Open(Path path) {
  BLOCKGEMM_ASSIGN_OR_RETURN(File file, File::Open(std::move(path), O_RDONLY));
  Length length = {};
  BLOCKGEMM_RETURN_IF_ERROR(file.Read(0, MutableBytesOf(length)));
  if (length[0] > kMaxJsonBytes) {
    return absl::DataLossError(
        absl::StrFormat("its header claims %d bytes; the limit is %d", length[0], kMaxJsonBytes));
  }
  std::string json(length[0], '\0');
  BLOCKGEMM_RETURN_IF_ERROR(file.Read(kJsonStart, MutableBytesOf(json)));

  const int64_t start = kJsonStart + std::ssize(json);
  BLOCKGEMM_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  BLOCKGEMM_ASSIGN_OR_RETURN(EntryHeader header, ParseHeader(json, size - start));
  const auto vectors = VectorsOf(header.spec);
  for (size_t i = 0; i < vectors.size(); ++i) {
    BLOCKGEMM_RETURN_IF_ERROR(file.Read(start + header.extents[i].offset, vectors[i]));
  }
  BLOCKGEMM_RETURN_IF_ERROR(AsDamage(CheckSpec(header.spec)));
  return EntryReader(std::move(file), std::move(header), start);
}

absl::Status EntryReader::Read(WeightSlab& slab) const {
  const auto [codes, scales] = ExtentsOf(header_, slab);
  slab.codes.resize(codes.bytes);
  slab.scales.resize(scales.bytes);
  BLOCKGEMM_RETURN_IF_ERROR(file_.Read(start_ + codes.offset, MutableBytesOf(slab.codes)));
  BLOCKGEMM_RETURN_IF_ERROR(file_.Read(start_ + scales.offset, MutableBytesOf(slab.scales)));
  return AsDamage(CheckSlab(spec().shape, slab));
}

}  // namespace blockgemm::server

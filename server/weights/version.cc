#include "server/weights/version.h"

#include <openssl/evp.h>

#include <cstdlib>
#include <memory>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "kernels/formats/names.h"
#include "proto/messages.h"

namespace blockgemm::server {
namespace {

// Each field is preceded by its length, so that no two lists of fields give the same bytes.
VersionedSource::Digest Sha256(std::initializer_list<Bytes> fields) {
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  bool ok = context != nullptr && EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr) == 1;
  for (const Bytes field : fields) {
    const uint64_t size = field.size();
    ok = ok && EVP_DigestUpdate(context.get(), &size, sizeof(size)) == 1 &&
         EVP_DigestUpdate(context.get(), field.data(), field.size()) == 1;
  }
  VersionedSource::Digest digest = {};
  if (!ok || EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) != 1) std::abort();
  return digest;
}

}  // namespace

VersionedSource::VersionedSource(const WeightSource& source)
    : source_(source),
      slabs_per_matrix_(CeilDiv(source.spec().shape.n, kSlabRows)),
      digests_(source.spec().shape.l * slabs_per_matrix_) {}

absl::Status VersionedSource::Read(WeightSlab& slab) const {
  BLOCKGEMM_RETURN_IF_ERROR(source_.Read(slab));
  digests_[slab.matrix * slabs_per_matrix_ + slab.first_row / kSlabRows] =
      Sha256({slab.codes, slab.scales});
  return absl::OkStatus();
}

std::string VersionedSource::Version() const {
  const WeightSpec& weight = spec();
  const WeightShape& shape = weight.shape;
  const GlobalScales& input_scale = weight.activation.input_scale;
  // Names, unlike the enums' numbers, are public and so will stay.
  std::string options = absl::StrFormat(
      "%s %s %d %d %d %s %s %s %d", NameOf(shape.format), NameOf(shape.element), shape.l, shape.n,
      shape.k, NameOf(weight.global_scales.kind), ToString(weight.activation.recipe),
      NameOf(input_scale.kind), weight.batch_invariant);
  if (shape.format == Format::kInt4) options += " " + ToString(shape.scale_groups);
  const Digest digest =
      Sha256({BytesOf(options), BytesOf(weight.segment_rows), BytesOf(weight.global_scales.values),
              BytesOf(input_scale.values), BytesOf(weight.bias), BytesOf(digests_)});
  return absl::BytesToHexString(std::string(digest.begin(), digest.end()));
}

}  // namespace blockgemm::server

#include "client/cpp/fingerprint.h"

#include <openssl/evp.h>

#include <array>
#include <cstdlib>

#include "absl/strings/escaping.h"
#include "proto/wire/convert.h"

namespace blockgemm {
namespace {

class Sha256 {
 public:
  Sha256() { Require(context_ != nullptr && EVP_DigestInit(context_.get(), EVP_sha256()) == 1); }

  void Add(Bytes bytes) {
    Require(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  }

  std::string Finish() {
    std::array<uint8_t, 32> digest = {};
    Require(EVP_DigestFinal(context_.get(), digest.data(), nullptr) == 1);
    return absl::BytesToHexString(std::string(digest.begin(), digest.end()));
  }

 private:
  static void Require(bool ok) {
    if (!ok) std::abort();
  }

  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free};
};

class Fingerprinter final : public Uploader {
 public:
  explicit Fingerprinter(const UploadRequest& request) {
    v1::UploadHeader header;
    Encode(request, header);
    digest_.Add(BytesOf(FingerprintOf(header.SerializeAsString())));
    const std::array<Bytes, 3> parts = PartsOf(request);
    for (size_t i = 0; i < parts.size(); ++i) Add(static_cast<UploadPart>(i), 0, parts[i]);
  }

  absl::Status Write(UploadPart part, int64_t offset, Bytes data) override {
    Add(part, offset, data);
    return absl::OkStatus();
  }

  absl::StatusOr<WeightInfo> Finish() override {
    WeightInfo info;
    info.version = digest_.Finish();
    return info;
  }

 private:
  void Add(UploadPart part, int64_t offset, Bytes data) {
    digest_.Add(BytesOf(std::array<int64_t, 3>{static_cast<int>(part), offset, std::ssize(data)}));
    digest_.Add(data);
  }

  Sha256 digest_;
};

}  // namespace

std::unique_ptr<Uploader> BeginFingerprint(const UploadRequest& request) {
  return std::make_unique<Fingerprinter>(request);
}

std::string FingerprintOf(std::string_view text) {
  Sha256 digest;
  digest.Add(BytesOf(text));
  return digest.Finish();
}

}  // namespace blockgemm

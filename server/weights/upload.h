// An upload between its header and its last chunk. It holds the one host copy of the bytes.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/btree_map.h"
#include "absl/status/statusor.h"
#include "kernels/source.h"
#include "proto/messages.h"
#include "server/weights/upload_memory.h"

namespace blockgemm::server {

class Upload {
 public:
  // Makes every check that needs no values, fits `memory` to the parts within `host_bytes`, and
  // takes what bytes the request has.
  static absl::StatusOr<Upload> Begin(const UploadRequest& request,
                                      std::shared_ptr<UploadMemory> memory, Ledger& host_bytes);

  const std::string& name() const { return name_; }
  // Lacks the bias and any global scales that are yet to be measured.
  const WeightSpec& spec() const { return spec_; }

  // By UploadPart.
  const std::array<MutableBytes, 3>& parts() const { return parts_; }

  // Where the caller must put a chunk. Refuses bytes that are out of range or were claimed before.
  absl::StatusOr<uint8_t*> Claim(UploadPart part, int64_t offset, int64_t size);

  // Refuses an upload with bytes missing. The source borrows from this object.
  absl::StatusOr<std::unique_ptr<WeightSource>> Source(int threads) const;

 private:
  Upload() = default;
  absl::Status Describe(const UploadRequest& request);
  absl::StatusOr<std::array<int64_t, 3>> PartSizes() const;

  std::string name_;
  WeightOptions options_;
  WeightSpec spec_;
  std::optional<DType> dense_type_;
  std::optional<DType> bias_type_;
  WeightLayouts layouts_;
  std::shared_ptr<UploadMemory> memory_;
  std::array<MutableBytes, 3> parts_;
  std::array<absl::btree_map<int64_t, int64_t>, 3> claimed_;  // Start to end, neighbours joined.
};

}  // namespace blockgemm::server

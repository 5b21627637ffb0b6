// A weight's version: a digest of what it computes, taken while a back end reads it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/weight.h"

namespace blockgemm::server {

// Passes another source's slabs on. They are row-major and unpadded whatever the upload's layout
// was, and each is hashed by the thread that reads it, while it is still in cache.
class VersionedSource final : public WeightSource {
 public:
  using Digest = std::array<uint8_t, 32>;

  explicit VersionedSource(const WeightSource& source);

  const WeightSpec& spec() const override { return source_.spec(); }
  absl::Status Read(WeightSlab& slab) const override;

  // SHA-256, in hex, of the spec and the slabs' digests. Call it once every slab has been read.
  std::string Version() const;

 private:
  const WeightSource& source_;
  int64_t slabs_per_matrix_;
  mutable std::vector<Digest> digests_;  // Each is written by one thread.
};

}  // namespace blockgemm::server

// The safetensors header of a store's entry. docs/reference/store.md is the format's definition:
// what one release wrote, every later one reads.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/weight.h"

namespace blockgemm::server {

// Goes up with any change that an earlier release would misread, or take for damage. An entry
// has the least version that can hold it.
inline constexpr int kStoreFormatVersion = 2;

// The widest types come first, so that every tensor is aligned.
enum EntryTensor : uint8_t { kSegmentRows, kGlobalScale, kInputScale, kBias, kScales, kData };

struct Extent {
  int64_t offset = 0;  // From the end of the header.
  int64_t bytes = 0;   // 0 for a tensor that the weight lacks.
};

struct EntryHeader {
  std::string name;
  std::string checksum;
  // The header has the sizes of its vectors, and their values are tensors.
  WeightSpec spec;
  std::array<Extent, kData + 1> extents;

  int64_t tensor_bytes() const;
};

// With the tensors in order, and a checksum of zeros that holds the real one's place.
EntryHeader HeaderOf(std::string name, const WeightSpec& spec);

// The JSON text, padded to a multiple of 8 bytes.
std::string ToJson(const EntryHeader& header);

// `tensor_bytes` is what the file has after the header. UNIMPLEMENTED for a newer format version,
// and DATA_LOSS for any other fault.
absl::StatusOr<EntryHeader> ParseHeader(std::string_view json, int64_t tensor_bytes);

}  // namespace blockgemm::server

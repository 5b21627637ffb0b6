// Private to the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "proto/messages.h"

namespace blockgemm {

// Points `result` at `bytes` of the caller's `out`, or of new memory if `out` is empty, and returns
// them for Y to be copied to.
inline absl::StatusOr<uint8_t*> PlaceOutput(size_t bytes, MutableBytes out, GemmResult& result) {
  uint8_t* y = out.data();
  if (out.empty()) {
    const std::shared_ptr<uint8_t[]> storage(new uint8_t[bytes]);
    result.storage = storage;
    y = storage.get();
  } else if (out.size() < bytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("out: has %d bytes; Y takes %d", out.size(), bytes));
  }
  result.y.data = {y, bytes};
  return y;
}

}  // namespace blockgemm

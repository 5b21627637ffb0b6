// The host memory in which an upload's bytes arrive.
#pragma once

#include <cstdint>
#include <utility>

#include "absl/status/status.h"
#include "base/descriptor.h"
#include "base/mapping.h"
#include "server/weights/ledger.h"

namespace blockgemm::server {

class UploadMemory {
 public:
  // Shared memory is for a caller on this host to write.
  enum class Kind : uint8_t { kPrivate, kShared };

  explicit UploadMemory(Kind kind) : kind_(kind) {}

  // Keeps what it has if that is enough. UNIMPLEMENTED if the host cannot share so much.
  absl::Status Fit(int64_t bytes, Ledger& host_bytes);
  void Release();

  absl::Span<uint8_t> bytes() const { return mapping_.bytes(); }
  // Of shared memory that Fit has made since the last call, and otherwise invalid.
  FileDescriptor TakeNewDescriptor() { return std::exchange(file_, FileDescriptor()); }

 private:
  const Kind kind_;
  Ledger::Entry reservation_;
  Mapping mapping_;
  FileDescriptor file_;
};

}  // namespace blockgemm::server

// A weight that `load` has planned, and the pieces in which it is sent.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/checkpoint/upload.h"
#include "client/core/spread/placement.h"
#include "client/cpp/fingerprint.h"

namespace blockgemm::cli {

// A whole weight, or a shard of a stack. Thread-safe.
class PendingWeight {
 public:
  using Sender = std::function<absl::StatusOr<WeightInfo>(
      checkpoint::BeginUpload, absl::FunctionRef<void(int64_t bytes)> on_sent)>;

  // `sender` may be called any number of times, also at once.
  PendingWeight(std::string name, int64_t bytes, int64_t code_bytes, const Sender& sender)
      : name(std::move(name)),
        bytes(bytes),
        code_bytes(code_bytes),
        send(sender),
        fingerprint_(std::async(std::launch::deferred, [sender]() -> absl::StatusOr<std::string> {
          const absl::StatusOr<WeightInfo> digest = sender(BeginFingerprint, [](int64_t) {});
          if (digest.ok()) return digest->version;
          return digest.status();
        })) {}

  // A digest of all that would be sent. The first call reads the weight.
  absl::StatusOr<std::string> Fingerprint() const { return std::shared_future(fingerprint_).get(); }

  std::string name;
  int64_t bytes;       // To send.
  int64_t code_bytes;  // The least that it takes on a device.
  Sender send;

 private:
  std::shared_future<absl::StatusOr<std::string>> fingerprint_;
};

struct PlannedWeight {
  PendingWeight Whole() const { return piece({name, 0, matrices}); }

  std::string name;
  int64_t matrices;
  std::function<PendingWeight(const core::Piece&)> piece;
};

inline int64_t CodeBytes(const WeightShape& shape) {
  return shape.l * shape.n * CodeBytesPerRow(shape.element, shape.k);
}

}  // namespace blockgemm::cli

// The caller's half of a connection that maps weights (proto/wire/mapping.h).
#pragma once

#include <unistd.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/descriptor.h"
#include "base/mapping.h"
#include "client/mapped/chooser.h"
#include "client/mapped/tally_writer.h"
#include "kernels/sharing/device.h"
#include "proto/wire/mapping.h"

namespace blockgemm::mapping {

class Session;

// A weight that the server keeps for this process until the lease is destroyed.
struct Lease {
  ~Lease();

  // FAILED_PRECONDITION unless the weight is at its address.
  absl::Status CheckMapped() const;

  std::shared_ptr<Session> session;
  uint64_t id = 0;
  std::string name;
  std::string version;
  std::unique_ptr<ImportedSlab> slab;
  int64_t slab_bytes = 0;
  int64_t offset = 0;
  uint8_t* data = nullptr;
  std::shared_ptr<Lease> predecessor;  // Until this one has taken its addresses.
  bool superseded = false;
  std::unique_ptr<Weight> weight;
  std::shared_ptr<Chooser> chooser;
};

// Thread-safe.
class Session : public std::enable_shared_from_this<Session> {
 public:
  static absl::StatusOr<std::shared_ptr<Session>> Open(std::string_view socket,
                                                       std::string_view ticket,
                                                       std::string_view device, int cpu_threads);

  absl::StatusOr<std::shared_ptr<Lease>> Map(std::string_view name, std::string_view version,
                                             std::shared_ptr<Lease> predecessor = nullptr);
  void Release(uint64_t lease);

  SharingDevice& device() const { return *device_; }
  TallyWriter& tally() { return writer_; }

 private:
  Session(FileDescriptor socket, std::string build, std::unique_ptr<SharingDevice> device,
          Mapping tally, std::shared_ptr<void> tally_on_device);

  absl::Status Send(Request request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Fills in `lease` as far as it gets.
  absl::Status Take(Request request, Lease& lease);

  const pid_t process_ = getpid();
  const FileDescriptor socket_;
  const std::string build_;  // The server's.
  const std::unique_ptr<SharingDevice> device_;
  const Mapping tally_;
  const std::shared_ptr<void> tally_on_device_;
  TallyWriter writer_;

  absl::Mutex mutex_;
  // After a failure, requests and replies may be out of step. The socket stays open all the same,
  // for the weights that are mapped already.
  absl::Status broken_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Chooser> chooser_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace blockgemm::mapping

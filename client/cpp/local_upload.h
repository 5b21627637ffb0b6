// Uploads to a server on this host, through memory that it shares. Private to the library.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/core/server.h"
#include "client/cpp/client.h"

namespace blockgemm {

class Replicas;

// The UploadLocally streams of a run of uploads, each with its memory. The server has that back
// when the last uploader or update has let go of this. Thread-safe.
class LocalUploads : public std::enable_shared_from_this<LocalUploads> {
 public:
  // It keeps `replicas`, whose thread answers the servers' pings.
  explicit LocalUploads(std::shared_ptr<Replicas> replicas);
  ~LocalUploads();

  // Sends the header. Null where gRPC has to carry the bytes, or is as fast.
  absl::StatusOr<std::unique_ptr<Uploader>> Begin(core::Server& server,
                                                  const UploadRequest& request);

 private:
  class Channel;
  class ChannelUploader;

  const std::shared_ptr<Replicas> replicas_;
  absl::Mutex mutex_;
  std::multimap<std::string, std::unique_ptr<Channel>> idle_
      ABSL_GUARDED_BY(mutex_);  // By address.
  std::set<std::string> declined_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace blockgemm

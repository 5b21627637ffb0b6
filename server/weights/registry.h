// The weights on the device, by name.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"
#include "proto/messages.h"
#include "server/options.h"
#include "server/weights/ledger.h"
#include "server/weights/reaper.h"
#include "server/weights/upload.h"

namespace blockgemm::server {

struct StoredWeight {
  Ledger::Entry reservation;
  std::unique_ptr<Weight> weight;
  std::string version;
};

// Keeps a weight on the device, even after its name is deleted or reused. Cheap to let go of.
using WeightHandle = std::shared_ptr<const StoredWeight>;

// Thread-safe. Outlives its handles.
class Registry {
 public:
  // An upload with its room on the device.
  struct Pending {
    Upload upload;
    Ledger::Entry reservation;
  };

  Registry(Backend& backend, const Options& options);

  absl::StatusOr<Pending> Begin(const UploadRequest& request);
  // Packs the weight and, unless it was `abandoned` meanwhile, gives it its name.
  absl::StatusOr<WeightInfo> Commit(Pending pending, absl::FunctionRef<bool()> abandoned);
  // Loads a weight that gets no name.
  absl::StatusOr<WeightHandle> Load(const WeightSource& source);

  // An empty `version` accepts any.
  absl::StatusOr<WeightHandle> Find(std::string_view name, std::string_view version = {}) const;
  absl::StatusOr<WeightInfo> Get(std::string_view name) const;
  // Up to `count` weights whose names start with `prefix` and sort after `after`.
  std::vector<WeightInfo> List(std::string_view prefix, std::string_view after,
                               int64_t count) const;
  absl::Status Delete(std::string_view name);

  // Refuses new uploads, and ends those being packed.
  void Close() { upload_bytes_.Close(); }

  int64_t size() const;
  const Ledger& weight_bytes() const { return weight_bytes_; }
  const Ledger& upload_bytes() const { return upload_bytes_; }

 private:
  absl::StatusOr<Ledger::Entry> ReserveRoom(const WeightSpec& spec);
  absl::StatusOr<WeightHandle> Pack(const WeightSource& source, Ledger::Entry reservation)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(packing_);

  Backend& backend_;
  const int threads_;
  Ledger weight_bytes_;
  Ledger upload_bytes_;
  Reaper reaper_;
  absl::Mutex packing_;  // One weight at a time, which caps the threads that uploads take.
  mutable absl::Mutex mutex_;
  absl::btree_map<std::string, WeightHandle, std::less<>> weights_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace blockgemm::server

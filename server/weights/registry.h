// Brings weights onto the device, within its limits, and into the catalog.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"
#include "proto/messages.h"
#include "server/options.h"
#include "server/weights/catalog.h"
#include "server/weights/ledger.h"
#include "server/weights/reaper.h"
#include "server/weights/upload.h"

namespace blockgemm::server {

// Thread-safe. Outlives its handles.
class Registry {
 public:
  // An upload with its room on the device.
  struct Pending {
    Upload upload;
    Ledger::Entry reservation;
    std::shared_ptr<Update> update;  // Null for a single weight.
  };

  Registry(Backend& backend, const Options& options);
  ~Registry();

  // For the start. DATA_LOSS if the entry is not what its checksum says.
  absl::Status Restore(const EntryReader& entry);

  absl::StatusOr<Pending> Begin(const UploadRequest& request,
                                std::shared_ptr<UploadMemory> memory =
                                    std::make_shared<UploadMemory>(UploadMemory::Kind::kPrivate));
  // Whether memory that is kept between uploads is unlikely to be missed.
  bool HasRoomToSpare() const;
  // Packs the weight, and gives it its name or stages it. It stops at the next slab once it is
  // `abandoned`, which several threads ask, one at a time. Failures of the host or the store are
  // also logged.
  absl::StatusOr<WeightInfo> Commit(Pending pending, absl::FunctionRef<bool()> abandoned);
  // Loads a weight that gets no name.
  absl::StatusOr<WeightHandle> Load(const WeightSource& source,
                                    absl::FunctionRef<bool()> abandoned);

  // An empty `version` accepts the current one. Any other may also be one that is held.
  absl::StatusOr<WeightHandle> Find(std::string_view name, std::string_view version = {}) const {
    return catalog_.Find(name, version);
  }
  absl::StatusOr<std::pair<WeightHandle, WeightHandle>> FindLayer(const FfnRequest& request) const {
    return catalog_.FindLayer(request);
  }
  absl::StatusOr<WeightInfo> Get(std::string_view name) const;
  // Up to `count` weights whose names start with `prefix` and sort after `after`.
  std::vector<WeightInfo> List(std::string_view prefix, std::string_view after,
                               int64_t count) const {
    return catalog_.List(prefix, after, count);
  }
  absl::Status Delete(std::string_view name);

  // Uploads that name `id` are staged in it, until either of the next two ends it.
  absl::StatusOr<std::shared_ptr<Update>> BeginUpdate(const std::string& model,
                                                      const std::string& id);
  absl::StatusOr<ModelInfo> CommitUpdate(Update& update, const CommitOptions& options);
  void Abandon(Update& update);
  absl::Status DeleteModel(std::string_view name);

  // Refuses new uploads, and ends those being packed.
  void Close() { upload_bytes_.Close(); }

  int64_t size() const { return catalog_.size(); }
  Catalog& catalog() { return catalog_; }
  const Ledger& weight_bytes() const { return weight_bytes_; }
  const Ledger& upload_bytes() const { return upload_bytes_; }

 private:
  class Turn;

  absl::StatusOr<Pending> Reserve(const UploadRequest& request,
                                  std::shared_ptr<UploadMemory> memory);
  absl::StatusOr<WeightInfo> PackAndPublish(Pending& pending, absl::FunctionRef<bool()> abandoned);
  absl::StatusOr<Ledger::Entry> ReserveRoom(const WeightSpec& spec);
  // Evicts held versions, if that lets `bytes` more fit the limits.
  void MakeRoom(int64_t bytes);
  // Takes `reservation` only if it succeeds.
  absl::StatusOr<WeightHandle> Pack(const WeightSource& source, Ledger::Entry& reservation,
                                    Turn& turn, const Weight* predecessor = nullptr);
  absl::StatusOr<std::shared_ptr<Update>> FindUpdate(const std::string& id) const;
  // The copy that is served, held or staged already, if there is one, and otherwise `handle`.
  WeightHandle FirstCopy(const std::string& name, WeightHandle handle) const;
  // Waits for a change to be on the disk, and for the memory that it freed.
  absl::Status Settle();

  Backend& backend_;
  const int threads_;
  const int64_t max_weight_and_upload_bytes_;
  Ledger weight_bytes_;
  Ledger upload_bytes_;
  Reaper reaper_;
  absl::Mutex turn_mutex_;
  bool packing_ ABSL_GUARDED_BY(turn_mutex_) = false;
  Catalog catalog_;
  mutable absl::Mutex updates_mutex_;
  absl::flat_hash_map<std::string, std::weak_ptr<Update>> updates_ ABSL_GUARDED_BY(updates_mutex_);
};

}  // namespace blockgemm::server

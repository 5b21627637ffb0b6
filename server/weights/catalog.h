// Which weight has each name, and which weights make up each model, in memory and in the store.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/messages.h"
#include "server/store/store.h"
#include "server/weights/holds.h"
#include "server/weights/stored_weight.h"
#include "server/weights/update.h"

namespace blockgemm::server {

WeightInfo Describe(std::string_view name, const StoredWeight& stored);

// Thread-safe. A change outlasts the process when it returns, and the machine after Sync.
class Catalog {
 public:
  // These two are for the start, before any change.
  // FAILED_PRECONDITION if one of its weights belongs to another model.
  absl::Status Restore(Manifest model);
  // `preloaded_files` are the file names of the entries that every start brings back, so that no
  // delete of them could last.
  void KeepIn(std::unique_ptr<Store> store, absl::flat_hash_set<std::string> preloaded_files);

  Store* store() const { return store_.get(); }  // May be null.
  absl::Status Sync();

  // Changes to single weights, which spare no held version. `entry` is null if there is no store,
  // or it has the weight already. A model is deleted with the last of its weights.
  absl::Status Publish(const std::string& name, WeightHandle handle, EntryWriter* entry);
  absl::Status Unpublish(std::string_view name);

  // An empty `version` accepts the current one. Any other may also be one that is held.
  absl::StatusOr<WeightHandle> Find(std::string_view name, std::string_view version) const;
  // Gate_up and down at one moment, so that no commit falls between them.
  absl::StatusOr<std::pair<WeightHandle, WeightHandle>> FindLayer(const FfnRequest& request) const;
  std::vector<WeightInfo> List(std::string_view prefix, std::string_view after,
                               int64_t count) const;
  int64_t size() const;

  // FAILED_PRECONDITION if the weight belongs to another model.
  absl::Status CheckOwner(std::string_view weight, std::string_view model) const;
  absl::StatusOr<ModelInfo> Commit(const std::string& name, Update::Contents update,
                                   const CommitOptions& options);
  absl::Status DeleteModel(std::string_view name);

  absl::StatusOr<ModelInfo> GetModel(std::string_view name) const;
  std::vector<ModelInfo> ListModels() const;
  absl::StatusOr<std::pair<ModelSnapshot, Holds::Hold>> Hold(std::string_view name,
                                                             std::string holder);
  Holds& holds() { return holds_; }

 private:
  using Model = std::shared_ptr<const Manifest>;
  // What a commit does to the weights. A null handle deletes one.
  using Changes = absl::btree_map<std::string, WeightHandle>;

  // These need mutex_.
  WeightHandle Current(std::string_view weight) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<WeightHandle> AtVersion(std::string_view name, std::string_view version) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Model OwnerOf(std::string_view weight) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Model> FindModel(std::string_view name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  ModelInfo Describe(const Manifest& model) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  // These need changing_.
  absl::Status FinishLastCommit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  absl::Status Remove(std::string_view weight) ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  absl::Status Forget(const Manifest& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  absl::StatusOr<Changes> ChangesFor(const Manifest& next, const Manifest* previous,
                                     const Update::Contents& update) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);

  absl::Status CheckNotPreloaded(std::string_view weight) const;

  std::unique_ptr<Store> store_;
  absl::flat_hash_set<std::string> preloaded_files_;
  Holds holds_;
  // Gives the store and the maps one order of changes, without keeping calls waiting for the disk.
  absl::Mutex changing_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable absl::Mutex mutex_;
  absl::btree_map<std::string, WeightHandle, std::less<>> weights_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<std::string, Model, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace blockgemm::server

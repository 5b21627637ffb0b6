// The catalog's single weights. catalog_models.cc has its models.
#include "server/weights/catalog.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "server/weights/checks.h"

namespace blockgemm::server {

WeightInfo Describe(std::string_view name, const StoredWeight& stored) {
  const WeightSpec& spec = stored.weight->spec();
  return {.name = std::string(name),
          .version = stored.version,
          .shape = spec.shape,
          .activation = spec.activation,
          .batch_invariant = spec.batch_invariant,
          .has_bias = !spec.bias.empty(),
          .global_scale = spec.global_scales,
          .segment_rows = spec.segment_rows,
          .device_bytes = stored.weight->device_bytes()};
}

void Catalog::KeepIn(std::unique_ptr<Store> store,
                     absl::flat_hash_set<std::string> preloaded_files) {
  store_ = std::move(store);
  preloaded_files_ = std::move(preloaded_files);
}

absl::Status Catalog::FinishLastCommit() {
  return store_ == nullptr ? absl::OkStatus() : store_->FinishCommit();
}

absl::Status Catalog::Sync() {
  if (store_ == nullptr) return absl::OkStatus();
  {
    const absl::MutexLock in_order(&changing_);
    BLOCKGEMM_RETURN_IF_ERROR(FinishLastCommit());
  }
  return store_->Sync();
}

absl::Status Catalog::Publish(const std::string& name, WeightHandle handle, EntryWriter* entry) {
  const absl::MutexLock in_order(&changing_);
  BLOCKGEMM_RETURN_IF_ERROR(FinishLastCommit());
  if (entry != nullptr) BLOCKGEMM_RETURN_IF_ERROR(entry->Publish());
  const absl::MutexLock lock(&mutex_);
  weights_[name] = std::move(handle);
  return absl::OkStatus();
}

absl::Status Catalog::Unpublish(std::string_view name) {
  const absl::MutexLock in_order(&changing_);
  BLOCKGEMM_RETURN_IF_ERROR(Find(name, {}).status());
  BLOCKGEMM_RETURN_IF_ERROR(CheckNotPreloaded(name));
  BLOCKGEMM_RETURN_IF_ERROR(FinishLastCommit());
  BLOCKGEMM_RETURN_IF_ERROR(Remove(name));
  Model emptied;
  {
    const absl::ReaderMutexLock lock(&mutex_);
    emptied = OwnerOf(name);
    if (emptied == nullptr) return absl::OkStatus();
    // Trying the last first keeps a run of deletes in the order of names from being quadratic.
    if (weights_.contains(emptied->weights.back().name)) return absl::OkStatus();
    for (const ModelWeight& weight : emptied->weights) {
      if (weights_.contains(weight.name)) return absl::OkStatus();
    }
  }
  return Forget(*emptied);
}

absl::Status Catalog::Remove(std::string_view weight) {
  if (store_ != nullptr) BLOCKGEMM_RETURN_IF_ERROR(store_->Remove(weight));
  const absl::MutexLock lock(&mutex_);
  weights_.erase(weight);
  return absl::OkStatus();
}

absl::Status Catalog::CheckNotPreloaded(std::string_view weight) const {
  if (!preloaded_files_.contains(EntryFileName(weight))) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s is in the server's --preload folder, and so would be back at the next start",
      Quoted(weight)));
}

WeightHandle Catalog::Current(std::string_view weight) const {
  const auto found = weights_.find(weight);
  return found == weights_.end() ? nullptr : found->second;
}

absl::StatusOr<WeightHandle> Catalog::Find(std::string_view name, std::string_view version) const {
  const absl::ReaderMutexLock lock(&mutex_);
  return AtVersion(name, version);
}

absl::StatusOr<std::pair<WeightHandle, WeightHandle>> Catalog::FindLayer(
    const FfnRequest& request) const {
  const absl::ReaderMutexLock lock(&mutex_);
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightHandle gate_up,
                             AtVersion(request.gate_up_weight, request.gate_up_version));
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightHandle down,
                             AtVersion(request.down_weight, request.down_version));
  return std::pair(std::move(gate_up), std::move(down));
}

absl::StatusOr<WeightHandle> Catalog::AtVersion(std::string_view name,
                                                std::string_view version) const {
  WeightHandle current = Current(name);
  if (current != nullptr && (version.empty() || version == current->version)) return current;
  if (WeightHandle held = holds_.Find(name, version)) return held;
  if (current != nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "version: is %s; %s is at %s", Quoted(version), Quoted(name), current->version));
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckName(name));
  return absl::NotFoundError(absl::StrFormat("no weight is named %s", Quoted(name)));
}

std::vector<WeightInfo> Catalog::List(std::string_view prefix, std::string_view after,
                                      int64_t count) const {
  std::vector<WeightInfo> page;
  const absl::ReaderMutexLock lock(&mutex_);
  auto next = after < prefix ? weights_.lower_bound(prefix) : weights_.upper_bound(after);
  for (; next != weights_.end() && next->first.starts_with(prefix) && std::ssize(page) < count;
       ++next) {
    page.push_back(server::Describe(next->first, *next->second));
  }
  return page;
}

int64_t Catalog::size() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return std::ssize(weights_);
}

}  // namespace blockgemm::server

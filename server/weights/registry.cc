#include "server/weights/registry.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/allocation.h"
#include "base/errors.h"
#include "base/parallel.h"
#include "base/status.h"
#include "server/log.h"
#include "server/weights/checks.h"
#include "server/weights/version.h"

namespace blockgemm::server {
namespace {

template <typename T>
T OrDefault(T value, T fallback) {
  return value != 0 ? value : fallback;
}

int DefaultThreads(int cores) { return std::clamp(cores / 2, std::min(cores, 2), 8); }

absl::Status BrokenOff() { return absl::CancelledError("the upload was broken off"); }

// A source as the back end gets it, which asks before each slab whether to go on.
class StoppableSource final : public WeightSource {
 public:
  StoppableSource(const WeightSource& source, absl::FunctionRef<absl::Status()> check,
                  const Weight* predecessor)
      : source_(source), check_(check), predecessor_(predecessor) {}

  const WeightSpec& spec() const override { return source_.spec(); }
  absl::Status Read(WeightSlab& slab) const override {
    BLOCKGEMM_RETURN_IF_ERROR(check_());
    return source_.Read(slab);
  }
  const Weight* predecessor() const override { return predecessor_; }

 private:
  const WeightSource& source_;
  const absl::FunctionRef<absl::Status()> check_;
  const Weight* const predecessor_;
};

// Tells the operator of a failure that is no fault of the caller's.
void LogIfOurs(std::string_view change, std::string_view name, const absl::Status& status) {
  if (absl::IsInternal(status) || absl::IsResourceExhausted(status) ||
      (absl::IsUnavailable(status) && status != StoppingError())) {
    Log(Severity::kError,
        absl::StrFormat("the %s of %s failed: %s", change, Quoted(name), status.message()));
  }
}

}  // namespace

// The right to pack a weight. One is packed at a time, which caps the threads that uploads take.
class Registry::Turn {
 public:
  Turn(Registry& registry, absl::FunctionRef<bool()> abandoned, const Update* update = nullptr)
      : registry_(registry), abandoned_(abandoned), update_(update) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { Release(); }

  // Fails as soon as CheckWanted does, so that a weight that nobody wants gives its memory back.
  absl::Status Take() {
    const auto free = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !registry_.packing_; };
    while (!taken_) {
      BLOCKGEMM_RETURN_IF_ERROR(CheckWanted());
      const absl::MutexLock lock(&registry_.turn_mutex_);
      taken_ =
          registry_.turn_mutex_.AwaitWithTimeout(absl::Condition(&free), absl::Milliseconds(100));
      if (taken_) registry_.packing_ = true;
    }
    return absl::OkStatus();
  }

  void Release() {
    const absl::MutexLock lock(&registry_.turn_mutex_);
    if (std::exchange(taken_, false)) registry_.packing_ = false;
  }

  absl::Status CheckWanted() {
    if (registry_.upload_bytes_.closed()) return StoppingError();
    if (update_ != nullptr) BLOCKGEMM_RETURN_IF_ERROR(update_->CheckOpen());
    const absl::MutexLock lock(&asking_);
    return abandoned_() ? BrokenOff() : absl::OkStatus();
  }

 private:
  Registry& registry_;
  const absl::FunctionRef<bool()> abandoned_;
  const Update* const update_;
  absl::Mutex asking_;
  bool taken_ = false;
};

Registry::Registry(Backend& backend, const Options& options)
    : backend_(backend),
      threads_(OrDefault(options.upload_threads, DefaultThreads(ThreadsOrCores(0)))),
      max_weight_and_upload_bytes_(options.max_weight_and_upload_bytes),
      weight_bytes_("max_weight_bytes",
                    OrDefault(options.max_weight_bytes, backend.device().memory_bytes),
                    absl::StatusCode::kResourceExhausted),
      upload_bytes_(
          "max_upload_bytes",
          OrDefault(options.max_upload_bytes, sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2),
          absl::StatusCode::kUnavailable) {}

Registry::~Registry() = default;

absl::StatusOr<Ledger::Entry> Registry::ReserveRoom(const WeightSpec& spec) {
  reaper_.Flush();
  return weight_bytes_.Reserve("the weight", backend_.WeightBytes(spec));
}

void Registry::MakeRoom(int64_t bytes) {
  reaper_.Flush();
  const int64_t limit =
      std::min(weight_bytes_.limit(), max_weight_and_upload_bytes_ - upload_bytes_.used());
  const int64_t room = limit - weight_bytes_.used();
  if (bytes > room) catalog_.holds().Evict(bytes - room);
}

absl::StatusOr<Registry::Pending> Registry::Begin(const UploadRequest& request,
                                                  std::shared_ptr<UploadMemory> memory) {
  return OrUnavailable([&] { return Reserve(request, std::move(memory)); });
}

bool Registry::HasRoomToSpare() const {
  const int64_t uploads = upload_bytes_.used();
  return uploads <= upload_bytes_.limit() / 4 &&
         weight_bytes_.used() + uploads <= max_weight_and_upload_bytes_ / 2;
}

absl::StatusOr<Registry::Pending> Registry::Reserve(const UploadRequest& request,
                                                    std::shared_ptr<UploadMemory> memory) {
  BLOCKGEMM_ASSIGN_OR_RETURN(Upload upload,
                             Upload::Begin(request, std::move(memory), upload_bytes_));
  std::shared_ptr<Update> update;
  if (!request.update.empty()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(update, FindUpdate(request.update));
    BLOCKGEMM_RETURN_IF_ERROR(catalog_.CheckOwner(request.name, update->model()));
  }
  // Only the bias's size matters here, and Begin has found room for its bytes.
  WeightSpec spec = upload.spec();
  if (request.bias) spec.bias.resize(spec.shape.l * spec.shape.n);
  MakeRoom(backend_.WeightBytes(spec));
  BLOCKGEMM_ASSIGN_OR_RETURN(Ledger::Entry reservation, ReserveRoom(spec));
  const int64_t together = weight_bytes_.used() + upload_bytes_.used();
  if (together > max_weight_and_upload_bytes_) {
    return absl::Status(
        upload_bytes_.entries() > 1 ? absl::StatusCode::kUnavailable
                                    : absl::StatusCode::kResourceExhausted,
        absl::StrFormat("weights and uploads would take %d bytes together; the server's memory "
                        "limit leaves them %d",
                        together, max_weight_and_upload_bytes_));
  }
  return Pending{std::move(upload), std::move(reservation), std::move(update)};
}

absl::StatusOr<WeightHandle> Registry::Pack(const WeightSource& source, Ledger::Entry& reservation,
                                            Turn& turn, const Weight* predecessor) {
  const VersionedSource versioned(source);
  auto stored = std::make_unique<StoredWeight>();
  const auto check = [&turn] { return turn.CheckWanted(); };
  BLOCKGEMM_ASSIGN_OR_RETURN(
      stored->weight, backend_.Load(StoppableSource(versioned, check, predecessor), threads_));
  turn.Release();
  stored->reservation = std::move(reservation);
  stored->keeps_place = predecessor != nullptr;
  stored->version = versioned.Version();
  stored->meter = std::make_unique<UsageMeter>(source.spec().shape.l);
  return reaper_.Adopt(std::move(stored));
}

absl::StatusOr<WeightHandle> Registry::Load(const WeightSource& source,
                                            absl::FunctionRef<bool()> abandoned) {
  BLOCKGEMM_ASSIGN_OR_RETURN(Ledger::Entry reservation, ReserveRoom(source.spec()));
  Turn turn(*this, abandoned);
  BLOCKGEMM_RETURN_IF_ERROR(turn.Take());
  return OrUnavailable([&] { return Pack(source, reservation, turn); });
}

absl::StatusOr<WeightInfo> Registry::Commit(Pending pending, absl::FunctionRef<bool()> abandoned) {
  auto info = OrUnavailable([&] { return PackAndPublish(pending, abandoned); });
  LogIfOurs("upload", pending.upload.name(), info.status());
  return info;
}

absl::StatusOr<WeightInfo> Registry::PackAndPublish(Pending& pending,
                                                    absl::FunctionRef<bool()> abandoned) {
  const std::string& name = pending.upload.name();
  Update* const update = pending.update.get();
  Turn turn(*this, abandoned, update);
  BLOCKGEMM_RETURN_IF_ERROR(turn.Take());
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto source, pending.upload.Source(threads_));
  std::unique_ptr<EntryWriter> entry;
  if (Store* store = catalog_.store()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(
        entry, update != nullptr ? update->BeginEntry(name, *source) : store->Begin(name, *source));
  }
  const auto pack = [&] {
    const WeightHandle served = Find(name).value_or(nullptr);
    return Pack(entry ? *entry : *source, pending.reservation, turn,
                served && served->keeps_place ? served->weight.get() : nullptr);
  };
  absl::StatusOr<WeightHandle> packed = pack();
  // A device that others use too is full before the ledger is.
  while (absl::IsResourceExhausted(packed.status()) &&
         catalog_.holds().Evict(backend_.WeightBytes(source->spec()))) {
    reaper_.Flush();
    packed = pack();
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightHandle handle, std::move(packed));
  if (entry != nullptr) BLOCKGEMM_RETURN_IF_ERROR(entry->Finish(handle->version));
  if (abandoned()) return BrokenOff();
  WeightInfo info = Describe(name, *handle);
  if (update != nullptr) {
    BLOCKGEMM_RETURN_IF_ERROR(update->Stage(name, FirstCopy(name, std::move(handle)), entry.get()));
    return info;
  }
  BLOCKGEMM_RETURN_IF_ERROR(catalog_.Publish(name, std::move(handle), entry.get()));
  BLOCKGEMM_RETURN_IF_ERROR(Settle());
  return info;
}

absl::Status Registry::Restore(const EntryReader& entry) {
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightHandle handle, Load(entry, [] { return false; }));
  // The version is a digest of the very bytes that the device was given.
  if (handle->version != entry.checksum())
    return absl::DataLossError("its checksum does not match");
  return catalog_.Publish(entry.name(), std::move(handle), nullptr);
}

absl::Status Registry::Settle() {
  reaper_.Flush();
  const absl::Status synced = catalog_.Sync();
  if (synced.ok()) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat(
      "the change was made, but may not outlast a power cut: %s", synced.message()));
}

absl::StatusOr<WeightInfo> Registry::Get(std::string_view name) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const WeightHandle handle, Find(name));
  return Describe(name, *handle);
}

absl::Status Registry::Delete(std::string_view name) {
  absl::Status status = catalog_.Unpublish(name);
  if (status.ok()) status = Settle();
  LogIfOurs("deletion", name, status);
  return status;
}

absl::StatusOr<std::shared_ptr<Update>> Registry::BeginUpdate(const std::string& model,
                                                              const std::string& id) {
  if (upload_bytes_.closed()) return StoppingError();
  BLOCKGEMM_RETURN_IF_ERROR(CheckName(model));
  if (!CheckName(id).ok()) return Invalid("id: is %s; it must have the form of a name", Quoted(id));
  std::unique_ptr<Draft> draft;
  if (Store* store = catalog_.store()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(draft, store->BeginDraft());
  }
  auto update = std::make_shared<Update>(model, std::move(draft));
  const absl::MutexLock lock(&updates_mutex_);
  absl::erase_if(updates_, [](const auto& each) { return each.second.expired(); });
  if (updates_.try_emplace(id, update).second) return update;
  return Invalid("id: is %s, which another update has", Quoted(id));
}

absl::StatusOr<std::shared_ptr<Update>> Registry::FindUpdate(const std::string& id) const {
  const absl::MutexLock lock(&updates_mutex_);
  const auto found = updates_.find(id);
  std::shared_ptr<Update> update = found == updates_.end() ? nullptr : found->second.lock();
  if (update == nullptr) return NoSuchUpdate();
  BLOCKGEMM_RETURN_IF_ERROR(update->CheckOpen());
  return update;
}

WeightHandle Registry::FirstCopy(const std::string& name, WeightHandle handle) const {
  if (auto served = Find(name, handle->version); served.ok()) return *std::move(served);
  const absl::MutexLock lock(&updates_mutex_);
  for (const auto& [id, each] : updates_) {
    const std::shared_ptr<Update> update = each.lock();
    if (WeightHandle staged = update ? update->Find(name, handle->version) : nullptr) return staged;
  }
  return handle;
}

absl::StatusOr<ModelInfo> Registry::CommitUpdate(Update& update, const CommitOptions& options) {
  BLOCKGEMM_ASSIGN_OR_RETURN(Update::Contents contents, update.End());
  absl::StatusOr<ModelInfo> model = catalog_.Commit(update.model(), std::move(contents), options);
  if (absl::Status settled = Settle(); model.ok() && !settled.ok()) model = std::move(settled);
  LogIfOurs("update", update.model(), model.status());
  return model;
}

void Registry::Abandon(Update& update) {
  update.End().IgnoreError();
  reaper_.Flush();
}

absl::Status Registry::DeleteModel(std::string_view name) {
  absl::Status status = catalog_.DeleteModel(name);
  if (status.ok()) status = Settle();
  LogIfOurs("deletion", name, status);
  return status;
}

}  // namespace blockgemm::server

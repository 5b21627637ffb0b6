// The methods of Client that concern models.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "base/random.h"
#include "base/status.h"
#include "client/core/dialogue.h"
#include "client/cpp/client.h"
#include "client/cpp/replicas.h"
#include "client/cpp/spread.h"
#include "proto/wire/convert.h"

namespace blockgemm {
namespace {

constexpr int kWeightsPerMessage = 1000;
// A server that misses the end of a dialogue learns of it from the cancellation that follows.
constexpr absl::Duration kClosingTime = absl::Seconds(5);

// The same dialogue with every replica. It keeps `replicas`, whose thread answers their pings.
class Dialogues {
 public:
  explicit Dialogues(std::shared_ptr<Replicas> replicas) : replicas_(std::move(replicas)) {}
  Dialogues(const Dialogues&) = delete;
  Dialogues& operator=(const Dialogues&) = delete;
  ~Dialogues() { Close(); }

  absl::Status Open(std::string_view method) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const Replicas::Members members, replicas_->Resolve());
    dialogues_.resize(members.size());
    outcomes_.resize(members.size());
    AllAtOnce(members.size(), [&](size_t i) {
      outcomes_[i] = {members[i]->address(),
                      dialogues_[i].Open(*members[i], method, replicas_->patience())};
    });
    return absl::OkStatus();
  }

  std::vector<std::string> addresses() const {
    std::vector<std::string> all;
    for (const Outcome& outcome : outcomes_) all.push_back(outcome.address);
    return all;
  }

  // The replies of the replicas that have not failed yet, by address. `only` is one to ask alone.
  template <typename Response>
  std::map<std::string, Response> Ask(const google::protobuf::MessageLite& request,
                                      const core::Patience& patience, std::string_view only = {}) {
    std::vector<Response> responses(dialogues_.size());
    AllAtOnce(dialogues_.size(), [&](size_t i) {
      core::Status& status = outcomes_[i].status;
      std::string bytes;
      if (status.ok() && (only.empty() || only == outcomes_[i].address)) {
        status = dialogues_[i].Ask(request.SerializeAsString(), patience, bytes);
      }
      if (status.ok()) status = ToCore(Parse(bytes, responses[i]));
    });
    std::map<std::string, Response> replies;
    for (size_t i = 0; i < responses.size(); ++i) {
      if (outcomes_[i].status.ok()) replies[outcomes_[i].address] = std::move(responses[i]);
    }
    return replies;
  }

  absl::Status Report() const { return replicas_->Report(outcomes_); }

  void Close() {
    if (!replicas_->core().CheckProcess().ok()) {
      // They are the parent's, which a forked child must not cancel.
      std::ignore = new std::vector(std::move(dialogues_));
    }
    const core::Patience patience = PatienceFor(kClosingTime);
    for (size_t i = 0; i < dialogues_.size(); ++i) {
      if (outcomes_[i].status.ok()) std::ignore = dialogues_[i].Close(patience);
    }
    dialogues_.clear();
  }

 private:
  const std::shared_ptr<Replicas> replicas_;
  std::vector<core::Dialogue> dialogues_;
  std::vector<Outcome> outcomes_;
};

class OpenUpdate final : public ModelUpdate {
 public:
  OpenUpdate(Client client, std::shared_ptr<Replicas> replicas)
      : client_(std::move(client)),
        replicas_(std::move(replicas)),
        dialogues_(replicas_),
        local_uploads_(replicas_->local_uploads()) {}

  absl::Status Begin(std::string_view name) {
    if (replicas_->spreads()) {
      BLOCKGEMM_ASSIGN_OR_RETURN(placement_, OpenPlacement(*replicas_, name));
    }
    v1::UpdateModelRequest request;
    request.mutable_begin()->set_name(std::string(name));
    request.mutable_begin()->set_id(id_);
    BLOCKGEMM_RETURN_IF_ERROR(dialogues_.Open("UpdateModel"));
    return Send(request).status();
  }

  absl::StatusOr<WeightInfo> Upload(UploadRequest request) override {
    request.update = id_;
    Add({request.name, /*version=*/""});  // So that a failure cannot leave the model a layer short.
    BLOCKGEMM_ASSIGN_OR_RETURN(WeightInfo info, placement_
                                                    ? UploadPieces(replicas_, *placement_, request)
                                                    : client_.Upload(request));
    Add({info.name, info.version});
    return info;
  }

  const std::string& id() const override { return id_; }

  void Add(ModelWeight weight) override {
    const absl::MutexLock lock(&mutex_);
    weights_[weight.name] = weight;
  }

  absl::StatusOr<ModelInfo> Commit(const CommitOptions& options) override {
    const absl::MutexLock lock(&mutex_);
    if (std::exchange(ended_, true)) return absl::FailedPreconditionError("the update has ended");
    absl::StatusOr<ModelInfo> model = ListAndCommit(options);
    dialogues_.Close();
    local_uploads_.reset();
    return model;
  }

 private:
  // Returns each replica's account of the model, which is empty before the commit.
  absl::StatusOr<std::vector<ModelInfo>> Send(const v1::UpdateModelRequest& request,
                                              std::string_view only = {}) {
    // Like an upload it waits for the disk, and so has no timeout.
    const auto replies = dialogues_.Ask<v1::UpdateModelResponse>(request, {}, only);
    BLOCKGEMM_RETURN_IF_ERROR(dialogues_.Report());
    std::vector<ModelInfo> accounts;
    for (const auto& [address, reply] : replies) accounts.push_back(Decode(reply.model()));
    return accounts;
  }

  absl::Status List(const std::vector<core::ListedWeight>& weights, std::string_view only = {}) {
    for (size_t first = 0; first < weights.size(); first += kWeightsPerMessage) {
      v1::UpdateModelRequest request;
      for (const auto& [name, version, fingerprint, elsewhere] :
           absl::MakeSpan(weights).subspan(first, kWeightsPerMessage)) {
        Encode(ModelWeight{name, version, fingerprint, elsewhere},
               *request.mutable_add()->add_weights());
      }
      BLOCKGEMM_RETURN_IF_ERROR(Send(request, only).status());
    }
    return absl::OkStatus();
  }

  absl::Status ListByPlacement(const std::vector<core::ListedWeight>& weights, bool keep_others) {
    BLOCKGEMM_RETURN_IF_ERROR(
        FromCore(placement_->Reread(replicas_->core(), replicas_->patience())));
    for (const std::string& address : dialogues_.addresses()) {
      std::vector<core::ListedWeight> own;
      BLOCKGEMM_RETURN_IF_ERROR(FromCore(placement_->ListFor(address, weights, keep_others, own)));
      BLOCKGEMM_RETURN_IF_ERROR(List(own, address));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ModelInfo> ListAndCommit(const CommitOptions& options)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<core::ListedWeight> weights;
    for (const auto& [name, weight] : weights_) {
      if (weight.version.empty()) {
        return absl::FailedPreconditionError(
            absl::StrFormat("the upload of %s has not succeeded, so nothing was committed", name));
      }
      weights.push_back({name, weight.version, weight.fingerprint, weight.elsewhere});
    }
    BLOCKGEMM_RETURN_IF_ERROR(placement_ ? ListByPlacement(weights, options.keep_others)
                                         : List(weights));
    v1::UpdateModelRequest request;
    request.mutable_commit()->set_fingerprint(options.fingerprint);
    request.mutable_commit()->set_keep_others(options.keep_others && !placement_);
    BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<ModelInfo> accounts, Send(request));
    return placement_ ? JoinModel(accounts) : accounts.front();
  }

  const Client client_;
  const std::shared_ptr<Replicas> replicas_;
  std::shared_ptr<core::Placement> placement_;  // Null where every server gets everything.
  const std::string id_ = absl::BytesToHexString(RandomBytes(16));
  Dialogues dialogues_;
  absl::Mutex mutex_;
  // Keeps the memory of one upload for the next.
  std::shared_ptr<LocalUploads> local_uploads_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, ModelWeight> weights_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

std::string ThisProcess() {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), host.size() - 1);
  return absl::StrCat(absl::CHexEscape(host.data()).substr(0, HOST_NAME_MAX), " pid ", getpid());
}

absl::StatusOr<std::vector<ModelInfo>> ListOn(core::Server& server,
                                              const core::Patience& patience) {
  std::vector<std::string> replies;
  BLOCKGEMM_RETURN_IF_ERROR(FromCore(server.AskForAll("ListModels", patience, replies)));
  std::vector<ModelInfo> models;
  for (const std::string& reply : replies) {
    v1::ModelInfo model;
    BLOCKGEMM_RETURN_IF_ERROR(Parse(reply, model));
    models.push_back(Decode(model));
  }
  return models;
}

// The replies must be of one version.
absl::StatusOr<ModelSnapshot> SnapshotOf(
    const std::map<std::string, v1::HoldModelResponse>& replies, bool spreads) {
  std::vector<ModelInfo> accounts;
  std::vector<WeightInfo> weights;
  for (const auto& [address, reply] : replies) {
    accounts.push_back(Decode(reply.model()));
    for (const v1::WeightInfo& weight : reply.weights()) {
      BLOCKGEMM_ASSIGN_OR_RETURN(weights.emplace_back(), Decode(weight));
    }
  }
  if (!spreads && std::ranges::any_of(accounts, IsSpread)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the model \"%s\" is spread over servers; give the client their addresses, and copies",
        accounts.front().name));
  }
  const ModelInfo model = spreads ? JoinModel(accounts) : accounts.front();
  if (model.whole()) return ModelSnapshot{model, JoinWeights(weights, {model})};
  return absl::FailedPreconditionError(absl::StrFormat(
      "the model \"%s\" is not whole: the servers that answer lack %d of its weights, such as %s",
      model.name, model.missing.size(), model.missing.front()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<ModelUpdate>> Client::UpdateModel(std::string_view name) const {
  auto update = std::make_unique<OpenUpdate>(*this, replicas_);
  BLOCKGEMM_RETURN_IF_ERROR(update->Begin(name));
  return update;
}

absl::StatusOr<std::shared_ptr<const ModelSnapshot>> Client::HoldModel(
    std::string_view name) const {
  struct Hold {
    explicit Hold(std::shared_ptr<Replicas> replicas) : dialogues(std::move(replicas)) {}
    Dialogues dialogues;
    ModelSnapshot snapshot;
  };
  const auto hold = std::make_shared<Hold>(replicas_);
  v1::HoldModelRequest request;
  request.set_name(std::string(name));
  request.set_holder(ThisProcess());
  BLOCKGEMM_RETURN_IF_ERROR(hold->dialogues.Open("HoldModel"));
  // Pinned calls pass over the replicas that failed.
  const auto replies = hold->dialogues.Ask<v1::HoldModelResponse>(request, replicas_->patience());
  if (replies.empty()) return hold->dialogues.Report();
  const auto& [first_address, first] = *replies.begin();
  for (const auto& [address, reply] : replies) {
    if (reply.model().version() == first.model().version()) continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "replicas differ on the model \"%s\": %s has %s, %s has %s; repeat the update", name,
        first_address, first.model().version(), address, reply.model().version()));
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(hold->snapshot, SnapshotOf(replies, replicas_->spreads()));
  return std::shared_ptr<const ModelSnapshot>(hold, &hold->snapshot);
}

absl::StatusOr<ModelInfo> Client::GetModel(std::string_view name) const {
  if (replicas_->spreads()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<ModelInfo> models, ListModels());
    const auto found = std::ranges::find(models, name, &ModelInfo::name);
    if (found != models.end()) return *found;
  }
  v1::GetModelRequest request;
  request.set_name(std::string(name));
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto model,
                             replicas_->AskAny<v1::ModelInfo>("GetModel", request));
  return Decode(model);
}

absl::StatusOr<std::vector<ModelInfo>> Client::ListModels() const {
  absl::Mutex mutex;
  const bool spreads = replicas_->spreads();
  using State = std::tuple<std::string, std::string, std::vector<std::string>>;
  std::map<State, std::vector<ModelInfo>> found;
  const auto collect = [&](core::Server& server) -> absl::Status {
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto own, ListOn(server, replicas_->patience()));
    const absl::MutexLock lock(&mutex);
    for (const ModelInfo& each : own) {
      found[spreads ? State(each.name, each.version, {})
                    : State(each.name, each.version, each.missing)]
          .push_back(each);
    }
    return absl::OkStatus();
  };
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto outcomes, replicas_->OnEvery(collect));
  if (std::ranges::none_of(outcomes, &core::Status::ok, &Outcome::status)) {
    return replicas_->Report(outcomes);
  }
  std::vector<ModelInfo> models;
  for (const auto& [state, accounts] : found) {
    models.push_back(spreads ? JoinModel(accounts) : accounts.front());
  }
  return models;
}

absl::Status Client::DeleteModel(std::string_view name) const {
  v1::DeleteModelRequest request;
  request.set_name(std::string(name));
  return replicas_->DeleteOnEvery("DeleteModel", request);
}

}  // namespace blockgemm

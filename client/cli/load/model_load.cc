#include "client/cli/load/model_load.h"

#include <algorithm>
#include <set>
#include <string_view>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/status.h"

namespace blockgemm::cli {
namespace {

// The fingerprint of a model that the Python package named. Workers attach to such a one even if it
// is not whole, so it must lose that mark before it is replaced weight by weight.
constexpr std::string_view kUnnamed = "unnamed";

std::set<std::string_view> NamesOf(const auto& weights) {
  std::set<std::string_view> names;
  for (const auto& weight : weights) names.insert(weight.name);
  return names;
}

}  // namespace

absl::Status ModelLoad::Begin() {
  return transfer_.Retry([this]() -> absl::Status {
    update_.reset();
    BLOCKGEMM_ASSIGN_OR_RETURN(update_, client_.UpdateModel(model_));
    const absl::StatusOr<ModelInfo> previous = client_.GetModel(model_);
    previous_ = previous.value_or(ModelInfo());
    return absl::IsNotFound(previous.status()) ? absl::OkStatus() : previous.status();
  });
}

absl::Status ModelLoad::StageOnce() {
  BLOCKGEMM_RETURN_IF_ERROR(Begin());
  served_ = previous_.weights;
  std::erase_if(served_, [this](const ModelWeight& weight) {
    return weight.elsewhere || std::ranges::binary_search(previous_.missing, weight.name);
  });
  transfer_.Reset(served_);
  return transfer_.Send(update_->id());
}

absl::Status ModelLoad::Stage() {
  absl::Status status = StageOnce();
  // A restart ends the update.
  for (int round = 1; round < kMaxRounds && absl::IsNotFound(status); ++round) status = StageOnce();
  if (status.ok()) return status;
  update_.reset();
  if (absl::IsUnimplemented(status)) {
    has_models_ = false;
    why_singly_ = "its release has no models";
  } else if (absl::IsResourceExhausted(status) && FitsSingly(status).value_or(false)) {
    why_singly_ = absl::StrFormat("it has no room for both versions (%s)", status.message());
    transfer_.SendOneAtATime();
  }
  return why_singly_.empty() ? status : absl::OkStatus();
}

// The old version is lost by trying, so what is bound to fail is not tried.
absl::StatusOr<bool> ModelLoad::FitsSingly(const absl::Status& refusal) const {
  std::set<std::string_view> replaced = NamesOf(transfer_.weights());
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<ModelInfo> models, client_.ListModels());
  for (const ModelInfo& model : models) {
    const auto is_replaced = [&](const ModelWeight& each) { return replaced.contains(each.name); };
    if (model.name != model_ && std::ranges::any_of(model.weights, is_replaced)) return false;
  }
  replaced.merge(NamesOf(previous_.weights));
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<WeightInfo> weights, client_.List());
  int64_t freed = 0;
  for (const WeightInfo& weight : weights) {
    if (replaced.contains(weight.name)) freed += CodeBytes(weight.shape);
  }
  freed -= previous_.mapped_bytes;

  BLOCKGEMM_ASSIGN_OR_RETURN(const ServerInfo server, client_.Info());
  int64_t growth = -freed;
  for (const PendingWeight& weight : transfer_.weights()) {
    if (weight.bytes > server.limits.max_upload_bytes) return false;
    growth += weight.code_bytes;
  }
  // How much room is left on a full disk, or on a device that others use too, is not known.
  const bool room_is_known = absl::StrContains(refusal.message(), "max_weight_bytes");
  const int64_t room = room_is_known ? server.limits.max_weight_bytes - server.weight_bytes : 0;
  return freed > 0 && growth <= room;
}

absl::Status ModelLoad::ReplaceIfUnstaged() {
  if (why_singly_.empty()) return absl::OkStatus();
  if (previous_.fingerprint == kUnnamed) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto update, client_.UpdateModel(model_));
    BLOCKGEMM_RETURN_IF_ERROR(update->Commit({.keep_others = true}).status());
  }
  state_ = State::kReplacingSingly;
  transfer_.Reset(served_);
  const std::set<std::string_view> names = NamesOf(transfer_.weights());
  for (const ModelWeight& old : previous_.weights) {
    if (old.elsewhere || names.contains(old.name)) continue;
    const absl::Status deleted = transfer_.Retry([&] { return client_.Delete(old.name); });
    if (!absl::IsNotFound(deleted)) BLOCKGEMM_RETURN_IF_ERROR(deleted);
  }
  return transfer_.SendSingly();
}

absl::Status ModelLoad::CommitOnce(const std::vector<ModelWeight>& weights,
                                   const std::string& fingerprint) {
  if (!why_singly_.empty()) {
    if (!has_models_) return absl::OkStatus();
    BLOCKGEMM_RETURN_IF_ERROR(Begin());
  }
  const std::set<std::string_view> own = NamesOf(transfer_.weights());
  for (ModelWeight weight : weights) {
    weight.elsewhere = !own.contains(weight.name);
    update_->Add(std::move(weight));
  }
  const State before = state_;
  if (before == State::kUnchanged) state_ = State::kCommitting;
  const absl::StatusOr<ModelInfo> model = update_->Commit({.fingerprint = fingerprint});
  if (model.ok()) {
    version_ = model->version;
  } else if (!IsRetryable(model.status()) && !absl::IsInternal(model.status())) {
    state_ = before;  // It was refused.
  }
  return model.status();
}

absl::Status ModelLoad::Commit(const std::vector<ModelWeight>& weights,
                               const std::string& fingerprint) {
  absl::Status status = CommitOnce(weights, fingerprint);
  // If that commit was made after all, the next round finds nothing to send.
  for (int round = 1; round < kMaxRounds && why_singly_.empty() &&
                      (IsRetryable(status) || absl::IsNotFound(status));
       ++round) {
    BLOCKGEMM_RETURN_IF_ERROR(Stage());
    BLOCKGEMM_RETURN_IF_ERROR(ReplaceIfUnstaged());
    status = CommitOnce(weights, fingerprint);
  }
  if (status.ok()) state_ = State::kDone;
  return status;
}

}  // namespace blockgemm::cli

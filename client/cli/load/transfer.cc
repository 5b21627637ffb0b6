#include "client/cli/load/transfer.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/status.h"

namespace blockgemm::cli {
namespace {

// Keeps concurrent uploads within what the server will hold. One upload may always run.
class ByteBudget {
 public:
  explicit ByteBudget(int64_t limit) : limit_(limit) {}

  void Take(int64_t bytes) {
    const absl::MutexLock lock(&mutex_);
    while (used_ > 0 && used_ + bytes > limit_) freed_.Wait(&mutex_);
    used_ += bytes;
  }

  void Give(int64_t bytes) {
    const absl::MutexLock lock(&mutex_);
    used_ -= bytes;
    freed_.SignalAll();
  }

 private:
  const int64_t limit_;
  absl::Mutex mutex_;
  absl::CondVar freed_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

bool IsRetryable(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

absl::Status RetryWhile(absl::FunctionRef<bool(absl::Time first_failure)> may_go_on,
                        absl::FunctionRef<absl::Status()> attempt) {
  absl::Time first_failure = absl::InfiniteFuture();
  for (absl::Duration pause = absl::Milliseconds(50);;
       pause = std::min(2 * pause, absl::Seconds(1))) {
    absl::Status status = attempt();
    first_failure = std::min(first_failure, absl::Now());
    if (!IsRetryable(status) || !may_go_on(first_failure)) return status;
    absl::SleepFor(pause);
  }
}

Transfer::Transfer(Client client, std::vector<PendingWeight> weights, Options options)
    : client_(std::move(client)),
      weights_(std::move(weights)),
      options_(std::move(options)),
      versions_(weights_.size()) {}

absl::Status Transfer::Retry(absl::FunctionRef<absl::Status()> attempt) {
  const auto may_go_on = [this](absl::Time first_failure) {
    const absl::MutexLock lock(&mutex_);
    return failure_.ok() &&
           absl::Now() < std::max(first_failure, last_success_) + options_.patience;
  };
  return RetryWhile(may_go_on, attempt);
}

void Transfer::Reset(const std::vector<ModelWeight>& served) {
  served_.clear();
  for (const ModelWeight& weight : served) served_[weight.name] = weight;
  const absl::MutexLock lock(&mutex_);
  for (size_t i = 0; i < weights_.size(); ++i) Forget(i);
  skipped_ = 0;
}

absl::Status Transfer::Send(const std::string& update) {
  // Several at once, so that the server packs one layer while the next arrives.
  ByteBudget budget(options_.max_upload_bytes / 2);
  ParallelFor(std::ssize(weights_), options_.jobs, [&](int64_t i, int /*thread*/) {
    budget.Take(weights_[i].bytes);
    if (const absl::Status status = IsDue(i) ? SendOne(i, update) : absl::OkStatus();
        !status.ok()) {
      const absl::MutexLock lock(&mutex_);
      failure_.Update(
          {status.code(), absl::StrFormat("%s: %s", weights_[i].name, status.message())});
    }
    budget.Give(weights_[i].bytes);
  });
  const absl::MutexLock lock(&mutex_);
  return std::exchange(failure_, absl::OkStatus());
}

absl::Status Transfer::SendSingly() {
  for (int round = 0; round < kMaxRounds && done() < weights_.size(); ++round) {
    absl::Status status = Send(/*update=*/"");
    served_.clear();
    const auto list = [this] { return ForgetWhatIsLost(); };
    const absl::Status listed = status.ok() ? Retry(list) : list();
    confirmed_ = listed.ok();
    status.Update(listed);
    BLOCKGEMM_RETURN_IF_ERROR(status);
  }
  if (done() == weights_.size()) return absl::OkStatus();
  return absl::AbortedError(
      "it keeps losing weights that it took; is it restarting, or is another load running?");
}

absl::Status Transfer::SendOne(size_t i, const std::string& update) {
  const PendingWeight& weight = weights_[i];
  const auto served = served_.find(weight.name);
  if (served != served_.end()) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const std::string fingerprint, weight.Fingerprint());
    if (served->second.fingerprint == fingerprint) {
      options_.on_progress(weight.bytes, weight.name);
      const absl::MutexLock lock(&mutex_);
      versions_[i] = served->second.version;
      ++skipped_;
      return absl::OkStatus();
    }
  }
  // A model lists the fingerprint, which takes longer than the upload and reads the same pages.
  std::future<void> hashing;
  if (!update.empty()) hashing = std::async([&weight] { weight.Fingerprint().IgnoreError(); });
  const auto begin = [&](UploadRequest request) {
    request.name = weight.name;
    request.update = update;
    return client_.BeginUpload(request);
  };
  return Retry([&] {
    int64_t sent = 0;
    const absl::StatusOr<WeightInfo> info = weight.send(begin, [&](int64_t bytes) {
      sent += bytes;
      options_.on_progress(bytes, weight.name);
    });
    if (!info.ok()) {
      options_.on_progress(-sent, weight.name);
      return info.status();
    }
    const absl::MutexLock lock(&mutex_);
    versions_[i] = info->version;
    last_success_ = absl::Now();
    return absl::OkStatus();
  });
}

absl::Status Transfer::ForgetWhatIsLost() {
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<WeightInfo> listed, client_.List());
  std::map<std::string_view, std::string_view> held;
  for (const WeightInfo& info : listed) held[info.name] = info.version;
  const absl::MutexLock lock(&mutex_);
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (held[weights_[i].name] != versions_[i]) Forget(i);
  }
  return absl::OkStatus();
}

void Transfer::Forget(size_t i) {
  if (versions_[i].empty()) return;
  versions_[i].clear();
  options_.on_progress(-weights_[i].bytes, weights_[i].name);
}

bool Transfer::IsDue(size_t i) const {
  const absl::MutexLock lock(&mutex_);
  return failure_.ok() && versions_[i].empty();
}

std::string Transfer::version(size_t i) const {
  const absl::MutexLock lock(&mutex_);
  return versions_[i];
}

size_t Transfer::done() const {
  const absl::MutexLock lock(&mutex_);
  return weights_.size() - std::ranges::count(versions_, "");
}

size_t Transfer::skipped() const {
  const absl::MutexLock lock(&mutex_);
  return skipped_;
}

}  // namespace blockgemm::cli

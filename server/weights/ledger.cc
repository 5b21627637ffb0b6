#include "server/weights/ledger.h"

#include "absl/strings/str_format.h"

namespace blockgemm::server {

void Ledger::Release::operator()(Ledger* ledger) const {
  const absl::MutexLock lock(&ledger->mutex_);
  ledger->used_ -= amount;
  --ledger->entries_;
}

absl::StatusOr<Ledger::Entry> Ledger::Reserve(std::string_view what, int64_t amount) {
  const absl::MutexLock lock(&mutex_);
  if (closed_) return StoppingError();
  if (amount > limit_ - used_) {
    return absl::Status(amount > limit_ ? absl::StatusCode::kResourceExhausted : when_full_,
                        absl::StrFormat("%s needs %d, with %d in use; %s is %d", what, amount,
                                        used_, limit_name_, limit_));
  }
  used_ += amount;
  ++entries_;
  return Entry(this, Release{amount});
}

void Ledger::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
}

bool Ledger::AwaitEmpty(absl::Time deadline) const {
  const absl::MutexLock lock(&mutex_);
  const auto empty = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return entries_ == 0; };
  return mutex_.AwaitWithDeadline(absl::Condition(&empty), deadline);
}

bool Ledger::closed() const {
  const absl::MutexLock lock(&mutex_);
  return closed_;
}

int64_t Ledger::used() const {
  const absl::MutexLock lock(&mutex_);
  return used_;
}

int64_t Ledger::entries() const {
  const absl::MutexLock lock(&mutex_);
  return entries_;
}

}  // namespace blockgemm::server

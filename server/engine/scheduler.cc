#include "server/engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace blockgemm::server {
namespace {

using namespace std::chrono_literals;

// Past this a launch is bound by arithmetic: merging saves nothing, and small calls wait longer.
constexpr int64_t kMaxMergedRows = 256;
// Asking gRPC whether a call was cancelled costs a system call, so fresh calls are not asked.
constexpr auto kCancelCheckAfter = 100us;

absl::Status CheckWanted(const Call& call, Clock::time_point now) {
  if (now >= call.deadline) return absl::DeadlineExceededError("the call expired in the queue");
  if (now - call.arrival > kCancelCheckAfter && call.cancelled && call.cancelled()) {
    return absl::CancelledError("the call was cancelled in the queue");
  }
  return absl::OkStatus();
}

}  // namespace

Scheduler::Scheduler(Launcher launcher, Metrics& metrics, int64_t max_merge)
    : metrics_(metrics), max_merge_(max_merge), launcher_(std::move(launcher)) {}

void Scheduler::Run(Call& call) {
  Waiter waiter;
  const absl::MutexLock lock(&mutex_);
  queue_.push_back({&call, &waiter});
  while (!call.finished) StepLocked(waiter);
}

void Scheduler::Enqueue(Call& call, Waiter& waiter) {
  const absl::MutexLock lock(&mutex_);
  queue_.push_back({&call, &waiter});
}

void Scheduler::Step(Waiter& waiter) {
  const absl::MutexLock lock(&mutex_);
  StepLocked(waiter);
}

void Scheduler::RunAlone(absl::FunctionRef<void()> task) {
  Waiter waiter;
  const absl::MutexLock lock(&mutex_);
  queue_.push_back({nullptr, &waiter});
  while (busy_ || queue_.front().waiter != &waiter) waiter.wake_.Wait(&mutex_);
  queue_.pop_front();
  busy_ = true;
  mutex_.Unlock();
  task();
  mutex_.Lock();
  ReleaseDevice();
}

int64_t Scheduler::queued() const {
  const absl::MutexLock lock(&mutex_);
  return std::ssize(queue_);
}

bool Scheduler::CanLaunch() const {
  return !busy_ && !queue_.empty() && queue_.front().call != nullptr;
}

void Scheduler::StepLocked(Waiter& waiter) {
  if (std::exchange(waiter.has_news_, false)) return;
  if (CanLaunch()) {
    busy_ = true;
    TakeBatch();
    mutex_.Unlock();
    LaunchBatch();
    mutex_.Lock();
    SettleBatch();
    ReleaseDevice();
  } else {
    waiter.wake_.Wait(&mutex_);
  }
  waiter.has_news_ = false;
}

void Scheduler::TakeBatch() {
  batch_.assign(1, queue_.front());
  queue_.pop_front();
  const Call& first = *batch_.front().call;
  int64_t room = std::min(first.launch_rows, kMaxMergedRows) - first.rows.m;
  auto kept = queue_.begin();
  for (const Entry& entry : queue_) {
    if (std::ssize(batch_) < max_merge_ && entry.call != nullptr && entry.call->rows.m <= room &&
        CanMerge(first, *entry.call)) {
      room -= entry.call->rows.m;
      batch_.push_back(entry);
    } else {
      *kept++ = entry;
    }
  }
  queue_.erase(kept, queue_.end());
}

void Scheduler::LaunchBatch() {
  const Clock::time_point now = Clock::now();
  live_.clear();
  for (const auto& [call, waiter] : batch_) {
    call->status = CheckWanted(*call, now);
    if (call->status.ok() && call->rows.m > 0) live_.push_back(call);
  }
  if (live_.empty()) return;
  launcher_.Launch(live_);
  metrics_.ObserveLaunch(std::ssize(live_));
}

void Scheduler::SettleBatch() {
  const Clock::time_point now = Clock::now();
  for (const auto& [call, waiter] : batch_) {
    if (call->status.ok() && call->rows_done < call->rows.m) {
      queue_.push_back({call, waiter});
      continue;
    }
    Timings& timings = call->timings;
    timings.total = absl::FromChrono(now - call->arrival);
    timings.queue = std::max(timings.total - timings.copy_in - timings.device - timings.copy_out,
                             absl::ZeroDuration());
    waiter->has_news_ = true;
    waiter->wake_.Signal();
    call->finished = true;
  }
}

void Scheduler::ReleaseDevice() {
  busy_ = false;
  if (!queue_.empty()) queue_.front().waiter->wake_.Signal();
}

}  // namespace blockgemm::server

// Shares the device among the threads that bring calls. It has no thread and no timer of its own.
//
// A thread that finds the device idle launches the oldest call, whoever brought it, together with
// every waiting call that can share the launch. It then wakes the owner of the next call. A large
// call goes to the back of the queue after each slice, so it delays a small one by a slice at most.
// A launch that finds the device lost ends every waiting call, and every later one.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/call.h"
#include "server/engine/launcher.h"
#include "server/metrics/metrics.h"

namespace blockgemm::server {

// Thread-safe.
class Scheduler {
 public:
  // Stands for one thread, and outlives the calls that it queues.
  class Waiter {
    friend Scheduler;
    absl::CondVar wake_;
    bool has_news_ = false;  // One of its calls has finished since it last stepped.
  };

  // Stays the same for as long as one launch lasts, or none is made.
  struct Activity {
    bool busy = false;
    int64_t turns = 0;

    bool operator==(const Activity&) const = default;
  };

  Scheduler(Launcher launcher, Metrics& metrics, int64_t max_merge);

  // Returns when the call is finished.
  void Run(Call& call);

  // For a thread that serves many calls at once. It must keep stepping while one is unfinished.
  // A step makes one launch, or waits until one of the waiter's calls is finished or is next.
  void Enqueue(Call& call, Waiter& waiter);
  void Step(Waiter& waiter);

  // Runs `task` with the device to itself, when its turn in the queue comes.
  absl::Status RunAlone(absl::FunctionRef<absl::Status()> task);

  // Gives the device up for lost. Calls in a launch are left to it, since it may still write to
  // them.
  void Fail(const absl::Status& cause);
  // OK until then.
  absl::Status failure() const;

  Activity activity() const;
  int64_t queued() const;

 private:
  struct Entry {
    Call* call;  // Null for RunAlone.
    Waiter* waiter;
  };

  void Push(Entry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StepLocked(Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool CanLaunch() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void TakeBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status LaunchBatch() ABSL_LOCKS_EXCLUDED(mutex_);
  void SettleBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Finish(Entry entry, Clock::time_point now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseDevice(const absl::Status& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailLocked(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Metrics& metrics_;
  const int64_t max_merge_;
  mutable absl::Mutex mutex_;
  std::deque<Entry> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t turns_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);  // Once it is set, the queue stays empty.
  // These belong to the thread that set `busy_`.
  Launcher launcher_;
  std::vector<Entry> batch_;
  std::vector<Call*> live_;
};

}  // namespace blockgemm::server

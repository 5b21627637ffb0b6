// Shares the device among the threads that bring calls. It has no thread and no timer of its own.
//
// A thread that finds the device idle launches the oldest call, whoever brought it, together with
// every waiting call that can share the launch. It then wakes the owner of the next call. A large
// call goes to the back of the queue after each slice, so it delays a small one by a slice at most.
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

  Scheduler(Launcher launcher, Metrics& metrics, int64_t max_merge);

  // Returns when the call is finished.
  void Run(Call& call);

  // For a thread that serves many calls at once. It must keep stepping while one is unfinished.
  // A step makes one launch, or waits until one of the waiter's calls is finished or is next.
  void Enqueue(Call& call, Waiter& waiter);
  void Step(Waiter& waiter);

  // Runs `task` with the device to itself, when its turn in the queue comes.
  void RunAlone(absl::FunctionRef<void()> task);

  int64_t queued() const;

 private:
  struct Entry {
    Call* call;  // Null for RunAlone.
    Waiter* waiter;
  };

  void StepLocked(Waiter& waiter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool CanLaunch() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void TakeBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void LaunchBatch() ABSL_LOCKS_EXCLUDED(mutex_);
  void SettleBatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseDevice() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Metrics& metrics_;
  const int64_t max_merge_;
  mutable absl::Mutex mutex_;
  std::deque<Entry> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  // These belong to the thread that set `busy_`.
  Launcher launcher_;
  std::vector<Entry> batch_;
  std::vector<Call*> live_;
};

}  // namespace blockgemm::server

#include "server/weights/reaper.h"

#include <utility>

#include "absl/synchronization/notification.h"

namespace blockgemm::server {

Reaper::~Reaper() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void Reaper::Flush() {
  absl::Notification reached;
  Defer([&reached] { reached.Notify(); });
  reached.WaitForNotification();
}

void Reaper::Defer(std::function<void()> destroy) {
  const absl::MutexLock lock(&mutex_);
  pending_.push_back(std::move(destroy));
}

void Reaper::Work() {
  const auto due = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !pending_.empty();
  };
  while (true) {
    std::deque<std::function<void()>> batch;
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(&due));
      if (pending_.empty()) return;
      batch.swap(pending_);
    }
    for (const auto& destroy : batch) destroy();
  }
}

}  // namespace blockgemm::server

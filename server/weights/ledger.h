// Keeps a total under a limit: bytes of weights, bytes of calls, open regions.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace blockgemm::server {

// Thread-safe. Outlives its entries.
class Ledger {
  struct Release {
    int64_t amount;
    void operator()(Ledger* ledger) const;
  };

 public:
  // Gives its amount back when it is destroyed.
  using Entry = std::unique_ptr<Ledger, Release>;

  // `when_full` is the code for an amount that would fit if others gave theirs back.
  Ledger(std::string_view limit_name, int64_t limit, absl::StatusCode when_full)
      : limit_name_(limit_name), limit_(limit), when_full_(when_full) {}

  // An amount over the limit is RESOURCE_EXHAUSTED. Errors start with `what`.
  absl::StatusOr<Entry> Reserve(std::string_view what, int64_t amount);

  // From now on Reserve answers UNAVAILABLE.
  void Close();
  // Whether every entry was gone by `deadline`.
  bool AwaitEmpty(absl::Time deadline) const;

  bool closed() const;
  int64_t limit() const { return limit_; }
  int64_t used() const;
  int64_t entries() const;

 private:
  const std::string limit_name_;
  const int64_t limit_;
  const absl::StatusCode when_full_;
  mutable absl::Mutex mutex_;
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t entries_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

inline absl::Status StoppingError() { return absl::UnavailableError("the server is stopping"); }

}  // namespace blockgemm::server

// The servers behind a client's address, and which of them a request goes to. Private to the
// library.
//
// gRPC's own round_robin neither reaches every replica, as an upload must, nor promises that a
// retry lands on another one. So each replica has its own channel, which gRPC keeps connected.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/addresses.h"
#include "client/cpp/connection.h"

namespace blockgemm {

// How a request ended on one replica.
struct Outcome {
  std::string address;
  absl::Status status;
};

// OK if all are. Otherwise it names each failure, under the code that says most.
absl::Status Summarize(const std::vector<Outcome>& outcomes);

// Runs `work` for each index below `count`, all at once.
void AllAtOnce(size_t count, absl::FunctionRef<void(size_t)> work);

// Thread-safe.
class Replicas {
 public:
  using Clock = std::chrono::steady_clock;
  using Resolver = std::function<absl::StatusOr<std::vector<Endpoint>>(const std::string&)>;

  struct Replica : Connection {
    using Connection::Connection;
    std::atomic<Clock::time_point> resting_until{};  // Until then it is tried last.
  };
  using Members = std::vector<std::shared_ptr<Replica>>;

  Replicas(std::vector<std::string> addresses, ClientOptions options, Credentials credentials,
           Resolver resolver = LookUp);

  // The server, if the address names just one. Its failures are passed on as they are.
  Connection* only() const { return only_.get(); }

  // The answer of the first replica in turn that is available and has the weight. `attempt` takes
  // a Connection and returns a StatusOr.
  template <typename Attempt>
  std::invoke_result_t<Attempt, Connection&> Any(Attempt attempt) {
    if (only_ != nullptr) return attempt(*only_);
    std::invoke_result_t<Attempt, Connection&> answer;
    BLOCKGEMM_RETURN_IF_ERROR(TryInTurn([&](Connection& replica) {
      answer = attempt(replica);
      return answer.status();
    }));
    return answer;
  }

  // Every replica that there is now, and at least one. Names are looked up again.
  absl::StatusOr<Members> Resolve();

 private:
  absl::Status TryInTurn(absl::FunctionRef<absl::Status(Connection&)> attempt);
  // The known replicas, in the order in which the next request tries them.
  Members NextOrder();

  const std::vector<std::string> addresses_;
  const ClientOptions options_;
  const Credentials credentials_;
  const Resolver resolver_;
  const std::shared_ptr<Replica> only_;

  absl::Mutex mutex_;
  Members members_ ABSL_GUARDED_BY(mutex_);
  size_t turn_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point resolved_at_ ABSL_GUARDED_BY(mutex_);
  std::future<void> refresh_ ABSL_GUARDED_BY(mutex_);  // Last, so that it ends before the rest.
};

}  // namespace blockgemm

// What a Client holds: the core's replicas, and ways to ask them with generated messages. Private
// to the library.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "client/core/replicas.h"
#include "client/cpp/client.h"
#include "client/cpp/status.h"
#include "google/protobuf/message_lite.h"

namespace blockgemm {

using core::Outcome;

// Runs `work` for each index below `count`, all at once.
void AllAtOnce(size_t count, absl::FunctionRef<void(size_t)> work);

absl::Status Parse(const std::string& bytes, google::protobuf::MessageLite& message);

class LocalUploads;

// Thread-safe.
class Replicas : public std::enable_shared_from_this<Replicas> {
 public:
  using Members = core::Replicas::Members;

  static absl::StatusOr<std::shared_ptr<Replicas>> Open(std::string_view address,
                                                        const ClientOptions& options);
  Replicas(std::shared_ptr<core::Replicas> core, absl::Duration timeout)
      : core_(std::move(core)), timeout_(timeout) {}

  core::Replicas& core() const { return *core_; }
  bool is_single() const { return core_->only() != nullptr; }
  bool spreads() const { return core_->copies() > 0; }
  // For an RPC other than a call, an upload or Tune.
  core::Patience patience() const { return PatienceFor(timeout_); }

  // An RPC that carries no tensor.
  template <typename Response>
  absl::StatusOr<Response> Ask(core::Server& server, std::string_view method,
                               const google::protobuf::MessageLite& request) const {
    std::string bytes;
    BLOCKGEMM_RETURN_IF_ERROR(
        FromCore(server.Ask(method, request.SerializeAsString(), patience(), bytes)));
    Response response;
    BLOCKGEMM_RETURN_IF_ERROR(Parse(bytes, response));
    return response;
  }

  // The answer of the first replica in turn that is available and has the weight. `attempt` takes
  // a core::Server and returns a StatusOr.
  template <typename Attempt>
  std::invoke_result_t<Attempt, core::Server&> Any(Attempt attempt) const {
    std::invoke_result_t<Attempt, core::Server&> answer;
    BLOCKGEMM_RETURN_IF_ERROR(FromCore(core_->Any({}, [&](core::Server& server) {
      answer = attempt(server);
      return ToCore(answer.status());
    })));
    return answer;
  }

  template <typename Response>
  absl::StatusOr<Response> AskAny(std::string_view method,
                                  const google::protobuf::MessageLite& request) const {
    return Any([&](core::Server& server) { return Ask<Response>(server, method, request); });
  }

  // Every replica that there is now, and at least one.
  absl::StatusOr<Members> Resolve() const;
  // Runs `attempt` on every replica at once, and returns how each fared.
  absl::StatusOr<std::vector<Outcome>> OnEvery(
      absl::FunctionRef<absl::Status(core::Server&)> attempt) const;
  // NOT_FOUND only if no replica had it.
  absl::Status DeleteOnEvery(std::string_view method,
                             const google::protobuf::MessageLite& request) const;
  // A single server's failure as it is, and those of several summed up.
  absl::Status Report(const std::vector<Outcome>& outcomes) const;

  // The same object for as long as anyone has it.
  std::shared_ptr<LocalUploads> local_uploads();

 private:
  const std::shared_ptr<core::Replicas> core_;
  const absl::Duration timeout_;
  absl::Mutex mutex_;
  std::weak_ptr<LocalUploads> local_uploads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace blockgemm

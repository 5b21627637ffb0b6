#include "client/cpp/replicas.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/errors.h"
#include "client/cpp/credentials.h"
#include "client/cpp/local_upload.h"

namespace blockgemm {

void AllAtOnce(size_t count, absl::FunctionRef<void(size_t)> work) {
  std::vector<std::jthread> threads;
  for (size_t i = 1; i < count; ++i) threads.emplace_back(work, i);
  if (count > 0) work(0);
}

absl::Status Parse(const std::string& bytes, google::protobuf::MessageLite& message) {
  if (message.ParseFromString(bytes)) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the server's reply is no ", message.GetTypeName()));
}

absl::StatusOr<std::shared_ptr<Replicas>> Replicas::Open(std::string_view address,
                                                         const ClientOptions& options) {
  if (options.copies < 0) return Invalid("copies: is %d; it must not be negative", options.copies);
  BLOCKGEMM_ASSIGN_OR_RETURN(core::Credentials credentials, LoadCredentials(options));
  const core::Options settings = {.credentials = std::move(credentials),
                                  .shm = options.shm,
                                  .copies = static_cast<size_t>(options.copies)};
  std::shared_ptr<core::Replicas> opened;
  BLOCKGEMM_RETURN_IF_ERROR(
      FromCore(core::Replicas::Open(address, settings, PatienceFor(options.timeout), opened)));
  return std::make_shared<Replicas>(std::move(opened), options.timeout);
}

absl::StatusOr<Replicas::Members> Replicas::Resolve() const {
  Members members;
  BLOCKGEMM_RETURN_IF_ERROR(FromCore(core_->Resolve(patience(), members)));
  return members;
}

absl::StatusOr<std::vector<Outcome>> Replicas::OnEvery(
    absl::FunctionRef<absl::Status(core::Server&)> attempt) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Members members, Resolve());
  std::vector<Outcome> outcomes(members.size());
  AllAtOnce(members.size(), [&](size_t i) {
    outcomes[i] = {members[i]->address(), ToCore(attempt(*members[i]))};
  });
  return outcomes;
}

absl::Status Replicas::DeleteOnEvery(std::string_view method,
                                     const google::protobuf::MessageLite& request) const {
  const auto remove = [&](core::Server& server) {
    std::string empty;
    return FromCore(server.Ask(method, request.SerializeAsString(), patience(), empty));
  };
  BLOCKGEMM_ASSIGN_OR_RETURN(auto outcomes, OnEvery(remove));
  const auto lacked = [](const Outcome& each) { return each.status.code == core::Code::kNotFound; };
  if (!std::ranges::all_of(outcomes, lacked)) {
    for (Outcome& outcome : outcomes) {
      if (lacked(outcome)) outcome.status = {};
    }
  }
  return Report(outcomes);
}

absl::Status Replicas::Report(const std::vector<Outcome>& outcomes) const {
  return FromCore(is_single() ? outcomes.front().status : core::Summarize(outcomes));
}

std::shared_ptr<LocalUploads> Replicas::local_uploads() {
  const absl::MutexLock lock(&mutex_);
  std::shared_ptr<LocalUploads> uploads = local_uploads_.lock();
  if (uploads == nullptr)
    local_uploads_ = uploads = std::make_shared<LocalUploads>(shared_from_this());
  return uploads;
}

}  // namespace blockgemm

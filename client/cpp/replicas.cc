#include "client/cpp/replicas.h"

#include <algorithm>
#include <array>
#include <optional>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace blockgemm {
namespace {

using namespace std::chrono_literals;
using absl::StatusCode;

constexpr auto kRest = 1s;
constexpr auto kRefreshInterval = 5s;
// Keeps a run of failing calls from becoming a run of DNS queries.
constexpr auto kLeastResolveInterval = 1s;

// Failures that another replica may not have: the weight is missing, it is not the pinned version,
// the server stopped in mid-call, or it is busy or gone. Each says more than the one before.
constexpr std::array kLocalFailures = {StatusCode::kNotFound, StatusCode::kFailedPrecondition,
                                       StatusCode::kCancelled, StatusCode::kUnavailable};

size_t Gravity(StatusCode code) {
  return std::ranges::find(kLocalFailures, code) - kLocalFailures.begin();
}

}  // namespace

absl::Status Summarize(const std::vector<Outcome>& outcomes) {
  std::vector<std::string> failures;
  StatusCode code = kLocalFailures.front();
  for (const auto& [address, status] : outcomes) {
    if (status.ok()) continue;
    failures.push_back(absl::StrFormat("%s: %s", address, status.ToString()));
    code = std::ranges::max(code, status.code(), {}, Gravity);
  }
  if (failures.empty()) return absl::OkStatus();
  return {code, absl::StrFormat("%d of %d replicas failed: %s", failures.size(), outcomes.size(),
                                absl::StrJoin(failures, "; "))};
}

void AllAtOnce(size_t count, absl::FunctionRef<void(size_t)> work) {
  std::vector<std::jthread> threads;
  for (size_t i = 1; i < count; ++i) threads.emplace_back(work, i);
  if (count > 0) work(0);
}

Replicas::Replicas(std::vector<std::string> addresses, ClientOptions options,
                   Credentials credentials, Resolver resolver)
    : addresses_(std::move(addresses)),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      resolver_(std::move(resolver)),
      only_(addresses_.size() == 1 && !IsDnsName(addresses_[0])
                ? std::make_shared<Replica>(Endpoint{addresses_[0]}, options_, credentials_,
                                            /*is_replica=*/false)
                : nullptr),
      turn_(std::random_device()()) {}  // Short-lived clients must not all start with one replica.

absl::StatusOr<Replicas::Members> Replicas::Resolve() {
  if (only_ != nullptr) return Members{only_};
  {
    const absl::MutexLock lock(&mutex_);
    resolved_at_ = Clock::now();
  }
  std::vector<Endpoint> endpoints;
  for (const std::string& address : addresses_) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<Endpoint> found, resolver_(address));
    endpoints.insert(endpoints.end(), found.begin(), found.end());
  }
  std::ranges::sort(endpoints, {}, &Endpoint::address);

  const absl::MutexLock lock(&mutex_);
  Members members;
  for (const Endpoint& endpoint : endpoints) {
    if (!members.empty() && members.back()->address() == endpoint.address) continue;
    const auto known = std::ranges::find(members_, endpoint.address, &Replica::address);
    members.push_back(known != members_.end()
                          ? *known
                          : std::make_shared<Replica>(endpoint, options_, credentials_,
                                                      /*is_replica=*/true));
  }
  return members_ = members;
}

Replicas::Members Replicas::NextOrder() {
  const Clock::time_point now = Clock::now();
  const absl::MutexLock lock(&mutex_);
  Members order = members_;
  if (order.empty()) return order;
  if (now - resolved_at_ > kRefreshInterval &&
      (!refresh_.valid() || refresh_.wait_for(0s) == std::future_status::ready)) {
    // No call waits for DNS, and if that fails the known replicas go on serving.
    refresh_ = std::async(std::launch::async, [this] { Resolve().IgnoreError(); });
  }
  const auto resting = std::partition(order.begin(), order.end(), [now](const auto& each) {
    return each->resting_until.load() <= now;
  });
  const auto rotated = resting == order.begin() ? order.end() : resting;
  std::rotate(order.begin(),
              order.begin() + static_cast<ptrdiff_t>(turn_++ % (rotated - order.begin())), rotated);
  return order;
}

absl::Status Replicas::TryInTurn(absl::FunctionRef<absl::Status(Connection&)> attempt) {
  const bool may_have_moved = [this] {
    const absl::MutexLock lock(&mutex_);
    return members_.empty() || Clock::now() - resolved_at_ > kLeastResolveInterval;
  }();
  std::vector<Outcome> outcomes;
  // Returns nothing if every one of them fails in a way that the next may not.
  const auto try_each = [&](const Members& order) -> std::optional<absl::Status> {
    for (const std::shared_ptr<Replica>& replica : order) {
      if (std::ranges::count(outcomes, replica->address(), &Outcome::address) > 0) continue;
      absl::Status status = attempt(*replica);
      // A frozen replica shows only as timeouts, for as long as calls end before a ping.
      if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status)) {
        replica->resting_until = Clock::now() + kRest;
      }
      if (Gravity(status.code()) == kLocalFailures.size()) return status;
      outcomes.push_back({replica->address(), std::move(status)});
    }
    return std::nullopt;
  };

  if (auto status = try_each(NextOrder())) return *std::move(status);
  if (may_have_moved) {
    if (const auto members = Resolve(); !members.ok() && outcomes.empty()) return members.status();
    if (auto status = try_each(NextOrder())) return *std::move(status);
  }
  return Summarize(outcomes);
}

}  // namespace blockgemm

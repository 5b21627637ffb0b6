#include "client/core/spread/router.h"

#include <algorithm>
#include <array>
#include <map>
#include <thread>
#include <utility>

#include "proto/wire/fields.h"

namespace blockgemm::core {
namespace {

using namespace std::chrono_literals;

// A request's weights, each followed by its version. Only Ffn has the second.
constexpr int kFirstWeight = 1;
constexpr int kSecondWeight = 3;

// Those that a directory which is out of date can cause.
constexpr std::array kStaleFailures = {Code::kInvalidArgument, Code::kNotFound,
                                       Code::kFailedPrecondition, Code::kUnavailable};
constexpr auto kRereadInterval = 5s;
// Servers commit an update moments apart, and a call that falls between them waits that out.
constexpr int kMaxRereads = 5;
constexpr auto kCommitPause = 20ms;

bool IsPinned(const Request& request) {
  const auto has_version = [&](int weight) {
    return !FindField(request.message, weight + 1).content.empty();
  };
  return has_version(kFirstWeight) && (request.kind != Kind::kFfn || has_version(kSecondWeight));
}

// It has no shards if the weight lies whole.
Status LookUp(const Directory& directory, const Request& request, int field, SpreadStack& stack) {
  stack.name = FindField(request.message, field).content;
  stack.version = FindField(request.message, field + 1).content;
  stack.pinned = !stack.version.empty();
  if (!stack.pinned) BLOCKGEMM_TRY(directory.VersionOfStack(stack.name, stack.version));
  stack.shards = ShardsIn(stack.version);
  return {};
}

}  // namespace

Status Router::Call(const Request& request, const Output& out, const Patience& patience,
                    Reply& reply) {
  Status status;
  if (const Snapshot known = Known()) {
    status = Route(*known, request, out, patience, reply);
    if (std::ranges::count(kStaleFailures, status.code) == 0 || IsPinned(request)) return status;
  }
  for (int rereads = 1;; ++rereads) {
    Snapshot directory;
    BLOCKGEMM_TRY(Reread(patience, directory));
    status = Route(*directory, request, out, patience, reply);
    if (status.code != Code::kFailedPrecondition || IsPinned(request) || rereads == kMaxRereads) {
      return status;
    }
    std::this_thread::sleep_until(patience.Within(rereads * kCommitPause).deadline);
  }
}

Status Router::Route(const Directory& directory, const Request& request, const Output& out,
                     const Patience& patience, Reply& reply) {
  SpreadStack first;
  SpreadStack second;
  BLOCKGEMM_TRY(LookUp(directory, request, kFirstWeight, first));
  if (request.kind == Kind::kFfn) {
    BLOCKGEMM_TRY(LookUp(directory, request, kSecondWeight, second));
    if (!first.shards.empty() && !second.shards.empty()) {
      if (!first.pinned && !second.pinned) {
        BLOCKGEMM_TRY(
            directory.CheckOneVersion({first.name, first.version}, {second.name, second.version}));
      }
      return CallShards(directory, first, second, request, out, patience, reply);
    }
  }
  if (!first.shards.empty() || !second.shards.empty()) {
    return {Code::kInvalidArgument,
            "\"" + (first.shards.empty() ? second : first).name +
                "\" is spread over servers, so it takes only ffn calls, with another such stack"};
  }
  std::vector<std::string> holders = directory.HoldersOf(first.name, {});
  if (!holders.empty()) {
    std::ranges::rotate(holders,
                        holders.begin() + static_cast<ptrdiff_t>(turn_++ % holders.size()));
  }
  return Try(holders, patience,
             [&](Server& server) { return server.Call(request, out, patience, reply); });
}

Status Router::CallShards(const Directory& directory, const SpreadStack& gate_up,
                          const SpreadStack& down, const Request& request, const Output& out,
                          const Patience& patience, Reply& reply) {
  FanOut call(gate_up, down);
  BLOCKGEMM_TRY(call.Split(request));
  // Each part starts with the holder that has the fewest so far, so that they run side by side.
  std::vector<std::vector<std::string>> holders;
  std::map<std::string, int> parts_of;
  for (const FanOut::Part& part : call.parts()) {
    std::vector<std::string>& own = holders.emplace_back(
        directory.HoldersOf(gate_up.shards[part.shard].NameIn(gate_up.name), {}));
    std::ranges::stable_sort(own, {}, [&](const std::string& each) { return parts_of[each]; });
    if (!own.empty()) ++parts_of[own.front()];
  }
  BLOCKGEMM_TRY(crew_.Run(holders.size(), patience, [&](size_t i, const Patience& own) {
    FanOut::Part& part = call.parts()[i];
    return Try(holders[i], own, [&](Server& server) {
      BLOCKGEMM_TRY(server.Call(part.request(), {}, own, part.reply));
      return call.CheckVersions(part);
    });
  }));
  return call.Join(out, reply);
}

Status Router::Try(const std::vector<std::string>& holders, const Patience& patience,
                   const std::function<Status(Server&)>& attempt) {
  int attempts = 0;
  const auto counted = [&](Server& server) {
    if (++attempts > 1) in_doubt_ = true;
    return attempt(server);
  };
  return replicas_.Any(patience, std::cref(counted), holders);
}

Router::Snapshot Router::Known() {
  const std::lock_guard lock(mutex_);
  return directory_;
}

Status Router::Reread(const Patience& patience, Snapshot& directory) {
  const auto fresh = std::make_shared<Directory>();
  Replicas::Members servers;
  BLOCKGEMM_TRY(replicas_.Resolve(patience, servers));
  BLOCKGEMM_TRY(fresh->Read(servers, crew_, patience));
  in_doubt_ = !fresh->IsComplete(replicas_.copies());
  const std::lock_guard lock(mutex_);
  directory = directory_ = fresh;
  read_at_ = Clock::now();
  return {};
}

void Router::Tend(const Patience& patience) {
  {
    const std::lock_guard lock(mutex_);
    if (!in_doubt_ || Clock::now() < read_at_ + kRereadInterval) return;
    read_at_ = Clock::now();
  }
  Snapshot directory;
  (void)Reread(patience, directory);
}

}  // namespace blockgemm::core

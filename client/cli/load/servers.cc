#include "client/cli/load/servers.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/parallel.h"
#include "base/status.h"
#include "client/cli/interrupt.h"
#include "client/cli/load/model_load.h"
#include "client/cli/load/transfer.h"
#include "client/cli/terminal.h"
#include "client/cpp/spread.h"

namespace blockgemm::cli {
namespace {

using Sources = absl::Span<const checkpoint::MappedFile>;

// A server that has never answered is more likely mistyped than restarting.
constexpr absl::Duration kPatienceAtStart = absl::Seconds(5);

struct Target {
  explicit Target(const OneServer& server) : address(server.address), client(server.client) {}

  // What the load has left on it so far.
  std::string Holdings() const {
    const auto singly = [this] {
      return absl::StrFormat(
          "%d of %d weights were loaded, and %s", transfer->done(), transfer->weights().size(),
          transfer->confirmed() ? "stay on the server"
                                : "the server could not be asked if it still has them");
    };
    if (transfer && !model) return singly();
    switch (model ? model->state() : ModelLoad::State::kUnchanged) {
      case ModelLoad::State::kUnchanged:
        return "nothing was changed on it";
      case ModelLoad::State::kCommitting:
        return "it has either the old model or the new one";
      case ModelLoad::State::kReplacingSingly:
        return singly() + "; the model may not be whole";
      case ModelLoad::State::kDone:
        break;
    }
    return "it has the new model";
  }

  const std::string address;
  const Client client;
  int64_t max_upload_bytes = 0;
  std::optional<Transfer> transfer;
  std::optional<ModelLoad> model;
};

// Runs `step` on all at once. Returns the first failure's code, with a word on each server.
absl::Status OnEach(std::deque<Target>& targets, absl::FunctionRef<absl::Status(Target&)> step) {
  std::vector<absl::Status> outcomes(targets.size());
  ParallelFor(std::ssize(targets), static_cast<int>(targets.size()),
              [&](int64_t i, int /*thread*/) { outcomes[i] = step(targets[i]); });
  absl::Status first;
  std::vector<std::string> lines;
  for (size_t i = 0; i < targets.size(); ++i) {
    first.Update(outcomes[i]);
    lines.push_back(absl::StrFormat("%s: %s (%s)", targets[i].address,
                                    outcomes[i].ok() ? "no fault" : outcomes[i].message(),
                                    targets[i].Holdings()));
  }
  return {first.code(), absl::StrJoin(lines, "; ")};
}

absl::Status Reach(Target& target, absl::Duration patience) {
  const auto in_time = [&](absl::Time first_failure) {
    return absl::Now() < first_failure + std::min(patience, kPatienceAtStart);
  };
  return RetryWhile(in_time, [&]() -> absl::Status {
    BLOCKGEMM_ASSIGN_OR_RETURN(const ServerInfo info, target.client.Info());
    target.max_upload_bytes = info.limits.max_upload_bytes;
    return absl::OkStatus();
  });
}

// What each server is to get, by its address.
absl::StatusOr<std::map<std::string, std::vector<PendingWeight>>> Distribute(
    const LoadFlags& flags, const std::vector<PlannedWeight>& weights,
    const std::deque<Target>& targets) {
  std::map<std::string, std::vector<PendingWeight>> shares;
  if (flags.server.copies == 0) {
    for (const PlannedWeight& weight : weights) {
      const PendingWeight whole = weight.Whole();
      for (const Target& target : targets) shares[target.address].push_back(whole);
    }
    return shares;
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto servers,
                             Replicas::Open(flags.server.address, flags.server.Options()));
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto placement, OpenPlacement(*servers, flags.model));
  for (const PlannedWeight& weight : weights) {
    for (const core::Piece& piece :
         placement->Place(weight.name, weight.matrices, weight.Whole().code_bytes)) {
      const PendingWeight pending = weight.piece(piece);
      for (const std::string& address : piece.servers) shares[address].push_back(pending);
    }
  }
  const auto is_target = [&](const auto& share) {
    return std::ranges::count(targets, share.first, &Target::address) > 0;
  };
  if (std::ranges::all_of(shares, is_target)) return shares;
  return absl::UnavailableError("the servers have changed since the load began");
}

// By name, once every server has taken its share.
absl::StatusOr<std::vector<ModelWeight>> AllWeights(const std::deque<Target>& targets) {
  std::map<std::string, ModelWeight> by_name;
  for (const Target& target : targets) {
    for (size_t i = 0; i < target.transfer->weights().size(); ++i) {
      const PendingWeight& weight = target.transfer->weights()[i];
      BLOCKGEMM_ASSIGN_OR_RETURN(std::string fingerprint, weight.Fingerprint());
      by_name[weight.name] = {weight.name, target.transfer->version(i), std::move(fingerprint)};
    }
  }
  std::vector<ModelWeight> weights;
  for (auto& [name, weight] : by_name) weights.push_back(std::move(weight));
  return weights;
}

std::string CheckpointFingerprint(const std::vector<ModelWeight>& weights) {
  std::string lines;
  for (const ModelWeight& weight : weights) {
    absl::StrAppend(&lines, weight.name, " ", weight.fingerprint, "\n");
  }
  return FingerprintOf(lines);
}

// Otherwise a weight's fingerprint might not be that of the bytes that were sent.
absl::Status CheckUnchanged(std::deque<Target>& targets, Sources sources) {
  absl::Status status;
  for (const checkpoint::MappedFile& file : sources) status.Update(file.CheckUnchanged());
  return status.ok() ? status : OnEach(targets, [&](Target& /*each*/) { return status; });
}

absl::Status LoadModel(std::deque<Target>& targets, Sources sources, ProgressBar& bar) {
  BLOCKGEMM_RETURN_IF_ERROR(OnEach(targets, [](Target& each) { return each.model->Stage(); }));
  std::set<std::string> removed;
  for (const Target& target : targets) {
    for (const ModelWeight& old : target.model->previous().weights) {
      removed.emplace(core::StackOf(old.name));
    }
    if (target.model->why_singly().empty()) continue;
    bar.Say(absl::StrFormat("%s: replacing weight by weight, since %s", target.address,
                            target.model->why_singly()));
  }
  BLOCKGEMM_RETURN_IF_ERROR(
      OnEach(targets, [](Target& each) { return each.model->ReplaceIfUnstaged(); }));
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<ModelWeight> weights, AllWeights(targets));
  BLOCKGEMM_RETURN_IF_ERROR(CheckUnchanged(targets, sources));
  const std::string fingerprint = CheckpointFingerprint(weights);
  BLOCKGEMM_RETURN_IF_ERROR(
      OnEach(targets, [&](Target& each) { return each.model->Commit(weights, fingerprint); }));
  for (const Target& target : targets) {
    if (target.model->version().empty()) continue;
    bar.Say(absl::StrFormat("%s: committed version %s; it had %d of its %d weights already",
                            target.address, target.model->version(), target.transfer->skipped(),
                            target.transfer->weights().size()));
  }
  for (const ModelWeight& weight : weights) removed.erase(std::string(core::StackOf(weight.name)));
  if (!removed.empty()) {
    bar.Say(absl::StrFormat("Removed %d of the previous version's weights, such as %s",
                            removed.size(), *removed.begin()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadServers(const LoadFlags& flags, const std::vector<PlannedWeight>& weights,
                         Sources sources) {
  const absl::Duration patience = absl::Seconds(flags.retry_seconds);
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::vector<OneServer> servers, flags.server.ConnectToEach());
  std::deque<Target> targets(servers.begin(), servers.end());
  BLOCKGEMM_RETURN_IF_ERROR(OnEach(targets, [&](Target& each) { return Reach(each, patience); }));
  BLOCKGEMM_ASSIGN_OR_RETURN(auto shares, Distribute(flags, weights, targets));

  ProgressBar bar;
  int64_t total = 0;
  std::atomic<int64_t> sent = 0;
  const auto show = [&](int64_t bytes, std::string_view name) {
    bar.Show(sent += bytes, total, name);
  };
  for (Target& target : targets) {
    target.transfer.emplace(target.client, shares[target.address],
                            Transfer::Options{flags.jobs, patience, target.max_upload_bytes, show});
    for (const PendingWeight& weight : target.transfer->weights()) total += weight.bytes;
    if (!flags.model.empty()) target.model.emplace(target.client, *target.transfer, flags.model);
  }
  const OnInterrupt report([&] {
    for (const Target& target : targets) {
      if (target.model && target.model->state() != ModelLoad::State::kReplacingSingly) {
        absl::FPrintF(stderr, "\nblockgemm: interrupted; %s: %s\n", target.address,
                      target.Holdings());
        continue;
      }
      absl::FPrintF(
          stderr,
          "\nblockgemm: interrupted; at least %d of %d weights were loaded, and stay on %s\n",
          target.transfer->done(), target.transfer->weights().size(), target.address);
    }
  });
  if (!flags.model.empty()) return LoadModel(targets, sources, bar);
  BLOCKGEMM_RETURN_IF_ERROR(
      OnEach(targets, [](Target& each) { return each.transfer->SendSingly(); }));
  return CheckUnchanged(targets, sources);
}

}  // namespace blockgemm::cli

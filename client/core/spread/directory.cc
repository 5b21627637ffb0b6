#include "client/core/spread/directory.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "proto/wire/fields.h"

namespace blockgemm::core {
namespace {

constexpr int kModelName = 1;  // ModelInfo.
constexpr int kModelWeights = 4;
constexpr int kModelMissing = 5;
constexpr int kWeightName = 1;  // ModelWeight.
constexpr int kWeightVersion = 2;
constexpr int kWeightFingerprint = 3;
constexpr int kWeightElsewhere = 4;

// A call may be waiting, so a frozen server must not take long.
constexpr std::chrono::seconds kAnswerTime(5);
constexpr std::chrono::seconds kSuspectAnswerTime(1);

std::string TextIn(std::string_view message, int field) {
  return std::string(FindField(message, field).content);
}

}  // namespace

Status Directory::Read(const Replicas::Members& servers, Crew& crew, const Patience& patience,
                       Wait wait) {
  std::vector<std::vector<std::string>> lists(servers.size());
  outcomes.resize(servers.size());
  BLOCKGEMM_TRY(crew.Run(servers.size(), patience, [&](size_t i, const Patience& own) {
    Replicas::Replica& server = *servers[i];
    const Patience brief = own.Within(server.suspect() ? kSuspectAnswerTime : kAnswerTime);
    Status status = server.AskForAll("ListModels", wait == Wait::kBriefly ? brief : own, lists[i]);
    if (status.code == Code::kAborted) return status;
    server.Note(status);
    if (status.code == Code::kDeadlineExceeded) status = Unavailable("it does not answer");
    outcomes[i] = {server.address(), std::move(status)};
    return own.CheckDeadline();
  }));
  for (size_t i = 0; i < servers.size(); ++i) {
    if (!outcomes[i].status.ok()) continue;
    for (const std::string& model : lists[i]) Add(servers[i]->address(), model);
  }
  return {};
}

void Directory::Add(const std::string& address, std::string_view model_info) {
  Model& model = models.emplace_back(Model{TextIn(model_info, kModelName)});
  std::set<std::string_view> missing;
  for (const Field& field : FieldsOf(model_info)) {
    if (field.number == kModelMissing) missing.insert(field.content);
    if (field.number != kModelWeights) continue;
    model.weights.push_back({TextIn(field.content, kWeightName),
                             TextIn(field.content, kWeightVersion),
                             TextIn(field.content, kWeightFingerprint),
                             FindField(field.content, kWeightElsewhere).integer != 0});
  }
  Versions versions;
  for (const ListedWeight& weight : model.weights) {
    auto& by_address = holders[weight.name];
    if (!weight.elsewhere && !missing.contains(weight.name)) by_address[address] = weight.version;
    versions[weight.name] = weight.version;
  }
  model.joined = JoinShards(versions);
  for (const auto& [name, version] : model.joined) {
    if (!versions.contains(name)) stack_versions[name].insert(version);
  }
}

std::vector<std::string> Directory::HoldersOf(const std::string& name,
                                              const std::string& version) const {
  std::vector<std::string> addresses;
  if (const auto found = holders.find(name); found != holders.end()) {
    for (const auto& [address, held] : found->second) {
      if (version.empty() || held == version) addresses.push_back(address);
    }
  }
  return addresses;
}

Status Directory::VersionOfStack(const std::string& name, std::string& version) const {
  const auto found = stack_versions.find(name);
  if (found == stack_versions.end()) return {};
  std::string lacking;
  for (const std::string& candidate : found->second) {
    const std::vector<Shard> shards = ShardsIn(candidate);
    const auto absent = std::ranges::find_if(shards, [&](const Shard& shard) {
      return HoldersOf(shard.NameIn(name), shard.version).empty();
    });
    if (absent != shards.end()) {
      lacking = absent->NameIn(name);
    } else if (!std::exchange(version, candidate).empty()) {
      return {Code::kFailedPrecondition,
              "the servers have two versions of \"" + name + "\"; repeat the update"};
    }
  }
  if (!version.empty()) return {};
  const std::string fault = "no server has \"" + lacking + "\"";
  const Status silence = Summarize(outcomes);
  if (silence.ok()) return {Code::kFailedPrecondition, fault + "; load the model again"};
  return {silence.code, fault + ", but " + silence.message};
}

Status Directory::CheckOneVersion(const ListedWeight& first, const ListedWeight& second) const {
  const Model* owner = nullptr;
  for (const Model& model : models) {
    const auto one = model.joined.find(first.name);
    const auto other = model.joined.find(second.name);
    if (one == model.joined.end() || other == model.joined.end()) continue;
    if (one->second == first.version && other->second == second.version) return {};
    owner = &model;
  }
  if (owner == nullptr) return {};
  return {Code::kFailedPrecondition,
          "the servers have two versions of the model \"" + owner->name + "\"; repeat the update"};
}

bool Directory::IsComplete(size_t copies) const {
  return std::ranges::all_of(outcomes, &Status::ok, &Outcome::status) &&
         std::ranges::all_of(holders,
                             [&](const auto& each) { return each.second.size() >= copies; });
}

}  // namespace blockgemm::core

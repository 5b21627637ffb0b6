#include "client/core/spread/placement.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "proto/wire/fields.h"

namespace blockgemm::core {
namespace {

constexpr int kInstanceId = 2;  // ServerInfo.
constexpr int kWeightBytes = 7;
constexpr int kLimits = 10;
constexpr int kMaxWeightBytes = 3;  // Limits.

// Ffn needs both of its weights on one server. So all shards of the same experts form a group that
// lies together, and so do whole weights whose names differ only in "gate_up" and "down".
std::string GroupOf(std::string name) {
  if (const size_t stack = StackOf(name).size(); stack < name.size()) return name.substr(stack);
  constexpr std::string_view kGateUp = "gate_up";
  const size_t at = name.rfind(kGateUp);
  return at == std::string::npos ? name : name.replace(at, kGateUp.size(), "down");
}

std::vector<ListedWeight> PiecesOf(const ListedWeight& weight) {
  std::vector<ListedWeight> pieces;
  for (const Shard& shard : ShardsIn(weight.version)) {
    pieces.push_back({shard.NameIn(weight.name), shard.version});
  }
  return pieces.empty() ? std::vector{weight} : pieces;
}

Status ReadAll(const Replicas::Members& servers, const Patience& patience, Directory::Wait wait,
               Directory& directory) {
  Crew crew;
  BLOCKGEMM_TRY(directory.Read(servers, crew, patience, wait));
  return Summarize(directory.outcomes);
}

}  // namespace

Status Placement::Open(Replicas& replicas, std::string model, const Patience& patience,
                       std::shared_ptr<Placement>& opened) {
  Replicas::Members servers;
  BLOCKGEMM_TRY(replicas.Resolve(patience, servers));
  const size_t copies = replicas.copies();
  if (copies > servers.size()) {
    return {Code::kInvalidArgument, "copies: is " + std::to_string(copies) + "; there are only " +
                                        std::to_string(servers.size()) + " servers"};
  }
  const std::shared_ptr<Placement> placement(new Placement(std::move(model), copies));
  BLOCKGEMM_TRY(ReadAll(servers, patience, Directory::Wait::kBriefly, placement->directory_));
  std::map<std::string, std::string> addresses;  // By instance.
  for (const auto& server : servers) {
    std::string info;
    BLOCKGEMM_TRY(server->Ask("GetServerInfo", {}, patience, info));
    // Its second commit would delete the share of its first.
    const auto [first, is_new] =
        addresses.emplace(FindField(info, kInstanceId).content, server->address());
    if (!is_new) {
      return {Code::kInvalidArgument,
              first->second + " and " + server->address() + " are one server; name it once"};
    }
    placement->rooms_[server->address()] = {
        static_cast<double>(FindField(info, kWeightBytes).integer),
        static_cast<double>(FindField(FindField(info, kLimits).content, kMaxWeightBytes).integer)};
  }
  for (const auto& [name, holders] : placement->directory_.holders) {
    for (const auto& [address, version] : holders) ++placement->groups_[GroupOf(name)][address];
  }
  opened = placement;
  return {};
}

Status Placement::Reread(Replicas& replicas, const Patience& patience) {
  Replicas::Members servers;
  BLOCKGEMM_TRY(replicas.Resolve(patience, servers));
  Directory fresh;
  // To give up now would lose all that has been staged.
  BLOCKGEMM_TRY(ReadAll(servers, patience, Directory::Wait::kPatiently, fresh));
  const std::lock_guard lock(mutex_);
  directory_ = std::move(fresh);
  return {};
}

template <typename Cost>
std::vector<std::string> Placement::Choose(const Piece& piece, Cost cost) {
  Counts& group = groups_[GroupOf(piece.name)];
  std::vector<std::string> servers;
  for (const auto& [address, room] : rooms_) servers.push_back(address);
  std::ranges::stable_sort(servers, {}, [&](const std::string& address) {
    return std::pair(-group[address], cost(address));
  });
  servers.resize(copies_);
  for (const std::string& address : servers) ++group[address];
  return servers;
}

// Not by size, so that separate updates give a layer's two stacks the same servers.
void Placement::PlaceShards(std::vector<Piece>& shards) {
  const auto shards_on = [&](const std::string& address) {
    return std::ranges::count_if(
        shards, [&](const Piece& shard) { return groups_[GroupOf(shard.name)][address] > 0; });
  };
  for (Piece& shard : shards) shard.servers = Choose(shard, shards_on);
}

std::vector<Piece> Placement::Place(const std::string& name, int64_t matrices, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const int64_t count = copies_ == rooms_.size() ? 1 : std::min(matrices, std::ssize(rooms_));
  std::vector<Piece> pieces;
  if (count <= 1) {
    Piece& whole = pieces.emplace_back(Piece{name, 0, matrices});
    whole.servers = Choose(whole, [&](const std::string& address) {
      return (rooms_[address].used + static_cast<double>(bytes)) / rooms_[address].limit;
    });
  } else {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = matrices * i / count;
      const Shard shard = {first, matrices * (i + 1) / count - first};
      pieces.push_back({shard.NameIn(name), shard.first, shard.count});
    }
    PlaceShards(pieces);
  }

  for (const Piece& piece : pieces) {
    const double share = count <= 1 ? 1 : static_cast<double>(piece.count) / matrices;
    const std::vector<std::string> holders = directory_.HoldersOf(piece.name, {});
    for (const std::string& address : piece.servers) {
      if (std::ranges::count(holders, address) == 0) rooms_[address].used += share * bytes;
    }
    placed_[piece.name] = piece.servers;
  }
  return pieces;
}

std::vector<std::string> Placement::ServersOf(const ListedWeight& piece) const {
  const auto placed = placed_.find(piece.name);
  return placed != placed_.end() ? placed->second : directory_.HoldersOf(piece.name, piece.version);
}

Status Placement::ListFor(const std::string& address, const std::vector<ListedWeight>& weights,
                          bool keep_others, std::vector<ListedWeight>& list) {
  const std::lock_guard lock(mutex_);
  std::set<std::string_view> names;
  for (const ListedWeight& weight : weights) {
    names.insert(weight.name);
    for (ListedWeight& piece : PiecesOf(weight)) {
      if (ServersOf(piece).empty()) {
        return {Code::kNotFound, "no server has \"" + piece.name + "\" in a model at that version"};
      }
      list.push_back(std::move(piece));
    }
  }
  Versions kept;
  for (const Directory::Model& model : directory_.models) {
    if (!keep_others || model.name != model_) continue;
    for (const ListedWeight& piece : model.weights) {
      if (names.contains(piece.name) || names.contains(StackOf(piece.name))) continue;
      const auto [known, is_new] = kept.emplace(piece.name, piece.version);
      if (is_new) list.push_back(piece);
      if (known->second == piece.version) continue;
      return {Code::kFailedPrecondition,
              "the servers differ on \"" + piece.name + "\", so it cannot be kept; upload it too"};
    }
  }
  for (ListedWeight& piece : list) {
    piece.elsewhere = std::ranges::count(ServersOf(piece), address) == 0;
  }
  return {};
}

}  // namespace blockgemm::core

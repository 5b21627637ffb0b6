// Which server has which weight, as the servers' lists of models said at one time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "client/core/replicas.h"
#include "client/core/spread/crew.h"
#include "client/core/spread/shards.h"

namespace blockgemm::core {

// ModelWeight of blockgemm.proto.
struct ListedWeight {
  std::string name;
  std::string version;
  std::string fingerprint;
  bool elsewhere = false;
};

struct Directory {
  // As one server has it.
  struct Model {
    std::string name;
    std::vector<ListedWeight> weights;
    Versions joined;
  };

  enum class Wait : uint8_t { kBriefly, kPatiently };

  // Asks every server. Those that do not answer are left out, and have a failure in `outcomes`.
  Status Read(const Replicas::Members& servers, Crew& crew, const Patience& patience,
              Wait wait = Wait::kBriefly);

  // Their addresses. An empty version stands for any.
  std::vector<std::string> HoldersOf(const std::string& name, const std::string& version) const;
  // The version of a spread stack, or nothing for any other name. Fails unless the servers have all
  // the shards of exactly one version.
  Status VersionOfStack(const std::string& name, std::string& version) const;
  // Fails if a model has both stacks, but no server lists these two versions of them together.
  Status CheckOneVersion(const ListedWeight& first, const ListedWeight& second) const;
  // Whether every server answered, and every weight has so many holders.
  bool IsComplete(size_t copies) const;

  std::vector<Outcome> outcomes;
  std::vector<Model> models;
  // By the name of each weight or shard that any model lists, and then by address: the version.
  std::map<std::string, std::map<std::string, std::string>> holders;
  std::map<std::string, std::set<std::string>> stack_versions;

 private:
  void Add(const std::string& address, std::string_view model_info);
};

}  // namespace blockgemm::core

// Which servers get each weight of a model's update.
//
// A stack is cut into as many shards as there are servers. Any other weight goes whole to the
// servers that are least full. Both stay where they are if they can, so that loading again moves
// only what was lost.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "client/core/spread/directory.h"

namespace blockgemm::core {

// A whole weight or a shard, and its servers' addresses.
struct Piece {
  std::string name;
  int64_t first = 0;  // Of the weight's matrices.
  int64_t count = 0;
  std::vector<std::string> servers;
};

// Thread-safe.
class Placement {
 public:
  // Every server must answer.
  static Status Open(Replicas& replicas, std::string model, const Patience& patience,
                     std::shared_ptr<Placement>& opened);

  // `bytes` need only be roughly what all the matrices take on a device.
  std::vector<Piece> Place(const std::string& name, int64_t matrices, int64_t bytes);

  // Reads again what the servers have, since other updates may have been committed meanwhile.
  Status Reread(Replicas& replicas, const Patience& patience);

  // What one server is to commit. A weight that was not placed stays where it is, and so do the
  // model's others with `keep_others`.
  Status ListFor(const std::string& address, const std::vector<ListedWeight>& weights,
                 bool keep_others, std::vector<ListedWeight>& list);

 private:
  struct Room {
    double used = 0;
    double limit = 0;
  };
  using Counts = std::map<std::string, int>;  // By address.

  Placement(std::string model, size_t copies) : model_(std::move(model)), copies_(copies) {}

  void PlaceShards(std::vector<Piece>& shards);
  // Those that have most of the piece's group, and among equals those that cost least.
  template <typename Cost>
  std::vector<std::string> Choose(const Piece& piece, Cost cost);
  std::vector<std::string> ServersOf(const ListedWeight& piece) const;

  const std::string model_;
  const size_t copies_;
  Directory directory_;
  std::mutex mutex_;
  std::map<std::string, Room> rooms_;
  std::map<std::string, Counts> groups_;  // How many pieces of each lie on each server.
  std::map<std::string, std::vector<std::string>> placed_;
};

}  // namespace blockgemm::core

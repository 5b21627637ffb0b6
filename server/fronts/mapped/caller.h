// The server's half of one mapped caller's connection (proto/wire/mapping.h).
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "base/mapping.h"
#include "proto/wire/mapping.h"
#include "server/engine/engine.h"
#include "server/fronts/mapped/tally_reader.h"

namespace blockgemm::server {

// Holds the weights that its caller has mapped: the ledger counts them, and no upload gets their
// memory, even after their names are gone.
class MappedCaller {
 public:
  // Welcomes a connection that has shown a ticket.
  static absl::StatusOr<std::unique_ptr<MappedCaller>> Welcome(FileDescriptor socket,
                                                               Engine& engine, Metrics& metrics);

  int socket() const { return socket_.get(); }
  // Takes one request. False once the caller has hung up.
  bool Serve();
  // May run beside Serve.
  int64_t CollectCalls() { return reader_.Collect(); }

 private:
  MappedCaller(FileDescriptor socket, Engine& engine, Metrics& metrics, Mapping tally)
      : socket_(std::move(socket)),
        engine_(engine),
        tally_(std::move(tally)),
        reader_(*reinterpret_cast<Tally*>(tally_.bytes().data()), metrics) {}

  absl::Status Offer(const mapping::Request& request);

  const FileDescriptor socket_;
  Engine& engine_;
  const Mapping tally_;
  TallyReader reader_;
  std::map<uint64_t, Lease> leases_;
  uint64_t last_lease_ = 0;
  int64_t sent_revision_ = -1;  // Of the tuning table.
};

}  // namespace blockgemm::server

// A whole server on one back end.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "proto/messages.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/options.h"
#include "server/rpc/front.h"
#include "server/shm/front.h"

namespace blockgemm::server {

class Server {
 public:
  // Returns a server that is answering.
  static absl::StatusOr<std::unique_ptr<Server>> Start(std::unique_ptr<Backend> backend,
                                                       Options options);
  // Cancels what Drain has not seen to its end.
  ~Server();

  // Fails health checks, refuses new calls and uploads, and waits for the calls already accepted.
  // Returns whether they finished within the grace period.
  bool Drain();

  const std::vector<std::string>& addresses() const { return rpc_->addresses(); }
  const std::string& metrics_address() const { return metrics_address_; }
  // What went less than well at the start.
  const std::vector<std::string>& warnings() const { return warnings_; }
  Engine& engine() { return engine_; }

 private:
  Server(std::unique_ptr<Backend> backend, Options options);

  absl::Status ServeMetrics();
  ServerInfo Info();

  const Options options_;
  const std::string instance_id_;
  const std::unique_ptr<Backend> backend_;
  Metrics metrics_;
  Engine engine_;
  std::unique_ptr<ShmFront> shm_;
  std::unique_ptr<RpcFront> rpc_;
  std::string metrics_address_;
  std::vector<std::string> warnings_;
};

}  // namespace blockgemm::server

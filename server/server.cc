#include "server/server.h"

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "kernels/formats/names.h"
#include "kernels/status.h"
#include "server/random.h"

namespace blockgemm::server {

Server::Server(std::unique_ptr<Backend> backend, Options options)
    : options_(std::move(options)),
      instance_id_(absl::BytesToHexString(RandomBytes(8))),
      backend_(std::move(backend)),
      metrics_(options_.max_metric_shapes),
      engine_(*backend_, metrics_, options_) {}

Server::~Server() { metrics_.StopServing(); }

absl::StatusOr<std::unique_ptr<Server>> Server::Start(std::unique_ptr<Backend> backend,
                                                      Options options) {
  std::unique_ptr<Server> server(new Server(std::move(backend), std::move(options)));
  Server& self = *server;
  BLOCKGEMM_ASSIGN_OR_RETURN(self.warnings_, self.engine_.planner().LoadTuning());
  if (self.options_.shm) {
    BLOCKGEMM_ASSIGN_OR_RETURN(self.shm_,
                               ShmFront::Start(self.engine_, self.metrics_, self.options_));
  }
  if (!self.options_.metrics_listen.empty()) BLOCKGEMM_RETURN_IF_ERROR(self.ServeMetrics());
  BLOCKGEMM_ASSIGN_OR_RETURN(
      self.rpc_, RpcFront::Start({self.options_, self.engine_, self.metrics_, self.shm_.get(),
                                  [&self] { return self.Info(); }}));
  return server;
}

absl::Status Server::ServeMetrics() {
  const Registry& registry = engine_.registry();
  metrics_.Watch("blockgemm_weights", "Weights that have a name.",
                 [&registry] { return registry.size(); });
  metrics_.Watch("blockgemm_weight_bytes", "Device memory held or reserved for weights.",
                 [&registry] { return registry.weight_bytes().used(); });
  metrics_.Watch("blockgemm_upload_bytes", "Host memory reserved by uploads in progress.",
                 [&registry] { return registry.upload_bytes().used(); });
  metrics_.Watch("blockgemm_in_flight_calls", "Calls accepted whose replies have yet to leave.",
                 [this] { return engine_.in_flight().entries(); });
  metrics_.Watch("blockgemm_in_flight_bytes", "Operands and results of the calls in flight.",
                 [this] { return engine_.in_flight().used(); });
  metrics_.Watch("blockgemm_queued_calls", "Calls waiting for the device.",
                 [this] { return engine_.scheduler().queued(); });
  metrics_.Watch("blockgemm_shm_regions", "Shared-memory regions that exist.",
                 [this] { return shm_ == nullptr ? 0 : shm_->regions().used(); });
  BLOCKGEMM_ASSIGN_OR_RETURN(const int port, metrics_.Serve(options_.metrics_listen));
  metrics_address_ = WithPort(options_.metrics_listen, port);
  return absl::OkStatus();
}

bool Server::Drain() {
  rpc_->FailHealthChecks();
  engine_.registry().Close();
  engine_.in_flight().Close();
  return engine_.in_flight().AwaitEmpty(absl::Now() + options_.grace_period);
}

ServerInfo Server::Info() {
  const Registry& registry = engine_.registry();
  const DeviceInfo& device = backend_->device();
  return {.build = BuildName(),
          .instance_id = instance_id_,
          .device = device.id,
          .device_model = device.model,
          .formats = {kFormats.begin(), kFormats.end()},
          .device_memory_bytes = device.memory_bytes,
          .weight_bytes = registry.weight_bytes().used(),
          .weight_count = registry.size(),
          .shared_memory = options_.shm,
          .limits = {.max_message_bytes = options_.max_message_bytes,
                     .max_in_flight_bytes = options_.max_in_flight_bytes,
                     .max_weight_bytes = registry.weight_bytes().limit(),
                     .max_upload_bytes = registry.upload_bytes().limit(),
                     .max_rpcs = options_.max_rpcs,
                     .stream_depth = options_.stream_depth,
                     .max_merge = options_.max_merge,
                     .max_m = kMaxM,
                     .max_n = kMaxN,
                     .max_k = kMaxK,
                     .max_l = kMaxMatrices,
                     .max_shm_regions = options_.max_shm_regions,
                     .shm_region_bytes = options_.shm_region_bytes,
                     .max_metric_shapes = options_.max_metric_shapes,
                     .max_top_k = kMaxTopK}};
}

}  // namespace blockgemm::server

#include "client/cpp/connection.h"

#include <chrono>

#include "grpcpp/create_channel.h"

namespace blockgemm {
namespace {

// How long calls keep to gRPC after the server had no region to give.
constexpr std::chrono::seconds kRegionRetryInterval(1);

std::shared_ptr<grpc::Channel> OpenChannel(const Endpoint& endpoint, const ClientOptions& options,
                                           const Credentials& credentials, bool is_replica) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // Otherwise all clients of a process share one socket, and small calls queue behind uploads.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // The retry filter keeps a copy of what is sent.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // http_proxy would capture even loopback.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // By default the wait for a restarted server grows to two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  if (is_replica) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10'000);
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 5'000);
    arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    // Despite its name, the time that an attempt to connect may take.
    arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5'000);
  }
  const bool named = options.tls && !options.tls->server_name.empty();
  const std::string& authority = named ? options.tls->server_name : endpoint.authority;
  if (!authority.empty()) arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, authority);
  return grpc::CreateCustomChannel(endpoint.address, credentials.channel(), arguments);
}

}  // namespace

Connection::Connection(const Endpoint& endpoint, const ClientOptions& options,
                       const Credentials& credentials, bool is_replica)
    : address_(endpoint.address),
      options_(options),
      credentials_(credentials),
      channel_(OpenChannel(endpoint, options, credentials, is_replica)),
      stub_(channel_),
      calls_(channel_, credentials),
      uploads_(OpenChannel(endpoint, options, credentials, is_replica), credentials) {}

absl::StatusOr<std::string> Connection::Tune(
    const v1::TuneRequest& request, const std::function<void(const TuneProgress&)>& on_progress) {
  grpc::ClientContext context;
  const auto reader = stub_.Tune(credentials_.Sign(context), request);
  TuneProgress progress;
  for (v1::TuneResponse response; reader->Read(&response);) {
    progress = Decode(response);
    if (on_progress) on_progress(progress);
  }
  BLOCKGEMM_RETURN_IF_ERROR(FromGrpc(reader->Finish()));
  return progress.best;
}

absl::StatusOr<std::unique_ptr<Region>> Connection::OpenRegion(int64_t input_bytes) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto offer,
                             Ask(&Stub::OpenSharedMemory, v1::OpenSharedMemoryRequest()));
  return Region::Open(offer.socket(), offer.ticket(), input_bytes);
}

std::unique_ptr<Region> Connection::BorrowRegion() {
  {
    const absl::MutexLock lock(&mutex_);
    if (!idle_regions_.empty()) {
      std::unique_ptr<Region> region = std::move(idle_regions_.back());
      idle_regions_.pop_back();
      return region;
    }
    if (RegionChannel::Clock::now() < next_open_) return nullptr;
  }
  if (auto region = OpenRegion(0); region.ok()) return *std::move(region);
  const absl::MutexLock lock(&mutex_);
  next_open_ = RegionChannel::Clock::now() + kRegionRetryInterval;
  return nullptr;
}

void Connection::ReturnRegion(std::unique_ptr<Region> region) {
  const absl::MutexLock lock(&mutex_);
  if (region->state() == RegionChannel::State::kIdle) {
    idle_regions_.push_back(std::move(region));
  } else if (region->state() == RegionChannel::State::kServerGone) {
    idle_regions_.clear();
  }
}

}  // namespace blockgemm

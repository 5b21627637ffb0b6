#include "client/cpp/client.h"

#include <chrono>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "blockgemm/v1/blockgemm.grpc.pb.h"
#include "client/cpp/rpc.h"
#include "client/cpp/shared_region.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "kernels/status.h"
#include "proto/convert.h"
#include "proto/framing.h"

namespace blockgemm {
namespace {

using Stub = v1::BlockGemm::Stub;

// How long calls keep to gRPC after the server had no region to give.
constexpr std::chrono::seconds kRegionRetryInterval(1);

std::shared_ptr<grpc::Channel> OpenChannel(std::string_view address) {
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
  return grpc::CreateCustomChannel(std::string(address), grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

struct Client::Connection {
  Connection(std::string_view address, const ClientOptions& options)
      : options(options),
        channel(OpenChannel(address)),
        stub(channel),
        calls(channel),
        uploads(OpenChannel(address)) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    grpc::ClientContext context;
    SetTimeout(context, options.timeout);
    Response response;
    BLOCKGEMM_RETURN_IF_ERROR(FromGrpc((stub.*method)(&context, request, &response)));
    return response;
  }

  absl::StatusOr<std::unique_ptr<Region>> OpenRegion(int64_t input_bytes) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto offer,
                               Call(&Stub::OpenSharedMemory, v1::OpenSharedMemoryRequest()));
    return Region::Open(offer.socket(), offer.ticket(), input_bytes);
  }

  // Null if none can be had now.
  std::unique_ptr<Region> BorrowRegion() {
    {
      const absl::MutexLock lock(&mutex);
      if (!idle_regions.empty()) {
        std::unique_ptr<Region> region = std::move(idle_regions.back());
        idle_regions.pop_back();
        return region;
      }
      if (RegionChannel::Clock::now() < next_open) return nullptr;
    }
    if (auto region = OpenRegion(0); region.ok()) return *std::move(region);
    const absl::MutexLock lock(&mutex);
    next_open = RegionChannel::Clock::now() + kRegionRetryInterval;
    return nullptr;
  }

  // A region whose call is still running is closed, and the server frees it when that is over.
  void ReturnRegion(std::unique_ptr<Region> region) {
    const absl::MutexLock lock(&mutex);
    if (region->state() == RegionChannel::State::kIdle) {
      idle_regions.push_back(std::move(region));
    } else if (region->state() == RegionChannel::State::kServerGone) {
      idle_regions.clear();
    }
  }

  const ClientOptions options;
  const std::shared_ptr<grpc::Channel> channel;
  Stub stub;
  const TensorRpcs calls;
  const TensorRpcs uploads;  // On a socket of their own, which opens at the first upload.

  absl::Mutex mutex;
  std::vector<std::unique_ptr<Region>> idle_regions ABSL_GUARDED_BY(mutex);
  RegionChannel::Clock::time_point next_open ABSL_GUARDED_BY(mutex);
};

Client::Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  if (address.empty()) {
    return absl::InvalidArgumentError("address: is empty; it must be HOST:PORT or unix:PATH");
  }
  auto connection = std::make_shared<Connection>(address, options);
  if (options.shm) {
    BLOCKGEMM_ASSIGN_OR_RETURN(auto region, connection->OpenRegion(0));
    connection->ReturnRegion(std::move(region));
  }
  return Client(std::move(connection));
}

absl::StatusOr<WeightInfo> Client::Upload(const UploadRequest& request) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto uploader, BeginUpload(request));
  return uploader->Finish();
}

absl::StatusOr<std::unique_ptr<Uploader>> Client::BeginUpload(const UploadRequest& request) const {
  return connection_->uploads.BeginUpload(request);
}

absl::StatusOr<WeightInfo> Client::Get(std::string_view name) const {
  v1::GetWeightsRequest request;
  request.set_name(std::string(name));
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::GetWeights, request));
  return Decode(response);
}

absl::StatusOr<std::vector<WeightInfo>> Client::List(std::string_view prefix) const {
  std::vector<WeightInfo> weights;
  v1::ListWeightsRequest request;
  request.set_prefix(std::string(prefix));
  do {
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto page, connection_->Call(&Stub::ListWeights, request));
    for (const v1::WeightInfo& info : page.weights()) {
      BLOCKGEMM_ASSIGN_OR_RETURN(weights.emplace_back(), Decode(info));
    }
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return weights;
}

absl::Status Client::Delete(std::string_view name) const {
  v1::DeleteWeightsRequest request;
  request.set_name(std::string(name));
  return connection_->Call(&Stub::DeleteWeights, request).status();
}

absl::StatusOr<GemmResult> Client::Gemm(const GemmRequest& request,
                                        const CallOptions& options) const {
  std::unique_ptr<Region> region = connection_->options.shm ? connection_->BorrowRegion() : nullptr;
  if (region != nullptr) {
    absl::StatusOr<GemmResult> result = region->Gemm(request, {.timeout = options.timeout});
    if (result.ok()) result = MoveOutput(*std::move(result), options.out);
    connection_->ReturnRegion(std::move(region));
    if (!absl::IsResourceExhausted(result.status())) return result;
  }
  return connection_->calls.Gemm(request, options);
}

std::unique_ptr<GemmStream> Client::OpenStream() const { return connection_->calls.OpenStream(); }

absl::StatusOr<std::unique_ptr<SharedRegion>> Client::OpenRegion(int64_t input_bytes) const {
  return connection_->OpenRegion(input_bytes);
}

absl::StatusOr<TacticList> Client::ListTactics(const TacticQuery& query) const {
  v1::ListTacticsRequest request;
  Encode(query, *request.mutable_problem());
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::ListTactics, request));
  return Decode(response);
}

absl::StatusOr<std::string> Client::Tune(
    const TacticQuery& query, bool keep,
    const std::function<void(const TuneProgress&)>& on_progress) const {
  v1::TuneRequest request;
  Encode(query, *request.mutable_problem());
  request.set_keep(keep);
  grpc::ClientContext context;
  const auto reader = connection_->stub.Tune(&context, request);
  TuneProgress progress;
  for (v1::TuneResponse response; reader->Read(&response);) {
    progress = Decode(response);
    if (on_progress) on_progress(progress);
  }
  BLOCKGEMM_RETURN_IF_ERROR(FromGrpc(reader->Finish()));
  return progress.best;
}

absl::StatusOr<ServerInfo> Client::Info() const {
  BLOCKGEMM_ASSIGN_OR_RETURN(const auto response,
                             connection_->Call(&Stub::GetServerInfo, v1::GetServerInfoRequest()));
  return Decode(response);
}

}  // namespace blockgemm

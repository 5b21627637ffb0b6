#include "server/rpc/service.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "grpcpp/impl/rpc_service_method.h"
#include "grpcpp/support/method_handler.h"
#include "kernels/errors.h"
#include "kernels/status.h"
#include "proto/convert.h"
#include "server/engine/tuner.h"

namespace blockgemm::server {
namespace {

namespace internal = grpc::internal;
using internal::RpcMethod;

constexpr int32_t kMaxPageSize = 1000;
// Keeps a page within the 4 MiB that a client takes by default.
constexpr size_t kMaxPageBytes = size_t{2} << 20;

// gRPC's handler for each list of parameters, as generated code would choose it.
template <typename... Arguments>
struct Kind;
template <typename Request, typename Response>
struct Kind<const Request, Response> {
  static constexpr RpcMethod::RpcType kType = RpcMethod::NORMAL_RPC;
  using Handler = internal::RpcMethodHandler<Service, Request, Response>;
};
template <typename Request, typename Response>
struct Kind<grpc::ServerReader<Request>, Response> {
  static constexpr RpcMethod::RpcType kType = RpcMethod::CLIENT_STREAMING;
  using Handler = internal::ClientStreamingHandler<Service, Request, Response>;
};
template <typename Request, typename Response>
struct Kind<const Request, grpc::ServerWriter<Response>> {
  static constexpr RpcMethod::RpcType kType = RpcMethod::SERVER_STREAMING;
  using Handler = internal::ServerStreamingHandler<Service, Request, Response>;
};
template <typename Request, typename Response>
struct Kind<grpc::ServerReaderWriter<Response, Request>> {
  static constexpr RpcMethod::RpcType kType = RpcMethod::BIDI_STREAMING;
  using Handler = internal::BidiStreamingHandler<Service, Request, Response>;
};

template <typename Plain, typename Wire>
absl::Status Reply(const absl::StatusOr<Plain>& result, Wire& response) {
  if (result.ok()) Encode(*result, response);
  return result.status();
}

absl::StatusOr<Registry::Pending> ReadHeader(Registry& registry,
                                             grpc::ServerReader<grpc::ByteBuffer>& reader) {
  grpc::ByteBuffer wire;
  v1::UploadWeightsRequest message;
  Payload unused;
  if (reader.Read(&wire)) BLOCKGEMM_RETURN_IF_ERROR(Split(wire, kChunkData, message, unused));
  if (!message.has_header()) return Invalid("an upload must start with its header");
  BLOCKGEMM_ASSIGN_OR_RETURN(const UploadRequest request, Decode(message.header()));
  return registry.Begin(request);
}

absl::Status TakeChunk(grpc::ByteBuffer& wire, Upload& upload) {
  v1::UploadWeightsRequest message;
  Payload data;
  BLOCKGEMM_RETURN_IF_ERROR(Split(wire, kChunkData, message, data));
  if (!message.has_chunk()) return Invalid("only chunks may follow an upload's header");
  BLOCKGEMM_ASSIGN_OR_RETURN(const UploadPart part, Decode(message.chunk().part()));
  BLOCKGEMM_ASSIGN_OR_RETURN(uint8_t * place, upload.Claim(part, message.chunk().offset(),
                                                           static_cast<int64_t>(data.size)));
  data.CopyTo(place);
  return absl::OkStatus();
}

}  // namespace

Service::Method::Method(const std::string& name, Metrics& metrics)
    : path(MethodPath(name)), outcomes(metrics.Rpcs(name)) {}

template <typename Owner, typename... Arguments>
void Service::Add(const std::string& name, Owner& owner,
                  absl::Status (Owner::*handler)(Context&, Arguments&...)) {
  Method& method = methods_.emplace_back(name, parts_.metrics);
  const auto gate = [&method, &owner, handler](Service* service, Context* context,
                                               Arguments*... arguments) {
    const absl::StatusOr<Ledger::Entry> slot = service->rpcs_.Reserve("another RPC", 1);
    const absl::Status status =
        slot.ok() ? (owner.*handler)(*context, *arguments...) : slot.status();
    method.outcomes.Count(status.code());
    return ToGrpc(status);
  };
  using ThisKind = Kind<Arguments...>;
  AddMethod(new internal::RpcServiceMethod(method.path.c_str(), ThisKind::kType,
                                           new typename ThisKind::Handler(gate, this)));
}

Service::Service(RpcFront::Parts parts, Staging& staging)
    : parts_(std::move(parts)),
      registry_(parts_.engine.registry()),
      calls_(parts_.engine, staging, parts_.metrics, parts_.options),
      rpcs_("max_rpcs", parts_.options.max_rpcs, absl::StatusCode::kUnavailable) {
  Add("UploadWeights", *this, &Service::UploadWeights);
  Add("GetWeights", *this, &Service::GetWeights);
  Add("ListWeights", *this, &Service::ListWeights);
  Add("DeleteWeights", *this, &Service::DeleteWeights);
  Add("Gemm", calls_, &CallHandlers::Gemm);
  Add("Ffn", *this, &Service::Ffn);
  Add("GemmStream", calls_, &CallHandlers::GemmStream);
  Add("ListTactics", *this, &Service::ListTactics);
  Add("Tune", *this, &Service::Tune);
  Add("GetServerInfo", *this, &Service::GetServerInfo);
  Add("OpenSharedMemory", *this, &Service::OpenSharedMemory);
}

absl::Status Service::UploadWeights(Context& context, grpc::ServerReader<grpc::ByteBuffer>& reader,
                                    v1::WeightInfo& response) {
  BLOCKGEMM_ASSIGN_OR_RETURN(Registry::Pending pending, ReadHeader(registry_, reader));
  for (grpc::ByteBuffer wire; reader.Read(&wire);) {
    BLOCKGEMM_RETURN_IF_ERROR(TakeChunk(wire, pending.upload));
  }
  return Reply(registry_.Commit(std::move(pending), [&context] { return context.IsCancelled(); }),
               response);
}

absl::Status Service::GetWeights(Context& /*context*/, const v1::GetWeightsRequest& request,
                                 v1::WeightInfo& response) {
  return Reply(registry_.Get(request.name()), response);
}

absl::Status Service::ListWeights(Context& /*context*/, const v1::ListWeightsRequest& request,
                                  v1::ListWeightsResponse& response) {
  const int32_t asked = request.page_size();
  if (asked < 0) return Invalid("page_size: is %d; it must not be negative", asked);
  const int32_t size = asked == 0 ? kMaxPageSize : std::min(asked, kMaxPageSize);
  size_t bytes = 0;
  for (const WeightInfo& info : registry_.List(request.prefix(), request.page_token(), size + 1)) {
    if (response.weights_size() == size || bytes > kMaxPageBytes) {
      response.set_next_page_token(response.weights().rbegin()->name());
      break;
    }
    v1::WeightInfo& entry = *response.add_weights();
    Encode(info, entry);
    bytes += entry.ByteSizeLong();
  }
  return absl::OkStatus();
}

absl::Status Service::DeleteWeights(Context& /*context*/, const v1::DeleteWeightsRequest& request,
                                    v1::DeleteWeightsResponse& /*response*/) {
  return registry_.Delete(request.name());
}

absl::Status Service::Ffn(Context& /*context*/, const v1::FfnRequest& /*request*/,
                          v1::FfnResponse& /*response*/) {
  return absl::UnimplementedError("this server has no Ffn; use two Gemm calls");
}

absl::Status Service::ListTactics(Context& /*context*/, const v1::ListTacticsRequest& request,
                                  v1::ListTacticsResponse& response) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const TacticQuery query, Decode(request.problem()));
  return Reply(server::ListTactics(parts_.engine, query), response);
}

absl::Status Service::Tune(Context& /*context*/, const v1::TuneRequest& request,
                           grpc::ServerWriter<v1::TuneResponse>& writer) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const TacticQuery query, Decode(request.problem()));
  return server::Tune(parts_.engine, query, request.keep(), [&writer](const TuneProgress& step) {
    v1::TuneResponse response;
    Encode(step, response);
    return writer.Write(response);
  });
}

absl::Status Service::GetServerInfo(Context& /*context*/,
                                    const v1::GetServerInfoRequest& /*request*/,
                                    v1::ServerInfo& response) {
  Encode(parts_.info(), response);
  return absl::OkStatus();
}

absl::Status Service::OpenSharedMemory(Context& /*context*/,
                                       const v1::OpenSharedMemoryRequest& /*request*/,
                                       v1::OpenSharedMemoryResponse& response) {
  if (parts_.shm == nullptr) {
    return absl::FailedPreconditionError("shared memory is off; start the server with --shm");
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(std::string ticket, parts_.shm->Open());
  response.set_socket(parts_.shm->socket_name());
  response.set_ticket(std::move(ticket));
  return absl::OkStatus();
}

}  // namespace blockgemm::server

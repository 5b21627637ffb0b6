#include "server/fronts/rpc/service.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/errors.h"
#include "base/status.h"
#include "proto/wire/convert.h"
#include "proto/wire/framing.h"
#include "server/engine/tuner.h"
#include "server/fronts/mapped/front.h"
#include "server/fronts/rpc/weights/local_uploads.h"
#include "server/fronts/rpc/weights/models.h"
#include "server/fronts/rpc/weights/uploads.h"

namespace blockgemm::server {
namespace {

constexpr int32_t kMaxPageSize = 1000;
// Keeps a page within the 4 MiB that a client takes by default.
constexpr size_t kMaxPageBytes = size_t{2} << 20;

template <typename Plain, typename Wire>
absl::Status Reply(const absl::StatusOr<Plain>& result, Wire& response) {
  if (result.ok()) Encode(*result, response);
  return result.status();
}

// Gives `response` a page of weights, each of which `describe` fills in.
template <typename Request, typename Response, typename Describe>
absl::Status FillPage(const Registry& registry, const Request& request, Response& response,
                      Describe describe) {
  const int32_t asked = request.page_size();
  if (asked < 0) return Invalid("page_size: is %d; it must not be negative", asked);
  const int32_t size = asked == 0 ? kMaxPageSize : std::min(asked, kMaxPageSize);
  size_t bytes = 0;
  for (const WeightInfo& info : registry.List(request.prefix(), request.page_token(), size + 1)) {
    if (response.weights_size() == size || bytes > kMaxPageBytes) {
      response.set_next_page_token(response.weights().rbegin()->name());
      break;
    }
    auto& entry = *response.add_weights();
    describe(info, entry);
    bytes += entry.ByteSizeLong();
  }
  return absl::OkStatus();
}

}  // namespace

template <typename Request, typename Response>
MakeHandler Service::Unary(absl::Status (Service::*handler)(const Request&, Response&)) {
  return OneRequest(workers_, [this, handler](Rpc& rpc, grpc::ByteBuffer& wire) -> absl::Status {
    Request request;
    BLOCKGEMM_RETURN_IF_ERROR(ParseSmall(wire, request));
    Response response;
    BLOCKGEMM_RETURN_IF_ERROR((this->*handler)(request, response));
    rpc.Reply(Join(response));
    return absl::OkStatus();
  });
}

Service::Service(RpcFront::Parts parts, Gate& gate)
    : parts_(std::move(parts)), registry_(parts_.engine.registry()) {
  const auto add = [&gate](const char* name, Role least_role, MakeHandler handler) {
    gate.Add(MethodPath(name), least_role, std::move(handler));
  };
  add("UploadWeights", Role::kOwner,
      UploadMethod(registry_, parts_.metrics, workers_, committers_));
  add("UploadLocally", Role::kOwner,
      LocalUploadMethod(registry_, parts_.metrics, workers_, committers_));
  add("DeleteWeights", Role::kOwner, Unary(&Service::DeleteWeights));
  add("GetWeights", Role::kCompute, Unary(&Service::GetWeights));
  add("ListWeights", Role::kCompute, Unary(&Service::ListWeights));
  add("UpdateModel", Role::kOwner, UpdateModelMethod(registry_, workers_, committers_));
  add("DeleteModel", Role::kOwner, Unary(&Service::DeleteModel));
  add("HoldModel", Role::kCompute, HoldModelMethod(registry_.catalog(), workers_));
  add("GetModel", Role::kCompute, Unary(&Service::GetModel));
  add("ListModels", Role::kCompute, ListModelsMethod(registry_.catalog(), workers_));
  add("ListTactics", Role::kCompute, Unary(&Service::ListTactics));
  add("Tune", Role::kCompute, OneRequest(tuners_, std::bind_front(&Service::Tune, this)));
  add("GetServerInfo", Role::kCompute, Unary(&Service::GetServerInfo));
  add("ListUsage", Role::kCompute, Unary(&Service::ListUsage));
  add("OpenSharedMemory", Role::kCompute, Unary(&Service::OpenSharedMemory));
  // A GPU lets whoever maps a weight write to it.
  add("OpenMapping", Role::kOwner, Unary(&Service::OpenMapping));
}

absl::Status Service::GetWeights(const v1::GetWeightsRequest& request, v1::WeightInfo& response) {
  return Reply(registry_.Get(request.name()), response);
}

absl::Status Service::ListWeights(const v1::ListWeightsRequest& request,
                                  v1::ListWeightsResponse& response) {
  return FillPage(registry_, request, response,
                  [](const WeightInfo& info, v1::WeightInfo& entry) { Encode(info, entry); });
}

absl::Status Service::DeleteWeights(const v1::DeleteWeightsRequest& request,
                                    v1::DeleteWeightsResponse& /*response*/) {
  return registry_.Delete(request.name());
}

absl::Status Service::GetModel(const v1::GetModelRequest& request, v1::ModelInfo& response) {
  return Reply(registry_.catalog().GetModel(request.name()), response);
}

absl::Status Service::DeleteModel(const v1::DeleteModelRequest& request,
                                  v1::DeleteModelResponse& /*response*/) {
  return registry_.DeleteModel(request.name());
}

absl::Status Service::ListTactics(const v1::ListTacticsRequest& request,
                                  v1::ListTacticsResponse& response) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const TacticQuery query, Decode(request.problem()));
  return Reply(server::ListTactics(parts_.engine, query), response);
}

absl::Status Service::Tune(Rpc& rpc, grpc::ByteBuffer& wire) {
  v1::TuneRequest request;
  BLOCKGEMM_RETURN_IF_ERROR(ParseSmall(wire, request));
  // A kept choice may change the bits that other callers get, and a described weight takes as
  // much of the device's memory as an upload.
  if (request.keep() || request.problem().has_shape()) {
    BLOCKGEMM_RETURN_IF_ERROR(rpc.Require(Role::kOwner));
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const TacticQuery query, Decode(request.problem()));
  const auto report = [&](const TuneProgress& step) {
    v1::TuneResponse response;
    Encode(step, response);
    rpc.Write(Join(response));
    return !rpc.cancelled();
  };
  const auto abandoned = [&rpc] { return rpc.cancelled(); };
  rpc.Finish(server::Tune(parts_.engine, query, request.keep(), report, abandoned));
  return absl::OkStatus();
}

absl::Status Service::GetServerInfo(const v1::GetServerInfoRequest& /*request*/,
                                    v1::ServerInfo& response) {
  Encode(parts_.info(), response);
  return absl::OkStatus();
}

absl::Status Service::ListUsage(const v1::ListUsageRequest& request,
                                v1::ListUsageResponse& response) {
  if (parts_.mapped != nullptr && request.prefix().empty() && request.page_token().empty()) {
    parts_.mapped->Collect();
    for (const Usage& usage : parts_.metrics.MappedUsage()) {
      Encode(usage, *response.add_mapped_shapes());
    }
  }
  for (const double bound : UsageMeter::LatencyBounds()) response.add_latency_bounds_seconds(bound);
  response.set_now_seconds(UnixSecondsNow());
  return FillPage(registry_, request, response, [this](const WeightInfo& info, v1::Usage& entry) {
    const absl::StatusOr<WeightHandle> stored =
        registry_.Find(info.name);  // It may be gone by now.
    Encode(stored.ok() ? (*stored)->meter->Read(info.name) : Usage{.name = info.name}, entry);
  });
}

absl::Status Service::OpenSharedMemory(const v1::OpenSharedMemoryRequest& request,
                                       v1::OpenSharedMemoryResponse& response) {
  if (parts_.shm == nullptr) {
    return absl::FailedPreconditionError("shared memory is off; start the server with --shm");
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(ShmFront::Ticket ticket, parts_.shm->Open(request.data_bytes()));
  response.set_socket(parts_.shm->socket_name());
  response.set_ticket(std::move(ticket.secret));
  response.set_data_bytes(ticket.data_bytes);
  return absl::OkStatus();
}

absl::Status Service::OpenMapping(const v1::OpenMappingRequest& /*request*/,
                                  v1::OpenMappingResponse& response) {
  if (parts_.mapped == nullptr) {
    return absl::FailedPreconditionError("sharing is off; start the server with --share-weights");
  }
  response.set_socket(parts_.mapped->socket_name());
  response.set_ticket(parts_.mapped->Open());
  return absl::OkStatus();
}

}  // namespace blockgemm::server

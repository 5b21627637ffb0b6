// The BlockGemm service. It lists its methods itself, in place of the generated class, so that some
// can take raw buffers and all pass through one gate.
#pragma once

#include <deque>
#include <string>

#include "grpcpp/impl/service_type.h"
#include "server/rpc/calls.h"
#include "server/rpc/front.h"
#include "server/rpc/staging.h"
#include "server/weights/ledger.h"

namespace blockgemm::server {

class Service final : public grpc::Service {
 public:
  Service(RpcFront::Parts parts, Staging& staging);

 private:
  using Context = grpc::ServerContext;

  struct Method {
    Method(const std::string& name, Metrics& metrics);
    std::string path;
    CodeCounter outcomes;
  };

  // `handler` is a member of `owner`. Its parameters say what kind of RPC it serves.
  template <typename Owner, typename... Arguments>
  void Add(const std::string& name, Owner& owner,
           absl::Status (Owner::*handler)(Context&, Arguments&...));

  absl::Status UploadWeights(Context& context, grpc::ServerReader<grpc::ByteBuffer>& reader,
                             v1::WeightInfo& response);
  absl::Status GetWeights(Context& context, const v1::GetWeightsRequest& request,
                          v1::WeightInfo& response);
  absl::Status ListWeights(Context& context, const v1::ListWeightsRequest& request,
                           v1::ListWeightsResponse& response);
  absl::Status DeleteWeights(Context& context, const v1::DeleteWeightsRequest& request,
                             v1::DeleteWeightsResponse& response);
  absl::Status Ffn(Context& context, const v1::FfnRequest& request, v1::FfnResponse& response);
  absl::Status ListTactics(Context& context, const v1::ListTacticsRequest& request,
                           v1::ListTacticsResponse& response);
  absl::Status Tune(Context& context, const v1::TuneRequest& request,
                    grpc::ServerWriter<v1::TuneResponse>& writer);
  absl::Status GetServerInfo(Context& context, const v1::GetServerInfoRequest& request,
                             v1::ServerInfo& response);
  absl::Status OpenSharedMemory(Context& context, const v1::OpenSharedMemoryRequest& request,
                                v1::OpenSharedMemoryResponse& response);

  const RpcFront::Parts parts_;
  Registry& registry_;
  CallHandlers calls_;
  Ledger rpcs_;
  std::deque<Method> methods_;
};

}  // namespace blockgemm::server

// Gemm and GemmStream. Their messages are raw buffers, so that X is copied once and Y never.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/convert.h"
#include "proto/framing.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/options.h"
#include "server/rpc/staging.h"

namespace blockgemm::server {

class CallHandlers {
 public:
  using Stream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  CallHandlers(Engine& engine, Staging& staging, Metrics& metrics, const Options& options);

  absl::Status Gemm(grpc::ServerContext& context, const grpc::ByteBuffer& request,
                    grpc::ByteBuffer& reply);
  absl::Status GemmStream(grpc::ServerContext& context, Stream& stream);

 private:
  class Pipeline;

  // An admitted call with all that it borrows.
  struct Accepted {
    StackMessage<v1::GemmStreamRequest> message;
    Staging::Block x;
    std::unique_ptr<Call> call;
  };

  absl::Status Accept(grpc::ServerContext& context, Clock::time_point arrival, const Payload& x,
                      Accepted& accepted);
  // Fills `response` but for Y's bytes, which it returns.
  absl::StatusOr<grpc::Slice> Run(Call& call, v1::GemmResponse& response);

  Engine& engine_;
  Staging& staging_;
  const Options& options_;
  CodeCounter unary_calls_;
  CodeCounter stream_calls_;
};

}  // namespace blockgemm::server

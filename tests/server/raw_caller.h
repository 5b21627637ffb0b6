// RPCs as bytes, past any client.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/sync_stream.h"

namespace blockgemm::test {

inline constexpr const char* kHealthCheck = "/grpc.health.v1.Health/Check";
inline constexpr const char* kServing = "\x08\x01";
inline constexpr const char* kNotServing = "\x08\x02";
inline constexpr std::array kReflection = {
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"};

grpc::ByteBuffer Buffer(const std::string& bytes);
std::string Flatten(const grpc::ByteBuffer& buffer);

class RawCaller {
 public:
  using Stream = grpc::ClientReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  // Its connection is its own, and takes in little more than it reads.
  explicit RawCaller(const std::string& address,
                     const std::shared_ptr<grpc::ChannelCredentials>& credentials =
                         grpc::InsecureChannelCredentials());

  // Whatever the kind of RPC.
  std::unique_ptr<Stream> Open(const std::string& path, grpc::ClientContext& context) const;
  // One message each way. `authorization` is the header's value, if not empty.
  absl::StatusOr<std::string> operator()(const std::string& path, const std::string& request = "",
                                         const std::string& authorization = "") const;

  const std::shared_ptr<grpc::Channel> channel;
};

}  // namespace blockgemm::test

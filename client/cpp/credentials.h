// TLS and the bearer token, checked and loaded once. Private to the library.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"
#include "grpcpp/client_context.h"
#include "grpcpp/security/credentials.h"

namespace blockgemm {

class Credentials {
 public:
  static absl::StatusOr<Credentials> Load(const ClientOptions& options);

  const std::shared_ptr<grpc::ChannelCredentials>& channel() const { return channel_; }
  // Adds the token, and returns `context`. gRPC's own call credentials would insist on TLS, which
  // a Unix socket or a service mesh does without.
  grpc::ClientContext* Sign(grpc::ClientContext& context) const;

 private:
  std::shared_ptr<grpc::ChannelCredentials> channel_;
  std::string authorization_;
};

}  // namespace blockgemm

#include "server/rpc/front.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <chrono>
#include <string_view>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "kernels/errors.h"
#include "kernels/status.h"
#include "proto/region.h"
#include "server/rpc/service.h"
#include "server/rpc/staging.h"

namespace blockgemm::server {
namespace {

constexpr std::string_view kUnixPrefix = "unix:";
// Time for the last replies to leave before open streams are cut.
constexpr std::chrono::milliseconds kLinger(250);
// gRPC ends a thread that finds this many others waiting, and starts one when none is. With its
// default of 2, concurrent unary calls keep doing both.
constexpr int kMaxPollers = 16;

// gRPC takes a port for granted, and removes a Unix socket that is in its way even if it is in use.
absl::Status CheckAddress(const std::string& address) {
  if (!address.starts_with(kUnixPrefix)) {
    const size_t colon = address.rfind(':');
    uint32_t port = 0;
    if (colon != std::string::npos && colon > 0 &&
        absl::SimpleAtoi(address.substr(colon + 1), &port) && port <= UINT16_MAX) {
      return absl::OkStatus();
    }
    return Invalid("--listen: is \"%s\"; it must be HOST:PORT or unix:PATH", address);
  }
  sockaddr_un path = {.sun_family = AF_UNIX};
  address.copy(path.sun_path, sizeof(path.sun_path) - 1, kUnixPrefix.size());
  const FileDescriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&path), sizeof(path)) != 0) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(absl::StrCat("cannot listen on ", address, ": it is in use"));
}

void ApplyLimits(const Options& options, grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(options.max_message_bytes));
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kMaxPollers);
  // The service refuses RPCs past max_rpcs by itself; this caps the threads that do the refusing.
  grpc::ResourceQuota quota;
  quota.SetMaxThreads(static_cast<int>(2 * options.max_rpcs) + 4 * kMaxPollers);
  builder.SetResourceQuota(quota);
}

class Front final : public RpcFront {
 public:
  Front(Parts parts, std::unique_ptr<Staging> staging)
      : staging_(std::move(staging)), service_(std::move(parts), *staging_) {}

  ~Front() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now() + kLinger);
  }

  absl::Status Listen(const Options& options) {
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    ApplyLimits(options, builder);
    builder.RegisterService(&service_);
    addresses_ = options.listen;
    std::vector<int> ports(addresses_.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      BLOCKGEMM_RETURN_IF_ERROR(CheckAddress(addresses_[i]));
      builder.AddListeningPort(addresses_[i], grpc::InsecureServerCredentials(), &ports[i]);
    }
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen on ",
                                                 absl::StrJoin(addresses_, " and "),
                                                 ": in use, or no address of this host"));
    }
    for (size_t i = 0; i < ports.size(); ++i) {
      if (!addresses_[i].starts_with(kUnixPrefix))
        addresses_[i] = WithPort(addresses_[i], ports[i]);
    }
    server_->GetHealthCheckService()->SetServingStatus("blockgemm.v1.BlockGemm", true);
    return absl::OkStatus();
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }
  void FailHealthChecks() override { server_->GetHealthCheckService()->Shutdown(); }

 private:
  const std::unique_ptr<Staging> staging_;
  Service service_;
  std::vector<std::string> addresses_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::string WithPort(const std::string& address, int port) {
  return absl::StrCat(address.substr(0, address.rfind(':') + 1), port);
}

absl::StatusOr<std::unique_ptr<RpcFront>> RpcFront::Start(Parts parts) {
  const Options& options = parts.options;
  BLOCKGEMM_ASSIGN_OR_RETURN(auto staging,
                             Staging::Create(parts.engine.backend(), options.staging_bytes));
  auto front = std::make_unique<Front>(std::move(parts), std::move(staging));
  BLOCKGEMM_RETURN_IF_ERROR(front->Listen(options));
  return front;
}

}  // namespace blockgemm::server

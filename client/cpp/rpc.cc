#include "client/cpp/rpc.h"

#include <array>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "client/core/stream.h"
#include "client/cpp/calls.h"
#include "client/cpp/local_upload.h"
#include "client/cpp/replicas.h"
#include "proto/wire/convert.h"
#include "proto/wire/fields.h"

namespace blockgemm {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr std::array kChunkPath = {int{v1::UploadWeightsRequest::kChunkFieldNumber},
                                   int{v1::UploadChunk::kDataFieldNumber}};

class Stream final : public GemmStream {
 public:
  explicit Stream(std::shared_ptr<Replicas> replicas)
      : replicas_(std::move(replicas)), stream_(replicas_->core().only()) {
    opened_ = FromCore(replicas_->core().CheckProcess());
    if (opened_.ok()) opened_ = FromCore(stream_.Open({}));
    if (!opened_.ok()) outcome_ = opened_;
  }

  absl::StatusOr<uint64_t> Send(const GemmRequest& request, const CallOptions& options) override {
    return Write(request, options);
  }

  absl::StatusOr<uint64_t> SendFfn(const FfnRequest& request, const CallOptions& options) override {
    return Write(request, options);
  }

  void CloseSend() override {
    if (!std::exchange(closed_, true) && opened_.ok()) stream_.CloseSend();
  }

  std::optional<Reply> Receive() override {
    if (outcome_) return std::nullopt;
    std::optional<core::Reply> reply;
    const core::Status status = stream_.Receive(reply, {});
    if (!reply) {
      outcome_ = FromCore(status);
      return std::nullopt;
    }
    const uint64_t id = reply->id();
    const std::optional<Sent> sent = TakeSent(id);
    const absl::Status failure =
        sent ? FromCore(reply->error()) : absl::InternalError("a reply came for no call in flight");
    if (!failure.ok()) return Reply{id, failure, failure};
    switch (sent->kind) {
      case Kind::kGemm:
        return Reply{.id = id, .result = ResultOf<GemmRequest>(*std::move(reply), sent->out)};
      case Kind::kFfn:
        return Reply{.id = id, .ffn_result = ResultOf<FfnRequest>(*std::move(reply), sent->out)};
    }
    return std::nullopt;
  }

  absl::Status Finish() override {
    CloseSend();
    while (Receive()) continue;
    return outcome_.value_or(absl::OkStatus());
  }

 private:
  struct Sent {
    Kind kind;
    MutableBytes out;
  };

  template <typename Request>
  absl::StatusOr<uint64_t> Write(const Request& request, const CallOptions& options) {
    if (closed_) return absl::FailedPreconditionError("the stream is closed for sending");
    BLOCKGEMM_RETURN_IF_ERROR(opened_);
    const uint64_t id = stream_.next_id();
    {
      const absl::MutexLock lock(&mutex_);
      sent_[id] = {CallKind<Request>::kKind, options.out};
    }
    BLOCKGEMM_RETURN_IF_ERROR(FromCore(stream_.Send(
        EncodedCall(request).get(), OutputOf(options.out), PatienceFor(options.timeout))));
    return id;
  }

  std::optional<Sent> TakeSent(uint64_t id) {
    const absl::MutexLock lock(&mutex_);
    const auto node = sent_.extract(id);
    return node.empty() ? std::nullopt : std::optional(node.mapped());
  }

  const std::shared_ptr<Replicas> replicas_;
  core::Stream stream_;
  absl::Status opened_;
  bool closed_ = false;
  std::optional<absl::Status> outcome_;
  absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, Sent> sent_ ABSL_GUARDED_BY(mutex_);
};

class ChunkedUploader final : public Uploader {
 public:
  ChunkedUploader(std::shared_ptr<Replicas> replicas, core::Rpc rpc)
      : replicas_(std::move(replicas)), rpc_(std::move(rpc)) {}

  absl::Status Send(const std::string& head, Bytes data) {
    if (!outcome_ && !rpc_->ended()) {
      const std::array pieces = {core::AsBytes(head), core::Bytes(data.data(), data.size())};
      BLOCKGEMM_RETURN_IF_ERROR(FromCore(rpc_->Send(pieces, /*last=*/false, {})));
      // A refusal should stop the upload now, not when the window has filled.
      rpc_->Tend();
      if (!rpc_->ended()) return absl::OkStatus();
    }
    BLOCKGEMM_RETURN_IF_ERROR(Finish().status());
    return absl::FailedPreconditionError("the upload has finished");
  }

  absl::Status Write(UploadPart part, int64_t offset, Bytes data) override {
    v1::UploadWeightsRequest message;
    message.mutable_chunk()->set_part(Encode(part));
    for (size_t sent = 0; sent < data.size(); sent += kChunkBytes) {
      message.mutable_chunk()->set_offset(offset + static_cast<int64_t>(sent));
      const Bytes chunk = data.subspan(sent, kChunkBytes);
      BLOCKGEMM_RETURN_IF_ERROR(
          Send(MakeRoomAtEnd(message.SerializeAsString(), kChunkPath, chunk.size()), chunk));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<WeightInfo> Finish() override {
    if (!outcome_) {
      outcome_ = AwaitInfo();
      rpc_.reset();
    }
    return *outcome_;
  }

 private:
  absl::StatusOr<WeightInfo> AwaitInfo() {
    rpc_->CloseSend();
    std::string bytes;
    std::optional<core::Reply> reply;
    do {
      BLOCKGEMM_RETURN_IF_ERROR(FromCore(rpc_->Receive(reply, {})));
      if (reply) bytes = reply->message;
    } while (reply);
    v1::WeightInfo info;
    BLOCKGEMM_RETURN_IF_ERROR(Parse(bytes, info));
    return Decode(info);
  }

  const std::shared_ptr<Replicas> replicas_;
  core::Rpc rpc_;
  std::optional<absl::StatusOr<WeightInfo>> outcome_;
};

absl::StatusOr<std::unique_ptr<Uploader>> BeginChunks(std::shared_ptr<Replicas> replicas,
                                                      core::Server& server,
                                                      const UploadRequest& request) {
  core::Rpc rpc;
  BLOCKGEMM_RETURN_IF_ERROR(FromCore(server.Start("UploadWeights", {}, rpc)));
  auto uploader = std::make_unique<ChunkedUploader>(std::move(replicas), std::move(rpc));
  v1::UploadWeightsRequest message;
  Encode(request, *message.mutable_header());
  BLOCKGEMM_RETURN_IF_ERROR(uploader->Send(message.SerializeAsString(), {}));
  return uploader;
}

}  // namespace

std::unique_ptr<GemmStream> OpenStreamTo(std::shared_ptr<Replicas> replicas) {
  return std::make_unique<Stream>(std::move(replicas));
}

absl::StatusOr<std::unique_ptr<Uploader>> BeginUploadTo(std::shared_ptr<Replicas> replicas,
                                                        core::Server& server,
                                                        const UploadRequest& request) {
  BLOCKGEMM_ASSIGN_OR_RETURN(auto uploader, replicas->local_uploads()->Begin(server, request));
  if (uploader == nullptr) {
    BLOCKGEMM_ASSIGN_OR_RETURN(uploader, BeginChunks(std::move(replicas), server, request));
  }
  const std::array<Bytes, 3> parts = PartsOf(request);
  for (size_t i = 0; i < parts.size(); ++i) {
    BLOCKGEMM_RETURN_IF_ERROR(uploader->Write(static_cast<UploadPart>(i), 0, parts[i]));
  }
  return uploader;
}

absl::StatusOr<std::string> TuneOn(core::Server& server, const TacticQuery& query, bool keep,
                                   const std::function<void(const TuneProgress&)>& on_progress) {
  v1::TuneRequest request;
  Encode(query, *request.mutable_problem());
  request.set_keep(keep);
  const std::string bytes = request.SerializeAsString();
  core::Rpc rpc;
  BLOCKGEMM_RETURN_IF_ERROR(FromCore(server.Start("Tune", {}, rpc)));
  BLOCKGEMM_RETURN_IF_ERROR(
      FromCore(rpc->Send(std::array{core::AsBytes(bytes)}, /*last=*/true, {})));
  for (TuneProgress progress;;) {
    std::optional<core::Reply> reply;
    BLOCKGEMM_RETURN_IF_ERROR(FromCore(rpc->Receive(reply, {})));
    if (!reply) return progress.best;
    v1::TuneResponse response;
    BLOCKGEMM_RETURN_IF_ERROR(Parse(reply->message, response));
    progress = Decode(response);
    if (on_progress) on_progress(progress);
  }
}

}  // namespace blockgemm

#include "client/cpp/rpc.h"

#include <array>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "client/cpp/output.h"
#include "grpcpp/impl/client_unary_call.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "grpcpp/support/sync_stream.h"
#include "kernels/status.h"
#include "proto/convert.h"
#include "proto/framing.h"

namespace blockgemm {
namespace {

namespace internal = grpc::internal;
using grpc::ByteBuffer;
using internal::RpcMethod;

constexpr size_t kChunkBytes = size_t{1} << 20;
// Protobuf's own limit, less room for the small fields.
constexpr size_t kMaxOperandBytes = (size_t{1} << 31) - (size_t{1} << 20);

// gRPC may hold a message after its call has timed out, so it never borrows a caller's memory.
grpc::Slice Copy(Bytes bytes) { return {bytes.data(), bytes.size()}; }

// Encodes all but a dense X, which it returns.
absl::StatusOr<grpc::Slice> EncodeCall(GemmRequest request, v1::GemmRequest& out) {
  size_t bytes = 0;
  ForEachOperand(request, [&bytes](Bytes operand) { bytes += operand.size(); });
  if (bytes > kMaxOperandBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the operands take %d bytes; no message can hold over %d", bytes, kMaxOperandBytes));
  }
  auto* dense = std::get_if<Tensor>(&request.x);
  const Bytes x = dense == nullptr ? Bytes() : std::exchange(dense->data, Bytes());
  Encode(request, out);
  return Copy(x);
}

absl::StatusOr<GemmResult> WithOutput(absl::StatusOr<GemmResult> result, const Payload& y,
                                      MutableBytes out) {
  if (!result.ok()) return result;
  BLOCKGEMM_ASSIGN_OR_RETURN(uint8_t * place, PlaceOutput(y.size, out, *result));
  y.CopyTo(place);
  return result;
}

class Stream final : public GemmStream {
 public:
  Stream(grpc::Channel& channel, const RpcMethod& method)
      : stream_(internal::ClientReaderWriterFactory<ByteBuffer, ByteBuffer>::Create(
            &channel, method, &context_)) {}

  ~Stream() override {
    if (!status_) context_.TryCancel();
    Finish().IgnoreError();
  }

  absl::StatusOr<uint64_t> Send(const GemmRequest& request, const CallOptions& options) override {
    if (closed_) return absl::FailedPreconditionError("the stream is closed for sending");
    StackMessage<v1::GemmStreamRequest> message;
    BLOCKGEMM_ASSIGN_OR_RETURN(grpc::Slice x, EncodeCall(request, *message->mutable_gemm()));
    const uint64_t id = next_id_++;
    message->set_id(id);
    EncodeTimeout(options.timeout, *message);
    if (!options.out.empty()) {
      const absl::MutexLock lock(&mutex_);
      outputs_[id] = options.out;
    }
    if (stream_->Write(Join(*message, kStreamX, std::move(x)))) return id;
    return absl::UnavailableError("the stream has ended");
  }

  void CloseSend() override {
    if (!std::exchange(closed_, true)) stream_->WritesDone();
  }

  std::optional<Reply> Receive() override {
    ByteBuffer wire;
    if (status_ || !stream_->Read(&wire)) return std::nullopt;
    StackMessage<v1::GemmStreamResponse> message;
    Payload y;
    const absl::Status parsed = Split(wire, kStreamY, *message, y);
    const MutableBytes out = TakeOutput(message->id());
    return Reply{message->id(), parsed.ok() ? WithOutput(Decode(*message), y, out) : parsed};
  }

  absl::Status Finish() override {
    if (!status_) {
      CloseSend();
      for (ByteBuffer unread; stream_->Read(&unread);) unread.Clear();
      status_ = FromGrpc(stream_->Finish());
    }
    return *status_;
  }

 private:
  MutableBytes TakeOutput(uint64_t id) {
    const absl::MutexLock lock(&mutex_);
    const auto node = outputs_.extract(id);
    return node.empty() ? MutableBytes() : node.mapped();
  }

  grpc::ClientContext context_;
  const std::unique_ptr<grpc::ClientReaderWriter<ByteBuffer, ByteBuffer>> stream_;
  uint64_t next_id_ = 0;
  bool closed_ = false;
  std::optional<absl::Status> status_;
  absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, MutableBytes> outputs_ ABSL_GUARDED_BY(mutex_);
};

class ChunkedUploader final : public Uploader {
 public:
  ChunkedUploader(grpc::Channel& channel, const RpcMethod& method)
      : writer_(internal::ClientWriterFactory<ByteBuffer>::Create(&channel, method, &context_,
                                                                  &response_)) {}

  ~ChunkedUploader() override {
    if (status_) return;
    context_.TryCancel();
    (void)writer_->Finish();
  }

  absl::Status Send(const v1::UploadWeightsRequest& message, Bytes data) {
    if (!status_ && writer_->Write(Join(message, kChunkData, Copy(data)))) return absl::OkStatus();
    BLOCKGEMM_RETURN_IF_ERROR(End());
    return absl::FailedPreconditionError("the upload has finished");
  }

  absl::Status Write(UploadPart part, int64_t offset, Bytes data) override {
    v1::UploadWeightsRequest message;
    message.mutable_chunk()->set_part(Encode(part));
    for (size_t sent = 0; sent < data.size(); sent += kChunkBytes) {
      message.mutable_chunk()->set_offset(offset + static_cast<int64_t>(sent));
      BLOCKGEMM_RETURN_IF_ERROR(Send(message, data.subspan(sent, kChunkBytes)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<WeightInfo> Finish() override {
    if (!status_) writer_->WritesDone();
    BLOCKGEMM_RETURN_IF_ERROR(End());
    return Decode(response_);
  }

 private:
  absl::Status End() {
    if (!status_) status_ = FromGrpc(writer_->Finish());
    return *status_;
  }

  grpc::ClientContext context_;
  v1::WeightInfo response_;
  const std::unique_ptr<grpc::ClientWriter<ByteBuffer>> writer_;
  std::optional<absl::Status> status_;
};

}  // namespace

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout) {
  if (timeout == absl::InfiniteDuration()) return;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
}

TensorRpcs::TensorRpcs(std::shared_ptr<grpc::Channel> channel)
    : channel_(std::move(channel)),
      gemm_("/blockgemm.v1.BlockGemm/Gemm", RpcMethod::NORMAL_RPC, channel_),
      stream_("/blockgemm.v1.BlockGemm/GemmStream", RpcMethod::BIDI_STREAMING, channel_),
      upload_("/blockgemm.v1.BlockGemm/UploadWeights", RpcMethod::CLIENT_STREAMING, channel_) {}

absl::StatusOr<GemmResult> TensorRpcs::Gemm(const GemmRequest& request,
                                            const CallOptions& options) const {
  StackMessage<v1::GemmRequest> message;
  BLOCKGEMM_ASSIGN_OR_RETURN(grpc::Slice x, EncodeCall(request, *message));
  grpc::ClientContext context;
  SetTimeout(context, options.timeout);
  ByteBuffer wire;
  BLOCKGEMM_RETURN_IF_ERROR(FromGrpc(internal::BlockingUnaryCall(
      channel_.get(), gemm_, &context, Join(*message, kUnaryX, std::move(x)), &wire)));
  StackMessage<v1::GemmResponse> response;
  Payload y;
  BLOCKGEMM_RETURN_IF_ERROR(Split(wire, kUnaryY, *response, y));
  return WithOutput(Decode(*response), y, options.out);
}

std::unique_ptr<GemmStream> TensorRpcs::OpenStream() const {
  return std::make_unique<Stream>(*channel_, stream_);
}

absl::StatusOr<std::unique_ptr<Uploader>> TensorRpcs::BeginUpload(
    const UploadRequest& request) const {
  auto uploader = std::make_unique<ChunkedUploader>(*channel_, upload_);
  v1::UploadWeightsRequest message;
  Encode(request, *message.mutable_header());
  BLOCKGEMM_RETURN_IF_ERROR(uploader->Send(message, {}));
  const std::array<Bytes, 3> parts = PartsOf(request);
  for (size_t i = 0; i < parts.size(); ++i) {
    BLOCKGEMM_RETURN_IF_ERROR(uploader->Write(static_cast<UploadPart>(i), 0, parts[i]));
  }
  return uploader;
}

}  // namespace blockgemm

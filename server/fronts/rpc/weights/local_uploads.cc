#include "server/fronts/rpc/weights/local_uploads.h"

#include <sys/socket.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "base/allocation.h"
#include "base/errors.h"
#include "base/status.h"
#include "base/unix_socket.h"
#include "proto/wire/convert.h"
#include "proto/wire/framing.h"
#include "proto/wire/local_upload.h"

namespace blockgemm::server {
namespace {

// It reads a request only when the last reply has left, so one step is in progress at a time. No
// step waits for the caller's socket.
class LocalUploadHandler final : public Rpc::Handler {
 public:
  LocalUploadHandler(Rpc& rpc, Registry& registry, Metrics& metrics, Workers& workers,
                     Workers& committers)
      : rpc_(rpc),
        registry_(registry),
        metrics_(metrics),
        workers_(workers),
        committers_(committers) {}

  void OnStart() override { rpc_.Read(Rpc::Wait::kLimited); }

  void OnMessage(grpc::ByteBuffer& message) override {
    wire_.Swap(&message);
    Run(workers_, &LocalUploadHandler::Step);
  }

  void OnSent(int64_t /*note*/) override {
    rpc_.Read(pending_ ? Rpc::Wait::kLimited : Rpc::Wait::kUnlimited);
  }

  void OnEnd() override {
    workers_.Run(rpc_, [this] {
      Release();
      rpc_.Finish(rpc_.cancelled() ? absl::CancelledError() : absl::OkStatus());
      return absl::OkStatus();
    });
  }

 private:
  // The memory is free before the client hears of a failure.
  void Run(Workers& workers, absl::Status (LocalUploadHandler::*step)()) {
    workers.Run(rpc_, [this, step] {
      absl::Status status = OrUnavailable([&] { return (this->*step)(); });
      if (!status.ok()) Release();
      return status;
    });
  }

  absl::Status Step() {
    v1::UploadLocallyRequest request;
    BLOCKGEMM_RETURN_IF_ERROR(ParseSmall(wire_, request));
    if (request.step_case() == request.kOpen && !socket_.valid()) return Open(request.open());
    if (request.has_header() && socket_.valid() && !pending_) return Begin(request.header());
    if (request.has_written() && pending_) return Claim(request.written());
    return Invalid("step: send one open, and then for each weight a header and what is written");
  }

  absl::Status Open(std::string_view ticket) {
    if (ticket.size() != kUploadTicketBytes) {
      return Invalid("open: has %d bytes; it must have %d", ticket.size(), kUploadTicketBytes);
    }
    FileDescriptor caller(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const AbstractAddress address(UploadSocketOf(ticket));
    const std::string_view secret = UploadSecretOf(ticket);
    if (connect(caller.get(), address.get(), address.size()) != 0 ||
        send(caller.get(), secret.data(), secret.size(), MSG_NOSIGNAL) < 0) {
      return Decline();
    }
    socket_ = std::move(caller);
    return Reply({});
  }

  absl::Status Begin(const v1::UploadHeader& header) {
    BLOCKGEMM_ASSIGN_OR_RETURN(const UploadRequest request, Decode(header));
    if (!std::ranges::all_of(PartsOf(request), &Bytes::empty)) {
      return Invalid("header: has bytes in its tensors, which must all go through the memory");
    }
    absl::StatusOr<Registry::Pending> pending = registry_.Begin(request, memory_);
    if (absl::IsUnimplemented(pending.status())) return Decline();
    BLOCKGEMM_ASSIGN_OR_RETURN(pending_, std::move(pending));

    v1::UploadLocallyResponse response;
    for (const Bytes part : pending_->upload.parts()) {
      v1::RegionSpan& span = *response.add_parts();
      span.set_offset(part.data() - memory_->bytes().data());
      span.set_size(std::ssize(part));
    }
    if (const FileDescriptor file = memory_->TakeNewDescriptor(); file.valid()) {
      if (!SendDescriptor(socket_.get(), file.get())) return Decline();
      response.set_new_memory_bytes(std::ssize(memory_->bytes()));
    }
    return Reply(response);
  }

  absl::Status Claim(const v1::WrittenChunks& written) {
    for (const v1::WrittenChunks::Chunk& chunk : written.chunks()) {
      BLOCKGEMM_ASSIGN_OR_RETURN(const UploadPart part, Decode(chunk.part()));
      if (chunk.size() < 0) return Invalid("size: is %d; it must not be negative", chunk.size());
      BLOCKGEMM_RETURN_IF_ERROR(
          pending_->upload.Claim(part, chunk.offset(), chunk.size()).status());
      metrics_.CountBytes(chunk.size(), 0);
    }
    if (!written.last()) return Reply({});
    Run(committers_, &LocalUploadHandler::Commit);
    return absl::OkStatus();
  }

  absl::Status Commit() {
    BLOCKGEMM_ASSIGN_OR_RETURN(
        const WeightInfo info,
        registry_.Commit(*std::exchange(pending_, {}), [this] { return rpc_.cancelled(); }));
    if (!registry_.HasRoomToSpare()) Release();
    v1::UploadLocallyResponse response;
    Encode(info, *response.mutable_weight());
    return Reply(response);
  }

  absl::Status Decline() {
    Release();
    v1::UploadLocallyResponse response;
    response.set_declined(true);
    return Reply(response);
  }

  absl::Status Reply(const v1::UploadLocallyResponse& response) {
    rpc_.Write(Join(response));
    return absl::OkStatus();
  }

  void Release() {
    pending_.reset();
    memory_->Release();
  }

  Rpc& rpc_;
  Registry& registry_;
  Metrics& metrics_;
  Workers& workers_;
  Workers& committers_;
  grpc::ByteBuffer wire_;
  FileDescriptor socket_;
  // Fresh pages cost more than the copy into them, so one upload's memory serves the next.
  const std::shared_ptr<UploadMemory> memory_ =
      std::make_shared<UploadMemory>(UploadMemory::Kind::kShared);
  std::optional<Registry::Pending> pending_;
};

}  // namespace

MakeHandler LocalUploadMethod(Registry& registry, Metrics& metrics, Workers& workers,
                              Workers& committers) {
  return [&](Rpc& rpc) {
    return std::make_unique<LocalUploadHandler>(rpc, registry, metrics, workers, committers);
  };
}

}  // namespace blockgemm::server

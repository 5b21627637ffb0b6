#include "client/cpp/local_upload.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <optional>
#include <utility>

#include "absl/time/clock.h"
#include "base/descriptor.h"
#include "base/random.h"
#include "base/status.h"
#include "base/unix_socket.h"
#include "client/core/dialogue.h"
#include "client/cpp/replicas.h"
#include "proto/wire/convert.h"
#include "proto/wire/local_upload.h"

namespace blockgemm {
namespace {

using Response = v1::UploadLocallyResponse;

constexpr double kLeastValues = 1 << 22;
constexpr absl::Duration kClosingTime = absl::Seconds(5);
// The server takes an upload that stays silent for stalled.
constexpr absl::Duration kLongestSilence = absl::Milliseconds(200);
constexpr int kMostChunksInMessage = 512;

bool IsWorthSharing(const UploadRequest& request) {
  const auto* dense = std::get_if<DenseWeight>(&request.weight);
  double values = 1;
  for (const int64_t extent :
       dense ? dense->values.shape : std::get<QuantizedTensor>(request.weight).shape) {
    values *= static_cast<double>(extent);
  }
  // Writing past a limit on the size of files would end the process.
  rlimit limit = {};
  return values >= kLeastValues && getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
         limit.rlim_cur == RLIM_INFINITY;
}

// Anyone on the host may connect, so this passes over those who lack the secret.
FileDescriptor AcceptServer(int listener, std::string_view secret) {
  while (true) {
    FileDescriptor peer(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    std::string shown(secret.size(), '\0');
    if (!peer.valid() || (recv(peer.get(), shown.data(), shown.size(), 0) > 0 && shown == secret)) {
      return peer;
    }
  }
}

absl::Status Declined() { return absl::UnimplementedError("uploads cannot share memory"); }

}  // namespace

// One stream. UNIMPLEMENTED means that it cannot be used, whichever side is the cause.
class LocalUploads::Channel {
 public:
  ~Channel() {
    if (sound_) static_cast<void>(dialogue_.Close(PatienceFor(kClosingTime)));
  }

  absl::Status Open(core::Server& server) {
    const std::string ticket = RandomBytes(kUploadTicketBytes);
    const AbstractAddress address(UploadSocketOf(ticket));
    const FileDescriptor listener(
        socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (bind(listener.get(), address.get(), address.size()) != 0 ||
        listen(listener.get(), SOMAXCONN) != 0) {
      return Declined();
    }
    BLOCKGEMM_RETURN_IF_ERROR(FromCore(dialogue_.Open(server, "UploadLocally", {})));
    v1::UploadLocallyRequest request;
    request.set_open(ticket);
    BLOCKGEMM_RETURN_IF_ERROR(Ask(request).status());
    socket_ = AcceptServer(listener.get(), UploadSecretOf(ticket));
    return socket_.valid() ? absl::OkStatus() : Declined();
  }

  absl::Status Begin(const UploadRequest& upload) {
    v1::UploadLocallyRequest request;
    Encode(upload, *request.mutable_header());
    BLOCKGEMM_ASSIGN_OR_RETURN(offer_, Ask(request));
    if (offer_.new_memory_bytes() != 0) memory_ = ReceiveDescriptor(socket_.get());
    return memory_.valid() && offer_.parts_size() == 3 ? absl::OkStatus() : Declined();
  }

  // Bytes that do not fit their part are left out, and the server says so when it hears of them.
  // Unlike a mapping, pwrite keeps the pages out of this process's resident size.
  absl::Status Write(UploadPart part, int64_t offset, Bytes data) const {
    const v1::RegionSpan& place = offer_.parts(static_cast<int>(part));
    if (offset < 0 || offset > place.size() - std::ssize(data)) return absl::OkStatus();
    for (offset += place.offset(); !data.empty();) {
      const ssize_t written =
          TEMP_FAILURE_RETRY(pwrite(memory_.get(), data.data(), data.size(), offset));
      if (written < 0) return absl::ErrnoToStatus(errno, "cannot write to the server's memory");
      data.remove_prefix(written);
      offset += written;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Response> Ask(const v1::UploadLocallyRequest& request) {
    std::string bytes;
    const core::Status status = dialogue_.Ask(request.SerializeAsString(), {}, bytes);
    sound_ = status.ok();
    BLOCKGEMM_RETURN_IF_ERROR(FromCore(status));
    Response response;
    BLOCKGEMM_RETURN_IF_ERROR(Parse(bytes, response));
    if (response.declined()) return Declined();
    return response;
  }

 private:
  core::Dialogue dialogue_;
  bool sound_ = false;
  FileDescriptor socket_;
  FileDescriptor memory_;
  Response offer_;
};

class LocalUploads::ChannelUploader final : public Uploader {
 public:
  ChannelUploader(std::shared_ptr<LocalUploads> owner, std::string address,
                  std::unique_ptr<Channel> channel)
      : owner_(std::move(owner)), address_(std::move(address)), channel_(std::move(channel)) {}

  absl::Status Write(UploadPart part, int64_t offset, Bytes data) override {
    constexpr size_t kChunkBytes = size_t{16} << 20;
    if (outcome_) {
      BLOCKGEMM_RETURN_IF_ERROR(outcome_->status());
      return absl::FailedPreconditionError("the upload has finished");
    }
    for (size_t done = 0; done < data.size(); done += kChunkBytes) {
      const Bytes bytes = data.subspan(done, kChunkBytes);
      v1::WrittenChunks::Chunk& chunk = *untold_.mutable_written()->add_chunks();
      chunk.set_part(Encode(part));
      chunk.set_offset(offset + static_cast<int64_t>(done));
      chunk.set_size(std::ssize(bytes));
      absl::Status status = channel_->Write(part, chunk.offset(), bytes);
      const bool is_due = untold_.written().chunks_size() == kMostChunksInMessage ||
                          absl::Now() > told_ + kLongestSilence;
      if (status.ok() && is_due) status = Tell().status();
      if (!status.ok()) return outcome_.emplace(status).status();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<WeightInfo> Finish() override {
    if (!outcome_) outcome_ = Commit();
    return *outcome_;
  }

 private:
  absl::StatusOr<Response> Tell() {
    told_ = absl::Now();
    return channel_->Ask(std::exchange(untold_, {}));
  }

  absl::StatusOr<WeightInfo> Commit() {
    untold_.mutable_written()->set_last(true);
    BLOCKGEMM_ASSIGN_OR_RETURN(const Response response, Tell());
    const std::shared_ptr<LocalUploads> owner = std::move(owner_);
    const absl::MutexLock lock(&owner->mutex_);
    owner->idle_.emplace(address_, std::move(channel_));
    return Decode(response.weight());
  }

  std::shared_ptr<LocalUploads> owner_;
  const std::string address_;
  std::unique_ptr<Channel> channel_;
  v1::UploadLocallyRequest untold_;
  absl::Time told_ = absl::Now();
  std::optional<absl::StatusOr<WeightInfo>> outcome_;
};

LocalUploads::LocalUploads(std::shared_ptr<Replicas> replicas) : replicas_(std::move(replicas)) {}
LocalUploads::~LocalUploads() = default;

absl::StatusOr<std::unique_ptr<Uploader>> LocalUploads::Begin(core::Server& server,
                                                              const UploadRequest& request) {
  if (!IsWorthSharing(request)) return nullptr;
  const std::string& address = server.address();
  std::unique_ptr<Channel> channel;
  {
    const absl::MutexLock lock(&mutex_);
    if (declined_.contains(address)) return nullptr;
    if (auto idle = idle_.extract(address)) channel = std::move(idle.mapped());
  }
  absl::Status status;
  if (channel == nullptr) {
    channel = std::make_unique<Channel>();
    status = channel->Open(server);
  }
  if (status.ok()) status = channel->Begin(request);
  if (status.ok()) {
    return std::make_unique<ChannelUploader>(shared_from_this(), address, std::move(channel));
  }
  // The others may be from before a restart, or hold the very room that this upload lacks.
  const absl::MutexLock lock(&mutex_);
  idle_.erase(address);
  if (!absl::IsUnimplemented(status)) return status;
  declined_.insert(address);
  return nullptr;
}

}  // namespace blockgemm

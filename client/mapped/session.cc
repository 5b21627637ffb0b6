#include "client/mapped/session.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/time.h>

#include <cerrno>
#include <chrono>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/spinner.h"
#include "base/status.h"
#include "base/unix_socket.h"
#include "client/mapped/mapped.h"

namespace blockgemm::mapping {
namespace {

constexpr timeval kPatience = {.tv_sec = 30};

template <typename... Args>
absl::Status Refusal(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::FailedPreconditionError(absl::StrFormat(format, args...));
}

absl::Status SendBytes(int socket, std::string_view bytes) {
  if (TEMP_FAILURE_RETRY(send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL)) >= 0) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(absl::ErrnoToStatus(errno, "cannot reach the server").message());
}

absl::StatusOr<FileDescriptor> Connect(std::string_view name) {
  FileDescriptor connection(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(connection.get(), SOL_SOCKET, option, &kPatience, sizeof(kPatience));
  }
  const AbstractAddress address(name);
  if (connect(connection.get(), address.get(), address.size()) == 0) return connection;
  return absl::FailedPreconditionError(
      absl::ErrnoToStatus(errno, "mapping needs the server's host and network namespace")
          .message());
}

// A refresh asks for hundreds of weights in turn, and waking up would take as long as each answer.
void PollBriefly(int socket) {
  constexpr std::chrono::microseconds kLongest(200);
  pollfd watched = {.fd = socket, .events = POLLIN};
  Spinner spinner;
  for (const auto start = Spinner::Clock::now(); poll(&watched, 1, 0) == 0;) {
    const auto waited = Spinner::Clock::now() - start;
    if (waited > kLongest || !spinner.Pause(waited)) return;
  }
}

std::string_view VendorOf(std::string_view device) { return device.substr(0, device.find(':')); }

// Whether a launch that was planned for `old` is right for the offer too. A launch holds addresses,
// sizes and Q by value, and reads all else from the weight's memory.
bool Succeeds(const Offer& offer, const Lease& old) {
  const WeightSpec& was = old.weight->spec();
  return offer.slab_bytes == old.slab_bytes && offer.offset == old.offset &&
         offer.spec.shape == was.shape && offer.spec.activation == was.activation &&
         offer.spec.bias.size() == was.bias.size() &&
         offer.spec.batch_invariant == was.batch_invariant &&
         offer.wide_scales == old.weight->wide_scales();
}

}  // namespace

absl::Status Lease::CheckMapped() const {
  if (predecessor != nullptr) return Refusal("%s has yet to take over from its last version", name);
  if (!superseded) return absl::OkStatus();
  return Refusal("a refresh has given the addresses of this version of %s to a newer one", name);
}

Lease::~Lease() {
  // The server may give the memory to another weight, so no kernel may still be reading it.
  if (weight != nullptr && CheckMapped().ok()) session->device().Drain();
  slab.reset();
  if (id != 0) session->Release(id);
}

absl::StatusOr<std::shared_ptr<Session>> Session::Open(std::string_view socket,
                                                       std::string_view ticket,
                                                       std::string_view device_id,
                                                       int cpu_threads) {
  BLOCKGEMM_ASSIGN_OR_RETURN(FileDescriptor connection, Connect(socket));
  BLOCKGEMM_RETURN_IF_ERROR(SendBytes(connection.get(), ticket));
  BLOCKGEMM_ASSIGN_OR_RETURN(const Reply reply, Receive(connection.get()));
  Welcome server;
  if (!Decode(reply.text, server) || server.kernels_id != KernelsId()) {
    return Refusal(
        "the layouts of packed weights may differ: the server has kernels %.32s and this process "
        "%s; both must come from the same sources",
        server.kernels_id, KernelsId());
  }
  if (VendorOf(server.device) != VendorOf(device_id)) {
    return Refusal("the server's weights are on its %s, and the caller is on %s", server.device,
                   device_id);
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(auto device, OpenSharingDevice(device_id, cpu_threads));
  if (device->info().uuid != server.uuid) {
    return Refusal("the server's weights are on another GPU (%s, %s) than the caller's %s (%s)",
                   server.model, server.uuid, device_id, device->info().uuid);
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(Mapping tally, Mapping::Shared(reply.memory.get(), sizeof(Tally)));
  BLOCKGEMM_ASSIGN_OR_RETURN(auto on_device, device->Reach(tally.bytes().data(), sizeof(Tally)));
  return std::shared_ptr<Session>(new Session(std::move(connection), std::move(server.build),
                                              std::move(device), std::move(tally),
                                              std::move(on_device)));
}

Session::Session(FileDescriptor socket, std::string build, std::unique_ptr<SharingDevice> device,
                 Mapping tally, std::shared_ptr<void> tally_on_device)
    : socket_(std::move(socket)),
      build_(std::move(build)),
      device_(std::move(device)),
      tally_(std::move(tally)),
      tally_on_device_(std::move(tally_on_device)),
      writer_(*device_, *reinterpret_cast<Tally*>(tally_.bytes().data()),
              static_cast<Tally*>(tally_on_device_.get())) {}

absl::Status Session::Send(Request request) {
  // A child that released a weight would take it from under its parent.
  if (getpid() != process_) return Refusal("a mapping does not survive a fork; open another");
  if (broken_.ok()) broken_ = SendBytes(socket_.get(), Encode(std::move(request)));
  return broken_;
}

absl::Status Session::Take(Request request, Lease& lease) {
  const absl::MutexLock lock(&mutex_);
  BLOCKGEMM_RETURN_IF_ERROR(Send(std::move(request)));
  PollBriefly(socket_.get());
  const absl::StatusOr<Reply> reply = Receive(socket_.get());
  broken_ = reply.status();
  Offer offer;
  if (reply.ok() && !Decode(reply->text, offer)) broken_ = absl::InternalError("a malformed offer");
  BLOCKGEMM_RETURN_IF_ERROR(broken_);
  BLOCKGEMM_RETURN_IF_ERROR(absl::Status(offer.code, offer.error));
  lease.id = offer.lease;

  if (!offer.tuning.empty()) {
    chooser_ = std::make_shared<Chooser>(*device_, build_, std::move(offer.families));
    broken_ = chooser_->tuned().AddJson(offer.tuning).status();
    BLOCKGEMM_RETURN_IF_ERROR(broken_);
  }
  if (const std::string own = device_->Layout(offer.spec); own != offer.layout) {
    return Refusal("the server packed the weight in layout \"%s\", and this process reads \"%s\"",
                   offer.layout, own);
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(lease.slab,
                             device_->ImportSlab(reply->memory.get(), offer.slab_bytes));
  if (lease.predecessor != nullptr && Succeeds(offer, *lease.predecessor)) {
    lease.data = lease.predecessor->data;
  } else {
    lease.predecessor.reset();
    BLOCKGEMM_ASSIGN_OR_RETURN(lease.data, lease.slab->Map());
  }
  lease.version = std::move(offer.version);
  lease.slab_bytes = offer.slab_bytes;
  lease.offset = offer.offset;
  lease.chooser = chooser_;
  lease.weight = device_->View(std::move(offer.spec), offer.wide_scales,
                               std::shared_ptr<void>(lease.data + offer.offset, [](void*) {}));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Lease>> Session::Map(std::string_view name, std::string_view version,
                                                    std::shared_ptr<Lease> predecessor) {
  auto lease = std::make_shared<Lease>();
  lease->session = shared_from_this();
  lease->name = name;
  // Graphs also hold addresses in the tally, which another session does not have.
  if (predecessor && predecessor->session.get() == this && predecessor->CheckMapped().ok()) {
    lease->predecessor = std::move(predecessor);
  }
  // No valid name or version is this long, and the server says so.
  constexpr size_t kLongest = kMaxRequestBytes / 3;
  BLOCKGEMM_RETURN_IF_ERROR(Take({.name = std::string(name.substr(0, kLongest)),
                                  .version = std::string(version.substr(0, kLongest))},
                                 *lease));
  return lease;
}

void Session::Release(uint64_t lease) {
  const absl::MutexLock lock(&mutex_);
  Send({.lease = lease}).IgnoreError();  // Closing the socket releases it too.
}

}  // namespace blockgemm::mapping

namespace blockgemm {

const WeightSpec& MappedWeight::spec() const { return lease_->weight->spec(); }
const std::string& MappedWeight::version() const { return lease_->version; }

bool MappedWeight::awaits_takeover() const { return lease_->predecessor != nullptr; }

absl::Status MappedWeight::TakeOver() const {
  if (!awaits_takeover()) return absl::OkStatus();
  mapping::Lease& old = *lease_->predecessor;
  BLOCKGEMM_RETURN_IF_ERROR(old.CheckMapped());
  lease_->session->device().Drain();
  old.superseded = true;
  BLOCKGEMM_RETURN_IF_ERROR(lease_->slab->TakeAddressesOf(*old.slab));
  lease_->predecessor.reset();
  return absl::OkStatus();
}

absl::StatusOr<Mapper> Mapper::Open(std::string_view socket, std::string_view ticket,
                                    std::string_view device, int cpu_threads) {
  BLOCKGEMM_ASSIGN_OR_RETURN(auto session,
                             mapping::Session::Open(socket, ticket, device, cpu_threads));
  return Mapper(std::move(session));
}

absl::StatusOr<MappedWeight> Mapper::Map(std::string_view name, std::string_view version) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(auto lease, session_->Map(name, version));
  return MappedWeight(std::move(lease));
}

absl::StatusOr<MappedWeight> Mapper::MapSuccessor(const MappedWeight& old,
                                                  std::string_view version) const {
  BLOCKGEMM_ASSIGN_OR_RETURN(auto lease, session_->Map(old.lease_->name, version, old.lease_));
  return MappedWeight(std::move(lease));
}

}  // namespace blockgemm

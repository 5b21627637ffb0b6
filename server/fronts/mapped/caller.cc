#include "server/fronts/mapped/caller.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <optional>

#include "base/errors.h"
#include "base/status.h"
#include "kernels/sharing/device.h"

namespace blockgemm::server {

absl::StatusOr<std::unique_ptr<MappedCaller>> MappedCaller::Welcome(FileDescriptor socket,
                                                                    Engine& engine,
                                                                    Metrics& metrics) {
  FileDescriptor memory(memfd_create("blockgemm-tally", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Sealed, a caller cannot shrink it and so make the next scrape fault.
  if (ftruncate(memory.get(), sizeof(Tally)) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a tally");
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(Mapping tally, Mapping::Shared(memory.get(), sizeof(Tally)));
  const DeviceInfo& device = engine.backend().device();
  const mapping::Welcome welcome = {std::string(KernelsId()), BuildName(), device.id, device.model,
                                    device.uuid};
  BLOCKGEMM_RETURN_IF_ERROR(
      mapping::Send(socket.get(), {mapping::Encode(welcome), std::move(memory)}));
  return std::unique_ptr<MappedCaller>(
      new MappedCaller(std::move(socket), engine, metrics, std::move(tally)));
}

bool MappedCaller::Serve() {
  std::array<char, mapping::kMaxRequestBytes> bytes = {};
  const ssize_t size = recv(socket(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (size <= 0) return size < 0 && (errno == EAGAIN || errno == EINTR);

  mapping::Request request;
  absl::Status status;
  if (!mapping::Decode({bytes.data(), static_cast<size_t>(size)}, request)) {
    status = Invalid("name: a request to map a weight may have %d bytes", bytes.size());
  } else if (request.lease != 0) {
    leases_.erase(request.lease);
  } else {
    status = Offer(request);
  }
  if (!status.ok()) {
    // If this fails too, the caller times out. Hanging up would free weights that it still reads.
    const mapping::Offer refusal = {status.code(), std::string(status.message())};
    mapping::Send(socket(), {mapping::Encode(refusal)}).IgnoreError();
  }
  return true;
}

absl::Status MappedCaller::Offer(const mapping::Request& request) {
  BLOCKGEMM_ASSIGN_OR_RETURN(WeightHandle stored,
                             engine_.registry().Find(request.name, request.version));
  const Weight& weight = *stored->weight;
  std::optional<WeightShare> share = engine_.backend().Share(weight);
  if (!share) return absl::FailedPreconditionError("the server's device does not share weights");
  BLOCKGEMM_ASSIGN_OR_RETURN(FileDescriptor slab, share->slab->Export());

  const TuningTable& tuned = engine_.planner().tuned();
  const int64_t revision = tuned.revision();
  mapping::Offer offer = {.lease = ++last_lease_,
                          .version = stored->version,
                          .spec = weight.spec(),
                          .wide_scales = weight.wide_scales(),
                          .layout = std::move(share->layout),
                          .slab_bytes = share->slab->bytes(),
                          .offset = share->offset,
                          .families = std::move(share->families),
                          .tuning = revision == sent_revision_ ? "" : tuned.ToJson()};
  BLOCKGEMM_RETURN_IF_ERROR(
      mapping::Send(socket(), {mapping::Encode(std::move(offer)), std::move(slab)}));
  sent_revision_ = revision;
  leases_.try_emplace(last_lease_, std::move(stored));
  return absl::OkStatus();
}

}  // namespace blockgemm::server

#include "server/weights/upload_memory.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

#include "base/status.h"

namespace blockgemm::server {

absl::Status UploadMemory::Fit(int64_t bytes, Ledger& host_bytes) {
  if (host_bytes.closed()) return StoppingError();
  if (bytes <= std::ssize(mapping_.bytes())) return absl::OkStatus();
  Release();
  BLOCKGEMM_ASSIGN_OR_RETURN(Ledger::Entry reservation, host_bytes.Reserve("the upload", bytes));
  FileDescriptor file;
  if (kind_ == Kind::kShared) {
    file = FileDescriptor(memfd_create("blockgemm-upload", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    // Allocated here, the pages count against this process's memory limit and not the caller's.
    // Sealed, the caller cannot shrink the file and so make a read fault.
    if (fallocate(file.get(), 0, 0, bytes) != 0 ||
        fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      return absl::UnimplementedError(absl::ErrnoToStatus(errno, "cannot share memory").message());
    }
  }
  absl::StatusOr<Mapping> mapping =
      file.valid() ? Mapping::Shared(file.get(), bytes) : Mapping::Anonymous(bytes);
  // It is within the server's own limit, so it may fit once other work has ended.
  if (!mapping.ok()) return absl::UnavailableError(mapping.status().message());
  reservation_ = std::move(reservation);
  mapping_ = *std::move(mapping);
  file_ = std::move(file);
  return absl::OkStatus();
}

void UploadMemory::Release() {
  // The caller's descriptor would keep the pages, which count against this process.
  if (kind_ == Kind::kShared) madvise(bytes().data(), bytes().size(), MADV_REMOVE);
  file_ = FileDescriptor();
  mapping_ = {};
  reservation_.reset();
}

}  // namespace blockgemm::server

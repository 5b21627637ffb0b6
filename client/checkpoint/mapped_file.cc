#include "client/checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace blockgemm::checkpoint {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a named pipe from blocking before it can be refused.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, path.string());
  const absl::Cleanup close_descriptor = [descriptor] { close(descriptor); };

  struct stat info {};
  if (fstat(descriptor, &info) != 0) return absl::ErrnoToStatus(errno, path.string());
  if (!S_ISREG(info.st_mode)) return InFile(path, absl::InvalidArgumentError("not a regular file"));
  if (info.st_size == 0) return InFile(path, absl::InvalidArgumentError("the file is empty"));

  const auto size = static_cast<size_t>(info.st_size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return absl::ErrnoToStatus(errno, path.string());
  return MappedFile(static_cast<char*>(data), size);
}

void MappedFile::Unmap::operator()(char* data) const { munmap(data, size); }

absl::Status InFile(const std::filesystem::path& path, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(path.string(), ": ", status.message())};
}

}  // namespace blockgemm::checkpoint

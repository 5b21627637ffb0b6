#include "client/checkpoint/readers/mapped_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "base/descriptor.h"

namespace blockgemm::checkpoint {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a named pipe from blocking before it can be refused.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.valid()) return absl::ErrnoToStatus(errno, path.string());

  struct stat info {};
  if (fstat(file.get(), &info) != 0) return absl::ErrnoToStatus(errno, path.string());
  if (!S_ISREG(info.st_mode)) return InFile(path, absl::InvalidArgumentError("not a regular file"));
  if (info.st_size == 0) return InFile(path, absl::InvalidArgumentError("the file is empty"));

  absl::StatusOr<Mapping> pages = Mapping::ReadOnly(file.get(), info.st_size);
  if (!pages.ok()) return InFile(path, pages.status());
  return MappedFile(*std::move(pages), path, info);
}

absl::Status MappedFile::CheckUnchanged() const {
  struct stat now {};
  const bool is_same_file = stat(path_.c_str(), &now) == 0 && now.st_dev == opened_.st_dev &&
                            now.st_ino == opened_.st_ino;
  const auto stamp = [](const struct stat& info) {
    return std::tuple(info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec);
  };
  if (!is_same_file || stamp(now) == stamp(opened_)) return absl::OkStatus();
  return InFile(path_, absl::AbortedError("it was written to while it was read; load it again"));
}

absl::Status InFile(const std::filesystem::path& path, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(path.string(), ": ", status.message())};
}

}  // namespace blockgemm::checkpoint

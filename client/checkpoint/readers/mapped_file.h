#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "base/mapping.h"

namespace blockgemm::checkpoint {

// A whole file, mapped read-only. Moving it leaves the bytes where they are.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(pages_.bytes().data()), pages_.bytes().size()};
  }

  // The bytes follow writes to the file, though not its replacement by another.
  absl::Status CheckUnchanged() const;

 private:
  MappedFile(Mapping pages, std::filesystem::path path, const struct stat& opened)
      : pages_(std::move(pages)), path_(std::move(path)), opened_(opened) {}

  Mapping pages_;
  std::filesystem::path path_;
  struct stat opened_;
};

// Puts the path in front of a failure's message.
absl::Status InFile(const std::filesystem::path& path, const absl::Status& status);

}  // namespace blockgemm::checkpoint

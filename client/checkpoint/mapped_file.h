#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"

namespace blockgemm::checkpoint {

// A whole file, mapped read-only. Moving it leaves the bytes where they are.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::string_view bytes() const { return {data_.get(), data_.get_deleter().size}; }

 private:
  struct Unmap {
    size_t size;
    void operator()(char* data) const;
  };

  MappedFile(char* data, size_t size) : data_(data, Unmap{size}) {}

  std::unique_ptr<char, Unmap> data_;
};

// Puts the path in front of a failure's message.
absl::Status InFile(const std::filesystem::path& path, const absl::Status& status);

}  // namespace blockgemm::checkpoint

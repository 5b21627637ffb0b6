// From the path that a user has to the tensors behind it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/config.h"
#include "client/checkpoint/mapped_file.h"
#include "client/checkpoint/tensor.h"

namespace blockgemm::checkpoint {

enum class Container : uint8_t { kSafetensors, kGguf, kNpy };

struct Checkpoint {
  Container container = Container::kSafetensors;
  std::string stem;  // The file's name, for a tensor that is called just "weight", as in a .npy.
  Config config;
  std::map<std::string, TensorView, std::less<>> tensors;  // Views of `files`.
  std::vector<MappedFile> files;
};

// `path` is a model's folder, its folder in a Hugging Face cache, a shard index, or a safetensors,
// GGUF or .npy file. Maps every file and checks every header, but reads no tensor.
absl::StatusOr<Checkpoint> Open(const std::filesystem::path& path);

}  // namespace blockgemm::checkpoint

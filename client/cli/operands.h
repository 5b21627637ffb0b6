// From flags and .npy files to the tensors of a request.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/readers/mapped_file.h"
#include "client/checkpoint/readers/npy.h"
#include "client/checkpoint/readers/tensor.h"
#include "proto/messages.h"

namespace blockgemm::cli {

struct ActivationFlags {
  std::string text;  // As ParseActivation reads it.
  GlobalScales input_scale;

  bool given() const { return !text.empty() || !input_scale.values.empty(); }
  absl::StatusOr<ActivationRequest> Request() const;
};

// What describes a .npy file of codes.
struct QuantizedFlags {
  std::optional<Format> format;
  std::optional<Element> element;
  ScaleGroups scale_groups;
  std::string scales_path;
  std::vector<int64_t> shape;  // By default read off the codes.
  Layout data_layout = Layout::kRowMajor;
  std::optional<Layout> scale_layout;  // Row-major, unless a checkpoint says otherwise.
  GlobalScales global_scale;

  // Whether a flag is given that makes no sense for dense values.
  bool describes_codes() const;
};

// Keeps alive the bytes of every tensor that it returns.
class NpyFiles {
 public:
  absl::StatusOr<checkpoint::TensorView> Open(
      const std::string& path, checkpoint::NpyHolds holds = checkpoint::NpyHolds::kValues);
  absl::StatusOr<Tensor> Dense(const std::string& path);
  absl::StatusOr<QuantizedTensor> Quantized(const std::string& path, const QuantizedFlags& flags,
                                            bool is_weight);

  const std::vector<checkpoint::MappedFile>& files() const { return files_; }

 private:
  Bytes Read(const checkpoint::TensorView& tensor, checkpoint::Scalar type);
  absl::Status ReadScales(const std::string& path, int64_t rows, QuantizedTensor& tensor);

  std::vector<checkpoint::MappedFile> files_;
  std::list<std::string> converted_;
};

// Replaces the file only once all of the new one is written.
absl::Status WriteFile(const std::string& path, const std::vector<Bytes>& contents);

}  // namespace blockgemm::cli

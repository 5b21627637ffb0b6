// A GPU, a weight on it, and where a call runs. Needs no vendor header.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/weight.h"

namespace blockgemm::gpu {

// What planning needs to know of a GPU. Plain data, so plans can be made and tested without one.
struct Device {
  int ordinal = 0;
  std::string model;
  // 90 for Hopper, 950 for gfx950. 80 for a GPU that runs an older generation's PTX.
  int architecture = 0;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int64_t memory_bytes = 0;
  int wave_lanes = 32;        // Lanes that run a matrix instruction together.
  bool has_cublaslt = false;  // It serves some formats here, whose weights then lie as it needs.
};

// Describes GPU `ordinal`, makes it current and loads every kernel onto it. NOT_FOUND if it or its
// driver is missing, FAILED_PRECONDITION if this build has no code for it.
absl::StatusOr<Device> OpenDevice(int ordinal);

// A weight preshuffled in device memory.
class PackedWeight final : public Weight {
 public:
  static int64_t Bytes(const WeightSpec& spec);
  // Quantizes and packs slab by slab on the GPU, from up to `threads` threads, and waits. Each
  // has a stream of its own unless `stream` is given: once a process has run kernels on two, every
  // launch in its graphs takes a little longer.
  static absl::StatusOr<std::unique_ptr<PackedWeight>> Load(const Device& device,
                                                            const WeightSource& source, int threads,
                                                            void* stream = nullptr);
  // The same into `memory`, which has Bytes, aligned to 256.
  static absl::StatusOr<std::unique_ptr<PackedWeight>> Load(const Device& device,
                                                            const WeightSource& source, int threads,
                                                            std::shared_ptr<void> memory,
                                                            void* stream = nullptr);
  // Copies on `stream`, and waits for it.
  absl::StatusOr<std::unique_ptr<PackedWeight>> Clone(void* stream) const;

  // A weight that lies packed in `memory` already, on GPU `ordinal`.
  PackedWeight(WeightSpec spec, int ordinal, std::shared_ptr<void> memory, bool wide_scales)
      : Weight(std::move(spec)),
        ordinal_(ordinal),
        memory_(std::move(memory)),
        wide_scales_(wide_scales) {}
  PackedWeight(const PackedWeight&) = delete;
  PackedWeight& operator=(const PackedWeight&) = delete;

  int64_t device_bytes() const override { return Bytes(spec()); }
  bool wide_scales() const override { return wide_scales_; }
  const void* data() const { return memory_.get(); }

 private:
  int ordinal_;
  std::shared_ptr<void> memory_;
  bool wide_scales_;
};

struct LaunchContext {
  void* workspace = nullptr;  // Aligned to 256 bytes. Its contents do not matter.
  int64_t workspace_bytes = 0;
  void* stream = nullptr;  // A CUDA or HIP stream of the weight's device, which must be current.
};

}  // namespace blockgemm::gpu

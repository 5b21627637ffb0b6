// Slabs of a GPU's memory. Both functions need that GPU to be current.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/gpu/vendor/runtime.h"
#include "kernels/sharing/slab.h"

#ifdef BLOCKGEMM_HIP
#include "kernels/gpu/vendor/hip/virtual_memory.h"
#else
#include "kernels/gpu/vendor/cuda/virtual_memory.h"
#endif

namespace blockgemm::gpu {

absl::StatusOr<std::unique_ptr<Slab>> CreateSlab(const VirtualMemory& api, int ordinal,
                                                 int64_t bytes);
// It is mapped read-only, which is this process's choice: the driver would grant it more.
absl::StatusOr<std::unique_ptr<ImportedSlab>> ImportSlab(const VirtualMemory& api, int ordinal,
                                                         int descriptor, int64_t bytes);

// Makes a GPU current for a scope, in a thread that may be working with another.
class CurrentDevice {
 public:
  explicit CurrentDevice(int ordinal) : ordinal_(ordinal), before_(ordinal) {
    (void)cudaGetDevice(&before_);
    // Also where it is current already: a new thread has no context until then. If this fails, so
    // does the call that needs it.
    (void)cudaSetDevice(ordinal_);
  }
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice() {
    if (before_ != ordinal_) (void)cudaSetDevice(before_);
  }

 private:
  int ordinal_;
  int before_;
};

}  // namespace blockgemm::gpu

// One thread's share of loading a weight: it feeds slabs to the kernels that quantize and pack.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "kernels/gpu/layout/packed_layout.h"
#include "kernels/gpu/vendor/owned.h"
#include "kernels/weight.h"

namespace blockgemm::gpu {

// Pinned memory and streams between two loads. Making them takes as long as a load, and freeing the
// memory stalls the device. Thread-safe.
class LoaderPool {
 public:
  struct Buffer {
    PinnedMemory memory;
    int64_t bytes = 0;
  };

  // The GPU's one pool, which lasts for as long as anyone has it.
  static std::shared_ptr<LoaderPool> Of(int ordinal);

  absl::StatusOr<Buffer> Take(int64_t bytes);
  void Return(Buffer buffer);
  absl::StatusOr<Stream> TakeStream();
  void Return(Stream stream);

 private:
  absl::Mutex mutex_;
  std::vector<Buffer> spare_ ABSL_GUARDED_BY(mutex_);
  std::vector<Stream> streams_ ABSL_GUARDED_BY(mutex_);
};

// Takes one caller at a time, on any thread.
class SlabLoader final : public SlabQuantizer {
 public:
  // With a null `stream` it takes one from the pool.
  SlabLoader(int ordinal, LoaderPool& pool, cudaStream_t stream)
      : ordinal_(ordinal), pool_(pool), stream_(stream) {}
  ~SlabLoader() override;

  absl::Status Quantize(const WeightSpec& spec, DType type, const uint8_t* values, WeightSlab& slab,
                        bool& finite) override;
  // Into the allocation at `weight`. The kernel runs on while the caller reads its next slab.
  absl::Status Pack(const WeightSpec& spec, const WeightSlab& slab, Packing packing,
                    uint8_t* weight);
  absl::Status Copy(absl::Span<const float> values, uint8_t* to);

  // Waits for all of the above.
  absl::Status Finish();
  bool wide_scales() const { return wide_scales_; }

 private:
  // Readies the stream and at least `bytes` of the buffer, with its flag clear.
  absl::Status Begin(int64_t bytes);
  uint8_t* memory() const { return reinterpret_cast<uint8_t*>(buffer_.memory.get()); }
  bool TakeFlag() const;

  const int ordinal_;
  LoaderPool& pool_;
  cudaStream_t stream_;
  Stream own_stream_;
  LoaderPool::Buffer buffer_;
  bool wide_scales_ = false;
};

}  // namespace blockgemm::gpu

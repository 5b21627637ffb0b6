// The seam to a device whose weights several processes use. The server packs weights into slabs
// through it; a caller maps those slabs through it, and launches the kernels in its own stream.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/descriptor.h"
#include "kernels/backend.h"
#include "kernels/sharing/slab.h"
#include "kernels/sharing/stamp.h"
#include "kernels/stream.h"

namespace blockgemm {

// A digest of the sources of the kernels, and of the protocol that maps weights. Two builds with
// the same one pack alike and sum alike.
std::string_view KernelsId();

// The part of a device that metrics need.
class Stamper {
 public:
  virtual ~Stamper() = default;

  // The device's address of page-aligned host memory, good for as long as the result lives.
  virtual absl::StatusOr<std::shared_ptr<void>> Reach(void* data, int64_t bytes) = 0;
  // Tells the graphs that a stream records apart. 0 while it records none.
  virtual absl::StatusOr<uint64_t> CaptureId(void* stream) = 0;
  virtual absl::Status Enqueue(const Stamp& stamp, void* stream) = 0;
};

// Thread-safe. It leaves the thread's current device as it was. Arguments are trusted to be valid.
class SharingDevice : public Stamper {
 public:
  virtual const DeviceInfo& info() const = 0;

  // At least `bytes`, which only this process may write as far as the device can enforce that.
  virtual absl::StatusOr<std::unique_ptr<Slab>> CreateSlab(int64_t bytes) = 0;
  virtual absl::StatusOr<std::unique_ptr<ImportedSlab>> ImportSlab(int descriptor,
                                                                   int64_t bytes) = 0;

  // Names the way in which this build lays the weight out on this device.
  virtual std::string Layout(const WeightSpec& spec) const = 0;
  // Backend::Load into `memory`, which has Backend::WeightBytes. The device's back end can run it.
  virtual absl::StatusOr<std::unique_ptr<Weight>> Pack(const WeightSource& source, int threads,
                                                       std::shared_ptr<void> memory) = 0;
  // A weight that lies packed in `memory` already.
  virtual std::unique_ptr<Weight> View(WeightSpec spec, bool wide_scales,
                                       std::shared_ptr<void> memory) = 0;

  // As in kernels/gpu/gemm.h and ffn.h. The CPU has finished when a call returns.
  virtual std::vector<Tactic> Tactics(const Problem& problem) const = 0;
  virtual int64_t GemmWorkspaceBytes(const Tactic& tactic) const = 0;
  virtual absl::Status Gemm(const Weight& weight, const Tactic& tactic, const GemmOptions& options,
                            const Rows& rows, const int32_t* group_rows,
                            const StreamContext& context) = 0;
  virtual int64_t FfnWorkspaceBytes(const FfnStep& gate_up, const FfnStep& down,
                                    const FfnOptions& options, int64_t m) const = 0;
  virtual absl::Status Ffn(const FfnStep& gate_up, const FfnStep& down, const FfnOptions& options,
                           const FfnRows& rows, const StreamContext& context) = 0;

  // Waits for all of this process's work on the device.
  virtual void Drain() = 0;
};

// `device` is "cpu", "cuda:N" or "hip:N".
absl::StatusOr<std::unique_ptr<SharingDevice>> OpenSharingDevice(std::string_view device,
                                                                 int cpu_threads = 0);

// `backend`, with its weights in slabs of `device`.
std::unique_ptr<Backend> ShareWeights(std::unique_ptr<Backend> backend,
                                      std::unique_ptr<SharingDevice> device);

}  // namespace blockgemm

#include "kernels/cpu/sharing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "base/errors.h"
#include "base/status.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/packed_weight.h"

namespace blockgemm::cpu {
namespace {

absl::Status NoSlab(const char* action, int64_t bytes) {
  const std::string what = absl::StrCat("cannot ", action, " a slab of ", bytes, " bytes");
  return absl::ResourceExhaustedError(absl::ErrnoToStatus(errno, what).message());
}

class HostSlab final : public Slab {
 public:
  HostSlab(void* data, int64_t bytes, FileDescriptor memory)
      : Slab(static_cast<uint8_t*>(data), bytes, std::move(memory)) {}
  ~HostSlab() override { munmap(data(), bytes()); }
};

// Mapped from the start, which spares it a descriptor.
class ImportedHostSlab final : public ImportedSlab {
 public:
  ImportedHostSlab(void* data, int64_t bytes) : data_(data), bytes_(bytes) {}
  ~ImportedHostSlab() override {
    if (data_ != nullptr) munmap(data_, bytes_);
  }

  absl::StatusOr<uint8_t*> Map() override { return static_cast<uint8_t*>(data_); }

  absl::Status TakeAddressesOf(ImportedSlab& old) override {
    void*& theirs = static_cast<ImportedHostSlab&>(old).data_;
    if (mremap(data_, bytes_, bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, theirs) == MAP_FAILED) {
      return NoSlab("move", bytes_);
    }
    data_ = std::exchange(theirs, nullptr);
    return absl::OkStatus();
  }

 private:
  void* data_;
  const int64_t bytes_;
};

void Add(uint64_t& total, uint64_t amount) {
  std::atomic_ref(total).fetch_add(amount, std::memory_order_relaxed);
}

absl::Status CheckGroups(absl::Span<const int32_t> counts, int64_t m) {
  int64_t left = m;
  for (const int32_t count : counts) left = count >= 0 && count <= left ? left - count : -1;
  if (counts.empty() || left == 0) return absl::OkStatus();
  return Invalid("group_rows: is [%.200s]; it needs counts, none negative, that add up to m = %d",
                 absl::StrJoin(counts, ", "), m);
}

class HostDevice final : public SharingDevice {
 public:
  explicit HostDevice(int threads) : backend_(MakeBackend(threads)) {}

  const DeviceInfo& info() const override { return backend_->device(); }

  absl::StatusOr<std::unique_ptr<Slab>> CreateSlab(int64_t bytes) override {
    FileDescriptor memory(memfd_create("blockgemm-weights", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    const int descriptor = memory.get();
    if (!memory.valid() || ftruncate(descriptor, bytes) != 0) return NoSlab("create", bytes);
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED) return NoSlab("map", bytes);
    auto slab = std::make_unique<HostSlab>(data, bytes, std::move(memory));
    // This mapping stays writable, for the weights to come. No other can be.
    constexpr int kSeals = F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
    if (fcntl(descriptor, F_ADD_SEALS, kSeals) != 0) return NoSlab("seal", bytes);
    return slab;
  }

  absl::StatusOr<std::unique_ptr<ImportedSlab>> ImportSlab(int descriptor, int64_t bytes) override {
    void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED) return NoSlab("map", bytes);
    return std::make_unique<ImportedHostSlab>(data, bytes);
  }

  std::string Layout(const WeightSpec& /*spec*/) const override { return "cpu"; }

  absl::StatusOr<std::unique_ptr<Weight>> Pack(const WeightSource& source, int threads,
                                               std::shared_ptr<void> memory) override {
    return PackedWeight::Load(source, threads, std::move(memory));
  }

  std::unique_ptr<Weight> View(WeightSpec spec, bool /*wide_scales*/,
                               std::shared_ptr<void> memory) override {
    return std::make_unique<PackedWeight>(std::move(spec), std::move(memory));
  }

  std::vector<Tactic> Tactics(const Problem& problem) const override {
    return backend_->Tactics(problem);
  }

  // The back end keeps its own scratch.
  int64_t GemmWorkspaceBytes(const Tactic& /*tactic*/) const override { return 0; }
  int64_t FfnWorkspaceBytes(const FfnStep& /*gate_up*/, const FfnStep& /*down*/,
                            const FfnOptions& /*options*/, int64_t /*m*/) const override {
    return 0;
  }

  absl::Status Gemm(const Weight& weight, const Tactic& tactic, const GemmOptions& options,
                    const Rows& rows, const int32_t* group_rows,
                    const StreamContext& /*context*/) override {
    const absl::Span<const int32_t> groups(group_rows, group_rows ? weight.spec().shape.l : 0);
    BLOCKGEMM_RETURN_IF_ERROR(CheckGroups(groups, rows.m));
    BLOCKGEMM_RETURN_IF_ERROR(CheckProcess());
    const absl::MutexLock lock(&turn_);
    return backend_->Run(weight, tactic, options, {rows}, groups).status();
  }

  absl::Status Ffn(const FfnStep& gate_up, const FfnStep& down, const FfnOptions& options,
                   const FfnRows& rows, const StreamContext& /*context*/) override {
    BLOCKGEMM_RETURN_IF_ERROR(CheckProcess());
    const absl::MutexLock lock(&turn_);
    return backend_->RunFfn(gate_up, down, options, {rows}).status();
  }

  void Drain() override {}

  absl::StatusOr<std::shared_ptr<void>> Reach(void* data, int64_t /*bytes*/) override {
    return std::shared_ptr<void>(data, [](void*) {});
  }

  absl::StatusOr<uint64_t> CaptureId(void* /*stream*/) override { return uint64_t{0}; }

  absl::Status Enqueue(const Stamp& stamp, void* /*stream*/) override {
    const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
    if (stamp.counter != nullptr) Add(*stamp.counter, 1);
    if (stamp.samples != nullptr) {
      const uint64_t elapsed = now.count() - *stamp.start;
      Add(stamp.samples->nanoseconds, elapsed);
      Add(stamp.samples->buckets[BucketOf(elapsed)], 1);
    } else if (stamp.start != nullptr) {
      *stamp.start = now.count();
    }
    return absl::OkStatus();
  }

 private:
  // A child has none of the threads, and the server would not know that it holds the weights.
  absl::Status CheckProcess() const {
    if (getpid() == process_) return absl::OkStatus();
    return absl::FailedPreconditionError("a mapped weight does not survive a fork; map it again");
  }

  const pid_t process_ = getpid();
  absl::Mutex turn_;
  const std::unique_ptr<Backend> backend_;
};

}  // namespace

std::unique_ptr<SharingDevice> MakeSharingDevice(int threads) {
  return std::make_unique<HostDevice>(threads);
}

}  // namespace blockgemm::cpu

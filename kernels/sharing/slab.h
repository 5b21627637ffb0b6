// Memory that several processes map, and how weights are laid into it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/descriptor.h"

namespace blockgemm {

// One allocation on a device. Its memory lasts until the last process has unmapped it.
class Slab {
 public:
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;
  virtual ~Slab() = default;

  uint8_t* data() const { return data_; }
  int64_t bytes() const { return bytes_; }

  // A descriptor for SharingDevice::ImportSlab.
  absl::StatusOr<FileDescriptor> Export() const;

 protected:
  Slab(uint8_t* data, int64_t bytes, FileDescriptor exported)
      : data_(data), bytes_(bytes), exported_(std::move(exported)) {}

 private:
  uint8_t* data_;
  int64_t bytes_;
  FileDescriptor exported_;
};

// Another process's slab, to be read. It is mapped in a step of its own, so that a new version of a
// weight can take the addresses of the old one, and the graphs that hold them stay valid.
class ImportedSlab {
 public:
  virtual ~ImportedSlab() = default;

  // Call one of these, once.
  virtual absl::StatusOr<uint8_t*> Map() = 0;
  // `old` has the same size and device, and nothing may be reading it. It is left unmapped.
  virtual absl::Status TakeAddressesOf(ImportedSlab& old) = 0;
};

// A part of a slab, which is taken for as long as this object lives.
struct Extent {
  std::shared_ptr<const Slab> slab;
  int64_t offset = 0;
};

// A GPU allocates in steps of 2 MiB, and a slab holds a descriptor. So small weights share
// slabs, and a slab is freed with its last weight. Thread-safe.
class SlabPool {
 public:
  static constexpr int64_t kSlabBytes = int64_t{64} << 20;
  static constexpr int64_t kAlignment = 1024;

  using Creator = std::function<absl::StatusOr<std::unique_ptr<Slab>>(int64_t bytes)>;
  explicit SlabPool(Creator create) : create_(std::move(create)) {}

  // A weight's next version gets the offset of its `predecessor`, which has its size, in another
  // slab if there is room for one. Only then can callers map it at the same address.
  absl::StatusOr<std::shared_ptr<const Extent>> Allocate(int64_t bytes,
                                                         const Extent* predecessor = nullptr);

 private:
  struct Tenant {
    std::weak_ptr<const Extent> extent;
    int64_t end;
  };
  struct SharedSlab {
    // Null if no gap is wide enough.
    std::shared_ptr<const Extent> Take(int64_t bytes, std::optional<int64_t> at);

    std::weak_ptr<const Slab> slab;
    std::map<int64_t, Tenant> tenants;  // By offset.
    // Successors stay among the slabs of one lineage, whose tenants therefore fit each other's
    // gaps.
    int64_t lineage = 0;
  };

  absl::StatusOr<std::shared_ptr<const Extent>> Place(int64_t bytes, std::optional<int64_t> at,
                                                      int64_t lineage)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Creator create_;
  absl::Mutex mutex_;
  std::vector<SharedSlab> shared_ ABSL_GUARDED_BY(mutex_);
  int64_t lineages_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace blockgemm

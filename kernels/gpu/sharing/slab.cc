#include "kernels/gpu/sharing/slab.h"

#include <utility>

#include "base/status.h"
#include "kernels/formats/types.h"

namespace blockgemm::gpu {
namespace {

using Address = VirtualMemory::Address;

// Physical memory, and the addresses that it has in this process.
class Allocation final : public ImportedSlab {
 public:
  // Takes `handle` over.
  Allocation(const VirtualMemory& api, int ordinal, VirtualMemory::Handle handle, int64_t bytes,
             bool writable)
      : api_(api), ordinal_(ordinal), handle_(handle), bytes_(bytes), writable_(writable) {}

  ~Allocation() override {
    const CurrentDevice current(ordinal_);
    if (address_ != Address{}) {
      (void)api_.unmap(address_, bytes_);
      (void)api_.unreserve(address_, bytes_);
    }
    (void)api_.release(handle_);
  }

  absl::StatusOr<uint8_t*> Map() override {
    const CurrentDevice current(ordinal_);
    BLOCKGEMM_RETURN_IF_ERROR(
        api_.Check(api_.reserve(&address_, bytes_, 0, Address{}, 0), "reserve a slab's addresses"));
    BLOCKGEMM_RETURN_IF_ERROR(MapAtAddress());
    return reinterpret_cast<uint8_t*>(address_);
  }

  absl::Status TakeAddressesOf(ImportedSlab& old) override {
    const CurrentDevice current(ordinal_);
    address_ = std::exchange(static_cast<Allocation&>(old).address_, Address{});
    BLOCKGEMM_RETURN_IF_ERROR(api_.Check(api_.unmap(address_, bytes_), "unmap a slab"));
    return MapAtAddress();
  }

  absl::StatusOr<FileDescriptor> Export() const {
    const CurrentDevice current(ordinal_);
    int descriptor = -1;
    BLOCKGEMM_RETURN_IF_ERROR(api_.Check(
        api_.export_handle(&descriptor, handle_, VirtualMemory::kDescriptor, 0), "export a slab"));
    return FileDescriptor(descriptor);
  }

 private:
  absl::Status MapAtAddress() const {
    BLOCKGEMM_RETURN_IF_ERROR(api_.Check(api_.map(address_, bytes_, 0, handle_, 0), "map a slab"));
    const VirtualMemory::Access access = {
        {VirtualMemory::kOnDevice, ordinal_},
        writable_ ? VirtualMemory::kReadWrite : VirtualMemory::kRead};
    return api_.Check(api_.set_access(address_, bytes_, &access, 1), "open a slab");
  }

  const VirtualMemory api_;
  const int ordinal_;
  const VirtualMemory::Handle handle_;
  const int64_t bytes_;
  const bool writable_;
  Address address_{};
};

// Exporting takes a millisecond, so it is done once, and not while a caller waits for its weights.
class GpuSlab final : public Slab {
 public:
  GpuSlab(std::unique_ptr<Allocation> allocation, uint8_t* data, int64_t bytes,
          FileDescriptor exported)
      : Slab(data, bytes, std::move(exported)), allocation_(std::move(allocation)) {}

 private:
  const std::unique_ptr<Allocation> allocation_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Slab>> CreateSlab(const VirtualMemory& api, int ordinal,
                                                 int64_t bytes) {
  const VirtualMemory::Properties properties = VirtualMemory::Exportable(ordinal);
  size_t step = 0;
  BLOCKGEMM_RETURN_IF_ERROR(
      api.Check(api.granularity(&step, &properties, VirtualMemory::kLeastGranularity),
                "ask how shareable memory is allocated"));
  bytes = static_cast<int64_t>(CeilDiv<size_t>(bytes, step) * step);
  VirtualMemory::Handle handle{};
  BLOCKGEMM_RETURN_IF_ERROR(
      api.Check(api.create(&handle, bytes, &properties, 0), "allocate a weight"));
  auto allocation = std::make_unique<Allocation>(api, ordinal, handle, bytes, /*writable=*/true);
  BLOCKGEMM_ASSIGN_OR_RETURN(uint8_t* const data, allocation->Map());
  BLOCKGEMM_ASSIGN_OR_RETURN(FileDescriptor exported, allocation->Export());
  return std::make_unique<GpuSlab>(std::move(allocation), data, bytes, std::move(exported));
}

absl::StatusOr<std::unique_ptr<ImportedSlab>> ImportSlab(const VirtualMemory& api, int ordinal,
                                                         int descriptor, int64_t bytes) {
  VirtualMemory::Handle handle{};
  BLOCKGEMM_RETURN_IF_ERROR(api.Check(api.Import(&handle, descriptor), "import a slab"));
  return std::make_unique<Allocation>(api, ordinal, handle, bytes, /*writable=*/false);
}

}  // namespace blockgemm::gpu

#include "kernels/sharing/slab.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "base/status.h"
#include "kernels/formats/types.h"

namespace blockgemm {

absl::StatusOr<FileDescriptor> Slab::Export() const {
  FileDescriptor copy(fcntl(exported_.get(), F_DUPFD_CLOEXEC, 0));
  if (copy.valid()) return copy;
  return absl::ResourceExhaustedError(absl::ErrnoToStatus(errno, "cannot export a slab").message());
}

std::shared_ptr<const Extent> SlabPool::SharedSlab::Take(int64_t bytes, std::optional<int64_t> at) {
  std::shared_ptr<const Slab> held = slab.lock();
  if (held == nullptr) return nullptr;
  std::erase_if(tenants, [](const auto& each) { return each.second.extent.expired(); });
  int64_t offset = at.value_or(0);
  for (const auto& [start, tenant] : tenants) {
    if (start - offset >= bytes) break;
    offset = std::max(offset, tenant.end);
  }
  if (offset != at.value_or(offset) || offset + bytes > held->bytes()) return nullptr;
  auto extent = std::make_shared<const Extent>(Extent{std::move(held), offset});
  tenants[offset] = {extent, offset + bytes};
  return extent;
}

absl::StatusOr<std::shared_ptr<const Extent>> SlabPool::Allocate(int64_t bytes,
                                                                 const Extent* predecessor) {
  bytes = CeilDiv(bytes, kAlignment) * kAlignment;
  if (bytes > kSlabBytes / 2) {
    BLOCKGEMM_ASSIGN_OR_RETURN(std::shared_ptr<const Slab> own, create_(bytes));
    return std::make_shared<const Extent>(Extent{std::move(own), 0});
  }
  const absl::MutexLock lock(&mutex_);
  std::erase_if(shared_, [](const SharedSlab& each) { return each.slab.expired(); });
  const auto beside = std::ranges::find_if(shared_, [&](const SharedSlab& each) {
    return predecessor != nullptr && each.slab.lock() == predecessor->slab;
  });
  if (beside != shared_.end()) {
    if (auto extent = Place(bytes, predecessor->offset, beside->lineage); extent.ok())
      return extent;
  }
  return Place(bytes, std::nullopt, ++lineages_);
}

absl::StatusOr<std::shared_ptr<const Extent>> SlabPool::Place(int64_t bytes,
                                                              std::optional<int64_t> at,
                                                              int64_t lineage) {
  for (SharedSlab& each : shared_) {
    if (at && each.lineage != lineage) continue;
    if (auto extent = each.Take(bytes, at)) return extent;
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::shared_ptr<const Slab> fresh, create_(kSlabBytes));
  shared_.push_back({.slab = fresh, .lineage = lineage});
  return shared_.back().Take(bytes, at);
}

}  // namespace blockgemm

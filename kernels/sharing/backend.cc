#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "base/status.h"
#include "kernels/forwarding_backend.h"
#include "kernels/sharing/device.h"

namespace blockgemm {
namespace {

class SharingBackend final : public ForwardingBackend {
 public:
  SharingBackend(std::unique_ptr<Backend> backend, std::unique_ptr<SharingDevice> device)
      : ForwardingBackend(std::move(backend)),
        device_(std::move(device)),
        info_(ForwardingBackend::device()),
        pool_([this](int64_t bytes) { return device_->CreateSlab(bytes); }) {
    info_.uuid = device_->info().uuid;
  }

  const DeviceInfo& device() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Weight>> Load(const WeightSource& source, int threads) override {
    const int64_t bytes = WeightBytes(source.spec());
    const Weight* old = source.predecessor();
    const auto predecessor = old && old->device_bytes() == bytes ? ExtentOf(*old) : nullptr;
    BLOCKGEMM_ASSIGN_OR_RETURN(const auto extent, pool_.Allocate(bytes, predecessor.get()));
    std::shared_ptr<void> memory(extent, extent->slab->data() + extent->offset);
    BLOCKGEMM_ASSIGN_OR_RETURN(auto weight, device_->Pack(source, threads, std::move(memory)));
    const absl::MutexLock lock(&mutex_);
    std::erase_if(extents_, [](const auto& each) { return each.second.expired(); });
    extents_[weight.get()] = extent;
    return weight;
  }

  std::optional<WeightShare> Share(const Weight& weight) const override {
    const std::shared_ptr<const Extent> extent = ExtentOf(weight);
    return WeightShare{extent->slab, extent->offset, device_->Layout(weight.spec())};
  }

 private:
  std::shared_ptr<const Extent> ExtentOf(const Weight& weight) const {
    const absl::MutexLock lock(&mutex_);
    return extents_.at(&weight).lock();
  }

  const std::unique_ptr<SharingDevice> device_;
  DeviceInfo info_;
  SlabPool pool_;
  mutable absl::Mutex mutex_;
  std::map<const Weight*, std::weak_ptr<const Extent>> extents_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Backend> ShareWeights(std::unique_ptr<Backend> backend,
                                      std::unique_ptr<SharingDevice> device) {
  return std::make_unique<SharingBackend>(std::move(backend), std::move(device));
}

}  // namespace blockgemm

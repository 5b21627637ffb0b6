// A weight on the device.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "kernels/weight.h"
#include "server/metrics/meter.h"
#include "server/weights/ledger.h"

namespace blockgemm::server {

struct StoredWeight {
  Ledger::Entry reservation;
  std::unique_ptr<Weight> weight;
  std::string version;
  std::unique_ptr<UsageMeter> meter;
  mutable std::atomic<int> leases = 0;
  // A caller has mapped this version or an earlier one, and may want the next at the same address.
  mutable std::atomic<bool> keeps_place = false;
};

// Keeps a weight on the device, even after its name is deleted or reused. Cheap to let go of.
using WeightHandle = std::shared_ptr<const StoredWeight>;

// A mapped caller's handle. Unlike a call's it lasts, so dropping the others would free nothing.
class Lease {
 public:
  explicit Lease(WeightHandle handle) : handle_(std::move(handle)) {
    ++handle_->leases;
    handle_->keeps_place = true;
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { --handle_->leases; }

 private:
  const WeightHandle handle_;
};

}  // namespace blockgemm::server

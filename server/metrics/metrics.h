// What Prometheus scrapes. A call records through references that were looked up beforehand.
// docs/metrics.md lists the series. No label holds a caller's text.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/messages.h"

namespace prometheus {
class Counter;
class Exposer;
class Histogram;
class Registry;
template <typename T>
class Family;
}  // namespace prometheus

namespace blockgemm::server {

// Counts outcomes by status code. A code's series appears when it first occurs.
class CodeCounter {
 public:
  CodeCounter(prometheus::Family<prometheus::Counter>& family, std::string label,
              std::string value);
  void Count(absl::StatusCode code);

 private:
  prometheus::Counter& CounterOf(absl::StatusCode code);

  prometheus::Family<prometheus::Counter>& family_;
  const std::string label_;
  const std::string value_;
  std::array<std::atomic<prometheus::Counter*>, 17> counters_ = {};
};

// The stage histograms of one shape.
struct ShapeLatency {
  // The stages of a call that was never launched are its wait and its total.
  void Observe(const Timings& timings, bool launched) const;

  prometheus::Histogram& queue;
  prometheus::Histogram& copy_in;
  prometheus::Histogram& device;
  prometheus::Histogram& copy_out;
  prometheus::Histogram& total;
};

// Thread-safe. What it hands out lasts as long as it does.
class Metrics {
 public:
  explicit Metrics(int64_t max_shapes);
  ~Metrics();

  CodeCounter Rpcs(std::string_view method);
  CodeCounter Calls(std::string_view transport);
  // Once there are `max_shapes`, new shapes share their format's "other".
  const ShapeLatency& Latency(const WeightShape& shape, int64_t m);
  void ObserveLaunch(int64_t calls);

  // A gauge that is read at each scrape, until StopServing.
  void Watch(std::string name, std::string help, std::function<int64_t()> read);

  // Serves /metrics on HOST:PORT, and returns the port.
  absl::StatusOr<int> Serve(const std::string& address);
  void StopServing();

 private:
  class Gauges;
  using ShapeKey = std::tuple<Format, int64_t, int64_t, int64_t>;  // With m, n, k; zeros for other.

  const int64_t max_shapes_;
  const std::shared_ptr<prometheus::Registry> registry_;
  const std::shared_ptr<Gauges> gauges_;
  prometheus::Family<prometheus::Counter>& rpcs_;
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Family<prometheus::Histogram>& durations_;
  prometheus::Histogram& launches_;
  absl::Mutex mutex_;
  std::map<ShapeKey, ShapeLatency> shapes_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace blockgemm::server

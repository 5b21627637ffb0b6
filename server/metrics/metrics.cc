#include "server/metrics/metrics.h"

#include <bit>
#include <exception>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/formats/names.h"
#include "prometheus/collectable.h"
#include "prometheus/counter.h"
#include "prometheus/exposer.h"
#include "prometheus/histogram.h"
#include "prometheus/metric_family.h"
#include "prometheus/registry.h"

namespace blockgemm::server {
namespace {

std::vector<double> Doubling(double first, int count) {
  std::vector<double> bounds(count);
  for (int i = 0; i < count; ++i) bounds[i] = first * static_cast<double>(int64_t{1} << i);
  return bounds;
}

std::string SizeLabel(int64_t size) { return size == 0 ? "other" : absl::StrCat(size); }

}  // namespace

CodeCounter::CodeCounter(prometheus::Family<prometheus::Counter>& family, std::string label,
                         std::string value)
    : family_(family), label_(std::move(label)), value_(std::move(value)) {
  CounterOf(absl::StatusCode::kOk);
}

prometheus::Counter& CodeCounter::CounterOf(absl::StatusCode code) {
  std::atomic<prometheus::Counter*>& counter = counters_.at(static_cast<size_t>(code));
  // Threads that race here are given the same series.
  if (counter == nullptr) {
    counter = &family_.Add({{label_, value_}, {"code", absl::StatusCodeToString(code)}});
  }
  return *counter;
}

void CodeCounter::Count(absl::StatusCode code) { CounterOf(code).Increment(); }

void ShapeLatency::Observe(const Timings& timings, bool launched) const {
  queue.Observe(absl::ToDoubleSeconds(timings.queue));
  total.Observe(absl::ToDoubleSeconds(timings.total));
  if (!launched) return;
  copy_in.Observe(absl::ToDoubleSeconds(timings.copy_in));
  device.Observe(absl::ToDoubleSeconds(timings.device));
  copy_out.Observe(absl::ToDoubleSeconds(timings.copy_out));
}

class Metrics::Gauges final : public prometheus::Collectable {
 public:
  struct Gauge {
    std::string name;
    std::string help;
    std::function<int64_t()> read;
  };

  void Add(Gauge gauge) {
    const absl::MutexLock lock(&mutex_);
    gauges_.push_back(std::move(gauge));
  }

  void Clear() {
    const absl::MutexLock lock(&mutex_);
    gauges_.clear();
  }

  std::vector<prometheus::MetricFamily> Collect() const override {
    std::vector<prometheus::MetricFamily> families;
    const absl::MutexLock lock(&mutex_);
    for (const Gauge& gauge : gauges_) {
      prometheus::ClientMetric sample;
      sample.gauge.value = static_cast<double>(gauge.read());
      families.push_back({gauge.name, gauge.help, prometheus::MetricType::Gauge, {sample}});
    }
    return families;
  }

 private:
  mutable absl::Mutex mutex_;
  std::vector<Gauge> gauges_ ABSL_GUARDED_BY(mutex_);
};

Metrics::Metrics(int64_t max_shapes)
    : max_shapes_(max_shapes),
      registry_(std::make_shared<prometheus::Registry>()),
      gauges_(std::make_shared<Gauges>()),
      rpcs_(prometheus::BuildCounter()
                .Name("blockgemm_rpcs_total")
                .Help("Finished RPCs. A stream counts once.")
                .Register(*registry_)),
      calls_(prometheus::BuildCounter()
                 .Name("blockgemm_calls_total")
                 .Help("Answered calls, those in streams and shared memory included.")
                 .Register(*registry_)),
      durations_(prometheus::BuildHistogram()
                     .Name("blockgemm_gemm_duration_seconds")
                     .Help("Time in each stage of a Gemm call. m is rounded up to a power of two.")
                     .Register(*registry_)),
      launches_(prometheus::BuildHistogram()
                    .Name("blockgemm_launch_calls")
                    .Help("Calls that shared a launch.")
                    .Register(*registry_)
                    .Add({}, Doubling(1, 7))) {}

Metrics::~Metrics() = default;

CodeCounter Metrics::Rpcs(std::string_view method) {
  return {rpcs_, "method", std::string(method)};
}

CodeCounter Metrics::Calls(std::string_view transport) {
  return {calls_, "transport", std::string(transport)};
}

const ShapeLatency& Metrics::Latency(const WeightShape& shape, int64_t m) {
  ShapeKey key = {shape.format, std::bit_ceil(static_cast<uint64_t>(m)), shape.n, shape.k};
  const absl::MutexLock lock(&mutex_);
  if (!shapes_.contains(key) && std::ssize(shapes_) >= max_shapes_) key = {shape.format, 0, 0, 0};
  if (const auto found = shapes_.find(key); found != shapes_.end()) return found->second;

  const auto stage = [&](const char* name) -> prometheus::Histogram& {
    return durations_.Add({{"format", std::string(NameOf(shape.format))},
                           {"m", SizeLabel(std::get<1>(key))},
                           {"n", SizeLabel(std::get<2>(key))},
                           {"k", SizeLabel(std::get<3>(key))},
                           {"stage", name}},
                          Doubling(2e-6, 23));
  };
  const ShapeLatency latency = {stage("queue"), stage("copy_in"), stage("device"),
                                stage("copy_out"), stage("total")};
  return shapes_.emplace(key, latency).first->second;
}

void Metrics::ObserveLaunch(int64_t calls) { launches_.Observe(static_cast<double>(calls)); }

void Metrics::Watch(std::string name, std::string help, std::function<int64_t()> read) {
  gauges_->Add({std::move(name), std::move(help), std::move(read)});
}

absl::StatusOr<int> Metrics::Serve(const std::string& address) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(address);
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat("cannot serve metrics on ", address,
                                               ": it is in use, or is no HOST:PORT of this host"));
  }
  exposer_->RegisterCollectable(registry_);
  exposer_->RegisterCollectable(gauges_);
  return exposer_->GetListeningPorts().front();
}

void Metrics::StopServing() {
  if (exposer_ == nullptr) return;
  gauges_->Clear();
  // The HTTP server takes two seconds to notice that it should stop. Nobody need wait for that.
  std::thread([exposer = std::move(exposer_)] {}).detach();
}

}  // namespace blockgemm::server

// A real back end behind a gate: tests hold its launches, read what they were, and make them fail.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/forwarding_backend.h"

namespace blockgemm::test {

class FakeBackend final : public ForwardingBackend {
 public:
  struct Launch {
    int64_t rows = 0;
    std::string tactic;  // Of a layer: "GATE_UP+DOWN".
  };

  using ForwardingBackend::ForwardingBackend;

  // While held, no launch returns.
  void Hold();
  void Release();
  // Those that have started.
  std::vector<Launch> launches() const;

  absl::StatusOr<int64_t> MemoryUsedBytes() const override;
  int64_t MaxFfnRows(const WeightShape& gate_up, const WeightShape& down,
                     const FfnOptions& options) const override;
  absl::StatusOr<RunTimes> RunFfn(const FfnStep& gate_up, const FfnStep& down,
                                  const FfnOptions& options,
                                  absl::Span<const FfnRows> pieces) override;
  absl::StatusOr<std::unique_ptr<Weight>> Load(const WeightSource& source, int threads) override;
  std::vector<Tactic> Tactics(const Problem& problem) const override;
  int64_t MaxRows(const WeightShape& shape, const GemmOptions& options) const override;
  absl::StatusOr<RunTimes> Run(const Weight& weight, const Tactic& tactic,
                               const GemmOptions& options, absl::Span<const Rows> pieces,
                               absl::Span<const int32_t> group_rows) override;
  absl::StatusOr<absl::Duration> Time(const Weight& weight, const Problem& problem,
                                      const Tactic& tactic) override;

  std::atomic<int64_t> max_rows = kMaxM;
  std::atomic<bool> lost = false;
  // In place of the real tactics: "split", the first choice up to 4 rows and alone in its order;
  // "narrow", up to 16 rows; and "wide", which shares narrow's order and is timed the fastest.
  std::atomic<bool> made_up_tactics = false;
  mutable std::atomic<int64_t> tactic_queries = 0;
  std::atomic<int64_t> live_weights = 0;
  std::atomic<std::thread::id> last_runner;
  std::atomic<std::thread::id> last_freer;

 private:
  class TrackedWeight;

  // Records a launch, and waits while launches are held.
  absl::Status Begin(Launch launch);
  absl::Status Check() const;
  Tactic RealTactic(const Weight& weight, const Recipe& recipe, const Tactic& tactic) const;

  mutable absl::Mutex mutex_;
  bool open_ = true;
  std::vector<Launch> launches_;
};

}  // namespace blockgemm::test

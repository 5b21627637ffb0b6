#include "server/engine/watchdog.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace blockgemm::server {
namespace {

constexpr absl::Duration kWatchInterval = absl::Milliseconds(100);
constexpr absl::Duration kProbeInterval = absl::Seconds(1);

// A launch takes milliseconds of a GPU, but may take a minute of one busy core.
absl::Duration DefaultPatience(const DeviceInfo& device) {
  return absl::Seconds(device.id == "cpu" ? 600 : 30);
}

}  // namespace

Watchdog::Watchdog(const Backend& backend, Scheduler& scheduler, absl::Duration patience,
                   std::function<void(const absl::Status&)> on_fault)
    : backend_(backend),
      scheduler_(scheduler),
      patience_(patience == absl::ZeroDuration() ? DefaultPatience(backend.device()) : patience),
      on_fault_(std::move(on_fault)),
      watcher_(kWatchInterval, [this] { WatchLaunches(); }),
      prober_(kProbeInterval, [this] { ProbeIfIdle(); }) {}

void Watchdog::WatchLaunches() {
  const Scheduler::Activity now = scheduler_.activity();
  const bool stuck = std::exchange(last_watched_, now) == now && now.busy;
  // Counting ticks leaves out any time for which the whole process was suspended.
  stuck_for_ = stuck ? stuck_for_ + kWatchInterval : absl::ZeroDuration();
  if (stuck_for_ >= patience_) {
    scheduler_.Fail(absl::UnavailableError(
        absl::StrCat("a launch has hung for ", absl::FormatDuration(patience_))));
  }
  if (const absl::Status failure = scheduler_.failure(); !failure.ok() && on_fault_) {
    std::exchange(on_fault_, nullptr)(failure);
  }
}

// Launches show a fault by themselves, and a probe might delay one.
void Watchdog::ProbeIfIdle() {
  const Scheduler::Activity now = scheduler_.activity();
  if (std::exchange(last_probed_, now) != now || now.busy) return;
  if (const absl::Status status = backend_.MemoryUsedBytes().status();
      absl::IsUnavailable(status)) {
    scheduler_.Fail(status);
  }
}

}  // namespace blockgemm::server

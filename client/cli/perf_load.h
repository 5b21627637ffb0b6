// Sends calls from several clients at once, and times each.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/cli/server_flags.h"
#include "client/cpp/client.h"

namespace blockgemm::cli {

struct LoadShape {
  std::string transport = "unary";  // Or "stream", "shm" (X and Y in place) or "shm-copy".
  int clients = 1;                  // Each has a thread and a connection.
  int depth = 1;                    // Calls in flight on each stream.
  // Calls per second from all clients together, arriving at random. With 0, each client sends its
  // next call as soon as it can.
  double rate = 0;
  double seconds = 2;
  double warmup_seconds = 0.2;
};

// A call with a bf16 X, and the bits that it must give.
struct Probe {
  GemmRequest request;
  std::vector<uint16_t> x;
  GemmResult expected;
};

// A client alternates between two, so that neither a stale Y nor another's can pass for right.
using ClientProbes = std::array<Probe, 2>;

struct Sample {
  absl::Duration latency;  // Under a rate, from when the call was due.
  Timings server;
  int merged_calls = 0;
};

struct LoadResult {
  std::vector<Sample> samples;
  absl::Duration elapsed;
  int64_t refused = 0;  // Answered UNAVAILABLE. Any other failure ends the run.
  int64_t checked = 0;
  int64_t wrong = 0;
};

absl::StatusOr<LoadResult> RunLoad(const ServerFlags& server, const LoadShape& shape,
                                   const std::vector<ClientProbes>& probes);

}  // namespace blockgemm::cli

#pragma once

#include <malloc.h>

#include <cstdlib>

#include "absl/synchronization/mutex.h"
#include "grpcpp/version_info.h"

namespace blockgemm {

// Process-wide settings for a program that makes or serves many calls. Call it first in main().
inline void TuneProcessForCalls() {
  // glibc would give each large buffer back to the kernel, and the next message would pay a page
  // fault for every 4 KiB of it.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // Distributions build Abseil with deadlock detection on, and then every mutex, gRPC's too,
  // updates one global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#if GRPC_CPP_VERSION_MINOR >= 83
  // Its event engine adds thread hops to every message, which can cost more than the call itself.
  setenv("GRPC_EXPERIMENTS",
         "-event_engine_client,-event_engine_listener,-event_engine_for_all_other_endpoints,"
         "-event_engine_callback_cq",
         /*replace=*/0);
#endif
}

}  // namespace blockgemm

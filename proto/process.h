#pragma once

#include <malloc.h>

#include "absl/synchronization/mutex.h"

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
}

}  // namespace blockgemm

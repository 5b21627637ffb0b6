#include "kernels/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace blockgemm {

int ThreadsOrCores(int threads) {
  if (threads > 0) return threads;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void ParallelFor(int64_t count, int threads, absl::FunctionRef<void(int64_t, int)> body) {
  std::atomic<int64_t> next = 0;
  const auto work = [&](int thread) {
    for (int64_t index = next++; index < count; index = next++) body(index, thread);
  };
  std::vector<std::jthread> helpers;
  for (int thread = 1; thread < threads && thread < count; ++thread) {
    helpers.emplace_back(work, thread);
  }
  work(0);
}

}  // namespace blockgemm

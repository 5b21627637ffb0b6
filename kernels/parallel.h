// Parallel loops for work that is long enough to pay for starting threads.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace blockgemm {

// `threads` if it is positive, and otherwise the number of cores that this process may run on.
int ThreadsOrCores(int threads);

// Calls `body` once for each index below `count`, handing them out in rising order to up to
// `threads` threads. The caller is thread 0.
void ParallelFor(int64_t count, int threads,
                 absl::FunctionRef<void(int64_t index, int thread)> body);

}  // namespace blockgemm

#include "kernels/weight.h"

#include <algorithm>

#include "absl/synchronization/mutex.h"
#include "base/parallel.h"

namespace blockgemm {

absl::Status ForEachSlab(const WeightSource& source, int threads,
                         absl::FunctionRef<absl::Status(const WeightSlab&, int thread)> visit) {
  std::vector<WeightSlab> slabs(std::max(threads, 1));
  return ForEachSlab(source, absl::MakeSpan(slabs), visit);
}

absl::Status ForEachSlab(const WeightSource& source, absl::Span<WeightSlab> slabs,
                         absl::FunctionRef<absl::Status(const WeightSlab&, int thread)> visit) {
  const WeightShape& shape = source.spec().shape;
  const int64_t per_matrix = CeilDiv(shape.n, kSlabRows);
  const int64_t count = shape.l * per_matrix;

  absl::Mutex mutex;
  std::atomic<int64_t> first_failed = count;
  absl::Status failure;
  ParallelFor(count, static_cast<int>(slabs.size()), [&](int64_t index, int thread) {
    if (index > first_failed) return;
    WeightSlab& slab = slabs[thread];
    slab.matrix = index / per_matrix;
    slab.first_row = index % per_matrix * kSlabRows;
    slab.rows = std::min(kSlabRows, shape.n - slab.first_row);
    absl::Status status = source.Read(slab);
    if (status.ok()) status = visit(slab, thread);
    if (status.ok()) return;
    const absl::MutexLock lock(&mutex);
    if (index > first_failed) return;
    first_failed = index;
    failure = std::move(status);
  });
  return failure;
}

}  // namespace blockgemm

#include "kernels/gpu/multiply/cost.h"

#include <algorithm>
#include <cmath>

namespace blockgemm::gpu {
namespace {

// Nanoseconds, or bytes per nanosecond. bench/fit_cost_model.py fits them to sweeps on an H100.
constexpr double kLaunch = 120;
constexpr double kPrepareLaunch = 943;
constexpr double kPreparePerLateTile = 5.15;  // Of a row that is too long for its registers.
constexpr double kPreparePerByte = 0.000145;
constexpr double kL2Rate = 11600;
constexpr double kL2PerByte = 0.00000322;  // Its traffic takes power from the tensor cores.

}  // namespace

double Overlap(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += (time * time) * (time * time) * (time * time);
  return std::cbrt(std::sqrt(sum));
}

double TimeOfBlocks(double blocks, double resident, double throughput_time, double latency_time) {
  return Overlap({blocks * throughput_time, std::ceil(blocks / resident) * latency_time});
}

double LaunchTime() { return kLaunch; }

double CallTime(const Variant& variant, const Problem& problem, const Load& load,
                double memory_rate) {
  const int k_tiles = KTiles(problem.shape);
  const double weight_bytes =
      static_cast<double>(problem.groups * CeilDiv<int64_t>(problem.shape.n, kBlockRows)) *
      k_tiles * LayoutOf(problem.shape).bytes();
  const double x_bytes =
      static_cast<double>(problem.m * problem.shape.k) * (2 + SizeOf(variant.unit));
  const int late_tiles =
      std::max(k_tiles - kPrepareWarps * kLanes * kHeldChunks * kChunkK / kTileK, 0);
  const double prepare =
      variant.feed == Feed::kFused
          ? 0
          : kPrepareLaunch + kPreparePerLateTile * late_tiles + kPreparePerByte * x_bytes;
  const double transfer = Overlap({weight_bytes / memory_rate, load.l2_bytes / kL2Rate});
  const double last = Overlap({transfer * load.last_bytes, load.busiest * load.last_time});
  const double earlier =
      Overlap({transfer * (1 - load.last_bytes), load.busiest * (1 - load.last_time)});
  return kLaunch + prepare + load.exposed + load.l2_bytes * kL2PerByte + earlier + last;
}

}  // namespace blockgemm::gpu

// Brings back, at the start, what --preload, --store and --tuning-file hold.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tuning.h"
#include "server/options.h"
#include "server/weights/registry.h"

namespace blockgemm::server {

struct Recovery {
  std::vector<std::string> warnings;
  // With those set aside at earlier starts, so that a restart does not bury the news.
  int64_t corrupt_entries = 0;
};

// Fills `registry` and `tuned`, and gives the registry its store. Damaged files are passed over.
// Any other reason not to serve an entry, such as a lack of room, is an error.
absl::StatusOr<Recovery> Recover(const Options& options, Registry& registry, TuningTable& tuned);

// Where tuned tactics are saved; empty for nowhere.
std::string TuningFileOf(const Options& options);

}  // namespace blockgemm::server

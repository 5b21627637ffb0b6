// blockgemm perf: a load generator that also checks a sample of the answers.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "client/cli/commands.h"
#include "client/cli/perf_load.h"
#include "client/cli/server_flags.h"

namespace blockgemm::cli {

struct PerfFlags {
  ServerFlags server;
  ProblemFlags problem;  // A described weight is made up, uploaded and deleted again.
  LoadShape load;
  std::string csv_path;
};

absl::Status Perf(const Client& client, const PerfFlags& flags);

}  // namespace blockgemm::cli

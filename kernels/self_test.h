// Holds each kernel family of a back end to the reference before it may serve.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kernels/backend.h"

namespace blockgemm {

struct FamilyReport {
  std::string family;  // As Tactic::family.
  int launches = 0;
  int failures = 0;
  std::vector<std::string> examples;  // The first failure in each format.

  bool passed() const { return failures == 0; }
};

struct SelfTestReport {
  // Several lines, for a person to read or send in.
  std::string ToString() const;

  DeviceInfo device;
  std::vector<FamilyReport> families;  // By name.
  std::string unserved;                // A kind of call that no passing family takes, or empty.
  absl::Duration elapsed;
};

// Runs every tactic of every format on small cases. A wrong answer or a failed launch goes into
// the report; the error is for a device that cannot even load a small weight.
absl::StatusOr<SelfTestReport> SelfTest(Backend& backend);

// `backend`, offering only the families that passed. FAILED_PRECONDITION if they do not serve
// every kind of call.
absl::StatusOr<std::unique_ptr<Backend>> KeepPassingFamilies(std::unique_ptr<Backend> backend,
                                                             const SelfTestReport& report);

}  // namespace blockgemm

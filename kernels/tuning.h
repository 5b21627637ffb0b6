// The tactics that measured best, and the JSON file that keeps them between runs.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/call.h"

namespace blockgemm {

class Backend;

// An entry serves all problems whose m and groups round up to the same powers of two. Thread-safe.
class TuningTable {
 public:
  // `device` is DeviceInfo::model. Entries made for another device or build are never loaded.
  TuningTable(std::string device, std::string build)
      : device_(std::move(device)), build_(std::move(build)) {}

  void Set(const Problem& problem, std::string_view tactic);
  std::optional<std::string> Find(const Problem& problem) const;
  int64_t size() const;
  // Grows whenever entries are set or added.
  int64_t revision() const;
  // A warning for each entry whose tactic `backend` does not offer, as after a slip in an editor.
  std::vector<std::string> Unusable(const Backend& backend) const;

  std::string ToJson() const;
  // Adds the entries of `json`, and returns a warning for each other device or build whose entries
  // it ignored. A malformed text is INVALID_ARGUMENT and adds nothing.
  absl::StatusOr<std::vector<std::string>> AddJson(std::string_view json);

  // The same through a file. Save is atomic and durable, and keeps the file's other entries.
  absl::Status Save(const std::string& path) const;
  absl::StatusOr<std::vector<std::string>> Load(const std::string& path);

 private:
  // Format, element, scale groups, l, n, k, wide scales, m, groups, recipe, accumulation.
  using Key = std::tuple<Format, Element, std::string, int64_t, int64_t, int64_t, bool, int64_t,
                         int64_t, std::string, Accumulation>;
  static Key KeyOf(const Problem& problem);

  const std::string device_;
  const std::string build_;
  mutable absl::Mutex mutex_;
  std::map<Key, std::string> tactics_ ABSL_GUARDED_BY(mutex_);
  int64_t revision_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace blockgemm

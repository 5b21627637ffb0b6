// absl::Status in tests.
#pragma once

#include <gmock/gmock.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace blockgemm::test {

// Ends the running test, by an exception that GoogleTest reports, unless all is well.
inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Matches the text of a Status with this code whose message holds each of `parts`.
template <typename... Parts>
auto IsError(absl::StatusCode code, const Parts&... parts) {
  return testing::ResultOf([](const absl::Status& status) { return status.ToString(); },
                           testing::AllOf(testing::StartsWith(absl::StatusCodeToString(code)),
                                          testing::HasSubstr(parts)...));
}

template <typename... Parts>
auto IsInvalid(const Parts&... parts) {
  return IsError(absl::StatusCode::kInvalidArgument, parts...);
}

}  // namespace blockgemm::test

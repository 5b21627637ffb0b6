// From the address that a user gives to the servers behind it. Private to the library.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace blockgemm {

struct Endpoint {
  std::string address;
  std::string authority;  // The name that it was found under, if any, which TLS then checks.
};

// The addresses between the commas, without repeats.
absl::StatusOr<std::vector<std::string>> SplitAddresses(std::string_view text);

// Whether the address is dns:///NAME:PORT, which stands for every host of that name.
bool IsDnsName(std::string_view address);

// Looks such a name up, and passes any other address through. A host with addresses of both
// families would count twice, so those of IPv6 are used only where there are no others.
absl::StatusOr<std::vector<Endpoint>> LookUp(const std::string& address);

}  // namespace blockgemm

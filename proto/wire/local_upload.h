// The socket over which UploadLocally passes its memory. The caller listens and the server
// connects, so that the server needs no listener, and a caller on another host is simply not there.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"

namespace blockgemm {

// A ticket's first half names the socket, which anyone on the host can see. Its second half shows
// the caller that it is the server who has connected.
inline constexpr size_t kUploadTicketBytes = 32;

inline std::string UploadSocketOf(std::string_view ticket) {
  return "blockgemm-upload-" +
         absl::BytesToHexString(std::string(ticket.substr(0, kUploadTicketBytes / 2)));
}

inline std::string_view UploadSecretOf(std::string_view ticket) {
  return ticket.substr(kUploadTicketBytes / 2);
}

}  // namespace blockgemm

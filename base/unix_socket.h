// Addresses of Unix sockets, and the message that passes a descriptor over one. Standard C++ only.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <string_view>

#include "base/descriptor.h"

namespace blockgemm {

// A name in the abstract namespace of Unix sockets.
class AbstractAddress {
 public:
  explicit AbstractAddress(std::string_view name)
      : name_bytes_(name.copy(address_.sun_path + 1, sizeof(address_.sun_path) - 1)) {}

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  socklen_t size() const {
    return static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name_bytes_);
  }

 private:
  sockaddr_un address_ = {.sun_family = AF_UNIX};
  size_t name_bytes_;
};

// The one-byte message that carries a descriptor.
struct DescriptorMessage {
  DescriptorMessage() = default;
  DescriptorMessage(const DescriptorMessage&) = delete;
  DescriptorMessage& operator=(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec body = {.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
  msghdr header = {.msg_iov = &body,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

// Does not wait.
inline bool SendDescriptor(int socket, int descriptor) {
  DescriptorMessage message;
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_len = CMSG_LEN(sizeof(descriptor));
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &descriptor, sizeof(descriptor));
  return sendmsg(socket, &message.header, MSG_NOSIGNAL | MSG_DONTWAIT) == 1;
}

// Waits if the socket is a blocking one. Invalid, with errno set, if no descriptor comes.
inline FileDescriptor ReceiveDescriptor(int socket) {
  DescriptorMessage message;
  const ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC));
  if (received < 0) return FileDescriptor();
  const cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  if (received == 0 || control == nullptr || control->cmsg_type != SCM_RIGHTS) {
    errno = ECONNREFUSED;
    return FileDescriptor();
  }
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(control), sizeof(descriptor));
  return FileDescriptor(descriptor);
}

}  // namespace blockgemm

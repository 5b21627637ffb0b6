// gRPC over HTTP/2, one RPC at a time. It never waits: Pump moves what can be moved now.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/core/call.h"
#include "client/core/http2/inbox.h"
#include "client/core/http2/outbox.h"
#include "client/core/http2/socket.h"

struct nghttp2_session;

namespace blockgemm::core {

// For one thread at a time.
class Session {
 public:
  Session(Socket socket, const Endpoint& endpoint, const Credentials& credentials);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // Returns whether the server showed life, by sending or by making room.
  bool Pump(bool receive);
  void Ping();
  // Gives the connection up, and ends its RPC with `cause`.
  void Break(const Status& cause);

  // The last RPC must have been cancelled.
  void Start(std::string_view path, Clock::time_point deadline, Inbox inbox);
  // Queues one message, whose pieces must last until `sent()` or Cancel.
  void Send(std::span<const Bytes> pieces);
  void CloseSend();
  Reply Take();
  // Ends the RPC if it has not ended. From then on none of the caller's memory is touched.
  void Cancel();

  bool sent() const { return unsent_bytes_ == 0 && outbox_.empty() && !socket_.blocked(); }
  const Inbox& inbox() const { return inbox_; }
  // How the RPC ended, if it has.
  const std::optional<Status>& outcome() const { return outcome_; }
  // Whether it ended with the connection, rather than by the server's verdict on it.
  bool lost() const { return lost_; }

  bool greeted() const { return greeted_; }
  // Whether it can take another RPC.
  bool usable() const;
  const Socket& socket() const { return socket_; }

 private:
  struct Callbacks;

  bool ReceiveAll();
  void Credit();
  void Flush();
  void End(Status status);
  void Abandon();

  Socket socket_;
  const std::string authority_;
  const std::string authorization_;
  const std::string_view scheme_;
  nghttp2_session* http_ = nullptr;
  Outbox outbox_;
  std::vector<uint8_t> buffer_;
  bool greeted_ = false;
  std::optional<Status> broken_;

  // The RPC.
  int32_t stream_ = 0;  // 0 while none is open.
  std::vector<Bytes> unsent_;
  size_t unsent_bytes_ = 0;
  std::array<uint8_t, 5> prefix_ = {};
  bool closing_ = false;
  Inbox inbox_;
  size_t frame_left_ = 0;  // Of the data that is arriving.
  size_t held_ = 0;        // Bytes that wait behind a whole message, and leave the server no room.
  int http_status_ = 0;
  std::optional<Code> grpc_status_;
  std::string grpc_message_;
  std::optional<Status> outcome_;
  bool lost_ = false;
};

}  // namespace blockgemm::core

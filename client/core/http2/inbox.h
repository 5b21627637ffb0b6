// Puts an RPC's messages together from the bytes that arrive. In a call's reply it finds where Y
// starts, so that the rest of Y can be received in its final place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "client/core/call.h"
#include "client/core/status.h"

namespace blockgemm::core {

// What bounds the replies that have come and are not yet taken.
enum class Backlog : uint8_t { kFlowControl, kCaller };

class Inbox {
 public:
  using OutputOf = std::function<Output(uint64_t id)>;

  // For messages that hold no tensor.
  Inbox() = default;
  // For replies to calls. That of a `unary` call is made into a GemmStreamResponse too.
  Inbox(OutputOf output_of, std::optional<Kind> unary, Backlog backlog = Backlog::kFlowControl)
      : output_of_(std::move(output_of)), unary_(unary), backlog_(backlog) {}

  // Bytes that already lie at the start of `awaited()` are not copied.
  Status Feed(Bytes bytes);
  // Where the next bytes belong, if they are Y's.
  MutableBytes awaited() const { return y_left_; }

  bool expects_calls() const { return output_of_ != nullptr; }
  bool within_message() const { return !prefix_.empty(); }
  bool empty() const { return whole_.empty(); }
  // Whether the server is to get no room for what arrives now.
  bool holds_back() const { return backlog_ == Backlog::kFlowControl && !empty(); }
  Reply Take();

 private:
  Status BeginMessage();
  Status FindY();

  OutputOf output_of_;
  std::optional<Kind> unary_;
  Backlog backlog_ = Backlog::kFlowControl;
  std::deque<Reply> whole_;

  std::string prefix_;  // gRPC's five bytes before each message.
  Reply current_;
  size_t message_left_ = 0;
  bool seeking_y_ = false;
  MutableBytes y_left_;
};

}  // namespace blockgemm::core

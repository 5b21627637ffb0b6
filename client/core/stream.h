// Pipelined calls over one GemmStream.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "client/core/server.h"

namespace blockgemm::core {

// One thread may send while another receives. Destroying it cancels what is left.
class Stream {
 public:
  explicit Stream(std::shared_ptr<Server> server, Backlog backlog = Backlog::kFlowControl)
      : server_(std::move(server)), backlog_(backlog) {}

  // The rest needs this to have succeeded. `patience` is for connecting, not for the stream.
  Status Open(const Patience& patience);

  // The server drops the call if it is not launched by `patience.deadline`. The operands are free
  // on return, and `out` when the reply has come. Ids count from 0.
  Status Send(const Request& request, const Output& out, const Patience& patience);
  uint64_t next_id() const { return next_id_; }
  void CloseSend() { rpc_->CloseSend(); }
  // As Connection::Receive. A call's own failure is in its reply.
  Status Receive(std::optional<Reply>& reply, const Patience& patience);
  void Cancel() { rpc_->Cancel(); }

 private:
  Output TakeOutput(uint64_t id);

  const std::shared_ptr<Server> server_;
  const Backlog backlog_;
  uint64_t next_id_ = 0;
  std::mutex mutex_;
  std::unordered_map<uint64_t, Output> outputs_;
  Rpc rpc_;  // Last, so that it is cancelled before the rest goes.
};

}  // namespace blockgemm::core

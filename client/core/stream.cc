#include "client/core/stream.h"

#include <functional>
#include <string>

namespace blockgemm::core {

Status Stream::Open(const Patience& patience) {
  BLOCKGEMM_TRY(server_->Connect(patience, rpc_));
  rpc_->Start(std::string(kServicePath) + "GemmStream", Clock::time_point::max(),
              Inbox(std::bind_front(&Stream::TakeOutput, this), std::nullopt, backlog_),
              /*duplex=*/true);
  rpc_->Tend();
  return {};
}

Status Stream::Send(const Request& request, const Output& out, const Patience& patience) {
  // Giving up on half a message would end the other calls too.
  const Patience unhurried = {.interrupted = patience.interrupted,
                              .cancellation = patience.cancellation};
  WireRequest wire(request);
  wire.Enclose(next_id_, patience.deadline);
  BLOCKGEMM_TRY(server_->CheckSize(wire.size(), unhurried));
  if (rpc_->ended()) return Unavailable("the stream has ended");
  const uint64_t id = next_id_++;
  if (!out.bytes.empty()) {
    const std::lock_guard lock(mutex_);
    outputs_[id] = out;
  }
  return rpc_->Send(wire.pieces(), /*last=*/false, unhurried);
}

Status Stream::Receive(std::optional<Reply>& reply, const Patience& patience) {
  Status status = rpc_->Receive(reply, patience);
  if (reply && reply->y.empty()) TakeOutput(reply->id());
  return status;
}

Output Stream::TakeOutput(uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto node = outputs_.extract(id);
  return node.empty() ? Output() : node.mapped();
}

}  // namespace blockgemm::core

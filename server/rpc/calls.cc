#include "server/rpc/calls.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "kernels/errors.h"
#include "kernels/status.h"

namespace blockgemm::server {
namespace {

// Room in a reply for all that is not Y.
constexpr int64_t kReplyHeadBytes = 1024;

// How often an idle thread looks for a turn left lying, and for how long after the last request.
constexpr absl::Duration kWatchInterval = absl::Microseconds(250);
constexpr std::chrono::milliseconds kWatchTime(5);
// A client counts as pipelining for this many calls after two of them overlapped.
constexpr int64_t kPipelineMemory = 32;

// What a reply holds until the network has taken it, so that unread replies count as in flight.
struct Output {
  Staging::Block y;
  Ledger::Entry admission;
};

Clock::time_point DeadlineOf(const grpc::ServerContext& context, Clock::time_point now) {
  const std::chrono::system_clock::time_point deadline = context.deadline();
  if (deadline == std::chrono::system_clock::time_point::max()) return Clock::time_point::max();
  return now + (deadline - std::chrono::system_clock::now());
}

}  // namespace

// A stream's threads take turns to read, and each then runs and answers the call that it read. So a
// call never changes threads, yet reading, computing and writing overlap. Threads start as needed,
// up to the stream's depth; when all are stuck behind unread replies, nobody reads.
//
// Waking the next reader takes as long as a small call, and is wasted on a client that waits for
// each reply. So until a client is seen to pipeline, the turn is only left lying: its thread comes
// back for it, and an idle one looks in now and then in case that takes long.
class CallHandlers::Pipeline {
 public:
  Pipeline(CallHandlers& handlers, grpc::ServerContext& context, Stream& stream)
      : handlers_(handlers), context_(context), stream_(stream) {}

  void Serve() {
    Work();
    // Only the thread whose turn it is adds a helper, and the turns have ended.
    for (std::thread& helper : helpers_) helper.join();
  }

 private:
  void Work() {
    while (TakeTurn()) {
      grpc::ByteBuffer request;
      if (!stream_.Read(&request)) break;
      Answer(request);
    }
    const absl::MutexLock lock(&mutex_);
    ended_ = true;
    turn_.SignalAll();
  }

  bool TakeTurn() {
    // One stream of large calls must leave room for other callers.
    const int64_t share = handlers_.options_.max_in_flight_bytes / 8;
    const absl::MutexLock lock(&mutex_);
    ++idle_;
    while (!ended_ && (reading_ || held_bytes_ > share)) {
      if (watched_ || Clock::now() - last_read_ > kWatchTime) {
        turn_.Wait(&mutex_);
      } else {
        watched_ = true;
        turn_.WaitWithTimeout(&mutex_, kWatchInterval);
        watched_ = false;
      }
    }
    --idle_;
    reading_ = true;
    return !ended_;
  }

  void PassTurn(int64_t bytes) {
    const absl::MutexLock lock(&mutex_);
    reading_ = false;
    held_bytes_ += bytes;
    last_read_ = Clock::now();
    calls_since_overlap_ = unanswered_++ > 0 ? 0 : calls_since_overlap_ + 1;
    if (watched_ && calls_since_overlap_ > kPipelineMemory) return;
    if (idle_ > 0) {
      turn_.Signal();
    } else if (std::ssize(helpers_) + 1 < handlers_.options_.stream_depth) {
      helpers_.emplace_back([this] { Work(); });
    }
  }

  absl::Status Accept(grpc::ByteBuffer& request, Accepted& accepted) {
    const Clock::time_point arrival = Clock::now();
    Payload x;
    BLOCKGEMM_RETURN_IF_ERROR(Split(request, kStreamX, *accepted.message, x));
    return handlers_.Accept(context_, arrival, x, accepted);
  }

  void Answer(grpc::ByteBuffer& request) {
    StackMessage<v1::GemmStreamResponse> response;
    absl::StatusOr<grpc::Slice> y;
    int64_t bytes = 0;
    {
      Accepted accepted;
      const absl::Status status = Accept(request, accepted);
      if (status.ok()) bytes = static_cast<int64_t>(request.Length()) + accepted.call->y_bytes();
      request.Clear();
      PassTurn(bytes);
      response->set_id(accepted.message->id());
      y = status.ok() ? handlers_.Run(*accepted.call, *response->mutable_gemm()) : status;
    }
    if (!y.ok()) Encode(y.status(), *response->mutable_error());
    handlers_.stream_calls_.Count(y.status().code());
    const grpc::ByteBuffer reply = Join(*response, kStreamY, std::move(y).value_or(grpc::Slice()));
    --unanswered_;
    {
      const absl::MutexLock lock(&writing_);
      stream_.Write(reply);  // If the client has gone, the next read says so.
    }
    const absl::MutexLock lock(&mutex_);
    held_bytes_ -= bytes;
  }

  CallHandlers& handlers_;
  grpc::ServerContext& context_;
  Stream& stream_;
  absl::Mutex writing_;
  absl::Mutex mutex_;
  absl::CondVar turn_;
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  int idle_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t held_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool watched_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point last_read_ ABSL_GUARDED_BY(mutex_);
  int64_t calls_since_overlap_ ABSL_GUARDED_BY(mutex_) = kPipelineMemory;
  std::atomic<int> unanswered_ = 0;
  std::vector<std::thread> helpers_;
};

CallHandlers::CallHandlers(Engine& engine, Staging& staging, Metrics& metrics,
                           const Options& options)
    : engine_(engine),
      staging_(staging),
      options_(options),
      unary_calls_(metrics.Calls("unary")),
      stream_calls_(metrics.Calls("stream")) {}

absl::Status CallHandlers::Accept(grpc::ServerContext& context, Clock::time_point arrival,
                                  const Payload& x, Accepted& accepted) {
  const v1::GemmStreamRequest& message = *accepted.message;
  if (message.has_ffn()) return absl::UnimplementedError("this server has no Ffn");
  if (!message.has_gemm()) return Invalid("the request has neither gemm nor ffn");
  BLOCKGEMM_ASSIGN_OR_RETURN(GemmRequest request, Decode(message.gemm()));
  if (message.gemm().has_output()) return Invalid("output: is only for shared memory");
  BLOCKGEMM_ASSIGN_OR_RETURN(const Clock::time_point deadline,
                             DeadlineAfter(arrival, message.timeout_seconds()));
  if (message.gemm().x().has_data()) {
    accepted.x = staging_.Allocate(static_cast<int64_t>(x.size));
    x.CopyTo(accepted.x.get());
    std::get<Tensor>(request.x).data = {accepted.x.get(), x.size};
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(
      accepted.call,
      engine_.Admit(request, {"max_message_bytes", options_.max_message_bytes - kReplyHeadBytes}));
  accepted.call->arrival = arrival;
  accepted.call->deadline = std::min(deadline, DeadlineOf(context, arrival));
  accepted.call->cancelled = [&context] { return context.IsCancelled(); };
  return absl::OkStatus();
}

absl::StatusOr<grpc::Slice> CallHandlers::Run(Call& call, v1::GemmResponse& response) {
  auto output = std::make_unique<Output>();
  output->y = staging_.Allocate(call.y_bytes());
  call.rows.y = output->y.get();
  engine_.scheduler().Run(call);
  call.Record();
  BLOCKGEMM_RETURN_IF_ERROR(call.status);
  Encode(call.Result(), response);
  output->admission = std::move(call.admission);
  return grpc::Slice(
      call.rows.y, call.y_bytes(), [](void* held) { delete static_cast<Output*>(held); },
      output.release());
}

absl::Status CallHandlers::Gemm(grpc::ServerContext& context, const grpc::ByteBuffer& request,
                                grpc::ByteBuffer& reply) {
  absl::Status status = [&]() -> absl::Status {
    const Clock::time_point arrival = Clock::now();
    grpc::ByteBuffer wire = request;  // Shares the bytes.
    Accepted accepted;
    Payload x;
    BLOCKGEMM_RETURN_IF_ERROR(Split(wire, kUnaryX, *accepted.message->mutable_gemm(), x));
    BLOCKGEMM_RETURN_IF_ERROR(Accept(context, arrival, x, accepted));
    StackMessage<v1::GemmResponse> response;
    BLOCKGEMM_ASSIGN_OR_RETURN(grpc::Slice y, Run(*accepted.call, *response));
    Join(*response, kUnaryY, std::move(y)).Swap(&reply);
    return absl::OkStatus();
  }();
  unary_calls_.Count(status.code());
  return status;
}

absl::Status CallHandlers::GemmStream(grpc::ServerContext& context, Stream& stream) {
  Pipeline(*this, context, stream).Serve();
  return context.IsCancelled() ? absl::CancelledError() : absl::OkStatus();
}

}  // namespace blockgemm::server

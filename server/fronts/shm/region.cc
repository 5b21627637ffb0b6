#include "server/fronts/shm/region.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "base/allocation.h"
#include "base/errors.h"
#include "base/status.h"
#include "proto/wire/convert.h"
#include "server/fronts/counts.h"
#include "server/fronts/wire.h"

namespace blockgemm::server {
namespace {

constexpr size_t kMaxErrorBytes = 4096;

// A kernel writes Y while it still reads the operands. Only C is read element by element.
template <typename Request>
absl::Status CheckOverlap(const Request& request, Bytes y, DType y_type) {
  int overlaps = 0;
  ForEachOperand(request, [&](Bytes operand) {
    if (!operand.empty() && operand.begin() < y.end() && y.begin() < operand.end()) ++overlaps;
  });
  if constexpr (requires { request.c; }) {
    if (request.c && request.c->data.data() == y.data() && request.c->type == y_type) --overlaps;
  }
  if (overlaps <= 0) return absl::OkStatus();
  return Invalid("output: Y would overlap an operand; it may only lie exactly on a C of its type");
}

template <typename Message, typename Request>
absl::StatusOr<std::unique_ptr<Call>> AdmitInRegion(Engine& engine, MutableBytes data,
                                                    const Message& message, Request& request,
                                                    int64_t& output_bytes) {
  bool all_in_region = message.has_output();
  ForEachOperand(request, [&](Bytes operand) {
    all_in_region = all_in_region && (operand.empty() || Contains(data, operand));
  });
  if (!all_in_region) return Invalid("a call through a region needs a span for Y and each operand");
  BLOCKGEMM_ASSIGN_OR_RETURN(const Bytes room, Decode("output.", message.output(), data));
  BLOCKGEMM_ASSIGN_OR_RETURN(auto call,
                             engine.Admit(request, {"output", std::ssize(room), &output_bytes}));
  BLOCKGEMM_RETURN_IF_ERROR(CheckOverlap(request, room.first(call->y_bytes()), call->y_type));
  call->y = data.data() + message.output().offset();
  return call;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Region>> Region::Create(Backend& backend, int64_t bytes,
                                                       Ledger::Entry slot) {
  std::unique_ptr<Region> region(new Region);
  region->slot_ = std::move(slot);
  region->memory_ = FileDescriptor(memfd_create("blockgemm", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int memory = region->memory_.get();
  // Sealed, a client cannot shrink it and so make the server's next access fault.
  if (memory < 0 || ftruncate(memory, bytes) != 0 ||
      fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ResourceExhaustedError(
        absl::ErrnoToStatus(errno, "cannot create a region").message());
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(region->mapping_, Mapping::Shared(memory, bytes));
  BLOCKGEMM_ASSIGN_OR_RETURN(region->pin_,
                             backend.Pin(region->data().data(), std::ssize(region->data())));
  region->header().magic = kRegionMagic;
  return region;
}

bool Region::HandOver(FileDescriptor socket) {
  socket_ = std::move(socket);
  const FileDescriptor memory = std::move(memory_);
  return SendDescriptor(socket_.get(), memory.get());
}

absl::Status Region::ReadRequest(v1::GemmStreamRequest& message) {
  const RegionHeader& shared = header();
  const size_t size = shared.request_bytes.load();
  if (size > shared.request.size()) {
    return Invalid("request_bytes: is %d; the limit is %d", size, shared.request.size());
  }
  request_.assign(shared.request.data(), size);
  if (!message.ParseFromString(request_)) return Invalid("the request is no GemmStreamRequest");
  if (!message.has_spilled()) return absl::OkStatus();

  BLOCKGEMM_ASSIGN_OR_RETURN(const Bytes spilled, Decode("spilled.", message.spilled(), data()));
  if (spilled.size() > kMaxSpilledBytes) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("spilled.size: is %d; the limit is %d", spilled.size(), kMaxSpilledBytes));
  }
  const grpc::Slice copy(spilled.data(), spilled.size());
  grpc::ByteBuffer wire(&copy, 1);
  BLOCKGEMM_RETURN_IF_ERROR(CheckCounts(wire, *v1::GemmStreamRequest::descriptor()));
  if (message.ParseFromArray(copy.begin(), static_cast<int>(copy.size()))) return absl::OkStatus();
  return Invalid("spilled: is no GemmStreamRequest");
}

absl::StatusOr<std::unique_ptr<Call>> Region::Admit(Engine& engine) {
  const Clock::time_point arrival = Clock::now();
  StackMessage<v1::GemmStreamRequest> message;
  BLOCKGEMM_RETURN_IF_ERROR(ReadRequest(*message));
  id_ = message->id();

  const auto admit = [&](const auto& encoded, auto& request) {
    return AdmitInRegion(engine, data(), encoded, request, output_bytes_);
  };
  BLOCKGEMM_ASSIGN_OR_RETURN(auto call, DecodeCall(*message, data(), arrival, admit));
  call->cancelled = [this, sequence = sequence_] {
    return closed_ || stopped_ || header().cancelled.load() == sequence;
  };
  return call;
}

void Region::Accept(Engine& engine, Scheduler::Waiter& waiter, CodeCounter& outcomes) {
  sequence_ = header().submitted.load();
  id_ = 0;
  output_bytes_ = 0;
  absl::StatusOr<std::unique_ptr<Call>> call = OrUnavailable([&] { return Admit(engine); });
  if (!call.ok()) {
    // This is how a client learns the size of Y. It makes the call again, with more room.
    if (output_bytes_ == 0) outcomes.Count(call.status().code());
    Answer(call.status());
    return;
  }
  call_ = *std::move(call);
  engine.scheduler().Enqueue(*call_, waiter);
}

void Region::AnswerIfFinished(Engine& engine, CodeCounter& outcomes) {
  if (!busy() || !call_->finished) return;
  if (stopped_ && absl::IsCancelled(call_->status)) call_->status = StoppingError();
  outcomes.Count(call_->status.code());  // First, so that a caller's next scrape shows its call.
  Answer(call_->status);
  engine.Record(*call_);
  call_.reset();
}

void Region::Answer(const absl::Status& status) {
  StackMessage<v1::GemmStreamResponse> response;
  response->set_id(id_);
  if (status.ok()) {
    EncodeResult(*call_, *response, data());
  } else {
    Encode(absl::Status(status.code(), status.message().substr(0, kMaxErrorBytes)),
           *response->mutable_error());
    response->mutable_error()->set_output_bytes(output_bytes_);
  }

  RegionHeader& shared = header();
  const bool fits = response->SerializeToArray(shared.reply.data(), std::ssize(shared.reply));
  shared.reply_bytes.store(fits ? response->GetCachedSize() : 0, std::memory_order_relaxed);
  shared.answered.store(sequence_);
  if (shared.client_asleep.load() != 0) FutexWake(shared.answered);
}

}  // namespace blockgemm::server

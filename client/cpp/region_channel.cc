#include "client/cpp/region_channel.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/time.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

namespace blockgemm {
namespace {

using namespace std::chrono_literals;

// Long enough for a decode-sized call, since waking from a futex costs as much as one.
constexpr auto kSpinTime = 200us;
constexpr auto kLivenessInterval = 50ms;
constexpr auto kHandshakeTime = 10s;

}  // namespace

std::unique_ptr<RegionChannel> RegionChannel::Open(std::string_view socket, std::string_view ticket,
                                                   std::string& error, Clock::time_point deadline) {
  const auto fail = [&error](const char* what) {
    error = what + (": " + std::generic_category().message(errno));
    return nullptr;
  };

  FileDescriptor connection(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const AbstractAddress address(socket);
  if (!connection.valid() || connect(connection.get(), address.get(), address.size()) != 0) {
    return fail("shared memory needs the server's host and network namespace");
  }
  const auto left = duration_cast<std::chrono::microseconds>(
      std::clamp<Clock::duration>(deadline - Clock::now(), 1ms, kHandshakeTime));
  const timeval timeout = {.tv_sec = left / 1s, .tv_usec = (left % 1s).count()};
  setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
  if (send(connection.get(), ticket.data(), ticket.size(), MSG_NOSIGNAL) < 0) {
    return fail("cannot send the shared-memory ticket");
  }
  const FileDescriptor memory = ReceiveDescriptor(connection.get());
  struct stat status = {};
  if (!memory.valid() || fstat(memory.get(), &status) != 0) {
    return fail("the server gave no region for the ticket");
  }

  const auto bytes = static_cast<size_t>(status.st_size);
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (base == MAP_FAILED) return fail("cannot map the region");
  std::unique_ptr<RegionChannel> channel(
      new RegionChannel(std::move(connection), {static_cast<uint8_t*>(base), bytes}));
  if (bytes < kRegionDataOffset || channel->header().magic != kRegionMagic) {
    error = "the server's regions have a layout that this client does not know";
    return nullptr;
  }
  return channel;
}

RegionChannel::RegionChannel(FileDescriptor socket, std::span<uint8_t> mapping)
    : socket_(std::move(socket)), mapping_(mapping) {}

RegionChannel::~RegionChannel() { munmap(mapping_.data(), mapping_.size()); }

bool RegionChannel::Submit(std::string_view request) {
  RegionHeader& shared = header();
  if (request.size() > shared.request.size() || !Answered()) return false;
  request.copy(shared.request.data(), request.size());
  shared.request_bytes.store(static_cast<uint32_t>(request.size()), std::memory_order_relaxed);
  // Otherwise an old cancellation would strike again once the sequence has wrapped around.
  shared.cancelled.store(sequence_, std::memory_order_relaxed);
  shared.submitted.store(++sequence_);
  if (shared.server_asleep.load() != 0) send(socket_.get(), "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  return true;
}

RegionChannel::State RegionChannel::Wait(Clock::time_point deadline) {
  const Clock::time_point start = Clock::now();
  const Clock::time_point spin_end = std::min(deadline, start + kSpinTime);
  for (auto now = start; now < spin_end && !Answered(); now = Clock::now()) {
    if (!spinner_.Pause(now - start)) break;
  }
  spinner_.EndWait();
  if (Answered()) return State::kIdle;

  RegionHeader& shared = header();
  shared.client_asleep.store(1);
  bool gone = false;
  for (auto now = Clock::now(); now < deadline && !gone; now = Clock::now()) {
    const uint32_t answered = shared.answered.load();
    if (answered == sequence_) break;
    FutexWait(shared.answered, answered,
              std::min<std::chrono::nanoseconds>(deadline - now, kLivenessInterval));
    gone = !Answered() && ServerGone();
  }
  shared.client_asleep.store(0);
  if (Answered()) return State::kIdle;
  return gone ? State::kServerGone : State::kBusy;
}

void RegionChannel::Cancel() { header().cancelled.store(sequence_); }

void RegionChannel::HangUp() { shutdown(socket_.get(), SHUT_RDWR); }

std::string_view RegionChannel::reply() const {
  const RegionHeader& shared = header();
  return {shared.reply.data(), std::min<size_t>(shared.reply_bytes.load(), shared.reply.size())};
}

// The server sends nothing after the descriptor, so any event is the end of the connection.
bool RegionChannel::ServerGone() const {
  pollfd watched = {.fd = socket_.get(), .events = POLLIN};
  return poll(&watched, 1, 0) > 0;
}

}  // namespace blockgemm

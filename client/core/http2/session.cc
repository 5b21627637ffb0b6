#include "client/core/http2/session.h"

#include <nghttp2/nghttp2.h>

#include <algorithm>
#include <new>
#include <utility>

#include "client/core/http2/grpc_headers.h"

namespace blockgemm::core {
namespace {

// Replies that the server may send ahead of the caller: 250 Gbit/s at a round trip of 1 ms.
constexpr uint32_t kWindowBytes = uint32_t{32} << 20;
constexpr uint32_t kLargestFrameBytes = (uint32_t{1} << 24) - 1;
// nghttp2 keeps a buffer of a frame's size, even for data that it does not copy.
constexpr int64_t kSentFrameBytes = int64_t{1} << 20;
// Takes a small reply in one read. Only the start of a large one passes through it.
constexpr size_t kBufferBytes = size_t{32} << 10;
constexpr size_t kFrameHeaderBytes = 9;

nghttp2_nv Header(std::string_view name, std::string_view value, uint8_t flags = 0) {
  return {const_cast<uint8_t*>(AsBytes(name).data()), const_cast<uint8_t*>(AsBytes(value).data()),
          name.size(), value.size(), flags};
}

std::string_view AsText(const uint8_t* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

Status FromReset(uint32_t error) {
  std::string message = std::string("the server reset the RPC: ") + nghttp2_http2_strerror(error);
  if (error == NGHTTP2_REFUSED_STREAM || error == NGHTTP2_CANCEL) {
    return Unavailable(std::move(message));
  }
  if (error == NGHTTP2_ENHANCE_YOUR_CALM) return {Code::kResourceExhausted, std::move(message)};
  return {Code::kInternal, std::move(message)};
}

}  // namespace

// Frames of an RPC that was cancelled may still come, and are ignored.
struct Session::Callbacks {
  static Session& Of(void* user) { return *static_cast<Session*>(user); }

  static ssize_t SendFrame(nghttp2_session*, const uint8_t* bytes, size_t size, int, void* user) {
    Of(user).outbox_.Copy({bytes, size});
    return static_cast<ssize_t>(size);
  }

  static ssize_t LongestData(nghttp2_session*, uint8_t, int32_t, int32_t, int32_t, uint32_t,
                             void*) {
    return kSentFrameBytes;  // nghttp2 cuts it down to what the server allows.
  }

  static ssize_t PlanData(nghttp2_session*, int32_t stream, uint8_t*, size_t room, uint32_t* flags,
                          nghttp2_data_source*, void* user) {
    const Session& self = Of(user);
    if (stream != self.stream_ || (self.unsent_bytes_ == 0 && !self.closing_)) {
      return NGHTTP2_ERR_DEFERRED;
    }
    *flags |= NGHTTP2_DATA_FLAG_NO_COPY;
    if (self.closing_ && self.unsent_bytes_ <= room) *flags |= NGHTTP2_DATA_FLAG_EOF;
    return static_cast<ssize_t>(std::min(room, self.unsent_bytes_));
  }

  static int SendData(nghttp2_session*, nghttp2_frame*, const uint8_t* header, size_t size,
                      nghttp2_data_source*, void* user) {
    Session& self = Of(user);
    self.outbox_.Copy({header, kFrameHeaderBytes});
    self.unsent_bytes_ -= size;
    for (Bytes& piece : self.unsent_) {
      const size_t part = std::min(size, piece.size());
      self.outbox_.Add(piece.first(part));
      piece = piece.subspan(part);
      size -= part;
    }
    return 0;
  }

  static int BeginFrame(nghttp2_session*, const nghttp2_frame_hd* frame, void* user) {
    Session& self = Of(user);
    const bool plain_data = frame->type == NGHTTP2_DATA && frame->stream_id == self.stream_ &&
                            (frame->flags & NGHTTP2_FLAG_PADDED) == 0;
    self.frame_left_ = plain_data ? frame->length : 0;
    return 0;
  }

  static int TakeData(nghttp2_session* http, uint8_t, int32_t stream, const uint8_t* bytes,
                      size_t size, void* user) {
    Session& self = Of(user);
    nghttp2_session_consume_connection(http, size);
    if (stream != self.stream_ || self.outcome_ || self.http_status_ != 200) return 0;
    self.frame_left_ -= std::min(self.frame_left_, size);
    if (self.inbox_.holds_back()) self.held_ += size;
    if (Status status = self.inbox_.Feed({bytes, size}); !status.ok()) self.End(std::move(status));
    return 0;
  }

  static int TakeHeader(nghttp2_session*, const nghttp2_frame* frame, const uint8_t* name_bytes,
                        size_t name_size, const uint8_t* value_bytes, size_t value_size, uint8_t,
                        void* user) {
    Session& self = Of(user);
    if (frame->hd.stream_id != self.stream_) return 0;
    const std::string_view name = AsText(name_bytes, name_size);
    const std::string_view value = AsText(value_bytes, value_size);
    if (name == ":status") self.http_status_ = static_cast<int>(NumberIn(value));
    if (name == "grpc-status") self.grpc_status_ = CodeOf(NumberIn(value));
    if (name == "grpc-message") self.grpc_message_ = PercentDecoded(value);
    return 0;
  }

  static int EndFrame(nghttp2_session*, const nghttp2_frame* frame, void* user) {
    Session& self = Of(user);
    const nghttp2_frame_hd& header = frame->hd;
    if (header.type == NGHTTP2_SETTINGS) self.greeted_ = true;
    if (header.stream_id != self.stream_ || (header.flags & NGHTTP2_FLAG_END_STREAM) == 0 ||
        (header.type != NGHTTP2_HEADERS && header.type != NGHTTP2_DATA)) {
      return 0;
    }
    if (!self.grpc_status_) {
      self.End(FromHttpStatus(self.http_status_));
    } else if (self.grpc_status_ == Code::kOk && self.inbox_.within_message()) {
      self.End({Code::kInternal, "the server ended the RPC within a message"});
    } else if (self.grpc_status_ == Code::kCancelled) {
      // gRPC's answer while it shuts down. The caller cancelled nothing, and may try again.
      self.End(Unavailable("the server cancelled the RPC, as it does when it stops"));
    } else {
      self.End({*self.grpc_status_, std::move(self.grpc_message_)});
    }
    return 0;
  }

  static int CloseStream(nghttp2_session*, int32_t stream, uint32_t error, void* user) {
    Session& self = Of(user);
    if (stream != self.stream_) return 0;
    if (!self.outcome_) self.lost_ = error == NGHTTP2_REFUSED_STREAM;
    if (!self.outcome_) self.End(FromReset(error));
    self.stream_ = 0;
    return 0;
  }

  static nghttp2_session* NewClient(Session& session) {
    nghttp2_session_callbacks* table = nullptr;
    nghttp2_option* options = nullptr;
    nghttp2_session* http = nullptr;
    if (nghttp2_session_callbacks_new(&table) == 0 && nghttp2_option_new(&options) == 0) {
      nghttp2_session_callbacks_set_send_callback(table, SendFrame);
      nghttp2_session_callbacks_set_data_source_read_length_callback(table, LongestData);
      nghttp2_session_callbacks_set_send_data_callback(table, SendData);
      nghttp2_session_callbacks_set_on_begin_frame_callback(table, BeginFrame);
      nghttp2_session_callbacks_set_on_data_chunk_recv_callback(table, TakeData);
      nghttp2_session_callbacks_set_on_header_callback(table, TakeHeader);
      nghttp2_session_callbacks_set_on_frame_recv_callback(table, EndFrame);
      nghttp2_session_callbacks_set_on_stream_close_callback(table, CloseStream);
      nghttp2_option_set_no_auto_window_update(options, 1);
      nghttp2_session_client_new2(&http, table, &session, options);
    }
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(table);
    if (http == nullptr) throw std::bad_alloc();
    return http;
  }
};

Session::Session(Socket socket, const Endpoint& endpoint, const Credentials& credentials)
    : socket_(std::move(socket)),
      authority_(credentials.server_name.empty() ? AuthorityOf(endpoint) : credentials.server_name),
      authorization_(credentials.authorization),
      scheme_(credentials.tls != nullptr ? "https" : "http"),
      buffer_(kBufferBytes) {
  http_ = Callbacks::NewClient(*this);
  const auto settings = std::to_array<nghttp2_settings_entry>(
      {{NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
       {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, kWindowBytes},
       {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, kLargestFrameBytes}});
  nghttp2_submit_settings(http_, NGHTTP2_FLAG_NONE, settings.data(), settings.size());
  nghttp2_session_set_local_window_size(http_, NGHTTP2_FLAG_NONE, 0, 4 * kWindowBytes);
}

Session::~Session() { nghttp2_session_del(http_); }

bool Session::usable() const {
  return !broken_ && nghttp2_session_check_request_allowed(http_) != 0;
}

void Session::Start(std::string_view path, Clock::time_point deadline, Inbox inbox) {
  inbox_ = std::move(inbox);
  outcome_ = broken_;
  lost_ = broken_.has_value();
  if (broken_) return;
  closing_ = false;
  held_ = 0;
  http_status_ = 0;
  grpc_status_.reset();
  grpc_message_.clear();

  std::array<nghttp2_nv, 8> headers = {
      Header(":method", "POST"), Header(":scheme", scheme_),
      Header(":path", path),     Header(":authority", authority_),
      Header("te", "trailers"),  Header("content-type", "application/grpc")};
  size_t count = 6;
  const std::string timeout = deadline == Clock::time_point::max() ? "" : TimeoutHeader(deadline);
  if (!timeout.empty()) headers[count++] = Header("grpc-timeout", timeout);
  if (!authorization_.empty()) headers[count++] = Header("authorization", authorization_);
  const nghttp2_data_provider body = {.read_callback = Callbacks::PlanData};
  stream_ = nghttp2_submit_request(http_, nullptr, headers.data(), count, &body, nullptr);
  if (stream_ < 0) Break(Unavailable(nghttp2_strerror(stream_)));
}

void Session::Send(std::span<const Bytes> pieces) {
  if (outcome_) return;
  size_t size = 0;
  for (const Bytes piece : pieces) size += piece.size();
  for (size_t i = 1; i < prefix_.size(); ++i) prefix_[i] = size >> (8 * (prefix_.size() - 1 - i));
  unsent_.assign(1, prefix_);
  unsent_.insert(unsent_.end(), pieces.begin(), pieces.end());
  unsent_bytes_ = prefix_.size() + size;
  nghttp2_session_resume_data(http_, stream_);
}

void Session::CloseSend() {
  if (outcome_ || std::exchange(closing_, true)) return;
  nghttp2_session_resume_data(http_, stream_);
}

Reply Session::Take() {
  Reply reply = inbox_.Take();
  if (held_ > 0 && !outcome_) {
    held_ -= inbox_.empty() ? held_ : std::min(held_, reply.message.size() + reply.y.size());
    Flush();
  }
  return reply;
}

// nghttp2 would wait until half the window has been read, and by then the server would have taken a
// slow reader for stalled.
void Session::Credit() {
  if (stream_ == 0 || outcome_) return;
  const int32_t used = nghttp2_session_get_stream_effective_recv_data_length(http_, stream_);
  if (std::cmp_less(used, kWindowBytes / 2) || std::cmp_less_equal(used, held_)) return;
  nghttp2_submit_window_update(http_, NGHTTP2_FLAG_NONE, stream_,
                               used - static_cast<int32_t>(held_));
}

void Session::Cancel() {
  if (!outcome_) End({Code::kCancelled, "the RPC was cancelled"});
  inbox_ = Inbox();
  Abandon();
}

void Session::End(Status status) {
  if (!outcome_) outcome_ = std::move(status);
  unsent_.clear();
  unsent_bytes_ = 0;
  frame_left_ = 0;
}

// Half a frame cannot be taken back, and its other half may lie in the caller's memory.
void Session::Abandon() {
  if (!outbox_.empty()) return Break(Unavailable("the connection was left within a frame"));
  if (stream_ == 0) return;
  nghttp2_submit_rst_stream(http_, NGHTTP2_FLAG_NONE, std::exchange(stream_, 0), NGHTTP2_CANCEL);
  Flush();
}

void Session::Ping() {
  nghttp2_submit_ping(http_, NGHTTP2_FLAG_NONE, nullptr);
  Flush();
}

void Session::Break(const Status& cause) {
  if (broken_) return;
  broken_ = cause;
  outbox_.Clear();
  stream_ = 0;
  if (!outcome_) lost_ = true;
  End(cause);
  // The server hears of it now, however long this object lasts.
  shutdown(socket_.Watch().fd, SHUT_RDWR);
}

bool Session::Pump(bool receive) {
  const bool was_blocked = socket_.blocked();
  const bool heard = receive && ReceiveAll();
  Flush();
  if (outcome_) Abandon();
  return heard || (was_blocked && !socket_.blocked());
}

void Session::Flush() {
  if (broken_) return;
  Credit();
  if (const int error = nghttp2_session_send(http_); error != 0) {
    return Break(Unavailable(nghttp2_strerror(error)));
  }
  if (outbox_.empty() && !socket_.blocked()) return;
  if (const Status status = outbox_.SendTo(socket_); !status.ok()) {
    // A server that refused the RPC and hung up has said why.
    ReceiveAll();
    Break(status);
  }
}

// Within a frame that holds Y, the socket's bytes go straight to their place. nghttp2 is then shown
// them where they lie, and the inbox finds nothing to copy.
bool Session::ReceiveAll() {
  bool heard = false;
  while (!broken_) {
    const MutableBytes y = inbox_.awaited().first(std::min(inbox_.awaited().size(), frame_left_));
    std::array<iovec, 2> places = {{{y.data(), y.size()}, {buffer_.data(), buffer_.size()}}};
    size_t received = 0;
    const Status status = socket_.Receive(std::span(places).subspan(y.empty() ? 1 : 0), received);
    if (!status.ok()) Break(status);
    heard = heard || received > 0;
    for (const iovec& place : places) {
      const size_t size = std::min(received, place.iov_len);
      received -= size;
      if (size == 0) continue;
      const auto* bytes = static_cast<const uint8_t*>(place.iov_base);
      if (const ssize_t result = nghttp2_session_mem_recv(http_, bytes, size); result < 0) {
        Break(Unavailable(nghttp2_strerror(static_cast<int>(result))));
        return heard;
      }
    }
    if (socket_.drained()) break;
  }
  // nghttp2 stops reading after a fault of the protocol, or after the server's farewell.
  if (nghttp2_session_want_read(http_) == 0) {
    Break(Unavailable(greeted_ ? "the server ended the connection" : "it does not speak gRPC"));
  }
  return heard;
}

}  // namespace blockgemm::core

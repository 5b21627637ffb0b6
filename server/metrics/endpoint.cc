#include "server/metrics/endpoint.h"

#include <civetweb.h>

#include <array>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

namespace blockgemm::server {

class HttpEndpoint::Site {
 public:
  explicit Site(Pages pages) : pages_(std::move(pages)) {}
  ~Site() {
    if (context_ != nullptr) mg_stop(context_);
  }

  bool Listen(const std::string& address) {
    // A connection takes a thread, so a few silent ones must not keep a probe waiting.
    auto settings = std::to_array<const char*>({"listening_ports", address.c_str(), "num_threads",
                                                "8", "request_timeout_ms", "5000", nullptr});
    mg_callbacks callbacks = {};
    callbacks.begin_request = [](mg_connection* connection) {
      return static_cast<Site*>(mg_get_request_info(connection)->user_data)->Answer(connection);
    };
    context_ = mg_start(&callbacks, this, settings.data());
    return context_ != nullptr;
  }

  void Withdraw() {
    const absl::MutexLock lock(&mutex_);
    pages_.clear();
  }

  int port() const {
    mg_server_port bound = {};
    mg_get_server_ports(context_, 1, &bound);
    return bound.port;
  }

 private:
  std::pair<int, std::string> Render(const char* path) const {
    const absl::ReaderMutexLock lock(&mutex_);
    const auto found = pages_.find(path == nullptr ? "" : path);
    if (found == pages_.end()) return {404, "no such page\n"};
    Page page = found->second();
    return {page.ok ? 200 : 503, std::move(page.text)};
  }

  int Answer(mg_connection* connection) const {
    const mg_request_info& request = *mg_get_request_info(connection);
    const auto [code, text] = Render(request.local_uri);
    const std::string head =
        absl::StrCat("HTTP/1.1 ", code, " ", mg_get_response_code_text(connection, code),
                     "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8",
                     "\r\nContent-Length: ", text.size(), "\r\nConnection: close\r\n\r\n");
    mg_write(connection, head.data(), head.size());
    if (std::string_view(request.request_method) != "HEAD") {
      mg_write(connection, text.data(), text.size());
    }
    return code;
  }

  mutable absl::Mutex mutex_;
  Pages pages_ ABSL_GUARDED_BY(mutex_);
  mg_context* context_ = nullptr;
};

absl::StatusOr<std::unique_ptr<HttpEndpoint>> HttpEndpoint::Start(const std::string& address,
                                                                  Pages pages) {
  [[maybe_unused]] static const unsigned kInitialized = mg_init_library(0);
  auto site = std::make_unique<Site>(std::move(pages));
  if (site->Listen(address))
    return std::unique_ptr<HttpEndpoint>(new HttpEndpoint(std::move(site)));
  return absl::UnavailableError(absl::StrCat("cannot serve metrics on ", address,
                                             ": it is in use, or is no HOST:PORT of this host"));
}

HttpEndpoint::HttpEndpoint(std::unique_ptr<Site> site) : site_(std::move(site)) {}

HttpEndpoint::~HttpEndpoint() {
  site_->Withdraw();
  // The HTTP server takes two seconds to notice that it should stop. Nobody need wait for that.
  std::thread([site = std::move(site_)] {}).detach();
}

int HttpEndpoint::port() const { return site_->port(); }

}  // namespace blockgemm::server

// Plain HTTP, for Prometheus and for probes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace blockgemm::server {

class HttpEndpoint {
 public:
  struct Page {
    bool ok = true;  // 200, or else 503.
    std::string text;
  };
  // By path. They are called on the endpoint's threads, until it is destroyed.
  using Pages = std::map<std::string, std::function<Page()>, std::less<>>;

  static absl::StatusOr<std::unique_ptr<HttpEndpoint>> Start(const std::string& address,
                                                             Pages pages);
  ~HttpEndpoint();

  int port() const;

 private:
  class Site;
  explicit HttpEndpoint(std::unique_ptr<Site> site);

  std::unique_ptr<Site> site_;
};

}  // namespace blockgemm::server

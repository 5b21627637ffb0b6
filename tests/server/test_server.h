// A real server in the test's process, on loopback, and ways to call it.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/client.h"
#include "server/server.h"
#include "tests/server/fake_backend.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {

using absl::StatusCode;
using Answer = absl::StatusOr<GemmResult>;

// Polls, and ends the test if half a minute is not enough.
void Eventually(absl::FunctionRef<bool()> condition);

// The whole answer of a server on loopback, from its status line on.
std::string HttpGet(const std::string& address, const std::string& path);
// The value of a series, given with its labels; -1 if there is none.
double MetricAt(const std::string& address, const std::string& series);

// Both borrow their arguments' bytes.
UploadRequest UploadOf(const std::string& name, const TestWeight& weight);
GemmRequest RequestOf(const std::string& name, const Call& call, const WeightShape& shape);

// An X of one value.
class Constant {
 public:
  Constant(int64_t m, int64_t k, float value);
  // Borrows X, and asks for float32.
  GemmRequest On(const std::string& name) const;

 private:
  Dims shape_;
  Bytes x_;
};

Bytes BitsOf(const GemmResult& result);
std::vector<float> ValuesOf(const GemmResult& result);

// A weight on the server.
struct Uploaded {
  // Both make a random call, which lasts as long as this object.
  const Call& AddCall(const CallPlan& plan);
  GemmRequest Request(const CallPlan& plan);

  TestWeight weight;
  WeightSpec spec;
  WeightInfo info;
  Random random;
  std::deque<Call> calls;
};

class TestServer {
 public:
  // Whatever `options` says, it listens on free ports of loopback.
  explicit TestServer(server::Options options = {});
  ~TestServer();

  Client Connect(const ClientOptions& options = {}) const;
  Uploaded Upload(const std::string& name, const WeightShape& shape, uint64_t seed = 1) const;
  // MXFP4, so that a row of sixes gives 6 * k.
  WeightInfo UploadOnes(const std::string& name, int64_t n, int64_t k, int64_t l = 1) const;

  // Holds the device with a launch on another weight, until backend.Release().
  void Occupy();
  // Makes a call on another thread.
  std::shared_future<Answer> Start(std::function<Answer()> call);
  // Starts a call, and returns once it waits behind those started before.
  std::shared_future<Answer> Queue(std::function<Answer()> call);
  std::shared_future<Answer> Queue(const GemmRequest& request, const CallOptions& options = {});
  int64_t queued() const { return server->engine().scheduler().queued(); }
  // Waits for every byte of calls and uploads to be given back.
  void AwaitIdle() const;

  std::string Scrape() const { return HttpGet(server->metrics_address(), "/metrics"); }
  double Metric(const std::string& series) const {
    return MetricAt(server->metrics_address(), series);
  }

  FakeBackend& backend;
  std::unique_ptr<server::Server> server;
  Client client;

 private:
  TestServer(std::unique_ptr<FakeBackend> fake, server::Options options);

  std::vector<std::shared_future<Answer>> started_;
};

// The back end behind every TestServer. The flag --device= sets it.
std::string& TestDevice();

}  // namespace blockgemm::test

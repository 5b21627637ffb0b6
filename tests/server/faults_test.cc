// A lost device, stalled clients and overload.
#include "absl/time/clock.h"
#include "proto/wire/convert.h"
#include "proto/wire/framing.h"
#include "tests/server/raw_caller.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using server::kMiB;
using testing::Each;
using testing::StartsWith;

void ExpectFailedHealth(const TestServer& host) {
  const std::string& http = host.server->metrics_address();
  Eventually([&] { return HttpGet(http, "/livez").starts_with("HTTP/1.1 503"); });
  EXPECT_THAT(HttpGet(http, "/readyz"), StartsWith("HTTP/1.1 503"));
  EXPECT_EQ(Must(RawCaller(host.server->addresses().front())(kHealthCheck)), kNotServing);
  EXPECT_EQ(host.Metric("blockgemm_ready"), 0);
}

TEST(LostDevice, EndsWaitingCallsUnlaunchedOnEveryTransport) {
  TestServer host({.shm = true});
  host.UploadOnes("w", 16, 32);
  const Client local = host.Connect({.shm = true});
  const Constant x(1, 32, 6);
  host.Occupy();
  const std::array answers = {
      host.Queue(x.On("w")), host.Queue([&] { return local.Gemm(x.On("w")); }),
      host.Queue([&] { return Answer(host.client.Tune({.weight = "w"}, false).status()); })};
  host.backend.lost = true;
  host.backend.Release();
  for (const auto& answer : answers) {
    EXPECT_THAT(answer.get().status(), IsError(StatusCode::kUnavailable, "the device is lost"));
  }
  ExpectFailedHealth(host);
  host.backend.lost = false;
  EXPECT_THAT(local.Gemm(x.On("w")).status(), IsError(StatusCode::kUnavailable));
  EXPECT_EQ(host.backend.launches().size(), 1);
  host.AwaitIdle();
}

TEST(LostDevice, IsNoticedWithoutACall) {
  const TestServer host;
  host.backend.lost = true;
  ExpectFailedHealth(host);
}

TEST(HungLaunch, EndsTheCallsBehindIt) {
  TestServer host({.launch_timeout = absl::Seconds(1)});
  host.UploadOnes("w", 16, 32);
  host.Occupy();
  EXPECT_THAT(host.client.Gemm(Constant(1, 32, 6).On("w")).status(),
              IsError(StatusCode::kUnavailable));
  ExpectFailedHealth(host);
  EXPECT_THAT(host.server->engine().scheduler().failure(),
              IsError(StatusCode::kUnavailable, "hung for 1s"));
}

class Stalled : public testing::Test {
 protected:
  void AwaitTimeout(const std::string& method) const {
    Eventually([&] {
      return host_.Metric(R"(blockgemm_rpcs_total{code="DEADLINE_EXCEEDED",method=")" + method +
                          "\"}") == 1;
    });
    host_.AwaitIdle();
  }

  // A call whose Y is 16 MiB.
  v1::GemmStreamRequest Large() const {
    host_.UploadOnes("w", 1 << 18, 1);
    v1::GemmStreamRequest message;
    Encode(Constant(16, 1, 6).On("w"), *message.mutable_gemm());
    return message;
  }

  TestServer host_{{.stall_timeout = absl::Seconds(2)}};
  RawCaller call_{host_.server->addresses().front()};
  grpc::ClientContext context_;
};

TEST_F(Stalled, UploadIsEndedAndLeavesNothingEvenIfAllItsBytesCame) {
  const auto upload =
      Must(host_.client.BeginUpload(UploadOf("w", Ones(ShapeOf(Format::kMxfp4, 16, 32)))));
  AwaitTimeout("UploadWeights");
  EXPECT_THAT(upload->Finish().status(), IsError(StatusCode::kDeadlineExceeded, "2s"));
  EXPECT_THAT(host_.client.Get("w").status(), IsError(StatusCode::kNotFound));
  Eventually([&] { return host_.Metric("blockgemm_weight_bytes") == 0; });
}

TEST_F(Stalled, RequestIsEndedWhileAnIdleStreamAndAQueuedCallAreNot) {
  host_.UploadOnes("w", 16, 32);
  const Constant x(1, 32, 6);
  const auto idle = host_.client.OpenStream();
  host_.Occupy();
  const auto queued = host_.Queue(x.On("w"));
  EXPECT_THAT(FromGrpc(call_.Open(MethodPath("Gemm"), context_)->Finish()),
              IsError(StatusCode::kDeadlineExceeded));
  host_.backend.Release();
  EXPECT_THAT(ValuesOf(Must(queued.get())), Each(192));
  Must(idle->Send(x.On("w")));
  EXPECT_THAT(ValuesOf(Must(idle->Receive().value().result)), Each(192));
}

TEST_F(Stalled, StreamThatIsNotReadGivesItsMemoryBack) {
  const grpc::ByteBuffer request = Buffer(Large().SerializeAsString());
  const auto stream = call_.Open(MethodPath("GemmStream"), context_);
  for (int i = 0; i < 4; ++i) stream->Write(request);
  AwaitTimeout("GemmStream");
}

TEST_F(Stalled, UnaryReplyThatIsNotReadGivesItsMemoryBack) {
  const grpc::ByteBuffer request = Buffer(Large().gemm().SerializeAsString());
  const auto stream = call_.Open(MethodPath("Gemm"), context_);
  stream->WriteLast(request, {});
  Eventually([&] { return !host_.backend.launches().empty(); });
  host_.AwaitIdle();
}

// The replies are twice what flow control lets through, so some wait at the server throughout.
TEST(SlowReader, IsNotTakenForStalled) {
  constexpr int kCalls = 256;
  const TestServer host({.stall_timeout = absl::Seconds(5)});
  host.UploadOnes("w", 1 << 16, 1);
  const Constant x(1, 1, 6);
  const auto stream = host.client.OpenStream();
  for (int i = 0; i < kCalls; ++i) Must(stream->Send(x.On("w")));
  for (int i = 0; i < kCalls; ++i) {
    const std::optional<GemmStream::Reply> reply = stream->Receive();
    ASSERT_TRUE(reply && reply->result.ok()) << i;
    if (i < kCalls / 2) absl::SleepFor(absl::Milliseconds(70));
  }
}

TEST(Overload, IsRefusedWhileTheDeviceIsStillBusyAndAcceptedCallsStayRight) {
  constexpr int kCapacity = 4;
  TestServer host({.max_in_flight_bytes = kCapacity * kMiB + kMiB / 2});
  host.UploadOnes("w", 1, 4096);
  const Constant x(128, 4096, 6);
  host.Occupy();
  std::vector<std::shared_future<Answer>> accepted(kCapacity);
  for (auto& answer : accepted) answer = host.Queue(x.On("w"));

  std::vector<std::shared_future<Answer>> refused(10 * kCapacity);
  for (auto& answer : refused) answer = host.Start([&] { return host.client.Gemm(x.On("w")); });
  const auto stream = host.client.OpenStream();
  for (uint64_t id = 0; id < 3; ++id) {
    Must(stream->Send(x.On("w")));
    const GemmStream::Reply reply = stream->Receive().value();
    EXPECT_EQ(reply.id, id);
    EXPECT_THAT(reply.result.status(), IsError(StatusCode::kUnavailable, "max_in_flight_bytes"));
  }
  for (const auto& answer : refused) {
    EXPECT_THAT(answer.get().status(), IsError(StatusCode::kUnavailable, "max_in_flight_bytes"));
  }
  EXPECT_EQ(host.Metric("blockgemm_queue_depth"), kCapacity);
  host.backend.Release();
  for (const auto& answer : accepted) EXPECT_THAT(ValuesOf(Must(answer.get())), Each(6 * 4096));
  host.AwaitIdle();
}

TEST(Overload, AFloodOfLargeRequestsIsRefusedUnread) {
  const TestServer host({.max_in_flight_bytes = 2 * kMiB});
  host.UploadOnes("w", 1, 4096);
  const Constant x(128, 4096, 6);
  Must(host.client.Gemm(x.On("w")));
  const RawCaller call(host.server->addresses().front());
  std::array<grpc::ClientContext, 20> contexts;
  std::vector<std::unique_ptr<RawCaller::Stream>> silent;
  for (auto& context : contexts) silent.push_back(call.Open(MethodPath("Gemm"), context));
  Eventually([&] {
    return host.Metric(R"(blockgemm_calls_total{code="UNAVAILABLE",transport="unary"})") == 18;
  });
  for (auto& context : contexts) context.TryCancel();
  for (const auto& stream : silent) (void)stream->Finish();
  Eventually([&] { return host.client.Gemm(x.On("w")).ok(); });
}

}  // namespace
}  // namespace blockgemm::test

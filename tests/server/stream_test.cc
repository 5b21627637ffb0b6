// GemmStream, and stopping.
#include <map>
#include <thread>

#include "absl/time/clock.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using testing::Each;

TEST(Stream, AnswersEachCallOnceEvenAfterABadOneAndAHalfClose) {
  const TestServer host;
  host.UploadOnes("w", 16, 32);
  const auto stream = host.client.OpenStream();
  constexpr int kCalls = 40;
  const std::jthread sender([&] {
    for (int id = 0; id < kCalls; ++id) {
      EXPECT_EQ(stream->Send(Constant(id, 32, 6).On(id == 3 ? "v" : "w")).value_or(-1), id);
    }
    stream->CloseSend();
  });
  std::map<uint64_t, Answer> answers;
  while (auto reply = stream->Receive()) {
    EXPECT_TRUE(answers.emplace(reply->id, reply->result).second);
  }
  ASSERT_EQ(answers.size(), kCalls);
  EXPECT_THAT(answers.extract(3).mapped().status(), IsError(StatusCode::kNotFound));
  for (const auto& [id, answer] : answers) {
    EXPECT_EQ(ValuesOf(Must(answer)), std::vector<float>(id * 16, 192));
  }
}

TEST(Stream, ReadsAheadUpToItsDepthAndMergesItsCalls) {
  TestServer host({.stream_depth = 4});
  host.UploadOnes("w", 16, 32);
  const auto stream = host.client.OpenStream();
  // At first the client waits for each reply, and the server comes to expect that.
  for (int i = 0; i < 50; ++i) {
    Must(stream->Send(Constant(1, 32, 6).On("w")));
    Must(stream->Receive().value().result);
  }
  host.Occupy();
  for (int i = 0; i < 6; ++i) Must(stream->Send(Constant(1, 32, 6).On("w")));
  Eventually([&] { return host.queued() == 4; });
  host.backend.Release();
  for (int i = 0; i < 6; ++i)
    EXPECT_THAT(ValuesOf(Must(stream->Receive().value().result)), Each(192));
  EXPECT_EQ(host.backend.launches()[51].rows, 4);
  EXPECT_EQ(stream->Finish(), absl::OkStatus());
}

TEST(Stream, OneThatIsNeverReadHoldsLittleAndBlocksNobody) {
  const TestServer host;
  host.UploadOnes("w", 1 << 18, 1);
  host.UploadOnes("small", 16, 32);
  auto stream = host.client.OpenStream();
  const Constant x(1, 1, 6);
  for (int i = 0; i < 10'000; ++i) Must(stream->Send(x.On("w")));
  size_t launches = 0;
  Eventually([&] {
    absl::SleepFor(absl::Milliseconds(200));
    return std::exchange(launches, host.backend.launches().size()) == launches;
  });
  EXPECT_LT(launches, 100);
  EXPECT_LE(host.Metric("blockgemm_in_flight_bytes"), 9 * server::kMiB);
  EXPECT_THAT(ValuesOf(Must(host.Connect().Gemm(Constant(1, 32, 6).On("small")))), Each(192));
  stream.reset();
  host.AwaitIdle();
}

TEST(Stream, LargeCallsWaitForEachOtherRatherThanFail) {
  TestServer host({.max_in_flight_bytes = 1500});
  host.UploadOnes("w", 16, 32);
  host.Occupy();
  const auto stream = host.client.OpenStream();
  for (int i = 0; i < 8; ++i) Must(stream->Send(Constant(4, 32, 6).On("w")));
  Eventually([&] { return host.queued() == 1; });
  host.backend.Release();
  for (int i = 0; i < 8; ++i)
    EXPECT_EQ(stream->Receive().value().result.status(), absl::OkStatus());
}

TEST(Stream, CancelledOnesGiveEverythingBack) {
  const TestServer host;
  host.UploadOnes("w", 16, 32);
  const Constant x(1, 32, 6);
  Random random(5);
  for (int i = 0; i < 1000; ++i) {
    const auto stream = host.client.OpenStream();
    for (int call = 0; call < 8; ++call) stream->Send(x.On("w")).IgnoreError();
    for (int left = random.Between(0, 8); left > 0; --left) stream->Receive();
  }
  host.AwaitIdle();
  EXPECT_THAT(ValuesOf(Must(host.client.Gemm(x.On("w")))), Each(192));
}

TEST(Stream, CountsAgainstMaxRpcs) {
  const TestServer host({.max_rpcs = 1});
  const auto stream = host.client.OpenStream();
  Must(stream->Send(Constant(1, 32, 6).On("w")));
  stream->Receive();
  EXPECT_THAT(host.client.Info().status(), IsError(StatusCode::kUnavailable, "max_rpcs is 1"));
  Must(stream->Finish());
  Must(host.client.Info());
}

TEST(Drain, FinishesQueuedCallsRefusesNewOnesAndClosesIdleStreams) {
  TestServer host({.shm = true});
  host.UploadOnes("w", 16, 32);
  const Client local = host.Connect({.shm = true});
  const Constant x(1, 32, 6);
  const auto idle = host.client.OpenStream();
  host.Occupy();
  std::vector<std::shared_future<Answer>> answers(15);
  for (auto& answer : answers) answer = host.Queue(x.On("w"));
  answers.push_back(host.Queue([&] { return local.Gemm(x.On("w")); }));

  auto drained = std::async(std::launch::async, [&] { return host.server->Drain(); });
  Eventually([&] { return host.server->engine().in_flight().closed(); });
  EXPECT_THAT(host.client.Gemm(x.On("w")).status(), IsError(StatusCode::kUnavailable, "stopping"));
  EXPECT_THAT(host.client.Upload(UploadOf("v", Ones(ShapeOf(Format::kMxfp4, 1, 1)))).status(),
              IsError(StatusCode::kUnavailable, "stopping"));
  host.backend.Release();
  EXPECT_TRUE(drained.get());
  host.server.reset();
  for (const auto& answer : answers) EXPECT_THAT(ValuesOf(Must(answer.get())), Each(192));
  EXPECT_FALSE(idle->Receive());
  EXPECT_THAT(idle->Finish(), IsError(StatusCode::kUnavailable));
}

TEST(Drain, GivesUpAfterTheGracePeriod) {
  TestServer host({.grace_period = absl::Milliseconds(10)});
  host.Occupy();
  EXPECT_FALSE(host.server->Drain());
}

}  // namespace
}  // namespace blockgemm::test

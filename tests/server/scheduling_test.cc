// Merging, slicing, fairness, and calls that are no longer wanted.
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/formats/names.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using testing::Each;
using testing::ElementsAre;

// Each launch since the one that occupied the device, as "ROWS TACTIC".
std::vector<std::string> LaunchesAfterTheFirst(const TestServer& host) {
  std::vector<std::string> launches;
  for (const auto& [rows, tactic] : host.backend.launches()) {
    launches.push_back(absl::StrCat(rows, " ", tactic));
  }
  return {launches.begin() + 1, launches.end()};
}

// Queues the requests behind a held launch, and checks their answers against those they get alone.
// Returns how many calls each shared its launch with.
std::vector<int> RunTogether(TestServer& host, const std::vector<GemmRequest>& requests) {
  host.Occupy();
  std::vector<std::shared_future<Answer>> answers;
  answers.reserve(requests.size());
  for (const GemmRequest& request : requests) answers.push_back(host.Queue(request));
  host.backend.Release();
  for (const auto& answer : answers) answer.wait();
  std::vector<int> merged;
  for (size_t i = 0; i < requests.size(); ++i) {
    const GemmResult together = Must(answers[i].get());
    const GemmResult alone = Must(host.client.Gemm(requests[i]));
    EXPECT_EQ(BitsOf(together), BitsOf(alone)) << "call " << i;
    EXPECT_EQ(together.tactic, alone.tactic);
    merged.push_back(together.merged_calls);
  }
  return merged;
}

TEST(Merging, GivesEachCallTheBitsItGetsAloneInEveryFormatAndQ) {
  TestServer host;
  for (const int64_t l : {1, 3}) {
    for (const WeightShape& shape : EveryKind(70, 1100, l)) {
      Uploaded uploaded = host.Upload("w", shape);
      for (const Recipe& recipe : LegalRecipes(shape.format)) {
        SCOPED_TRACE(ToString(recipe));
        std::vector<GemmRequest> requests;
        for (const int m : {2, 2, 2, 1, 7}) {
          CallPlan plan = {.m = m, .recipe = recipe, .beta = 1};
          plan.magnitude = uploaded.random.PowerOfTwo(-3, 3);
          if (l > 1) plan.group_rows = {m / 2, 0, m - m / 2};
          requests.push_back(uploaded.Request(plan));
          requests.back().activation = requests.front().activation;
        }
        const std::vector<int> merged = RunTogether(host, requests);
        if (recipe.source == ScaleSource::kCall) {
          EXPECT_THAT(merged, Each(1));
        } else {
          EXPECT_GE(merged.front(), 3);
        }
      }
    }
  }
}

TEST(Merging, TakesOnlyCallsThatAgreeOnEverythingButTheirRows) {
  TestServer host;
  Uploaded uploaded = host.Upload("w", ShapeOf(Format::kMxfp4, 16, 64));
  Uploaded other = host.Upload("other", uploaded.spec.shape, 2);
  EXPECT_THAT(
      RunTogether(host,
                  {uploaded.Request({}), other.Request({}), uploaded.Request({.alpha = 2}),
                   uploaded.Request({.beta = 1}), uploaded.Request({.recipe = Recipe()}),
                   uploaded.Request({.x_type = DType::kF32}),
                   uploaded.Request({.y_type = DType::kF16}), uploaded.Request({.bias = true}),
                   uploaded.Request({.bias = true}), uploaded.Request({})}),
      ElementsAre(2, 1, 1, 1, 1, 1, 1, 1, 1, 2));
}

TEST(Merging, StaysWithinAnOrderAndAForcedTactic) {
  TestServer host;
  host.backend.made_up_tactics = true;
  Uploaded uploaded = host.Upload("w", ShapeOf(Format::kMxfp4, 16, 64));
  host.Occupy();
  for (const int m : {4, 10, 3, 11}) host.Queue(uploaded.Request({.m = m}));
  GemmRequest forced = uploaded.Request({.m = 12});
  forced.tactic = "narrow";
  host.Queue(forced);
  const auto last = host.Queue(forced);
  host.backend.Release();
  Must(last.get());
  EXPECT_THAT(LaunchesAfterTheFirst(host), ElementsAre("7 split", "21 wide", "24 narrow"));
}

TEST(Merging, StopsAtMaxMergeAndAtTheBackEndsRows) {
  TestServer host({.max_merge = 3});
  Uploaded uploaded = host.Upload("w", ShapeOf(Format::kMxfp4, 16, 64));
  const std::vector<GemmRequest> requests(4, uploaded.Request({.m = 2}));
  EXPECT_THAT(RunTogether(host, requests), ElementsAre(3, 3, 3, 1));
  host.backend.max_rows = 5;
  EXPECT_THAT(RunTogether(host, requests), Each(2));
}

TEST(Slicing, ChangesNoBitInAnyFormatOrQ) {
  const TestServer host;
  for (const WeightShape& shape : EveryKind(33, 200, 4)) {
    Uploaded uploaded = host.Upload("w", shape);
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      for (const bool x_quantized : {false, recipe.quantizes}) {
        const GemmRequest request = uploaded.Request({.group_rows = {9, 0, 2, 12},
                                                      .recipe = recipe,
                                                      .x_quantized = x_quantized,
                                                      .c_type = DType::kF16,
                                                      .beta = 1,
                                                      .bias = true});
        host.backend.max_rows = kMaxM;
        const Bytes whole = BitsOf(Must(host.client.Gemm(request)));
        host.backend.max_rows = 5;
        EXPECT_EQ(BitsOf(Must(host.client.Gemm(request))), whole) << ToString(recipe);
        EXPECT_EQ(host.backend.launches().back().rows, 3);
      }
    }
  }
}

TEST(Slicing, LetsASmallCallPassAHugeOneAndKeepsItsOrder) {
  TestServer host;
  host.backend.made_up_tactics = true;
  host.backend.max_rows = 8;
  Uploaded uploaded = host.Upload("w", ShapeOf(Format::kMxfp4, 16, 64));
  host.Occupy();
  const auto huge = host.Queue(uploaded.Request({.m = 18}));
  host.Queue(uploaded.Request({.m = 1}));
  host.backend.Release();
  Must(huge.get());
  EXPECT_THAT(LaunchesAfterTheFirst(host),
              ElementsAre("8 narrow", "1 split", "8 narrow", "2 narrow"));
}

TEST(Queue, DropsExpiredAndCancelledCallsBeforeTheirLaunch) {
  TestServer host;
  Uploaded uploaded = host.Upload("w", ShapeOf(Format::kMxfp4, 16, 64));
  host.Occupy();
  const auto stream = host.client.OpenStream();
  Must(stream->Send(uploaded.Request({}), {.timeout = absl::Milliseconds(1)}));
  auto cancelled = host.client.OpenStream();
  Must(cancelled->Send(uploaded.Request({})));
  Eventually([&] { return host.queued() == 2; });
  cancelled.reset();
  Must(host.client.Info());  // The cancellation went first on this connection.
  absl::SleepFor(absl::Milliseconds(50));
  host.backend.Release();
  EXPECT_THAT(stream->Receive().value().result.status(), IsError(StatusCode::kDeadlineExceeded));
  host.AwaitIdle();
  EXPECT_EQ(host.backend.launches().size(), 1);
}

TEST(Queue, AFullOneIsUnavailable) {
  TestServer host({.max_in_flight_bytes = 1000});
  host.UploadOnes("w", 16, 32);
  const Constant x(4, 32, 6);
  host.Occupy();
  const auto accepted = host.Queue(x.On("w"));
  EXPECT_THAT(host.client.Gemm(x.On("w")).status(),
              IsError(StatusCode::kUnavailable, "512", "max_in_flight_bytes is 1000"));
  host.backend.Release();
  EXPECT_THAT(ValuesOf(Must(accepted.get())), Each(192));
}

TEST(Queue, AcceptedCallsOutliveTheirWeightWhichIsFreedElsewhere) {
  TestServer host;
  host.UploadOnes("w", 16, 32);
  const Constant x(1, 32, 6);
  host.Occupy();
  std::vector<std::shared_future<Answer>> answers(32);
  for (auto& answer : answers) answer = host.Queue(x.On("w"));
  Must(host.client.Delete("w"));
  EXPECT_THAT(host.client.Gemm(x.On("w")).status(), IsError(StatusCode::kNotFound));
  EXPECT_EQ(host.backend.live_weights, 2);
  host.backend.Release();
  for (const auto& answer : answers) EXPECT_THAT(ValuesOf(Must(answer.get())), Each(192));
  Eventually([&] { return host.backend.live_weights == 1; });
  EXPECT_NE(host.backend.last_freer.load(), host.backend.last_runner.load());
}

TEST(Queue, AFailedLaunchFailsEachOfItsCalls) {
  TestServer host;
  host.UploadOnes("w", 16, 32);
  const Constant x(1, 32, 6);
  host.Occupy();
  const std::array answers = {host.Queue(x.On("w")), host.Queue(x.On("w"))};
  host.backend.lost = true;
  host.backend.Release();
  for (const auto& answer : answers) {
    EXPECT_THAT(answer.get().status(), IsError(StatusCode::kUnavailable, "lost"));
  }
  host.AwaitIdle();
}

TEST(Load, ConcurrentCallsOnBothTransportsEqualTheirSerialResults) {
  const TestServer host({.shm = true});
  const Client local = host.Connect({.shm = true});
  std::deque<Uploaded> weights;
  std::vector<std::jthread> threads;
  for (int i = 0; i < 8; ++i) {
    weights.push_back(host.Upload(absl::StrCat("w", i), ShapeOf(Format::kMxfp4, 256, 4096), i));
    const GemmRequest request = weights.back().Request({.m = 4});
    threads.emplace_back([&, i, request, serial = BitsOf(Must(host.client.Gemm(request)))] {
      for (int call = 0; call < 1000; ++call) {
        const Answer answer = (i % 2 == 0 ? host.client : local).Gemm(request);
        ASSERT_TRUE(answer.ok() && BitsOf(*answer) == serial) << answer.status();
      }
    });
  }
  Must(host.client.Tune({.weight = "w0", .m = 4}, false));
}

TEST(Load, DeadlinesAroundTheLatencyLeaveRightAnswersOrNone) {
  const TestServer host;
  host.UploadOnes("w", 16, 128);
  const Constant x(1, 128, 6);
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int call = 0; call < 2500; ++call) {
          const Answer answer =
              host.client.Gemm(x.On("w"), {.timeout = absl::Microseconds(call % 100 * 20)});
          if (answer.ok()) {
            ASSERT_THAT(ValuesOf(*answer), Each(768));
          } else if (!absl::IsUnavailable(answer.status()) && !absl::IsCancelled(answer.status())) {
            ASSERT_THAT(answer.status(), IsError(StatusCode::kDeadlineExceeded));
          }
        }
      });
    }
  }
  host.AwaitIdle();
  EXPECT_THAT(ValuesOf(Must(host.client.Gemm(x.On("w")))), Each(768));
}

TEST(Load, EachReplyComesFromOneVersionOfAWeightThatKeepsChanging) {
  const TestServer host;
  const WeightShape shape = ShapeOf(Format::kMxfp4, 256, 256);
  const std::array weights = {Ones(shape), WeightOf(shape, [](int64_t, int64_t) { return 2; })};
  const WeightInfo first = Must(host.client.Upload(UploadOf("w", weights[0])));
  {
    const std::jthread caller([&](const std::stop_token& stop) {
      const Constant x(1, 256, 6);
      while (!stop.stop_requested()) {
        const Answer answer = host.client.Gemm(x.On("w"));
        ASSERT_EQ(answer.status(), absl::OkStatus());
        ASSERT_THAT(ValuesOf(*answer), Each(answer->version == first.version ? 1536 : 3072));
      }
    });
    for (int i = 1; i <= 1000; ++i) {
      Must(host.client.Upload(UploadOf("w", weights[i % 2])));
      ASSERT_LE(host.backend.live_weights, 3);
    }
  }
  Eventually([&] { return Must(host.client.Info()).weight_bytes == first.device_bytes; });
}

}  // namespace
}  // namespace blockgemm::test

// What the client adds to the service: buffers, timeouts and the lives of its objects.
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using testing::Each;

class CppClient : public testing::Test {
 protected:
  TestServer host_{{.shm = true}};
  WeightInfo weight_ = host_.UploadOnes("w", 4096, 32);
  Constant x_{1, 32, 6};
};

TEST_F(CppClient, TakesRepliesOverFourMebibytes) {
  const GemmResult result = Must(host_.client.Gemm(Constant(300, 32, 6).On("w")));
  EXPECT_EQ(std::ranges::count(ValuesOf(result), 192), 300 * 4096);
}

TEST_F(CppClient, WritesYToTheCallersBufferIfItFits) {
  const Client local = host_.Connect({.shm = true});
  const auto stream = host_.client.OpenStream();
  const std::vector<std::function<Answer(const CallOptions&)>> transports = {
      [&](const CallOptions& options) { return host_.client.Gemm(x_.On("w"), options); },
      [&](const CallOptions& options) { return local.Gemm(x_.On("w"), options); },
      [&](const CallOptions& options) {
        Must(stream->Send(x_.On("w"), options));
        return stream->Receive().value().result;
      }};
  for (const auto& call : transports) {
    Bytes out(4096 * sizeof(float) + 1, 0xAB);
    EXPECT_THAT(call({{out.data(), 100}}).status(), IsInvalid("out", "100", "16384"));
    const GemmResult result = Must(call({absl::MakeSpan(out)}));
    EXPECT_EQ(result.y.data.data(), out.data());
    EXPECT_THAT(ValuesOf(result), Each(192));
    EXPECT_EQ(out.back(), 0xAB);
  }
}

TEST_F(CppClient, RunsALayerOnEveryTransport) {
  host_.UploadOnes("gate_up", 64, 32, 2);
  host_.UploadOnes("down", 8, 32, 2);
  const FfnRequest request = {.gate_up_weight = "gate_up",
                              .down_weight = "down",
                              .x = std::get<Tensor>(x_.On("").x),
                              .output_type = DType::kF32,
                              .routing = Routing{3, {1, -1, 0}, {0.5F, 9, 0.25F}}};
  const Client local = host_.Connect({.shm = true});
  const auto region = Must(host_.client.OpenRegion(0));
  const auto stream = host_.client.OpenStream();
  Must(stream->SendFfn(request));
  const GemmStream::Reply reply = stream->Receive().value();
  EXPECT_FALSE(reply.result.ok());
  for (const auto& answer :
       {host_.client.Ffn(request), local.Ffn(request), region->Ffn(request), reply.ffn_result}) {
    const FfnResult result = Must(answer);
    EXPECT_THAT(result.y.shape, testing::ElementsAre(1, 8));
    // Gate and up are 192, and MXFP4 takes their product of 36864 to 32768.
    EXPECT_THAT(ValuesOf({.y = result.y}), Each(0.75F * 32 * 32768));
  }

  Must(stream->SendFfn({.gate_up_weight = "nonesuch", .down_weight = "down", .x = request.x}));
  EXPECT_THAT(stream->Receive().value().ffn_result.status(), IsError(StatusCode::kNotFound));
  Must(stream->Send(x_.On("w")));
  EXPECT_THAT(ValuesOf(Must(stream->Receive().value().result)), Each(192));
}

TEST_F(CppClient, ResultsAndStreamsOutliveTheClient) {
  const GemmResult result = Must(host_.Connect({.shm = true}).Gemm(x_.On("w")));
  EXPECT_THAT(ValuesOf(result), Each(192));
  const auto stream = host_.Connect().OpenStream();
  Must(stream->Send(x_.On("w")));
  EXPECT_THAT(ValuesOf(Must(stream->Receive().value().result)), Each(192));
}

TEST_F(CppClient, FinishedObjectsRefuseMoreWork) {
  const auto stream = host_.client.OpenStream();
  Must(stream->Send(x_.On("w")));
  Must(stream->Finish());
  EXPECT_THAT(stream->Send(x_.On("w")).status(), IsError(StatusCode::kFailedPrecondition));
  EXPECT_FALSE(stream->Receive());

  const TestWeight weight = Ones(ShapeOf(Format::kMxfp4, 1, 32));
  const auto uploader = Must(host_.client.BeginUpload(UploadOf("v", weight)));
  EXPECT_EQ(Must(uploader->Finish()).version, Must(uploader->Finish()).version);
  EXPECT_THAT(uploader->Write(UploadPart::kData, 0, weight.data),
              IsError(StatusCode::kFailedPrecondition));
}

TEST_F(CppClient, TimesOut) {
  host_.Occupy();
  EXPECT_THAT(host_.client.Gemm(x_.On("w"), {.timeout = absl::Milliseconds(5)}).status(),
              IsError(StatusCode::kDeadlineExceeded));
}

TEST_F(CppClient, ReportsAServerThatHasGone) {
  const Client local = host_.Connect({.shm = true});
  host_.server.reset();
  EXPECT_THAT(local.Gemm(x_.On("w")).status(), IsError(StatusCode::kUnavailable));
  EXPECT_THAT(host_.client.Info().status(), IsError(StatusCode::kUnavailable));
  EXPECT_THAT(host_.client.OpenStream()->Finish(), IsError(StatusCode::kUnavailable));
  EXPECT_THAT(host_.client.Upload(UploadOf("v", Ones(weight_.shape))).status(),
              IsError(StatusCode::kUnavailable));
}

}  // namespace
}  // namespace blockgemm::test

// What a call computes, and what is refused.
#include <cmath>

#include "kernels/reference/reference.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;

void ExpectRight(const Client& client, const Uploaded& uploaded, const Call& call) {
  SCOPED_TRACE(call.Describe());
  const GemmResult result =
      Must(client.Gemm(RequestOf(uploaded.info.name, call, uploaded.spec.shape)));
  EXPECT_EQ(result.y.type, call.options.y_type);
  ASSERT_THAT(result.y.shape, ElementsAre(call.m, call.n));
  const auto matrices = Must(reference::Matrices::Read(*Must(uploaded.weight.Source())));
  const std::vector<reference::Expected> expected =
      reference::Product(matrices, call.Options(), call.RowsOf(0, call.m, nullptr), call.group_rows)
          .All(1);
  const AccuracyClass accuracy =
      TestDevice() == "cpu" ? AccuracyClass::kPrecise : AccuracyClass::kNarrow;
  const std::vector<float> y = ValuesOf(result);
  for (size_t i = 0; i < y.size(); ++i) {
    ASSERT_TRUE(reference::Accepts(expected[i], accuracy, result.y.type, y[i]))
        << "element " << i << " is " << y[i] << ", not " << expected[i].value;
  }
}

TEST(Gemm, EveryFormatQAndTypeMatchesTheReferenceOnEachTransport) {
  const TestServer host({.shm = true});
  const Client local = host.Connect({.shm = true});
  for (const WeightShape& shape : EveryKind(37, 150, 3)) {
    Uploaded uploaded = host.Upload("w", shape);
    Random& random = uploaded.random;
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      for (const DType y_type : kDTypes) {
        const Call& call = uploaded.AddCall({.group_rows = {2, 0, random.Between(0, 5)},
                                             .recipe = recipe,
                                             .x_quantized = recipe.quantizes && random.OneIn(3),
                                             .x_type = random.Pick(kDTypes),
                                             .c_type = random.Pick(kDTypes),
                                             .y_type = y_type,
                                             .alpha = random.Pick({1.0F, -0.5F}),
                                             .beta = random.Pick({0.0F, 2.0F}),
                                             .bias = random.OneIn(2)});
        ExpectRight(host.client, uploaded, call);
        ExpectRight(local, uploaded, call);
      }
    }
  }
  EXPECT_GT(host.Metric(R"(blockgemm_calls_total{code="OK",transport="shm"})"), 50);
}

TEST(Gemm, DefaultsToTheTypeOfXAndABetaOfOne) {
  const TestServer host;
  host.UploadOnes("w", 2, 32);
  const Bytes x = Dense(DType::kF16, std::vector<float>(32, 6));
  const Bytes c = Dense(DType::kBf16, {1, 2});
  const GemmResult result = Must(host.client.Gemm(
      {.weight = "w", .x = Tensor{DType::kF16, {1, 32}, x}, .c = Tensor{DType::kBf16, {1, 2}, c}}));
  EXPECT_EQ(result.y.type, DType::kF16);
  EXPECT_THAT(ValuesOf(result), ElementsAre(193, 194));
  EXPECT_GE(result.timings.total, result.timings.device);
  EXPECT_GT(result.timings.device, absl::ZeroDuration());
}

TEST(Gemm, TakesAQuantizedXInAnyLayout) {
  const TestServer host;
  Uploaded uploaded = host.Upload("w", ShapeOf(Format::kNvfp4, 24, 96));
  GemmRequest request = uploaded.Request({.m = 32, .x_quantized = true});
  const Bytes y = BitsOf(Must(host.client.Gemm(request)));
  auto& x = std::get<QuantizedTensor>(request.x);
  const Bytes codes = Must(StoredMatrix::OfCodes("", Layout::kTrtllmWeight, Element::kE2M1, 32, 96))
                          .FromRowMajor(x.data.data());
  x.data = codes;
  x.data_layout = Layout::kTrtllmWeight;
  const blockgemm::Bytes plain_scales = x.scales;
  for (const Layout layout : {Layout::k128x4, Layout::k8x4, Layout::kColumnMajor}) {
    const Bytes scales = Must(StoredMatrix::OfScales("", layout, Format::kNvfp4, 32, 96))
                             .FromRowMajor(plain_scales.data(), 0xFF);
    x.scales = scales;
    x.scale_layout = layout;
    EXPECT_EQ(BitsOf(Must(host.client.Gemm(request))), y);
  }
}

TEST(Gemm, KeepsEachGlobalScaleAsItWasGiven) {
  const TestServer host;
  const Constant x(1, 16, 6);
  const auto run = [&](int64_t n, const GlobalScales& scales, std::vector<int64_t> segments) {
    TestWeight weight = Ones(ShapeOf(Format::kNvfp4, n, 16));
    weight.options.global_scales = scales;
    weight.options.segment_rows = std::move(segments);
    weight.options.activation.input_scale = {{1}};
    Must(host.client.Upload(UploadOf("w", weight)));
    return ValuesOf(Must(host.client.Gemm(x.On("w"))));
  };
  EXPECT_THAT(run(1, {{4}, ScaleKind::kDivisor}, {}), ElementsAre(24));
  EXPECT_THAT(run(1, {{4}, ScaleKind::kMultiplier}, {}), ElementsAre(384));
  EXPECT_THAT(run(3, {{1, 0.25}}, {2, 1}), ElementsAre(96, 96, 24));
}

TEST(Gemm, NoRowsIsNoError) {
  const TestServer host({.shm = true});
  host.UploadOnes("w", 16, 128);
  host.UploadOnes("stack", 16, 128, 3);
  for (const Client& client : {host.client, host.Connect({.shm = true})}) {
    const GemmResult empty = Must(client.Gemm(Constant(0, 128, 6).On("w")));
    EXPECT_THAT(empty.y.shape, ElementsAre(0, 16));
    EXPECT_THAT(empty.y.data, IsEmpty());
    const Constant x(3, 128, 6);
    GemmRequest request = x.On("stack");
    request.group_rows = {0, 3, 0};
    EXPECT_THAT(ValuesOf(Must(client.Gemm(request))), Each(768));
  }
}

TEST(Gemm, TakesVeryManyRows) {
  const TestServer host;
  Must(host.client.Upload(UploadOf("w", Ones(ShapeOf(Format::kFp8Block, 16, 128)))));
  for (const int64_t m : {65536, 262141}) {
    const std::vector<float> y = ValuesOf(Must(host.client.Gemm(Constant(m, 128, 7).On("w"))));
    EXPECT_EQ(std::ranges::count(y, 896), m * 16);
  }
}

// After each test the server must still answer, with nothing left in flight.
class RefusedCall : public testing::Test {
 protected:
  void TearDown() override {
    EXPECT_THAT(host_.backend.launches(), IsEmpty());
    EXPECT_THAT(ValuesOf(Must(host_.client.Gemm(x_.On("w")))), Each(192));
    host_.AwaitIdle();
  }

  absl::Status Send() const { return host_.client.Gemm(request_).status(); }
  Tensor& X() { return std::get<Tensor>(request_.x); }

  TestServer host_{
      {.max_message_bytes = 8 * server::kMiB, .max_in_flight_bytes = 4 * server::kMiB}};
  WeightInfo weight_ = host_.UploadOnes("w", 16, 32);
  Constant x_{4, 32, 6};
  GemmRequest request_ = x_.On("w");
};

TEST_F(RefusedCall, UnknownName) {
  request_.weight = "v";
  EXPECT_THAT(Send(), IsError(StatusCode::kNotFound, "\"v\""));
  request_.weight = "line\nbreak";
  EXPECT_THAT(Send(), IsInvalid("name", "line\\nbreak"));
}

TEST_F(RefusedCall, WrongSizes) {
  X().data.remove_suffix(2);
  EXPECT_THAT(Send(), IsInvalid("x.data", "254", "256"));
  X().shape = {4, 31};
  EXPECT_THAT(Send(), IsInvalid("x.shape", "[4, 31]", "[m, 32]"));
  request_ = x_.On("w");
  request_.c = X();
  EXPECT_THAT(Send(), IsInvalid("c.shape", "[4, 32]", "[4, 16]"));
  request_.c->shape = {4, 16};
  EXPECT_THAT(Send(), IsInvalid("c.data", "256", "128"));
  request_.bias = Tensor{DType::kF32, {16}};
  EXPECT_THAT(Send(), IsInvalid("bias.data", "64"));
}

TEST_F(RefusedCall, ShapesWithoutBytes) {
  for (const int64_t m : {int64_t{1} << 20, int64_t{1} << 58, int64_t{1} << 59, int64_t{-1}}) {
    request_.x = Tensor{DType::kBf16, {m, 32}};
    EXPECT_THAT(Send(), IsInvalid("x."));
    request_.x = QuantizedTensor{.shape = {m, 32}};
    EXPECT_THAT(Send(), IsInvalid("quantized_x."));
  }
}

TEST_F(RefusedCall, GroupsThatDoNotCoverTheRows) {
  host_.UploadOnes("stack", 16, 32, 3);
  request_.weight = "stack";
  for (const std::vector<int64_t>& groups : std::vector<std::vector<int64_t>>{
           {}, {1, 1, 1}, {5, -1, 0}, {4}, {4, 0, 0, 0}, {INT64_MAX, INT64_MAX, 6}}) {
    request_.group_rows = groups;
    EXPECT_THAT(Send(), IsInvalid("group_rows", "l = 3", "m = 4"));
  }
}

TEST_F(RefusedCall, PastTheLimits) {
  host_.UploadOnes("wide", 65536, 32);
  const auto send = [&](int64_t m, const char* name) {
    return host_.client.Gemm(Constant(m, 32, 6).On(name)).status();
  };
  EXPECT_THAT(send(32769, "wide"), IsError(StatusCode::kResourceExhausted, "max_message_bytes"));
  EXPECT_THAT(send(20, "wide"), IsError(StatusCode::kResourceExhausted, "max_in_flight_bytes"));
  EXPECT_THAT(send(1 << 18, "w"), IsError(StatusCode::kResourceExhausted, "8388608"));
}

TEST_F(RefusedCall, Options) {
  request_.beta = 1;
  EXPECT_THAT(Send(), IsInvalid("beta", "no c"));
  request_.alpha = NAN;
  EXPECT_THAT(Send(), IsInvalid("alpha", "nan", "finite"));
  request_ = x_.On("w");
  request_.activation.format = Format::kFp8Block;
  EXPECT_THAT(Send(), IsInvalid("activation", "fp8_block", "mxfp4", "mxfp8", "none"));
  request_ = x_.On("w");
  request_.tactic = "warp_drive";
  EXPECT_THAT(Send(), IsInvalid("tactic", "warp_drive",
                                Must(host_.client.ListTactics({.weight = "w"})).chosen));
}

TEST_F(RefusedCall, QuantizedX) {
  const Bytes codes(64);
  QuantizedTensor x = {.shape = {4, 32}, .data = codes, .scales = {codes.data(), 3}};
  request_.x = x;
  EXPECT_THAT(Send(), IsInvalid("quantized_x.scales", "3", "4"));
  x.format = Format::kNvfp4;
  request_.x = x;
  EXPECT_THAT(Send(), IsInvalid("nvfp4", "mxfp4", "mxfp8"));
  request_.activation.none = true;
  EXPECT_THAT(Send(), IsInvalid("activation", "quantized_x"));
}

}  // namespace
}  // namespace blockgemm::test

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST(Metrics, TimeEachStageByShapeAndCountCallsByCode) {
  TestServer host;
  const WeightInfo weight = host.UploadOnes("w", 16, 32);
  for (const int m : {3, 4, 5}) Must(host.client.Gemm(Constant(m, 32, 6).On("w")));
  EXPECT_FALSE(host.client.Gemm(Constant(1, 32, 6).On("v")).ok());
  for (const char* stage : {"queue", "copy_in", "device", "copy_out", "total"}) {
    EXPECT_EQ(
        host.Metric(absl::StrCat("blockgemm_gemm_duration_seconds_count",
                                 R"({format="mxfp4",k="32",m="4",n="16",stage=")", stage, "\"}")),
        2);
  }
  EXPECT_EQ(host.Metric(R"(blockgemm_calls_total{code="OK",transport="unary"})"), 3);
  EXPECT_EQ(host.Metric(R"(blockgemm_calls_total{code="NOT_FOUND",transport="unary"})"), 1);
  EXPECT_EQ(host.Metric(R"(blockgemm_rpcs_total{code="OK",method="UploadWeights"})"), 1);
  EXPECT_EQ(host.Metric("blockgemm_weight_bytes"), weight.device_bytes);
  EXPECT_EQ(host.Metric("blockgemm_merged_calls_count"), 3);
  const int rows = 3 + 4 + 5;
  EXPECT_EQ(host.Metric(R"(blockgemm_transferred_bytes_total{direction="in"})"),
            16 * (16 + 1) + rows * 32 * 2);
  EXPECT_EQ(host.Metric(R"(blockgemm_transferred_bytes_total{direction="out"})"), rows * 16 * 4);
  EXPECT_THAT(host.Metric("blockgemm_device_memory_used_bytes"),
              testing::AllOf(testing::Gt(0),
                             testing::Le(host.Metric("blockgemm_device_memory_total_bytes"))));

  host.AwaitIdle();
  host.Occupy();
  EXPECT_EQ(host.Metric("blockgemm_in_flight_calls"), 1);
  EXPECT_EQ(host.Metric("blockgemm_in_flight_bytes"), 32 * 2 + 4);
}

TEST(Metrics, StayUnderTheirCapAndHoldNoCallersText) {
  const TestServer host({.max_metric_shapes = 20});
  host.UploadOnes("secret", 1, 1);
  for (int m = 1; m <= 5000; m += 7) Must(host.client.Gemm(Constant(m, 1, 6).On("secret")));
  for (int i = 1; i <= 1000; ++i) {
    EXPECT_FALSE(host.client.Gemm(Constant(1, 1, 6).On(absl::StrCat("secret", i))).ok());
    host.UploadOnes("secret", i, 2);
    Must(host.client.Gemm(Constant(1, 2, 6).On("secret")));
  }
  const std::string text = host.Scrape();
  const std::vector<std::string> pieces = absl::StrSplit(text, "duration_seconds_count{");
  EXPECT_EQ(pieces.size() - 1, (20 + 1) * 5);
  EXPECT_THAT(text, HasSubstr(R"(k="other",m="other",n="other")"));
  EXPECT_THAT(text, Not(HasSubstr("secret")));
}

}  // namespace
}  // namespace blockgemm::test

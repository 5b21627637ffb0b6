// The benchmark must read what it is given, and must not let a wrong result pass for a fast one.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <sstream>
#include <utility>

#include "bench/gemm/measure.h"
#include "kernels/formats/codec.h"

namespace blockgemm::bench {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;

absl::StatusOr<std::vector<Shape>> Read(const std::string& text) {
  std::istringstream csv(text);
  return ReadShapes(csv);
}

TEST(ShapesTest, ReadsASpreadsheetsFileAndKeepsEachWeightsShapesTogether) {
  const auto shapes = Read(
      "\xEF\xBB\xBFm,\"format\",n,k,l,note\r\n"
      "1,mxfp4,16,32,1,a\r\n2, nvfp4,16,32,1\r\n,,,,,\r\n3,mxfp4,16,32,1,c\r\n");
  ASSERT_EQ(shapes.status(), absl::OkStatus());
  EXPECT_THAT(*shapes, ElementsAre(Field(&Shape::m, 1), Field(&Shape::m, 3), Field(&Shape::m, 2)));
}

TEST(ShapesTest, NamesTheLineAndColumnOfAMistake) {
  for (const auto& [text, message] : {
           std::pair("format,m,n,k\n", "line 1: no column \"l\""),
           {"format,m,n,k,l\n", "no shapes"},
           {"format,m,n,k,l\nmxfp4,1,8,8,1\nmxfp4,0,8,8,1\n", "line 3: m is \"0\""},
           {"format,m,n,k,l\nint3,1,8,8,1\n", "line 2: format"},
           {"format,m,n,k,l,uneven\nmxfp4,1,8,8,1,often\n", "line 2: uneven is \"often\""},
       }) {
    EXPECT_THAT(Read(text).status().ToString(), HasSubstr(message));
  }
}

TEST(ShapesTest, UnevenGroupsKeepTheTotal) {
  const std::vector<int32_t> counts = GroupRows({.weight = {.l = 32}, .m = 4, .uneven = true});
  EXPECT_EQ(std::reduce(counts.begin(), counts.end()), 128);
  EXPECT_GT(std::ranges::max(counts), 8);
}

// The CPU, with its results spoiled afterwards.
class SpoiledTarget final : public Target {
 public:
  explicit SpoiledTarget(std::function<void(absl::Span<uint16_t>)> spoil)
      : spoil_(std::move(spoil)) {}

  std::string model() const override { return cpu_->model(); }
  absl::StatusOr<const Weight*> Load(const WeightSource& source) override {
    return cpu_->Load(source);
  }
  std::vector<Tactic> Tactics(const Problem& problem) const override {
    return cpu_->Tactics(problem);
  }
  absl::StatusOr<Times> Measure(const Call& call, const Tactic& tactic, bool baselines,
                                absl::Span<uint16_t> y) override {
    absl::StatusOr<Times> times = cpu_->Measure(call, tactic, baselines, y);
    spoil_(y);
    return times;
  }

 private:
  std::unique_ptr<Target> cpu_ = OpenCpuTarget({.replays = 1}).value();
  std::function<void(absl::Span<uint16_t>)> spoil_;
};

void ExpectVerdict(const std::string& verdict, std::function<void(absl::Span<uint16_t>)> spoil) {
  SpoiledTarget target(std::move(spoil));
  const auto shapes = Read(
      "format,m,n,k,l,activation,uneven\n"
      "nvfp4,20,100,77,5,,1\nfp8_tensor,70,130,256,1\nmxfp4,3,300,64,2,none\n");
  std::ostringstream csv;
  std::ostringstream progress;
  EXPECT_EQ(MeasureShapes(target, shapes.value(), {}, csv, progress).value(),
            verdict == "ok" ? 0 : 3);
  EXPECT_THAT(csv.str(), ::testing::StartsWith("format,m,n,k,l,us,"));
  EXPECT_THAT(csv.str(), ::testing::EndsWith("," + verdict + "\n"));
}

TEST(MeasureTest, PassesRightResults) {
  ExpectVerdict("ok", [](absl::Span<uint16_t>) {});
}

TEST(MeasureTest, FindsOneUnwrittenElement) {
  ExpectVerdict("not finite", [](absl::Span<uint16_t> y) { y[y.size() / 3] = 0xFFFF; });
}

TEST(MeasureTest, FindsAnErrorOfOnePercent) {
  ExpectVerdict("wrong", [](absl::Span<uint16_t> y) {
    for (uint16_t& value : y) value = EncodeBf16(1.01F * DecodeBf16(value));
  });
}

}  // namespace
}  // namespace blockgemm::bench

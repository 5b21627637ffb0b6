#include "kernels/tactics.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <string>

#include "kernels/activation.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

// Prefers a split of K, which sums in an order of its own, below 32 rows.
class ListingBackend final : public Backend {
 public:
  std::vector<Tactic> Tactics(const Problem& problem) const override {
    const Tactic split{.name = "split", .order = 1};
    const Tactic small{.name = "small"};
    const Tactic large{.name = "large"};
    return problem.m < 32 ? std::vector{split, small, large} : std::vector{large, small, split};
  }

  MOCK_METHOD(const DeviceInfo&, device, (), (const, override));
  MOCK_METHOD(int64_t, WeightBytes, (const WeightSpec&), (const, override));
  MOCK_METHOD(absl::StatusOr<std::unique_ptr<Weight>>, Load, (const WeightSource&, int),
              (override));
  MOCK_METHOD(int64_t, MaxRows, (const WeightShape&, const GemmOptions&), (const, override));
  MOCK_METHOD(absl::StatusOr<RunTimes>, Run,
              (const Weight&, const Tactic&, const GemmOptions&, absl::Span<const Rows>,
               absl::Span<const int32_t>),
              (override));
  MOCK_METHOD(absl::StatusOr<int64_t>, MemoryUsedBytes, (), (const, override));
  MOCK_METHOD(int64_t, MaxFfnRows, (const WeightShape&, const WeightShape&, const FfnOptions&),
              (const, override));
  MOCK_METHOD(absl::StatusOr<RunTimes>, RunFfn,
              (const FfnStep&, const FfnStep&, const FfnOptions&, absl::Span<const FfnRows>),
              (override));
  MOCK_METHOD(absl::StatusOr<absl::Duration>, Time, (const Weight&, const Problem&, const Tactic&),
              (override));
  MOCK_METHOD(absl::StatusOr<std::unique_ptr<PinnedRegion>>, Pin, (void*, int64_t), (override));
};

Problem At(int64_t m) {
  return {
      .shape = ShapeOf(Format::kMxfp4, 64, 128), .m = m, .recipe = DefaultRecipe(Format::kMxfp4)};
}

std::string_view Choice(int64_t m, const TacticRequest& request,
                        const TuningTable* tuned = nullptr) {
  return Must(ChooseTactic(ListingBackend(), At(m), request, tuned)).name;
}

TEST(Tactics, TheCallThenTheTableThenTheHeuristic) {
  TuningTable tuned("device", "build");
  tuned.Set(At(4), "large");
  tuned.Set(At(8), "no longer listed");
  EXPECT_EQ(Choice(4, {.name = "small"}, &tuned), "small");
  EXPECT_EQ(Choice(4, {}, &tuned), "large");
  EXPECT_EQ(Choice(3, {}, &tuned), "large");
  EXPECT_EQ(Choice(2, {}, &tuned), "split");
  EXPECT_EQ(Choice(8, {}, &tuned), "split");
  EXPECT_THAT(ChooseTactic(ListingBackend(), At(4), {.name = "huge"}).status(),
              IsInvalid("tactic: \"huge\"", "split, small, large"));
}

TEST(Tactics, AnOrderOverridesTableAndHeuristic) {
  TuningTable tuned("device", "build");
  tuned.Set(At(4), "split");
  EXPECT_EQ(Choice(100, {.order = 1}), "split");
  EXPECT_EQ(Choice(4, {.order = 0}, &tuned), "small");
  EXPECT_EQ(Choice(4, {.batch_invariant = true}, &tuned), "small");
  EXPECT_THAT(
      ChooseTactic(ListingBackend(), At(4), {.name = "split", .batch_invariant = true}).status(),
      IsInvalid("batch_invariant", "one of small, large"));
  EXPECT_THAT(ChooseTactic(ListingBackend(), At(4), {.order = 7}).status(), IsInvalid("order 7"));
}

TEST(Tactics, ALayerPlansForItsBusierExperts) {
  const auto weight = Must(
      Must(OpenBackend("cpu"))->Load(*Must(Ones(ShapeOf(Format::kMxfp4, 1, 1, 32)).Source()), 1));
  const auto planned = [&](int64_t rows, int64_t experts) {
    const Problem problem = FfnProblemOf(*weight, rows, experts);
    EXPECT_TRUE(problem.in_layer);
    EXPECT_EQ(problem.routes, std::max<int64_t>(rows, 1));
    return std::pair<int, int>(problem.m, problem.groups);
  };
  EXPECT_EQ(planned(0, 0), std::pair(1, 1));
  EXPECT_EQ(planned(4, 32), std::pair(4, 4));
  EXPECT_EQ(planned(512, 1), std::pair(512, 1));
  EXPECT_EQ(planned(512, 99), std::pair(512 + 121, 32));
}

TEST(Tuning, AFileServesOnlyItsDeviceAndBuild) {
  const std::string path = testing::TempDir() + "tuning-" + std::to_string(getpid()) + ".json";
  Problem weight_only = At(4);
  weight_only.recipe = {};
  TuningTable saved("H100", "abc");
  saved.Set(At(4), "small");
  saved.Set(weight_only, "large");
  Must(saved.Save(path));

  TuningTable same("H100", "abc");
  EXPECT_THAT(Must(same.Load(path)), testing::IsEmpty());
  EXPECT_EQ(same.Find(At(4)), "small");
  EXPECT_EQ(same.Find(weight_only), "large");
  for (const auto& [device, build] : {std::pair{"A100", "abc"}, {"H100", "def"}}) {
    TuningTable other(device, build);
    EXPECT_THAT(Must(other.Load(path)),
                testing::ElementsAre(testing::ContainsRegex("ignored 2 .*H100.*abc")));
    EXPECT_EQ(other.size(), 0);
  }

  unlink(path.c_str());
  EXPECT_THAT(same.Load(path).status(), IsError(absl::StatusCode::kNotFound, path));
  EXPECT_THAT(same.Save(path + "/below"), IsError(absl::StatusCode::kNotFound, "cannot write"));
}

TEST(Tuning, EveryChangeIsANewRevision) {
  TuningTable table("H100", "abc");
  table.Set(At(4), "small");
  const std::string json = table.ToJson();
  const int64_t first = table.revision();
  table.Set(At(4), "large");
  const int64_t second = table.revision();
  EXPECT_GT(second, first);
  Must(table.AddJson(json));
  EXPECT_GT(table.revision(), second);
}

TEST(Tuning, SavingKeepsWhatOthersSaved) {
  const std::string path = testing::TempDir() + "shared-" + std::to_string(getpid()) + ".json";
  const auto save = [&](const char* device, int64_t m, const char* tactic) {
    TuningTable table(device, "abc");
    table.Set(At(m), tactic);
    Must(table.Save(path));
  };
  save("H100", 4, "small");
  save("A100", 4, "split");
  save("H100", 64, "large");
  save("H100", 4, "large");

  TuningTable h100("H100", "abc");
  TuningTable a100("A100", "abc");
  Must(h100.Load(path));
  EXPECT_THAT(Must(a100.Load(path)), testing::ElementsAre(testing::HasSubstr("ignored 2 ")));
  EXPECT_EQ(h100.Find(At(4)), "large");
  EXPECT_EQ(h100.Find(At(64)), "large");
  EXPECT_EQ(a100.Find(At(4)), "split");
  unlink(path.c_str());
}

TEST(Tuning, AMalformedTableAddsNothing) {
  TuningTable source("d", "b");
  source.Set(At(1), "small");
  source.Set(At(64), "large");
  std::string bad_format = source.ToJson();
  bad_format.replace(bad_format.rfind("\"mxfp4\""), 7, "\"int3\"");

  TuningTable table("d", "b");
  EXPECT_THAT(table.AddJson(bad_format).status(), IsInvalid("int3"));
  for (const char* text : {"", "[]", R"({"entries": 3})", R"({"entries": [{"device": 1}]})"}) {
    EXPECT_THAT(table.AddJson(text).status(), IsInvalid("not a table")) << text;
  }
  EXPECT_EQ(table.size(), 0);
}

}  // namespace
}  // namespace blockgemm::test

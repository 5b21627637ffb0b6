#include "kernels/self_test.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

#include "kernels/forwarding_backend.h"
#include "kernels/tactics.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

// Runs after the right answer is in place.
using Spoiler = std::function<absl::Status(const GemmOptions&, const Rows&)>;

// The CPU as the family "plain", and for quantized MXFP4 calls a first choice "native".
class TwoFamilies final : public ForwardingBackend {
 public:
  explicit TwoFamilies(Spoiler native, Spoiler plain = nullptr)
      : ForwardingBackend(Must(OpenBackend("cpu", {.cpu_threads = 1}))),
        native_(std::move(native)),
        plain_(std::move(plain)) {}

  std::vector<Tactic> Tactics(const Problem& problem) const override {
    std::vector<Tactic> tactics = {ForwardingBackend::Tactics(problem).front()};
    tactics[0].name = tactics[0].family = "plain";
    if (problem.shape.format == Format::kMxfp4 && problem.recipe.quantizes &&
        problem.accumulation != Accumulation::kPrecise) {
      tactics.push_back(tactics[0]);
      tactics[0].name = tactics[0].family = "native";
      tactics[0].accuracy = AccuracyClass::kNarrow;
    }
    return tactics;
  }

  absl::StatusOr<RunTimes> Run(const Weight& weight, const Tactic& tactic,
                               const GemmOptions& options, absl::Span<const Rows> pieces,
                               absl::Span<const int32_t> group_rows) override {
    const RunTimes times =
        Must(ForwardingBackend::Run(weight, tactic, options, pieces, group_rows));
    const Spoiler& spoil = tactic.family == "native" ? native_ : plain_;
    if (const absl::Status status = spoil ? spoil(options, pieces[0]) : absl::OkStatus();
        !status.ok()) {
      return status;
    }
    return times;
  }

 private:
  Spoiler native_;
  Spoiler plain_;
};

// Well inside the narrow class's bound on an element.
absl::Status AddOnePercentToARow(const GemmOptions& options, const Rows& rows) {
  if (options.y_type != DType::kF32) return absl::OkStatus();
  std::for_each_n(static_cast<float*>(rows.y), 76, [](float& value) { value *= 1.01F; });
  return absl::OkStatus();
}

std::vector<std::string_view> OfferedForMxfp4(const Backend& backend) {
  const Problem problem{
      .shape = ShapeOf(Format::kMxfp4, 64, 64), .m = 4, .recipe = DefaultRecipe(Format::kMxfp4)};
  std::vector<std::string_view> families;
  for (const Tactic& tactic : backend.Tactics(problem)) families.push_back(tactic.family);
  return families;
}

TEST(SelfTest, EveryFamilyOfThisMachinePasses) {
  const auto backend = Must(OpenBackend("auto"));
  const SelfTestReport report = Must(SelfTest(*backend));
  ASSERT_FALSE(report.families.empty());
  EXPECT_TRUE(std::ranges::all_of(report.families, &FamilyReport::passed)) << report.ToString();
}

TEST(SelfTest, ARightNativeFamilyStaysTheFirstChoice) {
  auto backend = std::make_unique<TwoFamilies>(nullptr);
  const SelfTestReport report = Must(SelfTest(*backend));
  EXPECT_THAT(OfferedForMxfp4(*Must(KeepPassingFamilies(std::move(backend), report))),
              ElementsAre("native", "plain"));
}

TEST(SelfTest, AWrongNativeFamilyGivesWayToOneThatPassed) {
  auto backend = std::make_unique<TwoFamilies>(AddOnePercentToARow);
  const SelfTestReport report = Must(SelfTest(*backend));
  EXPECT_THAT(report.ToString(), AllOf(HasSubstr("native: FAILED 8 of 12"),
                                       HasSubstr("native on mxfp4"), HasSubstr("plain: passed")));
  EXPECT_THAT(OfferedForMxfp4(*Must(KeepPassingFamilies(std::move(backend), report))),
              ElementsAre("plain"));
}

TEST(SelfTest, SoDoesOneThatCannotLaunch) {
  auto backend = std::make_unique<TwoFamilies>(
      [](auto&, auto&) { return absl::UnavailableError("no such instruction"); });
  const SelfTestReport report = Must(SelfTest(*backend));
  EXPECT_THAT(report.ToString(), HasSubstr("no such instruction"));
  EXPECT_THAT(OfferedForMxfp4(*Must(KeepPassingFamilies(std::move(backend), report))),
              ElementsAre("plain"));
}

TEST(SelfTest, ANativeFamilyCannotStandInForCallsThatItDoesNotTake) {
  auto backend = std::make_unique<TwoFamilies>(nullptr, AddOnePercentToARow);
  const SelfTestReport report = Must(SelfTest(*backend));
  EXPECT_THAT(KeepPassingFamilies(std::move(backend), report).status(),
              IsError(absl::StatusCode::kFailedPrecondition, "no kernel family"));
}

TEST(SelfTest, AFaultThatLosesTheDeviceLeavesNothingToServe) {
  bool lost = false;
  auto backend = std::make_unique<TwoFamilies>(
      [&](auto&, auto&) {
        lost = true;
        return absl::UnavailableError("illegal instruction");
      },
      [&](auto&, auto&) { return lost ? absl::UnavailableError("lost") : absl::OkStatus(); });
  const SelfTestReport report = Must(SelfTest(*backend));
  EXPECT_FALSE(KeepPassingFamilies(std::move(backend), report).ok()) << report.ToString();
}

}  // namespace
}  // namespace blockgemm::test

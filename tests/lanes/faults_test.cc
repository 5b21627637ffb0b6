// Shows that the model turns a kernel's mistakes into wrong answers, and what the server then does.

#include "tests/lanes/faults.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>

#include "kernels/reference/reference.h"
#include "kernels/self_test.h"
#include "kernels/tactics.h"
#include "tests/lanes/backend.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

using lanes::Fault;
using testing::_;
using testing::Contains;
using testing::Each;
using testing::Pair;

class Faults : public testing::TestWithParam<const char*> {
 protected:
  void TearDown() override { lanes::injected_fault = Fault::kNone; }

  // For each tactic whose name has `part`, whether it gets an MXFP4 product of integers exactly, in
  // each of `runs` orders of the lanes.
  std::map<std::string, bool> RightAnswers(std::string_view part, int runs = 1) {
    Random random(1);
    const TestWeight values =
        RandomWeight(ShapeOf(Format::kMxfp4, 40, 300), Values::kIntegers, random);
    const auto source = Must(values.Source());
    const auto weight = Must(backend_->Load(*source, 1));
    const Call call = RandomCall(source->spec(), {.m = 9, .values = Values::kIntegers}, random);
    std::vector<float> y(call.m * call.n);
    const Rows rows = call.RowsOf(0, call.m, y.data());
    const auto truth = Must(reference::Matrices::Read(*source));
    const auto expected = reference::Product(truth, call.Options(), rows).All();

    std::map<std::string, bool> right;
    for (const Tactic& tactic :
         backend_->Tactics(ProblemOf(*weight, call.options.activation.recipe, call.m))) {
      if (tactic.name.find(part) == std::string_view::npos) continue;
      bool& always = right[std::string(tactic.name)] = true;
      for (int run = 0; run < runs && always; ++run) {
        Must(backend_->Run(*weight, tactic, call.Options(), {rows}, {}));
        always = std::ranges::equal(y, expected, {}, {}, &reference::Expected::value);
      }
    }
    EXPECT_FALSE(right.empty()) << part;
    return right;
  }

  std::unique_ptr<Backend> backend_ = Must(lanes::OpenModel(GetParam()));
};

TEST_P(Faults, WithoutOneEveryTacticIsRight) { EXPECT_THAT(RightAnswers(""), Each(Pair(_, true))); }

TEST_P(Faults, AWrongScaleByteIsCaught) {
  lanes::injected_fault = Fault::kWrongScaleByte;
  EXPECT_THAT(RightAnswers("scaled"), Each(Pair(_, false)));
}

TEST_P(Faults, SwappedNibblesAreCaught) {
  lanes::injected_fault = Fault::kSwappedNibbles;
  EXPECT_THAT(RightAnswers(""), Each(Pair(_, false)));
}

// Where waves share K, one adds up the sums of the others. In one order of four it comes last
// anyway.
TEST_P(Faults, AMissingBarrierIsCaught) {
  lanes::injected_fault = Fault::kMissingBarrier;
  EXPECT_THAT(RightAnswers("_k4", /*runs=*/8), Each(Pair(_, false)));
}

TEST_P(Faults, ThePortableKernelTakesOverFromWrongNativeOnes) {
  lanes::injected_fault = Fault::kWrongScaleByte;
  const SelfTestReport report = Must(SelfTest(*backend_));
  EXPECT_GE(report.families.size(), 3);
  for (const FamilyReport& each : report.families) {
    EXPECT_EQ(each.passed(), each.family == "portable") << report.ToString();
  }
  EXPECT_THAT(RightAnswers(""), Contains(Pair(_, false)));
  backend_ = Must(KeepPassingFamilies(std::move(backend_), report));
  EXPECT_THAT(RightAnswers(""), Each(Pair(_, true)));
}

INSTANTIATE_TEST_SUITE_P(OnEachVendor, Faults, testing::Values("sm_120", "gfx950"));

}  // namespace
}  // namespace blockgemm::test

#include <gmock/gmock.h>

#include <algorithm>
#include <set>
#include <utility>

#include "kernels/activation.h"
#include "kernels/formats/names.h"
#include "kernels/gpu/gemm.h"
#include "kernels/gpu/moe/workspace.h"
#include "kernels/gpu/multiply/families.h"
#include "kernels/gpu/multiply/wgmma/pipelining.h"
#include "kernels/gpu/plan/tactics.h"
#include "kernels/gpu/steps/divisor.h"
#include "kernels/source.h"
#include "kernels/tactics.h"
#include "kernels/uneven.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

using ::testing::AllOf;
using ::testing::Field;
using ::testing::Ge;
using ::testing::Le;
using ::testing::Optional;

gpu::Device Hopper() { return {0, "H100", 90, 132, 232448}; }
gpu::Device Ada() { return {0, "L4", 89, 58, 101376}; }

Problem ProblemFor(const WeightShape& shape, int64_t m) {
  return {.shape = shape,
          .m = m,
          .groups = std::clamp<int64_t>(m, 1, shape.l),
          .recipe = DefaultRecipe(shape.format)};
}

std::set<std::string_view> Names(const std::vector<Tactic>& tactics) {
  std::set<std::string_view> names;
  for (const Tactic& tactic : tactics) names.insert(tactic.name);
  return names;
}

bool OffersFp8Units(const Problem& problem) {
  return std::ranges::any_of(gpu::Tactics(Hopper(), problem), [](const Tactic& tactic) {
    return tactic.accuracy == AccuracyClass::kNarrow;
  });
}

TEST(Divisor, AgreesWithDivisionAtEveryEdge) {
  Random random(1);
  for (int round = 0; round < 20000; ++round) {
    const int value = std::max(1, static_cast<int>(random.Bits() >> random.Between(33, 63)));
    const int multiple = static_cast<int>(random.Bits() >> 33) / value * value;
    for (const int dividend :
         {0, value - 1, value, multiple, std::max(multiple - 1, 0), 0x7FFFFFFF}) {
      ASSERT_EQ(dividend / gpu::Divisor(value), dividend / value) << dividend << " / " << value;
    }
  }
}

TEST(Plan, EveryShapeHasTheSameTacticsAtEveryMAndEachFitsItsDevice) {
  Random random(2);
  for (int round = 0; round < 60; ++round) {
    const gpu::Device device = random.OneIn(3) ? Ada() : Hopper();
    const WeightShape shape =
        random.Pick(EveryKind(random.Pick<int64_t>({1, 65, 4096, kMaxN}),
                              random.Pick<int64_t>({1, 129, 8192, 60000, kMaxK}),
                              random.Pick<int64_t>({1, 3, kMaxMatrices})));
    const std::set<std::string_view> names = Names(gpu::Tactics(device, ProblemFor(shape, 1)));
    ASSERT_FALSE(names.empty());
    for (const int64_t m : {0, 7, 300, 70000}) {
      const Problem problem = ProblemFor(shape, m);
      const std::vector<Tactic> tactics = gpu::Tactics(device, problem);
      EXPECT_EQ(Names(tactics), names);
      EXPECT_EQ(tactics.size(), names.size());
      for (const Tactic& tactic : tactics) {
        EXPECT_LE(tactic.workspace_bytes, gpu::MaxWorkspaceBytes(shape, m)) << tactic.name;
        const gpu::Variant& variant = gpu::Variants()[tactic.id];
        for (const auto& [even, columns] : {std::pair(false, 1), {false, 4}, {m > 0, 4}}) {
          const gpu::Schedule schedule = variant.family->ScheduleOf(
              device, variant, problem, {.stored_columns = columns, .even = even});
          EXPECT_LE(schedule.shared_bytes, device.shared_bytes_per_block) << tactic.name;
        }
      }
    }
  }
}

// Its loop looks at a third stage before it lets go of the first.
TEST(Plan, AWideMxfp4TileHasThreeStages) {
  const Problem problem = ProblemFor(ShapeOf(Format::kMxfp4, 64, 12 * 128), 256);
  int wide = 0;
  for (const Tactic& tactic : gpu::Tactics(Hopper(), problem)) {
    const gpu::Variant& variant = gpu::Variants()[tactic.id];
    if (tactic.family != "wgmma" || variant.unit != gpu::Unit::kE4M3 ||
        gpu::kWgmmaTiles[variant.tile].chunks == 1)
      continue;
    EXPECT_GE(gpu::WgmmaSchedule(Hopper(), variant, problem, {}).stages, 3) << variant.name;
    ++wide;
  }
  EXPECT_GT(wide, 0);
}

// Its partial sums cannot take the ring's place, which the next tile is already filling.
TEST(Plan, APersistentSplitBlockHasRoomForItsSumsBesideARing) {
  int persistent = 0;
  for (const int64_t k : {128, 4096, 12288, 45056, 65536}) {
    for (const WeightShape& shape : EveryKind(40000, k)) {
      const Problem problem = ProblemFor(shape, 8);
      for (const Tactic& tactic : gpu::Tactics(Hopper(), problem)) {
        const gpu::Variant& variant = gpu::Variants()[tactic.id];
        if (tactic.family != "wgmma" || variant.parts == 1) continue;
        const gpu::WgmmaSchedule schedule(Hopper(), variant, problem, {});
        if (!schedule.persistent) continue;
        const gpu::WgmmaShared shared(gpu::kWgmmaTiles[variant.tile],
                                      gpu::PackingOn(Hopper(), shape), variant.unit);
        EXPECT_GE(schedule.stages, 2) << variant.name;
        EXPECT_GE(schedule.partial_sums, shared.first_stage + schedule.stages * shared.stage_bytes);
        EXPECT_LE(schedule.shared_bytes, Hopper().shared_bytes_per_block) << variant.name;
        ++persistent;
      }
    }
  }
  EXPECT_GT(persistent, 0);
}

TEST(Plan, ALayerLeavesAFewRoutesUnsortedUnlessItMeasuresTheCall) {
  for (const WeightShape& shape : EveryKind(4096, 2048, 64)) {
    Problem problem = ProblemFor(shape, 8);
    problem.groups = 8;
    problem.in_layer = true;
    const gpu::Variant& choice = gpu::Variants()[gpu::Tactics(Hopper(), problem).front().id];
    EXPECT_EQ(choice.feed == gpu::Feed::kFused, problem.recipe.source != ScaleSource::kCall)
        << choice.name;
    const gpu::Schedule schedule =
        choice.family->ScheduleOf(Hopper(), choice, problem, {.unsorted = true});
    EXPECT_LE(schedule.shared_bytes, Hopper().shared_bytes_per_block) << choice.name;
  }
}

TEST(Plan, RoutesStayUnsortedIfFewShareAnExpertAndFewMultiprocessorsIdle) {
  const auto is_unsorted = [](int64_t routes, int64_t experts) {
    std::set<bool> of_both_products;
    for (const auto& [n, k] : {std::pair(512, 7168), {7168, 256}}) {
      Problem problem = ProblemFor(ShapeOf(Format::kFp8Block, n, k, 256),
                                   RowsOfBusyGroups(routes, experts, /*deviations=*/1));
      problem.groups = experts;
      problem.routes = routes;
      problem.in_layer = true;
      of_both_products.insert(gpu::Tactics(Hopper(), problem).front().name.ends_with("_fused"));
    }
    EXPECT_EQ(of_both_products.size(), 1);
    return of_both_products.contains(true);
  };
  for (int64_t routes = 1; routes <= 33; ++routes) EXPECT_TRUE(is_unsorted(routes, routes));
  EXPECT_TRUE(is_unsorted(64, 57));
  EXPECT_FALSE(is_unsorted(64, 32));
  EXPECT_FALSE(is_unsorted(96, 96));  // 36 of 132 multiprocessors would idle.
  EXPECT_FALSE(is_unsorted(256, 256));
}

// A matrix with more rows than a tile holds is read twice.
TEST(Plan, AStackOfUnevenGroupsGetsTilesForItsBusierOnes) {
  const auto tile_tokens = [](int64_t m) {
    const Problem problem = ProblemFor(ShapeOf(Format::kFp8Tensor, 4096, 7168, 8), m);
    const gpu::Variant& choice = gpu::Variants()[gpu::Tactics(Hopper(), problem).front().id];
    return choice.family->ScheduleOf(Hopper(), choice, problem, {}).tile_tokens;
  };
  EXPECT_EQ(tile_tokens(8 * 16), 16);
  EXPECT_GT(tile_tokens(8 * 16 - 1), 16);
}

// The families' cost models are fitted apart, so refitting one can tip this choice.
TEST(Plan, LayersOfRealModelsTakeTheExpertsFamily) {
  for (const Format format : {Format::kMxfp4, Format::kNvfp4, Format::kFp8Block, Format::kInt4}) {
    for (const WeightShape& shape :
         {ShapeOf(format, 5760, 2944, 32), ShapeOf(format, 2880, 2944, 128),
          ShapeOf(format, 1536, 2048, 128), ShapeOf(format, 2048, 768, 128),
          ShapeOf(format, 512, 7168, 256), ShapeOf(format, 7168, 2048, 32)}) {
      for (const int64_t routes : {1024, 8192, 32768}) {
        Problem problem = ProblemFor(shape, routes);
        problem.in_layer = true;
        EXPECT_EQ(gpu::Tactics(Hopper(), problem).front().family, "experts")
            << NameOf(format) << ", " << routes << " x " << shape.n << " x " << shape.k;
      }
    }
  }
}

// Tensor parallelism leaves the second product two tiles of K, and 4-bit tiles then take less time
// to read than to claim.
TEST(Plan, ALayerInDecodeDoesNotClaimTinyTiles) {
  for (const Format format : {Format::kNvfp4, Format::kInt4}) {
    Problem problem = ProblemFor(ShapeOf(format, 7168, 256, 256), 1024);
    problem.in_layer = true;
    EXPECT_EQ(gpu::Tactics(Hopper(), problem).front().family, "wgmma") << NameOf(format);
  }
}

TEST(Plan, AFusedLayerNeedsNoRoomBetweenItsProducts) {
  const auto spec_of = [](int64_t n, int64_t k) {
    return Must(ResolveWeightSpec({.shape = ShapeOf(Format::kFp8Block, n, k, 32)}));
  };
  const auto variant = [](std::string_view name) {
    return *std::ranges::find(gpu::Variants(), name, &gpu::Variant::name);
  };
  const gpu::Variant experts = variant("experts_fp8_m128_n256");
  const auto fusion_of = [&](int64_t inner, const gpu::Variant& second, const FfnOptions& options) {
    return gpu::Fusion::Of(spec_of(2 * inner, 7168), experts, spec_of(7168, inner), second,
                           options);
  };
  const FfnOptions options{.top_k = 8, .round_expert_outputs = true};
  EXPECT_FALSE(fusion_of(2048, variant("wgmma_fp8_m64_n256_k1x1"), options));
  EXPECT_THAT(fusion_of(192, experts, options), Optional(Field(&gpu::Fusion::hands_over, false)));
  EXPECT_THAT(
      fusion_of(2048, experts, {.gating = {.layout = GateLayout::kInterleaved}, .top_k = 8}),
      Optional(Field(&gpu::Fusion::hands_over, false)));

  // 4096 tokens of DeepSeek-V3: X and the gated rows in FP8, and the experts' outputs in bf16.
  constexpr int64_t kTokens = 4096;
  constexpr int64_t kNeeded = kTokens * (7168 + 8 * 2048 + 8 * 7168 * 2);
  const gpu::FfnWorkspace workspace(spec_of(4096, 7168).shape, spec_of(7168, 2048).shape, options,
                                    kTokens * 8, fusion_of(2048, experts, options));
  EXPECT_THAT(workspace.bytes, AllOf(Ge(kNeeded), Le(kNeeded * 102 / 100)));
}

TEST(Plan, TuningAProductDoesNotMakeALayerSort) {
  Problem problem = ProblemFor(ShapeOf(Format::kMxfp4, 4096, 2048, 64), 8);
  problem.groups = 8;
  TuningTable tuned("H100", "build");
  tuned.Set(problem, "wgmma_fp8_m16_n256_k1x1");
  const auto choose = [&] {
    return Must(ChooseTactic([](const Problem& each) { return gpu::Tactics(Hopper(), each); },
                             problem, {}, &tuned));
  };
  EXPECT_EQ(choose().name, "wgmma_fp8_m16_n256_k1x1");
  problem.in_layer = true;
  EXPECT_TRUE(choose().name.ends_with("_fused")) << choose().name;
}

// It prepares its own rows, and must still give a batch-invariant weight the bits of Gemm.
TEST(Plan, ALayerThatSortsHasEveryOrderAndNoFusedTactic) {
  for (const WeightShape& shape : EveryKind(4096, 512)) {
    Problem problem = ProblemFor(shape, 100);
    std::set<int> orders;
    for (const Tactic& tactic : gpu::Tactics(Hopper(), problem)) orders.insert(tactic.order);
    problem.in_layer = true;
    std::set<int> layer_orders;
    for (const Tactic& tactic : gpu::Tactics(Hopper(), problem)) {
      EXPECT_NE(gpu::Variants()[tactic.id].feed, gpu::Feed::kFused) << tactic.name;
      layer_orders.insert(tactic.order);
    }
    EXPECT_EQ(layer_orders, orders);
  }
}

// Uploaded without a Q, an MXFP4 weight is spread, and a call may still bring one.
TEST(Plan, ShortKHasNoKernelForMxfp8OnASpreadWeight) {
  Problem problem = ProblemFor(ShapeOf(Format::kMxfp4, 76, 296), 3);
  problem.recipe = DefaultRecipe(Format::kMxfp8);
  problem.wide_scales = true;
  const gpu::OperandCases cases{.input = gpu::InputCaseOf(problem.recipe, 296, true)};
  constexpr gpu::Packing kSpread = gpu::Packing::kSpreadMxfp4;
  for (const Tactic& tactic : gpu::Tactics(Hopper(), problem)) {
    const gpu::Variant* run =
        gpu::VariantToRun(Hopper(), gpu::Variants()[tactic.id], kSpread, problem, cases, 1 << 30);
    ASSERT_NE(run, nullptr) << tactic.name;
    EXPECT_NE(run->family_name, "short") << tactic.name;
  }
}

TEST(Plan, TheChoiceNamesTheKernelThatRuns) {
  const auto choose = [](const Problem& problem, std::string_view name) {
    return Must(ChooseTactic([](const Problem& each) { return gpu::Tactics(Hopper(), each); },
                             problem, {name}, nullptr));
  };
  const Problem usual = ProblemFor(ShapeOf(Format::kMxfp4, 2880, 512), 4);
  const Tactic quickest = choose(usual, "");
  ASSERT_EQ(quickest.family, "short");
  Problem with_c = usual;
  with_c.converts_c = true;
  Problem with_mxfp8 = usual;
  with_mxfp8.recipe = DefaultRecipe(Format::kMxfp8);
  for (const Problem& problem : {with_c, with_mxfp8})
    EXPECT_EQ(choose(problem, "").family, "short");

  Problem in_f16 = usual;
  in_f16.x_is_bf16 = false;
  EXPECT_NE(choose(in_f16, "").family, "short");
  const Tactic asked = choose(in_f16, quickest.name);
  EXPECT_EQ(asked.name, gpu::Variants()[asked.id].name);
  EXPECT_EQ(asked.family, "portable");
  EXPECT_EQ(asked.order, quickest.order);
}

TEST(Plan, Fp8UnitsGetOnlyWhatTheyHoldExactly) {
  const Problem usual = ProblemFor(ShapeOf(Format::kMxfp4, 4096, 4096), 64);
  EXPECT_TRUE(OffersFp8Units(usual));
  const auto with = [&](auto change) {
    Problem problem = usual;
    change(problem);
    return OffersFp8Units(problem);
  };
  EXPECT_FALSE(with([](Problem& problem) { problem.wide_scales = true; }));
  EXPECT_FALSE(with([](Problem& problem) { problem.recipe = {}; }));
  EXPECT_FALSE(with([](Problem& problem) { problem.accumulation = Accumulation::kPrecise; }));
  EXPECT_FALSE(OffersFp8Units(ProblemFor(ShapeOf(Format::kNvfp4, 4096, 4096), 64)));
  EXPECT_FALSE(OffersFp8Units(ProblemFor(ShapeOf(Format::kMxfp8, 4096, 4096), 64)));
}

TEST(Plan, OtherGpusGetOnlyThePortableKernel) {
  for (const Tactic& tactic :
       gpu::Tactics(Ada(), ProblemFor(ShapeOf(Format::kFp8Block, 512, 512), 64))) {
    EXPECT_TRUE(tactic.name.starts_with("mma_")) << tactic.name;
  }
}

}  // namespace
}  // namespace blockgemm::test

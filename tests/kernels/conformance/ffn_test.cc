// A feed-forward layer in one call keeps the promises of its two products.

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/formats/names.h"
#include "kernels/formats/quantize.h"
#include "kernels/layer.h"
#include "tests/kernels/conformance/ffn_harness.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

using ::testing::Each;
using ::testing::IsNan;

constexpr int kSomeTactics = 9;  // As strides.
constexpr int kFewTactics = 40;

FfnOptions TopK(int top_k) { return {.top_k = top_k, .y_type = DType::kF32}; }

// With a Q under which tokens do not depend on each other.
LayerPlan TokenWise(Format format, Values values) {
  Recipe recipe = DefaultRecipe(format);
  if (recipe.source == ScaleSource::kCall) recipe.source = ScaleSource::kGiven;
  return {.format = format,
          .experts = 5,
          .k = 200,
          .inner = 136,
          .n = 70,
          .recipe = recipe,
          .values = values};
}

void SetX(FfnCall& call, int64_t token, int64_t column, float value) {
  EncodeDense(call.options.x_type, {value}, call.x.data(), token * call.k + column);
}

absl::Span<const float> RowOf(const Output& y, const FfnCall& call, int64_t token) {
  const size_t n = y.size() / call.m;
  return absl::MakeSpan(y).subspan(token * n, n);
}

TEST(Small, ALayerOfEveryFormat) {
  Random random(40);
  for (const Format format : kFormats) {
    const TestLayer layer =
        RandomLayer({.format = format, .experts = 3, .k = 136, .inner = 40, .n = 22}, random);
    LayerSubject(layer).Check(RandomFfnCall(layer, 5, TopK(2), random), kFewTactics);
  }
}

TEST(Small, ARaggedLayerWithManyRoutes) {
  Random random(41);
  const TestLayer layer = RandomLayer({.experts = 35, .k = 33, .inner = 9, .n = 7}, random);
  const FfnOptions options{.gating = {Gating::kClampedSwiglu, GateLayout::kInterleaved},
                           .top_k = 7,
                           .x_type = DType::kF32};
  LayerSubject(layer).Check(RandomFfnCall(layer, 41, options, random), kFewTactics);
}

TEST(Small, ALayerWithItsGatingInTheEpilogue) {
  Random random(54);
  for (const Format format : {Format::kNvfp4, Format::kFp8Block, Format::kInt4}) {
    const TestLayer layer =
        RandomLayer({.format = format, .experts = 2, .k = 136, .inner = 64, .n = 24}, random);
    LayerSubject(layer).CheckBits(
        RandomFfnCall(layer, 9, {.top_k = 2, .round_expert_outputs = true}, random), 1000);
  }
}

TEST(Small, ALayerWithAHandover) {
  Random random(59);
  const TestLayer layer = RandomLayer(
      {.format = Format::kFp8Block, .experts = 2, .k = 136, .inner = 256, .n = 24}, random);
  for (const int m : {9, 150})
    LayerSubject(layer).CheckBits(RandomFfnCall(layer, m, {.top_k = 2}, random), 1000);
}

TEST(Small, ALayerWithoutAGateAndWithItsWeightsOnTheInput) {
  Random random(55);
  const TestLayer layer = RandomLayer(
      {.format = Format::kFp8Tensor, .experts = 3, .k = 72, .inner = 40, .n = 16, .gated = false},
      random);
  FfnOptions options = TopK(2);
  options.gating.function = Gating::kRelu2;
  options.weights_on_input = true;
  LayerSubject(layer).CheckBits(RandomFfnCall(layer, 5, options, random), kFewTactics);
}

// With weights that are powers of two, so that the first product stays exact.
TEST(Ffn, WeightsOnTheInput) {
  Random random(56);
  for (const Format format : kFormats) {
    const TestLayer layer =
        RandomLayer({.format = format, .experts = 4, .k = 200, .inner = 64, .n = 72}, random);
    FfnOptions options = TopK(2);
    options.weights_on_input = true;
    FfnCall call = RandomFfnCall(layer, 11, options, random);
    for (float& weight : call.expert_weights) weight = random.OneIn(2) ? 0.5F : 1;
    LayerSubject(layer).Check(call, kFewTactics);
  }
}

TEST(Ffn, EveryTacticOfEveryFormat) {
  Random random(42);
  for (const Format format : kFormats) {
    const TestLayer layer =
        RandomLayer({.format = format, .experts = 6, .k = 328, .inner = 264, .n = 200}, random);
    const LayerSubject subject(layer);
    for (const int m : {1, 37}) subject.Check(RandomFfnCall(layer, m, TopK(3), random));
  }
}

TEST(Ffn, EveryQ) {
  Random random(43);
  for (const Format format : kFormats) {
    for (const Recipe& recipe : LegalRecipes(format)) {
      LayerPlan plan = TokenWise(format, Values::kIntegers);
      plan.recipe = recipe;
      const TestLayer layer = RandomLayer(plan, random);
      LayerSubject(layer).Check(RandomFfnCall(layer, 9, TopK(2), random), kSomeTactics);
    }
  }
}

TEST(Ffn, EveryGatingLayoutAndTypeWithAndWithoutBiases) {
  Random random(44);
  int turn = 0;
  for (const bool biases : {false, true}) {
    for (const Gating function : kGatings) {
      const TestLayer layer = RandomLayer({.down_format = Format::kFp8Block,
                                           .experts = 4,
                                           .k = 96,
                                           .inner = biases ? 75 : 128,
                                           .n = biases ? 33 : 1030,
                                           .biases = biases,
                                           .gated = function != Gating::kRelu2},
                                          random);
      const LayerSubject subject(layer);
      for (const GateLayout layout : {GateLayout::kHalves, GateLayout::kInterleaved}) {
        const FfnOptions options{.gating = {function, layout, 1.25F, 1.5F},
                                 .top_k = 2,
                                 .x_type = kDTypes[turn % 3],
                                 .y_type = kDTypes[turn / 3 % 3]};
        subject.Check(RandomFfnCall(layer, 5, options, random), kFewTactics);
        ++turn;
      }
    }
  }
}

// Experts of every size up to two tiles and more, so that each width of tile runs. The short K of
// the second layer lets a block's producers run several tiles ahead.
TEST(Ffn, EveryWidthOfTileWithTheGatingInTheEpilogue) {
  Random random(53);
  constexpr int kExperts = 24;
  int turn = 0;
  for (const Format format : kFormats) {
    for (const Recipe& recipe : {TokenWise(format, Values::kNormal).recipe.value(), Recipe{}}) {
      for (const bool halves : {true, false}) {
        const TestLayer layer = RandomLayer({.format = format,
                                             .experts = kExperts,
                                             .k = halves ? 648 : 40,
                                             .inner = halves ? 192 : 100,
                                             .n = 328,
                                             .recipe = recipe,
                                             .values = Values::kNormal},
                                            random);
        const FfnOptions options{
            .gating = {.layout = halves ? GateLayout::kHalves : GateLayout::kInterleaved},
            .top_k = 2,
            .round_expert_outputs = ++turn % 3 != 0};
        std::vector<int32_t> ids(1, -1);
        for (int expert = 0; expert < kExperts; ++expert)
          ids.insert(ids.end(), expert * expert * 3 / 5 + 1, expert);
        FfnCall call = RandomFfnCall(layer, std::ssize(ids) / 2, options, random);
        for (size_t i = 0; i < call.expert_ids.size(); ++i)
          call.expert_ids[i] = ids[i * 1009 % ids.size()];
        LayerSubject(layer).CheckBits(call, 1000);
      }
    }
  }
}

// Bands of several widths, one of them cut in two, and more tiles than blocks.
TEST(Ffn, ExpertsOfManyTiles) {
  Random random(58);
  const TestLayer layer = RandomLayer({.format = Format::kFp8Block,
                                       .experts = 3,
                                       .k = 136,
                                       .inner = 64,
                                       .n = 2056,
                                       .values = Values::kNormal},
                                      random);
  const LayerSubject subject(layer);
  for (const int m : {600, 1000, 2500})
    subject.CheckBits(RandomFfnCall(layer, m, {.top_k = 2}, random), 1000);
}

// A tile's outputs leave during the block's next tile, which may be of any width, or the last.
TEST(Ffn, RoundedOutputsOfBlocksThatTakeSeveralTiles) {
  Random random(61);
  constexpr int kExperts = 14;
  std::vector<int32_t> ids;
  for (int expert = 0; expert < kExperts; ++expert)
    ids.insert(ids.end(), expert * 53 % 150 + 1, expert);
  for (const auto& [format, inner] :
       {std::pair(Format::kFp8Block, 384), {Format::kFp8Channel, 64}}) {
    const TestLayer layer = RandomLayer({.format = format,
                                         .experts = kExperts,
                                         .k = 40,
                                         .inner = inner,
                                         .n = 5128,
                                         .values = Values::kNormal,
                                         .biases = false},
                                        random);
    FfnCall call =
        RandomFfnCall(layer, std::ssize(ids), {.top_k = 1, .round_expert_outputs = true}, random);
    call.expert_ids = ids;
    LayerSubject(layer).CheckBits(call, 1000);
  }
}

// The first product quantizes for the second, which starts while it still runs. Experts have from
// one row to several tiles, K is shorter and longer than the ring, and blocks take many tiles.
TEST(Ffn, AHandoverHasTheBitsOfSeparateProducts) {
  Random random(60);
  constexpr int kExperts = 30;
  std::vector<int32_t> ids(1, -1);
  for (int expert = 0; expert < kExperts; ++expert)
    ids.insert(ids.end(), expert * expert * 2 / 5 + 1, expert);
  int turn = 0;
  for (const auto& [k, inner] : {std::pair(40, 1152), {776, 384}}) {
    for (const Recipe& recipe : LegalRecipes(Format::kFp8Block)) {
      if (!recipe.quantizes) continue;
      const TestLayer layer = RandomLayer({.format = Format::kFp8Block,
                                           .experts = kExperts,
                                           .k = k,
                                           .inner = inner,
                                           .n = 520,
                                           .recipe = recipe,
                                           .values = Values::kNormal,
                                           .biases = k == 40},
                                          random);
      for (const Gating function : {Gating::kSilu, Gating::kClampedSilu}) {
        const FfnOptions options{.gating = {.function = function},
                                 .top_k = 2,
                                 .weights_on_input = ++turn % 4 == 0,
                                 .round_expert_outputs = turn % 3 != 0};
        FfnCall call = RandomFfnCall(layer, std::ssize(ids) / 2, options, random);
        for (size_t i = 0; i < call.expert_ids.size(); ++i)
          call.expert_ids[i] = ids[i * 1009 % ids.size()];
        SetX(call, 3, 5, NAN);
        SetX(call, 4, 0, INFINITY);
        SetX(call, 5, 9, 1e30F);  // Finite, until it is gated.
        for (int column = 0; column < k; ++column) SetX(call, 6, column, 0);
        LayerSubject(layer).CheckBits(call, 1000);
      }
    }
  }
}

TEST(Ffn, AFewRoutesWithEveryGating) {
  Random random(57);
  int turn = 0;
  for (const Format format : kFormats) {
    for (const Recipe& recipe : LegalRecipes(format)) {
      const Gating function = kGatings[++turn % std::size(kGatings)];
      const auto [k, inner, n] = random.Pick<std::array<int64_t, 3>>(
          {{40, 32, 32}, {1300, 352, 96}, {9001, 64, 64}, {136, 1184, 2336}});
      const TestLayer layer = RandomLayer({.format = format,
                                           .experts = 3,
                                           .k = k,
                                           .inner = inner,
                                           .n = n,
                                           .recipe = recipe,
                                           .values = Values::kNormal,
                                           .gated = function != Gating::kRelu2},
                                          random);
      const LayerSubject subject(layer);
      for (const auto& [m, top_k] : {std::pair(1, 1), {1, 5}, {4, 8}, {11, 3}}) {
        const FfnOptions options{
            .gating = {function,
                       random.Pick<GateLayout>({GateLayout::kHalves, GateLayout::kInterleaved})},
            .top_k = top_k,
            .x_type = random.OneIn(4) ? DType::kF32 : DType::kBf16,
            .weights_on_input = random.OneIn(4),
            .round_expert_outputs = random.OneIn(2)};
        subject.CheckBits(RandomFfnCall(layer, m, options, random), 1000);
      }
    }
  }
}

// Blocks share out the tiles of the routes whose experts are here, in several rounds.
TEST(Ffn, AFewRoutesAmongManyToOtherGpus) {
  Random random(62);
  for (const Format format : {Format::kMxfp4, Format::kFp8Block}) {
    const TestLayer layer = RandomLayer({.format = format,
                                         .experts = 3,
                                         .k = 648,
                                         .inner = 640,
                                         .n = 2900,
                                         .values = Values::kNormal},
                                        random);
    const LayerSubject subject(layer);
    const std::vector<int> patterns[] = {{}, {39}, {0, 31, 32}, {1, 2, 3, 17, 30, 33, 38}};
    for (const std::vector<int>& present : patterns) {
      FfnCall call = RandomFfnCall(layer, 5, TopK(8), random);
      std::ranges::fill(call.expert_ids, -1);
      for (const int route : present) call.expert_ids[route] = route % 3;
      subject.CheckBits(call, 1000);
    }
  }
}

// Without a Q, an intermediate that rounds the other way is off by 2^-8, and few do.
TEST(Ffn, NormalDataIsCloseToFloat64) {
  Random random(45);
  for (const Format format : kFormats) {
    LayerPlan plan = TokenWise(format, Values::kNormal);
    plan.recipe = Recipe{};
    const TestLayer layer = RandomLayer(plan, random);
    const LayerSubject subject(layer);
    const FfnCall call = RandomFfnCall(layer, 20, TopK(3), random);
    const std::vector<reference::Expected> expected = subject.Expected(call);
    for (const FfnTrial& trial : subject.Trials(call, kSomeTactics)) {
      const Output y = trial.Run(call);
      double squared_error = 0;
      double squared_norm = 0;
      for (size_t i = 0; i < y.size(); ++i) {
        squared_error += std::pow(y[i] - expected[i].value, 2);
        squared_norm += std::pow(expected[i].value, 2);
      }
      const double error = std::sqrt(squared_error / squared_norm);
      // In the rounded class each of gate, up and down adds an error of its own.
      const bool rounds = trial.down.tactic.accuracy == AccuracyClass::kRounded;
      const double limit = rounds ? 2 * reference::FrobeniusLimit(AccuracyClass::kRounded) : 1e-3;
      if (!(error <= limit)) trial.Fail(call, "relative Frobenius error " + std::to_string(error));
    }
  }
}

TEST(Ffn, DenseLayers) {
  Random random(46);
  for (const Format format : kFormats) {
    const TestLayer layer = RandomLayer({.format = format, .k = 130, .inner = 72, .n = 50}, random);
    const LayerSubject subject(layer);
    for (const int m : {1, 70})
      subject.Check(RandomFfnCall(layer, m, TopK(0), random), kSomeTactics);
  }
}

TEST(Ffn, NoTokensOneExpertOrNone) {
  Random random(47);
  for (const Format format : kFormats) {
    const TestLayer layer =
        RandomLayer({.format = format, .experts = 4, .k = 64, .inner = 24, .n = 18}, random);
    const LayerSubject subject(layer);
    subject.Check(RandomFfnCall(layer, 0, TopK(2), random), kFewTactics);
    FfnCall call = RandomFfnCall(layer, 150, TopK(2), random);
    for (const int id : {0, 3, -1}) {
      std::ranges::fill(call.expert_ids, id);
      subject.Check(call, kSomeTactics);
    }
  }
}

// Gate and up are 32, their product 2^10, and every expert's output 2^14.
TEST(Ffn, TermsAreAddedInTheOrderOfTheirRoutes) {
  const TestLayer layer{Ones(ShapeOf(Format::kMxfp4, 32, 32, 2)),
                        Ones(ShapeOf(Format::kMxfp4, 1, 16, 2)), Values::kIntegers};
  const FfnCall call{
      .options = TopK(3),
      .m = 5,
      .k = 32,
      .x = Dense(DType::kBf16, std::vector<float>(160, 1)),
      .expert_ids = {1, 0, 1, 1, 1, 0, 0, 0, 0, -1, 1, -1, -1, -1, -1},
      .expert_weights = {0x1p30F, 1, -0x1p30F, 0x1p30F, -0x1p30F, 1, 1, 2, 4, NAN, 2, 9, 1, 1, 1}};
  const LayerSubject subject(layer);
  for (const FfnTrial& trial : subject.Trials(call, kSomeTactics)) {
    trial.ExpectSameBits(call, trial.Run(call), {0, 0x1p14F, 7 * 0x1p14F, 0x1p15F, 0}, "the sums");
  }
}

TEST(Ffn, ABadTokenSpoilsOnlyItsOwnRow) {
  Random random(48);
  for (const Format format : kFormats) {
    // Under a per-call scale too, as without biases a zero row adds nothing to it.
    const TestLayer layer = RandomLayer({.format = format,
                                         .experts = 3,
                                         .k = 136,
                                         .inner = 72,
                                         .n = 20,
                                         .values = Values::kNormal,
                                         .biases = false},
                                        random);
    const LayerSubject subject(layer);
    FfnOptions options = TopK(2);
    options.gating.function = Gating::kClampedSwiglu;  // Its limits must not swallow a NaN.
    FfnCall call = RandomFfnCall(layer, 6, options, random);
    call.expert_ids = {0, 1, 2, 0, 1, 2, -1, -1, 0, 2, 0, 0};
    for (const int token : {1, 3, 5}) {
      for (int column = 0; column < call.k; ++column) SetX(call, token, column, 0);
    }
    FfnCall bad = call;
    SetX(bad, 1, 135, INFINITY);
    SetX(bad, 3, 0, NAN);  // It has no expert here, so it stays zero.
    SetX(bad, 5, 7, NAN);
    bad.expert_weights[0] = NAN;
    for (const FfnTrial& trial : subject.Trials(call, kSomeTactics)) {
      Output expected = trial.Run(call);
      for (const int64_t token : {0, 1, 5}) std::fill_n(&expected[token * 20], 20, NAN);
      trial.ExpectSameBits(bad, trial.Run(bad), expected, "the call with zeros");
    }
  }
}

// The server refuses these, but a program that routes on the device has nobody to look at them.
TEST(Ffn, AnIdOutOfRangeGivesARowOfNan) {
  Random random(49);
  const TestLayer layer = RandomLayer({.experts = 3, .k = 32, .inner = 16, .n = 8}, random);
  const LayerSubject subject(layer);
  FfnCall call = RandomFfnCall(layer, 3, TopK(2), random);
  call.expert_ids = {0, 1, 2, 0, 1, 2};
  FfnCall bad = call;
  bad.expert_ids = {3, 1, 2, 0, 1, -2};
  for (const FfnTrial& trial : subject.Trials(call, kFewTactics)) {
    const Output y = trial.Run(bad);
    EXPECT_THAT(RowOf(y, call, 0), Each(IsNan()));
    EXPECT_EQ(RowOf(y, call, 1), RowOf(trial.Run(call), call, 1));
    EXPECT_THAT(RowOf(y, call, 2), Each(IsNan()));
  }
}

TEST(Ffn, MergedCallsKeepTheBitsOfLoneOnes) {
  Random random(50);
  const std::vector<int64_t> piece_rows = {1, 0, 7, 90};
  for (const Format format : kFormats) {
    const TestLayer layer = RandomLayer(TokenWise(format, Values::kNormal), random);
    const LayerSubject subject(layer);
    const FfnCall call = RandomFfnCall(layer, 98, {.top_k = 3}, random);
    for (const FfnTrial& trial : subject.Trials(call, 2)) {
      Output lone;
      int64_t first = 0;
      for (const int64_t rows : piece_rows) {
        const Output y = trial.Run(call.Slice(first, rows));
        lone.insert(lone.end(), y.begin(), y.end());
        first += rows;
      }
      trial.ExpectSameBits(call, trial.Run(call, piece_rows), lone, "lone calls");
    }
  }
}

TEST(Ffn, TheExtremesOfEachSize) {
  Random random(51);
  const auto check = [&](LayerPlan plan, int64_t m, int top_k, int stride) {
    plan.values = Values::kNormal;
    const TestLayer layer = RandomLayer(plan, random);
    LayerSubject(layer).CheckBits(RandomFfnCall(layer, m, TopK(top_k), random), stride);
  };
  check({.experts = 1, .k = 1, .inner = 1, .n = 1}, 1, 1, kSomeTactics);
  check({.experts = kMaxMatrices, .k = 8, .inner = 2, .n = 2}, 3, kMaxTopK, kFewTactics);
  check({.experts = 2, .k = 9000, .inner = 8, .n = 4}, 5, 2, kSomeTactics);
  check({.experts = 2, .k = 8, .inner = 9000, .n = 4}, 5, 2, kSomeTactics);
  check({.experts = 2, .k = 8, .inner = 2880, .n = 4}, 1, 2, kSomeTactics);
  // More routes than the blocks that sort them have teams.
  check({.experts = 40, .k = 16, .inner = 8, .n = 6}, 1500, 8, kFewTactics);
  // Too many experts to pad each to a wide tile.
  check({.experts = 300, .k = 2100, .inner = 2, .n = 2}, 160, 2, 3);
}

TEST(Ffn, TakesAsManyTokensAsItSays) {
  const WeightShape gate_up = ShapeOf(Format::kFp8Block, 4096, 7168, 256);
  const WeightShape down = ShapeOf(Format::kFp8Block, 7168, 2048, 256);
  for (const auto& backend : Backends()) {
    EXPECT_GE(backend->MaxFfnRows(gate_up, down, TopK(8)), 256);
  }

  Random random(52);
  const TestLayer layer = RandomLayer({.experts = 2, .k = 8, .inner = 2, .n = 40000}, random);
  const LayerSubject subject(layer);
  const FfnCall token = RandomFfnCall(layer, 1, TopK(2), random);
  for (const FfnTrial& trial : subject.Trials(token, 1000)) {
    const int64_t most = trial.down.backend->MaxFfnRows(layer.gate_up.options.shape,
                                                        layer.down.options.shape, token.options);
    const FfnCall call = RandomFfnCall(layer, most, token.options, random);
    const FfnCall last = call.Slice(most - 1, 1);
    trial.ExpectSameBits(last, trial.Run(last), RowOf(trial.Run(call), call, most - 1),
                         "the largest call");
  }
}

}  // namespace
}  // namespace blockgemm::test

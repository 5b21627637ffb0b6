// A row's bits depend on nothing but the row, the weight and the tactic's order of summation.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <utility>

#include "kernels/formats/quantize.h"
#include "tests/kernels/conformance/harness.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

// A Q under which rows do not depend on each other.
Recipe RowWiseRecipe(Format format) {
  Recipe recipe = DefaultRecipe(format);
  if (recipe.source == ScaleSource::kCall) recipe.source = ScaleSource::kGiven;
  return recipe;
}

absl::Span<const float> RowsOf(const Output& y, const Call& call, int64_t first, int64_t count) {
  return absl::MakeSpan(y).subspan(first * call.n, count * call.n);
}

TEST(Determinism, AnOrderGivesTheSameBitsAtEveryM) {
  Random random(20);
  for (const WeightShape& shape : EveryKind(70, 2200)) {
    const Subject subject(RandomWeight(shape, Values::kNormal, random));
    for (const Recipe& recipe : {RowWiseRecipe(shape.format), Recipe{}}) {
      const Call call = RandomCall(subject.spec(), {.m = 140, .recipe = recipe}, random);
      const std::vector<Trial> trials = subject.Trials(call);
      std::map<std::pair<Backend*, int>, Output> by_order;
      for (const Trial& trial : trials) {
        Output& y = by_order[{trial.backend, trial.tactic.order}];
        if (y.empty()) y = trial.Run(call);
      }
      for (const auto& [first, count] : {std::pair{139, 1}, {5, 17}, {70, 65}}) {
        const Call slice = call.Slice(first, count);
        const std::vector<Trial> own = subject.Trials(slice);
        ASSERT_EQ(own.size(), trials.size()) << "a valid tactic must be valid at every m";
        for (const Trial& trial : own) {
          const Output& y = by_order.at({trial.backend, trial.tactic.order});
          trial.ExpectSameBits(slice, trial.Run(slice), RowsOf(y, call, first, count), "m=140");
        }
      }
    }
  }
}

TEST(Determinism, MergedCallsKeepTheBitsOfLoneOnes) {
  Random random(21);
  const std::vector<int64_t> piece_rows = {1, 0, 7, 26};
  for (const WeightShape& shape : EveryKind(45, 701)) {
    const Subject subject(RandomWeight(shape, Values::kNormal, random));
    for (const bool x_quantized : {false, DefaultRecipe(shape.format).quantizes}) {
      const CallPlan plan{.m = 34,
                          .recipe = RowWiseRecipe(shape.format),
                          .x_quantized = x_quantized,
                          .y_type = x_quantized ? DType::kBf16 : DType::kF32,
                          .beta = 0.7F};
      const Call call = RandomCall(subject.spec(), plan, random);
      for (const Trial& trial : subject.Trials(call)) {
        Output lone;
        for (const int64_t rows : piece_rows) {
          const Output y = trial.Run(call.Slice(std::ssize(lone) / call.n, rows));
          lone.insert(lone.end(), y.begin(), y.end());
        }
        trial.ExpectSameBits(call, trial.Run(call, {.piece_rows = piece_rows}), lone, "lone calls");
      }
    }
  }
}

TEST(Determinism, APerCallScaleEqualsItsGivenForm) {
  Random random(22);
  for (const WeightShape& shape : EveryKind(40, 300)) {
    const Subject subject(RandomWeight(shape, Values::kNormal, random));
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      if (recipe.source != ScaleSource::kCall) continue;
      const Call call = RandomCall(subject.spec(), {.m = 50, .recipe = recipe}, random);
      Call given = call;
      given.options.activation = WithGivenScale(call.options.activation, call.options.x_type,
                                                call.x.data(), call.m, shape.k);
      for (const Trial& trial : subject.Trials(given)) {
        trial.ExpectSameBits(call, trial.Run(call), trial.Run(given), "the given scale");
      }
    }
  }
}

TEST(Determinism, ABatchInvariantWeight) {
  Random random(23);
  for (const WeightShape& shape : EveryKind(48, 4096, 2)) {
    TestWeight weight = RandomWeight(shape, Values::kNormal, random);
    weight.options.batch_invariant = true;
    if (shape.format == Format::kFp8Tensor) weight.options.activation.input_scale = {{0.01F}};
    const Subject subject(weight);
    const Call call = RandomCall(subject.spec(), {.group_rows = {240, 17}}, random);
    const std::vector<Trial> whole = subject.Choices(call);
    for (size_t i = 0; i < whole.size(); ++i) {
      const Output y = whole[i].Run(call);
      for (const int64_t m : {1, 2, 17, 33}) {
        for (const int64_t first : {int64_t{0}, call.m - m}) {
          const Call slice = call.Slice(first, m);
          const Trial trial = subject.Choices(slice)[i];
          trial.ExpectSameBits(slice, trial.Run(slice), RowsOf(y, call, first, m), "m=257");
        }
      }
    }
  }
}

void ExpectRepeatable(const Subject& subject, const Call& call, int runs) {
  for (const Trial& trial : subject.Choices(call)) {
    const Output first = trial.Run(call);
    for (int run = 1; run < runs; ++run) {
      trial.ExpectSameBits(call, trial.Run(call), first, "the first run");
    }
  }
}

TEST(Determinism, RepeatedCalls) {
  Random random(24);
  const Subject layer(
      RandomWeight(ShapeOf(Format::kFp8Block, 7168, 4096), Values::kFullRange, random));
  ExpectRepeatable(layer, RandomCall(layer.spec(), {.m = 4}, random), 200);

  const Subject stack(RandomWeight(ShapeOf(Format::kNvfp4, 64, 128, 8), Values::kNormal, random));
  const Call call = RandomCall(stack.spec(), {.group_rows = {1, 4, 2, 9, 1, 3, 5, 2}}, random);
  stack.Check(call, Demand::kFrobenius);
  ExpectRepeatable(stack, call, 2000);
}

TEST(Determinism, WhileOtherWeightsComeAndGo) {
  Random random(25);
  const TestWeight weight =
      RandomWeight(ShapeOf(Format::kMxfp4, 256, 4096), Values::kNormal, random);
  const Subject subject(weight);
  auto uploads = std::async(std::launch::async, [&] {
    for (int i = 0; i < 20; ++i) {
      for (const auto& backend : Backends()) Must(backend->Load(*Must(weight.Source()), 2));
    }
  });
  const Call call = RandomCall(subject.spec(), {.m = 4}, random);
  do {
    ExpectRepeatable(subject, call, 50);
  } while (uploads.wait_for(std::chrono::seconds(0)) != std::future_status::ready);
  uploads.get();
}

// `spoiled` must give NaN in `row`, and elsewhere the bits of `zeroed`, whose row is zero.
void ExpectIsolated(const Subject& subject, const Call& zeroed, const std::vector<Call>& spoiled,
                    int64_t row) {
  for (const Trial& trial : subject.Trials(zeroed)) {
    Output expected = trial.Run(zeroed);
    std::fill_n(&expected[row * zeroed.n], zeroed.n, NAN);
    for (const Call& call : spoiled) {
      trial.ExpectSameBits(call, trial.Run(call), expected, "a NaN row among untouched ones");
    }
  }
}

TEST(Isolation, ARowWithNanOrInf) {
  constexpr int64_t kRow = 3;
  Random random(26);
  for (const WeightShape& shape : EveryKind(16, 536)) {
    const Subject subject(RandomWeight(shape, Values::kNormal, random));
    for (const Recipe& recipe : LegalRecipes(shape.format)) {
      // The usual input has kernels of its own.
      const bool usual = !recipe.quantizes || recipe == DefaultRecipe(shape.format);
      const CallPlan plan{
          .m = 8, .recipe = recipe, .x_type = usual ? DType::kBf16 : random.Pick(kDTypes)};
      const Call normal = RandomCall(subject.spec(), plan, random);
      const auto with_row = [&](float most, int64_t column, float one) {
        std::vector<float> row(shape.k, most);
        row[column] = one;
        Call call = normal;
        EncodeDense(plan.x_type, row, call.x.data(), kRow * shape.k);
        return call;
      };
      // The bad row's finite values are the call's largest, and must not set a per-call scale.
      ExpectIsolated(subject, with_row(0, 0, 0),
                     {with_row(1000, shape.k - 1, NAN), with_row(1000, 0, -INFINITY)}, kRow);
    }
  }
}

TEST(Isolation, AQuantizedRowWithANanScaleOrCode) {
  constexpr int64_t kRow = 2;
  Random random(27);
  std::vector<WeightShape> shapes = EveryKind(16, 531);
  for (const WeightShape& shape : EveryKind(16, 536)) shapes.push_back(shape);  // In whole vectors.
  for (const WeightShape& shape : shapes) {
    if (!DefaultRecipe(shape.format).quantizes) continue;
    const Subject subject(RandomWeight(shape, Values::kNormal, random));
    Call zeroed = RandomCall(subject.spec(), {.m = 5, .x_quantized = true}, random);
    const Recipe recipe = zeroed.options.activation.recipe;
    const int64_t code_bytes = CodeBytesPerRow(recipe.element, shape.k);
    const int64_t scale_bytes = ScaleBytesPerRow(recipe.format, shape.k);
    std::fill_n(&zeroed.x[kRow * code_bytes], code_bytes, 0);

    std::vector<Call> spoiled;
    if (recipe.element != Element::kE2M1) {
      spoiled.push_back(zeroed);
      spoiled.back().x[(kRow + 1) * code_bytes - 1] = 0xFF;
    }
    if (const int size = SizeOf(InfoOf(recipe.format).scale_type); size > 0) {
      spoiled.push_back(zeroed);
      std::fill_n(&spoiled.back().x_scales[(kRow + 1) * scale_bytes - size], size, 0xFF);
    }
    if (InfoOf(recipe.format).scale_type == ScaleType::kF32 && scale_bytes > 0) {
      spoiled.push_back(zeroed);
      std::fill_n(&spoiled.back().x[kRow * code_bytes], code_bytes, 0x38);  // Ones.
      EncodeDense(DType::kF32, {INFINITY}, &spoiled.back().x_scales[kRow * scale_bytes], 0);
    }
    ExpectIsolated(subject, zeroed, spoiled, kRow);
  }
}

}  // namespace
}  // namespace blockgemm::test

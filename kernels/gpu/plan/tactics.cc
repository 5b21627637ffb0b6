#include "kernels/gpu/plan/tactics.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "kernels/gpu/gemm.h"
#include "kernels/gpu/layout/pack.h"
#include "kernels/gpu/multiply/families.h"
#include "kernels/uneven.h"

namespace blockgemm::gpu {
namespace {

bool IsValid(const Device& device, const Variant& variant, const Problem& problem) {
  return Exists(device, variant, PackingOn(device, problem.shape)) &&
         variant.family->Supports(device, variant, problem);
}

int64_t RoutesOf(const Problem& problem) {
  return std::max(problem.routes > 0 ? problem.routes : problem.m, problem.groups);
}

// Whether launches that sort and gate would cost more than they save. Without them a shared expert
// is read twice, and each route gets equally many multiprocessors, which leaves the remainder idle.
bool HasFewRoutes(const Device& device, const Problem& problem) {
  const int64_t routes = RoutesOf(problem);
  const bool seldom_share = routes * 4 < problem.groups * 5;
  const bool few_idle = device.multiprocessors % routes * 5 <= device.multiprocessors;
  return problem.in_layer && seldom_share && few_idle;
}

// A layer that sorts prepares X itself, and only such a layer lists tiles to gather.
bool FeedSuits(const Variant& variant, bool in_layer) {
  return variant.feed != (in_layer ? Feed::kFused : Feed::kGathered);
}

// What a layer spends on float32 rows that a multiply with the gating in its epilogue never writes.
double TimeAround(const Variant& variant, const Problem& problem) {
  constexpr double kNanosecondsPerOutput = 0.002;
  if (!problem.in_layer || variant.feed == Feed::kGathered) return 0;
  return kNanosecondsPerOutput * static_cast<double>(problem.m * problem.shape.n);
}

// With every pointer aligned, and rows in any grouping.
OperandCases CasesOf(const Problem& problem) {
  return {.input = InputCaseOf(problem.recipe, problem.shape.k, problem.x_is_bf16),
          .stored_columns = problem.converts_c ? 1 : static_cast<int>(std::gcd(problem.shape.n, 4)),
          .even = false,
          .listed = problem.in_layer};
}

AccuracyClass AccuracyOf(const Variant& variant, const WeightShape& shape) {
  if (variant.unit != Unit::kBf16) return AccuracyClass::kNarrow;
  return shape.format == Format::kInt4 ? AccuracyClass::kRounded : AccuracyClass::kPrecise;
}

Tactic TacticOf(const Device& device, int id, Problem problem) {
  const Variant& variant = Variants()[id];
  problem.groups = problem.shape.l;  // A launch cannot see how its rows are grouped.
  // Gemm takes a layer's tactic too, and then needs room for the variant that stands in.
  const int64_t workspace_bytes =
      variant.feed == Feed::kGathered
          ? PaddedWorkspaceBytes(problem.shape, problem.m, kNarrowTile)
          : variant.family->ScheduleOf(device, variant, problem, CasesOf(problem)).workspace.bytes;
  return {.id = id,
          .name = variant.name,
          .accuracy = AccuracyOf(variant, problem.shape),
          .order = variant.order(),
          .workspace_bytes = workspace_bytes,
          .family = variant.family_name,
          .fuses_layer = problem.in_layer && variant.feed != Feed::kPrepared};
}

}  // namespace

std::vector<Tactic> Tactics(const Device& device, const Problem& problem) {
  const Packing packing = PackingOn(device, problem.shape);
  const OperandCases cases = CasesOf(problem);
  Problem timed = problem;
  timed.m = std::max<int64_t>(problem.m, 1);  // The cost models divide by the work.
  // A matrix that overflows its tile is read twice, which costs far more than a tile too wide.
  if (!problem.in_layer && HasUnevenGroups(timed))
    timed.m = RowsOfBusyGroups(timed.m, timed.groups, /*deviations=*/2);
  Problem unsorted = problem;
  unsorted.m = RoutesOf(problem);
  // Unsorted tactics come first, because a layer needs them in both its products or in neither.
  std::vector<std::tuple<bool, double, int>> ranking;
  std::vector<const Variant*> passed_over;
  for (int id = 0; id < std::ssize(Variants()); ++id) {
    const Variant& variant = Variants()[id];
    if (!IsValid(device, variant, problem)) continue;
    const Family& family = *variant.family;
    if (HasFewRoutes(device, problem) && RunsUnsorted(device, variant, problem)) {
      ranking.emplace_back(false, family.EstimateNanoseconds(device, variant, unsorted), id);
    } else if (!FeedSuits(variant, problem.in_layer)) {
      continue;
    } else if (family.Takes(variant, packing, cases)) {
      const double time = family.EstimateNanoseconds(device, variant, timed);
      ranking.emplace_back(true, time + TimeAround(variant, problem), id);
    } else {
      passed_over.push_back(&variant);
    }
  }
  std::ranges::sort(ranking);

  std::vector<Tactic> tactics;
  tactics.reserve(ranking.size() + passed_over.size());
  for (const auto& [sorts, nanoseconds, id] : ranking)
    tactics.push_back(TacticOf(device, id, problem));
  // A caller may still name these. They come last, as other names for the best of their order.
  for (const Variant* variant : passed_over) {
    Tactic alias = *std::ranges::find(tactics, variant->order(), &Tactic::order);
    alias.runs_as = std::exchange(alias.name, variant->name);
    tactics.push_back(alias);
  }
  return tactics;
}

absl::StatusOr<const Variant*> VariantOf(const Device& device, const Tactic& tactic,
                                         const Problem& problem) {
  if (tactic.id < 0 || tactic.id >= std::ssize(Variants()) ||
      !IsValid(device, Variants()[tactic.id], problem)) {
    return Invalid("tactic %s is not valid for this weight and activation", tactic.name);
  }
  return &Variants()[tactic.id];
}

bool RunsUnsorted(const Device& device, const Variant& variant, const Problem& problem) {
  return problem.recipe.source != ScaleSource::kCall &&
         variant.family->TakesUnsorted(device, variant, problem.shape);
}

const Variant* VariantToRun(const Device& device, const Variant& asked, Packing packing,
                            const Problem& problem, const OperandCases& cases, int64_t room) {
  const auto runs = [&](const Variant& variant) {
    return FeedSuits(variant, cases.listed) && variant.family->Takes(variant, packing, cases);
  };
  const auto fits = [&](const Variant& variant) {
    return variant.family->ScheduleOf(device, variant, problem, cases).workspace.bytes <= room;
  };
  // A layer's room is bounded on purpose. In Gemm, too little is the caller's mistake.
  if (runs(asked) && (!cases.listed || fits(asked))) return &asked;
  const Variant* fastest = nullptr;
  double least = std::numeric_limits<double>::infinity();
  for (const Variant& variant : Variants()) {
    if (variant.order() != asked.order() || !IsValid(device, variant, problem) || !runs(variant) ||
        !fits(variant))
      continue;
    if (const double time = variant.family->EstimateNanoseconds(device, variant, problem);
        time < least) {
      fastest = &variant;
      least = time;
    }
  }
  return fastest;
}

InputCase InputCaseOf(const Recipe& recipe, int64_t k, bool aligned_bf16) {
  const InputCase own =
      recipe.quantizes ? static_cast<InputCase>(recipe.format) : InputCase::kUnquantized;
  return aligned_bf16 && k % kChunkK == 0 && Assume(own, recipe) == recipe ? own
                                                                           : InputCase::kGeneral;
}

int64_t PaddedWorkspaceBytes(const WeightShape& shape, int64_t m, int tile_tokens) {
  const int64_t slots = m + std::min(shape.l, m) * (tile_tokens - 1);
  int64_t bytes = Workspace::For(m, slots, KTiles(shape), OperandForm::kBf16Tiles).bytes;
  for (const Family* family : Families())
    bytes = std::max(bytes, family->MaxWorkspaceBytes(shape, m));
  return bytes;
}

int64_t MaxWorkspaceBytes(const WeightShape& shape, int64_t m) {
  return PaddedWorkspaceBytes(shape, m, kWidestTile);
}

}  // namespace blockgemm::gpu

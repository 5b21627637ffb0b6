#include "kernels/tactics.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "kernels/uneven.h"

namespace blockgemm {
namespace {

// Between decoding and prefill, so that the order it fixes is tolerable for both.
constexpr int64_t kInvariantRows = 64;

void KeepOrder(std::vector<Tactic>& tactics, int order) {
  std::erase_if(tactics, [&](const Tactic& tactic) { return tactic.order != order; });
}

using Lister = absl::FunctionRef<std::vector<Tactic>(const Problem&)>;

std::vector<Tactic> ListValid(Lister list, const Problem& problem, bool batch_invariant) {
  std::vector<Tactic> tactics = list(problem);
  if (batch_invariant) {
    const Problem fixed{problem.shape,  problem.wide_scales, kInvariantRows, 1,
                        problem.recipe, problem.accumulation};
    KeepOrder(tactics, list(fixed).front().order);
  }
  return tactics;
}

}  // namespace

Problem ProblemOf(const Weight& weight, const Recipe& recipe, int64_t m, int64_t groups,
                  Accumulation accumulation) {
  return {weight.spec().shape, weight.wide_scales(), m, groups, recipe, accumulation};
}

Problem ProblemOf(const Weight& weight, const GemmOptions& options, int64_t m, int64_t groups,
                  Accumulation accumulation) {
  Problem problem = ProblemOf(weight, options.activation.recipe, m, groups, accumulation);
  problem.x_is_bf16 = !options.x_quantized && options.x_type == DType::kBf16;
  problem.converts_c = options.beta != 0.0F && options.c_type != options.y_type;
  return problem;
}

Problem FfnProblemOf(const Weight& weight, int64_t rows, int64_t experts,
                     Accumulation accumulation) {
  rows = std::max<int64_t>(rows, 1);
  experts = std::clamp<int64_t>(experts, 1, std::min(rows, weight.spec().shape.l));
  Problem problem =
      ProblemOf(weight, weight.spec().activation.recipe,
                RowsOfBusyGroups(rows, experts, /*deviations=*/1), experts, accumulation);
  problem.in_layer = true;
  problem.routes = rows;
  return problem;
}

Problem UnroutedFfnProblemOf(const Weight& weight, int64_t tokens, int top_k,
                             Accumulation accumulation) {
  const auto stack = static_cast<double>(weight.spec().shape.l);
  const int64_t routes = std::max(top_k, 1);
  // The experts that get a row, on average, if each token takes different ones at random.
  const double passed_over = std::max(1.0 - static_cast<double>(routes) / stack, 0.0);
  const double experts = stack * (1.0 - std::pow(passed_over, static_cast<double>(tokens)));
  return FfnProblemOf(weight, tokens * routes, std::llround(experts), accumulation);
}

std::vector<Tactic> ValidTactics(const Backend& backend, const Problem& problem,
                                 bool batch_invariant) {
  return ListValid(std::bind_front(&Backend::Tactics, &backend), problem, batch_invariant);
}

absl::StatusOr<Tactic> ChooseTactic(const Backend& backend, const Problem& problem,
                                    const TacticRequest& request, const TuningTable* tuned) {
  return ChooseTactic(std::bind_front(&Backend::Tactics, &backend), problem, request, tuned);
}

absl::StatusOr<Tactic> ChooseTactic(Lister list, const Problem& problem,
                                    const TacticRequest& request, const TuningTable* tuned) {
  std::vector<Tactic> valid = ListValid(list, problem, request.batch_invariant);
  if (request.order) {
    KeepOrder(valid, *request.order);
    if (valid.empty()) return Invalid("tactic: no valid one sums in order %d", *request.order);
  }
  const auto named = [&](std::string_view name) {
    return std::ranges::find(valid, name, &Tactic::name);
  };
  const auto as_run = [](Tactic tactic) {
    if (!tactic.runs_as.empty()) tactic.name = std::exchange(tactic.runs_as, {});
    return tactic;
  };

  if (!request.name.empty()) {
    if (const auto own = named(request.name); own != valid.end()) return as_run(*own);
    const auto append = [](std::string* out, const Tactic& each) { out->append(each.name); };
    return Invalid("tactic: \"%.64s\" is not valid for this call%s; use one of %s", request.name,
                   request.batch_invariant ? " on a batch_invariant weight" : "",
                   absl::StrJoin(valid, ", ", append));
  }
  if (valid.front().fuses_layer) return valid.front();
  if (const auto name = tuned == nullptr ? std::nullopt : tuned->Find(problem)) {
    if (const auto best = named(*name); best != valid.end()) return as_run(*best);
  }
  return valid.front();
}

}  // namespace blockgemm

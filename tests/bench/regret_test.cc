// Holds the cost model to bench/sweep.csv: the times of the likeliest tactics on an H100, for
// shapes that the model was not fitted to. Regret is the chosen tactic's time over the best one's.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <ranges>
#include <string>
#include <vector>

#include "bench/gemm/table.h"
#include "kernels/activation.h"
#include "kernels/formats/names.h"
#include "kernels/gpu/gemm.h"
#include "tests/support/operands.h"
#include "tests/support/status.h"

namespace blockgemm::test {
namespace {

struct Timed {
  Problem problem;
  std::map<std::string, double, std::less<>> microseconds;  // By tactic.
};

Problem ProblemIn(bench::Record& record) {
  const auto number = [&](const char* column) { return std::stoll(record[column]); };
  const WeightSpec spec =
      Must(ResolveWeightSpec({.shape = ShapeOf(Must(Parse<Format>("format", record["format"])),
                                               number("n"), number("k"), number("l")),
                              .activation = Must(ParseActivation(record["activation"]))}));
  return {.shape = spec.shape,
          .m = number("m") * number("l"),
          .groups = number("l"),
          .recipe = spec.activation.recipe};
}

std::vector<Timed> ReadSweep() {
  std::ifstream csv(BLOCKGEMM_SWEEP);
  std::vector<Timed> sweep;
  Must(bench::ReadTable(csv, {"rank", "tactic", "us"}, [&](bench::Record& record) {
    if (record["rank"] == "0") sweep.push_back({ProblemIn(record)});
    sweep.back().microseconds[record["tactic"]] = std::stod(record["us"]);
    return absl::OkStatus();
  }));
  return sweep;
}

struct Regret {
  bool is_acceptable() const { return mean <= 1.04 && worst <= 1.3; }

  double mean = 1;  // Geometric.
  double worst = 1;
};

// A tactic that the sweep lacks counts as the slowest that it has.
Regret RegretOf(absl::FunctionRef<Tactic(const std::vector<Tactic>&)> choose) {
  const gpu::Device hopper = {0, "H100", 90, 132, 232448};
  const std::vector<Timed> sweep = ReadSweep();
  EXPECT_GE(sweep.size(), 30);
  Regret regret;
  for (const auto& [problem, microseconds] : sweep) {
    const auto [best, slowest] = std::ranges::minmax(microseconds | std::views::values);
    const auto chosen = microseconds.find(choose(gpu::Tactics(hopper, problem)).name);
    const double ratio = (chosen == microseconds.end() ? slowest : chosen->second) / best;
    regret.mean *= std::pow(ratio, 1.0 / static_cast<double>(sweep.size()));
    regret.worst = std::max(regret.worst, ratio);
  }
  return regret;
}

TEST(CostModel, ChoosesNearlyTheFastestTactic) {
  const Regret regret = RegretOf([](const auto& ranked) { return ranked.front(); });
  std::cout << "regret: mean " << regret.mean << ", worst " << regret.worst << "\n";
  EXPECT_TRUE(regret.is_acceptable());
}

TEST(CostModel, WouldFailIfItWereNegated) {
  EXPECT_FALSE(RegretOf([](const auto& ranked) { return ranked.back(); }).is_acceptable());
}

}  // namespace
}  // namespace blockgemm::test

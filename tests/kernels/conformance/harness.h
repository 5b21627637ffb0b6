// Runs a call with every tactic of every back end under test, and reports what is wrong briefly.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/reference/reference.h"
#include "tests/support/operands.h"

namespace blockgemm::test {

// Filled by main.
std::vector<std::unique_ptr<Backend>>& Backends();

// How many checks each tactic failed, by format; empty if none did. A test prints only its first
// few failures, so this is the full picture.
std::string FailureSummary();

using Output = std::vector<float>;  // [m, n]

struct RunMode {
  std::vector<int64_t> piece_rows;  // Several callers' rows in one launch. Empty is one piece.
  bool in_place = false;            // C is Y.
  int misalignment = 0;             // Bytes by which X and Y lie off their natural addresses.
};

// One tactic on one back end's copy of a weight.
struct Trial {
  // Poisons Y first, and fails the test if a byte around it changes.
  Output Run(const Call& call, const RunMode& mode = {}) const;
  // Any NaN matches any other.
  void ExpectSameBits(const Call& call, const Output& actual, absl::Span<const float> expected,
                      const std::string& what) const;
  void Fail(const Call& call, const std::string& message) const;

  Backend* backend;
  const Weight* weight;
  Tactic tactic;
  bool fast_only = false;  // Listed for Accumulation::kFast alone.
};

enum class Demand : uint8_t {
  kBounds,     // Each element within the bound of the tactic's class.
  kFrobenius,  // That, and the class's relative Frobenius error. For normal data and float32 Y.
  kEquality,   // The reference, rounded once.
  // Equality for sums of one term, except that narrow units may lose a value of X that lies far
  // below its row's largest.
  kOneTerm,
  kOneInThousand,  // Within 1e-3 + 1e-3 * |expected|.
};

struct CheckMode {
  RunMode run;
  bool poisons_scratch = true;
  std::function<bool(const Trial&)> wanted;  // Every tactic if empty.
};

// A weight, loaded on every back end and into the reference.
class Subject {
 public:
  explicit Subject(const TestWeight& weight);

  const WeightSpec& spec() const { return reference_.spec(); }

  // Every tactic that a back end lists for the call, under any Accumulation.
  std::vector<Trial> Trials(const Call& call) const;
  // Each back end's own choice.
  std::vector<Trial> Choices(const Call& call) const;

  // Compares every element of every trial with the reference, and tactics of one order with each
  // other. Returns the reference's values.
  std::vector<double> Check(const Call& call, Demand demand, const CheckMode& mode = {}) const;

 private:
  explicit Subject(const WeightSource& source);

  reference::Matrices reference_;
  std::vector<std::unique_ptr<Weight>> loaded_;  // In the order of Backends().
};

}  // namespace blockgemm::test

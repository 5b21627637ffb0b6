// Runs a feed-forward layer on every back end under test.
#pragma once

#include <string>
#include <vector>

#include "tests/kernels/conformance/harness.h"
#include "tests/support/layers.h"

namespace blockgemm::test {

// A tactic for each product, on one back end's copy of a layer.
struct FfnTrial {
  // Poisons Y first, and fails the test if a byte around it changes. `piece_rows` is as in RunMode.
  Output Run(const FfnCall& call, std::vector<int64_t> piece_rows = {}) const;
  // The layer from two plain products with the same tactics, and the rest on the host.
  Output Compose(const FfnCall& call) const;
  void ExpectSameBits(const FfnCall& call, const Output& actual, absl::Span<const float> expected,
                      const std::string& what) const;
  void Fail(const FfnCall& call, const std::string& message) const;

  Trial gate_up;
  Trial down;
};

class LayerSubject {
 public:
  explicit LayerSubject(const TestLayer& layer);

  // Each back end's own choice, then every `stride`-th of its tactics in either place.
  std::vector<FfnTrial> Trials(const FfnCall& call, int stride = 1) const;

  std::vector<reference::Expected> Expected(const FfnCall& call) const;

  // Holds each trial to the bits of Compose.
  void CheckBits(const FfnCall& call, int stride = 1) const;
  // That, and to the bounds of the reference. For layers of Values::kIntegers.
  void Check(const FfnCall& call, int stride = 1) const;

 private:
  Subject gate_up_;
  Subject down_;
  reference::Matrices gate_up_truth_;
  reference::Matrices down_truth_;
};

}  // namespace blockgemm::test

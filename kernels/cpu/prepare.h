// Turns rows of X into the float32 operands of the CPU kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "kernels/call.h"

namespace blockgemm::cpu {

// Holds one thread's scratch.
class RowPreparer {
 public:
  // Writes row `row` of Q(X), bound for `matrix`, with its block scales applied, and returns the
  // multiplier that is still owed. A row that is not finite becomes zeros and a NaN multiplier.
  // `activation` stands in for options.activation and has no per-call scale.
  float Prepare(const GemmOptions& options, const Activation& activation, const Rows& rows,
                int64_t row, int64_t matrix, absl::Span<float> out);

 private:
  std::vector<uint8_t> codes_;
  std::vector<uint8_t> scales_;
};

}  // namespace blockgemm::cpu

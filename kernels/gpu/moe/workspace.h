// How a feed-forward layer divides its workspace.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/ffn.h"
#include "kernels/gpu/multiply/family.h"

namespace blockgemm::gpu {

// A layer whose products both gather their tokens, and whose first applies the gating. It has no
// padded tiles and no float32 rows between the two, and so needs about a third of the room.
struct Fusion {
  static std::optional<Fusion> Of(const WeightSpec& gate_up, const Variant& first,
                                  const WeightSpec& down, const Variant& second,
                                  const FfnOptions& options);

  OperandForm first_form = OperandForm::kBf16Tiles;
  OperandForm second_form = OperandForm::kBf16Tiles;
  int routes_per_row = 1;  // Of the first product's operands.
  bool hands_over = false;
};

// Offsets in bytes, enough for any routing. Without a fusion they suit any other tactics, and the
// two largest parts overlap: the second product is written from the gate's results, which come
// after the last read of the first one's operands.
struct FfnWorkspace {
  struct Step {
    int64_t operands;
    int64_t operand_bytes;
    int64_t tiles;
    int64_t product;
  };

  FfnWorkspace(const WeightShape& gate_up, const WeightShape& down, const FfnOptions& options,
               int64_t rows, const std::optional<Fusion>& fusion);

  Step first;
  Step second;
  int64_t claimed;
  int64_t progress;  // Its three arrays, end to end.
  int64_t routes;
  int64_t sources;
  int64_t weighted;
  int64_t gated;
  int64_t bytes = 0;
};

}  // namespace blockgemm::gpu

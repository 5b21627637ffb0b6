// A feed-forward layer as a float64 composition of two reference products.
#pragma once

#include <vector>

#include "kernels/ffn.h"
#include "kernels/reference/reference.h"

namespace blockgemm::reference {

// The gating function as its authors wrote it.
double Gated(const GatingOptions& options, double gate, double up);

// Y as [m, n]; rows.y is not used. The bounds are those of the second product and the weighted sum.
// They leave out the first product's error, which can tip a rounding of the intermediate.
std::vector<Expected> Ffn(const Matrices& gate_up, const Matrices& down, const FfnOptions& options,
                          const FfnRows& rows);

}  // namespace blockgemm::reference

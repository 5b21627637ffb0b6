// The kernels that prepare X, as handles that plain C++ can launch. They take PrepareParams.
#pragma once

#include "kernels/gpu/steps/params.h"

namespace blockgemm::gpu {

const void* PrepareKernel(OperandForm form, InputCase input_case);
const void* MeasureCallKernel();

// From aligned E4M3 codes to kE4M3Tiles. The grid is [kPrepareWarps rows][so many tiles of K].
inline constexpr int kRearrangedTiles = 16;
const void* RearrangeKernel();

}  // namespace blockgemm::gpu

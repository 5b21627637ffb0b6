// The compiled kernels, as handles that plain C++ can launch. Each specialization is built from a
// source file of its own, which CMake writes.
#pragma once

#include "kernels/gpu/packed_layout.h"
#include "kernels/gpu/params.h"
#include "kernels/gpu/tiles.h"

namespace blockgemm::gpu {

// These take PrepareParams.
const void* PrepareKernel(OperandForm form);
const void* MeasureCallKernel();

// These take MultiplyParams. `tile` indexes kPortableTiles or kWgmmaTiles.
template <Packing kPacking>
const void* PortableKernel(int tile);
template <Packing kPacking, Unit kUnit>
const void* WgmmaKernel(int tile);

}  // namespace blockgemm::gpu

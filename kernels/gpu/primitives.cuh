// The few instructions that the portable kernels are written over. Each vendor has the same set,
// and kernels/cuda/primitives.cuh says what they do.
#pragma once

#ifdef __HIP__
#include "kernels/hip/primitives.cuh"
#else
#include "kernels/cuda/primitives.cuh"
#endif

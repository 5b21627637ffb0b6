#include "kernels/gpu/load/row_packer.h"
#include "kernels/gpu/vendor/primitives.cuh"

namespace blockgemm::gpu {
namespace {

__global__ void __launch_bounds__(kPackThreads)
    PackSlab(const __grid_constant__ PackParams params) {
  const RowPacker row(params, static_cast<int>((blockIdx.x * kPackThreads + threadIdx.x) / kLanes));
  uint32_t top = 0;
  for (int run = Lane(); run < row.runs(); run += kLanes) top = max(top, row.ExponentField(run));
  top = WarpMax(top);
  for (int run = Lane(); run < row.runs(); run += kLanes) row.Pack(run, top);
}

}  // namespace

const void* PackSlabKernel() { return Handle(PackSlab); }

}  // namespace blockgemm::gpu

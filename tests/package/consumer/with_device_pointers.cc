// One product on device memory and a stream of the caller's.
#include <cuda_runtime_api.h>

#include <iostream>
#include <vector>

#include "blockgemm/kernels/gpu/gemm.h"
#include "blockgemm/kernels/source.h"
#include "blockgemm/kernels/tactics.h"

int main() {
  namespace gpu = blockgemm::gpu;
  const absl::StatusOr<gpu::Device> device = gpu::OpenDevice(0);
  if (!device.ok()) {
    std::cout << "linked, but not run: " << device.status() << '\n';
    return 0;
  }

  constexpr int64_t kM = 2, kN = 16, kK = 128;
  const std::vector<float> ones(kN * kK, 1.0F);
  const absl::Span<const uint8_t> bytes(reinterpret_cast<const uint8_t*>(ones.data()), 4 * kN * kK);
  const blockgemm::WeightOptions dense{
      .shape = {.format = blockgemm::Format::kMxfp4, .n = kN, .k = kK}};
  const auto source = blockgemm::MakeDenseSource(dense, blockgemm::DType::kF32, bytes).value();
  const auto weight = gpu::PackedWeight::Load(*device, *source, /*threads=*/1).value();

  const blockgemm::GemmOptions options{.activation = weight->spec().activation,
                                       .x_type = blockgemm::DType::kF32,
                                       .y_type = blockgemm::DType::kF32};
  const blockgemm::Tactic tactic =
      gpu::Tactics(*device, blockgemm::ProblemOf(*weight, options.activation.recipe, kM)).front();

  void* x = nullptr;
  gpu::LaunchContext context{.workspace_bytes = tactic.workspace_bytes,
                             .stream = cudaStreamPerThread};
  blockgemm::Rows rows{.m = kM};
  cudaMalloc(&context.workspace, context.workspace_bytes);
  cudaMalloc(&rows.y, 4 * kM * kN);
  cudaMalloc(&x, 4 * kM * kK);
  cudaMemcpyAsync(x, ones.data(), 4 * kM * kK, cudaMemcpyHostToDevice, cudaStreamPerThread);
  rows.x = x;
  std::cout << gpu::Gemm(*device, *weight, tactic, options, rows, nullptr, context) << '\n';

  std::vector<float> y(kM * kN);
  cudaMemcpyAsync(y.data(), rows.y, 4 * kM * kN, cudaMemcpyDeviceToHost, cudaStreamPerThread);
  cudaStreamSynchronize(cudaStreamPerThread);
  return y == std::vector(y.size(), float{kK}) ? 0 : 1;
}

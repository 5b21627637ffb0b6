// Works out one product's multiply, for Gemm and for Ffn.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/gpu/multiply/family.h"

namespace blockgemm::gpu {

inline bool IsAligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// As in Groups. With none of them, the matrices get equal numbers of rows.
struct Grouping {
  const int32_t* rows = nullptr;
  const TokenTile* tiles = nullptr;
  const int32_t* expert_ids = nullptr;
  bool unsorted = false;   // Each row is a tile. Without ids, there is one matrix.
  int routes_per_row = 1;  // As in OperandCases.
};

// For a valid variant and at least one row. Fails if the workspace is too small.
absl::StatusOr<Product> PlanProduct(const Device& device, const PackedWeight& weight,
                                    const Variant& asked, const GemmOptions& options,
                                    const Rows& rows, const Grouping& grouping,
                                    const LaunchContext& context);

inline absl::Status EnqueueMultiply(const Device& device, const Product& product, void* stream) {
  return product.variant->family->Enqueue(device, product, stream);
}

}  // namespace blockgemm::gpu

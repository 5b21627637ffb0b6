// Adds up each token's rows of a layer's second product, in the order of its routes.
#include "kernels/gpu/moe/params.h"
#include "kernels/gpu/steps/finish.cuh"

namespace blockgemm::gpu {
namespace {

constexpr int kBatchVectors = 8;  // Loads that a thread has in flight.
static_assert(kCombinedColumns == kChunkK);

struct Term {
  int row;
  float weight;
};

BLOCKGEMM_DEVICE int RowOf(const CombineParams& params, int route) {
  if (params.routes != nullptr) return params.routes[route].row;
  const int id = params.expert_ids == nullptr ? 0 : params.expert_ids[route];
  return id >= 0 && id < params.experts ? route : Route::WithoutRow(id);
}

// A route without a row adds its weight times zero.
BLOCKGEMM_DEVICE Term TermOf(const CombineParams& params, int token, int j) {
  if (j >= params.top_k) return {Route::kElsewhere, 0.0F};
  const int route = token * params.top_k + j;
  const int row = RowOf(params, route);
  const float weight = params.expert_weights == nullptr ? 1.0F : params.expert_weights[route];
  if (row < 0) return {row, row == Route::kBadId ? FloatFromBits(kNanBits) : 0.0F};
  return {row, weight};
}

template <int kVectors>
BLOCKGEMM_DEVICE Chunk Unpack(const uint4 (&vectors)[kVectors]) {
  if constexpr (kVectors == 1) return Widen(vectors[0], /*is_bf16=*/true);
  Chunk chunk{};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const uint32_t words[] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
#pragma unroll
    for (int j = 0; j < 4; ++j) chunk.values[i * 4 + j] = FloatFromBits(words[j]);
  }
  return chunk;
}

BLOCKGEMM_DEVICE void StoreChunk(DType type, void* y, int64_t chunk, const float (&v)[kChunkK]) {
  if (type == DType::kF32) {
    static_cast<float4*>(y)[chunk * 2] = {v[0], v[1], v[2], v[3]};
    static_cast<float4*>(y)[chunk * 2 + 1] = {v[4], v[5], v[6], v[7]};
    return;
  }
  const auto pair = [&](int i) {
    return type == DType::kBf16 ? PackBf16x2(v[i], v[i + 1]) : PackF16x2(v[i], v[i + 1]);
  };
  static_cast<uint4*>(y)[chunk] = {pair(0), pair(2), pair(4), pair(6)};
}

// A thread takes eight adjacent columns, which are `kVectors` vectors of the product.
template <int kVectors>
BLOCKGEMM_DEVICE void AddVectors(const CombineParams& params, const Term* terms) {
  constexpr int kBatch = kBatchVectors / kVectors;
  const int row_chunks = params.n / kChunkK;
  const int chunk = blockIdx.y * kCombineThreads + threadIdx.x;
  if (chunk >= row_chunks) return;
  float sums[kChunkK] = {};
#pragma unroll 1
  for (int first = 0; first < params.top_k; first += kBatch) {
    uint4 vectors[kBatch][kVectors];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int64_t row = terms[first + j].row;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[j][i] = row < 0
                            ? uint4{}
                            : static_cast<const uint4*>(
                                  params.second_product)[(row * row_chunks + chunk) * kVectors + i];
      }
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const Chunk values = Unpack(vectors[j]);
#pragma unroll
      for (int i = 0; i < kChunkK; ++i) sums[i] += terms[first + j].weight * values.values[i];
    }
  }
  StoreChunk(params.y_type, params.y, int64_t{blockIdx.x} * row_chunks + chunk, sums);
}

BLOCKGEMM_DEVICE void AddScalars(const CombineParams& params, const Term* terms, DType type) {
#pragma unroll 1
  for (int i = 0; i < kCombinedColumns; ++i) {
    const int column = (blockIdx.y * kCombinedColumns + i) * kCombineThreads + threadIdx.x;
    if (column >= params.n) return;
    float sum = 0.0F;
    for (int j = 0; j < params.top_k; ++j) {
      const int64_t row = terms[j].row;
      sum += terms[j].weight *
             (row < 0 ? 0.0F : LoadFloat(type, params.second_product, row * params.n + column));
    }
    StoreFloat(params.y_type, params.y, int64_t{blockIdx.x} * params.n + column, sum);
  }
}

template <int kValueBytes>
__global__ void __launch_bounds__(kCombineThreads)
    Combine(const __grid_constant__ CombineParams params) {
  __shared__ Term terms[kMostTerms];
  for (int j = threadIdx.x; j < kMostTerms; j += kCombineThreads)
    terms[j] = TermOf(params, blockIdx.x, j);
  __syncthreads();
  WaitForPreviousKernel();
  if (params.vectors) return AddVectors<kValueBytes / 2>(params, terms);
  AddScalars(params, terms, kValueBytes == 2 ? DType::kBf16 : DType::kF32);
}

}  // namespace

const void* CombineKernel(DType product_type) {
  return product_type == DType::kBf16 ? Handle(Combine<2>) : Handle(Combine<4>);
}

}  // namespace blockgemm::gpu

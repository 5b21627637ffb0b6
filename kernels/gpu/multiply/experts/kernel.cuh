// Hopper's multiply for the two products of an expert layer. It sums as the wgmma kernel does
// without a K split, and so gives the same bits. It differs in what routing asks for:
//
// - It gathers a tile's tokens from rows that were prepared once, however many experts they visit.
// - A tile runs at the narrowest width that covers its tokens, so a ragged end costs little.
// - Tiles therefore differ in cost, and persistent blocks claim them from a counter.
// - The first product's epilogue applies the gating. It writes bf16, or the second one's operands.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/gpu/multiply/experts/decoding.cuh"
#include "kernels/gpu/multiply/experts/producer.cuh"
#include "kernels/gpu/multiply/experts/swapped.cuh"

namespace blockgemm::gpu {

template <typename Config>
BLOCKGEMM_DEVICE void InitExpertBarriers(uint8_t* shared, int warp) {
  if (warp >= kMaxStages || !ElectLane()) return;
  const uint32_t full = SharedAddress(shared) + warp * 8;
  InitBarrier(full, TileLoader<Config>::kArrivals);
  InitBarrier(full + kMaxStages * 8, Config::kConsumers * kWarpgroup);
  InitBarrier(full + ExpertShared::kSlotBarriers, Config::kConsumers * kWarpgroup);
  PublishBarriers();
}

template <typename Config>
BLOCKGEMM_DEVICE void ConsumeTiles(const ExpertParams& params, uint8_t* shared,
                                   uint32_t warpgroup) {
  std::conditional_t<Config::kWhole.swapped, SwappedConsumer<Config>, DecodingConsumer<Config>>
      consumer(params, shared, warpgroup);
  Ring<Config> ring(shared, params.stages);
#pragma unroll 1
  for (Slots<Config> slots(shared);; slots = slots.Next()) {
    ring.WaitUntilFull();
    const int tokens = FromLane(slots.current().tile.tokens, 0);
    if (tokens <= 0) break;
    consumer.Run(slots.current(), tokens, ring);
    __syncwarp();
    slots.Release();
  }
  consumer.Drain();
}

template <Packing kPacking, Unit kUnit, int kTileIndex>
__global__ void __launch_bounds__(kExpertTiles[kTileIndex].threads(),
                                  kExpertTiles[kTileIndex].resident)
    ExpertsMultiply(const __grid_constant__ ExpertParams params) {
  using Config = ExpertConfig<kPacking, kUnit, kTileIndex>;
  // What is left of a multiprocessor's registers when the producers have theirs.
  constexpr int kProducerRegisters = Config::kFetchesAhead ? 40 : 32;
  constexpr int kConsumerRegisters = Config::kFetchesAhead          ? 232
                                     : Config::kWhole.resident == 1 ? 112
                                                                    : 104;
  extern __shared__ __align__(WgmmaShared::kSwizzlePeriod) uint8_t experts_shared[];
  const int warp = Warp();
  InitExpertBarriers<Config>(experts_shared, warp);
  __syncthreads();
  AwaitTiles(params);
  if (warp >= Config::kConsumers * 4) {
    ShrinkRegisters<kProducerRegisters>();
    ExpertProducer<Config>(params, experts_shared, warp % 4).Run();
  } else {
    GrowRegisters<kConsumerRegisters>();
    ConsumeTiles<Config>(params, experts_shared, static_cast<uint32_t>(warp) / 4);
  }
}

template <Packing kPacking, Unit kUnit, int kTileIndex>
const void* ExpertsKernelIfCompiled() {
  if constexpr (IsCompiled(kExpertTiles[kTileIndex], kPacking, kUnit)) {
    return Handle(ExpertsMultiply<kPacking, kUnit, kTileIndex>);
  }
  return nullptr;
}

template <Packing kPacking, Unit kUnit>
const void* ExpertsKernel(int tile, InputCase /*input_case*/) {
  static const auto kernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{ExpertsKernelIfCompiled<kPacking, kUnit, kIndex>()...};
  }
  (std::make_index_sequence<kExpertTiles.size()>());
  return kernels[tile];
}

}  // namespace blockgemm::gpu

// Plans the portable kernel, which runs every format on any GPU's bf16 units.
#include "kernels/gpu/multiply/family.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/gpu/multiply/portable/cost.h"
#include "kernels/gpu/multiply/portable/tiles.h"

namespace blockgemm::gpu {
namespace {

constexpr int kStaticSharedBytes = 1024;  // Room for what the kernel declares itself.

int FusedTokenBytes(int k_tiles) { return Bf16RowPitch(k_tiles) + k_tiles * 4; }

// The most tokens that a fused block can keep beside its partial sums.
int FusedTokens(const Device& device, const PortableTile& tile, const WeightShape& shape) {
  const int room = device.shared_bytes_per_block - kStaticSharedBytes - tile.partial_sum_bytes();
  return std::min(tile.tokens(), room / FusedTokenBytes(KTiles(shape)));
}

class Portable final : public Family {
 public:
  std::vector<Variant> Variants() const override {
    std::vector<Variant> variants;
    for (int index = 0; index < std::ssize(kPortableTiles); ++index) {
      const PortableTile& tile = kPortableTiles[index];
      for (int k_split = 1; k_split <= kMostPortableParts; k_split *= 2) {
        const int rows = tile.warps / k_split * tile.warp_rows();
        variants.push_back(
            {.name = absl::StrFormat("mma_%s_m%d_n%d_k%d_w%d", tile.fused() ? "fused" : "bf16",
                                     tile.tokens(), rows, k_split, tile.warps),
             .family_name = "portable",
             .feed = tile.fused() ? Feed::kFused : Feed::kPrepared,
             .tile = index,
             .rows = rows,
             .k_split = k_split,
             .parts = k_split});
      }
    }
    return variants;
  }

  bool Exists(const Device& device, const Variant& variant, Packing /*packing*/) const override {
    return variant.k_split * device.wave_lanes <= kPortableTiles[variant.tile].warps * kLanes;
  }

  bool Supports(const Device& device, const Variant& variant,
                const Problem& problem) const override {
    const PortableTile& tile = kPortableTiles[variant.tile];
    return !tile.fused() || FusedTokens(device, tile, problem.shape) > 0;
  }

  Schedule ScheduleOf(const Device& device, const Variant& variant, const Problem& problem,
                      const OperandCases& cases) const override {
    const PortableTile& tile = kPortableTiles[variant.tile];
    const int tokens = tile.fused() ? FusedTileTokens(FusedTokens(device, tile, problem.shape),
                                                      problem, cases.even)
                                    : tile.tokens();
    Schedule schedule(variant, problem, cases.even, tokens);
    schedule.threads = tile.warps * kLanes;
    schedule.shared_bytes =
        tile.partial_sum_bytes() + (tile.fused() ? tokens * FusedTokenBytes(schedule.k_tiles) : 0);
    return schedule;
  }

  double EstimateNanoseconds(const Device& device, const Variant& variant,
                             const Problem& problem) const override {
    return PortableTime(device, variant, ScheduleOf(device, variant, problem, {}), problem);
  }

  const void* Kernel(const Variant& variant, Packing packing, InputCase input_case) const override {
    return ForPacking(packing, [&]<Packing kPacking>() -> const void* {
      if constexpr (IsPlain(kPacking) ? kHasCublasLt : kHasWgmma || !IsOnlyForHopper(kPacking)) {
        return PortableKernel<kPacking>(variant.tile, input_case);
      }
      return nullptr;
    });
  }

  absl::Status Enqueue(const Device& device, const Product& product, void* stream) const override {
    return EnqueueOnTiles(device, product, stream);
  }
};

}  // namespace

const Family& PortableFamily() {
  static const auto* const family = new Portable;
  return *family;
}

}  // namespace blockgemm::gpu

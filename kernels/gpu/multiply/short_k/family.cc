// Plans Hopper's kernel for a few tokens and a K of up to 1024.
#include "kernels/gpu/multiply/family.h"

#include "absl/strings/str_format.h"
#include "kernels/gpu/multiply/short_k/cost.h"
#include "kernels/gpu/multiply/short_k/tiles.h"

namespace blockgemm::gpu {
namespace {

// The kernel's offsets have 32 bits, and its runs of strips are the grid's y.
constexpr int64_t kMostRows = 1 << 19;

class ShortK final : public Family {
 public:
  std::vector<Variant> Variants() const override {
    std::vector<Variant> variants;
    for (int index = 0; index < std::ssize(kShortTiles); ++index) {
      const ShortTile& tile = kShortTiles[index];
      variants.push_back(
          {.name = absl::StrFormat("short_m%d_n%d_k%d", tile.tokens(), tile.rows(), tile.warps),
           .family_name = "short",
           .feed = Feed::kFused,
           .tile = index,
           .rows = tile.rows(),
           .k_split = tile.warps,
           .parts = tile.warps});
    }
    return variants;
  }

  bool Exists(const Device& device, const Variant& /*variant*/, Packing packing) const override {
    return device.architecture == kHopper && !IsPlain(packing);
  }

  bool Supports(const Device& /*device*/, const Variant& variant,
                const Problem& problem) const override {
    const WeightShape& shape = problem.shape;
    return shape.l == 1 && KTiles(shape) <= variant.k_split && shape.n < kMostRows;
  }

  bool Takes(const Variant& /*variant*/, Packing packing,
             const OperandCases& cases) const override {
    return FusedCase(packing, cases.input) != InputCase::kGeneral;
  }

  Schedule ScheduleOf(const Device& /*device*/, const Variant& variant, const Problem& problem,
                      const OperandCases& cases) const override {
    Schedule schedule(variant, problem, cases.even, kShortTiles[variant.tile].tokens());
    schedule.threads = variant.k_split * kLanes;
    return schedule;
  }

  double EstimateNanoseconds(const Device& device, const Variant& variant,
                             const Problem& problem) const override {
    return ShortTime(device, variant, ScheduleOf(device, variant, problem, {}), problem);
  }

  const void* Kernel(const Variant& variant, Packing packing, InputCase input_case) const override {
    return ForPacking(packing, [&]<Packing kPacking>() -> const void* {
      if constexpr (kHasWgmma && OccursOnHopper(kPacking))
        return ShortKernel<kPacking>(variant.tile, input_case);
      return nullptr;
    });
  }

  absl::Status Enqueue(const Device& device, const Product& product, void* stream) const override {
    return EnqueueOnTiles(device, product, stream);
  }
};

}  // namespace

const Family& ShortKFamily() {
  static const auto* const family = new ShortK;
  return *family;
}

}  // namespace blockgemm::gpu

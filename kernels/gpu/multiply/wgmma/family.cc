// Plans the wgmma kernel, which serves most calls on Hopper.
#include "kernels/gpu/multiply/family.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "kernels/gpu/multiply/wgmma/cost.h"
#include "kernels/gpu/multiply/wgmma/params.h"
#include "kernels/gpu/multiply/wgmma/pipelining.h"

namespace blockgemm::gpu {
namespace {

// The weights that a multiprocessor asks for ahead of X, which has to queue behind them.
constexpr int kEarlyBytes = 16 << 10;
// How much of X stays in L2 while the weights stream past.
constexpr int kBandBytes = 16384 << 10;

Variant VariantOf(Unit unit, int index, int k_split, bool paired) {
  const WgmmaTile& tile = kWgmmaTiles[index];
  const bool bf16 = unit == Unit::kBf16;
  return {
      .name = absl::StrFormat("wgmma_%s_m%d_n%d_k%dx%d%s%s%s", bf16 ? "bf16" : "fp8", tile.tokens,
                              tile.rows(), tile.depth, k_split, tile.swapped ? "_swapped" : "",
                              tile.fused ? "_fused" : "", paired ? "_paired" : ""),
      .family_name = "wgmma",
      .unit = unit,
      .form = bf16 ? OperandForm::kBf16Tiles : OperandForm::kE4M3Tiles,
      .feed = tile.fused ? Feed::kFused : Feed::kPrepared,
      .tile = index,
      .rows = tile.rows(),
      .k_split = k_split,
      .parts = k_split * tile.depth,
      .paired = paired};
}

int MostSplit(const WgmmaTile& tile) { return tile.swapped ? 1 : 4; }

Walk WalkOf(const Variant& variant, const Schedule& schedule, int64_t widest_band) {
  const int64_t tile_bytes =
      int64_t{schedule.tile_tokens} * schedule.k_tiles * kTileK * SizeOf(variant.unit);
  const int64_t band_tiles = std::clamp<int64_t>(kBandBytes / tile_bytes, 1, widest_band);
  const int64_t last_band = (schedule.token_tiles - 1) / band_tiles;
  const int row_units = CeilDiv(schedule.row_tiles, PairsRows(variant) ? 2 : 1);
  return {.work = static_cast<int>(row_units * schedule.token_tiles),
          .clusters = static_cast<int>(schedule.blocks / schedule.cluster),
          .cluster_blocks = Divisor(schedule.cluster),
          .band_work = Divisor(row_units * band_tiles),
          .band_tiles = Divisor(band_tiles),
          .last_band_tiles = Divisor(schedule.token_tiles - last_band * band_tiles),
          .last_band = static_cast<int>(last_band)};
}

WgmmaParams ParamsOf(const Device& device, const Product& product) {
  const Variant& variant = *product.variant;
  const WgmmaSchedule schedule(device, variant, product.problem, product.cases);
  WgmmaParams params{product.params};
  const int stage_bytes = kWgmmaTiles[variant.tile].blocks() * LayoutOf(product.packing).bytes();
  params.stages = schedule.stages;
  params.stages_in_flight = schedule.stages_in_flight;
  const bool paced = schedule.stages_in_flight < schedule.stages;
  params.early_stages =
      paced || variant.feed == Feed::kFused ? schedule.stages : CeilDiv(kEarlyBytes, stage_bytes);
  // Uneven groups get bands of an average group's width. The unused tiles at the end then come
  // last, and cost every block alike.
  const Groups& groups = params.prepare.groups;
  const int expert_tiles = CeilDiv(groups.even_rows.value(), schedule.tile_tokens);
  const bool uneven = !product.cases.even;
  params.walk = WalkOf(variant, schedule, uneven ? expert_tiles : schedule.token_tiles);
  params.k_split = variant.k_split;
  if (schedule.exchange != 0) {
    params.exchange = product.scratch + schedule.exchange;
    params.exchange_pitch = schedule.exchange_pitch;
  }
  params.partial_sums = schedule.partial_sums;
  params.resident = schedule.resident;
  if (variant.feed == Feed::kFused) {
    const unsigned warps = kWgmmaTiles[variant.tile].consumers() * kWarpgroup / kLanes;
    params.prepare.row_warps_log2 =
        Log2(static_cast<int>(std::bit_floor(warps)) / schedule.tile_tokens);
  }
  // Blocks of one wave ask for the same weights at the same time.
  const bool one_wave = int64_t{params.walk.work} * schedule.cluster <= device.multiprocessors;
  params.weights_read_once =
      one_wave || (product.cases.listed ? expert_tiles == 1 : schedule.token_tiles <= groups.count);
  params.persistent = schedule.persistent;
  params.paired = variant.paired;
  params.walk.by_grid = one_wave && !uneven;
  params.in_layer = product.cases.unsorted;
  params.routes_per_row = product.unsorted.routes_per_row;
  params.first_product = product.unsorted.first_product;
  params.gate = product.unsorted.gate;
  if (params.walk.by_grid) params.next_weights = product.unsorted.next_weights;
  return params;
}

class Wgmma final : public Family {
 public:
  std::vector<Variant> Variants() const override {
    std::vector<Variant> variants;
    for (const Unit unit : {Unit::kBf16, Unit::kE4M3}) {
      for (int index = 0; index < std::ssize(kWgmmaTiles); ++index) {
        for (int k_split = 1; k_split <= MostSplit(kWgmmaTiles[index]); ++k_split) {
          variants.push_back(VariantOf(unit, index, k_split, /*paired=*/false));
        }
        if (kWgmmaTiles[index].pairs())
          variants.push_back(VariantOf(unit, index, 1, /*paired=*/true));
      }
    }
    return variants;
  }

  bool Exists(const Device& device, const Variant& variant, Packing packing) const override {
    const WgmmaTile& tile = kWgmmaTiles[variant.tile];
    return device.architecture == kHopper && IsCompiled(tile, packing, variant.unit) &&
           MostStages(device, WgmmaShared(tile, packing, variant.unit)) >= 2;
  }

  bool Supports(const Device& device, const Variant& variant,
                const Problem& problem) const override {
    if (variant.unit == Unit::kE4M3 && !SuitsFp8Units(problem)) return false;
    return variant.feed != Feed::kFused || MostResidentTokens(device, variant, problem.shape) > 0;
  }

  bool Takes(const Variant& variant, Packing /*packing*/,
             const OperandCases& cases) const override {
    return !kWgmmaTiles[variant.tile].swapped || cases.stored_columns >= 4;
  }

  // A gated row takes the room of up to two more tokens.
  bool TakesUnsorted(const Device& device, const Variant& variant,
                     const WeightShape& shape) const override {
    return variant.feed == Feed::kFused && MostResidentTokens(device, variant, shape) >= 3;
  }

  int64_t MaxWorkspaceBytes(const WeightShape& shape, int64_t m) const override {
    if (shape.l > 1) return 0;
    return Workspace::For(m, m + kWidestTile - 1, KTiles(shape), OperandForm::kBf16Tiles).bytes +
           MostExchangeBytes(m);
  }

  Schedule ScheduleOf(const Device& device, const Variant& variant, const Problem& problem,
                      const OperandCases& cases) const override {
    return WgmmaSchedule(device, variant, problem, cases);
  }

  double EstimateNanoseconds(const Device& device, const Variant& variant,
                             const Problem& problem) const override {
    const OperandCases cases{.listed = problem.in_layer && variant.feed != Feed::kFused};
    Problem tiled = problem;
    if (problem.in_layer && variant.feed == Feed::kFused) tiled.groups = problem.m;  // Unsorted.
    return WgmmaTime(device, variant, WgmmaSchedule(device, variant, tiled, cases), problem);
  }

  const void* Kernel(const Variant& variant, Packing packing, InputCase input_case) const override {
    return ForPacking(packing, [&]<Packing kPacking>() -> const void* {
      if constexpr (kHasWgmma && OccursOnHopper(kPacking)) {
        if (variant.unit == Unit::kBf16)
          return WgmmaKernel<kPacking, Unit::kBf16>(variant.tile, input_case);
        if constexpr (HasE4M3Decoder(kPacking))
          return WgmmaKernel<kPacking, Unit::kE4M3>(variant.tile, input_case);
      }
      return nullptr;
    });
  }

  void Arrange(Product& product) const override {
    if (product.variant->k_split > 2 && product.variant->feed == Feed::kPrepared)
      product.params.prepare.arrivals =
          reinterpret_cast<int32_t*>(product.scratch + Workspace::kArrivals);
  }

  absl::Status Enqueue(const Device& device, const Product& product, void* stream) const override {
    const Schedule& schedule = product.schedule;
    WgmmaParams params = ParamsOf(device, product);
    Launch launch = TileLaunch(device, product);
    launch.grid =
        params.walk.by_grid
            ? dim3(schedule.cluster, params.walk.work / schedule.token_tiles, schedule.token_tiles)
            : dim3(schedule.blocks);
    if (params.exchange != nullptr) launch.cluster = 1;
    return gpu::Enqueue(Kernel(*product.variant, product.packing, product.cases.input), launch,
                        &params, stream);
  }
};

}  // namespace

const Family& WgmmaFamily() {
  static const auto* const family = new Wgmma;
  return *family;
}

}  // namespace blockgemm::gpu

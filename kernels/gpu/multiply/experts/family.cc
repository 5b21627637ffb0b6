// Plans the experts kernel, which serves the products of an expert layer on Hopper.
#include "kernels/gpu/multiply/family.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "kernels/gpu/multiply/experts/cost.h"
#include "kernels/gpu/multiply/experts/tiles.h"

namespace blockgemm::gpu {
namespace {

constexpr int kReservedBytes = 1024;  // What the system takes of each block's shared memory.
// Past this many tiles of K, a fourth stage is worth more than room to stage the outputs.
constexpr int kMostStagedKTiles = 16;

// FP4 is lifted or spread, which a Problem does not say.
Packing PackingFor(Packing packing, Unit unit) {
  if (packing == Packing::kNvfp4) return Packing::kSpreadNvfp4;
  if (packing != Packing::kMxfp4) return packing;
  return unit == Unit::kBf16 ? Packing::kSpreadMxfp4 : Packing::kLiftedMxfp4;
}

WgmmaShared RingOf(const Variant& variant, Packing packing) {
  return ExpertShared(kExpertTiles[variant.tile], packing, variant.unit).ring;
}

int MostStages(const Device& device, const Variant& variant, Packing packing, int other_bytes = 0) {
  const WgmmaShared ring = RingOf(variant, packing);
  const int share =
      (device.shared_bytes_per_block + kReservedBytes) / kExpertTiles[variant.tile].resident -
      kReservedBytes;
  return std::min(kMaxStages, (share - ring.first_stage - other_bytes) / ring.stage_bytes);
}

bool IsSiluInHalves(const Gate& gate) {
  return gate.stride == 1 && gate.linear == 1 && gate.cubic == 0 && gate.up_addend == 0 &&
         std::min({gate.gate_limit, gate.up_limit, gate.cap}) == INFINITY;
}

template <Packing kPacking, Unit kUnit>
const void* KernelIfCompiled(int tile, InputCase input_case) {
  constexpr auto kServes = [](const ExpertTile& each) { return IsCompiled(each, kPacking, kUnit); };
  if constexpr (kHasWgmma && std::ranges::any_of(kExpertTiles, kServes)) {
    return ExpertsKernel<kPacking, kUnit>(tile, input_case);
  }
  return nullptr;
}

class Experts final : public Family {
 public:
  std::vector<Variant> Variants() const override {
    std::vector<Variant> variants;
    for (const Unit unit : {Unit::kBf16, Unit::kE4M3}) {
      const bool bf16 = unit == Unit::kBf16;
      for (int index = 0; index < std::ssize(kExpertTiles); ++index) {
        const ExpertTile& tile = kExpertTiles[index];
        variants.push_back({.name = absl::StrFormat("experts_%s_m%d_n%d", bf16 ? "bf16" : "fp8",
                                                    tile.tokens, tile.rows()),
                            .family_name = "experts",
                            .unit = unit,
                            .form = bf16 ? OperandForm::kBf16Tiles : OperandForm::kE4M3Tiles,
                            .feed = Feed::kGathered,
                            .tile = index,
                            .rows = tile.rows()});
      }
    }
    return variants;
  }

  bool Exists(const Device& device, const Variant& variant, Packing packing) const override {
    return device.architecture == kHopper &&
           IsCompiled(kExpertTiles[variant.tile], PackingFor(packing, variant.unit),
                      variant.unit) &&
           MostStages(device, variant, packing) >= 2;
  }

  bool Supports(const Device& /*device*/, const Variant& variant,
                const Problem& problem) const override {
    if (problem.shape.n % 8 != 0) return false;  // Rows of Y are whole vectors.
    if (variant.unit == Unit::kE4M3) return SuitsFp8Units(problem);
    return problem.shape.format == Format::kNvfp4 || !problem.recipe.quantizes;
  }

  bool Gates(const Gate& gate) const override {
    return gate.form == Gate::Form::kSigmoid &&
           (gate.stride == 2 || gate.up_offset % kBlockRows == 0);
  }

  // A tile's results must be one block of the second product's Q.
  bool HandsOver(const Variant& first, const Gate& gate, const Variant& second,
                 const WeightSpec& down) const override {
    return kExpertTiles[first.tile].swapped && kExpertTiles[second.tile].swapped &&
           gate.stride == 1 && down.shape.k % kTileK == 0 &&
           down.shape.format == Format::kFp8Block &&
           down.activation.recipe.format == Format::kFp8Block;
  }

  Schedule ScheduleOf(const Device& device, const Variant& variant, const Problem& problem,
                      const OperandCases& cases) const override {
    const ExpertTile& tile = kExpertTiles[variant.tile];
    Schedule schedule(variant, problem, cases.even, tile.tokens);
    schedule.token_step = tile.step;
    schedule.blocks = std::min(schedule.blocks, int64_t{device.multiprocessors} * tile.resident);
    schedule.threads = tile.threads();
    const int64_t rows = problem.m / cases.routes_per_row;
    schedule.workspace = Workspace::For(rows, rows, schedule.k_tiles, variant.form);
    return schedule;
  }

  double EstimateNanoseconds(const Device& device, const Variant& variant,
                             const Problem& problem) const override {
    return ExpertsTime(device, variant, problem);
  }

  const void* Kernel(const Variant& variant, Packing packing, InputCase input_case) const override {
    return ForPacking(packing, [&]<Packing kPacking>() {
      return variant.unit == Unit::kBf16
                 ? KernelIfCompiled<kPacking, Unit::kBf16>(variant.tile, input_case)
                 : KernelIfCompiled<kPacking, Unit::kE4M3>(variant.tile, input_case);
    });
  }

  // Tiles of one token are rows.
  void Arrange(Product& product) const override {
    product.params.prepare.groups.tile_tokens = Divisor(1);
  }

  absl::Status Enqueue(const Device& device, const Product& product, void* stream) const override {
    const Variant& variant = *product.variant;
    const Schedule& schedule = product.schedule;
    const Gather& gather = product.gather;
    const bool stages_outputs = kExpertTiles[variant.tile].swapped && !gather.gate &&
                                product.params.finish.output_case == OutputCase::kBf16 &&
                                schedule.k_tiles <= kMostStagedKTiles;
    const int staged_bytes = stages_outputs ? ExpertShared::kStagedBytes : 0;
    const int stages = MostStages(device, variant, product.packing, staged_bytes);
    const WgmmaShared ring = RingOf(variant, product.packing);
    const int ring_end = ring.first_stage + stages * ring.stage_bytes;

    ExpertParams params{product.params};
    params.sources = gather.sources;
    params.claimed = gather.claimed;
    params.gates = gather.gate.has_value();
    params.gate = gather.gate.value_or(Gate());
    params.is_silu = IsSiluInHalves(params.gate);
    params.handover = gather.handover;
    params.reports = gather.reports;
    params.awaits = gather.awaits;
    params.up_blocks = params.gate.up_offset / kBlockRows;
    params.listed_tiles = static_cast<int>(schedule.token_tiles);
    params.row_tiles_divisor = Divisor(schedule.row_tiles);
    params.stages = stages;
    params.staged = stages_outputs ? ring_end : 0;
    Launch launch = TileLaunch(device, product);
    launch.grid = dim3(schedule.blocks);
    launch.shared_bytes = ring_end + staged_bytes;
    return gpu::Enqueue(Kernel(variant, product.packing, product.cases.input), launch, &params,
                        stream);
  }
};

}  // namespace

const Family& ExpertsFamily() {
  static const auto* const family = new Experts;
  return *family;
}

}  // namespace blockgemm::gpu

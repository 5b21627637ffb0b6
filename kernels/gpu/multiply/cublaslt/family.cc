// Plans products on cuBLASLt. The library leaves float32 sums in the workspace, and a kernel of
// ours finishes them.
#include "kernels/gpu/multiply/family.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "kernels/gpu/layout/pack.h"
#include "kernels/gpu/multiply/cublaslt/finish_sums.h"
#include "kernels/gpu/multiply/cublaslt/library.h"

namespace blockgemm::gpu {
namespace {

constexpr int kFinishedTokens = 32;  // By one block.
constexpr int kTokenMultiple = 16;
constexpr int kFirstInstruction = 3;  // Past those of the scaled kernel, which reads the same form.

// Nanoseconds, or bytes per nanosecond. The library has not been timed: the numbers are the
// portable kernel's on an H100, rounded, so that the two compare by the work that they do.
constexpr double kLaunches = 7000;
constexpr double kMemoryRate = 3000;
constexpr double kMultiprocessorRate = 50;
constexpr double kFp8ProductsPerMultiprocessor = 8000;

int64_t RoundUp(int64_t value, int64_t multiple) { return CeilDiv(value, multiple) * multiple; }

// The library also multiplies the tokens that pad m, whatever they hold. Nothing reads their sums.
struct LtWorkspace : Workspace {
  explicit LtWorkspace(const Problem& problem)
      : Workspace(For(problem.m, 0, 0, OperandForm::kCodes)) {
    const int k_tiles = KTiles(problem.shape);
    const int64_t tokens = RoundUp(problem.m, kTokenMultiple);
    const PlainLayout most_scales(Packing::kPlainNvfp4, 0, k_tiles);
    values = block_scales + RoundUp(problem.m, kPlainRows) * most_scales.row_scales;
    sums = values + tokens * Bf16RowPitch(k_tiles);
    library = sums + tokens * RoundUp(problem.shape.n, kPlainRows) * 4;
    bytes = library + kLtWorkspaceBytes;
  }

  int64_t sums;
  int64_t library;
};

class CublasLt final : public Family {
 public:
  std::vector<Variant> Variants() const override {
    std::vector<Variant> variants;
    for (const Unit unit : {Unit::kE2M1, Unit::kE4M3}) {
      const std::string family = unit == Unit::kE2M1 ? "cublaslt_fp4" : "cublaslt_fp8";
      for (int index = 0; index < std::ssize(kLtTokens); ++index) {
        variants.push_back({.name = absl::StrFormat("%s_m%d", family, kLtTokens[index]),
                            .family_name = family,
                            .unit = unit,
                            .form = OperandForm::kCodes,
                            .tile = index,
                            .rows = kPlainRows,
                            .instruction = kFirstInstruction + index});
      }
    }
    return variants;
  }

  void Open([[maybe_unused]] Device& device) const override {
    if constexpr (kHasCublasLt) {
      device.has_cublaslt =
          device.architecture / 10 == kCublasLtArchitecture / 10 && OpenCublasLt(device.ordinal);
    }
  }

  bool Exists(const Device& device, const Variant& variant, Packing packing) const override {
    // Hopper has no block scales.
    return IsPlain(packing) && (packing == Packing::kPlainNvfp4) == (variant.unit == Unit::kE2M1) &&
           (device.architecture >= 100 || packing == Packing::kPlainFp8);
  }

  bool Supports(const Device& /*device*/, const Variant& variant,
                const Problem& problem) const override {
    return SuitsScaledUnits(variant.unit, problem) && problem.recipe.format == problem.shape.format;
  }

  int64_t MaxWorkspaceBytes(const WeightShape& shape, int64_t m) const override {
    return MayLiePlain(shape) ? LtWorkspace({.shape = shape, .m = m}).bytes : 0;
  }

  Schedule ScheduleOf(const Device& /*device*/, const Variant& variant, const Problem& problem,
                      const OperandCases& cases) const override {
    Schedule schedule(variant, problem, cases.even, kFinishedTokens);
    schedule.threads = kPlainRows / kWarpRows * kLanes;
    schedule.workspace = LtWorkspace(problem);
    return schedule;
  }

  double EstimateNanoseconds(const Device& device, const Variant& variant,
                             const Problem& problem) const override {
    const double k = KTiles(problem.shape) * kTileK;
    const double row_bytes =
        1.0 * KTiles(problem.shape) * LayoutOf(problem.shape).bytes() / kBlockRows;
    const double code_bytes = variant.unit == Unit::kE2M1 ? 0.5 : 1;
    const auto n = static_cast<double>(problem.shape.n);
    const double memory = static_cast<double>(problem.groups) * n * row_bytes / kMemoryRate;
    // The kernel for few tokens reads the weight again for each tile; the other has wide tiles.
    const int tile_tokens = std::min(kLtTokens[variant.tile], 128);
    const auto m = static_cast<double>(RoundUp(problem.m, tile_tokens));
    const double tensor = m * n * k * code_bytes / kFp8ProductsPerMultiprocessor;
    const double loads = m / tile_tokens * n * row_bytes / kMultiprocessorRate;
    const double sums = 2.0 * static_cast<double>(problem.m) * n * 4 / kMemoryRate;
    return kLaunches + std::max(memory, (tensor + loads) / device.multiprocessors) + sums;
  }

  const void* Kernel(const Variant& /*variant*/, Packing /*packing*/,
                     InputCase /*input_case*/) const override {
    if constexpr (kHasCublasLt) return FinishSumsKernel();
    return nullptr;
  }

  void Arrange(Product& product) const override {
    PrepareParams& prepare = product.params.prepare;
    prepare.code_order = {.for_library = true};
    prepare.operands.block_scales =
        reinterpret_cast<float*>(product.scratch + product.schedule.workspace.block_scales);
  }

  absl::Status Enqueue(const Device& device, const Product& product, void* stream) const override {
    const LtWorkspace workspace(product.problem);
    auto* const sums = reinterpret_cast<float*>(product.scratch + workspace.sums);
    FinishSumsParams params{product.params, sums};
    const PrepareParams& prepare = params.prepare;
    [[maybe_unused]] const LtProduct multiply = {
        .ordinal = device.ordinal,
        .packing = product.packing,
        .algorithm = product.variant->tile,
        .m = static_cast<int>(RoundUp(prepare.m, kTokenMultiple)),
        .n = params.row_tiles * kPlainRows,
        .k = prepare.k_tiles * kTileK,
        .w = params.blocks,
        .w_scales =
            params.blocks + PlainLayout(product.packing, params.finish.n, prepare.k_tiles).scales,
        .x = prepare.operands.values,
        .x_pitch = Bf16RowPitch(prepare.k_tiles),
        .x_scales = product.scratch + workspace.block_scales,
        .sums = sums,
        .workspace = product.scratch + workspace.library};
    if constexpr (kHasCublasLt) BLOCKGEMM_RETURN_IF_ERROR(EnqueueLt(multiply, stream));
    Launch launch = TileLaunch(device, product);
    launch.starts_early = false;
    return gpu::Enqueue(Kernel(*product.variant, product.packing, product.cases.input), launch,
                        &params, stream);
  }
};

}  // namespace

const Family& CublasLtFamily() {
  static const auto* const family = new CublasLt;
  return *family;
}

}  // namespace blockgemm::gpu

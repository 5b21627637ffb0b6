#include "kernels/gpu/ffn.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "base/errors.h"
#include "base/status.h"
#include "kernels/gpu/moe/params.h"
#include "kernels/gpu/moe/workspace.h"
#include "kernels/gpu/multiply/families.h"
#include "kernels/gpu/plan/prepare.h"
#include "kernels/gpu/plan/product.h"
#include "kernels/gpu/plan/tactics.h"
#include "kernels/layer.h"

namespace blockgemm::gpu {
namespace {

static_assert(kMaxTopK <= kMostTerms);
static_assert(kPrepareWarps * kHeldChunks <= kMostGateWarps);

// A block of sort that lists tiles or places routes counts all ids, so there are few of them.
constexpr int kLeastListingBlocks = 32;
constexpr int kMostPlacingBlocks = 64;
constexpr int kSortBlocksPerMultiprocessor = 4;
// A server chooses tactics for the routes that have an expert, but each of the others is a tile
// too.
constexpr int kMostRouteTiles = 256;
// With more, gate's blocks would spend longer on their counters than the overlap saves.
constexpr int kMostCountedRoutes = 2048;
// What memory could deliver between the two products of an unsorted layer. Decoding the first one's
// last weights leaves it idle for longer.
constexpr int kIdleBytesAfterFp8 = 1000 << 10;
constexpr int kIdleBytesAfterDecoding = 3000 << 10;

int TokenRoutes(const FfnOptions& options) { return std::max(options.top_k, 1); }

Problem ProblemFor(const Weight& weight, int64_t rows) {
  const WeightSpec& spec = weight.spec();
  return {spec.shape, weight.wide_scales(), rows, std::clamp<int64_t>(rows, 1, spec.shape.l),
          spec.activation.recipe};
}

absl::Status CheckLayer(const WeightShape& gate_up, const WeightShape& down,
                        const FfnOptions& options, int64_t m) {
  BLOCKGEMM_RETURN_IF_ERROR(CheckLayerShapes(gate_up, down, options.gating.function));
  if (const int least = down.l > 1 ? 1 : 0; options.top_k < least || options.top_k > kMaxTopK) {
    return Invalid("top_k: is %d; with %d experts it must be %d to %d", options.top_k, down.l,
                   least, kMaxTopK);
  }
  if (const int64_t most = kMaxRoutes / TokenRoutes(options); m < 0 || m > most) {
    return Invalid("m: is %d; with top_k %d it must be 0 to %d", m, options.top_k, most);
  }
  return absl::OkStatus();
}

std::optional<Fusion> FusionOf(const FfnStep& gate_up, const FfnStep& down,
                               const FfnOptions& options) {
  const std::vector<Variant>& variants = Variants();
  for (const int id : {gate_up.tactic.id, down.tactic.id}) {
    if (id < 0 || id >= std::ssize(variants)) return std::nullopt;
  }
  return Fusion::Of(gate_up.weight->spec(), variants[gate_up.tactic.id], down.weight->spec(),
                    variants[down.tactic.id], options);
}

bool Gathers(const Product& product) { return product.variant->feed == Feed::kGathered; }

ListedPrefetch PrefetchOf(const Product& product) {
  const PrepareParams& prepare = product.params.prepare;
  return {prepare.prefetch, Divisor(product.params.row_blocks), prepare.groups.tiles};
}

// The head of each block row of an expert.
Prefetch HeadsOf(const Product& product, int routes) {
  const MultiplyParams& params = product.params;
  const int idle_bytes =
      LayoutOf(product.packing).swizzled ? kIdleBytesAfterFp8 : kIdleBytesAfterDecoding;
  const int share = idle_bytes / routes / params.row_blocks / 128 * 128;
  if (share == 0) return {};
  return {params.blocks, params.block_row_bytes, std::min(share, params.block_row_bytes),
          params.row_blocks};
}

// One call's launches, in the order that params.h draws them.
class Layer {
 public:
  Layer(const Device& device, const FfnOptions& options, const FfnRows& rows,
        const std::optional<Fusion>& fusion, const FfnWorkspace& workspace,
        const LaunchContext& context)
      : device_(device),
        options_(options),
        rows_(rows),
        fusion_(fusion),
        workspace_(workspace),
        context_(context),
        routes_(static_cast<int>(rows.m * TokenRoutes(options))),
        weighs_input_(options.weights_on_input && options.top_k > 0) {}

  absl::Status Run(const Weight& gate_up, const Variant& first_variant, const Weight& down,
                   const Variant& second_variant) const {
    const bool unsorted = routes_ <= kMostRouteTiles &&
                          RunsUnsorted(device_, first_variant, ProblemFor(gate_up, routes_)) &&
                          RunsUnsorted(device_, second_variant, ProblemFor(down, routes_));
    const void* x = weighs_input_ ? At<void>(workspace_.weighted) : rows_.x;
    const DType product_type = options_.round_expert_outputs ? DType::kBf16 : DType::kF32;
    BLOCKGEMM_ASSIGN_OR_RETURN(Product first, Plan(gate_up, first_variant, workspace_.first, x,
                                                   options_.x_type, DType::kF32, unsorted));
    BLOCKGEMM_ASSIGN_OR_RETURN(
        Product second, Plan(down, second_variant, workspace_.second, At<void>(workspace_.gated),
                             DType::kBf16, product_type, unsorted));
    const Gate gate = Gate::Of(options_.gating, down.spec().shape.k);
    if (weighs_input_) BLOCKGEMM_RETURN_IF_ERROR(EnqueueWeigh(first.params.prepare.k));
    return unsorted ? RunUnsorted(gate, first, second) : RunSorted(gate, first, second);
  }

 private:
  absl::Status RunUnsorted(const Gate& gate, Product& first, Product& second) const {
    first.unsorted = {.routes_per_row = RoutesPerRow(), .next_weights = HeadsOf(second, routes_)};
    second.unsorted = {.first_product = At<float>(workspace_.first.product), .gate = gate};
    BLOCKGEMM_RETURN_IF_ERROR(EnqueueMultiply(device_, first, context_.stream));
    BLOCKGEMM_RETURN_IF_ERROR(EnqueueMultiply(device_, second, context_.stream));
    return EnqueueCombine(second, /*starts_early=*/true);
  }

  absl::Status RunSorted(const Gate& gate, Product& first, Product& second) const {
    Connect(gate, first, second);
    const Progress progress = ProgressOf(first, second);
    first.gather.reports = progress.unfinished;
    second.gather.awaits = HandsOver() ? progress.unfinished : progress.unprepared;
    const bool starts_early = TileLaunch(device_, first).starts_early;
    if (MeasuresCall(second.params.prepare)) {
      BLOCKGEMM_RETURN_IF_ERROR(ClearCallScale(second.params.prepare, context_.stream));
    }
    BLOCKGEMM_RETURN_IF_ERROR(EnqueueSort(first, second, progress));
    BLOCKGEMM_RETURN_IF_ERROR(EnqueueMultiply(device_, first, context_.stream));
    if (!HandsOver())
      BLOCKGEMM_RETURN_IF_ERROR(EnqueueGate(gate, first, second, progress, starts_early));
    BLOCKGEMM_RETURN_IF_ERROR(EnqueueMultiply(device_, second, context_.stream));
    return EnqueueCombine(second, starts_early);
  }

  bool HandsOver() const { return fusion_ && fusion_->hands_over; }
  const int32_t* ExpertIds() const { return options_.top_k > 0 ? rows_.expert_ids : nullptr; }
  Divisor RoutesPerRow() const { return Divisor(weighs_input_ ? 1 : TokenRoutes(options_)); }

  template <typename T>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(static_cast<uint8_t*>(context_.workspace) + offset);
  }

  absl::StatusOr<Product> Plan(const Weight& weight, const Variant& variant,
                               const FfnWorkspace::Step& parts, const void* x, DType x_type,
                               DType y_type, bool unsorted) const {
    const int routes_per_row = fusion_ && &parts == &workspace_.first ? fusion_->routes_per_row : 1;
    const Grouping grouping =
        unsorted ? Grouping{.expert_ids = ExpertIds(), .unsorted = true}
                 : Grouping{.tiles = At<TokenTile>(parts.tiles), .routes_per_row = routes_per_row};
    return PlanProduct(device_, static_cast<const PackedWeight&>(weight), variant,
                       {.activation = weight.spec().activation, .x_type = x_type, .y_type = y_type},
                       {.m = routes_, .x = x, .y = At<void>(parts.product)}, grouping,
                       {At<void>(parts.operands), parts.operand_bytes});
  }

  // Moves into the multiplies whatever their family can take over.
  void Connect(const Gate& gate, Product& first, Product& second) const {
    first.params.waits_for_tiles = true;
    first.gather = {.claimed = At<int32_t>(workspace_.claimed)};
    second.gather = {.claimed = first.gather.claimed + 1};
    if (!Gathers(first)) return;
    // With an input scale for each expert, a token's codes depend on where it goes.
    if (first.params.prepare.given_scales == nullptr)
      first.gather.sources = At<int32_t>(workspace_.sources);
    if (first.variant->family->Gates(gate)) {
      first.gather.gate = gate;
      first.params.finish.y = At<void>(workspace_.gated);
    }
    const PrepareParams& next = second.params.prepare;
    if (HandsOver()) first.gather.handover = {next.operands, next.recipe, next.k_tiles};
  }

  Progress ProgressOf(const Product& first, const Product& second) const {
    int32_t* const counters = At<int32_t>(workspace_.progress);
    if (HandsOver()) return {counters};
    // A scale for the whole call needs all rows, and only blocks that place routes list their rows.
    if (!fusion_ || routes_ > kMostCountedRoutes || MeasuresCall(second.params.prepare) ||
        first.gather.sources == nullptr)
      return {};
    const int experts = first.params.prepare.groups.count;
    return {counters, counters + experts, counters + experts + experts};
  }

  TileList TilesOf(const Product& product, const FfnWorkspace::Step& parts) const {
    const Schedule& schedule = product.schedule;
    return {At<TokenTile>(parts.tiles), static_cast<int>(schedule.token_tiles),
            Divisor(schedule.tile_tokens), Divisor(schedule.token_step),
            product.params.prepare.groups.tile_tokens};
  }

  absl::Status EnqueueWeigh(int k) const {
    WeighParams params{rows_.x, rows_.expert_weights,    At<void>(workspace_.weighted),
                       k,       Divisor(options_.top_k), options_.x_type};
    return Enqueue(WeighKernel(), {dim3(routes_), kFfnThreads}, &params, context_.stream);
  }

  absl::Status EnqueueSort(const Product& first, const Product& second,
                           const Progress& progress) const {
    const bool by_route = first.gather.sources == nullptr;
    SortParams params{.prepare = first.params.prepare,
                      .expert_ids = ExpertIds(),
                      .route_count = routes_,
                      .routes_per_row = RoutesPerRow(),
                      .prefetch = PrefetchOf(first),
                      .first_tiles = TilesOf(first, workspace_.first),
                      .second_tiles = TilesOf(second, workspace_.second),
                      .routes = At<Route>(workspace_.routes),
                      .sources = by_route ? nullptr : At<int32_t>(workspace_.sources),
                      .claimed = first.gather.claimed,
                      .row_tiles = first.schedule.row_tiles,
                      .progress = progress};
    PrepareParams& prepare = params.prepare;
    prepare.m = routes_ / params.routes_per_row;
    BLOCKGEMM_RETURN_IF_ERROR(MeasureCallScale(device_, prepare, context_.stream));

    // Here a row belongs to one block, so the grid has no slices.
    if (by_route) prepare.m = routes_;
    const auto turns = static_cast<int>(SpreadRows(device_, prepare).grid.x);
    const int block_turns =
        by_route ? CeilDiv(turns, kSortBlocksPerMultiprocessor * device_.multiprocessors) : 1;
    params.block_rows =
        std::min(block_turns * (kPrepareWarps >> prepare.row_warps_log2), kFfnThreads);
    params.placed_routes = std::max(CeilDiv(routes_, kMostPlacingBlocks), kFfnThreads);
    params.placing_blocks = by_route ? 0 : CeilDiv(routes_, params.placed_routes);
    const int blocks = params.placing_blocks + CeilDiv(prepare.m, params.block_rows);
    params.listing_blocks = std::max(device_.multiprocessors - blocks, kLeastListingBlocks);
    const Launch launch{
        .grid = dim3(params.listing_blocks + blocks),
        .threads = kFfnThreads,
        .shared_bytes = (by_route ? 2 : 4) * prepare.groups.count * int{sizeof(int32_t)}};
    return Enqueue(SortKernel(first.variant->form, prepare.input_case), launch, &params,
                   context_.stream);
  }

  absl::Status EnqueueGate(const Gate& gate, const Product& first, const Product& second,
                           const Progress& progress, bool starts_early) const {
    GateParams params{
        .prepare = second.params.prepare,
        .routes = At<Route>(workspace_.routes),
        .first_product = first.gather.gate ? nullptr : At<float>(workspace_.first.product),
        .gated = At<uint16_t>(workspace_.gated),
        .gate = gate,
        .progress = progress};
    PrepareParams& prepare = params.prepare;
    Launch launch = SpreadRows(device_, prepare);
    params.block_routes = kPrepareWarps >> prepare.row_warps_log2;
    // A row belongs to one block, which grows where prepare would slice the row.
    for (; launch.grid.y > 1; launch.grid.y /= 2) {
      launch.threads *= 2;
      ++prepare.row_warps_log2;
    }
    launch.starts_early = starts_early;
    const void* kernel = GateKernel(second.variant->form, params.prepare.input_case);
    params.measures = MeasuresCall(params.prepare);
    if (params.measures) {
      BLOCKGEMM_RETURN_IF_ERROR(Enqueue(kernel, launch, &params, context_.stream));
      params.measures = false;
      params.first_product = nullptr;
    }
    return Enqueue(kernel, launch, &params, context_.stream);
  }

  absl::Status EnqueueCombine(const Product& product, bool starts_early) const {
    const FinishParams& second = product.params.finish;
    CombineParams params{
        .routes = product.cases.unsorted ? nullptr : At<Route>(workspace_.routes),
        .expert_ids = ExpertIds(),
        .experts = product.params.prepare.groups.count,
        .expert_weights = options_.top_k > 0 && !weighs_input_ ? rows_.expert_weights : nullptr,
        .second_product = second.y,
        .y = rows_.y,
        .n = second.n,
        .top_k = TokenRoutes(options_),
        .y_type = options_.y_type,
        .vectors = second.n % kCombinedColumns == 0 && IsAligned(rows_.y, 16)};
    const Launch launch{
        .grid = dim3(rows_.m, CeilDiv(params.n, kCombinedColumns * kCombineThreads)),
        .threads = kCombineThreads,
        .starts_early = starts_early};
    return Enqueue(CombineKernel(second.y_type), launch, &params, context_.stream);
  }

  const Device& device_;
  const FfnOptions& options_;
  const FfnRows& rows_;
  const std::optional<Fusion>& fusion_;
  const FfnWorkspace& workspace_;
  const LaunchContext& context_;
  int routes_;
  bool weighs_input_;
};

}  // namespace

int64_t FfnWorkspaceBytes(const WeightShape& gate_up, const WeightShape& down,
                          const FfnOptions& options, int64_t m) {
  const int64_t rows = m * TokenRoutes(options);
  return std::max(FfnWorkspace(gate_up, down, options, rows, std::nullopt).bytes,
                  FfnWorkspace(gate_up, down, options, rows, Fusion()).bytes);
}

int64_t FfnStepsWorkspaceBytes(const FfnStep& gate_up, const FfnStep& down,
                               const FfnOptions& options, int64_t m) {
  return FfnWorkspace(gate_up.weight->spec().shape, down.weight->spec().shape, options,
                      m * TokenRoutes(options), FusionOf(gate_up, down, options))
      .bytes;
}

absl::Status Ffn(const Device& device, const FfnStep& gate_up, const FfnStep& down,
                 const FfnOptions& options, const FfnRows& rows, const LaunchContext& context) {
  const WeightShape& first_shape = gate_up.weight->spec().shape;
  const WeightShape& second_shape = down.weight->spec().shape;
  BLOCKGEMM_RETURN_IF_ERROR(CheckLayer(first_shape, second_shape, options, rows.m));
  BLOCKGEMM_ASSIGN_OR_RETURN(
      const Variant* first, VariantOf(device, gate_up.tactic, ProblemFor(*gate_up.weight, rows.m)));
  BLOCKGEMM_ASSIGN_OR_RETURN(const Variant* second,
                             VariantOf(device, down.tactic, ProblemFor(*down.weight, rows.m)));
  if (rows.m == 0) return absl::OkStatus();
  const std::optional<Fusion> fusion = FusionOf(gate_up, down, options);
  const FfnWorkspace workspace(first_shape, second_shape, options, rows.m * TokenRoutes(options),
                               fusion);
  if (context.workspace_bytes < workspace.bytes || !IsAligned(context.workspace, 256)) {
    return Invalid("workspace: has %d bytes; %d tokens need %d, aligned to 256",
                   context.workspace_bytes, rows.m, workspace.bytes);
  }
  return Layer(device, options, rows, fusion, workspace, context)
      .Run(*gate_up.weight, *first, *down.weight, *second);
}

}  // namespace blockgemm::gpu

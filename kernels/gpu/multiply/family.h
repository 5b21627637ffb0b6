// A kernel family: one way to multiply, behind the one interface that planning and launching see.
// Each lives in a folder beside this file, and families.cc lists them. Pure host code.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/call.h"
#include "kernels/gating.h"
#include "kernels/gpu/device.h"
#include "kernels/gpu/layout/pack.h"
#include "kernels/gpu/steps/params.h"
#include "kernels/gpu/vendor/runtime.h"

namespace blockgemm::gpu {

class Family;

// No variant pads a matrix's rows to a multiple of more tokens.
inline constexpr int kWidestTile = 256;
// Every order of summation has a variant that pads them to no more.
inline constexpr int kNarrowTile = 16;

// How X reaches a multiply.
enum class Feed : uint8_t {
  kPrepared,  // An earlier launch lays it out in the multiply's tiles.
  kFused,     // Each block prepares its own tokens.
  kGathered,  // In an expert layer: blocks pick their tokens out of prepared rows.
};

// A family's kernel with one tile and K split: a Tactic as the GPU code sees it.
struct Variant {
  const Family* family = nullptr;
  std::string name;
  std::string family_name;  // The self-test switches off variants that share this together.
  Unit unit = Unit::kBf16;
  OperandForm form = OperandForm::kBf16Rows;
  Feed feed = Feed::kPrepared;
  int tile = 0;         // Indexes the family's tiles.
  int rows = 0;         // Of the weight, that a block takes.
  int k_split = 1;      // Warps of a block, or blocks of a cluster, that share K.
  int parts = 1;        // Interleaved runs of K that are summed apart and then added.
  int instruction = 0;  // Tells apart matrix instructions that read one form but add differently.
  bool paired = false;  // Two blocks load an operand once for both.

  // The instruction and the number of parts fix the order of every sum; the tile does not.
  int order() const { return instruction * 256 + parts * kOperandForms + static_cast<int>(form); }
};

// What a call's operands allow, beyond its Problem.
struct OperandCases {
  InputCase input = InputCase::kGeneral;
  int stored_columns = 4;  // Of Y, that one aligned store may cover: 1, 2 or 4.
  bool even = true;        // The matrices have equal numbers of rows.
  bool listed = false;     // An expert layer lists the tiles of tokens.
  bool unsorted = false;   // An expert layer makes a tile of each route.
  bool spare_room = true;  // The workspace has all that would make the call faster.
  int routes_per_row = 1;  // Of X, which a multiply that gathers needs only once.
};

// Where prepare's results lie, in bytes. The largest magnitude of a call, if one is needed, is at
// 0.
struct Workspace {
  // `slots` counts the rows with the padding of their tiles.
  static Workspace For(int64_t m, int64_t slots, int k_tiles, OperandForm form);

  static constexpr int64_t kArrivals = 64;
  static constexpr int64_t kMultipliers = kArrivals + kArrivalCounters * 4L;
  int64_t block_scales;
  int64_t values;
  int64_t bytes;
};

// How a variant covers a problem.
struct Schedule {
  // With a block for each output tile, and unpadded operands. The rest is the family's to set.
  Schedule(const Variant& variant, const Problem& problem, bool even, int tile_tokens);

  int k_tiles;
  int tile_tokens;
  int token_step;       // An expert's rows are dealt to its tiles evenly, in runs of so many.
  int64_t token_tiles;  // An upper bound unless the groups are even.
  int row_tiles;
  int cluster = 1;
  int64_t blocks;
  int threads = 0;
  int shared_bytes = 0;
  Workspace workspace;
};

// What an expert layer tells a multiply whose feed is kGathered.
struct Gather {
  const int32_t* sources = nullptr;  // The prepared row of each sorted one; null if they agree.
  int32_t* claimed = nullptr;        // Counts the tiles that blocks have taken. It starts at 0.
  std::optional<Gate> gate;          // Applied in the epilogue; Y is then the gated rows, in bf16.
  Handover handover = {};            // Takes the place of that Y.
  // One counter for each expert, or null. The first product counts down for each output tile, and
  // the second starts on an expert whose counter is zero, while the kernels before it still run.
  int32_t* reports = nullptr;
  const int32_t* awaits = nullptr;
};

// What an unsorted layer tells a multiply.
struct UnsortedFeed {
  Divisor routes_per_row;  // Of X.
  // For the second product: X is the gating of these rows.
  const float* first_product = nullptr;
  Gate gate;
  // For the first: what the second will read first, of expert 0.
  Prefetch next_weights = {};
};

// A multiply that is ready to enqueue. params.prepare describes the operands that it expects.
struct Product {
  const Variant* variant;
  Packing packing;
  Problem problem;
  OperandCases cases;
  Schedule schedule;
  MultiplyParams params;
  uint8_t* scratch;
  Gather gather;
  UnsortedFeed unsorted;
};

class Family {
 public:
  virtual ~Family() = default;

  virtual std::vector<Variant> Variants() const = 0;

  // Readies what the family needs on the current GPU, and notes in `device` what it found.
  virtual void Open(Device& /*device*/) const {}

  // Whether the device has the variant's kernel for this packing, and room to run it.
  virtual bool Exists(const Device& device, const Variant& variant, Packing packing) const = 0;
  // Whether a variant that exists suits the problem's weight and Q. The same at every m.
  virtual bool Supports(const Device& device, const Variant& variant,
                        const Problem& problem) const = 0;
  // Whether its kernel handles these operands. If not, a variant of the same order stands in.
  virtual bool Takes(const Variant& /*variant*/, Packing /*packing*/,
                     const OperandCases& /*cases*/) const {
    return true;
  }
  // Whether a fused variant can take a layer's routes unsorted, and gate its own X.
  virtual bool TakesUnsorted(const Device& /*device*/, const Variant& /*variant*/,
                             const WeightShape& /*shape*/) const {
    return false;
  }
  // Whether the epilogue can apply Gather::gate.
  virtual bool Gates(const Gate& /*gate*/) const { return false; }

  // Whether a variant that applies this gating can also hand over to one of the same family.
  virtual bool HandsOver(const Variant& /*first*/, const Gate& /*gate*/, const Variant& /*second*/,
                         const WeightSpec& /*down*/) const {
    return false;
  }

  // Enough for `m` rows, if the family needs more than X's padded operands.
  virtual int64_t MaxWorkspaceBytes(const WeightShape& /*shape*/, int64_t /*m*/) const { return 0; }
  virtual Schedule ScheduleOf(const Device& device, const Variant& variant, const Problem& problem,
                              const OperandCases& cases) const = 0;
  // The predicted time of a whole call, prepare included, by which tactics are ranked.
  virtual double EstimateNanoseconds(const Device& device, const Variant& variant,
                                     const Problem& problem) const = 0;

  // Null for a case that the variant has no kernel for.
  virtual const void* Kernel(const Variant& variant, Packing packing,
                             InputCase input_case) const = 0;
  // Tells prepare whatever it must do differently for this product.
  virtual void Arrange(Product& /*product*/) const {}
  virtual absl::Status Enqueue(const Device& device, const Product& product,
                               void* stream) const = 0;
};

// The rest is what families have in common.

inline int KTiles(const WeightShape& shape) {
  return static_cast<int>(CeilDiv<int64_t>(shape.k, kTileK));
}

inline int Log2(int power_of_two) { return std::countr_zero(static_cast<unsigned>(power_of_two)); }

// On Hopper FP4 is always lifted or spread.
constexpr bool OccursOnHopper(Packing packing) {
  return !IsPlain(packing) && packing != Packing::kMxfp4 && packing != Packing::kNvfp4;
}

// Whether both operands are E4M3, or can be made so without rounding.
bool SuitsFp8Units(const Problem& problem);
// Whether units that apply block scales themselves can take X's codes as they are.
bool SuitsScaledUnits(Unit unit, const Problem& problem);

// A power of two, so that a fused block's warps divide evenly among its tokens.
int FusedTileTokens(int most, const Problem& problem, bool even);

// The launch of a product's schedule, on a grid of [token tile, row tile].
Launch TileLaunch(const Device& device, const Product& product);

// Launches the product's kernel on that grid, with MultiplyParams.
absl::Status EnqueueOnTiles(const Device& device, const Product& product, void* stream);

// Calls `kernel_of` with the packing as its template argument.
template <int kIndex = 0, typename KernelOf>
const void* ForPacking(Packing packing, KernelOf kernel_of) {
  if (packing == Packing{kIndex}) return kernel_of.template operator()<Packing{kIndex}>();
  if constexpr (kIndex + 1 < kPackings) return ForPacking<kIndex + 1>(packing, kernel_of);
  return nullptr;
}

}  // namespace blockgemm::gpu

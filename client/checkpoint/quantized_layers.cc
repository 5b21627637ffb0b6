// From the types and shapes of a layer's codes and scales to its format.
#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/errors.h"
#include "base/status.h"
#include "client/checkpoint/axes.h"
#include "client/checkpoint/read_layer.h"
#include "client/checkpoint/scales.h"
#include "kernels/formats/names.h"

namespace blockgemm::checkpoint {
namespace {

// A layer's codes and scales, as they are stored or turned round.
struct Operands {
  TensorView codes;
  TensorView scales;

  bool is_fp4() const { return codes.type == Scalar::kBytes; }
  bool stacked() const { return codes.rank() == 3; }
  bool has_byte_scales() const { return SizeOf(scales.type) == 1; }

  WeightShape Shape() const {
    const Element fp8 = codes.type == Scalar::kE5M2 ? Element::kE5M2 : Element::kE4M3;
    return {.element = is_fp4() ? Element::kE2M1 : fp8,
            .l = stacked() ? codes.shape[0] : 1,
            .n = codes.shape[codes.rank() - 2],
            .k = codes.shape.back() * (is_fp4() ? 2 : 1)};
  }

  // The format that has byte scales for each row.
  Format RowFormat() const {
    if (!is_fp4()) return Format::kMxfp8;
    return scales.type == Scalar::kE4M3 ? Format::kNvfp4 : Format::kMxfp4;
  }

  // Channel scales are a vector, whichever axis the producer laid it along.
  Operands Transposed() const {
    const bool per_channel = !has_byte_scales() && scales.rank() == codes.rank() &&
                             scales.shape.back() == 1 &&
                             scales.shape[scales.rank() - 2] == codes.shape.back();
    const bool turns = scales.rank() == codes.rank() && !per_channel;
    return {codes.Transposed(), turns ? scales.Transposed() : scales};
  }
};

bool AreReadable(const Operands& layer) {
  const Scalar codes = layer.codes.type;
  const Scalar scales = layer.scales.type;
  const bool e8m0 = scales == Scalar::kBytes || scales == Scalar::kE8M0;
  if (codes == Scalar::kBytes) return e8m0 || scales == Scalar::kE4M3;
  return (codes == Scalar::kE4M3 || codes == Scalar::kE5M2) && (e8m0 || IsDense(scales));
}

// The blocks to try, the likeliest first. In a small matrix several fit, and all mean the same;
// only a block that the config names can fit and mean something else.
std::vector<Block> BlocksFor(const Operands& layer, const Scheme& scheme) {
  std::vector<Block> blocks;
  if (scheme.block && (scheme.bits == 4) == layer.is_fp4()) blocks.push_back(*scheme.block);
  if (layer.is_fp4()) {
    blocks.push_back(BlockOf(layer.RowFormat()));
    return blocks;
  }
  if (layer.has_byte_scales()) blocks.push_back(kMxBlock);
  if (layer.scales.rank() < layer.codes.rank()) blocks.push_back(kPerTensor);
  blocks.insert(blocks.end(), {kFp8Block, kPerTensor, kPerChannel, kMxBlock, {32, 32}, {1, 128}});
  return blocks;
}

std::optional<ScaleGrid> Fit(const Operands& layer, const std::vector<Block>& blocks) {
  return FitGrid(layer.scales, layer.Shape(), layer.stacked(), blocks);
}

bool Describes(const Scheme& scheme, const Operands& layer) {
  if (scheme.int4) return false;
  if (scheme.bits != 0 && scheme.bits != (layer.is_fp4() ? 4 : 8)) return false;
  if (!scheme.block) return true;
  if (scheme.scale_layout != Layout::kRowMajor) return scheme.block == BlockOf(layer.RowFormat());
  return Fit(layer, {*scheme.block}) || Fit(layer.Transposed(), {*scheme.block});
}

absl::StatusOr<Operands> Straighten(const Source& source, const Operands& stored,
                                    const Scheme& scheme, const Hints& hints) {
  const std::vector<Block> blocks = BlocksFor(stored, scheme);
  const bool fits = Fit(stored, blocks).has_value();
  std::optional<Order> by_scales;
  if (fits != Fit(stored.Transposed(), blocks).has_value())
    by_scales = fits ? Order::kNK : Order::kKN;
  if (scheme.scale_layout != Layout::kRowMajor) by_scales = Order::kNK;
  BLOCKGEMM_ASSIGN_OR_RETURN(const std::optional<Order> order, OrderOf(source, by_scales));
  if (!order && !hints.named_exactly) {
    return Invalid(
        "nothing shows whether %s is [L, N, K] or [L, K, N]; add the model's config.json, "
        "or --include its exact name to load it as [L, N, K]",
        ToString(stored.codes.shape));
  }
  return order == Order::kKN ? stored.Transposed() : stored;
}

// `layout` is empty if the scales may be row-major or swizzled into tiles of 128 x 4.
absl::StatusOr<ScaleGrid> ReadGrid(const Operands& layer, const Scheme& scheme,
                                   std::optional<Layout> layout) {
  const auto plain = Fit(layer, BlocksFor(layer, scheme));
  const bool per_row =
      layer.has_byte_scales() && (!plain || plain->block == BlockOf(layer.RowFormat()));
  std::optional<ScaleGrid> grid = plain;
  if (per_row && layout != Layout::kRowMajor) {
    const auto swizzled = FitLayout(layer.scales, layer.Shape(), layer.stacked(), layer.RowFormat(),
                                    layout.value_or(Layout::k128x4));
    if (!layout && plain && swizzled) {
      return Invalid(
          "its producer may have swizzled the scales, and the file does not say; pass "
          "--scale-layout 128x4 if it did, and --scale-layout row_major if not");
    }
    if (layout || swizzled) grid = swizzled;
  }
  if (grid) return *grid;
  return Invalid(
      "its codes are %s and its scales %s, which fit no block of a supported format%s; "
      "check that both are [N, K], or %s",
      layer.codes.Describe(), layer.scales.Describe(),
      layout && layout != Layout::kRowMajor ? " in the layout " + std::string(NameOf(*layout)) : "",
      kRequantize);
}

// Repeating a scale loses nothing, so Q's format is taken if it can hold the grid: per-token
// activations, for one, go with a scale per row.
absl::StatusOr<Format> ChooseFormat(const ScaleGrid& grid, const WeightShape& shape,
                                    std::optional<Format> wanted) {
  constexpr std::array kCoarsestFirst = {Format::kFp8Tensor, Format::kFp8Channel, Format::kFp8Block,
                                         Format::kMxfp8,     Format::kMxfp4,      Format::kNvfp4};
  const auto holds = [&](Format format) { return CanHold(format, grid, shape); };
  if (wanted && holds(*wanted)) return *wanted;
  for (const Format format : kCoarsestFirst) {
    if (BlockOf(format) == grid.block && holds(format)) return format;
  }
  if (const auto* found = std::ranges::find_if(kCoarsestFirst, holds);
      found != kCoarsestFirst.end())
    return *found;
  return Invalid(
      "%s codes with %s scales for blocks of [%d,%d] are unsupported, since no format of the "
      "server "
      "holds them exactly; %s",
      NameOf(shape.element), grid.stored.type_name, grid.block.rows,
      grid.block.columns == 0 ? shape.k : grid.block.columns, kRequantize);
}

// One value per matrix, from a tensor that has that many or just one. Empty without a tensor.
absl::StatusOr<GlobalScales> PerMatrix(const Source& source, Role multiplier, Role divisor,
                                       int64_t l) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* part, source.Find({multiplier, divisor}));
  if (part == nullptr) return GlobalScales{};
  const TensorView& tensor = *part->tensor;
  if (!IsDense(tensor.type) || (tensor.size() != 1 && tensor.Squeezed().shape != Dimensions{l})) {
    return Invalid("%s is %s; it must be one float, or one per matrix", part->name,
                   tensor.Describe());
  }
  const std::vector<float> values = ReadFloats(tensor);
  GlobalScales scales{{values.begin(), values.end()},
                      part->known->role == divisor ? ScaleKind::kDivisor : ScaleKind::kMultiplier};
  scales.values.resize(l, values[0]);
  return scales;
}

absl::Status SetScales(const Source& source, const ScaleGrid& grid, const Scheme& scheme,
                       Layer& layer) {
  const Format format = layer.shape.format;
  const int64_t l = layer.shape.l;
  BLOCKGEMM_ASSIGN_OR_RETURN(GlobalScales global,
                             PerMatrix(source, Role::kGlobalScale, Role::kGlobalDivisor, l));
  if (format != Format::kNvfp4 && !global.values.empty()) {
    return Invalid("it is %s with a second scale, which only NVFP4 has; %s", NameOf(format),
                   kRequantize);
  }
  if (format == Format::kNvfp4 && global.values.empty() && scheme.needs_global_scale) {
    return Invalid(
        "NVFP4 needs weight_scale_2 or weight_global_scale, and both are missing; are they in "
        "another shard?");
  }
  for (int64_t i = 0; i < l; ++i) {
    if (format == Format::kFp8Tensor) {
      global.values.push_back(ReadFloats(grid.stored[i])[0]);
    } else {
      layer.matrices[i].segments[0].scales = grid[i];
    }
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckGlobalScales("the global scale", global));
  layer.global_scale_kind = global.kind;
  for (size_t i = 0; i < global.values.size(); ++i)
    layer.matrices[i].segments[0].global_scale = global.values[i];

  BLOCKGEMM_ASSIGN_OR_RETURN(const GlobalScales input,
                             PerMatrix(source, Role::kInputScale, Role::kInputDivisor, l));
  const auto contradicts = [&](const GlobalScales& scales) {
    return !scales.values.empty() && scales.kind != scheme.global_scale_kind.value_or(scales.kind);
  };
  if (format == Format::kNvfp4 && (contradicts(global) || contradicts(input))) {
    return Invalid(
        "its config is from a producer whose global scales %s, and its tensors have the names of "
        "those that do not; restore the model's own config",
        scheme.global_scale_kind == ScaleKind::kDivisor ? "divide" : "multiply");
  }
  layer.input_scale_kind = input.kind;
  for (size_t i = 0; i < input.values.size(); ++i) layer.matrices[i].input_scale = input.values[i];
  return absl::OkStatus();
}

bool IsZero(const TensorView& tensor) {
  if (tensor.type == Scalar::kOther) return false;
  if (SizeOf(tensor.type) > 1)
    return std::ranges::all_of(ReadFloats(tensor), [](float v) { return v == 0; });
  std::string scratch;
  return ReadAll(tensor, tensor.type, scratch).find_first_not_of('\0') == std::string_view::npos;
}

// The parts that add nothing to the layer, as long as they hold what they should.
absl::Status CheckRedundantParts(const Source& source, const WeightShape& shape) {
  for (const Part& part : source.parts()) {
    if (part.known == nullptr) continue;
    if (part.known->role == Role::kZeroPoint && !IsZero(*part.tensor)) {
      return Invalid("%s is not zero, and asymmetric schemes are unsupported; %s", part.name,
                     kRequantize);
    }
    if (part.known->role == Role::kGroupIndex)
      return Invalid("it has %s, which only INT4 has", part.name);
    if (part.known->role != Role::kShape) continue;
    const bool readable = part.tensor->rank() == 1 && SizeOf(part.tensor->type) > 1;
    const std::vector<float> extents = readable ? ReadFloats(*part.tensor) : std::vector<float>();
    if (extents.size() < 2 || extents[extents.size() - 2] != static_cast<float>(shape.n) ||
        extents.back() != static_cast<float>(shape.k)) {
      return Invalid("%s is not [%d, %d], which its codes are; save the model again", part.name,
                     shape.n, shape.k);
    }
  }
  return absl::OkStatus();
}

TensorView CodesOf(const Source& source) {
  TensorView codes = source.tensor();
  if (source.role() == Role::kBlocks && codes.rank() >= 3 && codes.shape.back() == 16) {
    codes.shape.pop_back();
    codes.strides.pop_back();
    codes.shape.back() *= 16;
    codes.strides.back() /= 16;
  }
  return codes;
}

}  // namespace

absl::StatusOr<Layer> ReadQuantizedLayer(const Source& source, const Hints& hints) {
  BLOCKGEMM_ASSIGN_OR_RETURN(const Part* scales, source.Find({Role::kScales}));
  const Operands stored = {CodesOf(source), scales == nullptr ? TensorView{} : *scales->tensor};
  const bool has_words = stored.codes.type == Scalar::kI32;
  const auto describes = [&](const Scheme& each) {
    if (has_words) return each.int4 || !each.foreign.empty();
    return !AreReadable(stored) || Describes(each, stored);
  };
  BLOCKGEMM_ASSIGN_OR_RETURN(const Scheme scheme,
                             source.config().SchemeOf(source.layer_name(), describes));
  if (!scheme.foreign.empty()) {
    return Invalid("it is quantized as %s, which is unsupported; %s", scheme.foreign, kRequantize);
  }
  if (has_words || scheme.int4) return ReadInt4Layer(source, scheme);
  if (scales == nullptr) return Invalid("its scales are missing; are they in another shard?");
  if (!AreReadable(stored)) {
    return Invalid(
        "%s with scales %s is unsupported: codes must be E4M3, E5M2, or pairs of FP4 with "
        "byte scales; %s",
        stored.codes.Describe(), stored.scales.Describe(), kRequantize);
  }
  BLOCKGEMM_ASSIGN_OR_RETURN(const Operands operands, Straighten(source, stored, scheme, hints));
  BLOCKGEMM_ASSIGN_OR_RETURN(Layer layer, source.MakeLayer(operands.codes));
  layer.shape = operands.Shape();
  layer.q = scheme.q;

  std::optional<Layout> layout = scheme.scale_layout;
  if (source.config().nvfp4_may_be_swizzled && operands.RowFormat() == Format::kNvfp4)
    layout.reset();
  BLOCKGEMM_ASSIGN_OR_RETURN(
      const ScaleGrid grid,
      ReadGrid(operands, scheme, hints.scale_layout ? hints.scale_layout : layout));

  std::optional<Format> wanted = hints.activation_format;
  if (!wanted && layer.q.kind == Q::Kind::kDynamic) {
    wanted = ParseActivation(layer.q.text).value_or(ActivationRequest{}).format;
  }
  if (!wanted && layer.q.is_static() && !operands.has_byte_scales()) wanted = Format::kFp8Tensor;
  BLOCKGEMM_ASSIGN_OR_RETURN(layer.shape.format, ChooseFormat(grid, layer.shape, wanted));
  BLOCKGEMM_RETURN_IF_ERROR(SetScales(source, grid, scheme, layer));
  BLOCKGEMM_RETURN_IF_ERROR(CheckRedundantParts(source, layer.shape));
  return layer;
}

}  // namespace blockgemm::checkpoint

#include "client/checkpoint/fuse.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/status.h"

namespace blockgemm::checkpoint {
namespace {

struct RowFusion {
  std::string_view fused;
  std::array<std::string_view, 3> parts;  // Without a third it is gate and up.

  bool is_qkv() const { return !parts[2].empty(); }
};

constexpr auto kRowFusions = std::to_array<RowFusion>({
    {"qkv_proj", {"q_proj", "k_proj", "v_proj"}},
    {"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
    {"wqkv", {"wq", "wk", "wv"}},
    {"gate_up_proj", {"gate_proj", "up_proj"}},
    {"ffn_gate_up", {"ffn_gate", "ffn_up"}},
    {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
    {"experts.mlp.wv1", {"experts.mlp.w1", "experts.mlp.v1"}},
    {"w13", {"w1", "w3"}},
    {"fc13", {"fc1", "fc3"}},
});

// Where a layer goes in a fused one.
struct Place {
  std::string fused;
  int index = 0;
  size_t parts = 0;  // 0 for any number.
};

std::optional<int> NumberIn(const std::string& part) {
  int number = 0;
  if (!std::ranges::all_of(part, absl::ascii_isdigit) || !absl::SimpleAtoi(part, &number))
    return std::nullopt;
  return number;
}

std::optional<Place> PlaceAmongRows(const std::string& name, const Fusions& fusions) {
  // ModelOpt puts an expert's number last: experts.gate_proj.0.
  const size_t dot = name.rfind('.');
  const size_t end = dot != std::string::npos && NumberIn(name.substr(dot + 1)) ? dot : name.size();
  const std::string_view stem = std::string_view(name).substr(0, end);
  for (const RowFusion& fusion : kRowFusions) {
    if (!(fusion.is_qkv() ? fusions.qkv : fusions.gate_up)) continue;
    const size_t count = fusion.is_qkv() ? 3 : 2;
    for (size_t i = 0; i < count; ++i) {
      if (!stem.ends_with(fusion.parts[i])) continue;
      const std::string_view module = stem.substr(0, stem.size() - fusion.parts[i].size());
      if (!module.empty() && !module.ends_with('.')) continue;
      return Place{absl::StrFormat("%s%s%s", module, fusion.fused, name.substr(end)),
                   static_cast<int>(i), count};
    }
  }
  return std::nullopt;
}

// The number is the first one after "experts": experts.0.X, experts.expert_0.X or experts.X.0.
std::optional<Place> PlaceInStack(const std::string& name, const Fusions& fusions) {
  if (!fusions.experts) return std::nullopt;
  std::vector<std::string> parts = absl::StrSplit(name, '.');
  const auto after = std::find_if(parts.rbegin(), parts.rend(), [](const std::string& part) {
                       return part.ends_with("experts");
                     }).base();
  if (after == parts.begin()) return std::nullopt;
  for (auto part = after; part != parts.end(); ++part) {
    if (const auto number = NumberIn(std::string(absl::StripPrefix(*part, "expert_")))) {
      parts.erase(part);
      return Place{absl::StrJoin(parts, "."), *number};
    }
  }
  return std::nullopt;
}

absl::Status CheckAlike(Layer& fused, const Layer& part) {
  const WeightShape& a = fused.shape;
  const WeightShape& b = part.shape;
  if (a.format != b.format || a.element != b.element || a.scale_groups != b.scale_groups ||
      a.k != b.k || fused.dense.has_value() != part.dense.has_value()) {
    return Invalid("they differ in format or in K");
  }
  if (fused.q != part.q || fused.global_scale_kind != part.global_scale_kind) {
    return Invalid("they are quantized by different schemes");
  }
  if (fused.dense != part.dense) fused.dense = Scalar::kF32;
  return absl::OkStatus();
}

// One input scale covers all the parts, whichever of them brought it.
absl::Status ShareInputScale(Layer& fused, const Layer& part, size_t matrix) {
  std::optional<float>& own = fused.matrices[matrix].input_scale;
  const std::optional<float>& other = part.matrices[matrix].input_scale;
  if (!other) return absl::OkStatus();
  if (own && (own != other || fused.input_scale_kind != part.input_scale_kind)) {
    return Invalid("their input scales differ (%g and %g); --activation can set them aside", *own,
                   *other);
  }
  own = other;
  fused.input_scale_kind = part.input_scale_kind;
  return absl::OkStatus();
}

absl::Status AppendRows(Layer& fused, Layer& part) {
  if (fused.shape.l != part.shape.l) return Invalid("they are stacks of different sizes");
  const int block_rows = InfoOf(fused.shape.format).block_rows;
  if (!fused.dense && fused.shape.n % block_rows != 0) {
    return Invalid("%d rows end inside a block of %d", fused.shape.n, block_rows);
  }
  fused.shape.n += part.shape.n;
  for (size_t i = 0; i < fused.matrices.size(); ++i) {
    BLOCKGEMM_RETURN_IF_ERROR(ShareInputScale(fused, part, i));
    std::ranges::move(part.matrices[i].segments, std::back_inserter(fused.matrices[i].segments));
  }
  return absl::OkStatus();
}

absl::Status AppendMatrices(Layer& fused, Layer& part) {
  const auto rows = [](const Segment& segment) { return segment.data.shape[0]; };
  if (!std::ranges::equal(fused.matrices[0].segments, part.matrices[0].segments, {}, rows, rows) ||
      fused.input_scale_kind != part.input_scale_kind) {
    return Invalid("they differ in N or in their kind of input scale");
  }
  fused.shape.l += part.shape.l;
  std::ranges::move(part.matrices, std::back_inserter(fused.matrices));
  return absl::OkStatus();
}

using Append = absl::Status (*)(Layer& fused, Layer& part);

absl::StatusOr<Layer> Join(const std::string& name, std::map<int, Layer>& parts, Append append) {
  for (int i = 0; std::cmp_less(i, parts.size()); ++i) {
    if (!parts.contains(i))
      return Invalid("cannot fuse %s: number %d is missing; is it in another shard?", name, i);
  }
  Layer fused = std::move(parts.extract(0).mapped());
  for (auto& [index, part] : parts) {
    absl::Status status = CheckAlike(fused, part);
    if (status.ok()) status = append(fused, part);
    if (!status.ok()) {
      return Invalid("cannot fuse %s with %s: %s; load them without --fuse", fused.name, part.name,
                     status.message());
    }
  }
  fused.name = name;
  return fused;
}

absl::StatusOr<std::vector<Layer>> JoinAll(std::vector<Layer> layers, const Fusions& fusions,
                                           std::optional<Place> (*place_of)(const std::string&,
                                                                            const Fusions&),
                                           Append append) {
  std::vector<Layer> result;
  result.reserve(layers.size());
  std::map<std::pair<std::string, size_t>, std::map<int, Layer>> groups;
  for (Layer& layer : layers) {
    const std::optional<Place> place = place_of(layer.name, fusions);
    if (place && !groups[{place->fused, place->parts}].contains(place->index)) {
      groups[{place->fused, place->parts}][place->index] = std::move(layer);
    } else {
      result.push_back(std::move(layer));
    }
  }
  for (auto& [group, parts] : groups) {
    if (parts.size() < group.second) {
      for (auto& [index, part] : parts) result.push_back(std::move(part));
    } else {
      BLOCKGEMM_ASSIGN_OR_RETURN(result.emplace_back(), Join(group.first, parts, append));
    }
  }
  return result;
}

}  // namespace

std::string FusedName(const std::string& name, const Fusions& fusions) {
  const std::string joined = PlaceAmongRows(name, fusions).value_or(Place{name}).fused;
  return PlaceInStack(joined, fusions).value_or(Place{joined}).fused;
}

absl::StatusOr<std::vector<Layer>> Fuse(std::vector<Layer> layers, const Fusions& fusions) {
  BLOCKGEMM_ASSIGN_OR_RETURN(layers,
                             JoinAll(std::move(layers), fusions, PlaceAmongRows, AppendRows));
  return JoinAll(std::move(layers), fusions, PlaceInStack, AppendMatrices);
}

}  // namespace blockgemm::checkpoint

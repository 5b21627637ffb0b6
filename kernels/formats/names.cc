#include "kernels/formats/names.h"

#include <algorithm>
#include <cstddef>

#include "absl/strings/str_join.h"
#include "base/errors.h"

namespace blockgemm {
namespace {

// Each list is in the order of its enum.
constexpr auto NamesOf(Format /*tag*/) {
  return std::array{"mxfp4", "nvfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor", "int4"};
}
constexpr auto NamesOf(DType /*tag*/) { return std::array{"bfloat16", "float16", "float32"}; }
constexpr auto NamesOf(Element /*tag*/) { return std::array{"e2m1", "e4m3", "e5m2", "uint4"}; }
constexpr auto NamesOf(ScaleType /*tag*/) {
  return std::array{"none",     "e8m0",    "e4m3",          "float32",
                    "bfloat16", "float16", "bfloat16+zero", "float16+zero"};
}
constexpr auto NamesOf(MxRule /*tag*/) { return std::array{"even", "floor", "rceil"}; }
constexpr auto NamesOf(ScaleSource /*tag*/) { return std::array{"row", "call", "given"}; }
constexpr auto NamesOf(ScaleKind /*tag*/) { return std::array{"multiplier", "divisor"}; }
constexpr auto NamesOf(Layout /*tag*/) {
  return std::array{"row_major", "column_major", "aiter_weight", "aiter_scale",   "mfma16",
                    "mfma32",    "128x4",        "8x4",          "trtllm_weight", "trtllm_scale"};
}
constexpr auto NamesOf(Accumulation /*tag*/) { return std::array{"default", "precise", "fast"}; }
constexpr auto NamesOf(AccuracyClass /*tag*/) { return std::array{"precise", "narrow", "rounded"}; }

static_assert(NamesOf(Format{}).size() == kFormats.size());

template <typename Enum>
std::string_view Lookup(Enum value) {
  static constexpr auto kNames = NamesOf(Enum{});
  const auto index = static_cast<size_t>(value);
  return index < kNames.size() ? kNames[index] : "unknown";
}

}  // namespace

std::string_view NameOf(Format format) { return Lookup(format); }
std::string_view NameOf(DType type) { return Lookup(type); }
std::string_view NameOf(Element element) { return Lookup(element); }
std::string_view NameOf(ScaleType type) { return Lookup(type); }
std::string_view NameOf(MxRule rule) { return Lookup(rule); }
std::string_view NameOf(ScaleSource source) { return Lookup(source); }
std::string_view NameOf(ScaleKind kind) { return Lookup(kind); }
std::string_view NameOf(Layout layout) { return Lookup(layout); }
std::string_view NameOf(Accumulation accumulation) { return Lookup(accumulation); }
std::string_view NameOf(AccuracyClass accuracy) { return Lookup(accuracy); }

template <typename Enum>
absl::StatusOr<Enum> Parse(std::string_view field, std::string_view name) {
  static constexpr auto kNames = NamesOf(Enum{});
  const auto found = std::find(kNames.begin(), kNames.end(), name);
  if (found != kNames.end()) return static_cast<Enum>(found - kNames.begin());
  return Invalid("%s: \"%.64s\" is not one of %s", field, name, absl::StrJoin(kNames, ", "));
}

template absl::StatusOr<Format> Parse(std::string_view, std::string_view);
template absl::StatusOr<DType> Parse(std::string_view, std::string_view);
template absl::StatusOr<Element> Parse(std::string_view, std::string_view);
template absl::StatusOr<ScaleType> Parse(std::string_view, std::string_view);
template absl::StatusOr<MxRule> Parse(std::string_view, std::string_view);
template absl::StatusOr<ScaleSource> Parse(std::string_view, std::string_view);
template absl::StatusOr<ScaleKind> Parse(std::string_view, std::string_view);
template absl::StatusOr<Layout> Parse(std::string_view, std::string_view);
template absl::StatusOr<Accumulation> Parse(std::string_view, std::string_view);
template absl::StatusOr<AccuracyClass> Parse(std::string_view, std::string_view);

std::string ToString(const ScaleGroups& groups) {
  return absl::StrFormat(
      "%s:%s%s", groups.size == ScaleGroups::kWholeRow ? "row" : std::to_string(groups.size),
      NameOf(groups.scale_type), groups.zero_points ? ":zero_points" : "");
}

absl::StatusOr<ScaleGroups> ParseScaleGroups(std::string_view field, std::string_view text) {
  for (const ScaleGroups& groups : kEveryScaleGroups) {
    if (ToString(groups) == text) return groups;
  }
  return Invalid("%s: \"%.64s\" is not like 128:bfloat16 or row:float16:zero_points", field, text);
}

std::string ToString(const Recipe& recipe) {
  if (!recipe.quantizes) return "none";
  const FormatInfo info = InfoOf(recipe.format);
  std::string text(NameOf(recipe.format));
  const auto add = [&](std::string_view option) { text.append(":").append(option); };
  if (recipe.element != info.element || recipe.format == Format::kFp8Tensor) {
    add(NameOf(recipe.element));
  }
  if (info.scale_type == ScaleType::kE8M0 || recipe.rule != Recipe{}.rule) add(NameOf(recipe.rule));
  if (info.has_global_scale || info.block_k == 0 || recipe.source != Recipe{}.source) {
    add(NameOf(recipe.source));
  }
  if (recipe.power_of_two) add("pow2");
  return text;
}

}  // namespace blockgemm

// The names that users see and type.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/call.h"
#include "kernels/formats/layout.h"
#include "kernels/formats/types.h"

namespace blockgemm {

inline constexpr std::array<Format, kFormatCount> kFormats = [] {
  std::array<Format, kFormatCount> formats{};
  for (int i = 0; i < kFormatCount; ++i) formats[i] = static_cast<Format>(i);
  return formats;
}();

// All that an INT4 weight may choose.
inline constexpr std::array<ScaleGroups, 16> kEveryScaleGroups = [] {
  constexpr std::array kSizes = {128, 64, 32, ScaleGroups::kWholeRow};
  std::array<ScaleGroups, 16> all{};
  for (int i = 0; i < 16; ++i) all[i] = {kSizes[i / 4], static_cast<DType>(i / 2 % 2), i % 2 == 1};
  return all;
}();

std::string_view NameOf(Format format);              // "mxfp4", "fp8_block"
std::string_view NameOf(DType type);                 // "bfloat16", "float16", "float32"
std::string_view NameOf(Element element);            // "e2m1", "e4m3", "e5m2"
std::string_view NameOf(ScaleType type);             // "none", "e8m0", "e4m3", "float32"
std::string_view NameOf(MxRule rule);                // "even", "floor", "rceil"
std::string_view NameOf(ScaleSource source);         // "row", "call", "given"
std::string_view NameOf(ScaleKind kind);             // "multiplier", "divisor"
std::string_view NameOf(Layout layout);              // "row_major", "128x4"
std::string_view NameOf(Accumulation accumulation);  // "default", "precise", "fast"
std::string_view NameOf(AccuracyClass accuracy);     // "precise", "narrow"

// The inverse of NameOf, for each enum above. An error starts with `field` and lists the names.
template <typename Enum>
absl::StatusOr<Enum> Parse(std::string_view field, std::string_view name);

// "128:bfloat16", "row:float16:zero_points", and back.
std::string ToString(const ScaleGroups& groups);
absl::StatusOr<ScaleGroups> ParseScaleGroups(std::string_view field, std::string_view text);

// "none", "mxfp4:even", "nvfp4:row", "fp8_block:pow2", "fp8_tensor:e5m2:call". ParseActivation
// reads it back.
std::string ToString(const Recipe& recipe);

}  // namespace blockgemm

// From what a user asks of Q, the quantization of activations, to a legal and canonical Activation.
// Errors are INVALID_ARGUMENT and say what would be legal.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/formats/types.h"
#include "kernels/weight.h"

namespace blockgemm {

// What is left unset is taken from the weight's own Q if that has the same format, and otherwise
// from the format's defaults.
struct ActivationRequest {
  bool none = false;  // Weight-only. Excludes every other field.
  std::optional<Format> format;
  std::optional<Element> element;
  std::optional<MxRule> rule;
  std::optional<ScaleSource> source;
  std::optional<bool> power_of_two;
  GlobalScales input_scale;  // Implies ScaleSource::kGiven.
};

// Reads "none", or a format with options after colons, in any order: "mxfp8:floor",
// "fp8_tensor:e5m2:pow2". An empty text asks for nothing.
absl::StatusOr<ActivationRequest> ParseActivation(std::string_view text);

// Q's defaults for a format. INT4's are weight-only.
Recipe DefaultRecipe(Format format);

// How a dense weight of a floating-point format is quantized.
Recipe RecipeOfWeight(const WeightShape& shape);

// Every Q that a weight of this format takes: the default first, weight-only last.
std::vector<Recipe> LegalRecipes(Format weight_format);

// A weight's own Q, at upload. It takes one input scale, or one per matrix.
absl::StatusOr<Activation> ResolveWeightActivation(const WeightShape& shape, bool batch_invariant,
                                                   const ActivationRequest& request);

// The Q of a call with dense X. An empty request gives the weight's own.
absl::StatusOr<Activation> ResolveCallActivation(const WeightSpec& weight,
                                                 const ActivationRequest& request);

// GemmOptions::activation for an X that arrives quantized. A missing global scale is 1.
absl::StatusOr<Activation> ResolveQuantizedX(const WeightShape& weight, Format format,
                                             Element element, const GlobalScales& global_scale);

// Refuses an element type that the format does not have.
absl::Status CheckElement(std::string_view field, Format format, Element element);

// Refuses values outside 2^-112 to 2^118, within which no recipe overflows.
absl::Status CheckGlobalScales(std::string_view field, const GlobalScales& scales);

}  // namespace blockgemm

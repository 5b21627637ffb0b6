#include "kernels/activation.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status.h"
#include "kernels/formats/names.h"

namespace blockgemm {
namespace {

// The recipes that quantize to `format`, its default first.
std::vector<Recipe> RecipesOf(Format format) {
  std::vector<Recipe> recipes;
  const auto add = [&](Recipe options) {
    options.quantizes = true;
    options.format = format;
    if (options.element == Recipe{}.element) options.element = InfoOf(format).element;
    recipes.push_back(options);
  };
  switch (format) {
    case Format::kMxfp4:
      for (const MxRule rule : {MxRule::kEven, MxRule::kFloor, MxRule::kRceil}) add({.rule = rule});
      break;
    case Format::kMxfp8:
      for (const MxRule rule : {MxRule::kRceil, MxRule::kFloor, MxRule::kEven}) add({.rule = rule});
      break;
    case Format::kNvfp4:
      add({.source = ScaleSource::kRow});
      add({.source = ScaleSource::kCall});
      add({.source = ScaleSource::kGiven});
      break;
    case Format::kFp8Block:
      add({});
      add({.power_of_two = true});
      break;
    case Format::kFp8Channel:
      add({.source = ScaleSource::kRow});
      add({.source = ScaleSource::kGiven});
      break;
    case Format::kFp8Tensor:
      for (const Element element : {Element::kE4M3, Element::kE5M2}) {
        add({.element = element, .source = ScaleSource::kCall});
        add({.element = element, .source = ScaleSource::kCall, .power_of_two = true});
        add({.element = element, .source = ScaleSource::kGiven});
      }
      break;
    case Format::kInt4:
      break;
  }
  return recipes;
}

std::vector<Format> ActivationFormats(Format weight_format) {
  if (weight_format == Format::kMxfp4) return {Format::kMxfp4, Format::kMxfp8};
  return {weight_format};
}

bool IsWeightOnly(Format format) { return static_cast<int>(format) >= kActivationFormatCount; }

bool HasOptions(const ActivationRequest& request) {
  return request.format || request.element || request.rule || request.source ||
         request.power_of_two || !request.input_scale.values.empty();
}

// `base` with the request's fields laid over it. Not yet known to be legal.
Activation Overlay(Activation base, const ActivationRequest& request) {
  Recipe& recipe = base.recipe;
  if (!request.input_scale.values.empty()) {
    base.input_scale = request.input_scale;
    recipe.source = ScaleSource::kGiven;
  } else if (request.power_of_two.value_or(false)) {
    recipe.source = DefaultRecipe(recipe.format).source;  // Only a measured scale is rounded.
  }
  recipe.element = request.element.value_or(recipe.element);
  recipe.rule = request.rule.value_or(recipe.rule);
  recipe.source = request.source.value_or(recipe.source);
  const bool given = recipe.source == ScaleSource::kGiven;
  recipe.power_of_two = request.power_of_two.value_or(recipe.power_of_two && !given);
  if (!given) base.input_scale = {};
  return base;
}

absl::Status CheckPairing(Format weight_format, const Recipe& recipe) {
  const std::vector<Recipe> legal = LegalRecipes(weight_format);
  if (std::ranges::find(legal, recipe) != legal.end()) return absl::OkStatus();
  const auto append = [](std::string* out, const Recipe& each) { out->append(ToString(each)); };
  return Invalid("activation: %s is not legal with a weight in %s; use one of %s%s",
                 ToString(recipe), NameOf(weight_format), absl::StrJoin(legal, ", ", append),
                 recipe.source == ScaleSource::kGiven ? " (\"given\" means an input_scale)" : "");
}

absl::StatusOr<Activation> Resolve(Format weight_format, const Activation& own,
                                   bool batch_invariant, const ActivationRequest& request) {
  if (request.none) {
    if (!HasOptions(request)) return Activation{};
    return Invalid(
        "activation: none quantizes nothing, so it takes no input_scale or other option");
  }
  if (IsWeightOnly(weight_format) && !HasOptions(request)) return Activation{};
  if (IsWeightOnly(weight_format) || IsWeightOnly(request.format.value_or(weight_format))) {
    return Invalid(
        "activation: int4 is weight-only, so X is never quantized to it or for it; use none");
  }
  if (request.source && *request.source != ScaleSource::kGiven &&
      !request.input_scale.values.empty()) {
    return Invalid("input_scale: cannot be given when the scale is measured per %s",
                   NameOf(*request.source));
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckGlobalScales("input_scale", request.input_scale));

  const Format format =
      request.format.value_or(own.recipe.quantizes ? own.recipe.format : weight_format);
  const bool inherits = own.recipe.quantizes && own.recipe.format == format;
  Activation activation = Overlay(inherits ? own : Activation{DefaultRecipe(format)}, request);
  BLOCKGEMM_RETURN_IF_ERROR(CheckPairing(weight_format, activation.recipe));
  if (activation.recipe.source == ScaleSource::kGiven && activation.input_scale.values.empty()) {
    return Invalid("input_scale: is missing, and activation %s needs one",
                   ToString(activation.recipe));
  }
  if (batch_invariant && activation.recipe.source == ScaleSource::kCall) {
    return Invalid(
        "activation: %s takes its scale from the whole call, which a batch_invariant weight "
        "refuses; give an input_scale, or use none",
        ToString(activation.recipe));
  }
  return activation;
}

// Sets `field` if `word` names one of its values and it is not set yet.
template <typename Enum>
bool TakeOption(std::string_view word, std::optional<Enum>& field) {
  const absl::StatusOr<Enum> value = Parse<Enum>("", word);
  if (!value.ok() || field) return false;
  field = *value;
  return true;
}

}  // namespace

absl::StatusOr<ActivationRequest> ParseActivation(std::string_view text) {
  ActivationRequest request{.none = text == "none"};
  if (text.empty() || request.none) return request;
  const std::vector<std::string> words = absl::StrSplit(std::string(text), ':');
  BLOCKGEMM_ASSIGN_OR_RETURN(request.format, Parse<Format>("activation (if not none)", words[0]));
  for (size_t i = 1; i < words.size(); ++i) {
    if (words[i] == "pow2") {
      request.power_of_two = true;
    } else if (!TakeOption(words[i], request.element) && !TakeOption(words[i], request.rule) &&
               !TakeOption(words[i], request.source)) {
      return Invalid(
          "activation: cannot use \"%.64s\"; a format takes at most one each of e4m3 or e5m2; "
          "even, floor or rceil; row, call or given; and pow2",
          words[i]);
    }
  }
  return request;
}

Recipe DefaultRecipe(Format format) { return LegalRecipes(format).front(); }

Recipe RecipeOfWeight(const WeightShape& shape) {
  Recipe recipe = DefaultRecipe(shape.format);
  recipe.element = shape.element;
  return recipe;
}

std::vector<Recipe> LegalRecipes(Format weight_format) {
  std::vector<Recipe> legal;
  for (const Format format : ActivationFormats(weight_format)) {
    for (const Recipe& recipe : RecipesOf(format)) legal.push_back(recipe);
  }
  legal.emplace_back();
  return legal;
}

absl::StatusOr<Activation> ResolveWeightActivation(const WeightShape& shape, bool batch_invariant,
                                                   const ActivationRequest& request) {
  const int64_t scales = std::ssize(request.input_scale.values);
  if (scales > 1 && scales != shape.l) {
    return Invalid("input_scale: has %d values; give one, or one for each of the %d matrices",
                   scales, shape.l);
  }
  return Resolve(shape.format, {}, batch_invariant, request);
}

absl::StatusOr<Activation> ResolveCallActivation(const WeightSpec& weight,
                                                 const ActivationRequest& request) {
  if (!request.none && !HasOptions(request)) return weight.activation;
  if (request.input_scale.values.size() > 1) {
    return Invalid("input_scale: has %d values; a call takes one",
                   request.input_scale.values.size());
  }
  return Resolve(weight.shape.format, weight.activation, weight.batch_invariant, request);
}

absl::StatusOr<Activation> ResolveQuantizedX(const WeightShape& weight, Format format,
                                             Element element, const GlobalScales& global_scale) {
  if (IsWeightOnly(weight.format)) {
    return Invalid("x.format: a weight in %s takes only a dense X", NameOf(weight.format));
  }
  const std::vector<Format> legal = ActivationFormats(weight.format);
  if (std::ranges::find(legal, format) == legal.end()) {
    const auto append = [](std::string* out, Format each) { out->append(NameOf(each)); };
    return Invalid("x.format: %s is not legal with a weight in %s; use %s", NameOf(format),
                   NameOf(weight.format), absl::StrJoin(legal, " or ", append));
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckElement("x.element", format, element));
  const size_t most = InfoOf(format).has_global_scale ? 1 : 0;
  if (global_scale.values.size() > most) {
    return Invalid("x.global_scale: has %d values; X in %s takes %s", global_scale.values.size(),
                   NameOf(format), most == 1 ? "one" : "none");
  }
  BLOCKGEMM_RETURN_IF_ERROR(CheckGlobalScales("x.global_scale", global_scale));

  Activation activation{DefaultRecipe(format)};
  activation.recipe.element = element;
  if (most == 1) {
    activation.recipe.source = ScaleSource::kGiven;
    activation.input_scale = global_scale.values.empty() ? GlobalScales{{1.0F}} : global_scale;
  }
  return activation;
}

absl::Status CheckElement(std::string_view field, Format format, Element element) {
  const bool takes_e5m2 = format == Format::kFp8Tensor;
  if (element == InfoOf(format).element || (takes_e5m2 && element == Element::kE5M2)) {
    return absl::OkStatus();
  }
  return Invalid("%s: %s is not an element type of %s; use %s%s", field, NameOf(element),
                 NameOf(format), NameOf(InfoOf(format).element), takes_e5m2 ? " or e5m2" : "");
}

absl::Status CheckGlobalScales(std::string_view field, const GlobalScales& scales) {
  for (size_t i = 0; i < scales.values.size(); ++i) {
    const float value = scales.values[i];
    if (value >= 0x1p-112F && value <= 0x1p118F) continue;
    return Invalid("%s[%d]: is %g; it must lie between 2^-112 and 2^118", field, i, value);
  }
  return absl::OkStatus();
}

}  // namespace blockgemm

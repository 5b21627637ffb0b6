// What a model's JSON files say that its tensors cannot: above all, how to quantize activations.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "client/checkpoint/pattern.h"

namespace blockgemm::checkpoint {

// How a quantized layer's activations are quantized. The default suits a file without a config.
struct Scheme {
  enum class Scaling : uint8_t {
    kStaticOrNone,  // By the layer's input scale; weight-only if it has none.
    kStatic,        // By the layer's input scale, which it must have.
    kDynamic,
    kUnsupported,  // `activation` then describes what the config asks for.
  };

  Scaling scaling = Scaling::kStaticOrNone;
  std::string activation;  // As ParseActivation reads it.

  static Scheme WeightOnly() { return {Scaling::kDynamic, "none"}; }
  bool operator==(const Scheme&) const = default;
};

struct Config {
  std::string model_type;
  std::vector<Pattern> ignored;  // Layers that the producer chose to leave dense.
  std::map<std::string, Scheme, std::less<>> scheme_by_name;  // Also for the layers under a name.
  std::vector<std::pair<Pattern, Scheme>> scheme_by_pattern;
  Scheme other_layers;

  const Scheme& SchemeOf(const std::string& layer) const;
};

// Adds what a config.json or an hf_quant_config.json says. Refuses methods such as AWQ and GPTQ.
absl::Status ParseConfig(std::string_view text, Config& config);

}  // namespace blockgemm::checkpoint

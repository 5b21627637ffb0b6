// Finds a checkpoint's quantization configs, and hands each to the producers that had a part in it.
#include <algorithm>
#include <array>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "client/checkpoint/producers/config.h"
#include "client/checkpoint/producers/producer.h"
#include "client/checkpoint/readers/mapped_file.h"

namespace blockgemm::checkpoint {
namespace {

constexpr auto kLanguageModelKeys = std::to_array<std::string_view>(
    {"text_config", "llm_config", "language_config", "thinker_config"});
constexpr auto kQuantizationKeys =
    std::to_array<std::string_view>({"quantization_config", "compression_config", "quantization"});
constexpr auto kIgnoreKeys = std::to_array<std::string_view>(
    {"ignore", "exclude", "exclude_modules", "ignored_layers", "modules_to_not_convert"});
// A header holds whatever its writer likes. These words show an entry that concerns us.
constexpr auto kQuantizationWords = std::to_array<std::string_view>(
    {"quant", "swizzl", "shuffl", "rotat", "hadamard", "scale", "layout", "pack", "transpos"});

// Takes from a method that nobody describes what means the same everywhere, and asks for Q.
void ReadUnfamiliar(const Settings& quantization, Config& config) {
  const std::string method = quantization["quant_method"].Text();
  Scheme scheme{.block = ReadBlock(quantization["weight_block_size"]),
                .q = Q::Unknown(absl::StrFormat(
                    "quant_method is %s, so load cannot tell how its activations are quantized",
                    method.empty() ? "missing" : method + ", which is unfamiliar"))};
  // Tensors cannot tell 4-bit integers from FP4.
  for (const char* key : {"data_type", "dtype", "weight_dtype", "fmt", "format", "mode"}) {
    const std::string type = quantization[key].Word();
    const auto names = [&](const char* word) { return absl::StrContains(type, word); };
    if (!type.empty() &&
        std::ranges::none_of(std::array{"fp", "float", "e2m1", "e4m3", "e5m2"}, names)) {
      scheme.foreign = type;
    }
  }
  quantization.Harmless({"bits", "num_bits", "group_size", "block_size", "sym", "symmetric",
                         "activation_scheme", "scale_fmt", "version"});
  config.AssignDefault(scheme);
}

void ReadQuantization(const Settings& quantization, Config& config) {
  for (const std::string_view key : kIgnoreKeys) {
    for (const Settings& item : quantization[key].Items()) config.Ignore(item, item.Text());
  }
  const std::string method = MethodOf(quantization);
  const auto by_method = [&](const Producer& producer) {
    return std::ranges::find(producer.methods, method) != producer.methods.end();
  };
  const auto by_keys = [&](const Producer& producer) {
    return std::ranges::any_of(producer.own_keys, [&](auto key) { return quantization.Has(key); });
  };
  if (std::ranges::none_of(Producers(), by_method) &&
      (!method.empty() || std::ranges::none_of(Producers(), by_keys))) {
    ReadUnfamiliar(quantization, config);
    return;
  }
  for (const Producer& producer : Producers()) {
    if (by_method(producer) || by_keys(producer)) producer.read_config(quantization, config);
  }
}

absl::Status Check(const Settings& settings, const PatternSet& harmless) {
  return settings.Check(
      [&](const std::string& path) { return harmless.AnyMatches(path).value_or(false); });
}

// A size that is not one number, such as a list by layer, is no evidence.
void ReadArchitecture(const Settings& model, Architecture& architecture) {
  if (model.Has("model_type")) architecture.model_types.push_back(model["model_type"].Word());
  architecture.hidden_size =
      model["moe_latent_size"].Number(model["hidden_size"].Number(architecture.hidden_size));
  const bool has_towers = std::ranges::any_of(model.Keys(), [&](const std::string& key) {
    return key.ends_with("_config") && key != "quantization_config" && model.Has(key);
  });
  if (architecture.model_types.size() == 1 && !has_towers) {
    architecture.intermediate_size = model["intermediate_size"].Number();
  }
  architecture.experts = model["ffn_config"]["moe_num_experts"].Number(
      model["moe_num_experts"].Number(architecture.experts));
}

// `speaks_for_model` is false for a tower, such as the vision model, whose sizes are its own.
absl::Status ReadModel(const Settings& model, bool speaks_for_model, const PatternSet& harmless,
                       Config& config) {
  if (speaks_for_model) ReadArchitecture(model, config.architecture);
  for (const std::string_view key : kQuantizationKeys) {
    const Settings quantization = model[key];
    if (quantization.empty()) continue;
    ReadQuantization(quantization, config);
    BLOCKGEMM_RETURN_IF_ERROR(Check(quantization, harmless));
  }
  for (const Settings& part : model.Items()) {
    const std::string key = part.key();
    if (!part.is_object() || !key.ends_with("_config") ||
        std::ranges::count(kQuantizationKeys, key) > 0)
      continue;
    const bool is_language_model =
        speaks_for_model && std::ranges::count(kLanguageModelKeys, key) > 0;
    BLOCKGEMM_RETURN_IF_ERROR(ReadModel(part, is_language_model, harmless, config));
  }
  return absl::OkStatus();
}

// A file that is named for quantization is about nothing else, so all of its keys count.
absl::Status ReadFile(std::string_view name, std::string_view text, const PatternSet& harmless,
                      Config& config) {
  BLOCKGEMM_ASSIGN_OR_RETURN(SettingsNode tree, ParseSettings(text));
  const Settings root(&tree);
  if (name.find("quant") == std::string_view::npos) return ReadModel(root, true, harmless, config);
  root.Harmless({"producer"});
  if (const Settings quantization = root.Has("quantization") ? root["quantization"] : root;
      !quantization.empty()) {
    ReadQuantization(quantization, config);
  }
  return Check(root, harmless);
}

absl::Status ReadHeader(const Checkpoint& checkpoint, const PatternSet& harmless, Config& config) {
  SettingsNode tree{.kind = SettingsNode::Kind::kObject};
  for (const auto& [key, text] : checkpoint.metadata) {
    SettingsNode entry{.kind = SettingsNode::Kind::kValue, .text = text};
    if (text.starts_with('{')) entry = ParseSettings(text).value_or(std::move(entry));
    entry.key = key;
    const std::string said = absl::AsciiStrToLower(key + (key.ends_with("format") ? text : ""));
    if (std::ranges::none_of(kQuantizationWords,
                             [&](auto word) { return said.find(word) != std::string::npos; })) {
      entry.use = SettingsNode::Use::kHarmless;
    }
    tree.children.push_back(std::move(entry));
  }
  const Settings header(&tree);
  config.BeginFile("the file's header");
  if (header.Has("quantization_config")) ReadQuantization(header["quantization_config"], config);
  for (const Producer& producer : Producers()) {
    if (producer.container == checkpoint.container && producer.read_header != nullptr) {
      producer.read_header(header, config);
    }
  }
  // Trainers record their own settings in the headers of dense files.
  const bool has_codes = std::ranges::any_of(checkpoint.tensors, [](const auto& named) {
    const TensorView& tensor = named.second;
    return (SizeOf(tensor.type) == 1 || tensor.type == Scalar::kI32) && tensor.rank() >= 2;
  });
  return has_codes ? InFile("in the file's header", Check(header, harmless)) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Config> ReadConfig(const Checkpoint& checkpoint, const PatternSet& harmless) {
  Config config;
  std::vector<std::string_view> names = {"config.json"};
  for (const Producer& producer : Producers()) {
    if (!producer.config_file.empty()) names.push_back(producer.config_file);
  }
  for (const std::string_view name : names) {
    const std::filesystem::path path = checkpoint.folder / name;
    if (checkpoint.container != Container::kSafetensors || !IsThere(path)) continue;
    BLOCKGEMM_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
    config.BeginFile(std::string(name));
    BLOCKGEMM_RETURN_IF_ERROR(InFile(path, ReadFile(name, file.bytes(), harmless, config)));
  }
  BLOCKGEMM_RETURN_IF_ERROR(ReadHeader(checkpoint, harmless, config));
  return config;
}

}  // namespace blockgemm::checkpoint

// Intel's AutoRound. It also writes compressed-tensors', DeepSeek's, GPTQ's and AWQ's layouts, with
// keys of its own.
#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/checkpoint/producers/producer.h"

namespace blockgemm::checkpoint {
namespace {

// A layer's entry in extra_config holds only what differs from the model's.
class Fields {
 public:
  Fields(Settings layer, Settings model) : layer_(layer), model_(model) {}
  Settings operator[](const char* key) const { return layer_.Has(key) ? layer_[key] : model_[key]; }

 private:
  Settings layer_;
  Settings model_;
};

Q QOf(const Fields& fields, int64_t weight_bits) {
  const int64_t bits = fields["act_bits"].Number(16);
  if (bits >= 16) return Q::None();
  const std::string type = fields["act_data_type"].Word();
  const int64_t group_size = fields["act_group_size"].Number(type.starts_with("mx") ? 32 : 0);
  const bool ours = (bits == 4 || bits == 8) && fields["act_sym"].Flag(true);
  if (ours && type.starts_with("mx_fp") && !absl::StrContains(type, "e5m2") && group_size == 32) {
    return Q::Dynamic(
        absl::StrFormat("mxfp%d:%s", bits, type.ends_with("rceil") ? "rceil" : "floor"));
  }
  if (ours && bits == 4 && weight_bits == 4) {
    if (type == "nv_fp4_with_static_gs") return Q::Static();
    if (type == "nv_fp" || type == "nv_fp4") return Q::Dynamic("nvfp4:call");
  }
  if (ours && bits == 8 && weight_bits == 8 &&
      fields["act_data_type"].IsOneOf({"fp", "fp8", "fp8_sym", "fp8_e4m3"})) {
    const bool dynamic = fields["act_dynamic"].Flag(true);
    if (group_size == 0) return dynamic ? Q::Dynamic("fp8_tensor") : Q::Static();
    if (group_size == -1 && dynamic) return Q::Dynamic("fp8_channel");
    if (group_size == 128 && dynamic) return Q::Dynamic("fp8_block");
  }
  return Q::Lacking(absl::StrFormat("%d-bit %s in groups of %d", bits, type, group_size));
}

// Older configs name the packing as a back end. Its own is GPTQ's, with zero points as they are.
Scheme Int4SchemeOf(const Fields& fields) {
  const std::string name =
      fields[fields["packing_format"].empty() ? "backend" : "packing_format"].Word();
  const auto names = [&](const char* word) { return absl::StrContains(name, word); };
  if (!names("auto_round") && !names("gptq") && !names("awq")) {
    return Scheme::Foreign("AutoRound's int4 with no known packing_format");
  }
  return Scheme::Int4(
      {.packing = names("awq") ? Int4Scheme::Packing::kAwq : Int4Scheme::Packing::kGptq,
       .zero_points_less_one = names("gptq") && !names("gptqmodel"),
       .group_size = fields["group_size"].Number(128),
       .symmetric = fields["sym"].Flag(true)},
      QOf(fields, 4));
}

Scheme SchemeOf(const Fields& fields) {
  const int64_t bits = fields["bits"].Number();
  const std::string type = fields["data_type"].empty() ? "int" : fields["data_type"].Word();
  if (bits == 4 && (type == "int" || type == "int_sym" || type == "int_asym"))
    return Int4SchemeOf(fields);
  const bool is_float =
      type.starts_with("fp") || type.starts_with("mx_fp") || type.starts_with("nv_fp");
  if (!is_float || absl::StrContains(type, "e5m3") || (bits != 4 && bits != 8)) {
    return Scheme::Foreign(absl::StrFormat("AutoRound's %d-bit %s", bits, type));
  }
  const Settings group = fields["group_size"];
  if (group.is_list()) return {bits, ReadBlock(group), QOf(fields, bits)};
  const int64_t size = group.Number();
  return {.bits = bits,
          .block = size == 0 ? kPerTensor : Block{1, size < 0 ? 0 : size},
          .q = QOf(fields, bits),
          .global_scale_kind = ScaleKind::kDivisor};
}

void PassOverScheme(const Settings& scheme) {
  scheme.Harmless({"bits", "data_type", "group_size", "sym", "super_bits", "super_group_size",
                   "act_bits", "act_data_type", "act_group_size", "act_sym", "act_dynamic",
                   "scale_dtype"});
  if (scheme.Has("rotation_config")) scheme["rotation_config"].Refuse(std::string(kRotatesInput));
}

void ReadSpinQuant(const Settings& spin) {
  if (spin["r4"].Flag() || (spin["r1"].Flag() && spin["online_r1_rotation"].Flag())) {
    spin.Refuse(std::string(kRotatesInput));
  }
  spin.Harmless({"r1", "r2", "r3", "online_r1_rotation", "rotation_size", "random_r1", "random_r2",
                 "random_r3", "random_r4", "trainable_rotation", "head_dim", "hidden_size",
                 "intermediate_size"});
}

void ReadAutoRound(const Settings& quantization, Config& config) {
  const bool own_layout = MethodOf(quantization).ends_with("auto-round");
  if (own_layout) config.AssignDefault(SchemeOf(Fields(quantization, quantization)));
  for (const Settings& layer : quantization["extra_config"].Items()) {
    const Fields fields(layer, quantization);
    const bool is_regex = layer.key().find_first_of("*^$\\") != std::string::npos;
    const std::string pattern = (is_regex ? "re:" : "") + layer.key();
    if (fields["bits"].Number() >= 16) {
      config.Ignore(layer, pattern);
    } else if (own_layout) {
      config.Assign(layer, pattern, SchemeOf(fields));
    }
    PassOverScheme(layer);
  }
  PassOverScheme(quantization);
  ReadSpinQuant(quantization["spinquant_config"]);
  quantization.Harmless({"packing_format", "backend", "fmt", "activation_scheme",
                         "weight_block_size", "provider", "autoround_version",
                         "block_name_to_quantize", "to_quant_block_names"});
  // How it was tuned, and how attention is quantized.
  quantization.Harmless(
      {"amp", "batch_size", "dataset", "enable_minmax_tuning", "enable_norm_bias_tuning",
       "enable_quanted_input", "gradient_accumulate_steps", "iters", "low_gpu_mem_usage", "lr",
       "minmax_lr", "nsamples", "seqlen", "attention_input_activations", "static_attention_dtype",
       "static_attention_granularity", "static_kv_dtype", "static_kv_granularity"});
}

}  // namespace

Producer AutoRound() {
  return {
      .methods = {"auto-round", "intel/auto-round"},
      .own_keys = {"autoround_version", "provider"},
      .config_file = "quantization_config.json",
      .tensors = {{"weight_packed", Role::kValues},
                  {"weight_scale", Role::kScales},
                  {"weight_global_scale", Role::kGlobalDivisor},
                  {"weight_zp", Role::kZeroPoint},
                  {"input_scale", Role::kInputScale},
                  {"input_global_scale", Role::kInputDivisor}},
      .signs = {{"hadamard_matrix", kRotatesInput}},
      .read_config = ReadAutoRound,
  };
}

}  // namespace blockgemm::checkpoint

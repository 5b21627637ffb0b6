// compressed-tensors, which llm-compressor writes. Its global scales divide.
#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/checkpoint/producers/producer.h"

namespace blockgemm::checkpoint {
namespace {

// The library's QuantizationArgs, with its defaults.
struct Arguments {
  std::string type;
  int64_t bits = 0;
  std::string strategy;
  int64_t group_size = 0;
  std::optional<Block> block;
  bool symmetric = true;
  bool dynamic = false;  // Wholly. "local" keeps a calibrated global scale.

  std::string Name() const {
    return absl::StrFormat("%s%s%d by %s%s", symmetric ? "" : "asymmetric ", type, bits, strategy,
                           group_size > 0 ? absl::StrFormat(" of %d", group_size) : "");
  }
};

Arguments ReadArguments(const Settings& operand) {
  Arguments read{.type = operand.Has("type") ? operand["type"].Word() : "int",
                 .bits = operand["num_bits"].Number(8),
                 .strategy = operand["strategy"].Word(),
                 .group_size = operand["group_size"].Number(),
                 .block = ReadBlock(operand["block_structure"]),
                 .symmetric = operand["symmetric"].Flag(true),
                 .dynamic = operand["dynamic"].Word() == "true"};
  if (read.strategy.empty() && read.group_size > 0) read.strategy = "group";
  if (read.strategy.empty()) read.strategy = read.group_size < 0 ? "channel" : "tensor";
  operand["dynamic"].Expect({"true", "false", "local"});
  // The orders that outlast calibration leave a weight_g_idx, which is refused.
  operand.Harmless({"actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"});
  return read;
}

Q ReadQ(const Settings& input, int64_t weight_bits) {
  if (input.empty()) return Q::None();
  const Arguments x = ReadArguments(input);
  if (x.type != "float" || !x.symmetric) return Q::Lacking(x.Name());
  const bool grouped = x.strategy == "group" || x.strategy == "tensor_group";
  const bool is_nvfp4 = x.bits == 4 && grouped && x.group_size == 16;
  const bool is_fp8_tensor = x.bits == 8 && x.strategy == "tensor";
  if (!x.dynamic) {
    const bool like_weights = weight_bits == 0 || weight_bits == x.bits;
    return (is_nvfp4 || is_fp8_tensor) && like_weights ? Q::Static()
                                                       : Q::Lacking("static " + x.Name());
  }
  if (is_nvfp4) return Q::Dynamic("nvfp4");
  if (is_fp8_tensor) return Q::Dynamic("fp8_tensor");
  if (x.bits == 4 && grouped && x.group_size == 32) return Q::Dynamic("mxfp4:even");
  if (x.bits == 8 && grouped && x.group_size == 32) return Q::Dynamic("mxfp8:even");
  if (x.bits == 8 && grouped && x.group_size == 128) return Q::Dynamic("fp8_block");
  if (x.bits == 8 && x.strategy == "token") return Q::Dynamic("fp8_channel");
  return Q::Lacking(x.Name());
}

Scheme SchemeOf(const Arguments& w) {
  if (w.type == "int" && w.bits == 4 && (w.strategy == "group" || w.strategy == "channel")) {
    return Scheme::Int4(
        {.group_size = w.strategy == "group" ? w.group_size : ScaleGroups::kWholeRow,
         .symmetric = w.symmetric},
        Q::None());
  }
  if (w.type != "float" || (w.bits != 4 && w.bits != 8)) return Scheme::Foreign(w.Name());
  Scheme scheme{.bits = w.bits, .block = w.block};
  if (w.strategy == "tensor") scheme.block = kPerTensor;
  if (w.strategy == "channel") scheme.block = kPerChannel;
  if (w.strategy.ends_with("group") && w.group_size > 0) scheme.block = Block{1, w.group_size};
  return scheme;
}

Scheme ReadGroup(const Settings& group, Config& config) {
  Scheme scheme = group.Has("weights") ? SchemeOf(ReadArguments(group["weights"])) : Scheme{};
  if (!scheme.foreign.empty()) {
    group.Harmless();
    return scheme;
  }
  scheme.global_scale_kind = ScaleKind::kDivisor;
  scheme.q = ReadQ(group["input_activations"], scheme.bits);
  if (group.Has("output_activations")) config.Note("output_activations: Y is not quantized");
  group.Harmless({"output_activations"});
  return scheme;
}

// Any other packing, such as marlin-24, rearranges tensors that keep their names.
void CheckFormat(const Settings& format) {
  format.Expect({"dense", "fakequant", "mixed-precision", "naive-quantized", "float-quantized",
                 "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized",
                 "mxfp8-quantized", "int-quantized", "pack-quantized"});
}

void ReadTransforms(const Settings& transforms, Config& config) {
  for (const Settings& group : transforms["config_groups"].Items()) {
    group.Harmless({"type", "randomize", "requires_grad", "head_dim", "precision"});
    for (const Settings& step : group["apply"].Items()) {
      step.Harmless({"targets", "inverse", "ignore"});
      const Settings location = step["location"];
      if (location.IsOneOf({"q_attn", "k_cache"})) {
        config.Note(
            "the rotation of queries and keys inside attention, which is the engine's work");
      } else if (!location.IsOneOf({"weight_input", "weight_output"})) {
        step.Refuse(
            "shows a rotation of a layer's input or output at run time, which the server "
            "does not apply; export the model with its rotations folded into the weights");
      }
    }
  }
}

void ReadCompressedTensors(const Settings& quantization, Config& config) {
  struct Target {
    std::string pattern;
    Settings place;
    Scheme scheme;
  };
  std::vector<Target> targets;
  for (const Settings& group : quantization["config_groups"].Items()) {
    const Scheme scheme = ReadGroup(group, config);
    if (scheme.foreign.empty()) CheckFormat(group["format"]);
    if (!group.Has("targets")) group.Refuse("has no targets");
    for (const Settings& target : group["targets"].Items()) {
      targets.push_back({target.Text(), target, scheme});
    }
  }
  // The library tries its patterns in alphabetical order. Of classes, a file shows only Linear.
  std::ranges::stable_sort(targets, {}, &Target::pattern);
  for (const auto& [pattern, place, scheme] : targets) {
    if (pattern == "Linear") {
      config.AssignDefault(scheme);
    } else {
      config.Assign(place, pattern, scheme);
    }
  }
  CheckFormat(quantization["format"]);
  ReadTransforms(quantization["transform_config"], config);
  // Zeros that are stored like any other value need nothing of us.
  const Settings sparsity = quantization["sparsity_config"];
  sparsity["format"].Expect({"dense"});
  sparsity.Harmless(
      {"targets", "ignore", "global_sparsity", "sparsity_structure", "registry_requires_subclass"});
  quantization.Harmless({"version", "quantization_status", "global_compression_ratio",
                         "kv_cache_scheme", "run_compressed", "dequantize"});
}

}  // namespace

Producer CompressedTensors() {
  return {
      .methods = {"compressed-tensors"},
      .tensors = {{"weight_packed", Role::kValues},
                  {"weight_scale", Role::kScales},
                  {"weight_global_scale", Role::kGlobalDivisor},
                  {"weight_zero_point", Role::kZeroPoint},
                  {"weight_shape", Role::kShape},
                  {"input_scale", Role::kInputScale},
                  {"input_global_scale", Role::kInputDivisor},
                  {"input_zero_point", Role::kZeroPoint},
                  {"output_scale", Role::kHarmless},
                  {"output_zero_point", Role::kHarmless}},
      .signs = {{".weight_g_idx",
                 "shows GPTQ's reordered groups, which load does not follow; "
                 "quantize the model with actorder=\"weight\""},
                {".bitmask", "shows sparse compression; save the model without it"}},
      .read_config = ReadCompressedTensors,
  };
}

}  // namespace blockgemm::checkpoint

// GPTQ and AWQ, as AutoGPTQ, AutoAWQ, GPTQModel and transformers write them. They share their
// tensors' names and most of their keys, and differ in how they pack.
#include <string>

#include "absl/strings/str_format.h"
#include "client/checkpoint/producers/producer.h"

namespace blockgemm::checkpoint {
namespace {

// `layer` holds only what differs from the model's.
Scheme SchemeOf(const Settings& layer, const Settings& model, Int4Scheme int4) {
  const auto field = [&](const char* key) { return layer.Has(key) ? layer[key] : model[key]; };
  const bool is_awq = int4.packing == Int4Scheme::Packing::kAwq;
  if (const int64_t bits = field("bits").Number(4); bits != 4) {
    return Scheme::Foreign(absl::StrFormat("%d-bit %s", bits, is_awq ? "AWQ" : "GPTQ"));
  }
  int4.group_size = field("group_size").Number(128);
  int4.symmetric = is_awq ? !field("zero_point").Flag(true) : field("sym").Flag(true);
  return Scheme::Int4(int4,
                      model.Has("activation") ? Q::Lacking("GPTQModel's W4A8 or W4A4") : Q::None());
}

// Three generations of keys name the packing, and any other packing keeps the tensors' names.
Int4Scheme PackingOf(const Settings& quantization) {
  const bool is_awq = MethodOf(quantization) == "awq";
  bool is_second_format = false;
  for (const char* key : {"format", "checkpoint_format"}) {
    if (is_awq) {
      quantization[key].Expect({"gemm"});
    } else {
      quantization[key].Expect({"gptq", "gptq_v2"});
      is_second_format |= quantization[key].IsOneOf({"gptq_v2"});
    }
  }
  quantization["version"].Expect({"gemm"});
  quantization["is_marlin_format"].Expect({"false"});
  quantization["pack_dtype"].Expect({"int32"});
  if (quantization["backend"].IsOneOf({"llm-awq"})) {
    quantization["backend"].Refuse("packs in an order of its own; save the model with AutoAWQ");
  }
  if (is_awq) return {.packing = Int4Scheme::Packing::kAwq};
  return {.packing = Int4Scheme::Packing::kGptq, .zero_points_less_one = !is_second_format};
}

void ReadGptqOrAwq(const Settings& quantization, Config& config) {
  const std::string method = MethodOf(quantization);
  if (!method.empty() && method != "gptq" && method != "awq") return;
  const Int4Scheme packing = PackingOf(quantization);
  config.AssignDefault(SchemeOf(quantization, quantization, packing));
  for (const Settings& layer : quantization["dynamic"].Items()) {
    const std::string key = layer.key();
    if (key.starts_with("-:")) {
      config.Ignore(layer, "re:" + key.substr(2));
    } else {
      config.Assign(layer, "re:" + key.substr(key.starts_with("+:") ? 2 : 0),
                    SchemeOf(layer, quantization, packing));
    }
    layer.Harmless();
  }
  for (const Settings& quantizer : quantization["meta"]["quantizer"].Items()) {
    config.zero_points_may_borrow |= quantizer.Word().starts_with("gptqmodel");
  }
  if (quantization.Has("rotation")) quantization["rotation"].Refuse(std::string(kRotatesInput));
  // Whether desc_act has left groups out of order shows in g_idx.
  quantization.Harmless({"method", "meta", "bits", "group_size", "sym", "zero_point", "desc_act",
                         "activation", "lm_head", "modules_in_block_to_quantize",
                         "block_name_to_quantize", "module_name_preceding_first_block"});
  // How it was calibrated, and which kernels were to run it.
  quantization.Harmless({"act_group_aware",    "batch_size",       "cache_block_outputs",
                         "damp_percent",       "dataset",          "model_file_base_name",
                         "model_name_or_path", "model_seqlen",     "pad_token_id",
                         "static_groups",      "tokenizer",        "true_sequential",
                         "disable_exllama",    "do_fuse",          "exllama_config",
                         "fuse_max_seq_len",   "max_input_length", "modules_to_fuse",
                         "use_cuda_fp16",      "use_exllama"});
}

}  // namespace

Producer GptqAwq() {
  return {
      .methods = {"gptq", "awq"},
      .own_keys = {"desc_act"},
      .config_file = "quantize_config.json",
      .tensors = {{"qweight", Role::kValues},
                  {"scales", Role::kScales, true},
                  {"qzeros", Role::kZeroPoint},
                  {"g_idx", Role::kGroupIndex}},
      .read_config = ReadGptqOrAwq,
  };
}

}  // namespace blockgemm::checkpoint

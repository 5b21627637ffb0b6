"""Small random models, saved as each producer would, and the same in transformers."""

import json
import re

import numpy as np
import oracle
import torch
import transformers
import vllm
from checkpoints import int4_tensors, write_model

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 128,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES = {
    "llama": {"attention_bias": True},
    "qwen3_moe": MOE | {"norm_topk_prob": True},
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 128},
    # Three MXFP4 blocks, so that two ranks have unequal shares.
    "gpt_oss": {
        "intermediate_size": 96,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
    },
}
PROMPTS = [list(range(3, 14)), [200, 17, 99, 4, 31]]
NEW_TOKENS = 6


def compressed(weights, inputs, format):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
    }


FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
# Each scheme's format, its config, and a layer's tensors.
SCHEMES = {
    "fp8_block": (
        "fp8_block",
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        lambda q: {"weight": q.data, "weight_scale_inv": q.scales},
    ),
    "fp8_static": (
        "fp8_tensor",
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda q: {
            "weight": q.data,
            "weight_scale": q.global_scale,
            "input_scale": np.float32(1 / 16),
        },
    ),
    "fp8_dynamic": (
        "fp8_tensor",
        {"quant_method": "fp8", "activation_scheme": "dynamic"},
        lambda q: {"weight": q.data, "weight_scale": q.global_scale},
    ),
    "compressed_fp8_weight_only": (
        "fp8_channel",
        compressed(FP8 | {"strategy": "channel"}, None, "float-quantized"),
        lambda q: {"weight": q.data, "weight_scale": q.scales},
    ),
    "compressed_nvfp4": (
        "nvfp4",
        compressed(NVFP4, NVFP4 | {"dynamic": "local"}, "nvfp4-pack-quantized"),
        lambda q: {
            "weight_packed": q.data,
            "weight_scale": q.scales,
            "weight_global_scale": np.float32([q.global_scale]),
            "input_global_scale": np.float32([100]),
        },
    ),
    "compressed_mxfp4": (
        "mxfp4",
        compressed(MXFP4, None, "mxfp4-pack-quantized"),
        lambda q: {"weight_packed": q.data, "weight_scale": q.scales},
    ),
    "modelopt_nvfp4": (
        "nvfp4",
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        lambda q: {
            "weight": q.data,
            "weight_scale": q.scales,
            "weight_scale_2": 1 / q.global_scale,
            "input_scale": np.float32(0.01),
        },
    ),
    "compressed_int4": (
        "int4",
        compressed(INT4, None, "pack-quantized"),
        lambda q: int4_tensors(q, "compressed"),
    ),
    "compressed_asymmetric_int4": (
        "asymmetric_int4",
        compressed(INT4 | {"symmetric": False}, None, "pack-quantized"),
        lambda q: int4_tensors(q, "compressed"),
    ),
    "gptq": (
        "int4",
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False},
        lambda q: int4_tensors(q, "gptq"),
    ),
    "awq": (
        "asymmetric_int4",
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True},
        lambda q: int4_tensors(q, "awq"),
    ),
}


def random_model(family, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.3)
        parameter.copy_(parameter.bfloat16())
    return model


def matrices(model):
    """The checkpoint's tensors, as views of the model's. Checkpoints keep experts apart."""
    for name, tensor in model.state_dict().items():
        stem, _, role = name.rpartition(".")
        if tensor.ndim < 3 or model.config.model_type == "gpt_oss":
            yield name, tensor
            continue
        for expert, stacked in enumerate(tensor):
            parts = ["down_proj"] if role == "down_proj" else ["gate_proj", "up_proj"]
            for part, matrix in zip(parts, stacked.chunk(len(parts)), strict=True):
                yield f"{stem}.{expert}.{part}.weight", matrix


def quantize(matrix, format):
    """Rounds `matrix` in place."""
    if format.endswith("int4"):
        quantized = oracle.quantize_int4(matrix.numpy(), 64, zero_points=format != "int4")
    else:
        quantized = oracle.quantize(matrix.numpy(), format, weight=True)
    matrix.copy_(torch.from_numpy(quantized.values))
    if "fp8" in format:
        quantized.data = quantized.data.view(oracle.E4M3)
    return quantized


def is_projection(name):
    return name.endswith("_proj.weight")


def save(model, folder, tensors, quantization=None):
    config = json.loads(model.config.to_json_string(use_diff=False))
    config |= {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    if quantization:
        config["quantization_config"] = quantization
    write_model(folder, tensors, config)
    return model


def as_saved(tensor):
    return tensor.numpy().astype(oracle.BF16)


def write_dense(folder, family, format, seed=0):
    """Returns the model with the values that the server's quantization gives."""
    model = random_model(family, seed)
    save(model, folder, {name: as_saved(tensor) for name, tensor in matrices(model)})
    for name, tensor in matrices(model):
        if is_projection(name):
            quantize(tensor, format)
    return model


def write_quantized(folder, family, scheme, seed=0):
    model, tensors = random_model(family, seed), {}
    format, config, roles = SCHEMES[scheme]
    for name, tensor in matrices(model):
        if not is_projection(name):
            tensors[name] = as_saved(tensor)
            continue
        if re.search("(k|up)_proj", name):
            tensor /= 2  # Fused parts then have very different scales.
        for role, value in roles(quantize(tensor, format)).items():
            tensors[name.removesuffix("weight") + role] = value
    dense = ["lm_head", *(name for name, _ in model.named_modules() if name.endswith(".gate"))]
    key = {"fp8": "ignored_layers", "awq": "modules_to_not_convert"}.get(
        config["quant_method"], "ignore"
    )
    return save(model, folder, tensors, config | {key: dense})


def write_gpt_oss(folder):
    model, tensors = random_model("gpt_oss"), {}
    for name, tensor in matrices(model):
        if tensor.ndim < 3:
            tensors[name] = as_saved(tensor)
            continue
        experts = [quantize(matrix.T, "mxfp4") for matrix in tensor]
        scales = np.stack([each.scales.view(np.uint8) for each in experts])
        tensors[f"{name}_scales"] = scales
        tensors[f"{name}_blocks"] = np.stack([e.data for e in experts]).reshape(*scales.shape, 16)
    return save(model, folder, tensors, {"quant_method": "mxfp4"})


def generate(llm, **options):
    """For each prompt, its tokens with the new ones, and each step's log-probabilities."""
    greedy = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=-1
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    return [
        (
            [*output.prompt_token_ids, *output.outputs[0].token_ids],
            [
                [step[token].logprob for token in sorted(step)]
                for step in output.outputs[0].logprobs
            ],
        )
        for output in llm.generate(prompts, greedy, use_tqdm=False, **options)
    ]


def distance(generated, model):
    """The mean difference from the model's log-probabilities. Unrelated models are 1 apart."""
    differences = [
        model(torch.tensor([tokens[:-1]])).logits[0, -NEW_TOKENS:].log_softmax(-1)
        - torch.tensor(logprobs)
        for tokens, logprobs in generated
    ]
    return torch.cat(differences).abs().mean().item()

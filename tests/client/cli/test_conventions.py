"""Each producer's checkpoints decode to the right values and get the right Q."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from checkpoints import gguf_blocks, write_gguf, write_model
from oracle import BF16, E4M3, F32, arrange, assert_holds, bias_of, normal, quantize

from blockgemm import Divisor, Multiplier

E8M0 = ml_dtypes.float8_e8m0fnu
W = normal(144, 192)
BIAS = normal(144, dtype=BF16)
MXFP4, MXFP8 = quantize(W, "mxfp4"), quantize(W, "mxfp8")
NVFP4 = quantize(W, "nvfp4", divisor=256)
TENSOR = quantize(W, "fp8_tensor", multiplier=2**-6)
CHANNEL, BLOCK = quantize(W, "fp8_channel"), quantize(W, "fp8_block", weight=True)
POW2 = quantize(W, "fp8_block:pow2", weight=True)

MODELOPT_NVFP4 = {"weight": NVFP4.data, "weight_scale": NVFP4.scales, "weight_scale_2": F32(2**-8)}
CT_NVFP4 = {
    "weight_packed": NVFP4.data,
    "weight_scale": NVFP4.scales,
    "weight_global_scale": F32([256]),
}
QUARK_MXFP4 = {"weight": MXFP4.data, "weight_scale": MXFP4.scales}
DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def fp8(q, role="weight_scale", scales=None):
    return {"weight": q.data.view(E4M3), role: q.scales if scales is None else scales}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def compressed(bits=None, strategy=None, group=None, dynamic=True, targets=("Linear",)):
    inputs = {"type": "float", "num_bits": bits, "strategy": strategy}
    inputs |= {"group_size": group, "dynamic": dynamic}
    group = {"targets": targets, "input_activations": inputs if bits else None}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def quark(inputs):
    return {"quant_method": "quark", "global_quant_config": {"input_tensors": inputs}}


QUARK_FP4 = {
    "dtype": "fp4",
    "group_size": 32,
    "is_dynamic": True,
    "scale_calculation_mode": "floor",
}
QUARK_NVFP4 = [
    {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "is_dynamic": True},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False, "is_scale_quant": True},
]
STATIC = {"input_scale": F32(0.5)}


def auto_round(**more):
    return {"quant_method": "auto-round", "data_type": "mx_fp", "bits": 8, "group_size": 32, **more}


def torchao(recipe, **fields):
    return {
        "quant_method": "torchao",
        "quant_type": {"default": {"_type": recipe, "_data": fields}},
    }


def square_blocks(size):
    """MXFP8's codes under made-up scales, one for each `size` x `size` of them."""
    scales = np.exp2(np.round(normal(-(-144 // size), -(-192 // size)) * 3))
    values = MXFP8.data.view(E4M3).astype(F32) * scales.repeat(size, 0).repeat(size, 1)[:144, :192]
    return replace(MXFP8, scales=scales, values=values)


BY_32, BY_64 = square_blocks(32), square_blocks(64)

# The tensors of a layer, the config, and then the values, format and Q that they must give.
CASES = {
    "quark": (QUARK_MXFP4, quark(QUARK_FP4), MXFP4, "mxfp4", "mxfp4:floor"),
    "quark weight-only": (QUARK_MXFP4, quark(None), MXFP4, "mxfp4", "none"),
    "quark by layer": (
        QUARK_MXFP4,
        quark(QUARK_FP4) | {"layer_quant_config": {"*up_proj": {}}},
        MXFP4,
        "mxfp4",
        "none",
    ),
    "modelopt nvfp4": (MODELOPT_NVFP4 | STATIC, modelopt("NVFP4"), NVFP4, "nvfp4", Multiplier(0.5)),
    "modelopt no input scale": (MODELOPT_NVFP4, modelopt("NVFP4"), NVFP4, "nvfp4", "none"),
    "modelopt w4a16": (MODELOPT_NVFP4 | STATIC, modelopt("W4A16_NVFP4"), NVFP4, "nvfp4", "none"),
    "modelopt fp8": (
        fp8(TENSOR, scales=F32(2**-6)) | STATIC,
        modelopt("FP8"),
        TENSOR,
        "fp8_tensor",
        Multiplier(0.5),
    ),
    "modelopt per token": (
        fp8(CHANNEL, scales=CHANNEL.scales.ravel()),
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        CHANNEL,
        "fp8_channel",
        "fp8_channel",
    ),
    "modelopt blocks": (
        fp8(BLOCK, scales=BLOCK.scales[:, None, :, None]),
        modelopt("fp8_pb_wo"),
        BLOCK,
        "fp8_block",
        "none",
    ),
    "modelopt mixed": (
        fp8(MXFP8),
        modelopt("MIXED_PRECISION", quantized_layers={"mlp.up_proj": {"quant_algo": "MXFP8"}}),
        MXFP8,
        "mxfp8",
        "mxfp8",
    ),
    "ct nvfp4": (
        CT_NVFP4 | {"input_global_scale": F32([3])},
        compressed(4, "tensor_group", 16, "local"),
        NVFP4,
        "nvfp4",
        Divisor(3),
    ),
    "ct weight-only": (
        CT_NVFP4,
        compressed(targets=["re:.*(?!down)up_proj$"]),
        NVFP4,
        "nvfp4",
        "none",
    ),
    "ct mxfp4": (
        {"weight_packed": MXFP4.data, "weight_scale": MXFP4.scales},
        compressed(4, "group", 32),
        MXFP4,
        "mxfp4",
        "mxfp4",
    ),
    "ct bf16 block scales": (
        fp8(POW2, scales=POW2.scales.astype(BF16)),
        compressed(8, "group", 128),
        POW2,
        "fp8_block",
        "fp8_block",
    ),
    "ct one scale, per token": (
        fp8(TENSOR, scales=np.float16([2**-6])),
        compressed(8, "token"),
        TENSOR,
        "fp8_channel",
        "fp8_channel",
    ),
    "ct channel, static": (
        fp8(CHANNEL) | STATIC | {"weight_zero_point": np.zeros((144, 1), E4M3)},
        compressed(8, "tensor", dynamic=False),
        CHANNEL,
        "fp8_channel",
        Multiplier(0.5),
    ),
    "deepseek v3": (fp8(BLOCK, "weight_scale_inv"), DEEPSEEK, BLOCK, "fp8_block", "fp8_block"),
    "deepseek v4": (
        fp8(POW2, "scale", POW2.scales.astype(E8M0)),
        DEEPSEEK | {"scale_fmt": "ue8m0"},
        POW2,
        "fp8_block",
        "fp8_block:pow2",
    ),
    "deepseek v4 expert": (
        {"weight": MXFP4.data.view(np.int8), "scale": MXFP4.scales.view(E8M0)},
        DEEPSEEK | {"scale_fmt": "ue8m0"},
        MXFP4,
        "mxfp4",
        "mxfp8",
    ),
    "deepseek, 32 x 32": (
        fp8(BY_32, "scale", BY_32.scales.astype(E8M0)),
        DEEPSEEK | {"scale_fmt": "ue8m0", "weight_block_size": [32, 32]},
        BY_32,
        "mxfp8",
        "mxfp8",
    ),
    "deepseek, 64 x 64 as floats": (
        fp8(BY_64, "weight_scale_inv"),
        DEEPSEEK | {"scale_fmt": "ue8m0", "weight_block_size": [64, 64]},
        BY_64,
        "mxfp8",
        "mxfp8",
    ),
    "minimax": (fp8(MXFP8, "weight_scale_inv"), {"quant_method": "mxfp8"}, MXFP8, "mxfp8", "mxfp8"),
    "modelopt mxfp4": (
        QUARK_MXFP4,
        modelopt("MXFP4", group_size=32),
        MXFP4,
        "mxfp4",
        "mxfp4:rceil",
    ),
    "quark nvfp4": (
        MODELOPT_NVFP4 | {"input_scale_2": F32(0.5)},
        quark(QUARK_NVFP4),
        NVFP4,
        "nvfp4",
        Multiplier(0.5),
    ),
    "quark, first pattern in the file": (
        QUARK_MXFP4,
        quark(None) | {"layer_quant_config": {"mlp.*": {"input_tensors": QUARK_FP4}, "*_proj": {}}},
        MXFP4,
        "mxfp4",
        "mxfp4:floor",
    ),
    "quark, folded rotation": (
        QUARK_MXFP4,
        quark(None) | {"algo_config": [{"name": "rotation", "r1": True, "r2": True, "r4": False}]},
        MXFP4,
        "mxfp4",
        "none",
    ),
    "ct folded rotation": (
        CT_NVFP4,
        compressed()
        | {"transform_config": {"config_groups": {"R": {"apply": [{"location": "weight_input"}]}}}},
        NVFP4,
        "nvfp4",
        "none",
    ),
    "ct shape": (
        CT_NVFP4 | {"weight_shape": np.array(W.shape)},
        compressed(),
        NVFP4,
        "nvfp4",
        "none",
    ),
    "auto-round": (fp8(MXFP8), auto_round(), MXFP8, "mxfp8", "none"),
    "auto-round by layer": (
        fp8(MXFP8),
        auto_round(extra_config={".*up_proj.*": {"act_bits": 8, "act_data_type": "mx_fp"}}),
        MXFP8,
        "mxfp8",
        "mxfp8:floor",
    ),
    "fbgemm": (
        fp8(CHANNEL),
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        CHANNEL,
        "fp8_channel",
        "fp8_channel",
    ),
    "mistral": (
        fp8(TENSOR, "qscale_weight", F32(2**-6)) | {"qscale_act": F32(0.5)},
        {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"},
        TENSOR,
        "fp8_tensor",
        Multiplier(0.5),
    ),
    "torchao": (
        {"_weight_qdata": CHANNEL.data.view(E4M3), "_weight_scale": CHANNEL.scales},
        torchao("Float8WeightOnlyConfig"),
        CHANNEL,
        "fp8_channel",
        "none",
    ),
    "torchao, swizzled": (
        {
            "_weight_qdata": NVFP4.data,
            "_weight_scale": arrange(NVFP4.scales, "128x4").view(E4M3).reshape(64, 48),
            "_weight_per_tensor_scale": F32(2**-8),
        },
        torchao("NVFP4WeightOnlyConfig"),
        NVFP4,
        "nvfp4",
        "none",
    ),
    "no config": (fp8(BLOCK, "weight_scale_inv"), None, BLOCK, "fp8_block", "none"),
    "no config, input scale": (MODELOPT_NVFP4 | STATIC, None, NVFP4, "nvfp4", Multiplier(0.5)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_loads_as_its_producer_meant(cli, client, tmp_path, case):
    roles, quantization, expected, format, q = CASES[case]
    tensors = {f"mlp.up_proj.{role}": value for role, value in (roles | {"bias": BIAS}).items()}
    config = quantization and {"quantization_config": quantization}
    summary = cli("load", write_model(tmp_path, tensors, config, shards=2))
    assert "Skipped" not in summary

    (info,) = client.list()
    options = {"activation": q} if isinstance(q, str) else {"input_scale": q}
    assert (info.name, info.format) == ("mlp.up_proj", format)
    assert info.activation == client.upload("like", W, format=format, **options).activation
    assert_holds(client, info.name, expected.values)
    np.testing.assert_array_equal(bias_of(client, info.name)[0], BIAS.astype(F32))


def test_mistrals_own_config_file(cli, client, tmp_path):
    write_model(tmp_path, {f"w2.{role}": value for role, value in fp8(BLOCK).items()})
    config = {"dim": 192, "quantization": compressed(8, "group", 128)}
    (tmp_path / "params.json").write_text(json.dumps(config))
    cli("load", tmp_path)
    assert client.get("w2").activation.format == "fp8_block"


@pytest.mark.parametrize("in_two_files", [False, True])
def test_two_producers_in_one_model_keep_their_own_q(cli, client, tmp_path, in_two_files):
    tensors = {
        f"attn.wq.{role}": v for role, v in fp8(POW2, "scale", POW2.scales.astype(E8M0)).items()
    }
    tensors |= {f"ffn.experts.0.w1.{role}": v for role, v in (MODELOPT_NVFP4 | STATIC).items()}
    native = DEEPSEEK | {"scale_fmt": "ue8m0"}
    mixed = {
        "quant_algo": "MIXED_PRECISION",
        "ignore": ["attn*"],
        "quantized_layers": {"ffn.experts": {"quant_algo": "NVFP4"}},
    }
    write_model(
        tmp_path, tensors, {"quantization_config": native if in_two_files else native | mixed}
    )
    if in_two_files:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    cli("load", tmp_path)
    attention, expert = client.list()
    assert (
        attention.activation
        == client.upload("like", W, format="fp8_block", activation="fp8_block:pow2").activation
    )
    assert expert.activation.input_scale == Multiplier(0.5)


def test_modelopts_own_config_file_and_the_activation_flag(cli, client, tmp_path):
    write_model(tmp_path, {f"a.{role}": v for role, v in (MODELOPT_NVFP4 | STATIC).items()}, {})
    config = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "W4A16_NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))

    def source(*flags):
        cli("load", tmp_path, *flags)
        activation = client.get("a").activation
        return activation.format, activation.input_scale

    assert source() == ("none", None)
    assert source("--activation", "nvfp4") == ("nvfp4", Multiplier(0.5))
    assert source("--activation", "nvfp4:row") == ("nvfp4", None)


@pytest.mark.parametrize(
    "names",
    [
        (
            "experts.down_proj",
            "experts.down_proj_blocks",
            "experts.down_proj_scales",
            "experts.down_proj_bias",
        ),
        ("mlp.mlp2_weight", "mlp.mlp2_weight.blocks", "mlp.mlp2_weight.scales", "mlp.mlp2_bias"),
    ],
)
def test_gpt_oss(cli, client, tmp_path, names):
    layer, *roles = names
    arrays = [MXFP4.data.reshape(3, 48, 6, 16), MXFP4.scales.reshape(3, 48, 6), BIAS.reshape(3, 48)]
    tensors = dict(zip(roles, arrays, strict=True)) | {"layers.0.self_attn.o_proj.weight": W}
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["layers.*.self_attn"]}
    write_model(tmp_path, tensors, {"quantization_config": config})
    assert "ignored by the checkpoint's config" in cli("load", tmp_path, "--format", "mxfp8")

    (info,) = client.list()
    assert (info.name, info.shape, info.activation.format) == (layer, (3, 48, 192), "none")
    assert_holds(client, layer, MXFP4.values)
    np.testing.assert_array_equal(bias_of(client, layer), arrays[2].astype(F32))

    cli("load", tmp_path, "--format", "mxfp8", "--include", "layers.0.self_attn.o_proj")
    assert_holds(client, "layers.0.self_attn.o_proj", MXFP8.values)


def test_modelopts_stacked_experts_are_turned_back(cli, client, tmp_path):
    tensors = {
        "experts.down_proj": NVFP4.data.reshape(3, 48, -1).transpose(0, 2, 1),
        "experts.down_proj_weight_scale": NVFP4.scales.reshape(3, 48, -1).transpose(0, 2, 1),
        "experts.down_proj_weight_scale_2": F32(2**-8),
    }
    cli("load", write_model(tmp_path, tensors))
    assert client.get("experts.down_proj").shape == (3, 48, 192)
    assert_holds(client, "experts.down_proj", NVFP4.values)


def test_gguf(cli, client, tmp_path):
    tensors = {
        "blk.0.ffn_up_exps.weight": (39, (3, 48, 192), gguf_blocks(MXFP4, 32, 1)),
        "blk.0.ffn_down.weight": (40, W.shape, gguf_blocks(NVFP4, 16, 4)),
        "blk.0.ffn_down.scale": (0, (1,), F32([2**-8])),
        "blk.0.attn_q.weight": (8, (2, 32), np.zeros(68, np.uint8)),
        "output.weight": (0, W.shape, W),
    }
    write_gguf(tmp_path / "model.gguf", tensors)
    assert "unsupported type Q8_0:\n  blk.0.attn_q.weight" in cli("load", tmp_path, "-f", "mxfp8")
    assert [info.activation.format for info in client.list()] == ["none", "none", "mxfp8"]
    assert_holds(client, "blk.0.ffn_up_exps", MXFP4.values)
    assert_holds(client, "blk.0.ffn_down", NVFP4.values)
    assert_holds(client, "output", MXFP8.values)


@pytest.mark.parametrize(
    ("model_type", "transposed"),
    [("gpt2", True), (None, True), ("gpt_bigcode", False), (None, False)],
)
def test_gpt2s_square_layer_comes_out_the_right_way_round(
    cli, client, tmp_path, model_type, transposed
):
    layers = {"h.0.attn.c_attn": normal(192, 64), "h.0.attn.c_proj": normal(64, 64)}
    tensors = {f"{name}.weight": w.T if transposed else w for name, w in layers.items()}
    layers["wte"] = tensors["wte.weight"] = normal(100, 64)
    tensors["h.0.attn.bias"] = np.ones((1, 1, 8, 8), F32)
    write_model(tmp_path, tensors, model_type and {"model_type": model_type})
    assert "not a matrix:\n  h.0.attn.bias" in cli("load", tmp_path, "--format", "mxfp8")
    for name, w in layers.items():
        assert_holds(client, name, quantize(w, "mxfp8").values)


@pytest.mark.parametrize(
    ("roles", "quantization", "message"),
    [
        ({"weight": W}, {"quant_method": "hqq"}, "HQQ"),
        (MODELOPT_NVFP4, modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (MODELOPT_NVFP4 | {"weight_global_scale": F32(1)}, None, "both weight_scale_2 and"),
        (MODELOPT_NVFP4 | {"weight_scale_2": F32([1, 2])}, None, "one float"),
        (MODELOPT_NVFP4 | {"weight_scale_2": F32(0)}, None, "global scale"),
        (MODELOPT_NVFP4 | {"input_scale": F32("nan")}, None, "input_scale"),
        ({"weight": NVFP4.data, "weight_scale": NVFP4.scales}, None, "needs weight_scale_2"),
        ({"weight": BLOCK.data.view(E4M3)}, None, "scales are missing"),
        (CT_NVFP4, compressed(4, "tensor_group", 16, "local"), "input scale is missing"),
        (fp8(CHANNEL), compressed(8, "tensor"), "--activation"),
        (fp8(CHANNEL) | {"weight_zero_point": np.ones(144, np.int8)}, None, "asymmetric"),
        (fp8(CHANNEL) | {"weight": CHANNEL.data.view(np.int8)}, None, "unsupported"),
        (fp8(CHANNEL) | {"weight": CHANNEL.data.view("float8_e4m3fnuz")}, None, "FNUZ"),
        (fp8(BLOCK), DEEPSEEK | {"weight_block_size": [100, 100]}, "[100,100]"),
        (
            fp8(BY_64, scales=BY_64.scales * F32(3)),
            DEEPSEEK | {"weight_block_size": [64, 64]},
            "[64,64]",
        ),
        (QUARK_MXFP4, auto_round(data_type="mx_int", bits=4), "mx_int"),
        (QUARK_MXFP4, {"quant_method": "new", "dtype": "int4"}, "int4"),
        (CT_NVFP4, modelopt("NVFP4"), "global scales multiply"),
        (MODELOPT_NVFP4, compressed(), "global scales divide"),
        (CT_NVFP4 | {"weight_shape": np.array([192, 144])}, None, "weight_shape"),
        (CT_NVFP4, compressed() | {"format": "marlin-24"}, "marlin-24"),
        (fp8(BLOCK) | {"weight": BLOCK.data.view(E4M3).astype(BF16)}, None, "beside dense values"),
        (QUARK_MXFP4 | {"bias": BIAS[1:]}, None, "bias"),
    ],
)
def test_what_cannot_be_followed_is_refused_before_any_upload(
    cli, client, tmp_path, roles, quantization, message
):
    tensors = {"a.weight": W} | {f"z.{role}": value for role, value in roles.items()}
    write_model(tmp_path, tensors, quantization and {"quantization_config": quantization})
    assert message in cli("load", tmp_path, "--format", "mxfp4", fails=True)
    assert client.list() == []

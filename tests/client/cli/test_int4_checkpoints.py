"""Each way to pack INT4, written from the formats' descriptions. tests/models has the libraries."""

import json

import numpy as np
import pytest
from checkpoints import int4_tensors, write_model
from oracle import BF16, F32, assert_holds, bias_of, normal, quantize_int4

W = normal(48, 384) + F32(0.25)
F16 = np.float16
AWQ = {"quant_method": "awq", "bits": 4, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "desc_act": False, "damp_percent": 0.01}
GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:4.0.0"]}, "pack_dtype": "int32"}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "data_type": "int"}


def config_of(packing, size, asymmetric):
    if packing == "compressed":
        weights = {"num_bits": 4, "type": "int", "symmetric": not asymmetric}
        weights |= (
            {"strategy": "group", "group_size": size} if size > 0 else {"strategy": "channel"}
        )
        group = {"targets": ["Linear"], "weights": weights}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": group},
        }
    if packing == "awq":
        return AWQ | {"group_size": size, "zero_point": asymmetric}
    return GPTQMODEL | {"group_size": size, "sym": not asymmetric, "checkpoint_format": packing}


def layer(packing, size=128, asymmetric=False, w=W, name="z"):
    q = quantize_int4(w, size, F16, asymmetric)
    return q, {f"{name}.{role}": value for role, value in int4_tensors(q, packing).items()}


def write(folder, tensors, quantization):
    write_model(folder, tensors, quantization and {"quantization_config": quantization}, shards=2)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize(("size", "served"), [(32, 32), (128, 128), (-1, -1), (192, 64), (512, -1)])
@pytest.mark.parametrize("packing", ["compressed", "awq", "gptq", "gptq_v2"])
def test_every_packing_decodes(cli, client, tmp_path, packing, size, served, asymmetric):
    w = W.copy()
    w[::3] = abs(w[::3])  # A zero point of 0, from which GPTQ's first format takes one.
    q, tensors = layer(packing, size, asymmetric, w)
    bias = normal(48, dtype=F16)
    write(tmp_path, tensors | {"z.bias": bias}, config_of(packing, size, asymmetric))
    assert "Skipped" not in cli("load", tmp_path)
    info = client.get("z")
    assert (info.group_size, info.zero_points, info.scale_dtype) == (served, asymmetric, "float16")
    assert_holds(client, "z", q.values)
    np.testing.assert_array_equal(bias_of(client, "z")[0], bias)


@pytest.mark.parametrize("k", [197, 204])
def test_compressed_tensors_fills_up_its_words(cli, client, tmp_path, k):
    q, tensors = layer("compressed", 64, True, W[:43, :k])
    write(tmp_path, tensors, config_of("compressed", 64, True))
    cli("load", tmp_path)
    assert_holds(client, "z", q.values)


@pytest.mark.parametrize("packing", ["compressed", "awq", "gptq"])
def test_experts_are_fused_and_stacked(cli, client, tmp_path, packing):
    tensors, values = {}, []
    for expert in range(3):
        for part in ("gate_proj", "up_proj"):
            w = normal(16, 128, seed=len(values))
            q, own = layer(packing, 32, True, w, f"experts.{expert}.{part}")
            tensors |= own
            values.append(q.values)
    write(tmp_path, tensors, config_of(packing, 32, True))
    cli("load", tmp_path, "--fuse", "all")
    assert client.get("experts.gate_up_proj").shape == (3, 32, 128)
    assert_holds(client, "experts.gate_up_proj", np.stack(values))


@pytest.mark.parametrize(
    ("name", "packing"),
    [("auto_round:auto_gptq", "gptq"), ("auto_round:auto_awq", "awq"), ("auto_round", "gptq_v2")],
)
def test_auto_round_names_its_packing(cli, client, tmp_path, name, packing):
    q, tensors = layer(packing, 64, True)
    write(tmp_path, tensors, AUTO_ROUND | {"packing_format": name, "group_size": 64, "sym": False})
    cli("load", tmp_path)
    assert_holds(client, "z", q.values)


def test_a_layer_may_have_groups_of_its_own(cli, client, tmp_path):
    (a, first), (b, second) = layer("gptq", name="a"), layer("gptq", 32, True, name="b")
    own = {"+:b": {"group_size": 32, "sym": False}, "-:c": {}}
    write(tmp_path, first | second | {"c.weight": W}, GPTQMODEL | {"dynamic": own})
    assert "ignored by the checkpoint's config" in cli("load", tmp_path, "--format", "int4")
    assert_holds(client, "a", a.values)
    assert_holds(client, "b", b.values)


def test_the_config_may_be_a_file_of_its_own_that_must_agree(cli, client, tmp_path):
    q, tensors = layer("gptq_v2", asymmetric=True)
    write(tmp_path, tensors, None)
    own = {"bits": 4, "desc_act": False, "sym": False, "checkpoint_format": "gptq_v2"}
    (tmp_path / "quantize_config.json").write_text(json.dumps(own))
    cli("load", tmp_path)
    assert_holds(client, "z", q.values)
    write(tmp_path, tensors, GPTQ | {"sym": False})
    assert "disagree on how its codes are packed" in cli("load", tmp_path, fails=True)


SYMMETRIC, COMPRESSED = layer("gptq")[1], layer("compressed", asymmetric=True)[1]
ASYMMETRIC = config_of("compressed", 128, True)


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("tensors", "quantization", "message"),
    [
        (SYMMETRIC, None, "no config says"),
        (SYMMETRIC, GPTQ | {"bits": 8}, "8-bit GPTQ"),
        (SYMMETRIC, GPTQ | {"group_size": 64}, "groups of 64"),
        (SYMMETRIC, GPTQ | {"group_size": 0}, "groups of 0"),
        (SYMMETRIC, GPTQ | {"checkpoint_format": "gptq_v2"}, "reads as 7"),
        (SYMMETRIC, GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (SYMMETRIC, GPTQ | {"rotation": "hadamard"}, "rotation"),
        (SYMMETRIC, GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (SYMMETRIC, GPTQ | {"activation": "w4afp8"}, "--activation"),
        (SYMMETRIC, AWQ, "do not fit"),
        (SYMMETRIC, AUTO_ROUND, "packing_format"),
        (SYMMETRIC | {"z.g_idx": SYMMETRIC["z.g_idx"][::-1]}, GPTQ, "g_idx shows reordered groups"),
        (without(SYMMETRIC, "z.scales"), GPTQ, "scales are missing"),
        (
            without(SYMMETRIC, "z.qweight") | layer("gptq", name="a")[1],
            GPTQ,
            "other tensors are missing",
        ),
        (layer("gptq", 16)[1], GPTQ | {"group_size": 16}, "groups of 16"),
        (layer("gptq", 128, True, abs(W))[1], GPTQ | {"sym": False}, "stored as 15"),
        (layer("awq", 128, True)[1], AWQ | {"version": "gemv"}, "gemv"),
        (without(COMPRESSED, "z.weight_zero_point"), ASYMMETRIC, "zero points are missing"),
        (
            COMPRESSED | {"z.weight_zero_point": np.ones((48, 3), np.int8)},
            ASYMMETRIC,
            "packed in I32",
        ),
        (COMPRESSED | {"z.weight_shape": np.array([48, 192])}, ASYMMETRIC, "weight_shape"),
        (COMPRESSED | {"z.weight_scale": np.ones((48, 3), F32)}, ASYMMETRIC, "BF16 or F16"),
        (COMPRESSED | {"z.weight_g_idx": np.zeros(384, np.int32)}, ASYMMETRIC, "reordered groups"),
        (
            COMPRESSED | {"z.weight_packed": np.ones((48, 384), np.int8)},
            ASYMMETRIC,
            "matrix of I32",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused(cli, client, tmp_path, tensors, quantization, message):
    write(tmp_path, tensors, quantization)
    assert message in cli("load", tmp_path, fails=True)
    assert client.list() == []


def test_dense_weights_take_the_groups_that_the_flags_name(cli, client, tmp_path):
    write_model(tmp_path, {"z.weight": W})
    flags = "--group-size", -1, "--scale-dtype", "float16", "--zero-points"
    assert "int4:row:float16:zero_points" in cli("load", tmp_path, "--format", "int4", *flags)
    assert_holds(client, "z", quantize_int4(W, -1, F16, True).values)
    assert "need --format int4" in cli("load", tmp_path, "--format", "mxfp4", *flags, fails=True)
    assert "32, 64, 128" in cli("load", tmp_path, "-f", "int4", "--group-size", 48, fails=True)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_npy_files_of_codes_and_scales(cli, client, tmp_path, dtype):
    q = quantize_int4(W, 64, dtype, False)
    np.save(tmp_path / "z.npy", q.data)
    np.save(tmp_path / "scales.npy", q.scales)
    cli("load", "z.npy", "--format", "int4", "--group-size", 64, "--scales", "scales.npy")
    assert_holds(client, "z", q.values)

"""Finding a model's files, choosing layers and fusing them."""

import pickle

import numpy as np
import pytest
from checkpoints import write_gguf, write_model
from oracle import E4M3, F32, assert_holds, bias_of, normal, quantize

from blockgemm import Multiplier

NAMES = [f"layers.{i}.mlp.{role}" for i in (1, 10) for role in ("down_proj", "up_proj")]
TENSORS = {f"{name}.weight": normal(8, 32, seed=seed) for seed, name in enumerate(NAMES)}
TENSORS |= {f"layers.{i}.norm.weight": normal(32) for i in (1, 10)}
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"


def loaded(client):
    return [weight.name for weight in client.list()]


@pytest.mark.parametrize("path", [".", "snapshots/abc", f"snapshots/abc/{INDEX}"])
def test_a_hugging_face_cache_of_links(cli, client, tmp_path, path):
    blobs = write_model(tmp_path / "blobs", TENSORS, shards=2)
    config = '\ufeff{\r\n"model_type": "llama",\r\n"time_step_limit": [0.0, Infinity]\r\n}'
    (blobs / "config.json").write_bytes(config.encode())
    (tmp_path / "snapshots/abc").mkdir(parents=True)
    for number, blob in enumerate(list(blobs.iterdir())):
        (tmp_path / "snapshots/abc" / blob.name).symlink_to(f"../../blobs/{number}")
        blob.rename(blobs / str(number))
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("abc")

    summary = cli("load", path, "--format", "mxfp4")
    assert loaded(client) == NAMES
    assert "not a matrix:\n  layers.*.norm.weight (2)" in summary


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        (["layers.1"], NAMES[:2]),
        (["*.up_proj"], NAMES[1::2]),
        (["layers.1.*.up_proj.weight", r"re:.*10\..*down"], NAMES[1:3]),
    ],
)
def test_include_and_prefix(cli, client, tmp_path, patterns, chosen):
    flags = [f"--include={pattern}" for pattern in patterns]
    cli("load", *flags, write_model(tmp_path, TENSORS), "--format", "mxfp4", "--prefix", "m/")
    assert loaded(client) == [f"m/{name}" for name in chosen]


def test_a_dry_run_uploads_nothing(cli, client, tmp_path):
    summary = cli("load", write_model(tmp_path, TENSORS), "--format", "nvfp4", "--dry-run")
    assert all(name in summary for name in NAMES)
    assert "Would load 4 weights" in summary
    assert loaded(client) == []


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def point_index_at(file):
    return rewrite(INDEX, lambda text: text.replace(SHARD.encode(), file.encode()))


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def keep_only_a_pickle(folder):
    remove(*[path.name for path in folder.iterdir()])(folder)
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DAMAGE = [
    (rewrite(SHARD, lambda _: LFS_POINTER), "Git LFS pointer"),
    (rewrite(INDEX, lambda _: LFS_POINTER), "Git LFS pointer"),
    (rewrite(SHARD, lambda data: data[:-1]), "truncated"),
    (rewrite(SHARD, lambda data: data[:20]), "truncated"),
    (rewrite(SHARD, lambda _: b""), "empty"),
    (rewrite(SHARD, lambda _: b"<!DOCTYPE html><html>"), "web page"),
    (rewrite(SHARD, lambda _: pickle.dumps({"weight": 1})), "pickle"),
    (rewrite("config.json", lambda text: text.decode().encode("utf-16")), "UTF-16"),
    (rewrite("config.json", lambda text: text[:-1]), "config.json: the JSON is malformed"),
    (remove(SHARD), f"{SHARD}: this shard is missing"),
    (remove(SHARD, INDEX), f"{SHARD}: this shard is missing"),
    (keep_only_a_pickle, "pickle"),
    (point_index_at("model-00001-of-00002.safetensors"), "but it is missing"),
    (point_index_at(f"../model/{SHARD}"), "outside the folder"),
    (point_index_at(f"/{SHARD}"), "outside the folder"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE, ids=[message for _, message in DAMAGE])
def test_a_damaged_model_is_refused_before_any_upload(cli, client, tmp_path, damage, message):
    damage(write_model(tmp_path / "model", TENSORS, {"model_type": "llama"}, shards=2))
    assert message in cli("load", "model", "--format", "mxfp4", fails=True)
    assert loaded(client) == []


def test_a_split_gguf_is_loaded_whole_or_not_at_all(cli, client, tmp_path):
    for number, name in enumerate("ab", 1):
        message = cli("load", "m-00001-of-00002.gguf", "--format", "mxfp4", fails=True)
        assert f"m-0000{number}-of-00002.gguf" in message
        tensors = {f"{name}.weight": (0, (8, 32), normal(8, 32))}
        write_gguf(tmp_path / f"m-0000{number}-of-00002.gguf", tensors)
    cli("load", "m-00001-of-00002.gguf", "--format", "mxfp4")
    assert loaded(client) == ["a", "b"]


def nvfp4_layer(name, rows, seed, **more):
    q = quantize(normal(rows, 32, seed=seed) * 3**seed, "nvfp4", weight=True)
    roles = {"weight": q.data, "weight_scale": q.scales, "weight_global_scale": q.global_scale}
    return {f"{name}.{role}": value for role, value in (roles | more).items()}, q.values


def test_fused_parts_keep_their_own_scales_and_share_an_input_scale(cli, client, tmp_path):
    bias = normal(6)
    q, q_values = nvfp4_layer("attn.q_proj", 20, 0, input_scale=F32(0.5))
    k, k_values = nvfp4_layer("attn.k_proj", 6, 1, bias=bias)
    v, v_values = nvfp4_layer("attn.v_proj", 6, 2)
    lone, _ = nvfp4_layer("mlp.up_proj", 6, 3)
    cli("load", write_model(tmp_path, q | k | v | lone), "--fuse", "qkv,gate_up")

    assert loaded(client) == ["attn.qkv_proj", "mlp.up_proj"]
    assert client.get("attn.qkv_proj").activation.input_scale == Multiplier(0.5)
    assert_holds(client, "attn.qkv_proj", np.vstack([q_values, k_values, v_values]))
    np.testing.assert_array_equal(bias_of(client, "attn.qkv_proj")[0], np.pad(bias, (20, 6)))


def test_experts_are_stacked_in_numeric_order(cli, client, tmp_path):
    tensors, values = {}, []
    for expert in range(12):
        for seed, role in enumerate(["gate_proj", "up_proj"], expert):
            layer, part = nvfp4_layer(
                f"experts.{expert}.{role}", 4, seed, input_scale=F32(expert + 1)
            )
            tensors |= layer
            values.append(part)
    cli("load", write_model(tmp_path, tensors), "--fuse", "all", "--include", "gate_up_proj")

    (info,) = client.list()
    assert (info.name, info.shape) == ("experts.gate_up_proj", (12, 8, 32))
    assert info.activation.input_scale == Multiplier(np.arange(1, 13))
    assert_holds(client, info.name, np.vstack(values))


def test_fused_dense_parts_are_quantized_as_they_would_be_alone(cli, client, tmp_path):
    parts = {"gate_proj.weight": normal(8, 32), "up_proj.weight": 100 * normal(8, 32, dtype="f2")}
    cli("load", write_model(tmp_path, parts), "--format", "nvfp4", "--fuse", "gate_up")
    alone = [quantize(part, "nvfp4", weight=True).values for part in parts.values()]
    assert_holds(client, "gate_up_proj", np.vstack(alone))


def test_fusing_never_loses_anything(cli, client, tmp_path):
    def refusal(*layers):
        write_model(tmp_path, {name: value for layer in layers for name, value in layer.items()})
        return cli("load", tmp_path, "--fuse", "all", fails=True)

    gate, _ = nvfp4_layer("gate_proj", 4, 0, input_scale=F32(1))
    up, _ = nvfp4_layer("up_proj", 4, 0, input_scale=F32(2))
    assert "input scales differ" in refusal(gate, up)
    experts = [nvfp4_layer(f"experts.{i}.w2", 4, 0)[0] for i in (0, 2)]
    assert "number 1 is missing" in refusal(*experts)
    block = quantize(normal(130, 32), "fp8_block", weight=True)
    roles = {"weight": block.data.view(E4M3), "weight_scale_inv": block.scales}
    halves = [{f"{name}.{role}": v for role, v in roles.items()} for name in ("w1", "w3")]
    assert "inside a block of 128" in refusal(*halves)
    assert loaded(client) == []


def test_a_failure_in_mid_load_says_what_was_loaded(cli, client, tmp_path):
    write_model(tmp_path, {"a.weight": normal(8, 32), "b.weight": np.full((8, 32), F32("inf"))})
    message = cli("load", tmp_path, "--format", "mxfp4", "--jobs", 1, fails=True)
    assert "b: " in message
    assert "1 of 2 weights were loaded" in message
    assert loaded(client) == ["a"]

"""Each kind of checkpoint, held against transformers in float32 with the same decoded weights."""

import json

import pytest
import torch
from safetensors.torch import save_file
from small_models import FAMILIES, distance, generate, write_dense, write_gpt_oss, write_quantized
from vllm.lora.request import LoRARequest

pytestmark = pytest.mark.vllm

# The engine computes in bfloat16, which alone gives 0.004, or 0.013 where it tips a router. FP8
# activations give up to 0.045.
WIDE, FP8 = 0.025, 0.08


def kinds(client):
    """The format and Q of the model's weights."""
    weights = [each for each in client.list() if "/seal/" not in each.name]
    return {(each.format, each.activation.format) for each in weights}


def stacks(client):
    return [each.shape for each in client.list() if each.l > 1 and each.name.endswith("down_proj")]


@pytest.mark.vllm_smoke
def test_experts_and_linear_layers_under_torch_compile(engine, client, tmp_path):
    model = write_quantized(tmp_path, "qwen3_moe", "fp8_block")
    with engine(tmp_path, enforce_eager=False) as llm:
        assert distance(generate(llm), model) < FP8
    assert kinds(client) == {("fp8_block", "fp8_block")}
    assert stacks(client) == [(4, 128, 256)] * 2


@pytest.mark.parametrize("placement", ["mapped", "remote"])
def test_the_compiled_graph_quantizes_x_under_a_static_scale(
    engine, tmp_path, monkeypatch, placement
):
    from blockgemm._vllm.static_fp8 import _ScaledRoute

    types, gemm = set(), _ScaledRoute.gemm
    monkeypatch.setattr(
        _ScaledRoute, "gemm", lambda self, x, *a, **k: types.add(x.dtype) or gemm(self, x, *a, **k)
    )
    model = write_quantized(tmp_path, "llama", "fp8_static")
    with engine(tmp_path, {"placement": placement}, enforce_eager=False) as llm:
        assert distance(generate(llm), model) < FP8
    assert types == {torch.float8_e4m3fn}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("scheme", "format", "activation"),
    [
        ("modelopt_nvfp4", "nvfp4", "none"),
        ("compressed_nvfp4", "nvfp4", "none"),
        ("compressed_mxfp4", "mxfp4", "none"),
        ("compressed_int4", "int4", "none"),
        ("compressed_asymmetric_int4", "int4", "none"),
        ("gptq", "int4", "none"),
        ("awq", "int4", "none"),
        ("fp8_static", "fp8_tensor", "fp8_tensor"),
        ("fp8_dynamic", "fp8_channel", "fp8_channel"),
    ],
)
def test_a_quantized_checkpoint(engine, client, tmp_path, family, scheme, format, activation):
    model = write_quantized(tmp_path, family, scheme)
    with engine(tmp_path) as llm:
        assert distance(generate(llm), model) < (WIDE if activation == "none" else FP8)
    assert kinds(client) == {(format, activation)}


@pytest.mark.parametrize("placement", ["mapped", "remote"])
def test_gpt_oss_with_its_biases_and_its_gating(engine, client, tmp_path, placement):
    model = write_gpt_oss(tmp_path)
    with engine(tmp_path, {"placement": placement}) as llm:
        assert distance(generate(llm), model) < WIDE
    assert kinds(client) == {("mxfp4", "none")}


def test_experts_that_are_spread_over_servers(engine, start_server, tmp_path, monkeypatch):
    model, settings = write_gpt_oss(tmp_path), {"layers": "experts", "copies": 2}
    with start_server() as a, start_server() as b, start_server() as c:
        monkeypatch.setenv("BLOCKGEMM_SERVER", f"{a.address},{b.address},{c.address}")
        with engine(tmp_path, settings) as llm:
            assert distance(generate(llm), model) < WIDE
            b.process.kill()
            assert distance(generate(llm), model) < WIDE
        with engine(tmp_path, settings) as llm:  # It attaches to what the other two have.
            assert distance(generate(llm), model) < WIDE


def test_a_dense_checkpoint_with_shared_experts(engine, client, tmp_path):
    model = write_dense(tmp_path, "qwen2_moe", "mxfp4")
    with engine(tmp_path, {"format": "mxfp4"}) as llm:
        assert distance(generate(llm), model) < WIDE
    assert any("shared_expert" in each.name for each in client.list())
    assert len(stacks(client)) == 2


def test_a_dense_checkpoint_in_int4(engine, client, tmp_path):
    model = write_dense(tmp_path, "qwen3_moe", "asymmetric_int4")
    with engine(tmp_path, {"format": "int4", "group_size": 64, "zero_points": True}) as llm:
        assert distance(generate(llm), model) < WIDE
    assert kinds(client) == {("int4", "none")}


def test_a_lora_adapter_on_a_weight_only_checkpoint(engine, client, tmp_path):
    model = write_quantized(tmp_path / "base", "llama", "compressed_fp8_weight_only")
    adapter, tensors, updates = tmp_path / "adapter", {}, {}
    for name, layer in model.named_modules():
        if name.endswith(("v_proj", "down_proj")):
            a, b = (torch.randn(size) / 8 for size in [(8, layer.in_features), (128, 8)])
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
            updates[layer] = b @ a
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    with engine(tmp_path / "base", enable_lora=True, max_lora_rank=8) as llm:
        adapted = generate(llm, lora_request=LoRARequest("adapter", 1, str(adapter)))
        assert distance(generate(llm), model) < WIDE < distance(adapted, model) / 10
    for layer, update in updates.items():
        layer.weight += update
    assert distance(adapted, model) < WIDE
    assert kinds(client) == {("fp8_channel", "none")}


def test_two_tensor_parallel_ranks(engine, client, tmp_path):
    model = write_gpt_oss(tmp_path)
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        assert distance(generate(llm), model) < WIDE
    assert stacks(client) == [(4, 128, 64)] * 4


def test_two_ranks_with_half_of_the_experts_each(engine, client, tmp_path):
    model = write_quantized(tmp_path, "qwen3_moe", "modelopt_nvfp4")
    with engine(tmp_path, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        assert distance(generate(llm), model) < WIDE
    assert stacks(client) == [(2, 128, 256)] * 4


@pytest.mark.parametrize(
    ("family", "scheme", "block"), [("llama", "gptq", 64), ("qwen3_moe", "compressed_mxfp4", 32)]
)
def test_ranks_that_would_share_a_block_are_refused(
    engine, client, tmp_path, monkeypatch, capfd, family, scheme, block
):
    size = "intermediate_size" if family == "llama" else "moe_intermediate_size"
    monkeypatch.setitem(FAMILIES[family], size, 3 * block)
    write_quantized(tmp_path, family, scheme)
    with pytest.raises(Exception, match="failed"), engine(tmp_path, tensor_parallel_size=2):
        pass
    assert f"end inside a block of {block}" in "".join(capfd.readouterr())
    assert client.list() == []

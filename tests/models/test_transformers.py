"""`from_pretrained` with `BlockgemmConfig`, held against the same model with decoded weights."""

import json
import warnings

import oracle
import pytest
from checkpoints import write_model

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
plugin = pytest.importorskip("blockgemm.transformers")

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.08,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TOKENS = torch.tensor([[3, 200, 17, 99, 4]])


@pytest.fixture
def reference(tmp_path):
    """A mixture of experts whose values FP8 holds exactly, saved as dense/ and as fp8/."""
    from safetensors.torch import load_file

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "random")
    dense, fp8 = {}, {}
    for name, tensor in load_file(tmp_path / "random/model.safetensors").items():
        dense[name] = fp8[name] = tensor.numpy()
        if name.endswith("_proj.weight"):
            quantized = oracle.quantize(dense[name], "fp8_block", weight=True)
            dense[name] = quantized.values.astype(oracle.F32)
            fp8[name], fp8[f"{name}_scale_inv"] = quantized.data.view(oracle.E4M3), quantized.scales
    described = json.loads((tmp_path / "random/config.json").read_text())
    write_model(tmp_path / "fp8", fp8, described | {"quantization_config": FP8})
    return load(write_model(tmp_path / "dense", dense, described))


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def generate(model, **options):
    output = model.generate(
        TOKENS,
        max_new_tokens=4,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return torch.cat(output.logits)


def assert_is_on_the_server(model, reference):
    held = [name for name, parameter in model.named_parameters() if parameter.numel()]
    assert not [name for name in held if "_proj" in name]
    logits = generate(model, cache_implementation="static")
    torch.testing.assert_close(logits, generate(reference), atol=0.02, rtol=0)


@pytest.mark.parametrize("fuse", ["gate_up,experts", "all"])
def test_a_quantized_checkpoint_attaches(reference, cli, server, tmp_path, fuse):
    cli("load", "fp8", "--fuse", fuse, "--activation", "none")
    config = plugin.BlockgemmConfig(server.address, exclude="lm_head")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        model, loading = load(
            tmp_path / "fp8", quantization_config=config, output_loading_info=True
        )
    assert not any(loading.values())
    assert_is_on_the_server(model, reference)


def test_a_dense_checkpoint_is_uploaded(reference, client, server, tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKGEMM_SERVER", server.address)
    config = plugin.BlockgemmConfig(format="fp8_block", activation="none", exclude="lm_head")
    assert_is_on_the_server(load(tmp_path / "dense", quantization_config=config), reference)


def test_a_quantized_layer_never_stays_local(reference, cli, server, tmp_path, fails):
    cli("load", "fp8", "--fuse", "gate_up,experts")
    config = plugin.BlockgemmConfig(server.address, exclude=["lm_head", "o_proj"])
    with fails("NOT_FOUND", "o_proj.weight_scale_inv is quantized, so it cannot stay local"):
        load(tmp_path / "fp8", quantization_config=config)


@pytest.mark.parametrize(("exclude", "moved"), [(["experts"], 4), (["self_attn"], 1)])
def test_one_kind_of_layer_may_be_excluded(reference, cli, server, tmp_path, exclude, moved):
    cli("load", "dense", "-f", "fp8_block", "--fuse", "gate_up,experts")
    config = plugin.BlockgemmConfig(server.address, exclude=["lm_head", *exclude])
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        model = load(tmp_path / "dense", quantization_config=config)
    assert len(plugin.report(model).moved) == moved


def test_what_has_no_effect_is_reported(reference, cli, server, tmp_path):
    cli("load", "dense", "-f", "fp8_block", "--fuse", "gate_up,experts", "--include", "experts")
    config = plugin.BlockgemmConfig(server.address, activation="none")
    with (
        pytest.warns(RuntimeWarning, match="the linear layers stay local"),
        pytest.warns(RuntimeWarning, match="experts keep the Q"),
    ):
        load(tmp_path / "dense", quantization_config=config)

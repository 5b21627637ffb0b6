"""Checkpoints written by their producers' libraries, against those libraries' dequantization."""

import numpy as np
import pytest
from oracle import assert_holds, bias_of, decoded_weight, normal, quantize

import blockgemm

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

W = normal(256, 384)


def test_safetensors_own_types_for_fp4_and_e8m0(cli, client, tmp_path):
    q = quantize(W, "mxfp4")
    tensors = {
        "a.weight": torch.from_numpy(q.data).view(torch.float4_e2m1fn_x2),
        "a.weight_scale": torch.from_numpy(q.scales).view(torch.float8_e8m0fnu),
        "b.weight": torch.from_numpy(W).bfloat16(),
    }
    safetensors.save_file(tensors, tmp_path / "weights.safetensors")
    cli("load", "weights.safetensors", "--format", "mxfp8")
    assert_holds(client, "a", q.values)
    assert_holds(client, "b", quantize(tensors["b.weight"].float().numpy(), "mxfp8").values)


def test_gguf(cli, client, tmp_path):
    gguf = pytest.importorskip("gguf")
    kinds = gguf.GGMLQuantizationType
    # The library decodes NVFP4 but does not encode it. Any bytes will do, given positive scales.
    nvfp4 = np.random.default_rng(0).integers(0, 256, (40, 6, 36), np.uint8)
    nvfp4[..., :4] %= 0x7F
    stored = {
        "experts": (gguf.quantize(W.reshape(4, 64, 384), kinds.MXFP4), kinds.MXFP4),
        "nvfp4": (nvfp4.reshape(40, -1), kinds.NVFP4),
        "bf16": (gguf.quantize(W, kinds.BF16), kinds.BF16),
        "q8": (gguf.quantize(W, kinds.Q8_0), kinds.Q8_0),
    }
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_token_list(["a", "bc"])
    for name, (data, kind) in stored.items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    assert "unsupported type Q8_0" in cli("load", "model.gguf", "--format", "mxfp8")
    for name in ("experts", "nvfp4"):
        assert_holds(client, name, gguf.dequantize(*stored[name]))
    assert_holds(client, "bf16", quantize(gguf.dequantize(*stored["bf16"]), "mxfp8").values)


def calibrate(layer, scheme):
    """Sets the scales that llm-compressor's min-max observer would."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def observe(values, args, role):
        n, k = values.shape
        rows, columns = args.block_structure or (1, args.group_size or k)
        rows = n if args.strategy == "tensor" else rows
        blocks = values.reshape(n // rows, rows, k // columns, columns)
        global_scale = getattr(layer, f"{role}_global_scale", None)
        if global_scale is not None:
            global_scale.copy_(generate_gparam(values.min(), values.max()))
        if (scale := getattr(layer, f"{role}_scale", None)) is not None:
            found, _ = calculate_qparams(
                blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale
            )
            scale.copy_(found.reshape(scale.shape))

    with torch.no_grad():
        observe(layer.weight, scheme.weights, "weight")
        if scheme.input_activations:
            observe(torch.from_numpy(normal(8, 384)), scheme.input_activations, "input")


@pytest.mark.parametrize(
    ("preset", "format", "q", "static"),
    [
        ("NVFP4", "nvfp4", "nvfp4", True),
        ("NVFP4A16", "nvfp4", "none", False),
        ("MXFP4", "mxfp4", "mxfp4", False),
        ("MXFP4A16", "mxfp4", "none", False),
        ("MXFP8", "mxfp8", "mxfp8", False),
        ("FP8", "fp8_tensor", "fp8_tensor", True),
        ("FP8_DYNAMIC", "fp8_channel", "fp8_channel", False),
        ("FP8_BLOCK", "fp8_block", "fp8_block", False),
    ],
)
def test_compressed_tensors(cli, client, tmp_path, preset, format, q, static):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(384, 256) for name in ("proj", "head")})
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["head"])
    apply_quantization_config(model, config)
    calibrate(model.proj, model.proj.quantization_scheme)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(tmp_path)

    cli("load", tmp_path, "--format", "mxfp4")
    (info,) = client.list()
    assert (info.name, info.format, info.activation.format) == ("proj", format, q)
    assert (info.activation.input_scale is not None) == static
    compressor.decompress_model(model)
    assert_agrees(client, "proj", model.proj.weight)
    np.testing.assert_array_equal(bias_of(client, "proj")[0], model.proj.bias.detach())


def assert_agrees(client, name, dequantized):
    """To the precision of the library's own result."""
    held = torch.from_numpy(decoded_weight(client, name)[0])
    precision = 2 * torch.finfo(dequantized.dtype).eps
    torch.testing.assert_close(held, dequantized.detach().float(), rtol=precision, atol=0)


@pytest.mark.parametrize(
    ("recipe", "format"), [("NVFP4_DEFAULT_CFG", "nvfp4"), ("FP8_DEFAULT_CFG", "fp8_tensor")]
)
def test_modelopt(cli, client, tmp_path, recipe, format):
    transformers = pytest.importorskip("transformers")
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        architectures=["LlamaForCausalLM"],
    )
    model = transformers.LlamaForCausalLM(config)
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.arange(16)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path)
    cli("load", tmp_path)

    stored = safetensors.load_file(tmp_path / "model.safetensors")
    assert len(client.list()) == 7
    for info in client.list():
        part = {name.removeprefix(f"{info.name}."): value for name, value in stored.items()}
        assert info.format == format
        assert info.activation.input_scale == blockgemm.Multiplier(part["input_scale"])
        tensor = {"nvfp4": qtensor.NVFP4QTensor, "fp8_tensor": qtensor.FP8QTensor}[format]
        scales = {"scale": part["weight_scale"]}
        if format == "nvfp4":
            scales |= {"double_scale": part["weight_scale_2"], "block_sizes": {-1: 16}}
        dequantized = tensor(info.shape, torch.float32, part["weight"]).dequantize(**scales)
        assert_agrees(client, info.name, dequantized)

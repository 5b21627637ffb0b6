"""Downloaded models, with each layer checked against an emulation written in torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from oracle import FORMATS, assert_close

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
remote = pytest.importorskip("blockgemm.torch")

GPT2 = "openai-community/gpt2"
E2M1_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def e2m1(x):
    midpoints = (E2M1_GRID[1:] + E2M1_GRID[:-1]) / 2
    down, up = (torch.bucketize(x.abs(), midpoints, right=right) for right in (False, True))
    return E2M1_GRID[torch.where(down % 2 == 0, down, up)] * x.sign()


def emulate(matrix, format, is_weight):
    """Quantizes by a format's default recipe, and decodes. GPT-2's shapes fill whole blocks."""
    n, k = matrix.shape
    columns = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16, "fp8_block": 128}.get(format, k)
    rows = {"fp8_block": 128 if is_weight else 1, "fp8_tensor": n}.get(format, 1)
    x = matrix.reshape(n // rows, rows, k // columns, columns)
    largest = x.abs().amax((1, 3), keepdim=True)
    if format == "mxfp4":
        scale = (largest.double() / 3.5).log2().floor().exp2().float()
        decoded = e2m1(x / scale) * scale
    elif format == "mxfp8":
        scale = (largest * (1 / 448)).double().log2().ceil().exp2().float()
        decoded = e4m3(x / scale) * scale
    elif format == "nvfp4":
        overall = largest.amax() if is_weight else largest.amax(2, keepdim=True)
        divisor = torch.tensor(2688.0).div(overall)
        scale = e4m3(divisor * (largest * (1 / 6)))
        encode = (scale * divisor.reciprocal()).reciprocal().nan_to_num(posinf=0)
        decoded = e2m1(x * encode) * scale / divisor
    else:
        scale = largest / 448
        decoded = e4m3(x * scale.reciprocal() if format == "fp8_tensor" else x / scale) * scale
    return decoded.reshape(n, k)


@pytest.fixture(scope="module")
def folder():
    return hub.snapshot_download(
        GPT2, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )


@pytest.mark.parametrize("format", FORMATS)
def test_every_layer_of_a_loaded_gpt2_agrees_with_the_emulation(cli, client, folder, format):
    cli("load", folder, "--format", format, "--include", "h")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    originals = dict(model.named_modules())
    remote.offload(model, client)
    checked = []

    def check(name, x, y):
        weight = emulate(originals[name].weight.T, format, is_weight=True)
        expected = emulate(x[0], format, is_weight=False) @ weight.T + originals[name].bias
        assert_close(y[0].numpy(), expected.numpy())
        checked.append(name)

    for name, layer in model.named_modules():
        if isinstance(layer, remote.RemoteLinear):
            layer.register_forward_hook(lambda _, xs, y, name=name: check(name, xs[0], y))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        model(**tokenizer("We hold these truths to be self-evident", return_tensors="pt"))
    assert len(checked) == 48


def test_the_example_generates_text(bin_dir, folder):
    example = Path(__file__).parents[2] / "examples/language_model.py"
    flags = ["--server", bin_dir / "blockgemm-server", "--model", folder, "--prompt", "1, 2, 3, 4,"]
    environment = os.environ | {"PYTHONPATH": str(bin_dir.parent / "python")}
    text = subprocess.check_output([sys.executable, example, *flags], env=environment, text=True)
    assert "4, 5, 6, 7, 8" in text

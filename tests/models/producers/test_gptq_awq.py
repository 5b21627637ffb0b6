import copy
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")


@pytest.mark.parametrize("group_size", [32, 128])
@torch.no_grad()
def test_autoawq(judge, tiny, tmp_path, group_size):
    """Its kernels need a GPU, so this uses its rounding, its packing and its dequantization."""
    pytest.importorskip("awq")
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm
    from safetensors.torch import save_file

    dense = tiny(dtype=torch.float16)
    theirs, saved = copy.deepcopy(dense), copy.deepcopy(dense)
    settings = SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    for name, layer in dense.named_modules():
        if name.endswith("_proj"):
            rounded = copy.deepcopy(layer)
            rounded.weight.data, *groups = AwqQuantizer.pseudo_quantize_tensor(
                settings, layer.weight
            )
            scales, zeros = (each.T.contiguous() for each in groups)
            packed = WQLinear_GEMM.from_linear(rounded, 4, group_size, scales=scales, zeros=zeros)
            saved.set_submodule(name, packed)
            values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size)
            theirs.get_submodule(name).weight.copy_(values.T)
    saved.config.quantization_config = AwqConfig(q_group_size=group_size).to_transformers_dict()
    saved.config.save_pretrained(tmp_path)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    judge.right("AutoAWQ", f"GEMM, groups of {group_size}", dense, theirs, runs_q=False)


@pytest.fixture(autouse=True)
def room_to_work(monkeypatch, tmp_path):
    """GPTQModel writes logs where it runs, and needs two workers however few cores there are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")


def write(folder, dense, **options):
    """Calibrates for real, and returns what the library reads back."""
    library = pytest.importorskip("gptqmodel")
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="0", eos_token="2")
    for part in (dense, tokenizer):
        part.save_pretrained(folder / "dense")
    config = library.QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **options)
    model = library.GPTQModel.load(str(folder / "dense"), config)
    texts = torch.randint(3, 64, (8, 64), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in texts])
    model.save(str(folder))
    backend = "awq_torch" if options.get("method") == "awq" else "gptq_torch"
    return library.GPTQModel.load(str(folder), device="cpu", backend=backend).model


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("GPTQ", {"group_size": 128}),
        ("GPTQ, asymmetric", {"group_size": 32, "sym": False}),
        ("GPTQ v2, asymmetric", {"group_size": 64, "sym": False, "format": "gptq_v2"}),
        ("GPTQ by row, desc_act", {"group_size": -1, "desc_act": True}),
        ("AWQ", {"group_size": 64, "sym": False, "method": "awq", "format": "gemm"}),
    ],
)
def test_gptqmodel(judge, tiny, tmp_path, scheme, options):
    dense = tiny(dtype=torch.float16)
    judge.right("GPTQModel", scheme, dense, write(tmp_path, dense, **options))


def test_reordered_groups(judge, tiny, tmp_path):
    write(tmp_path, tiny(dtype=torch.float16), group_size=32, desc_act=True)
    judge.refused("GPTQModel", "GPTQ, desc_act", "g_idx shows reordered groups")

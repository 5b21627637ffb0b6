import gc

import pytest

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
auto_round = pytest.importorskip("auto_round")

NAME = "AutoRound"


@pytest.fixture(autouse=True)
def no_collecting(monkeypatch):
    """It collects garbage after every step, which would take most of the time."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


def quantizer(folder, dense, scheme, tokens, **options):
    """Rounds to nearest, with no tuning."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = models.WordLevel({str(i): i for i in range(64)}, "0")
    dense.save_pretrained(folder / "dense")  # It looks for more files where a model came from.
    return auto_round.AutoRound(
        read(folder / "dense"),
        tokenizer=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), pad_token="0"),
        scheme=scheme,
        iters=0,
        dataset=[tokens],
        nsamples=1,
        seqlen=tokens.shape[1],
        batch_size=1,
        device_map="cpu",
        amp=False,
        low_cpu_mem_usage=False,
        disable_opt_rtn=True,
        disable_model_free=True,
        enable_torch_compile=False,
        **options,
    )


def write(folder, dense, scheme, layout, tokens, **options):
    out = folder / "out"
    quantizer(folder, dense, scheme, tokens, **options).quantize_and_save(str(out), format=layout)
    for file in next(out.rglob("config.json")).parent.iterdir():
        file.rename(folder / file.name)


def read(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=torch.float32)


@pytest.mark.parametrize("scheme", ["MXFP4", "MXFP4_RCEIL", "MXFP8", "NVFP4"])
def test_schemes_that_it_reads_back(judge, tiny, tokens, tmp_path, scheme):
    dense = tiny()
    write(tmp_path, dense, scheme, "auto_round", tokens)
    judge.right(NAME, f"{scheme}, as auto_round", dense, read(tmp_path))


@pytest.mark.parametrize(
    ("scheme", "layout"),
    [
        *[(each, "auto_round") for each in ("FP8_STATIC", "FPW8A16", "FP8_BLOCK")],
        *[(each, "llm_compressor") for each in ("NVFP4", "FP8_STATIC")],
        ("FP8_BLOCK", "fp8"),
    ],
)
def test_schemes_for_other_readers(judge, tiny, tokens, tmp_path, scheme, layout):
    dense, theirs = tiny(), tiny()
    write(tmp_path, dense, scheme, layout, tokens)
    rounded = quantizer(tmp_path, dense, scheme, tokens).quantize()[0].state_dict()
    theirs.load_state_dict(
        {name.replace(".orig_layer", ""): w for name, w in rounded.items()}, strict=False
    )
    judge.right(NAME, f"{scheme}, as {layout}", dense, theirs, runs_q=False)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("layout", ["auto_round", "auto_gptq", "auto_awq"])
def test_int4(judge, tiny, tokens, tmp_path, layout, symmetric):
    dense, theirs, options = tiny(), tiny(), {"sym": symmetric, "group_size": 64}
    write(tmp_path, dense, "W4A16", layout, tokens, **options)
    rounded = quantizer(tmp_path, dense, "W4A16", tokens, **options).quantize()[0]
    theirs.load_state_dict(rounded.state_dict(), strict=False)
    scheme = f"W4A16{'' if symmetric else ', asymmetric'}, as {layout}"
    judge.right(NAME, scheme, dense, theirs, runs_q=False)


def test_a_mixture(judge, tiny, tokens, tmp_path):
    dense = tiny()
    write(tmp_path, dense, "MXFP4", "auto_round", tokens, layer_config={"self_attn": "MXFP8"})
    judge.right(NAME, "MXFP4 and MXFP8", dense, read(tmp_path))


@pytest.mark.parametrize(("scheme", "cause"), [("W8A16", "8-bit int"), ("MXINT4", "mx_int")])
def test_other_formats(judge, tiny, tokens, tmp_path, scheme, cause):
    write(tmp_path, tiny(), scheme, "auto_round", tokens)
    judge.refused(NAME, scheme, cause)

"""RemoteExperts against the transformers library's own modules, on small random models."""

import copy
import json

import numpy as np
import pytest
from checkpoints import write_model
from oracle import F32, quantize

import blockgemm

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
remote = pytest.importorskip("blockgemm.torch")

WEIGHT_ONLY = {"format": "mxfp4", "activation": "none"}
EXPERTS = "model.layers.0.mlp.experts"


def mxfp4(stack):
    """Of [L, N, K]."""
    return quantize(stack.detach().numpy().reshape(-1, stack.shape[2]), "mxfp4", weight=True)


def stacks(experts):
    """By name, as views of [L, N, K]."""
    turn = type(experts).__name__ == "GptOssExperts"
    held = {name: getattr(experts, name).data for name in ("gate_up_proj", "down_proj")}
    return {name: stack.transpose(1, 2) if turn else stack for name, stack in held.items()}


def build(kind, hidden=64, inner=32, experts=4, top_k=2, **more):
    """Its experts' weights are exact in MXFP4, so the server holds just what the model does."""
    sizes = {"vocab_size": 64, "num_hidden_layers": 2, "hidden_size": hidden, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": top_k}
    if kind == "gpt_oss":
        sizes |= {"intermediate_size": inner, "num_local_experts": experts}
    else:
        sizes |= {"moe_intermediate_size": inner, "num_experts": experts}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **more)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    for layer in model.model.layers:
        for parameter in layer.mlp.parameters():
            parameter.normal_(std=0.3)
        for stack in stacks(layer.mlp.experts).values():
            stack.copy_(torch.from_numpy(mxfp4(stack).values).reshape(stack.shape))
    return model


def assert_agree(y, expected):
    """The server rounds X and the gating's result to bf16, each by up to 2^-8."""
    assert y.shape == expected.shape
    assert ((y - expected).norm(dim=-1) <= 2**-6 * expected.norm(dim=-1)).all()


def assert_same_blocks(model, original):
    x = torch.randn(2, 9, model.config.hidden_size).bfloat16().float()
    for ours, theirs in zip(model.model.layers, original.model.layers, strict=True):
        assert isinstance(ours.mlp.experts, remote.RemoteExperts)
        outputs = [layer.mlp(x) for layer in (ours, theirs)]
        assert_agree(*(y[0] if isinstance(y, tuple) else y for y in outputs))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {}),
        ("gpt_oss", {"hidden": 96, "inner": 96, "experts": 32, "top_k": 4}),
        ("gpt_oss", {"hidden": 40, "inner": 50, "experts": 1, "top_k": 1, "swiglu_limit": 1.5}),
        ("qwen3_moe", {}),
        (
            "qwen3_moe",
            {"hidden": 72, "inner": 36, "experts": 16, "top_k": 8, "norm_topk_prob": True},
        ),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_a_live_models_experts(caller, kind, options):
    original = build(kind, **options)
    assert_same_blocks(
        remote.offload_experts(copy.deepcopy(original), caller, **WEIGHT_ONLY), original
    )


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("as_published", [True, False])
def test_experts_that_the_command_loaded(cli, client, tmp_path, kind, as_published):
    original = build(kind)
    original.save_pretrained(tmp_path, save_original_format=as_published)
    flags = ("--format", "mxfp4", "--activation", "none", "--include", "experts")
    cli("load", tmp_path, *flags, "--fuse", "gate_up,experts")
    assert len(client.list()) == 4
    model = remote.offload_experts(copy.deepcopy(original), client)
    assert_same_blocks(model, original)
    tokens = torch.arange(12)[None]
    logits = [each(tokens).logits.flatten() for each in (model, original)]
    assert_agree(*logits)


def test_gpt_oss_in_its_published_mxfp4(cli, client, tmp_path):
    original = build("gpt_oss")
    experts = original.get_submodule(EXPERTS)
    tensors = {}
    for name, stack in stacks(experts).items():
        codes, rows = mxfp4(stack), stack.shape[:2]
        tensors[f"{EXPERTS}.{name}_blocks"] = codes.data.reshape(*rows, -1, 16)
        tensors[f"{EXPERTS}.{name}_scales"] = codes.scales.reshape(*rows, -1)
        tensors[f"{EXPERTS}.{name}_bias"] = np.asarray(getattr(experts, f"{name}_bias"), F32)
    config = json.loads(original.config.to_json_string())
    write_model(tmp_path, tensors, config | {"quantization_config": {"quant_method": "mxfp4"}})
    cli("load", tmp_path)

    with torch.device("meta"):
        attached = remote.RemoteExperts.from_module(client, type(experts)(original.config), EXPERTS)
    x, ids, p = torch.randn(9, 64).bfloat16().float(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    assert_agree(attached(x, ids, p), experts(x, ids, p))
    assert attached(x.bfloat16(), ids, p.bfloat16()).dtype == torch.bfloat16


def test_what_the_server_would_compute_differently_is_refused(client, fails):
    def refused(model, message):
        with fails("INVALID_ARGUMENT", message):
            remote.offload_experts(model, client, **WEIGHT_ONLY)
        assert not isinstance(model.get_submodule(EXPERTS), remote.RemoteExperts)

    refused(build("qwen3_moe", hidden_act="gelu"), "gating")
    clamped = build("qwen3_moe")
    last = clamped.model.layers[1].mlp.experts
    last._apply_gate = lambda rows: type(last)._apply_gate(last, rows.clamp(max=100))
    refused(clamped, "gating")
    scaled = build("qwen3_moe")
    scaled.get_submodule(EXPERTS).scale = torch.nn.Parameter(torch.ones(4))
    refused(scaled, "not just")


class Handmade(torch.nn.Module):
    """No name in it is one that transformers uses, and its constants are in no attribute."""

    def __init__(self, between, shapes):
        super().__init__()
        self.between = between
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.randint(-8, 9, shape) / 4))

    def forward(self, x, ids, p):
        rows = torch.einsum("tk,tjkn->tjn", x, self.a[ids])
        if hasattr(self, "b"):
            rows = torch.cat([torch.einsum("tk,tjkn->tjn", x, self.b[ids]), rows], -1)
        y = torch.einsum("tji,tjni->tjn", self.between(rows), self.z[ids])
        return ((y + self.shift[ids]) * p[..., None]).sum(1)


def gated(formula):
    return lambda rows: formula(*rows.chunk(2, -1))


SILU = torch.nn.functional.silu
FORMULAS = {
    "silu": lambda rows: SILU(rows[..., ::2]) * rows[..., 1::2],
    "relu2": lambda rows: rows.relu().square(),
    "clamped_silu": gated(lambda g, u: SILU(g.clamp(max=2.5)) * u.clamp(-2.5, 2.5)),
    "capped_silu": gated(lambda g, u: SILU(g).clamp(max=3) * u.clamp(-3, 3)),
    "clamped_swiglu": gated(lambda g, u: SILU(1.3 * g.clamp(max=5)) / 1.3 * (u.clamp(-5, 5) + 1)),
    "situ": gated(lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh()),
}


@pytest.mark.parametrize(
    ("gating", "apart"), [*((each, False) for each in FORMULAS), ("situ", True)]
)
@torch.no_grad()
def test_experts_are_known_by_what_they_compute(client, gating, apart):
    torch.manual_seed(0)
    shapes = {"z": (3, 32, 32), "a": (3, 32, 32 if apart or gating == "relu2" else 64)}
    shapes |= {"shift": (3, 32)} | ({"b": (3, 32, 32)} if apart else {})
    original = torch.nn.Sequential(Handmade(FORMULAS[gating], shapes))
    remote.offload_experts(copy.deepcopy(original), client, "mxfp8", activation="none")
    model = remote.offload_experts(copy.deepcopy(original).to("meta"), client)
    assert f", {gating}, " in remote.report(model).moved["0"]
    x, ids, p = torch.randn(9, 32).bfloat16().float(), torch.randint(3, (9, 2)), torch.rand(9, 2)
    assert_agree(model[0](x, ids, p), original[0](x, ids, p))


def test_the_id_that_means_no_expert_adds_nothing(client):
    original = build("qwen3_moe").get_submodule(EXPERTS)
    experts = remote.RemoteExperts.from_module(client, original, "e", **WEIGHT_ONLY)
    x, p = torch.randn(2, 64).bfloat16().float(), torch.rand(2, 2)
    ids = torch.tensor([[4, 0], [1, 4]])
    assert_agree(experts(x, ids, p), original(x, ids % 4, p * (ids < 4)))


def test_experts_with_a_hook_within_them_stay(client):
    model = build("qwen3_moe")
    model.get_submodule(EXPERTS).act_fn.register_forward_hook(lambda _, xs, y: -y)
    with pytest.warns(RuntimeWarning, match="a module within it has a hook"):
        remote.offload_experts(model, client, **WEIGHT_ONLY)
    assert not isinstance(model.get_submodule(EXPERTS), remote.RemoteExperts)


def test_mismatches_replacement_and_gradients_are_errors(client, fails):
    with fails("NOT_FOUND", "--fuse"):
        remote.offload_experts(build("qwen3_moe"), client)
    model = remote.offload_experts(build("qwen3_moe"), client, **WEIGHT_ONLY)
    with fails("INVALID_ARGUMENT", "bias=False on the server"):
        remote.offload_experts(build("gpt_oss"), client)
    experts = model.get_submodule(EXPERTS)
    with fails("INVALID_ARGUMENT", "2 \\* inner"):
        remote.RemoteExperts(client, experts.gate_up, experts.gate_up)

    x, ids, p = torch.ones(1, 64), torch.tensor([[0]]), torch.ones(1, 1, requires_grad=True)
    with pytest.raises(RuntimeError, match="inference"):
        experts(x, ids, p).sum().backward()
    client.upload(experts.down.name, torch.ones(experts.down.shape), format="mxfp4")
    with pytest.raises(blockgemm.Error, match="FAILED_PRECONDITION"):
        experts(x, ids, p)


def test_experts_that_are_spread_over_servers(start_server):
    original = build("gpt_oss")
    with start_server("--share-weights") as a, start_server() as b, start_server() as c:
        with blockgemm.Client([a.address, b.address, c.address], copies=2) as client:
            model = remote.offload_experts(copy.deepcopy(original), client, **WEIGHT_ONLY)
            assert_same_blocks(model, original)
        b.process.kill()
        with blockgemm.Client([a.address, b.address, c.address], copies=2) as client:
            attached = remote.offload_experts(copy.deepcopy(original), client)
            assert remote.refresh(attached) == []
            assert_same_blocks(attached, original)

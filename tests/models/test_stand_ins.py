"""An offloaded layer behaves as the layer that it replaces, or stays local with a word."""

import copy
import functools
import signal

import pytest

import blockgemm

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("error::RuntimeWarning")]
torch = pytest.importorskip("torch")
remote = pytest.importorskip("blockgemm.torch")
nn, functional = torch.nn, torch.nn.functional

EXACT = {"format": "mxfp8", "activation": "none"}


def exact(model):
    """With values that MXFP8 holds, and that give exact sums with those of `sample`."""
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(torch.randint(-4, 5, parameter.shape) / 4)
    return model.eval()


def sample(*shape):
    return torch.randint(-4, 5, shape) / 4


def one_layer(layer=None):
    return exact(nn.Sequential(layer or nn.Linear(32, 32)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.v_proj = nn.Linear(32, 64), nn.Linear(32, 16)
        self.k_proj = nn.Linear(32, 16, bias=False)

    def forward(self, x):
        parts = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        return torch.cat([part.view(-1, 8) for part in parts])


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(32, 64), nn.Linear(32, 64)
        self.down_proj, self.act = nn.Linear(64, 32), act or nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


def assert_near(y, expected):
    """The inner values are rounded to bf16."""
    assert (y - expected).norm() <= 2**-7 * expected.norm()


@pytest.fixture
def calls(monkeypatch):
    """The kinds of the remote calls that were made."""
    made = []

    def counted(call):
        return lambda *arguments, **options: (
            made.append(call.__name__) or call(*arguments, **options)
        )

    monkeypatch.setattr(blockgemm.Client, "gemm", counted(blockgemm.Client.gemm))
    monkeypatch.setattr(blockgemm.Client, "ffn", counted(blockgemm.Client.ffn))
    return made


def test_hooks_are_kept_and_can_still_be_removed(client):
    model, x = one_layer(), sample(3, 32)
    plain = model(x)
    model[0].register_buffer("signs", sample(32))
    before = model[0].register_forward_pre_hook(lambda layer, xs: xs[0] * layer.signs)
    after = model[0].register_forward_hook(lambda _, xs, kw, y: 2 * y, with_kwargs=True)
    hooked = model(x)
    remote.offload(model, client, **EXACT)
    assert isinstance(model[0], remote.RemoteLinear)
    assert torch.equal(model(x), hooked)
    before.remove(), after.remove()
    assert torch.equal(model(x), plain)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ByHand(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class ScaledByAttribute(nn.Linear):
    scale = 1.0

    def __init__(self):
        super().__init__(32, 32)
        self.scale = 0.5

    def forward(self, x):
        return self.scale * super().forward(x)


class ScaledInEval(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 if self.training else 2)


class InFloat32(nn.Linear):
    def forward(self, x):
        return functional.linear(x.float(), self.weight.float(), self.bias.float())


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_features = self.out_features = 32
        self.register_buffer("codes", torch.ones(32, 32, dtype=torch.int8))

    def forward(self, x):
        return x @ self.codes.float()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.called = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        return self.called(x.to(self.called.weight.dtype)) + functional.linear(x, self.proj.weight)


def times_weight(x, layer):
    return x @ layer.weight


class ReaderThroughHelper(Reader):
    def forward(self, x):
        return self.called(x) + times_weight(x, self.proj)


class ReaderOfList(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj, self.called = nn.ModuleList([nn.Linear(32, 32)]), nn.Linear(32, 32)

    def forward(self, x):
        return self.called(x) + sum(x @ each.weight for each in self.proj)


def patched():
    layer = nn.Linear(32, 32)
    layer.forward = lambda x: nn.Linear.forward(layer, x.flip(-1))
    return layer


def hooked():
    layer = nn.Linear(32, 32)
    layer.register_forward_hook(lambda layer, _, y: y + layer.weight[0])
    return layer


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (patched, "0", "forward is set on the instance"),
        (hooked, "0", "a hook reads the weight"),
        (functools.partial(Doubling, 32, 32), "0", "Doubling has a forward of its own"),
        (ScaledByAttribute, "0", "a forward of its own"),
        (functools.partial(ScaledInEval, 32, 32), "0", "a forward of its own"),
        (functools.partial(InFloat32, 32, 32), "0", "a forward of its own"),
        (Packed, "0", "packed"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), "0", "computed"),
        (Reader, "0.proj", "Reader reads the weight"),
        (ReaderThroughHelper, "0.proj", "reads the weight"),
        (ReaderOfList, "0.proj.0", "reads the weight"),
    ],
)
def test_what_cannot_move_stays_with_a_reason(client, make, name, reason):
    model, x = one_layer(make()), sample(3, 32)
    expected = model(x)
    with pytest.warns(RuntimeWarning, match=reason) as heard:
        remote.offload(model, client, **EXACT)
    assert heard[0].filename == __file__
    assert torch.equal(model(x), expected)
    report = remote.report(model)
    assert list(report.left) == [name]
    assert list(report.moved) == (["0.called"] if name != "0" else [])


def test_a_subclass_that_only_multiplies_moves(client):
    model, x = one_layer(ByHand(32, 32)), sample(3, 32)
    expected = model(x)
    assert torch.equal(remote.offload(model, client, **EXACT)(x), expected)
    assert "mxfp8, remote" in remote.report(model).moved["0"]


def test_weight_and_bias(client):
    original = one_layer(nn.Linear(32, 8)).bfloat16()
    layer = remote.offload(copy.deepcopy(original), client, **EXACT)[0]
    assert (layer.weight.shape, layer.weight.dtype) == ((8, 32), torch.bfloat16)
    assert torch.equal(layer.bias, original[0].bias)
    assert layer.half().weight.dtype == layer.bias.dtype == torch.float16
    for use in (lambda w: w.mul_(2), lambda w: w.data, lambda w: torch.cat([w, w])):
        with pytest.raises(RuntimeError, match="on a blockgemm server"):
            use(layer.weight)
    with pytest.warns(RuntimeWarning, match="no effect"):
        layer.weight = original[0].weight
    assert remote.offload(one_layer(nn.Linear(32, 8, False)), client, **EXACT)[0].bias is None


def test_the_activation_of_one_fused_layer_can_be_changed(client):
    model, x = remote.offload(exact(Attention()), client, **EXACT, fuse=True), torch.randn(3, 32)
    plain = model.v_proj(x)
    model.k_proj.activation = "mxfp8"
    rounded = client.gemm("qkv_proj", x, activation="mxfp8")
    assert torch.equal(model.k_proj(x), rounded[:, 64:80])
    assert torch.equal(model.v_proj(x), plain)
    assert not torch.equal(plain, rounded[:, 80:])


def test_autocast(client):
    model, x = one_layer(), sample(3, 32)
    offloaded = remote.offload(copy.deepcopy(model), client, **EXACT)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(offloaded(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize("fill", ["to_empty", "assign"])
def test_a_model_from_the_meta_device(client, fill):
    def build():
        return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))

    original, x = exact(build()), sample(3, 32)
    remote.offload(copy.deepcopy(original), client, **EXACT)
    with torch.device("meta"):
        model = build()
        with pytest.raises(blockgemm.Error, match="meta device"):
            remote.offload(model, client, **EXACT)
        remote.offload(model, client)
    if fill == "to_empty":
        model.to_empty(device="cpu")
    model[1].load_state_dict(original[1].state_dict(), assign=fill == "assign")
    assert torch.equal(model.to("cpu")(x), original(x))
    assert torch.equal(model[0].bias, original[0].bias)


def test_a_copy_works_and_saving_warns(client):
    model, x = exact(nn.Sequential(Mlp(), Attention())), sample(3, 32)
    remote.offload(model, client, **EXACT, fuse=True)
    twin = copy.deepcopy(model)
    assert torch.equal(twin(x), model(x))
    twin[0].act = nn.ReLU()
    assert not torch.equal(twin(x), model(x))
    with pytest.warns(RuntimeWarning, match="lacks the weights"):
        model.state_dict()
    with pytest.warns(RuntimeWarning, match="has no effect"):
        model.load_state_dict(nn.Sequential(Mlp()).state_dict(), strict=False)


def test_a_layer_with_two_names_stays_one(client):
    layer = nn.Linear(32, 32)
    model = remote.offload(nn.Sequential(layer, layer), client, **EXACT)
    assert model[0] is model[1]
    assert len(client.list()) == 1


def test_timeout(start_server, fails):
    with start_server() as server, blockgemm.Client(server.address) as client:
        model = remote.offload(one_layer(), client, **EXACT, timeout=0.2)
        server.process.send_signal(signal.SIGSTOP)
        try:
            with fails("DEADLINE_EXCEEDED"):
                model(sample(32))
        finally:
            server.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("pattern", "left"),
    [
        ("*.up_proj", ["0.up_proj", "1.up_proj"]),
        ("up_proj", ["0.up_proj", "1.up_proj"]),
        ("1", ["1.gate_proj", "1.up_proj", "1.down_proj"]),
        (r"re:0\.(up|down)", ["0.up_proj", "0.down_proj"]),
    ],
)
def test_exclude(client, pattern, left):
    model = remote.offload(nn.Sequential(Mlp(), Mlp()), client, **EXACT, exclude=pattern)
    assert remote.report(model).left == dict.fromkeys(left, "excluded")


def test_idle_options_and_missing_weights_warn(client, fails):
    with pytest.warns(RuntimeWarning, match="'up_prj' matches nothing"):
        remote.offload(Mlp(), client, **EXACT, exclude="up_prj")
    with pytest.warns(RuntimeWarning, match="nothing was fused"):
        remote.offload(Mlp(), client, fuse=True)
    remote.offload(Mlp(), client, **EXACT, fuse=True)
    with pytest.warns(RuntimeWarning, match="holds gate_proj twice"):
        remote.offload(Mlp(), client)
    client.delete("gate_up_proj"), client.delete("up_proj")
    with pytest.warns(RuntimeWarning, match=r"up_proj \(the server has no weight"):
        remote.offload(Mlp(), client)
    for option in ({"fuse": "kv"}, {"placement": "near"}, {"exclude": "re:("}):
        with fails("INVALID_ARGUMENT", f"{next(iter(option))} is"):
            remote.offload(Mlp(), client, **EXACT, prefix="new.", **option)
    assert not client.list("new.")


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_tensor"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fused_layers_multiply_once_and_give_the_same(client, calls, format, mode):
    model = exact(Attention())
    model.k_proj.weight *= 64  # It must not set the others' global scale.
    apart = remote.offload(copy.deepcopy(model), client, format, prefix="apart.")
    fused = remote.offload(copy.deepcopy(model), client, format, prefix="fused.", fuse="qkv")
    attached = remote.offload(model, client, prefix="fused.")
    assert [weight.name for weight in client.list("fused.")] == ["fused.qkv_proj"]
    assert attached.k_proj.bias is None
    assert torch.equal(attached.v_proj.bias, apart.v_proj.bias)
    with mode():
        for x in (sample(2, 3, 32), sample(1, 32)):
            expected = apart(x)
            calls.clear()
            assert torch.equal(fused(x), expected)
            assert torch.equal(attached(x), expected)
            assert calls == ["gemm", "gemm"]


class Overwriting(Attention):
    def forward(self, x):
        x = x.clone()
        q = self.q_proj(x)
        x *= 2
        return torch.cat([q, self.k_proj(x), self.v_proj(x + 1)], -1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fused_layers_whose_inputs_differ(client, mode):
    remote.offload(exact(Attention()), client, **EXACT, fuse="qkv")
    model = remote.offload(exact(Overwriting()), client)
    with mode():
        x = sample(3, 32)
        assert torch.equal(model(x), exact(Overwriting())(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hook", ["register_forward_pre_hook", "register_forward_hook"])
def test_a_hook_that_writes_to_the_input_of_fused_layers(client, mode, hook):
    def double(_, xs, *y):
        xs[0].mul_(2)

    original, x = exact(Attention()), sample(3, 32)
    model = remote.offload(exact(Attention()), client, **EXACT, fuse="qkv")
    for each in (model, original):
        getattr(each.k_proj, hook)(double)
    with mode():
        assert torch.equal(model(x.clone()), original(x.clone()))


def test_a_fused_weight_with_a_bias_that_no_layer_has_is_refused(client, fails):
    remote.offload(Attention(), client, **EXACT, fuse="qkv")
    model = Attention()
    model.q_proj.bias = model.v_proj.bias = None
    with fails("INVALID_ARGUMENT", "bias=True on the server"):
        remote.offload(model, client)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
def test_a_traced_model_keeps_its_layers_apart(client):
    model = exact(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)))
    remote.offload(model, client, **EXACT)
    x = sample(3, 32)
    traced = torch.jit.trace(lambda x: model(x), x, check_trace=False)
    for _ in range(3):  # It is optimized after its first runs.
        assert torch.equal(traced(x), model(x))


def test_a_hook_deep_within_a_fused_mlp_is_called(client):
    model = remote.offload(exact(Mlp(nn.Sequential(nn.SiLU()))), client, **EXACT, fuse="mlp")
    model.act[0].register_forward_hook(lambda _, xs, y: 0 * y)
    assert torch.equal(model(sample(32)), model.down_proj.bias)


@pytest.mark.parametrize(
    "hook", ["register_module_forward_pre_hook", "register_module_forward_hook"]
)
def test_a_global_hook_reaches_into_a_fused_mlp(client, calls, hook):
    def silence(module, xs, *y):
        return torch.zeros_like(xs[0]) if isinstance(module, nn.SiLU) else None

    model = remote.offload(exact(Mlp()), client, **EXACT, fuse="mlp")
    with getattr(nn.modules.module, hook)(silence):
        assert torch.equal(model(sample(32)), model.down_proj.bias)
    calls.clear()
    model(sample(32))
    assert calls == ["ffn"]


def test_a_whole_mlp_is_one_call_until_something_hooks_into_it(client, calls):
    original, x = exact(Mlp()), sample(2, 3, 32)
    model = remote.offload(copy.deepcopy(original), client, **EXACT, fuse="mlp")
    assert_near(model(x), original(x))
    assert calls == ["ffn"]
    for each in (model, original):
        each.act.register_forward_hook(lambda _, xs, y: -y)
    assert_near(model(x), original(x))
    assert calls == ["ffn", "gemm", "gemm"]


def test_an_mlp_with_another_gating_shares_only_its_first_product(client, calls):
    original, x = exact(Mlp(nn.GELU())), sample(3, 32)
    assert_near(remote.offload(copy.deepcopy(original), client, **EXACT, fuse=True)(x), original(x))
    assert calls == ["gemm", "gemm"]


@pytest.mark.parametrize(("fuse", "count"), [(False, 6), ("qkv,gate_up", 3), (True, 2)])
def test_it_compiles_as_one_graph(client, calls, fuse, count):
    model = remote.offload(exact(nn.Sequential(Mlp(), Attention())), client, **EXACT, fuse=fuse)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        for rows in (3, 5):
            expected = model(x := sample(rows, 32))
            calls.clear()
            assert torch.equal(compiled(x), expected)
            assert len(calls) == count


def test_placement(start_server, client, fails):
    with fails("FAILED_PRECONDITION", "cannot map"):
        remote.offload(Mlp(), client, **EXACT, placement="mapped")
    pytest.importorskip("blockgemm._mapped")
    with start_server("--share-weights") as server, blockgemm.Client(server.address) as sharing:
        device = "cpu" if sharing.info().device == "cpu" else "cuda"
        original, x = exact(nn.Sequential(Mlp(), Attention())).to(device), sample(3, 32).to(device)
        far = remote.offload(
            copy.deepcopy(original), sharing, "fp8_block", fuse=True, placement="remote"
        )
        near = remote.offload(original.to("meta"), sharing, fuse=True).to_empty(device=device)
        assert (far[1].k_proj.placement, near[1].k_proj.placement) == ("remote", "mapped")
        expected = far(x)
    assert torch.equal(near(x), expected)  # The server is gone.
    assert torch.equal(torch.compile(near, backend="aot_eager", fullgraph=True)(x), expected)


@pytest.mark.parametrize("adapters_first", [True, False])
@pytest.mark.parametrize("upload", [True, False])
def test_peft_adapters(client, adapters_first, upload):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["up_proj", "down_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    def offload(model):
        return remote.offload(model, client, fuse=True, **(EXACT if upload else {}))

    if not upload:
        remote.offload(exact(Mlp()), client, **EXACT, fuse=True)
    model = offload(adapt(exact(Mlp()))) if adapters_first else adapt(offload(exact(Mlp())))
    assert [weight.name for weight in client.list()] == ["down_proj", "gate_up_proj"]
    assert len(remote.report(model).moved) == 3
    x, original = sample(3, 32), adapt(exact(Mlp()))
    assert_near(model(x), original(x))
    with model.disable_adapter():
        assert_near(model(x), exact(Mlp())(x))
    with pytest.raises(RuntimeError, match="on a blockgemm server"):
        model.merge_adapter()


@pytest.mark.parametrize("options", [{"bias": "lora_only"}, {"modules_to_save": ["down_proj"]}])
def test_an_adapter_that_replaces_what_has_moved_is_refused(client, fails, tmp_path, options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up_proj"], **options)
    peft.get_peft_model(exact(Mlp()), config).save_pretrained(tmp_path)
    model = remote.offload(exact(Mlp()), client, **EXACT)
    with (
        pytest.warns(RuntimeWarning, match="lacks the weights"),
        fails("INVALID_ARGUMENT", "load the adapter before offloading"),
    ):
        peft.PeftModel.from_pretrained(model, tmp_path)


@pytest.mark.parametrize("options", [{"bias": "lora_only"}, {"init_lora_weights": "pissa"}])
def test_attaching_spares_what_an_adapter_has_changed(client, options):
    peft = pytest.importorskip("peft")
    remote.offload(exact(Mlp()), client, **EXACT)
    config = peft.LoraConfig(target_modules=["up_proj"], **options)
    model, x = peft.get_peft_model(exact(Mlp()), config).eval(), sample(3, 32)
    if "bias" in options:
        model.up_proj.base_layer.bias.data += 1
    expected = model(x)
    with pytest.warns(RuntimeWarning, match="the adapter"):
        remote.offload(model, client)
    assert_near(model(x), expected)
    assert isinstance(model.down_proj, remote.RemoteLinear)


def test_an_adapters_copy_of_a_head_stays_local(client):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["body"], modules_to_save=["head"])
    model = nn.ModuleDict({"body": nn.Linear(32, 32), "head": Mlp()})
    model = remote.offload(peft.get_peft_model(model, config), client, **EXACT)
    model.load_state_dict({}, strict=False)
    assert isinstance(model.body.base_layer, remote.RemoteLinear)
    assert type(model.head.modules_to_save.default.up_proj) is nn.Linear

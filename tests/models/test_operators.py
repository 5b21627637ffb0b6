"""torch.ops.blockgemm: mapped and remote calls give the same bits, compiled and captured too."""

import numpy as np
import pytest
from oracle import FORMATS, assert_close, normal, product, quantize

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
pytest.importorskip("blockgemm._mapped", reason="built without Python's headers")
attach = pytest.importorskip("blockgemm._operators.attach").attach
ops = torch.ops.blockgemm

N, K, EXPERTS, INNER = 200, 384, 6, 128


@pytest.fixture(scope="module")
def server(start_server):
    with start_server("--share-weights") as running:
        yield running


@pytest.fixture(scope="module")
def device(pytestconfig):
    return pytestconfig.getoption("--device").replace("hip", "cuda")


@pytest.fixture
def random(device):
    def make(*shape, dtype=torch.bfloat16, seed=0):
        return torch.from_numpy(normal(*shape, seed=seed)).to(device, dtype)

    return make


@pytest.fixture
def both(client, device):
    """Uploads a weight, and attaches to it in each placement."""

    def upload(name, *shape, format="fp8_block", **options):
        info = client.upload(name, normal(*shape) / 8, format=format, **options)
        return [attach(client, info, device=device, placement=how) for how in ("mapped", "remote")]

    return upload


def same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def routing(m, top_k, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(-1, EXPERTS, (m, top_k), generator=generator)
    return ids.to(device), torch.rand(m, top_k, generator=generator).to(device)


@pytest.mark.parametrize("activation", [None, "none"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_product_has_the_same_bits(both, random, format, activation):
    mapped, remote = both("w", N, K, format=format, activation=activation)
    for m in (0, 1, 5, 16, 70, 300):
        x = random(m, K)
        same(mapped.gemm(x), remote.gemm(x))
    x = random(2, 3, K, dtype=torch.float32)
    expected = product(normal(2, 3, K).reshape(6, K), normal(N, K) / 8, format, activation)
    assert_close(ops.gemm(x, mapped.handle).cpu().numpy().reshape(6, N), expected)


@pytest.mark.parametrize("format", [*FORMATS, "int4"])
def test_a_long_product_has_the_same_bits(both, random, format):
    """A GPU splits such a K, in an order that depends on the tactic."""
    mapped, remote = both("w", 3, 64, 4096, format=format, bias=normal(3, 64))
    for counts in ([1, 0, 0], [0, 40, 0], [9, 1, 30], [100, 100, 100]):
        x, groups = random(sum(counts), 4096), torch.tensor(counts)
        expected = remote.gemm(x, group_rows=groups)
        same(mapped.gemm(x, group_rows=groups), expected)
        same(mapped.gemm(x, group_rows=groups.to(x.device)), expected)


def test_every_option_has_the_same_bits(client, both, random):
    mapped, remote = both("w", N, K, format="nvfp4", bias=normal(N))
    x, c = random(K, 2, 5).permute(2, 1, 0), random(5, 2, N, dtype=torch.float16)
    x[1, 1, 7] = torch.nan
    for options in (
        {"c": c},
        {"c": c, "alpha": 0.5, "beta": -2.0, "out_dtype": torch.float32},
        {"bias": random(N, seed=1)},
        {"activation": "nvfp4:call"},
        {"activation": "none", "accumulation": "precise"},
        {"input_scale": 0.003},
        {"input_scale": 300.0, "scale_divides": True},
        {"tactic": client.tactics("w", 10)[-1].name},
    ):
        same(mapped.gemm(x, **options), remote.gemm(x, **options))
    for other in (x.half(), x.double(), x[0, 0], x.float()._neg_view()):
        same(mapped.gemm(other), remote.gemm(other))


@pytest.mark.parametrize("format", [*FORMATS, "fp8_tensor:e5m2"])
def test_a_quantized_x_has_the_same_bits(both, device, format):
    mapped, remote = both("w", N, K, format=format.split(":")[0])
    made = quantize(normal(6, K), format, weight=format == "nvfp4")
    codes = torch.from_numpy(made.data).to(device).view(2, 3, -1)
    options = {"x_format": format, "out_dtype": torch.float32}
    if made.scales is not None:
        scales = made.scales.view(np.uint8) if made.scales.itemsize == 1 else made.scales
        options["x_scales"] = torch.from_numpy(scales).to(device).view(2, 3, -1)
    if made.global_scale is not None:
        options |= {"input_scale": float(made.global_scale), "scale_divides": format == "nvfp4"}
    y = mapped.gemm(codes, **options)
    same(y, remote.gemm(codes, **options))
    weight = quantize(normal(N, K) / 8, format.split(":")[0], weight=True)
    assert_close(y.cpu().numpy().reshape(6, N), made.values @ weight.values.T)


@pytest.mark.parametrize("format", [*FORMATS, "int4"])
def test_a_layer_has_the_same_bits(both, random, device, format):
    firsts = both("gate_up", EXPERTS, 2 * INNER, 2048, format=format)
    seconds = both("down", EXPERTS, N, INNER, format=format, bias=normal(EXPERTS, N))
    pairs = list(zip(firsts, seconds, strict=True))
    for m, top_k in ((0, 2), (1, 2), (7, 3), (90, 2)):
        x, (ids, weights) = random(m, 2048), routing(m, top_k, device)
        for skewed in (ids, ids.clamp(max=0).int()):
            same(*(first.ffn(second, x, skewed, weights) for first, second in pairs))


def test_every_option_of_a_layer_has_the_same_bits(both, random, device):
    seconds = both("down", EXPERTS, N, INNER)
    gated, plain = both("gate_up", EXPERTS, 2 * INNER, K), both("up", EXPERTS, INNER, K)
    x, (ids, weights) = random(2, 4, K), routing(8, 2, device)
    for firsts, options in (
        (gated, {"gating": "clamped_swiglu", "gate_layout": "interleaved", "gating_alpha": 1.5}),
        (gated, {"gating_limit": 0.5, "out_dtype": torch.float32}),
        (gated, {"weights_on_input": True, "accumulation": "precise"}),
        (gated, {"gating": "gelu_tanh", "round_expert_outputs": True}),
        (plain, {"gating": "relu2"}),
    ):
        pairs = zip(firsts, seconds, strict=True)
        same(*(ops.ffn(x, a.handle, b.handle, ids, weights.half(), **options) for a, b in pairs))
    dense = zip(both("gate_up", 2 * INNER, K), both("down", N, INNER), strict=True)
    same(*(first.ffn(second, x) for first, second in dense))


def test_an_id_that_is_no_experts_gives_a_row_of_nan(both, random, device):
    first, second = both("gate_up", EXPERTS, 2 * INNER, K)[0], both("down", EXPERTS, N, INNER)[0]
    ids = torch.tensor([[0], [EXPERTS], [2**32], [-1]], device=device)
    y = first.ffn(second, random(4, K), ids, random(4, 1))
    assert y.isnan().all(1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("placement", [0, 1], ids=["mapped", "remote"])
def test_bad_calls_are_refused(both, random, device, fails, placement):
    weight, stack = both("w", N, K)[placement], both("stack", 2, 2 * INNER, K)[placement]
    down = both("down", 2, N, INNER)[placement]
    x, codes = random(4, K), torch.zeros(4, K, dtype=torch.uint8, device=device)
    ids, weights = torch.zeros(4, 2, dtype=torch.int32, device=device), random(4, 2)
    for cause, call in (
        ("x.* 383", lambda: weight.gemm(x[:, 1:])),
        ("x.*int32", lambda: weight.gemm(x.int())),
        ("c.*shape", lambda: weight.gemm(x, c=random(4, N + 1))),
        ("bias", lambda: weight.gemm(x, bias=random(N - 1))),
        ("alpha", lambda: weight.gemm(x, alpha=float("inf"))),
        ("activation", lambda: weight.gemm(x, activation="mxfp4")),
        ("accumulation", lambda: weight.gemm(x, accumulation="exact")),
        ("scales", lambda: weight.gemm(codes, x_format="fp8_block")),
        ("x_scales", lambda: weight.gemm(codes, x_format="fp8_block", x_scales=random(3, 4))),
        ("group_rows", lambda: stack.gemm(x)),
        ("group_rows", lambda: stack.gemm(x, group_rows=torch.tensor([5, -1]))),
        ("routing", lambda: stack.ffn(down, x)),
        ("expert_weights", lambda: stack.ffn(down, x, ids)),
        ("expert_ids", lambda: stack.ffn(down, x, ids[1:], weights[1:])),
        ("expert_ids", lambda: stack.ffn(down, x, weights, weights)),
        ("gating", lambda: stack.ffn(down, x, ids, weights, gating="tanh")),
        ("inner", lambda: stack.ffn(stack, x, ids, weights)),
        ("handle", lambda: ops.gemm(x, weight.handle.clone())),
    ):
        with fails("INVALID_ARGUMENT", cause):
            call()


@pytest.mark.parametrize("placement", [0, 1], ids=["mapped", "remote"])
def test_one_compiled_graph_serves_every_layer_and_every_m(both, random, device, placement):
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def block(x, weight, gate_up, down, ids, weights):
        return weight.gemm(x) + gate_up.ffn(down, x, ids, weights, gating="gelu_tanh")

    torch._dynamo.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=count)
    experts = both("gate_up", EXPERTS, 2 * INNER, K), both("down", EXPERTS, N, INNER)
    for format, m in (("fp8_block", 5), ("mxfp4", 9), ("nvfp4", 33)):
        layers = [each[placement] for each in (both(format, N, K, format=format), *experts)]
        arguments = random(m, K), *layers, *routing(m, 2, device)
        same(compiled(*arguments), block(*arguments))
    assert len(graphs) == 1


def test_there_is_no_gradient(both, random):
    weight = both("w", N, K)[0]
    y = weight.gemm(random(2, K).requires_grad_())
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()


def test_a_graph_replays_with_new_inputs_and_is_counted(server, both, random, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    weight, first, second = (
        both(name, *shape)[0]
        for name, shape in {"w": (K, K), "a": (6, 2 * INNER, K), "b": (6, N, INNER)}.items()
    )
    x, (ids, weights) = random(4, K), routing(4, 2, device)

    def step():
        return first.ffn(second, weight.gemm(weight.gemm(x)), ids, weights)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    before = server.metric("blockgemm_calls_total")
    for seed in range(1, 6):
        x.copy_(random(4, K, seed=seed))
        ids.copy_(routing(4, 2, device, seed)[0])
        graph.replay()
        same(y, step())
    assert server.metric("blockgemm_calls_total") - before == 5 * 2 * 3


def test_counts_on_the_gpu_that_do_not_add_up_give_nan(both, random, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    stack = both("stack", 2, N, K)[0]
    assert stack.gemm(random(4, K), group_rows=torch.tensor([9000, 1], device=device)).isnan().all()


def test_the_compilers_own_graphs_hold_mapped_calls(both, random, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    weight = both("w", K, K)[0]

    def block(x):
        return weight.gemm(weight.gemm(x).abs())

    torch._dynamo.reset()
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):  # It warms up, records, and then replays.
        x = random(5, K, seed=seed)
        same(compiled(x), block(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]

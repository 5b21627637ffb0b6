"""Remote calls in the order of a stream. The server is on the CPU, and X on the tests' device."""

import os
import signal

import pytest
from oracle import normal, quantize

import blockgemm
from blockgemm.testing import LocalServer

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
pytest.importorskip("blockgemm._mapped", reason="built without Python's headers")
remote = pytest.importorskip("blockgemm.torch")
ops = torch.ops.blockgemm

N, K = 40, 256


@pytest.fixture(scope="module")
def server(bin_dir):
    with LocalServer(bin_dir / "blockgemm-server", "--shm", device="cpu") as running:
        yield running


@pytest.fixture
def device(pytestconfig, monkeypatch):
    """Without a GPU, the CPU's stand-in for a doorbell takes the same path."""
    device = torch.device(pytestconfig.getoption("--device"))
    monkeypatch.setattr("blockgemm._operators.ordered._DEVICE_TYPE", device.type)
    return device


@pytest.fixture
def random(device):
    def make(*shape, dtype=torch.bfloat16, seed=0):
        return torch.from_numpy(normal(*shape, seed=seed)).to(device, dtype)

    return make


def upload(client, device, name, *shape, **options):
    client.upload(name, normal(*shape) / 8, format="fp8_block")
    return remote.handle(client, name, device=device, placement="remote", **options)


def ordered(client, monkeypatch, call):
    """The result of a first call, which waits, and of a second, which must not."""
    first = call()
    with monkeypatch.context() as patch:
        patch.setattr(client, "gemm", None)
        patch.setattr(client, "ffn", None)
        second = call()
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert first.isfinite().all()


@pytest.mark.parametrize("transport", ["client", "shm_client"])
def test_every_operand_arrives(request, transport, device, random, monkeypatch):
    caller = request.getfixturevalue(transport)
    w, stack = upload(caller, device, "w", N, K), upload(caller, device, "stack", 2, 2 * K, K)
    down = upload(caller, device, "down", 2, N, K)
    x, made = random(2, 3, K), quantize(normal(6, K), "fp8_block")
    codes, scales = (
        torch.from_numpy(a).to(device).view(2, 3, -1) for a in (made.data, made.scales)
    )
    c, bias = random(2, 3, N, dtype=torch.float16), random(N, dtype=torch.float64)
    ids, weights = torch.tensor([[0, 1], [-1, 1], [1, 1]] * 2, device=device), random(6, 2)
    for call in (
        lambda: ops.gemm(x, w),
        lambda: ops.gemm(random(K, 3000).T, w, out_dtype=torch.float32),
        lambda: ops.gemm(random(K + 1, dtype=torch.float16)[1:], w),
        lambda: ops.gemm(x.double(), w, c, bias, alpha=2.0, activation="none"),
        lambda: ops.gemm(codes, w, c, bias, x_scales=scales, x_format="fp8_block"),
        lambda: ops.gemm(x, stack, group_rows=torch.tensor([1, 5])),
        lambda: ops.ffn(x, stack, down, ids, weights, gating="gelu_tanh"),
        lambda: ops.ffn(x, stack, down, ids, weights, weights_on_input=True),
    ):
        ordered(caller, monkeypatch, call)


def test_a_stack_that_is_spread_over_servers(bin_dir, server, client, device, random, monkeypatch):
    with (
        LocalServer(bin_dir / "blockgemm-server", device="cpu") as other,
        blockgemm.Client([server.address, other.address], copies=1) as spread,
    ):
        stack = upload(spread, device, "stack", 4, 2 * K, K)
        down = upload(spread, device, "down", 4, N, K)
        x, weights = random(3, K), random(3, 2)
        ids = torch.tensor([[0, 3], [-1, 1], [2, 2]], device=device)
        ordered(spread, monkeypatch, lambda: ops.ffn(x, stack, down, ids, weights))


def test_a_failure_gives_nan_and_is_raised_by_the_next_call(server, client, device, random, fails):
    w, x = upload(client, device, "w", N, K), random(3, K)
    with fails("INVALID_ARGUMENT", "x.shape"):
        ops.gemm(x[:, 1:], w)
    ops.gemm(x, w)
    with blockgemm.Client(server.address) as other:
        other.upload("w", normal(N, K), format="fp8_block")
    assert ops.gemm(x, w).isnan().all()
    with fails("FAILED_PRECONDITION", "version"):
        ops.gemm(x, w)
    remote.raise_pending(client)


def test_a_delete_does_not_overtake_earlier_calls(client, device, random, fails):
    w, x = upload(client, device, "w", N, K), random(3, K)
    results = [ops.gemm(x, w) for _ in range(20)]
    client.delete("w")
    assert all(torch.equal(y, results[0]) for y in results)
    with fails("NOT_FOUND"):
        ops.gemm(x, w)


@pytest.mark.parametrize("shm", [False, True], ids=["grpc", "shm"])
def test_a_frozen_or_dead_server_releases_the_stream(bin_dir, device, random, fails, shm):
    with (
        LocalServer(bin_dir / "blockgemm-server", "--shm", device="cpu") as server,
        blockgemm.Client(server.address, shm=shm) as client,
    ):
        w, x = upload(client, device, "w", N, K, timeout=5), random(3, K)
        expected = ops.gemm(x, w)
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)
        try:
            assert ops.gemm(x, w).isnan().all()
        finally:
            server.process.send_signal(signal.SIGCONT)
        with fails("DEADLINE_EXCEEDED"):
            remote.raise_pending(client)
        assert torch.equal(ops.gemm(x, w), expected)

        server.process.kill()
        server.process.wait()
        assert ops.gemm(x, w).isnan().all()
        with fails("UNAVAILABLE"):
            client.close()


def test_a_graph_holds_calls_and_outlasts_a_restart(bin_dir, device, random, fails, tmp_path):
    if device.type == "cpu":
        pytest.skip("needs a GPU")
    flags = "--shm", "--store", tmp_path / "store", "--listen", f"unix:{tmp_path}/socket"

    def start():
        return LocalServer(bin_dir / "blockgemm-server", *flags, device="cpu")

    with start() as server, blockgemm.Client(server.address, shm=True) as client:
        w, up = upload(client, device, "w", K, K), upload(client, device, "up", 2, 2 * K, K)
        down = upload(client, device, "down", 2, N, K)
        x, ids, weights = random(3, K), torch.zeros(3, 1, dtype=int, device=device), random(3, 1)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ops.ffn(ops.gemm(x, w) * 2, up, down, ids, weights)

        def check(seed):
            x.copy_(random(3, K, seed=seed))
            ids.fill_(seed % 2)
            graph.replay()
            routing = {"expert_ids": ids, "expert_weights": weights}
            assert torch.equal(y, client.ffn("up", "down", client.gemm("w", x) * 2, **routing))

        for seed in range(20):
            check(seed)
        server.process.kill()
        server.process.wait()
        graph.replay()
        assert y.isnan().all()
        with fails("UNAVAILABLE"):
            remote.raise_pending(client)
        with start():
            check(21)

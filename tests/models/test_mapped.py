"""The life of a mapped weight: who may map it, who holds it, and what the server sees of it."""

import gc
import re
import subprocess
import sys
import time
import urllib.request
import warnings

import pytest
from oracle import normal

import blockgemm

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
pytest.importorskip("blockgemm._mapped", reason="built without Python's headers")
attach = pytest.importorskip("blockgemm._operators.attach").attach

W = normal(64, 128)
OWNER, COMPUTE = "owner-0123456789abcdef", "compute-0123456789abcdef"


@pytest.fixture(scope="module")
def server(start_server):
    with start_server("--share-weights") as running:
        yield running


@pytest.fixture(scope="module")
def device(pytestconfig):
    return pytestconfig.getoption("--device").replace("hip", "cuda")


@pytest.fixture
def x(device):
    return torch.from_numpy(normal(3, 128)).to(device)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def series(server, pattern):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        server.metrics_url
    ) as page:
        return sum(map(float, re.findall(rf"^{pattern} (\S+)$", page.read().decode(), re.M)))


def test_a_caller_goes_on_after_the_server_is_killed(start_server, device, x, tmp_path):
    flags = "--share-weights", "--listen", f"unix:{tmp_path}/socket"
    with start_server(*flags) as doomed, blockgemm.Client(doomed.address) as client:
        weight = attach(client, client.upload("w", W, format="mxfp4"), device=device)
        assert (weight.placement, weight.reason) == ("mapped", None)
        expected = client.gemm("w", x), client.gemm("w", x[:1], alpha=2)
        doomed.process.kill()
        doomed.process.wait()
        assert torch.equal(weight.gemm(x), expected[0])
        assert torch.equal(weight.gemm(x[:1], alpha=2.0), expected[1])

        with start_server(*flags), blockgemm.Client(doomed.address) as other:
            other.upload("w", -W, format="mxfp4")
            eventually(lambda: reaches(client))
            again = attach(client, "w", device=device, placement="mapped")
            assert torch.equal(again.gemm(x), -expected[0])
            assert torch.equal(weight.gemm(x), expected[0])


def reaches(client):
    try:
        return bool(client.info())
    except blockgemm.Error:
        return False


def test_the_ledger_gets_back_what_a_killed_caller_held(server, client, bin_dir, pytestconfig):
    info = client.upload("w", W, format="mxfp4")
    script = """if True:
        import sys, blockgemm
        from blockgemm import _mapped
        from blockgemm.v1 import blockgemm_pb2 as pb
        server = blockgemm.Client(sys.argv[1])._replicas.only
        ticket = server.ask("OpenMapping", pb.OpenMappingRequest(), None)
        weight = _mapped.map(_mapped.open(ticket.socket, ticket.ticket, sys.argv[2], 1), "w", "")
        print("mapped", flush=True)
        input()
    """
    command = [sys.executable, "-c", script, server.address, pytestconfig.getoption("--device")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=bin_dir.parent / "python", **pipes) as caller:
        try:
            assert caller.stdout.readline() == b"mapped\n"
            client.delete("w")
            assert client.info().weight_bytes == info.device_bytes
            assert server.metric("blockgemm_mapped_callers") == 1
        finally:
            caller.kill()
    eventually(lambda: client.info().weight_bytes == 0)
    assert server.metric("blockgemm_mapped_callers") == 0


def test_a_mapped_weight_survives_being_replaced_and_deleted(client, device, x, fails):
    kept = attach(client, client.upload("kept", W, format="nvfp4"), device=device)
    size = client.info().weight_bytes
    first = attach(client, client.upload("w", W, format="nvfp4"), device=device)
    expected, stale = first.gemm(x), first.info
    second = attach(client, client.upload("w", -W, format="nvfp4"), device=device)
    with fails("FAILED_PRECONDITION", "cannot map w: version"):
        attach(client, stale, device=device, placement="mapped")
    client.delete("w")
    client.upload("tenant", 2 * W, format="nvfp4")  # It would get the memory of either.
    assert client.info().weight_bytes == 4 * size
    assert torch.equal(first.gemm(x), expected)
    assert torch.equal(second.gemm(x), -expected)

    handle = second.handle
    del first, second
    gc.collect()
    eventually(lambda: client.info().weight_bytes == 3 * size)
    assert torch.equal(torch.ops.blockgemm.gemm(x, handle), -expected)
    del handle
    eventually(lambda: client.info().weight_bytes == 2 * size)
    assert torch.equal(kept.gemm(x), expected)


def test_only_an_owner_may_map(start_server, device, x, fails, tmp_path):
    (tmp_path / "tokens").write_text(f"{OWNER}\n{COMPUTE} compute\n")
    with (
        start_server("--share-weights", "--token-file", tmp_path / "tokens") as guarded,
        blockgemm.Client(guarded.address, token=OWNER) as owner,
        blockgemm.Client(guarded.address, token=COMPUTE) as compute,
    ):
        mapped = attach(owner, owner.upload("w", W, format="mxfp4"), device=device)
        with fails("PERMISSION_DENIED", "cannot map w: .*compute"):
            attach(compute, "w", device=device, placement="mapped")
        remote = attach(compute, "w", device=device)
        assert (mapped.placement, remote.placement) == ("mapped", "remote")
        assert "compute" in remote.reason
        assert torch.equal(remote.gemm(x), mapped.gemm(x))


def test_auto_is_remote_without_a_word_if_the_server_does_not_share(start_server, device, fails):
    with start_server() as private, blockgemm.Client(private.address) as client:
        info = client.upload("w", W, format="mxfp4")
        with warnings.catch_warnings(action="error"):
            assert "--share-weights" in attach(client, info, device=device).reason
        with fails("FAILED_PRECONDITION", "--share-weights"):
            attach(client, info, device=device, placement="mapped")


def test_auto_warns_if_the_server_shares_and_the_caller_cannot_map(client, device, monkeypatch):
    info = client.upload("w", W, format="mxfp4")
    monkeypatch.delattr(blockgemm, "_mapped")
    monkeypatch.setitem(sys.modules, "blockgemm._mapped", None)
    monkeypatch.delitem(sys.modules, "blockgemm._operators.mapped", raising=False)
    with pytest.warns(RuntimeWarning, match="blockgemm-server"):
        assert attach(client, info, device=device).placement == "remote"


def test_mapped_calls_are_in_the_servers_metrics(server, client, device, x):
    calls = r'blockgemm_calls_total\{.*transport="mapped".*\}'
    before = series(server, calls)
    weight = attach(client, client.upload("w", normal(40, 128), format="mxfp8"), device=device)
    down = attach(client, client.upload("down", normal(24, 20), format="mxfp8"), device=device)
    for _ in range(70):
        weight.gemm(x)
    weight.ffn(down, x).cpu()
    assert series(server, calls) == before + 71
    labels = r'\{format="mxfp8",k="128",m="4",n="40",stage="device"\}'
    assert series(server, "blockgemm_gemm_duration_seconds_count" + labels) == 70
    assert series(server, "blockgemm_gemm_duration_seconds_sum" + labels) > 0
    assert series(server, r'blockgemm_ffn_duration_seconds_count\{.*inner="20".*"total".*\}') == 1

    weight.gemm(x).cpu()
    del weight, down  # The last call is collected when the caller hangs up.
    eventually(lambda: server.metric("blockgemm_mapped_callers") == 0)
    assert series(server, calls) == before + 72


def test_top_lists_mapped_layers_by_shape(server, client, cli, device, x):
    gate_up = attach(client, client.upload("g", normal(4, 96, 128), format="mxfp8"), device=device)
    down = attach(client, client.upload("d", normal(4, 24, 48), format="mxfp8"), device=device)
    ids = torch.tensor([[0, 1, 2, 3]] * 3, dtype=torch.int32, device=device)
    gate_up.ffn(down, x, expert_ids=ids, expert_weights=x[:, :4].contiguous()).cpu()
    labels = r'\{.*inner="48".*\}'
    assert series(server, "blockgemm_operations_total" + labels) == 2 * 12 * (96 * 128 + 24 * 48)
    read = series(server, "blockgemm_weight_read_bytes_total" + labels)
    assert read == 4 * (96 * (128 + 4) + 24 * (48 + 2))
    assert "  mapped mxfp8 m=4 n=24 k=128 inner=48 experts=4 top_k=4\n" in cli("top", "--total")

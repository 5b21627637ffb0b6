import csv
import itertools
import pickle
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import Layer, assert_close, normal, product

import blockgemm

W = normal(48, 96)
X = normal(3, 96)
Y = product(X, W, "mxfp4")


@pytest.fixture
def servers(start_server):
    with start_server("--shm") as first, start_server("--shm") as second:
        yield first, second


@pytest.fixture(params=["native", "grpcio"])
def both(request, servers):
    if request.param == "grpcio":
        request.getfixturevalue("without_native")
    with blockgemm.Client([server.address for server in servers]) as client:
        yield client


@pytest.fixture
def each(servers):
    with blockgemm.Client(servers[0].address) as a, blockgemm.Client(servers[1].address) as b:
        yield a, b


def kill(server):
    server.process.kill()
    server.process.wait()


def eventually(condition):
    patience = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < patience
        time.sleep(0.01)


def test_changes_reach_both_and_calls_take_turns(both, each):
    info = both.upload("w", W, format="mxfp4")
    assert [client.list() for client in each] == [[info], [info]]
    other = each[1].upload("w", -W, format="mxfp4")
    versions = [both.submit("w", X).result().version for _ in range(10)]
    assert versions.count(info.version) == versions.count(other.version) == 5
    both.delete("w")
    assert [client.list() for client in each] == [[], []]


def test_a_call_finds_the_one_that_has_the_weight_or_its_version(both, each, fails):
    info = each[0].upload("w", W, format="mxfp4")
    for _ in range(2):
        assert both.list() == [both.get("w")] == [info]
        assert_close(both.gemm("w", X), Y)
    each[1].upload("w", -W, format="mxfp4")
    for y in both.stream("w", [X] * 4, version=info.version):
        assert_close(y, Y)

    each[1].delete("w")
    both.delete("w")
    with fails("NOT_FOUND", "2 of 2 replicas"):
        both.delete("w")
    with fails("NOT_FOUND", "2 of 2 replicas"):
        both.gemm("w", X)


def test_replicas_that_differ_fail_get_and_can_be_listed_and_mended(
    bin_dir, servers, both, each, fails
):
    def diverge():
        return [c.upload("w", w, format="mxfp4") for c, w in zip(each, (W, -W), strict=True)]

    infos = diverge()
    for server, info in zip(servers, infos, strict=True):
        with fails("FAILED_PRECONDITION", f"{server.address} has {info.version}"):
            both.get("w")
    assert both.list() == sorted(infos, key=lambda info: info.version)
    assert both.upload("w", W, format="mxfp4") == both.get("w") == infos[0]

    diverge()
    address = ",".join(server.address for server in servers)
    subprocess.run([bin_dir / "blockgemm", "--server", address, "delete", "w"], check=True)
    with fails("NOT_FOUND", "2 of 2 replicas"):
        both.get("w")

    diverge()
    kill(servers[0])
    assert both.get("w") == infos[1]


def test_an_upload_fails_if_another_overtakes_it_on_one_replica(
    servers, both, each, monkeypatch, fails
):
    ask, rivals = blockgemm._transport.connection.Connection.ask, [each[0]]

    def ask_and_be_overtaken(server, *arguments):
        reply = ask(server, *arguments)
        if server.address == servers[0].address and rivals:
            rivals.pop().upload("w", -W, format="mxfp4")
        return reply

    monkeypatch.setattr(blockgemm._transport.connection.Connection, "ask", ask_and_be_overtaken)
    with fails("FAILED_PRECONDITION", "repeat the upload"):
        both.upload("w", W, format="mxfp4")
    assert both.upload("w", W, format="mxfp4") == each[0].get("w") == each[1].get("w")


def test_a_change_names_the_replica_that_missed_it(servers, both, each, fails):
    kill(servers[0])
    with pytest.raises(blockgemm.ReplicaError, match="UNAVAILABLE: 1 of 2 replicas") as caught:
        both.upload("w", W, format="mxfp4")
    assert list(pickle.loads(pickle.dumps(caught.value)).failures) == [servers[0].address]
    assert_close(both.gemm("w", X), Y)
    with fails("UNAVAILABLE", servers[0].address):
        both.delete("w")
    assert both.list() == each[1].list() == []
    kill(servers[1])
    for request in (both.list, both.info, lambda: both.gemm("w", X)):
        with fails("UNAVAILABLE", "2 of 2 replicas"):
            request()


def test_a_stream_keeps_its_promises(both, fails):
    both.upload("w", W, format="mxfp4")
    outputs = both.stream("w", [X, X[:, :63], X])
    assert_close(next(outputs), Y)
    with fails("INVALID_ARGUMENT", "^[^;]*x.*63"):
        next(outputs)
    with pytest.raises(ZeroDivisionError):
        list(both.stream("w", (X * (1 // divisor) for divisor in (1, 0))))
    counter = itertools.count()
    endless = both.stream("w", (X for _ in counter))
    next(endless)
    endless.close()
    both.close()
    assert next(counter) < 32


@pytest.mark.parametrize("kind", ["gemm", "ffn"])
def test_a_stream_fills_out_only_in_each_batchs_turn(both, kind):
    both.upload("w", W, format="mxfp4")
    both.upload("down", normal(48, 24), format="mxfp4")
    names = ["w"] if kind == "gemm" else ["w", "down"]
    xs = [normal(3, 96, seed=seed) for seed in range(4)]
    expected = [getattr(both, kind)(*names, x) for x in xs]
    all_sent = threading.Event()

    def batches():
        yield from xs
        all_sent.set()

    out = np.empty((3, 48), np.float32)
    outputs = (both.stream if kind == "gemm" else both.stream_ffn)(*names, batches(), out=out)
    for y, wanted in zip(outputs, expected, strict=True):
        all_sent.wait()
        both.close()  # Waits for the later calls.
        assert y is out
        np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize("shm", [False, True])
def test_killing_one_under_load_loses_no_call(servers, shm):
    layer = Layer("mxfp4", "none")
    routing = layer.routing(3)
    xs = [normal(3, 96, seed=seed) for seed in range(5)]
    stop, counts = threading.Event(), [0] * 6

    def load(index, answers, expected):
        for y, wanted in zip(answers, itertools.cycle(expected)):
            assert_close(y, wanted)
            counts[index] += 1
            if stop.is_set():
                return

    with (
        blockgemm.Client(",".join(server.address for server in servers), shm=shm) as client,
        ThreadPoolExecutor(len(counts)) as pool,
    ):
        client.upload("w", W, format="mxfp4")
        layer.upload(client)
        products = [product(x, W, "mxfp4") for x in xs]
        layers = [client.ffn("gate_up", "down", x, **routing) for x in xs]
        layer.check(layers[0], xs[0], **routing)
        ways = []
        for _ in range(2):
            ways += [
                ((client.gemm("w", x) for x in itertools.cycle(xs)), products),
                (client.stream("w", itertools.cycle(xs)), products),
                (
                    (client.ffn("gate_up", "down", x, **routing) for x in itertools.cycle(xs)),
                    layers,
                ),
            ]
        loads = [pool.submit(load, index, *way) for index, way in enumerate(ways)]
        try:
            eventually(lambda: min(counts) > 30 or any(each.done() for each in loads))
            kill(servers[0])
            goal = np.add(counts, 50)
            eventually(lambda: all(counts > goal) or any(each.done() for each in loads))
        finally:
            stop.set()
        for each in loads:
            each.result()


@pytest.mark.parametrize("transport", [("unary",), ("stream", "--depth", "4"), ("shm-copy",)])
def test_killing_one_under_the_commands_load_loses_no_call(
    bin_dir, servers, each, tmp_path, transport
):
    for client in each:
        client.upload("w", W, format="mxfp4")
    address = ",".join(server.address for server in servers)
    command = [bin_dir / "blockgemm", "--server", address, "perf", "w", "--clients", "2"]
    command += ["--warmup", "0", "--seconds", "2", "--csv", tmp_path / "perf.csv"]
    with subprocess.Popen([*command, "--transport", *transport]) as perf:
        eventually(
            lambda: servers[0].metric("blockgemm_merged_calls_sum") > 20 or perf.poll() is not None
        )
        kill(servers[0])
    assert perf.returncode == 0  # It checks answers itself.
    (run,) = csv.DictReader((tmp_path / "perf.csv").read_text().splitlines())
    assert int(run["checked"]) > int(run["refused"]) == 0


def test_a_listed_name_that_does_not_resolve_is_a_failed_replica(servers, each, fails):
    missing = "no..such:50051"  # An empty label fails without a query.
    with (
        blockgemm.Client([servers[0].address, missing]) as client,
        fails("UNAVAILABLE", f"1 of 2 replicas failed: {missing}"),
    ):
        client.upload("w", W, format="mxfp4")
    assert_close(each[0].gemm("w", X), Y)


def test_a_name_stands_for_its_hosts_as_they_come_and_go(
    servers, each, without_native, monkeypatch, fails
):
    ports = [int(server.address.rpartition(":")[2]) for server in servers]
    listed = ports[:1]

    def getaddrinfo(host, *_, **__):
        if not listed:
            raise socket.gaierror("no such name")
        found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", p)) for p in listed]
        return [*found, (socket.AF_INET6, socket.SOCK_STREAM, 6, "", ("::1", listed[0], 0, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(blockgemm._transport.grpcio_replicas, "_REFRESH_SECONDS", 0.05)
    with blockgemm.Client("dns:///pool.test:1") as client:
        client.upload("w", W, format="mxfp4")
        assert each[1].list() == []
        listed[:] = ports
        eventually(lambda: client.info().instance_id == each[1].info().instance_id)
        client.upload("v", W, format="mxfp4")
        assert [info.name for info in each[1].list()] == ["v"]

        listed.clear()
        assert_close(client.gemm("w", X), Y)
        with fails("UNAVAILABLE", "cannot resolve pool.test"):
            client.delete("w")

        listed[:] = ports[1:]
        kill(servers[0])
        client.delete("v")


def test_what_makes_no_sense_is_refused(both, fails):
    for address in ("", [], "localhost:1,", "dns:///localhost", "dns:///localhost:70000"):
        with fails("INVALID_ARGUMENT", "address"):
            blockgemm.Client(address)
    with fails("INVALID_ARGUMENT", "keep"):
        both.tune("w", 1, keep=True)
    both.close()
    with fails("FAILED_PRECONDITION", "closed"):
        both.list()


def test_a_delete_that_an_upload_overtook_on_one_says_so(both, each, fails, monkeypatch):
    both.upload("w", W, format="mxfp4")
    delete = both._delete

    def delete_and_be_overtaken(*arguments):
        delete(*arguments)
        each[0].upload("w", W, format="mxfp4")

    with monkeypatch.context() as patch, fails("FAILED_PRECONDITION", "lacks it, and others have"):
        patch.setattr(both, "_delete", delete_and_be_overtaken)
        both.delete("w")
    both.delete("w")
    assert both.list() == []

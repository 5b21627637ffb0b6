"""One table of faults, which every call path must meet alike.

The native path is also the C++ client's. grpcio is what an installation without it gets.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from freezing import frozen
from oracle import assert_close, normal, product

import blockgemm

W = normal(48, 96)
X = normal(3, 96)
Y = product(X, W, "mxfp4")
PATHS = ["native", "shm", "grpcio"]


@pytest.fixture
def connect():
    """Makes a client on a path, and closes it after the test."""
    pytest.importorskip("blockgemm._core", reason="built without Python's headers")
    with ExitStack() as stack:

        def make(path, address):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("blockgemm._transport.native.AVAILABLE", path != "grpcio")
                return stack.enter_context(blockgemm.Client(address, shm=path == "shm"))

        yield make


def eventually(condition):
    patience = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < patience
        time.sleep(0.02)


def outcome(request):
    try:
        request()
    except blockgemm.Error as error:
        return error.code.name
    return "OK"


@pytest.mark.parametrize("path", PATHS)
def test_the_first_call_after_a_restart_succeeds(start_server, connect, tmp_path, path):
    flags = ("--shm", "--store", tmp_path / "store", "--listen", f"unix:{tmp_path}/socket")
    with start_server(*flags) as server:
        client = connect(path, server.address)
        client.upload("w", W, format="mxfp4")
        assert_close(client.gemm("w", X), Y)
        server.process.kill()
    with start_server(*flags):
        assert_close(client.gemm("w", X), Y)
        assert_close(next(client.stream("w", [X])), Y)
    assert outcome(lambda: client.gemm("w", X)) == "UNAVAILABLE"
    with start_server(*flags):
        eventually(lambda: outcome(client.info) == "OK")
        assert_close(client.gemm("w", X), Y)


@pytest.mark.parametrize("path", PATHS)
def test_a_frozen_replica_costs_one_short_call_and_gets_calls_again_once_it_is_well(
    start_server, connect, path
):
    with start_server("--shm") as a, start_server("--shm") as b:
        client = connect(path, [a.address, b.address])
        client.upload("w", W, format="mxfp4")
        for _ in range(2):
            client.gemm("w", X)
        with frozen(b):
            eventually(lambda: outcome(lambda: client.gemm("w", X, timeout=1)) != "OK")
            time.sleep(2.5)  # Longer than any rest that ends without a probe.
            eventually(lambda: outcome(lambda: client.gemm("w", X, timeout=1)) == "OK")
            before = a.metric("blockgemm_calls_total")
            for _ in range(6):
                assert_close(client.gemm("w", X, timeout=4), Y)
            assert a.metric("blockgemm_calls_total") == before + 6
        instance = connect("native", b.address).info().instance_id
        eventually(lambda: client.info().instance_id == instance)


def test_nothing_waits_for_ever_on_a_frozen_server(start_server, connect):
    """All at once, since each takes fifteen seconds to give up."""
    with start_server("--shm") as well, start_server("--shm") as server:
        alone = {path: connect(path, server.address) for path in PATHS}
        pairs = {path: connect(path, [well.address, server.address]) for path in PATHS}
        for client in [*pairs.values(), *alone.values()]:
            client.upload("w", W, format="mxfp4")
            for _ in range(2):
                client.gemm("w", X)
        requests = {"in place": alone["shm"].in_place("w", X).run}
        for path, client in alone.items():
            requests |= {
                f"{path} call": lambda c=client: c.gemm("w", X),
                f"{path} stream": lambda c=client: next(c.stream("w", [X])),
                f"{path} upload": lambda c=client: c.upload("v", W, format="mxfp4"),
                f"{path} list": client.list,
            }
        expected = dict.fromkeys(requests, "UNAVAILABLE")
        for path, client in pairs.items():
            requests[f"{path} pair"] = lambda c=client: [c.gemm("w", X) for _ in range(2)]
            expected[f"{path} pair"] = "OK"
        with ThreadPoolExecutor(len(requests)) as pool, frozen(server):
            futures = {name: pool.submit(outcome, each) for name, each in requests.items()}
            assert {name: each.result(90) for name, each in futures.items()} == expected
        for client in alone.values():
            eventually(lambda c=client: outcome(lambda: c.gemm("w", X)) == "OK")


@pytest.mark.parametrize("path", ["native", "grpcio"])
def test_an_oversized_request_is_refused_before_it_is_sent(start_server, connect, fails, path):
    with start_server("--max-message-bytes", "3MiB") as server:
        client = connect(path, server.address)
        client.upload("w", normal(1, 1024), format="mxfp4")
        fits, oversized = (np.zeros((m, 1024), np.float32) for m in (700, 800))
        assert client.gemm("w", fits).shape == (700, 1)
        with fails("RESOURCE_EXHAUSTED", "max_message_bytes is 3145728"):
            client.gemm("w", oversized)
        outputs = client.stream("w", [fits, oversized])
        assert next(outputs).shape == (700, 1)
        with fails("RESOURCE_EXHAUSTED", "max_message_bytes is 3145728"):
            next(outputs)
        assert server.metric("blockgemm_calls_total") == 2


@pytest.mark.parametrize("path", PATHS)
def test_y_may_replace_its_own_c_or_x(server, client, connect, path):
    w, x = normal(96, 96), normal(700, 96)
    client.upload("w", w, format="mxfp4")
    caller, expected = connect(path, server.address), client.gemm("w", x, c=x)
    assert caller.gemm("w", x, c=x, out=x) is x
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("path", PATHS)
def test_an_interrupt_ends_a_wait(start_server, connect, path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with start_server("--shm") as server:
        client = connect(path, server.address)
        client.upload("w", W, format="mxfp4")
        handler = signal.signal(signal.SIGALRM, interrupt)
        try:
            with frozen(server), pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                client.gemm("w", X)
        finally:
            signal.signal(signal.SIGALRM, handler)
        assert_close(client.gemm("w", X), Y)


@pytest.mark.parametrize("path", ["native", "grpcio"])
def test_what_is_no_grpc_server_is_unavailable(connect, fails, path):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        with fails("UNAVAILABLE"):
            connect(path, f"127.0.0.1:{listener.getsockname()[1]}").gemm("w", X)


def test_a_stock_client_may_ping_an_idle_connection(server):
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.keepalive_time_ms", 1000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    with grpc.insecure_channel(server.address, options) as channel:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
        states = []
        channel.subscribe(states.append)
        time.sleep(5)  # A third ping that is not allowed would end the connection.
        assert set(states) == {grpc.ChannelConnectivity.READY}


MOVE = """
import signal, sys, time
import blockgemm, numpy as np
from blockgemm.testing import LocalServer

program, hosts, name, how = sys.argv[1:]
x = np.ones((1, 32), "f4")

def start(ip, port):
    server = LocalServer(program, "--listen", f"{ip}:{port}", device="cpu")
    with blockgemm.Client(server.address) as direct:
        direct.upload("w", x, format="mxfp4")
    with open(hosts, "r+") as file:
        file.write(f"{ip} pod.test\\n")
    return server

with start("127.0.0.2", 0) as old:
    port = old.address.rpartition(":")[2]
    client = blockgemm.Client(f"{name}:{port}")
    client.gemm("w", x)
    old.process.send_signal(getattr(signal, how))
    try:
        with start("127.0.0.3", port) as new:
            time.sleep(1)
            client.gemm("w", x, timeout=12)  # Sooner than silence alone would be noticed.
            assert new.metric("blockgemm_calls_total") == 1
    finally:
        old.process.kill()
"""


@pytest.mark.parametrize("name", ["pod.test", "dns:///pod.test"])
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_a_call_follows_a_server_to_its_new_ip(bin_dir, tmp_path, name, how):
    """In a namespace of its own, where it can write /etc/hosts. A stopped server is silent."""
    pytest.importorskip("blockgemm._core", reason="built without Python's headers")
    hosts = tmp_path / "hosts"
    hosts.touch()
    private = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    if subprocess.run([*private, "true"], capture_output=True).returncode != 0:
        pytest.skip("needs a mount namespace")
    script = [sys.executable, "-c", MOVE, bin_dir / "blockgemm-server", hosts, name, how]
    environment = os.environ | {"PYTHONPATH": str(bin_dir.parent / "python")}
    subprocess.run([*private, *script], env=environment, check=True, timeout=300)

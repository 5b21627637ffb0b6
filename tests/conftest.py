"""Fixtures for the tests that drive real programs: a server, a client and the command."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

ROOT = Path(__file__).parent.parent


def pytest_addoption(parser):
    programs = ROOT / "bin" if (ROOT / "bin").is_dir() else ROOT / "build/bin"
    parser.addoption("--bin-dir", type=Path, default=programs, help="the folder of the programs")
    parser.addoption("--device", default="cpu", help="the server's device, such as cuda:0")


def pytest_configure(config):
    # In a build and in the bundle alike, the package lies beside the programs. It can be
    # imported only from here on, so the fixtures import it themselves.
    sys.path.insert(0, str(config.getoption("--bin-dir").resolve().parent / "python"))


@pytest.fixture(scope="session")
def bin_dir(pytestconfig):
    return pytestconfig.getoption("--bin-dir").resolve()


@pytest.fixture(scope="session")
def start_server(bin_dir, pytestconfig):
    from blockgemm.testing import LocalServer

    device = pytestconfig.getoption("--device")
    return lambda *flags: LocalServer(bin_dir / "blockgemm-server", *flags, device=device)


@pytest.fixture(scope="session")
def server(start_server):
    with start_server("--shm") as running:
        yield running


@pytest.fixture
def client(server):
    """A client of a server that holds no weights."""
    import blockgemm

    with blockgemm.Client(server.address) as connected:
        yield connected
        for weight in connected.list():
            connected.delete(weight.name)


@pytest.fixture
def cli(bin_dir, server, client, tmp_path):
    """Runs the command in tmp_path. Returns its output, or with `fails` its message."""

    def run(*arguments, fails=False):
        command = [bin_dir / "blockgemm", "--server", server.address, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, errors="replace", timeout=300
        )
        assert done.returncode >= 0, done.stderr
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture
def shm_client(server, client):
    import blockgemm

    pytest.importorskip("blockgemm._core", reason="built without Python's headers")
    with blockgemm.Client(server.address, shm=True) as connected:
        yield connected


@pytest.fixture
def without_native(monkeypatch):
    """Clients made from now on are those of an installation without the native module."""
    monkeypatch.setattr("blockgemm._transport.native.AVAILABLE", False)


@pytest.fixture
def grpcio_client(server, client, without_native):
    import blockgemm

    with blockgemm.Client(server.address) as connected:
        yield connected


@pytest.fixture(params=["client", "shm_client", "grpcio_client"])
def caller(request):
    """A client on each transport."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def fails():
    """Expects a blockgemm.Error with a code, given by name."""
    import blockgemm

    @contextmanager
    def expect(code, match=None):
        with pytest.raises(blockgemm.Error, match=match) as caught:
            yield
        assert caught.value.code == grpc.StatusCode[code], caught.value

    return expect


@pytest.fixture
def server_without_models(server, client):
    """The address of a proxy to `server` that, like a release from before models, lacks them."""

    class Proxy(grpc.GenericRpcHandler):
        def service(self, details):
            def forward(requests, context):
                try:
                    yield from channel.stream_stream(details.method)(requests)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return (
                None
                if "Model" in details.method
                else grpc.stream_stream_rpc_method_handler(forward)
            )

    with (
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(8) as pool,
    ):
        proxy = grpc.server(pool, [Proxy()])
        port = proxy.add_insecure_port("127.0.0.1:0")
        proxy.start()
        yield f"127.0.0.1:{port}"
        proxy.stop(None).wait()


@pytest.fixture(scope="session")
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait

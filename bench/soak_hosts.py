"""The servers of soak_faults.py, and what is done to them.

A fault is a context manager: it holds for the body, and is lifted afterwards. Each touches only
processes that the soak started, on addresses of loopback.
"""

import contextlib
import random
import resource
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from soak import require

import blockgemm
from blockgemm.testing import LocalServer

TOKEN = "made-up-for-the-soak"
PATIENCE_SECONDS = 90
MAX_MESSAGE_BYTES = 4 << 20
STEADY = "steady"  # A weight that is never replaced.


def wait_until(condition: Callable[[], object], failure: Callable[[], str]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"FAILED: {failure()}")
        time.sleep(0.02)


class Holdings(NamedTuple):
    descriptors: int
    threads: int
    library_threads: int  # gRPC starts these as it needs them, names them, and keeps them.
    resident: int

    @classmethod
    def of(cls, pid: int) -> "Holdings":
        process = psutil.Process(pid)
        own, names = Path(f"/proc/{pid}/comm").read_text(), []
        for task in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):  # It may have ended since.
                names.append((task / "comm").read_text())
        threads = names.count(own) + names.count("calls\n")
        return cls(process.num_fds(), threads, len(names) - threads, process.memory_info().rss)


class Host:
    """A server that comes back with the same addresses and the same store."""

    def __init__(self, bin_dir: Path, device: str, folder: Path, *, tls: bool = False) -> None:
        folder.mkdir()
        self.bin_dir, self.device, self.folder = bin_dir, device, folder
        self.tokens = folder / "tokens"
        self.tokens.write_text(TOKEN)
        # An address of its own, so that no other program takes its port while it is down.
        self.address = "127.{}.{}.2:0".format(*random.SystemRandom().sample(range(1, 255), 2))
        self.unix_address = f"unix:{folder}/socket"
        self.flags = ["--shm", "--shm-region-bytes=1MiB", "--share-weights", "--grace-seconds=2"]
        self.flags += [f"--store={folder}/store", f"--token-file={self.tokens}"]
        self.flags += [f"--max-message-bytes={MAX_MESSAGE_BYTES}", "--staging-bytes=8MiB"]
        self.credentials: dict[str, Any] = {"token": TOKEN}
        self.command = [str(bin_dir / "blockgemm"), f"--token-file={folder}/own-token"]
        (folder / "own-token").write_text(TOKEN)
        if tls:
            self._certify()
        self.start()

    def _certify(self) -> None:
        issue = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        issue += " -subj /CN=soak -addext subjectAltName=DNS:soak -keyout key -out cert"
        subprocess.run(issue.split(), cwd=self.folder, check=True, capture_output=True)
        self.flags += [f"--tls-cert={self.folder}/cert", f"--tls-key={self.folder}/key"]
        self.credentials["tls"] = blockgemm.Tls(self.folder / "cert", server_name="soak")
        self.command += [f"--tls-ca={self.folder}/cert", "--tls-server-name=soak"]

    def start(self) -> None:
        listen = ["--listen", self.address, "--listen", self.unix_address]
        program = self.bin_dir / "blockgemm-server"
        self.server = LocalServer(program, *listen, *self.flags, device=self.device)
        self.address = self.server.address

    def close(self) -> None:
        if self.server.process.returncode is None and self.server.process.poll() is not None:
            print(f"A server ended by itself. Its log ends:\n{self.server.log()[-2000:]}")
        self.server.close()

    def connect(self, address: str | list[str] | None = None, **options: Any) -> blockgemm.Client:
        return blockgemm.Client(address or self.address, **self.credentials, **options)

    def probe(self, page: str) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = self.server.metrics_url.removesuffix("metrics") + page
        direct.open(url, timeout=PATIENCE_SECONDS).close()  # Raises for a 503.

    def holdings(self) -> Holdings:
        return Holdings.of(self.server.process.pid)

    @contextmanager
    def limited(self, limit: int, value: int) -> Iterator[None]:
        before = resource.prlimit(self.server.process.pid, limit)
        resource.prlimit(self.server.process.pid, limit, (value, before[1]))
        yield
        resource.prlimit(self.server.process.pid, limit, before)


Fault = Callable[[Host, random.Random], AbstractContextManager[None]]


@contextmanager
def _silent_connections(address: str, count: int) -> Iterator[None]:
    name, _, port = address.rpartition(":")
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection((name, int(port))))
        yield


def _require_refusal(attempt: Callable[[], object], *codes: str) -> None:
    try:
        attempt()
    except blockgemm.Error as error:
        require(error.code.name in codes, f"expected one of {codes}, and got {error}")
    else:
        require(False, f"expected one of {codes}, and got an answer")


@contextmanager
def killed(host: Host, rng: random.Random) -> Iterator[None]:
    host.server.process.kill()
    host.server.close()
    yield
    host.start()


@contextmanager
def stopped(host: Host, rng: random.Random) -> Iterator[None]:
    host.server.close()
    require(host.server.process.returncode == 0, "a server did not stop cleanly")
    yield
    host.start()


@contextmanager
def frozen(host: Host, rng: random.Random) -> Iterator[None]:
    host.server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        host.server.process.send_signal(signal.SIGCONT)


@contextmanager
def no_descriptors(host: Host, rng: random.Random) -> Iterator[None]:
    most = host.holdings().descriptors + rng.randrange(8)
    with host.limited(resource.RLIMIT_NOFILE, most), _silent_connections(host.address, 50):
        yield


def no_threads(host: Host, rng: random.Random) -> AbstractContextManager[None]:
    """The kernel does not hold root to this limit."""
    return host.limited(resource.RLIMIT_NPROC, 1)


@contextmanager
def little_memory(host: Host, rng: random.Random) -> Iterator[None]:
    in_use = psutil.Process(host.server.process.pid).memory_info().vms
    large = np.broadcast_to(np.float32(1), (16384, 4096))
    with host.limited(resource.RLIMIT_AS, in_use + (128 << 20)), host.connect() as client:
        _require_refusal(lambda: client.upload("large", large, format="mxfp4"), "UNAVAILABLE")
        yield


def full_disk(host: Host, rng: random.Random) -> AbstractContextManager[None]:
    return host.limited(resource.RLIMIT_FSIZE, 512)


@contextmanager
def bad_reload(host: Host, rng: random.Random) -> Iterator[None]:
    def reload(text: str) -> None:
        host.tokens.write_text(text)
        host.server.process.send_signal(signal.SIGHUP)
        wait_until(
            lambda: host.server.metric("blockgemm_reload_failed") == (text == ""),
            lambda: "SIGHUP had no effect",
        )

    reload("")
    yield
    reload(f"{TOKEN}\nanother-{rng.random()} compute\n")


@contextmanager
def silent_peers(host: Host, rng: random.Random) -> Iterator[None]:
    http = urllib.parse.urlsplit(host.server.metrics_url).netloc
    with _silent_connections(http, 100), _silent_connections(host.address, 100):
        host.probe("readyz")
        yield


@contextmanager
def oversized_call(host: Host, rng: random.Random) -> Iterator[None]:
    x = np.zeros((MAX_MESSAGE_BYTES // 512, 256), np.float32)
    with host.connect() as client:
        _require_refusal(lambda: client.gemm(STEADY, x), "RESOURCE_EXHAUSTED")
    yield


@contextmanager
def killed_client(host: Host, rng: random.Random) -> Iterator[None]:
    """The C++ client, which checks its own answers until it dies with calls in flight."""
    transport = rng.choice(["unary", "stream --depth=4", "shm", "shm-copy"])
    load = f"perf {STEADY} --clients=2 --seconds=600 --transport={transport}"
    with subprocess.Popen([*host.command, f"--server={host.address}", *load.split()]) as perf:
        try:
            yield
            require(perf.poll() is None, "blockgemm perf failed")
        finally:
            perf.kill()


RESTARTS: list[Fault] = [killed, stopped]
OTHER_FAULTS: list[Fault] = [
    frozen,
    no_descriptors,
    no_threads,
    little_memory,
    full_disk,
    bad_reload,
    silent_peers,
    oversized_call,
    killed_client,
]

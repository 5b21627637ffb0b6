"""A server of your own, for tests, examples and benchmarks."""

import os
import re
import subprocess
import tempfile
import time
import urllib.request
from typing import Self

import grpc

from blockgemm._errors import Error

__all__ = ["LocalServer"]

_PATIENCE_SECONDS = 120


class LocalServer:
    """Runs blockgemm-server on free loopback ports until it is closed.

    Args:
        program: The path of blockgemm-server.
        flags: More of its flags, such as "--shm".

    Attributes:
        address: For `blockgemm.Client`.
        metrics_url: Where Prometheus would scrape it.
    """

    def __init__(self, program: str | os.PathLike[str], *flags: str, device: str = "auto") -> None:
        listen = () if "--listen" in flags else ("--listen", "127.0.0.1:0")
        command = [program, "--device", device, "--metrics-listen", "127.0.0.1:0", *listen, *flags]
        # A file, since a pipe that nobody reads would stall the server.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        try:
            self._await(r'\b(ready)(?:$|")')
            self.address = self._await(r'listening on ([^\s"]+)')
            metrics_address = self._await(r'metrics on ([^\s"]+)')
            self.metrics_url = f"http://{metrics_address}/metrics"
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def log(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def metric(self, name: str) -> float:
        """Its value now, summed over its labels."""
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            self.metrics_url
        ) as page:
            series = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", page.read().decode(), re.MULTILINE)
        if not series:
            raise Error(grpc.StatusCode.NOT_FOUND, f"the server has no metric {name}")
        return sum(map(float, series))

    def close(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_PATIENCE_SECONDS)
        finally:
            self.process.kill()
            self._log.close()

    def _await(self, pattern: str) -> str:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while (found := re.search(pattern, self.log(), re.MULTILINE)) is None:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Error(grpc.StatusCode.UNAVAILABLE, f"the server did not start:\n{self.log()}")
            time.sleep(0.01)
        return found[1]

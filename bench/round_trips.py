"""Times one way of calling, from C++ or from Python. For transports.py and delayed_link.py."""

import queue
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import blockgemm

Shape = tuple[int, int, int]

SHAPES: list[Shape] = [(4, 2880, 512), (16, 2112, 7168), (256, 3072, 1536)]
_WARM_UP_SECONDS = 0.05


class Timing(NamedTuple):
    p50: float  # Microseconds.
    p99: float
    calls_per_second: float


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def label(shape: Shape) -> str:
    return " x ".join(map(str, shape))


def name_of(shape: Shape) -> str:
    return "{1}x{2}".format(*shape)


def thread_wake(pause_us: int) -> Timing:
    """From a queue's `put` until its reader runs, which each batch of a Python stream waits for."""
    sent: queue.SimpleQueue[float | None] = queue.SimpleQueue()
    waits: queue.SimpleQueue[float] = queue.SimpleQueue()

    def read() -> None:
        while (start := sent.get()) is not None:
            waits.put(time.perf_counter() - start)

    threading.Thread(target=read).start()
    times = []
    for _ in range(500):
        due = time.perf_counter() + pause_us / 1e6
        while time.perf_counter() < due:
            pass
        sent.put(time.perf_counter())
        times.append(waits.get())
    sent.put(None)
    p50, p99 = np.percentile(times, [50, 99]) * 1e6
    return Timing(p50, p99, len(times) / sum(times))


def upload(address: str, shapes: list[Shape], ca_file: Path | None = None) -> None:
    rng = np.random.default_rng(0)
    with blockgemm.Client(address, tls=ca_file) as client:
        for shape in shapes:
            weight = rng.standard_normal(shape[1:], np.float32)
            client.upload(name_of(shape), weight, format="mxfp4")


@dataclass(frozen=True)
class Target:
    """A server that has the weights. The ways are those of bench/round_trip/ways.h."""

    bin_dir: Path
    address: str
    seconds: float
    ca_file: Path | None = None

    def cpp(
        self, way: str, shape: Shape, *, clients: int = 1, depth: int = 1, pause_us: int = 0
    ) -> Timing:
        words = [way, self.address, self.ca_file or "", *shape, clients, depth, pause_us]
        command = [self.bin_dir / "blockgemm-round-trip", *words, round(1000 * self.seconds)]
        output = subprocess.check_output(list(map(str, command)), text=True, timeout=120)
        return Timing(*map(float, output.split()))

    def python(self, way: str, shape: Shape, *, pause_us: int = 0) -> Timing:
        name = name_of(shape)
        x = np.random.default_rng(1).standard_normal(shape[::2]).astype(ml_dtypes.bfloat16)
        shm = way in ("copied", "in-place")
        with blockgemm.Client(self.address, shm=shm, tls=self.ca_file) as client:
            expected = client.gemm(name, x).tobytes()
            if way == "in-place":
                return self._time(client.in_place(name, x).run, expected, pause_us)
            if way != "stream":
                return self._time(lambda: client.gemm(name, x), expected, pause_us)
            # One call in flight: each batch waits for the last one's output.
            due: queue.SimpleQueue[bool] = queue.SimpleQueue()
            outputs = client.stream(name, (x for _ in iter(due.get, False)))

            def step() -> object:
                due.put(True)
                return next(outputs)

            try:
                return self._time(step, expected, pause_us)
            finally:
                due.put(False)

    def _time(self, call: Callable[[], object], expected: bytes, pause_us: int) -> Timing:
        times: list[float] = []
        start = time.perf_counter() + _WARM_UP_SECONDS
        while (now := time.perf_counter()) < start + self.seconds or not times:
            due = now + pause_us / 1e6
            while now < due:
                now = time.perf_counter()
            y = call()
            if now >= start:
                times.append(time.perf_counter() - now)
        if np.asarray(y).tobytes() != expected:
            raise SystemExit("Y differs from that of a unary call")
        p50, p99 = np.percentile(times, [50, 99]) * 1e6
        return Timing(p50, p99, len(times) / self.seconds)

"""The threads that keep calling and changing weights while soak_faults.py breaks their servers."""

import random
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable

import grpc
import numpy as np
from soak import require
from soak_callers import Probe, Weights
from soak_hosts import STEADY, Host

import blockgemm

# A full disk also keeps the server from making a shared-memory region.
PASSING = {"UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
PAUSE_SECONDS = 0.01
# Small integers, which every path multiplies exactly.
STEADY_W = np.random.default_rng(0).integers(-2, 3, (64, 256)).astype(np.float32)
STEADY_X = np.random.default_rng(1).integers(-2, 3, (4, 256)).astype(np.float32)

# Makes one attempt within a timeout. Raises blockgemm.Error, or SystemExit for a wrong result.
Step = Callable[[random.Random, float], None]


class Worker(threading.Thread):
    def __init__(self, name: str, hosts: list[Host], step: Step, seed: float) -> None:
        super().__init__(name=name, daemon=True)
        self.hosts = hosts
        self.tally: Counter[str] = Counter()
        self.began = 0
        self.last_right = 0.0  # When the latest attempt that succeeded began.
        self.overrun = 0.0  # The most seconds by which an attempt outlived its timeout.
        self.failure: BaseException | None = None
        self.stopping = threading.Event()
        self._step, self._rng = step, random.Random(seed)

    def run(self) -> None:
        try:
            while not self.stopping.wait(PAUSE_SECONDS):
                self._attempt()
        except BaseException as failure:  # The main thread reports it.
            self.failure = failure
        del self._step  # With what it holds, such as a mapping.

    def _attempt(self) -> None:
        # One in ten gives up at some point on its way.
        hasty = self._rng.random() < 0.1
        timeout = 10 ** self._rng.uniform(-4.5, -2) if hasty else self._rng.uniform(0.3, 1)
        start = time.monotonic()
        self.began += 1
        try:
            self._step(self._rng, timeout)
            self.tally["right"] += 1
            self.last_right = start
        except blockgemm.Error as error:
            if error.code.name not in PASSING:
                raise
            self.tally[error.code.name] += 1
        self.overrun = max(self.overrun, time.monotonic() - start - timeout)


def calls(client: blockgemm.Client, groups: list[list[Probe]]) -> Step:
    def step(rng: random.Random, timeout: float) -> None:
        probe = rng.choice(rng.choice(groups))
        require(probe.verdict(probe.call(client, timeout)) != "wrong", f"{probe.names} is wrong")

    return step


def streams(client: blockgemm.Client, groups: list[list[Probe]]) -> Step:
    """Most are dropped with calls in flight."""

    def step(rng: random.Random, timeout: float) -> None:
        probes = rng.choices(rng.choice([each for each in groups if each[0].kind == "gemm"]), k=4)
        outputs = client.stream(probes[0].names[0], [probe.x for probe in probes], timeout=timeout)
        for probe, y in zip(probes[: rng.randint(1, 4)], outputs, strict=False):
            require(probe.verdict(y) != "wrong", f"{probe.names} is wrong in a stream")

    return step


def commands(host: Host) -> Step:
    """The C++ client."""
    x, y = host.folder / "x.npy", host.folder / "y.npy"
    np.save(x, STEADY_X)

    def step(rng: random.Random, timeout: float) -> None:
        call = [f"--server={host.address}", "gemm", STEADY, str(x), str(y), f"--timeout={timeout}"]
        done = subprocess.run([*host.command, *call], capture_output=True, text=True)
        if done.returncode == 0:
            require((np.load(y) == STEADY_X @ STEADY_W.T).all(), "the command's Y is wrong")
            return
        name = next((name for name in PASSING if f"blockgemm: {name}:" in done.stderr), "UNKNOWN")
        raise blockgemm.Error(grpc.StatusCode[name], done.stderr)

    return step


class Mapped:
    """Launches the kernels itself, so that no fault of the server should stop it."""

    def __init__(self, client: blockgemm.Client, device: str) -> None:
        self._client, self._device = client, device.replace("hip", "cuda")
        self.attach()

    def attach(self) -> None:
        import torch

        from blockgemm._operators.attach import attach

        self._x = torch.from_numpy(STEADY_X).to(self._device)
        self._weight = attach(self._client, STEADY, device=self._device, placement="mapped")

    def step(self, rng: random.Random, timeout: float) -> None:
        y = self._weight.gemm(self._x).cpu().numpy()
        require((y == STEADY_X @ STEADY_W.T).all(), "a mapped call is wrong")


def replacements(client: blockgemm.Client, weights: Weights) -> Step:
    def step(rng: random.Random, timeout: float) -> None:
        name = rng.choice(list(weights))
        client.upload(name, **rng.choice(weights[name]), timeout=timeout)

    return step


class Changes:
    """Uploads and deletes weights, and knows what the server may hold under each name.

    A weight's bias is its serial number, and a missing weight counts as 0. A change that failed may
    have been made, or may still be, so its name is never changed again.
    """

    SLOTS = 8

    def __init__(self, client: blockgemm.Client) -> None:
        self.possible = {f"changes/{slot}": {0} for slot in range(self.SLOTS)}
        self.acknowledged = 0
        self._client = client
        self._current = list(self.possible)
        self._serial = 0

    def step(self, rng: random.Random, timeout: float) -> None:
        """Checks a name or changes it."""
        if rng.random() < 0.6:
            self.check(self._client, rng.choice(self._current), timeout)
            return
        slot = rng.randrange(self.SLOTS)
        name = self._current[slot]
        self._serial += 1
        deleting = self.possible[name] != {0} and rng.random() < 0.3
        state = 0 if deleting else self._serial
        try:
            if deleting:
                self._client.delete(name, timeout=timeout)
            else:
                weight, bias = np.zeros((1, 32), np.float32), np.full(1, state, np.float32)
                self._client.upload(name, weight, format="mxfp4", bias=bias, timeout=timeout)
        except blockgemm.Error:
            self.possible[name].add(state)
            self._current[slot] = f"changes/{slot}/{self._serial}"
            self.possible[self._current[slot]] = {0}
            raise
        self.possible[name] = {state}
        self.acknowledged += 1

    def check(self, client: blockgemm.Client, name: str, timeout: float | None = None) -> None:
        try:
            held = int(client.gemm(name, np.zeros(32, np.float32), timeout=timeout)[0])
        except blockgemm.Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise
            held = 0
        require(held in self.possible[name], f"{name} holds {held}, not {self.possible[name]}")

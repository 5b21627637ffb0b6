#!/usr/bin/env python3
"""Measures a call's round trip on each transport, and prints the tables of docs/performance.md.

It starts its own servers on loopback. In a bundle:

    PYTHONPATH=python bench/transports.py
"""

import argparse
import contextlib
import dataclasses
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
from round_trips import SHAPES, Shape, Target, Timing, heading, label, row, thread_wake, upload

import blockgemm
from blockgemm.testing import LocalServer

PAUSE_US = 300
CLIENTS = 8
MERGE_CLIENTS = 12
PARTS = ["latency", "tls", "throughput", "busy", "merging", "idling", "uploading"]


def peak_megabytes(server: LocalServer) -> float:
    """Without a high-water mark, which some kernels lack, the resident size now."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return max(int(size) for size in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)) * 1024 / 1e6


def cell(timing: Timing, floor: float | None = None) -> str:
    times = f"{timing.p50:.0f} / {timing.p99:.0f}"
    return times if floor is None else f"{times} ({timing.p50 / floor:.2f})"


class Bench:
    def __init__(self, arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.arguments = arguments
        self.server, self.target = stack.enter_context(self.start())
        self.targets = {"This build": self.target}
        if arguments.baseline is not None:
            self.targets["Baseline"] = stack.enter_context(self.start(program=arguments.baseline))[
                1
            ]

    @contextlib.contextmanager
    def start(
        self,
        *flags: str,
        program: Path | None = None,
        ca_file: Path | None = None,
        shapes: list[Shape] = SHAPES,
    ) -> Iterator[tuple[LocalServer, Target]]:
        folder = self.arguments.bin_dir
        program = program or folder / "blockgemm-server"
        with LocalServer(program, "--shm", *flags, device=self.arguments.device) as server:
            upload(server.address, shapes, ca_file)
            yield server, Target(folder, server.address, self.arguments.seconds, ca_file)

    def latency(self) -> None:
        target = self.target
        cases = [*((shape, 0) for shape in SHAPES), (SHAPES[0], PAUSE_US)]
        heading("p50 / p99 in us (p50 over the floor)", *map(label, SHAPES), "Small, after a pause")
        parts = {
            title: [target.cpp(way, shape, pause_us=pause) for shape, pause in cases]
            for title, way in (("Raw TCP, polled", "tcp"), ("Shared memory in place", "in-place"))
        }
        floors = [tcp.p50 + call.p50 for tcp, call in zip(*parts.values(), strict=True)]
        for title, timings in parts.items():
            row(title, *map(cell, timings))
        row("Floor: those two", *(f"{floor:.0f}" for floor in floors))
        ways = {
            "C++, unary": (target.cpp, "unary"),
            "C++, stream": (target.cpp, "stream"),
            "Python, unary": (target.python, "unary"),
            "Python, stream": (target.python, "stream"),
            "Stock gRPC C++, stream": (target.cpp, "stock"),
            "C++, shared memory, copied": (target.cpp, "copied"),
            "Python, shared memory, copied": (target.python, "copied"),
            "Python, shared memory in place": (target.python, "in-place"),
        }
        if baseline := self.targets.get("Baseline"):
            ways["Stock gRPC C++, stream, baseline server"] = (baseline.cpp, "stock")
        for title, (measure, way) in ways.items():
            timings = [measure(way, shape, pause_us=pause) for shape, pause in cases]
            over_grpc = "shared memory" not in title
            row(title, *map(cell, timings, floors if over_grpc else [None] * len(cases)))
        row("Waking a Python thread", *(cell(thread_wake(pause)) for _, pause in cases))

    def tls(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            cert, key = Path(folder, "cert.pem"), Path(folder, "key.pem")
            command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
            command += ["-subj", "/CN=bench", "-addext", "subjectAltName=IP:127.0.0.1"]
            subprocess.run(
                [*command, "-out", cert, "-keyout", key], check=True, capture_output=True
            )
            with self.start(f"--tls-cert={cert}", f"--tls-key={key}", ca_file=cert) as (_, target):
                heading("Under TLS: p50 / p99 in us", *map(label, SHAPES))
                for way in ("unary", "stream"):
                    row(f"C++, {way}", *(cell(target.cpp(way, shape)) for shape in SHAPES))
                row("Python, unary", *(cell(target.python("unary", shape)) for shape in SHAPES))

    def throughput(self) -> None:
        heading("Calls a second", *self.targets)
        loads = [(way, SHAPES[0], CLIENTS, 1) for way in ("unary", "stream", "stock")]
        loads += [("stream", shape, 1, 8) for shape in (SHAPES[0], SHAPES[-1])]
        for way, shape, clients, depth in loads:
            runs = [t.cpp(way, shape, clients=clients, depth=depth) for t in self.targets.values()]
            title = f"{label(shape)}, {way}, {clients} clients with {depth} in flight"
            row(title, *(f"{run.calls_per_second:.0f}" for run in runs))

    def busy(self) -> None:
        """Everything shares two cores with two processes that never sleep."""
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(cores)[:2])
        with contextlib.ExitStack() as stack:
            stack.callback(os.sched_setaffinity, 0, cores)
            programs = {"This build": None, "Baseline": self.arguments.baseline}
            targets = [
                stack.enter_context(self.start(program=programs[name], shapes=SHAPES[:1]))[1]
                for name in self.targets
            ]
            for _ in range(2):
                loop = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
                stack.callback(loop.kill)
            heading(f"Two busy cores, {label(SHAPES[0])}: p50 / p99 in us; calls/s", *self.targets)
            for way in ("unary", "stream", "stock", "copied"):
                runs = [target.cpp(way, SHAPES[0]) for target in targets]
                row(way, *(f"{cell(run)}; {run.calls_per_second:.0f}" for run in runs))

    def merging(self) -> None:
        n, k = self.arguments.merge_shape
        shape = (1, n, k)
        heading(f"{MERGE_CLIENTS} clients in place, {label(shape)}", "Calls a second", "p50, us")
        for flags in (["--max-merge=1"], []):
            with self.start(*flags, shapes=[shape]) as (_, target):
                run = target.cpp("in-place", shape, clients=MERGE_CLIENTS)
                row(" ".join(flags) or "Default", f"{run.calls_per_second:.0f}", f"{run.p50:.0f}")

    def uploading(self) -> None:
        server, target = self.server, dataclasses.replace(self.target, seconds=3)
        k = 16384
        n = self.arguments.upload_bytes // (k // 2 + k // 32)
        codes = np.resize(np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8), (n, k // 2))
        scales = np.full((n, k // 32), 120, np.uint8)
        seconds = []
        quiet = self.target.cpp("in-place", SHAPES[0])
        before = peak = peak_megabytes(server)
        with blockgemm.Client(server.address) as client, ThreadPoolExecutor() as pool:
            calls = pool.submit(target.cpp, "in-place", SHAPES[0])
            while not calls.done():
                start = time.perf_counter()
                sending = pool.submit(client.upload_quantized, "big", codes, scales, format="mxfp4")
                while not wait([sending], timeout=0.05).done:
                    peak = max(peak, peak_megabytes(server))
                sending.result()
                seconds.append(time.perf_counter() - start)
            busy = calls.result()

        gigabytes = (codes.nbytes + scales.nbytes) / 1e9
        heading(f"{label(SHAPES[0])}, shm", "p50, us", "p99, us")
        row("Alone", quiet.p50, quiet.p99)
        row(f"While {gigabytes:.1f} GB uploads", busy.p50, busy.p99)
        print(f"\nUploads from Python: {gigabytes / statistics.median(seconds):.2f} GB/s.")
        print(f"They raised the server's peak memory by {peak - before:.0f} MB.")

    def idling(self) -> None:
        server = self.server

        def cpu_seconds() -> float:
            fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

        with contextlib.ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(blockgemm.Client(server.address, shm=True))
            time.sleep(0.2)
            start, seconds = cpu_seconds(), 2
            time.sleep(seconds)
            print(f"\nIdle with 4 open regions: {(cpu_seconds() - start) / seconds:.1%} of a core.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin-dir", type=Path, default=Path("bin"), help="holds the programs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=0.4, help="of each measurement")
    parser.add_argument("--merge-shape", type=int, nargs=2, default=(28672, 8192), metavar="SIZE")
    parser.add_argument("--upload-bytes", type=int, default=2_000_000_000)
    parser.add_argument("--baseline", type=Path, help="another blockgemm-server to compare with")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        bench = Bench(arguments, stack)
        print(bench.server.log().splitlines()[0])
        for part in arguments.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Fits the constants of the cost models to sweeps on an H100, and rewrites them.

    blockgemm-bench --shapes bench/training.csv --sweep 60 --replays 3 --csv sweep.csv
    make build && bench/fit_cost_model.py sweep.csv

It needs numpy and scipy.
"""

import argparse
import csv
import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

Floats = NDArray[np.float64]

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = (".", "portable", "short_k", "wgmma")  # The families that single products run on Hopper.
MODELS = [ROOT / "kernels/gpu/multiply" / folder / "cost.cc" for folder in FOLDERS]
CONSTANT = re.compile(r"^constexpr double (k\w+) = ([\d.e-]+);", re.MULTILINE)
CUDA_RUNTIME = ["-L/usr/local/cuda/lib64", "-lcudart_static"]
# The fit goes from the times to the ranking. Each round has the weight of regret, and the softness:
# how far apart two estimates must be, in logarithm, before the choice between them is firm.
ROUNDS = ((0.0, 0.02), (1.0, 0.02), (3.0, 0.02), (8.0, 0.02), (20.0, 0.01), (30.0, 0.005))


class Model:
    """The real cost model, compiled so that its constants can be set."""

    def __init__(self, build: Path, folder: Path) -> None:
        constants = [pair for model in MODELS for pair in CONSTANT.findall(model.read_text())]
        self.start = np.log([float(value) for _, value in constants])
        slots = iter(range(len(constants)))
        sources = [ROOT / "bench/fit/estimate.cc"]
        for index, model in enumerate(MODELS):
            text = CONSTANT.sub(
                lambda match: f"double& {match[1]} = fitted[{next(slots)}];", model.read_text()
            )
            sources.append(folder / f"model{index}.cc")
            sources[-1].write_text(f"inline double fitted[{len(constants)}];\n{text}")
        library = folder / "model.so"
        abseil = subprocess.check_output(
            ["pkg-config", "--libs", "absl_statusor", "absl_str_format"], text=True
        )
        command = ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", f"-I{ROOT}", f"-o{library}"]
        archive = build / "kernels/libblockgemm_kernels.a"
        subprocess.run([*command, *sources, archive, *abseil.split(), *CUDA_RUNTIME], check=True)
        self.library = ctypes.CDLL(str(library))
        self.library.AddMeasurement.restype = ctypes.c_bool
        self.constants = (ctypes.c_double * len(constants)).in_dll(self.library, "fitted")
        self.count = 0

    def add(self, row: dict[str, str]) -> bool:
        sizes = (int(row[column]) for column in "mnkl")
        quantizes = row["activation"] != "none"
        known: bool = self.library.AddMeasurement(
            row["format"].encode(), quantizes, *sizes, row["tactic"].encode()
        )
        self.count += known
        return known

    def estimate(self, logarithms: Floats) -> Floats:
        self.constants[:] = np.exp(logarithms).tolist()
        times = np.empty(self.count)
        self.library.EstimateMeasurements(ctypes.c_void_p(times.ctypes.data))
        return np.log(times)

    def rewrite(self, logarithms: Floats) -> None:
        values = iter(np.exp(logarithms))

        def line(match: re.Match[str]) -> str:
            value = np.format_float_positional(next(values), 3, fractional=False, trim="-")
            return f"constexpr double {match[1]} = {value};"

        for model in MODELS:
            model.write_text(CONSTANT.sub(line, model.read_text()))


class Sweeps:
    """Logarithms of measured times, each with the index of its shape."""

    def __init__(self, model: Model, paths: list[Path]) -> None:
        rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
        rows = [row for row in rows if row["check"] == "ok" and row["uneven"] != "1"]
        rows = [row for row in rows if model.add(row)]
        keys = [" ".join(row[c] for c in ("format", *"mnkl", "activation")) for row in rows]
        self.names, self.shape = np.unique(keys, return_inverse=True)
        self.time = np.log([float(row["us"]) for row in rows])
        self.excess = self.time - self.least(self.time)

    def least(self, values: Floats) -> Floats:
        least = np.full(len(self.names), np.inf)
        np.minimum.at(least, self.shape, values)
        return least[self.shape]

    def regret(self, estimates: Floats, softness: float) -> Floats:
        """By shape, what choosing by the estimates loses."""
        odds = np.exp((self.least(estimates) - estimates) / softness)
        return np.bincount(self.shape, odds * self.excess) / np.bincount(self.shape, odds)

    def report(self, label: str, estimates: Floats) -> None:
        regret = np.exp(self.regret(estimates, 1e-9))
        print(
            f"{label}: the choice takes {np.exp(np.log(regret).mean()):.3f} times the fastest;"
            f" {regret.max():.2f} at worst, on {self.names[regret.argmax()]}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sweeps", nargs="+", type=Path, help="output of blockgemm-bench --sweep")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a build with CUDA")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = Model(arguments.build, Path(folder))
    sweeps = Sweeps(model, arguments.sweeps)
    weight = 0.3 * np.exp(-3 * sweeps.excess)  # Slow tactics need only be known to be slow.

    def residuals(logarithms: Floats, regret_weight: float, softness: float) -> Floats:
        estimates = model.estimate(logarithms)
        return np.concatenate(
            [
                weight * (estimates - sweeps.time),
                regret_weight * sweeps.regret(estimates, softness),
                0.02 * (logarithms - model.start),
            ]
        )

    sweeps.report("Before", model.estimate(model.start))
    fitted = model.start
    for settings in ROUNDS:
        fitted = least_squares(residuals, fitted, args=settings, max_nfev=25).x
    sweeps.report("After", model.estimate(fitted))
    model.rewrite(fitted)


if __name__ == "__main__":
    main()

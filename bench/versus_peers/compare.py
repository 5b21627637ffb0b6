"""Times blockgemm beside the peers that are installed, on one card. See bench/README.md."""

import argparse
import csv
import functools
import multiprocessing
import os
import re
import statistics
import sys
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cases import Layer, Line, Product, read_lines
from contestants import CONTESTANTS, Contestant
from timing import COLD_BYTES, seconds_per_call

from blockgemm.testing import LocalServer

_COLUMNS = ("case", "format", "m", "contestant", "us", "error")
_LARGEST_ERROR = {"bf16": 0.012, "fp8": 0.08}  # From the answer for an X that is not rounded.
_CHECKED_ROWS = 8
_POWER_LIMITED_ROWS = 1024
Task = tuple[Contestant, Product | Layer, list[int]]


def tasks_of(lines: list[Line], contestant: Contestant) -> list[Task]:
    sizes = defaultdict(set)
    for line in filter(contestant.takes, lines):
        sizes[line.case].add(line.m)
    return [(contestant, case, sorted(rows)) for case, rows in sizes.items()]


def run(task: Task, results: Path | None) -> None:
    """Without `results` it only makes each call once, so that its kernels get compiled."""
    contestant, case, sizes = task
    weights = case.weights()
    make_copy = contestant.loader()(case, weights)
    count = -(-COLD_BYTES // weights[0].codes.nbytes) if isinstance(case, Product) else 2
    copies = [make_copy() for _ in range(count if results else 1)]
    for m in sizes:
        is_long = m >= _POWER_LIMITED_ROWS
        inputs = case.inputs(m, count if isinstance(case, Product) else 4 if is_long else 16)
        calls = [functools.partial(copies[i % len(copies)], *each) for i, each in enumerate(inputs)]
        for call in calls[: len(copies)]:
            call()
        if results is None:
            continue
        seconds, y = seconds_per_call(calls, pause=0.2 if is_long else 0)
        rows = torch.linspace(0, m - 1, min(m, _CHECKED_ROWS), device="cuda").long()
        answer = case.answer(weights, *(each[rows] for each in inputs[-1]))
        error = (y[rows] - answer).norm() / answer.norm() if y.isfinite().all() else torch.inf
        with results.open("a", newline="") as file:
            figures = f"{seconds * 1e6:.2f}", f"{error:.2g}"
            csv.writer(file).writerow([case.name, case.format, m, contestant.name, *figures])


def attempt(task: Task, results: Path | None) -> None:
    """A peer may well not be installed, or lack a kernel for some shape."""
    try:
        run(task, results)
    except Exception:
        if results:
            print(task[0].name, "failed on", task[1], traceback.format_exc(-2), file=sys.stderr)
    torch.cuda.empty_cache()


def report(lines: list[Line], results: Path) -> None:
    contestants = {each.name: each for each in CONTESTANTS}
    times: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    with results.open(newline="") as file:
        for row in csv.DictReader(file):
            if float(row["error"]) <= _LARGEST_ERROR[contestants[row["contestant"]].x]:
                times[row["case"], row["format"], row["m"]][row["contestant"]] = float(row["us"])
            else:
                print("Wrong, and left out:", *row.values())
    groups = defaultdict(list)
    print(
        "| Case | Format | X | M | Ours, µs | Best peer | µs | Speed-up |",
        "|---" * 8 + "|",
        sep="\n",
    )
    for line in lines:
        timed = times[line.case.name, line.case.format, str(line.m)]
        entries = sorted((us, name) for name, us in timed.items() if contestants[name].takes(line))
        ours = [us for us, name in entries if contestants[name].is_ours]
        peers = [(name, us) for us, name in entries if not contestants[name].is_ours]
        if ours and peers:
            groups[line.group].append(speed_up := peers[0][1] / ours[0])
            cells = line.case.name, line.case.format, line.x, line.m, ours[0], *peers[0]
            print("|", " | ".join(map(str, cells)), f"| {speed_up:.2f} |")
    print("\n| Group | Lines | Speed-up | Least |", "|---" * 4 + "|", sep="\n")
    for group, each in groups.items():
        print(
            f"| {group} | {len(each)} | {statistics.geometric_mean(each):.2f} | {min(each):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", type=Path, help="CSV files of shapes or of layers")
    parser.add_argument("--csv", type=Path, required=True, help="Times are added to this file")
    parser.add_argument("--server", type=Path, default=Path("build/bin/blockgemm-server"))
    parser.add_argument("--contestants", default="", help="A regular expression of their names")
    parser.add_argument("--jobs", type=int, default=12, help="For compiling first; 0 skips that")
    flags = parser.parse_args()
    lines = [line for path in flags.cases for line in read_lines(path)]
    if not flags.csv.exists():
        flags.csv.write_text(",".join(_COLUMNS) + "\n")

    entered = [each for each in CONTESTANTS if re.search(flags.contestants, each.name)]
    tasks = [task for contestant in entered for task in tasks_of(lines, contestant)]
    if flags.jobs:
        with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("fork")) as pool:
            for task in reversed(tasks):
                if not task[0].is_ours:
                    pool.submit(attempt, task, None)

    torch.cuda.set_stream(torch.cuda.Stream())
    cases = [line.case for line in lines]
    with LocalServer(flags.server, "--share-weights", device="cuda:0") as server:
        os.environ["BLOCKGEMM_SERVER"] = server.address
        for task in sorted(tasks, key=lambda each: cases.index(each[1])):
            attempt(task, flags.csv)
    report(lines, flags.csv)


if __name__ == "__main__":
    main()

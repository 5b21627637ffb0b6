#!/usr/bin/env python3
"""Times a transformers model on mapped weights beside the same model in plain bf16.

    PYTHONPATH=build/python bench/mapped.py --bin-dir build/bin
    ... --device cpu --model tiny --seconds 0.1      # Checks this script without a GPU.

Prints three tables: whole steps; single calls in a graph beside blockgemm-bench; and further
processes that attach to the same weights at once.
"""

import argparse
import csv
import functools
import multiprocessing
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import llama
import torch

import blockgemm
import blockgemm.torch
from blockgemm._operators.attach import attach
from blockgemm.testing import LocalServer

# Batch, length, and whether the step is a graph.
STEPS = {
    "Decode, batch 1, graph": (1, 1, True),
    "Decode, batch 16, graph": (16, 1, True),
    "Prefill of 1024, graph": (1, 1024, True),
    "Decode, batch 1, eager": (1, 1, False),
    "Decode, batch 16, eager": (16, 1, False),
}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row("---", *["--:"] * (len(cells) - 1))


def set_up_torch() -> None:
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It takes seconds to start.


def used_mib(device: torch.device) -> float:
    """By all processes."""
    if device.type == "cpu":
        return 0.0
    free, total = torch.cuda.mem_get_info(device)
    return float((total - free) / 2**20)


def offloaded(model: Any, client: blockgemm.Client, format: str | None, fuse: Any) -> Any:
    return blockgemm.torch.offload(
        model, client, format, exclude="lm_head", placement="mapped", fuse=fuse
    )


def time_steps(flags: argparse.Namespace, client: blockgemm.Client) -> None:
    start = time.perf_counter()
    models = {
        "fuse=True": offloaded(llama.build(flags.model, flags.device), client, flags.format, True)
    }
    print(f"\nQuantizing and uploading took {time.perf_counter() - start:.0f} s.")
    models["fuse=qkv,gate_up"] = offloaded(
        llama.build(flags.model, "meta"), client, None, "qkv,gate_up"
    )
    llama.materialize(models["fuse=qkv,gate_up"], flags.device)
    plain = llama.build(flags.model, flags.device)

    tokens = torch.arange(64, device=flags.device)[None]
    # Random layers amplify any rounding, so only the first says whether the products are right.
    outputs = (model(tokens, output_hidden_states=True) for model in (plain, models["fuse=True"]))
    exact, quantized = (y.hidden_states[1].float().flatten() for y in outputs)
    cosine = torch.cosine_similarity(exact, quantized, 0)
    print(f"The cosine between the two models' first layers' outputs is {cosine:.4f}.")
    heading("ms a step", "bf16", *models)
    for name, (batch, length, graph) in STEPS.items():
        steps = [llama.step_of(m, batch, length, graph=graph) for m in (plain, *models.values())]
        base, *ours = llama.median_seconds(steps, flags.seconds)
        row(name, f"{1e3 * base:.2f}", *(f"{1e3 * each:.2f} ({each / base:.2f})" for each in ours))


def kernel_microseconds(flags: argparse.Namespace, shapes: list[Any]) -> dict[Any, float]:
    with tempfile.TemporaryDirectory() as folder:
        given, times = Path(folder, "shapes.csv"), Path(folder, "times.csv")
        lines = (f"{flags.format},{m},{n},{k},1\n" for m, n, k in shapes)
        given.write_text("format,m,n,k,l\n" + "".join(lines))
        command = [flags.bin_dir / "blockgemm-bench", "--shapes", given, "--csv", times]
        command += ["--no-baselines", "--pause-ms", "0", "--device", str(flags.device)]
        subprocess.run(command, check=True, capture_output=True)
        rows = csv.DictReader(times.read_text().splitlines())
        return {tuple(int(each[size]) for size in "mnk"): float(each["us"]) for each in rows}


def time_calls(flags: argparse.Namespace, client: blockgemm.Client) -> None:
    """A graph has one call on each layer's weight of a shape, so every weight is cold."""
    layers: dict[tuple[int, int], list[Any]] = {}
    for info in client.list():
        weight = attach(client, info, device=flags.device, placement="mapped")
        layers.setdefault((info.n, info.k), []).append(weight)
    shapes = [(m, n, k) for n, k in layers for m in (1, 16)]
    alone = kernel_microseconds(flags, shapes)

    def call_each(weights: list[Any], x: torch.Tensor) -> Any:
        for weight in weights:
            y = weight.gemm(x)
        return y

    def replay_ten(graph: Any) -> None:
        for _ in range(10):
            graph()
        torch.cuda.synchronize()

    heading("us a call", "blockgemm-bench", "mapped, in a graph", "ratio")
    for m, n, k in shapes:
        x = torch.randn(m, k, dtype=torch.bfloat16, device=flags.device)
        graph = llama.captured(functools.partial(call_each, layers[n, k], x))
        [seconds] = llama.median_seconds([functools.partial(replay_ten, graph)], flags.seconds / 10)
        ours, bench = 1e5 * seconds / len(layers[n, k]), alone[m, n, k]
        row(f"{m} x {n} x {k}", f"{bench:.2f}", f"{ours:.2f}", f"{ours / bench:.3f}")


def further_process(flags: argparse.Namespace, address: str, turn: Any, results: Any) -> None:
    set_up_torch()
    model = llama.build(flags.model, "meta")
    torch.zeros(1, device=flags.device)  # Its context is no cost of attaching.
    turn.wait()
    turn.wait()
    start = time.perf_counter()
    with blockgemm.Client(address) as client:
        offloaded(model, client, None, True)
    attaching = time.perf_counter() - start
    turn.wait()
    turn.wait()
    llama.materialize(model, flags.device)
    step = llama.step_of(model, 16, 1, graph=True)
    turn.wait()
    results.put((attaching, *llama.median_seconds([step], flags.seconds)))


def time_processes(flags: argparse.Namespace, weight_bytes: int, turn: Any, results: Any) -> None:
    turn.wait()
    before = used_mib(flags.device)
    turn.wait()
    turn.wait()
    added = (used_mib(flags.device) - before) / flags.processes
    turn.wait()
    turn.wait()
    attaching, steps = zip(*(results.get(timeout=60) for _ in range(flags.processes)), strict=True)
    heading("Processes at once", "Attach, s", "MiB each adds", "MiB of weights", "Tokens/s in all")
    tokens = f"{sum(16 / step for step in steps):.0f}"
    spread = f"{min(attaching):.2f} to {max(attaching):.2f}"
    row(flags.processes, spread, f"{added:.0f}", weight_bytes >> 20, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bin-dir", type=Path, default=Path("build/bin"))
    parser.add_argument("--device", type=torch.device, default=torch.device("cuda:0"))
    parser.add_argument("--model", choices=llama.SIZES, default="llama3-8b")
    parser.add_argument("--format", default="fp8_block")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each line")
    flags = parser.parse_args()

    set_up_torch()
    program = flags.bin_dir / "blockgemm-server"
    with (
        LocalServer(program, "--share-weights", device=str(flags.device)) as server,
        blockgemm.Client(server.address) as client,
    ):
        card = client.info().device_model
        print(f"{flags.model} in {flags.format} on {card}, torch {torch.__version__}")
        # They start now, so that their imports are over when their turn comes.
        context = multiprocessing.get_context("spawn")
        turn, results = context.Barrier(flags.processes + 1, timeout=600), context.Queue()
        for _ in range(flags.processes):
            arguments = flags, server.address, turn, results
            context.Process(target=further_process, args=arguments, daemon=True).start()

        time_steps(flags, client)
        if flags.device.type != "cpu":
            time_calls(flags, client)
        if flags.processes > 0:
            time_processes(flags, client.info().weight_bytes, turn, results)
        print(f"\nThe server counted {server.metric('blockgemm_calls_total'):.0f} calls.")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times a model's way from bf16 tensors on a GPU to served weights, and then its replacement.

PYTHONPATH=build/python bench/updates.py --bin-dir build/bin
... --device cpu --model tiny      # Checks this script without a GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llama
import torch

import blockgemm
import blockgemm.torch
from blockgemm.testing import LocalServer


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def layers_of(model: Any) -> dict[str, torch.Tensor]:
    return {name: each.weight for name, each in model.named_modules() if name.endswith("_proj")}


def replace(flags: argparse.Namespace, client: blockgemm.Client, served: Any) -> None:
    """A trainer sends a changed model and commits it, while `served` replays one decode graph."""
    tokens = torch.arange(4, device=flags.device)[None]

    def forward() -> torch.Tensor:
        logits: torch.Tensor = served(tokens, use_cache=False, logits_to_keep=1)[0]
        return logits

    step = forward if flags.device == "cpu" else llama.captured(forward)
    trained = layers_of(llama.build(flags.model, flags.device))
    refreshes = []
    for _ in range(flags.updates):
        before = step().clone()
        usual = statistics.median(seconds_of(lambda: step().cpu()) for _ in range(20))
        for weight in trained.values():
            weight.mul_(1.03125)
        update = client.update("default")
        staged, start = update.__enter__(), time.perf_counter()
        with ThreadPoolExecutor(flags.threads) as pool:
            uploads = [
                pool.submit(staged.upload, *each, format=flags.format) for each in trained.items()
            ]
            for upload in uploads:
                upload.result()
            staging = time.perf_counter() - start
            commit = pool.submit(seconds_of, lambda: update.__exit__(None, None, None))  # noqa: B023
            longest = seconds_of(lambda: step().cpu())
            while not commit.done():
                longest = max(longest, seconds_of(lambda: step().cpu()))
        if not torch.equal(step(), before):
            raise SystemExit("the commit changed a model that had not refreshed")
        refreshing = seconds_of(lambda: blockgemm.torch.refresh(served))
        refreshes.append(refreshing)
        after = seconds_of(lambda: step().cpu())
        if torch.equal(step(), before) or not torch.equal(step(), forward()):
            raise SystemExit("the graph does not compute with the new weights")
        print(
            f"Staged in {staging:.2f} s, committed in {1000 * commit.result():.1f} ms. "
            f"A step takes {1000 * usual:.1f} ms, at most {1000 * longest:.1f} during the commit, "
            f"and {1000 * after:.1f} after a refresh of {1000 * refreshing:.1f} ms.",
            flush=True,
        )
    if refreshes:
        print(
            f"Over {len(refreshes)} updates of {len(trained)} weights, the median refresh took "
            f"{1000 * statistics.median(refreshes):.1f} ms and the worst "
            f"{1000 * max(refreshes):.1f} ms."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin-dir", type=Path, default=Path("build/bin"))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--model", choices=llama.SIZES, default="llama3-8b")
    parser.add_argument("--format", default="fp8_block")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--threads", type=int, default=4, help="The trainer's uploads at a time")
    flags = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It takes seconds to start.
    program = flags.bin_dir / "blockgemm-server"
    with (
        LocalServer(program, "--share-weights", device=flags.device) as server,
        blockgemm.Client(server.address) as client,
    ):
        model = llama.build(flags.model, flags.device)
        weights = layers_of(model)
        gigabytes = sum(each.nbytes for each in weights.values()) / 1e9
        weights.popitem()[1].sum().item()  # Waits until the GPU has made them.
        weights.clear()
        options: dict[str, Any] = {"exclude": "lm_head", "placement": "mapped"}
        seconds = seconds_of(
            lambda: blockgemm.torch.offload(model, client, flags.format, **options)
        )
        print(f"offload of {gigabytes:.1f} GB took {seconds:.2f} s.", flush=True)
        replace(flags, client, model)


if __name__ == "__main__":
    main()

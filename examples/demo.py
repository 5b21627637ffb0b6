"""Starts a server, uploads a weight, streams activations, checks the answers and prints metrics."""

import argparse
import sys
import time
import urllib.request
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import blockgemm
from blockgemm.testing import LocalServer

N, K = 2880, 512
BATCH_SIZES = [1, 4, 32] * 40


def round_to_mxfp4(matrix: NDArray[Any]) -> NDArray[np.float64]:
    """What the server makes of an operand: 4-bit values, with a power of two for every 32."""
    blocks = matrix.astype(np.float64).reshape(len(matrix), -1, 32)
    scales = 2 ** np.floor(np.log2(np.abs(blocks).max(axis=2, keepdims=True) / 3.5))
    codes = np.clip(blocks / scales, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    rounded: NDArray[np.float64] = (codes.astype(np.float64) * scales).reshape(matrix.shape)
    return rounded


def multiply_and_check(client: blockgemm.Client) -> None:
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((N, K)).astype(ml_dtypes.bfloat16)
    info = client.upload("demo", weight, format="mxfp4")
    print(f"Uploaded {N} x {K} in bf16 ({weight.nbytes:,} bytes): {info.device_bytes:,} as MXFP4")

    batches = [rng.standard_normal((m, K)).astype(ml_dtypes.bfloat16) for m in BATCH_SIZES]
    start = time.perf_counter()
    outputs = list(client.stream("demo", batches))
    print(f"Streamed {len(batches)} batches in {1e3 * (time.perf_counter() - start):.0f} ms")

    expected = round_to_mxfp4(np.vstack(batches)) @ round_to_mxfp4(weight).T
    if not np.allclose(np.vstack(outputs).astype(np.float64), expected, rtol=0.01, atol=0.01):
        sys.exit("The server's answers differ from NumPy's")
    print(f"Checked {expected.size:,} outputs against float64 NumPy: all agree")


def print_metrics(url: str) -> None:
    print(f"\nFrom {url}, histogram buckets left out:")
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url) as page:
        for line in page.read().decode().splitlines():
            is_detail = "_bucket" in line or ("stage=" in line and 'stage="total"' not in line)
            if line.startswith("blockgemm_") and not is_detail and not line.endswith(" 0"):
                print(" ", line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="blockgemm-server", help="the server's program")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    flags = parser.parse_args()

    with (
        LocalServer(flags.server, device=flags.device) as server,
        blockgemm.Client(server.address) as client,
    ):
        info = client.info()
        print(f"Started a server at {server.address} on {info.device} ({info.device_model})")
        multiply_and_check(client)
        print_metrics(server.metrics_url)


if __name__ == "__main__":
    main()

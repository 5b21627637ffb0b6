"""The device time of a call, by the method of docs/performance.md."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

COLD_BYTES = 256 << 20
_REPLAYS = 11
# For each call, so that all replays are queued before the first begins. The host can take longer to
# launch a graph of tiny kernels than the GPU takes to run it.
_HEAD_START_CYCLES = 200_000


def seconds_per_call(calls: Sequence[Callable[[], Tensor]], pause: float) -> tuple[float, Tensor]:
    """Also returns the last call's result. The current stream must not be the default one."""
    graph, ends = torch.cuda.CUDAGraph(keep_graph=True), set()
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        for call in calls[:-1]:
            call()
            ends |= _last_nodes()
        y = calls[-1]()
    finally:
        graph.capture_end()
    _forbid_overlap(c_void_p(graph.raw_cuda_graph()), ends)
    graph.replay()
    y.fill_(torch.nan)
    torch.cuda.synchronize()
    time.sleep(pause)

    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    torch.cuda._sleep(_HEAD_START_CYCLES * len(calls))
    for start, stop in spans:
        _ballast().sum()  # Empties L2.
        start.record()
        graph.replay()
        stop.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(stop) for start, stop in spans)
    return milliseconds / 1000 / len(calls), y.clone()


@functools.cache
def _ballast() -> Tensor:
    return torch.zeros(COLD_BYTES // 4, device="cuda")


def _driver(function: str, *arguments: object) -> None:
    if error := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {error}")


def _last_nodes() -> set[int]:
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(c_uint64)(), c_size_t()
    _driver(
        "cuStreamGetCaptureInfo_v2", stream, byref(status), None, None, byref(nodes), byref(count)
    )
    return set(nodes[: count.value])


def _forbid_overlap(graph: c_void_p, ends: set[int]) -> None:
    """Makes a plain edge of each that would let a call begin during the one before."""
    count = c_size_t()
    _driver("cuGraphGetEdges_v2", graph, None, None, None, byref(count))
    if count.value == 0:
        return
    sources, targets, kinds = ((c_uint64 * count.value)() for _ in range(3))
    _driver("cuGraphGetEdges_v2", graph, sources, targets, kinds, byref(count))
    for edge in zip(sources, targets, kinds, strict=True):
        if edge[0] in ends and edge[2] != 0:
            source, target, kind = (byref(c_uint64(each)) for each in edge)
            _driver("cuGraphRemoveDependencies_v2", graph, source, target, kind, c_size_t(1))
            _driver("cuGraphAddDependencies_v2", graph, source, target, None, c_size_t(1))

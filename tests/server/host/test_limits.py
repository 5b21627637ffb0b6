"""A real server under its host's limits: descriptors, threads, memory, the disk and the driver."""

import contextlib
import os
import re
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import blockgemm

MIB = 1 << 20
W = np.ones((512, 512), np.float32)
# A server that starts under any such limit keeps one heap. Otherwise each thread would reserve
# 64 MiB at its first allocation, out of the room that a test leaves.
AMPLE_ADDRESS_SPACE = f"--as={1 << 40}"


def status(server, field):
    text = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", text)[1]) * 1024


@contextlib.contextmanager
def lowered(server, limit, value):
    before = resource.prlimit(server.process.pid, limit)
    resource.prlimit(server.process.pid, limit, (value, before[1]))
    yield
    resource.prlimit(server.process.pid, limit, before)


@contextlib.contextmanager
def address_space_left(server, room):
    """gRPC starts threads as it likes, so the limit is set again if the server grew meanwhile."""
    while True:
        size = status(server, "VmSize")
        with lowered(server, resource.RLIMIT_AS, size + room):
            if status(server, "VmSize") == size:
                yield
                return


def test_soft_limits_are_raised(start_under):
    with start_under(["prlimit", "--nofile=100:500"]) as server:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (500, 500)


def test_without_descriptors_a_change_is_refused_for_now(start_server, tmp_path, fails):
    with start_server("--store", tmp_path) as server, blockgemm.Client(server.address) as client:
        client.upload("w", W, format="mxfp4")
        with lowered(server, resource.RLIMIT_NOFILE, 3), fails("UNAVAILABLE", "open files"):
            client.upload("w", 2 * W, format="mxfp4")
        assert (client.gemm("w", W[:1]) == 512).all()
        client.upload("w", 2 * W, format="mxfp4")


def test_a_failed_allocation_is_refused_for_now(start_under, fails):
    large = np.broadcast_to(np.float32(1), (8192, 4096))
    with (
        start_under(["prlimit", AMPLE_ADDRESS_SPACE]) as server,
        blockgemm.Client(server.address) as client,
    ):
        client.upload("w", W, format="mxfp4")
        with address_space_left(server, 64 * MIB), fails("UNAVAILABLE", "memory"):
            client.upload("large", large, format="mxfp4")
        assert (client.gemm("w", W[:1]) == 512).all()


def test_uploads_make_do_without_threads_of_their_own(start_under):
    # No stack of this size fits the address space that is left.
    command = ["prlimit", AMPLE_ADDRESS_SPACE, f"--stack={512 * MIB}"]
    with (
        start_under(command, "--upload-threads=4") as server,
        blockgemm.Client(server.address) as client,
    ):
        client.info()
        with address_space_left(server, 256 * MIB):
            client.upload("w", W, format="nvfp4")
            assert np.allclose(client.gemm("w", W[:1]), 512)


def test_limits_fit_the_address_space(start_under):
    with (
        start_under(["prlimit", f"--as={2048 * MIB}"], "--cpu-threads=2") as server,
        blockgemm.Client(server.address) as client,
    ):
        assert client.info().limits["max_weight_bytes"] < 1024 * MIB


def test_resident_memory_stays_within_a_container_and_returns(start_in_container, eventually):
    limit = 512 * MIB
    codes = np.zeros((2048, 4096), np.uint8)
    x = np.zeros((2048, 1024), np.float32)
    with (
        start_in_container("memory.max", limit) as server,
        blockgemm.Client(server.address) as client,
    ):
        at_rest = status(server, "VmRSS")
        client.upload("w", x[:32], format="mxfp4", activation="none")
        with pytest.raises(blockgemm.Error, match="RESOURCE_EXHAUSTED"):
            for i in range(limit // codes.nbytes):
                client.upload_quantized(f"filler/{i}", codes, format="fp8_tensor")

        def call(_):
            with contextlib.suppress(blockgemm.Error):
                return client.gemm("w", x).shape

        with ThreadPoolExecutor(24) as pool:
            assert (2048, 32) in list(pool.map(call, range(48)))
        for weight in client.list():
            client.delete(weight.name)
        eventually(lambda: status(server, "VmRSS") < at_rest + 48 * MIB)
        assert status(server, "VmHWM") < limit


def test_threads_follow_a_cpu_quota(start_in_container):
    def threads(quota, *flags):
        with start_in_container("cpu.max", f"{quota} 100000", *flags) as server:
            names = (
                Path(f"/proc/{server.process.pid}/task/{each.id}/comm") for each in tasks(server)
            )
            return sum(name.read_text().startswith("blockgemm") for name in names)

    def tasks(server):
        return psutil.Process(server.process.pid).threads()

    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    assert threads(100000) == threads(100000, "--cpu-threads=1") < threads(200000)


def test_a_failing_store_is_logged(start_server, tmp_path, fails):
    store = tmp_path / "store"
    with start_server("--store", store) as server, blockgemm.Client(server.address) as client:
        kept = client.upload("kept", W, format="mxfp8")
        with lowered(server, resource.RLIMIT_FSIZE, 65536), fails("RESOURCE_EXHAUSTED"):
            client.upload("kept", 2 * W, format="mxfp8")
        assert re.search(r'error the upload of "kept" failed: .*too large', server.log())

        shutil.rmtree(store)
        with fails("FAILED_PRECONDITION"):
            client.tune("kept", 1, keep=True)
        assert "error a tuned tactic was not saved" in server.log()
        store.write_text("")
        with fails("INTERNAL"):
            client.delete("kept")
        assert 'error the deletion of "kept" failed' in server.log()
        assert client.list() == [kept]


def test_an_old_driver_is_named_in_the_log_and_a_metric(start_under, server, tmp_path):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    source = "int cuDriverGetVersion(int* version) { *version = 12040; return 0; }"
    library = ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(library, input=source, text=True, check=True)
    old = ["env", f"LD_LIBRARY_PATH={tmp_path}"]
    with start_under(old, device="auto") as fallen_back:
        assert re.search("warning using the CPU: .*CUDA 12.4.*driver 580", fallen_back.log())
        assert fallen_back.metric("blockgemm_device_degraded") == 1
    with pytest.raises(blockgemm.Error, match="driver 580"):
        start_under(old, device="cuda:0")
    assert server.metric("blockgemm_device_degraded") == 0

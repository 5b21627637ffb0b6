"""`load` against servers that are busy, absent, frozen or restarting."""

import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from checkpoints import write_model

import blockgemm
from blockgemm.v1 import blockgemm_pb2 as pb
from blockgemm.v1 import blockgemm_pb2_grpc as rpc

SMALL_ROOM = ("--max-upload-bytes", "1MiB")


@pytest.fixture
def load(bin_dir, tmp_path):
    """Starts loading two small weights, and last one that needs half of SMALL_ROOM."""
    shapes = {"a": (8, 32), "b": (8, 32), "c": (256, 512)}
    write_model(
        tmp_path, {f"{name}.weight": np.ones(shape, "f4") for name, shape in shapes.items()}
    )
    started = []

    def start(address, *flags):
        command = [
            bin_dir / "blockgemm",
            "-s",
            address,
            "load",
            tmp_path,
            "-f",
            "mxfp4",
            "-j",
            "1",
            *flags,
        ]
        started.append(
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def held(server):
    with blockgemm.Client(server.address) as client:
        return [weight.name for weight in client.list()]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def message_of(process):
    message = process.communicate(timeout=240)[1]
    assert (process.returncode != 0) == bool(message)
    return message


@contextmanager
def crowded(server):
    """Another upload holds most of SMALL_ROOM, and is abandoned at the end."""
    values = pb.Tensor(type=pb.DATA_TYPE_F32, shape=[400, 512])
    header = pb.UploadHeader(
        name="other", dense=pb.DenseWeight(format=pb.FORMAT_MXFP4, values=values)
    )
    release = threading.Event()

    def requests():
        yield pb.UploadWeightsRequest(header=header)
        release.wait()

    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        upload = rpc.BlockGemmStub(channel).UploadWeights.future(requests())
        try:
            wait_until(lambda: server.metric("blockgemm_upload_bytes") > 0)
            yield
        finally:
            upload.cancel()
            release.set()


def test_a_busy_server_is_retried(start_server, load):
    with start_server(*SMALL_ROOM) as server:
        with crowded(server):
            assert "2 of 3 weights were loaded, and stay" in message_of(
                load(server.address, "--retry-seconds", "0.2")
            )
            patient = load(server.address, "--retry-seconds", "200", "--prefix", "m/")
            wait_until(lambda: "m/b" in held(server))
        assert message_of(patient) == ""
        assert held(server) == ["a", "b", "m/a", "m/b", "m/c"]


def test_no_replica_changes_unless_all_answer(server, client, load):
    with socket.socket() as absent:
        absent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{absent.getsockname()[1]}"
        message = message_of(load(f"{server.address},{address}", "--retry-seconds", "0"))
    assert address in message
    assert f"{server.address}: no fault (nothing was changed on it)" in message
    assert client.list() == []


def test_a_replica_that_freezes_leaves_the_other_whole(start_server, server, client, load):
    with start_server(*SMALL_ROOM) as frozen, crowded(frozen):
        process = load(f"{frozen.address},{server.address}", "--retry-seconds", "10")
        wait_until(lambda: "b" in held(frozen))
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            of_frozen, of_live = message_of(process).split(f"; {server.address}: ")
        finally:
            frozen.process.send_signal(signal.SIGCONT)
    assert "of 3 weights were loaded, and the server could not be asked" in of_frozen
    assert "3 of 3 weights were loaded, and stay" in of_live
    assert held(server) == ["a", "b", "c"]


def test_what_a_restart_lost_is_loaded_again(start_server, load, tmp_path_factory):
    flags = ("--listen", f"unix:{tmp_path_factory.mktemp('s')}/socket", *SMALL_ROOM)
    with start_server(*flags) as first, crowded(first):
        process = load(first.address, "--retry-seconds", "200")
        wait_until(lambda: "b" in held(first))
        first.process.kill()
    with start_server(*flags) as second:
        assert message_of(process) == ""
        assert held(second) == ["a", "b", "c"]


@pytest.mark.parametrize("flags", [[], ["--model", "m"]])
def test_a_checkpoint_that_is_written_to_meanwhile_is_reported(start_server, load, tmp_path, flags):
    with start_server() as frozen:
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            process = load(frozen.address, *flags)
            file = tmp_path / "model.safetensors"
            wait_until(lambda: str(file) in Path(f"/proc/{process.pid}/maps").read_text())
            with file.open("r+b") as writer:
                writer.seek(-4, os.SEEK_END)
                writer.write(bytes(4))
        finally:
            frozen.process.send_signal(signal.SIGCONT)
        assert "model.safetensors: it was written to while it was read" in message_of(process)
        assert held(frozen) == ([] if flags else ["a", "b", "c"])

"""Large uploads from the server's host go through its memory, and end as those over gRPC do."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from checkpoints import write_model
from oracle import BF16, normal, quantize

import blockgemm

W = normal(2048, 2048, dtype=BF16)


@pytest.fixture
def methods(monkeypatch):
    """The upload RPCs that this process begins."""
    from blockgemm._transport import connection, local_upload

    begun = []
    ask, share = connection.Connection.ask, local_upload._Channel.__init__
    monkeypatch.setattr(
        connection.Connection,
        "ask",
        lambda self, method, *rest: (
            begun.extend({method} & {"UploadWeights"}) or ask(self, method, *rest)
        ),
    )
    monkeypatch.setattr(
        local_upload._Channel,
        "__init__",
        lambda *each: begun.append("UploadLocally") or share(*each),
    )
    return begun


def shared_files(pid):
    links = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(path))
    return [
        line
        for line in [*links, *Path(f"/proc/{pid}/maps").read_text().splitlines()]
        if "memfd:blockgemm-upload" in line
    ]


def test_the_version_is_that_of_an_upload_over_grpc(caller, methods, monkeypatch):
    q, bias = quantize(W, "mxfp4"), normal(2048)

    def versions():
        dense = caller.upload("w", W[:, ::-1], format="nvfp4", bias=bias)
        return dense.version, caller.upload_quantized("q", q.data, q.scales, format="mxfp4").version

    shared = versions()
    monkeypatch.setattr(socket.socket, "listen", lambda *_: None)  # As from another host.
    assert versions() == shared
    assert methods == ["UploadLocally"] * 2 + ["UploadLocally", "UploadWeights"] * 2


def test_an_update_reuses_its_memory_and_then_gives_it_back(server, client, methods):
    with client.update("m") as update:
        infos = [update.upload(f"w{i}", np.tile(W, (i, 1)), format="mxfp8") for i in (1, 2, 1)]
        assert methods == ["UploadLocally"]
        assert shared_files(server.process.pid)
        with ThreadPoolExecutor(3) as pool:
            again = pool.map(lambda i: update.upload(f"t{i}", W, format="mxfp8"), range(3))
    assert {each.version for each in again} == {infos[0].version} == {infos[2].version}
    assert shared_files(server.process.pid) == shared_files(os.getpid()) == []


@pytest.mark.parametrize("rows", [2047, 2049])
def test_a_part_of_the_wrong_size_is_refused_and_leaves_nothing(server, client, fails, rows):
    codes, scales = np.zeros((2048, 1024), np.uint8), np.full((rows, 64), 127, np.uint8)
    with client.update("m") as update:
        update.upload("w", W, format="mxfp4")
        with fails("INVALID_ARGUMENT", "scales"):
            update.upload_quantized("w", codes, scales, format="mxfp4")
        assert shared_files(server.process.pid) == []
        update.upload("w", W, format="mxfp8")
    assert client.get("w").format == "mxfp8"


def test_idle_memory_does_not_stand_in_an_uploads_way(start_server):
    with (
        start_server("--max-upload-bytes", str(W.nbytes * 2 + 4096)) as small,
        blockgemm.Client(small.address) as client,
        blockgemm.Client(small.address) as other,
        client.update("m") as update,
    ):
        update.upload("a", np.tile(W, (2, 1)), format="mxfp4")
        assert other.upload("b", W, format="mxfp4").shape == W.shape


def test_the_command_gives_the_same_versions(cli, client, tmp_path):
    write_model(tmp_path, {"a.weight": W, "b.weight": np.tile(W, (2, 1)), "c.weight": W[::-1]})
    cli("load", tmp_path, "--format", "fp8_block", "--jobs", 2)
    for name, w in (("a", W), ("c", W[::-1])):
        assert client.get(name).version == client.upload("w", w, format="fp8_block").version

"""Models in a store: its format, kills in the middle of an update, and a disk that fills up."""

import hashlib
import itertools
import json
import random
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from checkpoints import write_model

import blockgemm

KILLS = 200
# Written once, and never again. Version 1 of "m" is in place, and version 2 was committed but cut
# off before all of its files had moved. Another update was staging.
FIXTURE = Path(__file__).parent / "v1-models"


def weights_of(serial):
    """Each version replaces some weights, keeps one, adds one and drops one."""
    value = 2.0 ** (serial % 32)
    return {"a": value, "b": value, "c": value, "same": 1.0, f"only{serial}": value}


def commit(client, serial, shape=(2, 32)):
    with client.update("m", fingerprint=str(serial)) as update:
        for name, value in weights_of(serial).items():
            update.upload(name, np.full(shape, value, np.float32), format="mxfp8")


def version_served(client):
    """Checks that the server has one whole version, and nothing else."""
    (model,) = client.models()
    values = {
        weight.name: client.gemm(weight.name, np.eye(1, weight.k, dtype=np.float32))[0, 0]
        for weight in client.list()
    }
    assert model.whole
    assert values == weights_of(int(model.fingerprint))
    return int(model.fingerprint)


def files_in(store):
    return Counter(path.relative_to(store).parts[0] for path in store.rglob("*") if path.is_file())


@pytest.fixture
def serve(start_server):
    @contextmanager
    def start(*flags):
        with start_server(*map(str, flags)) as server, blockgemm.Client(server.address) as client:
            yield server, client

    return start


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "store")


def test_a_commit_that_was_cut_off_is_read_as_finished_and_then_finished(serve, store):
    before = files_in(store)
    assert before["commit"] and before["staged"]
    with serve("--preload", store) as (_, client):
        assert version_served(client) == 2
    assert files_in(store) == before
    with serve("--store", store) as (server, client):
        assert version_served(client) == 2
        assert "warning" not in server.log()
        (model,) = client.models()
    assert files_in(store) == {"lock": 1, "models": 1, "weights": 5}

    manifest = store / "models" / f"{hashlib.sha256(b'm').hexdigest()}.json"
    assert json.loads(manifest.read_text()) == {
        "blockgemm_model_version": 1,
        "name": "m",
        "version": model.version,
        "fingerprint": "2",
        "weights": {name: {"version": v, "fingerprint": ""} for name, v in model.weights.items()},
    }


def test_a_store_overlays_a_preloaded_model(serve, store, tmp_path, fails):
    flags = "--preload", store, "--store", tmp_path / "own"
    with serve(*flags) as (_, client):
        with fails("FAILED_PRECONDITION", "preload"):
            client.delete_model("m")
        with fails("FAILED_PRECONDITION", "only2.*preload"):
            commit(client, 3)
        with client.update("m", keep_others=True) as update:
            update.upload("a", np.ones((2, 32), np.float32), format="mxfp4")
    with serve(*flags) as (_, client):
        assert client.models()[0].weights == update.info.weights
        assert client.models()[0].whole


def test_deletes_last_and_a_lost_weight_shows(serve, store, fails):
    with serve("--store", store) as (_, client):
        client.delete("a")
    with serve("--store", store) as (server, client):
        assert "the model m is not whole" in server.log()
        with fails("FAILED_PRECONDITION", "not whole"):
            client.hold("m")
        client.delete_model("m")
    assert files_in(store) == {"lock": 1}


def test_a_damaged_manifest_is_set_aside_and_a_newer_one_stops_the_start(serve, store, fails):
    (name,) = (path.name for path in store.glob("commit/*.json"))
    text = (store / "commit" / name).read_text()
    (store / "commit" / name).write_text(text.replace('_version": 1', '_version": 2'))
    with fails("UNAVAILABLE", "format version 2"), serve("--store", store):
        pass
    for damaged in text[:50], text.replace('"only2"', '"only3"'), text.replace('"m"', '"n"'):
        (store / "models" / name).write_text(damaged)
        with serve("--store", store) as (server, client):
            assert "is corrupt and was not loaded" in server.log()
            assert (client.models(), len(client.list())) == ([], 5)


def test_kills_leave_the_old_model_or_the_new_one(serve, store):
    serials = itertools.count(3)
    moments = random.Random(0)
    acknowledged = attempted = 2
    left = Counter()

    def update_until_killed(client, committed):
        nonlocal acknowledged, attempted
        try:
            while True:
                attempted = next(serials)
                began = time.monotonic()
                commit(client, attempted)
                acknowledged = attempted
                committed.seconds = time.monotonic() - began
                committed.set()
        except blockgemm.Error as error:
            assert error.code == grpc.StatusCode.UNAVAILABLE, error

    for _ in range(KILLS + 1):
        with serve("--store", store) as (server, client), ThreadPoolExecutor(1) as pool:
            assert version_served(client) in (acknowledged, attempted)
            assert files_in(store) == {"lock": 1, "models": 1, "weights": 5}
            committed = threading.Event()
            work = pool.submit(update_until_killed, client, committed)
            try:
                assert committed.wait(120), work.result(0)
                time.sleep(moments.uniform(0, committed.seconds))
            finally:
                server.process.kill()
                server.process.wait()
            work.result()
        left.update(files_in(store).keys())
    print(f"{left['staged']} kills fell within staging, and {left['commit']} within a commit")
    assert left["staged"] > 0


def test_a_full_disk_changes_nothing_and_leaks_nothing(small_disk_server, fails):
    shape = 64, 1024  # The disk has room for seven of these.
    with blockgemm.Client(small_disk_server.address) as client:
        commit(client, 1, shape)
        used = small_disk_server.metric("blockgemm_weight_bytes")
        for _ in range(3):
            with fails("RESOURCE_EXHAUSTED", "No space left"):
                commit(client, 2, shape)
        assert version_served(client) == 1
        assert small_disk_server.metric("blockgemm_weight_bytes") == used
        commit(client, 3, (8, 1024))  # What the failures wrote would not leave room for this.
        assert version_served(client) == 3


def test_load_does_not_give_up_a_model_for_one_that_the_disk_cannot_hold(
    small_disk_server, bin_dir, tmp_path
):
    def load(count):
        weight = np.full((64, 1024), count, np.float32)
        write_model(tmp_path / "model", {f"w{index}.weight": weight for index in range(count)})
        command = [bin_dir / "blockgemm", "-s", small_disk_server.address, "load", "model"]
        flags = ["--model", "m", "-f", "mxfp8"]
        return subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)

    assert load(5).returncode == 0
    assert "nothing was changed on it" in load(9).stderr
    said = load(4)
    assert "replacing weight by weight" in said.stdout + said.stderr
    assert said.returncode == 0

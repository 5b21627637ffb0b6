"""`load --model`, `models` and `delete --model`."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import write_model

import blockgemm

N, K = 128, 256


@pytest.fixture
def load(bin_dir, tmp_path, server, client):
    """Loads a checkpoint whose weights each have one value. Returns all that it prints."""

    def run(values, *flags, to=server.address, fails=False, rows=N):
        tensors = {f"{name}.weight": np.full((rows, K), v, "f4") for name, v in values.items()}
        write_model(tmp_path, tensors)
        command = [bin_dir / "blockgemm", "-s", to, "load", tmp_path, "--model", "m", "-f", "mxfp8"]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=300)
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def room_for(start_server, client):
    size = client.upload("probe", np.ones((N, K), "f4"), format="mxfp8").device_bytes
    client.delete("probe")
    return lambda count, *flags: start_server("--max-weight-bytes", str(count * size), *flags)


def served(address):
    with blockgemm.Client(address) as client:
        x = np.eye(1, K, dtype="f4")
        return {weight.name: client.gemm(weight.name, x)[0, 0] for weight in client.list()}


def test_a_load_replaces_the_model_and_sends_only_what_changed(load, server, client):
    assert "it had 0 of its 3" in load({"a": 1, "b": 1, "c": 1})
    (first,) = client.models()
    received = server.metric("blockgemm_transferred_bytes_total")
    assert f"committed version {first.version}; it had 3 of its 3" in load(dict.fromkeys("abc", 1))
    assert server.metric("blockgemm_transferred_bytes_total") == received
    assert client.models() == [first]

    said = load({"a": 1, "b": 2, "d": 2})
    assert "it had 1 of its 3" in said
    assert "Removed 1 of the previous version's weights, such as c" in said
    assert served(server.address) == {"a": 1, "b": 2, "d": 2}
    assert client.models()[0].fingerprint != first.fingerprint
    client.upload("a", np.zeros((N, K), "f4"), format="mxfp8")
    assert "it had 2 of its 3" in load({"a": 1, "b": 2, "d": 2})
    assert served(server.address) == {"a": 1, "b": 2, "d": 2}
    assert "it had 0 of its 3" in load({"a": 1, "b": 2, "d": 2}, "--activation", "none")


def test_a_load_that_fails_changes_nothing(load, server, client):
    load({"a": 1, "b": 1})
    assert "(nothing was changed on it)" in load({"a": 2, "b": np.nan}, "-j", "1", fails=True)
    assert served(server.address) == {"a": 1, "b": 1}
    assert server.metric("blockgemm_weight_bytes") == client.models()[0].device_bytes


def test_without_room_for_both_it_replaces_weight_by_weight(load, room_for):
    with room_for(4) as small, blockgemm.Client(small.address) as client:
        load({"a": 1, "b": 1, "c": 1}, to=small.address)
        said = load({"a": 2, "b": 2, "d": 2}, to=small.address)
        assert "replacing weight by weight, since it has no room for both versions" in said
        assert served(small.address) == {"a": 2, "b": 2, "d": 2}
        assert client.models()[0].whole

        too_large = load(dict.fromkeys("abdef", 4), to=small.address, fails=True)
        assert "RESOURCE_EXHAUSTED" in too_large
        assert "(nothing was changed on it)" in too_large
        assert served(small.address) == {"a": 2, "b": 2, "d": 2}

        cut_short = load({"a": 4, "b": 4, "d": np.nan}, "-j", "1", to=small.address, fails=True)
        assert "2 of 3 weights were loaded, and stay on the server; the model may not" in cut_short
        assert client.models()[0].missing == ("a", "b")
        load({"a": 4, "b": 4, "d": 4}, to=small.address)
        assert client.models()[0].whole


def test_no_replica_commits_unless_all_have_staged(load, server, room_for):
    with room_for(2) as small:
        both = f"{server.address},{small.address}"
        load({"a": 1}, to=both)
        assert load(dict.fromkeys("abc", 2), to=both, fails=True).count("nothing was changed") == 2
        assert served(both) == {"a": 1}


def test_a_restart_after_staging_starts_the_update_again(
    load, start_server, tmp_path_factory, eventually
):
    store, socket = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("s") / "socket"
    flags = "--listen", f"unix:{socket}", "--store", str(store)
    values = {f"w{index}": 2 for index in range(100)}
    with ThreadPoolExecutor(1) as pool:
        with start_server(*flags) as first:
            loading = pool.submit(load, values, "-j", "1", to=first.address, rows=8)
            eventually(lambda: loading.done() or any(store.glob("staged/*/*.safetensors")))
            first.process.kill()
        with start_server(*flags) as second:
            assert "committed version" in loading.result()
            assert served(second.address) == values


def test_a_server_from_before_models_is_loaded_weight_by_weight(
    load, server_without_models, client
):
    assert "since its release has no models" in load({"a": 1, "b": 2}, to=server_without_models)
    assert (served(server_without_models), client.models()) == ({"a": 1, "b": 2}, [])


def test_models_shows_who_holds_what_and_what_is_missing(load, cli, server, client):
    load({"a": 1, "b": 1})
    with client.hold("m") as hold:
        load({"a": 2, "b": 1})
        listed = cli("models")
        at = re.escape(server.address)
        assert re.search(rf"^m +{at} +{client.models()[0].version[:12]} +2 .* whole$", listed, re.M)
        assert re.search(rf"^m +{at} +{hold.info.version[:12]} .* pid {os.getpid()}$", listed, re.M)
    client.delete("b")
    assert re.search(
        r"lacks 1, such as b\n(.|\n)*^a .* ok\nb .* missing$", cli("models", "m"), re.M
    )
    assert "no model is named" in cli("models", "other", fails=True)
    assert "no model is named" in cli("delete", "--model", "m", "other", fails=True)
    assert cli("delete", "--model", "m") == "Deleted the model m\n"
    assert client.list() == []

"""`load --copies`, and what `models` shows of it."""

import contextlib
import re
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from checkpoints import write_model
from oracle import Layer, normal

import blockgemm

pytest.importorskip("blockgemm._core", reason="built without Python's headers")

LAYER = Layer("mxfp8", "none", experts=6, n=96)
NAMES = [f"mlp.experts.{name}_proj" for name in LAYER.stacks]
X = normal(7, 96)
ROUTING = LAYER.routing(7)


@pytest.fixture
def start(start_server, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda store: stack.enter_context(start_server("--store", str(tmp_path / store)))


@pytest.fixture
def run(bin_dir, tmp_path):
    def run(servers, *arguments, fails=False):
        command = [bin_dir / "blockgemm", "-s", ",".join(each.address for each in servers)]
        done = subprocess.run(
            [*command, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert (done.returncode != 0) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def load(run, tmp_path):
    tensors = {f"attention.{i}.weight": normal(64, 96, seed=i) for i in range(3)}
    for name, key in zip(NAMES, LAYER.stacks, strict=True):
        tensors |= {name: LAYER.stacks[key], f"{name}_bias": LAYER.biases[key]}
    (folder := tmp_path / "my moe").mkdir()
    write_model(folder, tensors, {"model_type": "qwen3_5_moe"})
    flags = ["-f", "mxfp8", "--activation", "none", "--copies"]
    return lambda servers, copies=2, **more: run(
        servers, "load", "my moe/", *flags, str(copies), **more
    )


def check(servers):
    with blockgemm.Client([each.address for each in servers], copies=2) as client:
        assert client.hold("my_moe").info.whole
        LAYER.check(client.ffn(*NAMES, X, **ROUTING), X, **ROUTING)
        assert client.gemm("attention.1", X).shape == (7, 64)


def test_loading_again_restores_just_what_a_server_lacks(start, run, load):
    servers = [start(name) for name in "abc"]
    assert load(servers).count("it had 0 of its 6 weights") == 3
    check(servers)
    shown = run(servers, "models")
    assert len(re.findall(r"my_moe .* 6 of 9 .* has its share", shown)) == 3
    assert re.search(r"my_moe +\w+ +2 +whole\n", shown)

    servers[0].close()
    servers[0] = start("empty")
    check(servers)
    assert re.search(r"1 to 2 +whole, but 6 lack a copy", run(servers, "models"))
    said = load(servers)
    assert (said.count("it had 0 of its 6"), said.count("it had 6 of its 6")) == (1, 2)
    assert re.search(r"my_moe +\w+ +2 +whole\n", run(servers, "models"))

    shown = run(servers[:1], "models", "my_moe")
    assert re.search(r"0 to 1 +lacks 3, such as", shown)
    assert len(re.findall(r" any +- +missing", shown)) == 3


def test_stores_keep_their_shares_and_a_new_cut_replaces_the_old(start, run, load):
    servers = [start(name) for name in "abc"]
    load(servers)
    for server in servers:
        server.close()
    servers = [start(name) for name in "abcd"]
    check(servers)
    load(servers, copies=1)
    check(servers)
    assert sum(server.metric("blockgemm_weights") for server in servers) == 3 + 2 * 4
    assert "only 4 servers" in load(servers, copies=5, fails=True)


def test_the_other_commands_take_copies(start, run, load, tmp_path):
    servers = [start(name) for name in "abc"]
    load(servers)
    for name, array in {"x": X, **ROUTING}.items():
        np.save(tmp_path / name, array)
    routing = ["--expert-ids", "expert_ids.npy", "--expert-weights", "expert_weights.npy"]
    run(servers, "--copies", "2", "ffn", *NAMES, "x.npy", "-o", "y.npy", *routing)
    LAYER.check(np.load(tmp_path / "y.npy"), X, **ROUTING)
    assert re.search(rf"{NAMES[1]} +mxfp8 +6x96x64", run(servers, "--copies", "2", "list"))

    run(servers, "--copies", "2", "delete", NAMES[1])
    assert NAMES[1] not in run(servers, "list")
    run(servers, "delete", "--model", "my_moe")
    assert sum(server.metric("blockgemm_weights") for server in servers) == 0


def test_two_addresses_of_one_server_are_refused(server, client, load):
    alias = SimpleNamespace(address=server.address.replace("127.0.0.1", "localhost"))
    assert "are one server" in load([server, alias], copies=1, fails=True)
    assert client.list() == []

"""Models: updates, held versions, and what single weights do to them."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import blockgemm
from blockgemm.v1 import blockgemm_pb2 as pb
from blockgemm.v1 import blockgemm_pb2_grpc as rpc

N, K = 128, 256
X = np.ones((1, K), np.float32)
USED = "blockgemm_weight_bytes"


def put(target, name, value):
    return target.upload(name, np.full((N, K), value, np.float32), format="mxfp8")


def commit(client, values, model="m", **options):
    with client.update(model, **options) as update:
        for name, value in values.items():
            put(update, name, value)
    return update.info


def value_of(client, weight):
    return client.gemm(weight.name, X, version=weight.version)[0, 0] / K


def served(client):
    return {weight.name: value_of(client, weight) for weight in client.list()}


def held(client, hold):
    return {name: value_of(client, weight) for name, weight in hold.weights.items()}


@pytest.fixture
def room_for(start_server, client):
    """Starts a server that has room for so many weights."""
    size = put(client, "probe", 1).device_bytes
    return lambda count, *flags: start_server("--max-weight-bytes", str(count * size), *flags)


@pytest.mark.parametrize(
    "step",
    [
        lambda update: update.upload("b", X, format="typo"),
        lambda update: update.upload_quantized("b", X, format="mxfp8"),
        lambda update: update.keep("absent"),
    ],
)
def test_a_caught_failure_of_any_step_commits_nothing(client, fails, step):
    commit(client, {"a": 1, "b": 1})
    with fails("FAILED_PRECONDITION", "nothing was committed"), client.update("m") as update:
        put(update, "a", 2)
        with pytest.raises(blockgemm.Error):
            step(update)
    assert served(client) == {"a": 1, "b": 1}


def test_an_update_appears_at_its_end_and_deletes_what_it_left_out(caller, server):
    commit(caller, {"a": 1, "b": 1, "c": 1})
    with caller.update("m", fingerprint="step 2") as update:
        put(update, "a", 2), put(update, "d", 2), update.keep("b")
        assert served(caller) == {"a": 1, "b": 1, "c": 1}
    assert served(caller) == {"a": 2, "b": 1, "d": 2}

    (model,) = caller.models()
    weights = caller.list()
    lines = "".join(f"{weight.name} {weight.version}\n" for weight in weights)
    assert model == update.info
    assert (model.name, model.fingerprint, model.whole) == ("m", "step 2", True)
    assert model.version == hashlib.sha256(lines.encode()).hexdigest()
    assert model.device_bytes == server.metric(USED) == sum(each.device_bytes for each in weights)

    commit(caller, {"e": 4}, keep_others=True)
    put(caller, "single", 8)
    assert list(caller.models()[0].weights) == ["a", "b", "d", "e"]
    caller.delete_model("m")
    assert (caller.models(), served(caller)) == ([], {"single": 8})


def test_an_exception_abandons_the_update(caller, server, fails):
    before = commit(caller, {"a": 1})
    with pytest.raises(KeyboardInterrupt), caller.update("m") as update:
        put(update, "a", 2), put(update, "b", 2)
        raise KeyboardInterrupt
    assert (caller.models(), served(caller)) == ([before], {"a": 1})
    assert server.metric(USED) == before.device_bytes
    with fails("FAILED_PRECONDITION", "has ended"):
        put(update, "a", 2)


def test_a_failed_upload_that_is_caught_does_not_leave_a_layer_out(client, fails):
    commit(client, {"a": 1, "b": 1})
    with fails("FAILED_PRECONDITION", "upload of b"), client.update("m") as update:
        put(update, "a", 2)
        with fails("INVALID_ARGUMENT"):
            put(update, "b", np.nan)
    assert served(client) == {"a": 1, "b": 1}


def test_a_client_that_dies_leaves_neither_its_update_nor_its_hold(
    start_server, tmp_path, bin_dir, eventually
):
    script = """if True:
        import sys, numpy, blockgemm
        client = blockgemm.Client(sys.argv[1])
        with client.hold("m"), client.update("m") as update:
            update.upload("a", numpy.ones((8, 32), "f"), format="mxfp4")
            print(flush=True), sys.stdin.read()
    """
    with start_server("--store", str(tmp_path)) as own, blockgemm.Client(own.address) as client:
        before = commit(client, {"a": 1})
        with subprocess.Popen(
            [sys.executable, "-c", script, own.address],
            env=os.environ | {"PYTHONPATH": str(bin_dir.parent / "python")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as doomed:
            assert doomed.stdout.readline()
            assert client.models()[0].held[0].holders[0].endswith(f" pid {doomed.pid}")
            assert list(tmp_path.glob("staged/*/*"))
            doomed.kill()
        eventually(lambda: client.models() == [before] and own.metric(USED) == before.device_bytes)
        eventually(lambda: not list(tmp_path.glob("staged/*")))


def test_a_held_version_outlasts_updates_until_its_last_holder_goes(
    caller, server, fails, eventually
):
    size = commit(caller, {"a": 1, "b": 1, "c": 1}).device_bytes // 3
    first, twin = caller.hold("m"), caller.hold("m")
    commit(caller, {"a": 2, "b": 1, "c": 1})
    with caller.hold("m") as second:
        commit(caller, {"a": 4, "b": 4})
        assert held(caller, first) == {"a": 1, "b": 1, "c": 1}
        assert held(caller, second) == {"a": 2, "b": 1, "c": 1}
        assert served(caller) == {"a": 4, "b": 4}
        assert caller.gemm("a", X)[0, 0] == 4 * K
        assert server.metric(USED) == 6 * size
        described = [(v.version, len(v.holders), v.device_bytes) for v in caller.models()[0].held]
        assert described == [(first.info.version, 2, 3 * size), (second.info.version, 1, 3 * size)]
    with fails("FAILED_PRECONDITION", "version"):
        held(caller, second)
    first.close()
    assert held(caller, twin) == {"a": 1, "b": 1, "c": 1}
    del twin
    eventually(lambda: server.metric(USED) == 2 * size)


def test_a_version_that_comes_back_takes_no_more_room(client, server):
    size = commit(client, {"a": 1}).device_bytes
    with client.hold("m") as hold:
        for value in 2, 1, 2:
            commit(client, {"a": value})
            assert held(client, hold) == {"a": 1}
            assert server.metric(USED) == value * size


def test_a_held_version_is_evicted_only_if_that_makes_room(room_for, fails):
    with room_for(4) as server, blockgemm.Client(server.address) as client:
        commit(client, {"a": 1, "b": 1})
        first = client.hold("m")
        commit(client, {"a": 2, "b": 2})
        with fails("RESOURCE_EXHAUSTED"):
            client.upload("large", np.ones((3 * N, K), np.float32), format="mxfp8")
        assert held(client, first) == {"a": 1, "b": 1}

        second = client.hold("m")
        commit(client, {"a": 4, "b": 4})
        assert held(client, second) == {"a": 2, "b": 2}
        assert [version.evicted for version in client.models()[0].held] == [True, False]
        assert first.info.version in server.log()
        with fails("FAILED_PRECONDITION", "version"):
            held(client, first)


def test_no_room_changes_nothing_and_in_place_needs_less(room_for, fails):
    with room_for(4) as server, blockgemm.Client(server.address) as client:
        before = commit(client, {"a": 1, "b": 1, "c": 1})
        with fails("RESOURCE_EXHAUSTED", "max_weight_bytes"):
            commit(client, {"a": 2, "b": 2, "c": 2})
        assert (client.models(), server.metric(USED)) == ([before], before.device_bytes)

        commit(client, {"a": 1, "b": 1, "c": 2})  # What it has already takes no room.
        with client.update("m", in_place=True) as update:
            for name in "abc":
                put(update, name, 4)
                with fails("FAILED_PRECONDITION", "not whole"):
                    client.hold("m")
        assert held(client, client.hold("m")) == {"a": 4, "b": 4, "c": 4}


def test_single_weights_change_at_once_and_break_their_model(client, server, fails):
    size = commit(client, {"a": 1, "b": 1}).device_bytes
    hold = client.hold("m")
    put(client, "a", 2)
    assert (client.models()[0].missing, server.metric(USED)) == (("a",), size)
    with fails("FAILED_PRECONDITION", "version"):
        held(client, hold)
    with fails("FAILED_PRECONDITION", '1 of its 2 weights, such as "a"'):
        client.hold("m")
    put(client, "a", 1)
    assert client.models()[0].whole
    client.delete("b")
    assert client.models()[0].missing == ("b",)
    client.delete("a")
    assert client.models() == []


def test_a_weight_belongs_to_one_model(client, fails):
    with fails("FAILED_PRECONDITION", 'belongs to the model "m"'), client.update("n") as late:
        put(late, "a", 2)
        commit(client, {"a": 1})
    with fails("FAILED_PRECONDITION", 'belongs to the model "m"'):
        commit(client, {"a": 2}, model="n")
    assert served(client) == {"a": 1}


def test_of_concurrent_updates_one_wins_whole(client, fails):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: commit(client, dict.fromkeys("abc", value)), [1, 2, 4, 8] * 3))
    assert len(set(served(client).values())) == 1
    with fails("NOT_FOUND", "neither staged nor served"), client.update("m") as overtaken:
        overtaken.keep("a"), put(overtaken, "b", 16)
        commit(client, dict.fromkeys("abc", 32))
    assert served(client) == dict.fromkeys("abc", 32)


def test_a_model_of_more_weights_than_one_message_lists(client, monkeypatch):
    monkeypatch.setattr("blockgemm._models._WEIGHTS_PER_MESSAGE", 2)
    assert list(commit(client, dict.fromkeys("abcde", 1)).weights) == list("abcde")


def test_holds_leave_the_slots_to_calls(start_server):
    with start_server("--max-rpcs", "2") as server, blockgemm.Client(server.address) as client:
        commit(client, {"a": 1})
        holds = [client.hold("m") for _ in range(4)]
        assert held(client, holds[0]) == {"a": 1}


def test_bad_requests_change_nothing(caller, fails):
    commit(caller, {"a": 1})
    with fails("INVALID_ARGUMENT", "name: is"):
        commit(caller, {"b": 1}, model="no spaces")
    with fails("INVALID_ARGUMENT", "at least one"):
        commit(caller, {})
    for fingerprint in "\x1b[0m", "x" * 129:
        with fails("INVALID_ARGUMENT", "fingerprint: is .* 128"):
            commit(caller, {"a": 2}, fingerprint=fingerprint)
    for method in caller.hold, caller.delete_model:
        with fails("NOT_FOUND", 'no model is named "other"'):
            method("other")
    assert served(caller) == {"a": 1}


def test_steps_out_of_order_and_an_update_that_is_not_open(server, client):
    begin = pb.UpdateModelRequest(begin={"name": "m", "id": "i"})
    values = pb.Tensor(type=pb.DATA_TYPE_F32, shape=[1, 1], data=bytes(4))
    header = {"name": "a", "dense": {"values": values, "format": pb.FORMAT_MXFP4}, "update": "i"}
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = rpc.BlockGemmStub(channel)
        for steps in [pb.UpdateModelRequest(commit={})], [begin, begin]:
            with pytest.raises(grpc.RpcError, match="one begin"):
                list(stub.UpdateModel(iter(steps)))
        with pytest.raises(grpc.RpcError, match="is not open"):
            stub.UploadWeights(iter([pb.UploadWeightsRequest(header=header)]))
    assert client.list() == []


def test_replicas_take_an_update_together_or_not_at_all(server, client, room_for, fails):
    with room_for(3) as small, blockgemm.Client([server.address, small.address]) as both:
        client.delete("probe")
        assert len(commit(both, {"a": 1, "b": 1}).servers) == 2
        with fails("RESOURCE_EXHAUSTED", small.address):
            commit(both, {"a": 2, "b": 2})
        assert served(both) == {"a": 1, "b": 1}
        with both.hold("m") as hold:
            commit(both, {"a": 2}, keep_others=True)
            assert len(both.models()[0].held) == 2
            assert held(both, hold) == {"a": 1, "b": 1}

        commit(client, {"a": 4})
        assert len(both.models()) == 2
        with fails("FAILED_PRECONDITION", "replicas differ on the model"):
            both.hold("m")
        both.delete_model("m")
        assert both.list() == []


def test_a_server_from_before_models_gets_no_weight(server_without_models, client, fails):
    with blockgemm.Client(server_without_models) as old, fails("UNIMPLEMENTED"):
        commit(old, {"a": 1})
    assert client.list() == []


def test_no_ffn_call_pairs_the_weights_of_two_commits(server, client):
    """Version v gates every row to v * v and divides by that again, so only a mixture is not 1."""

    def commit_layer(v):
        with client.update("m") as update:
            up = {"weight": np.zeros((32, K), np.float32), "bias": np.full(32, v, np.float32)}
            update.upload("up", **up, format="mxfp8")
            update.upload("down", np.full((1, 32), 1 / (32 * v * v), np.float32), format="mxfp8")

    def call():
        with blockgemm.Client(server.address) as own:
            return {own.ffn("up", "down", X, gating="relu2").item() for _ in range(1000)}

    commit_layer(1)
    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call) for _ in range(3)]
        while not all(caller.done() for caller in callers):
            for v in (2, 1):
                commit_layer(v)
    assert [caller.result() for caller in callers] == [{1}] * 3

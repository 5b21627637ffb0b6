"""A client with `copies`, on three real servers."""

import asyncio
import contextlib
import copy
import dataclasses
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from freezing import frozen
from oracle import BF16, F32, FORMATS, Layer, arrange, normal, quantize, quantize_int4

import blockgemm
import blockgemm.aio

pytest.importorskip("blockgemm._core", reason="built without Python's headers")

NAMES = ("gate_up", "down")
LAYER = Layer("mxfp4", "none", experts=8)
X = normal(7, 96)
ROUTING = LAYER.routing(7)


def addresses(servers):
    return [server.address for server in servers]


def names_on(server):
    with blockgemm.Client(server.address) as own:
        return [weight.name for weight in own.list()]


@pytest.fixture
def start_three(start_server):
    with contextlib.ExitStack() as stack:
        yield lambda *flags: [stack.enter_context(start_server(*flags)) for _ in range(3)]


@pytest.fixture(scope="module")
def servers(start_server):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start_server("--shm")) for _ in range(3)]


@pytest.fixture
def spread(servers):
    with blockgemm.Client(addresses(servers), copies=2) as connected:
        yield connected
        for name in {model.name for model in connected.models()}:
            connected.delete_model(name)
        assert connected.list() == []


def assert_same_sum(y, expected):
    """Only the order of a float32 sum may differ."""
    np.testing.assert_allclose(y, expected, rtol=0, atol=2**-20 * abs(expected).max())


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_what_one_server_does(spread, client, format):
    layer = Layer(format, "none" if format == "fp8_tensor" else None, experts=8)
    for whole, joined in zip(layer.upload(client), layer.upload(spread), strict=True):
        sizes = {"version": joined.version, "device_bytes": joined.device_bytes}
        assert dataclasses.replace(whole, **sizes) == joined == spread.get(joined.name)
    options = ROUTING | {"accumulation": "precise"}
    y = spread.ffn(*NAMES, X, **options)
    layer.check(y, X, **ROUTING)
    assert_same_sum(y, client.ffn(*NAMES, X, **options))


@pytest.mark.parametrize("is_quantized", [False, True])
def test_int4_experts_keep_their_groups_and_zero_points(spread, client, is_quantized):
    for each in (client, spread):
        for name, stack in LAYER.stacks.items():
            if is_quantized:
                q = quantize_int4(stack, 32, np.float16, zero_points=True)
                each.upload_quantized(
                    name, q.data, q.scales, zero_points=q.zero_points, format="int4"
                )
            else:
                options = {"group_size": 32, "scale_dtype": "float16", "zero_points": True}
                each.upload(name, stack, format="int4", **options)
    assert_same_sum(spread.ffn(*NAMES, X, **ROUTING), client.ffn(*NAMES, X, **ROUTING))


def test_each_expert_lies_on_two_servers(spread, servers):
    LAYER.upload(spread)
    held = [names_on(server) for server in servers]
    shards = [f"{name}/experts.{part}" for name in NAMES for part in ("0-1", "2-4", "5-7")]
    assert sorted(name for names in held for name in names) == sorted(2 * shards)
    assert [len(names) for names in held] == [4, 4, 4]
    assert [(each.name, each.l) for each in spread.list()] == [("down", 8), ("gate_up", 8)]


def test_every_way_of_calling_gives_the_same_bits(spread, servers):
    versions = [info.version for info in LAYER.upload(spread)]
    pins = dict(zip(("gate_up_version", "down_version"), versions, strict=True))
    y = spread.ffn(*NAMES, X, **ROUTING)
    result = spread.submit_ffn(*NAMES, X, **ROUTING).result()
    assert [result.gate_up_version, result.down_version] == versions
    assert result.timings.total > 0

    async def awaited():
        async with blockgemm.aio.Client(addresses(servers), copies=2) as own:
            return await own.ffn(*NAMES, X, **ROUTING)

    with blockgemm.Client(addresses(servers), shm=True, copies=2) as local:
        others = [local.ffn(*NAMES, X, **ROUTING), local.ffn(*NAMES, X, **ROUTING, **pins)]
    others += [result.output, asyncio.run(awaited())]
    others += [spread.ffn(*NAMES, X, **ROUTING, out=np.empty_like(y))]
    others += spread.stream_ffn(*NAMES, [(X, *ROUTING.values())] * 3)
    for other in others:
        np.testing.assert_array_equal(other, y)
    for dtype in (BF16, np.float16):
        rounded = spread.ffn(*NAMES, X, **ROUTING, out_dtype=dtype)
        np.testing.assert_array_equal(rounded, y.astype(dtype))


@pytest.mark.parametrize(
    "options",
    [
        {"weights_on_input": True},
        {"round_expert_outputs": True},
        {"gating": "clamped_swiglu", "gating_limit": 2, "gate_layout": "interleaved"},
    ],
)
def test_options_reach_each_shard(spread, client, options):
    for each in (spread, client):
        LAYER.upload(each)
    options = ROUTING | options | {"out_dtype": F32}
    x = X.astype(BF16)
    assert_same_sum(spread.ffn(*NAMES, x, **options), client.ffn(*NAMES, x, **options))


def test_rows_without_experts_and_rows_with_nan(spread, client):
    for each in (spread, client):
        LAYER.upload(each)
    x, ids = X.copy(), ROUTING["expert_ids"].copy()
    x[1, 5], ids[1], ids[2] = np.nan, [0, 3, 7], -1
    weights = ROUTING["expert_weights"]
    for rows, own in [(7, ids), (7, np.full_like(ids, -1)), (0, ids)]:
        routing = {"expert_ids": own[:rows], "expert_weights": weights[:rows]}
        y, expected = (each.ffn(*NAMES, x[:rows], **routing) for each in (spread, client))
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-5, strict=True)


def test_scales_and_layouts_are_cut_with_their_experts(spread, client):
    parts = [quantize(matrix, "nvfp4", weight=True) for matrix in normal(5, 64, 32)]
    options = {
        "format": "nvfp4",
        "shape": (5, 64, 32),
        "scale_layout": "128x4",
        "global_scale": np.arange(1, 11, dtype=F32).reshape(5, 2) / 1024,
        "segment_rows": [32, 32],
        "input_scale": np.arange(1, 6, dtype=F32) / 256,
    }
    data = np.stack([part.data for part in parts])
    scales = np.concatenate([arrange(part.scales, "128x4").ravel() for part in parts])
    infos, ys = [], []
    for each in (spread, client):
        infos.append(each.upload_quantized("gate_up", data, scales, **options))
        each.upload("down", normal(5, 8, 32), format="mxfp8")
        routing = Layer("mxfp8").routing(7)
        ys.append(each.ffn(*NAMES, normal(7, 32), **routing, accumulation="precise"))
    assert infos[0].global_scale == infos[1].global_scale
    assert infos[0].activation == infos[1].activation
    assert_same_sum(*ys)


@pytest.mark.parametrize("field", ["global_scale", "input_scale", "bias"])
def test_a_size_that_would_fit_only_a_shard_is_refused(spread, fails, field):
    wrong = np.ones((2, 8) if field == "bias" else 2, F32)
    with fails("INVALID_ARGUMENT", f"{field} does not fit a stack of 6"):
        spread.upload("w", normal(6, 8, 32), format="nvfp4", **{field: wrong})
    assert spread.models() == []


def test_mistakes_are_named(spread, servers, fails):
    LAYER.upload(spread)
    ids = ROUTING["expert_ids"].copy()
    ids[3, 1] = 8
    with fails("INVALID_ARGUMENT", r"expert_ids\[3, 1\]: is 8; it must lie from 0 to 7"):
        spread.ffn(*NAMES, X, **ROUTING | {"expert_ids": ids})
    with fails("INVALID_ARGUMENT", "routing: is missing"):
        spread.ffn(*NAMES, X)
    with fails("INVALID_ARGUMENT", "96"):
        spread.ffn(*NAMES, X[:, :64], **ROUTING)
    with fails("INVALID_ARGUMENT", "takes only ffn calls"):
        spread.gemm("gate_up", X, group_rows=[7] + [0] * 7)
    spread.upload("fewer", normal(5, 40, 64), format="mxfp4")
    with fails("INVALID_ARGUMENT", "must have the same experts"):
        spread.ffn("gate_up", "fewer", X, **ROUTING)
    with fails("NOT_FOUND"):
        spread.gemm("absent", X)
    with fails("NOT_FOUND"):
        spread.get("absent")

    with blockgemm.Client(addresses(servers)) as plain:
        with fails("NOT_FOUND"):
            plain.ffn(*NAMES, X, **ROUTING)
        with fails("FAILED_PRECONDITION", "is spread over servers"):
            plain.hold("down")
    too_many = blockgemm.Client(addresses(servers), copies=4)
    with too_many, fails("INVALID_ARGUMENT", "copies: is 4; there are only 3"):
        LAYER.upload(too_many)
    for copies in (0, 1.5, "2", True):
        with fails("INVALID_ARGUMENT", "copies is"):
            blockgemm.Client(addresses(servers), copies=copies)


def test_whole_weights_go_by_size_and_an_mlp_stays_together(spread, servers):
    layers = [Layer("mxfp8", "none", experts=1, seed=seed) for seed in range(6)]
    with spread.update("m") as model:
        for index, layer in enumerate(layers):
            layer.upload(model, f"m/{index}.")
    assert [len(names_on(server)) for server in servers] == [8, 8, 8]
    calls = sum(server.metric("blockgemm_calls_total") for server in servers)
    for index, layer in enumerate(layers):
        layer.check(spread.ffn(f"m/{index}.gate_up", f"m/{index}.down", X), X)
    assert sum(server.metric("blockgemm_calls_total") for server in servers) == calls + 6


def test_a_holder_keeps_its_version_and_other_calls_get_the_newest(spread, fails):
    newer = Layer("mxfp4", "none", experts=8, seed=1)
    with spread.update("m") as model:
        LAYER.upload(model)
        model.upload("other", normal(8, 32), format="mxfp8")
    LAYER.check(spread.ffn(*NAMES, X, **ROUTING), X, **ROUTING)
    with spread.hold("m") as held:
        assert held.info.whole
        assert held.info.weights == {name: info.version for name, info in held.weights.items()}
        pins = {f"{name}_version": held.weights[name].version for name in NAMES}
        with spread.update("m", keep_others=True) as model:
            newer.upload(model)
        assert sorted(model.info.weights) == ["down", "gate_up", "other"]
        LAYER.check(spread.ffn(*NAMES, X, **ROUTING, **pins), X, **ROUTING)
        newer.check(spread.ffn(*NAMES, X, **ROUTING), X, **ROUTING)
    with fails("FAILED_PRECONDITION"):
        spread.ffn(*NAMES, X, **ROUTING, **pins)


def test_replacing_keeping_and_deleting_leave_no_shard_behind(spread, servers, fails):
    with spread.update("m") as model:
        LAYER.upload(model)
        model.upload("other", normal(8, 32), format="mxfp8")
    spread.upload("down", normal(2, 40, 64), format="mxfp4")
    assert [(each.name, each.l) for each in spread.list()] == [
        ("down", 2),
        ("gate_up", 8),
        ("other", 1),
    ]
    with spread.update("m") as model:
        for name in NAMES:
            model.keep(name)
    spread.delete("gate_up")
    assert [each.name for each in spread.list()] == ["down"]
    assert spread.models()[0].missing == ("gate_up",)
    with fails("FAILED_PRECONDITION", "not whole"):
        spread.hold("m")
    spread.delete("down")
    assert spread.models() == []
    assert [names_on(server) for server in servers] == [[], [], []]


def test_keep_others_keeps_what_was_committed_meanwhile(spread):
    with spread.update("m") as model:
        model.upload("replaced", normal(6, 8, 32), format="mxfp4")
    with spread.update("m", keep_others=True) as slow:
        slow.upload("slow", normal(6, 8, 32), format="mxfp4")
        with spread.update("m", keep_others=True) as quick:
            for name in ("added", "replaced"):
                quick.upload(name, normal(6, 8, 32, seed=1), format="mxfp4")
    assert slow.info.whole
    assert slow.info.weights == quick.info.weights | {"slow": spread.get("slow").version}


def test_a_commit_waits_for_a_server_that_pauses(spread, servers):
    pause = contextlib.ExitStack()
    with spread.update("m", keep_others=True) as model:
        LAYER.upload(model)
        pause.enter_context(frozen(servers[0]))
        threading.Timer(6, pause.close).start()  # Longer than a call would wait for its list.
    assert model.info.whole


def test_a_server_without_a_share_forgets_an_emptied_model(spread):
    spread.upload("w", normal(8, 32), format="mxfp4")
    spread.delete("w")
    assert spread.models() == []


def test_a_delete_that_misses_a_server_spares_the_other_weights(start_three, fails):
    servers = start_three()
    with blockgemm.Client(addresses(servers), copies=1) as spread:
        with spread.update("m") as model:
            LAYER.upload(model)
        servers[2].close()
        with fails("UNAVAILABLE"):
            spread.delete("down")
    assert all(any("gate_up" in name for name in names_on(server)) for server in servers[:2])


@pytest.fixture
def half_committed(start_server, tmp_path):
    """A client of two servers, of which the second has missed an update.

    That changed gate_up in the first one's experts, and down in the second one's.
    """
    with start_server() as ahead:
        address = f"unix:{tmp_path}/socket"
        flags = ["--listen", address, "--store"]
        with (
            start_server(*flags, tmp_path / "store"),
            blockgemm.Client([ahead.address, address], copies=1) as spread,
        ):
            with spread.update("m") as model:
                LAYER.upload(model)
            shutil.copytree(tmp_path / "store", tmp_path / "old")
            first = 0 if "down/experts.0-3" in names_on(ahead) else 4
            newer = copy.deepcopy(LAYER)
            newer.biases["gate_up"][first] += 1
            newer.biases["down"][4 - first] += 1
            with spread.update("m") as model:
                newer.upload(model)
        with (
            start_server(*flags, tmp_path / "old"),
            blockgemm.Client([ahead.address, address], copies=1) as spread,
        ):
            yield spread


def test_no_call_pairs_the_stacks_of_two_updates(half_committed, fails):
    with fails("FAILED_PRECONDITION", 'two versions of the model "m"'):
        half_committed.ffn(*NAMES, X, **ROUTING)


def test_a_delete_after_a_missed_commit_spares_the_other_weights(half_committed):
    half_committed.delete("down")
    assert [each.name for each in half_committed.list()] == ["gate_up"]


def test_no_call_mixes_the_shards_of_two_updates(spread, servers):
    """Each expert of version v puts out v, so a token that has all three shards gets 3 v."""

    def commit(version):
        bias = np.full((3, 8), version, F32)
        spread.upload("down", np.zeros((3, 8, 32), F32), format="mxfp8", bias=bias)

    spread.upload("gate_up", np.zeros((3, 64, 32), F32), format="mxfp8")
    commit(0)
    done, answered = threading.Event(), threading.Semaphore(0)
    routing = {"expert_ids": np.arange(3)[:, None], "expert_weights": np.ones((3, 1), F32)}

    def call():
        seen = set()
        with blockgemm.Client(addresses(servers), copies=2) as own:
            while not done.is_set():
                try:
                    (version,) = set(own.ffn(*NAMES, normal(3, 32), **routing).ravel())
                    seen.add(version)
                except blockgemm.Error as error:  # The commits were further apart than it waits.
                    assert error.code.name == "FAILED_PRECONDITION"
                answered.release()
        return seen

    with ThreadPoolExecutor() as pool:
        caller = pool.submit(call)
        try:
            for version in range(1, 60):
                commit(version)
                while answered.acquire(blocking=False):
                    pass
                assert answered.acquire(timeout=60), caller.result(0)
        finally:
            done.set()
    assert len(caller.result()) > 2


def test_three_servers_hold_what_none_has_room_for_and_outlive_one(start_three, client, fails):
    layer = Layer("mxfp8", "none", experts=12, k=256, inner=128, n=256)
    size = sum(info.device_bytes for info in layer.upload(client))
    x, routing = normal(9, 256), layer.routing(9)
    servers = start_three("--max-weight-bytes", str(size * 4 // 5))
    alone = blockgemm.Client(servers[0].address)
    with alone, fails("RESOURCE_EXHAUSTED"), alone.update("m") as model:
        layer.upload(model)

    with blockgemm.Client(addresses(servers), copies=2) as spread, ThreadPoolExecutor() as pool:
        with spread.update("m") as model:
            layer.upload(model)
        expected = spread.ffn(*NAMES, x, **routing)
        assert_same_sum(expected, client.ffn(*NAMES, x, **routing))

        def call(kills):
            for index in range(200):
                np.testing.assert_array_equal(spread.ffn(*NAMES, x, **routing), expected)
                if kills and index == 50:
                    servers[1].process.kill()

        list(pool.map(call, [True, False, False]))
        with blockgemm.Client(addresses(servers), copies=2) as late, late.hold("m") as held:
            assert sorted(held.weights) == sorted(NAMES)
            np.testing.assert_array_equal(late.ffn(*NAMES, x, **routing), expected)
        with fails("UNAVAILABLE", "1 of 3"):
            layer.upload(spread)

        servers[2].process.kill()
        servers[2].process.wait()
        with fails("UNAVAILABLE"):
            spread.ffn(*NAMES, x, **routing)
        with fails("FAILED_PRECONDITION", "not whole"):
            spread.hold("m")


def test_it_needs_the_native_module(servers, without_native, fails):
    with fails("FAILED_PRECONDITION", "without its native module"):
        blockgemm.Client(addresses(servers), copies=2)

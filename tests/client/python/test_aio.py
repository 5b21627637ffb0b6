"""blockgemm.aio, on each transport."""

import asyncio
import gc
import inspect
import os
import re
import threading
import time
import urllib.request

import numpy as np
import pytest
from freezing import frozen
from oracle import BF16, normal

import blockgemm
from blockgemm import aio

W = normal(48, 64, seed=1)
X = normal(3, 64)


@pytest.fixture(params=["native", "shm", "grpcio"])
def transport(request, client):
    if request.param == "grpcio":
        request.getfixturevalue("without_native")
    else:
        pytest.importorskip("blockgemm._core", reason="built without Python's headers")
    return request.param


@pytest.fixture
def run(server, client, transport):
    """Runs a coroutine function on a new client. Whatever asyncio would log fails the test."""
    client.upload("w", W, format="mxfp4")

    def run_test(test, address=server.address):
        complaints = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, c: complaints.append(c))
            async with asyncio.timeout(120), aio.Client(address, shm=transport == "shm") as caller:
                await test(caller)
            assert len(asyncio.all_tasks()) == 1

        asyncio.run(main())
        gc.collect()
        assert complaints == []
        assert not [each for each in threading.enumerate() if "blockgemm-aio" in each.name]

    return run_test


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


def cancelled_calls(server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(server.metrics_url) as page:
        pattern = r'^blockgemm_calls_total{.*"CANCELLED".*} (\S+)$'
        return sum(map(float, re.findall(pattern, page.read().decode(), re.MULTILINE)))


@pytest.mark.parametrize("name", aio.__all__)
def test_it_has_every_method_of_its_twin(name):
    def public(kind):
        return {each for each in dir(kind) if not each.startswith("_")}

    twin, ours = getattr(blockgemm, name), getattr(aio, name)
    assert public(twin) <= public(ours)
    for method in public(twin) - {"x", "update"}:
        parameters = [inspect.signature(getattr(each, method)).parameters for each in (twin, ours)]
        assert list(parameters[0]) == list(parameters[1]), method


def test_calls_give_the_blocking_clients_bits(run, client, fails):
    async def test(caller):
        info = await caller.upload("down", normal(16, 24), format="nvfp4")
        assert await caller.get("down") == info == (await caller.list("d"))[0]
        batches = [normal(1 + i % 4, 64, seed=i, dtype=BF16) for i in range(80)]
        outputs = await asyncio.gather(*(caller.gemm("w", x, alpha=2) for x in batches))
        for x, y in zip(batches, outputs, strict=True):
            assert y.tobytes() == client.gemm("w", x, alpha=2).tobytes()
        layer = client.ffn("w", "down", X)
        assert np.array_equal(await caller.ffn("w", "down", X), layer)
        assert (await caller.submit_ffn("w", "down", X)).down_version == info.version
        assert np.array_equal([y async for y in caller.stream_ffn("w", "down", [X])], [layer])
        await caller.delete("down")
        with fails("NOT_FOUND"):
            await caller.gemm("down", X)
        with fails("INVALID_ARGUMENT", "timeout"):
            await caller.gemm("w", X, timeout="soon")

    run(test)


def test_submit_copies_and_close_waits(run, client, fails):
    async def test(caller):
        x = X.copy()
        task = caller.submit("w", x)
        x[...] = 0
        await caller.close()
        assert np.array_equal(task.result().output, client.gemm("w", X))
        with fails("FAILED_PRECONDITION", "closed"):
            await caller.gemm("w", X)

    run(test)


@pytest.mark.parametrize("transport", ["shm"], indirect=True)
def test_in_place(run, client):
    async def test(caller):
        call = await caller.in_place("w", np.zeros_like(X))
        call.x = X
        assert np.array_equal(await call.run(), client.gemm("w", X))

    run(test)


def test_a_stream_is_in_order_and_fails_in_its_turn(run, client, fails):
    async def test(caller):
        batches = [normal(3, 64, seed=i) for i in range(40)]
        out, outputs = np.empty((3, 48), np.float32), []
        with fails("INVALID_ARGUMENT", "x.shape"):
            async for y in caller.stream("w", [*batches, normal(3, 65), *batches], out=out):
                outputs.append(y.copy())
        assert np.array_equal(outputs, [client.gemm("w", x) for x in batches])

    run(test)


def test_a_streams_batches_may_wait_for_its_outputs(run):
    async def test(caller):
        answered, outputs = asyncio.Queue(), 0

        async def batches():
            for _ in range(3):
                yield X
                await answered.get()
            raise KeyError("the batches failed")

        with pytest.raises(KeyError):
            async for y in caller.stream("w", batches()):
                answered.put_nowait(y)
                outputs += 1
        assert outputs == 3

    run(test)


def test_the_server_drops_a_cancelled_call(run, server, client):
    """The call takes many launches, and is cancelled as soon as the server has it."""
    n, k = 16384, 2048
    codes, scales = np.ones((n, k // 2), np.uint8), np.ones((n, k // 32), np.uint8)
    client.upload_quantized("large", codes, scales, format="mxfp4")
    if client.info().device != "cpu":
        pytest.skip("a GPU finishes too soon")

    async def test(caller):
        before = cancelled_calls(server)
        task = asyncio.create_task(caller.gemm("large", np.ones((3072, k), BF16)))
        await until(lambda: server.metric("blockgemm_in_flight_bytes") > 3072 * n)
        await cancel(task)
        await until(lambda: server.metric("blockgemm_in_flight_calls") == 0)
        assert cancelled_calls(server) == before + 1
        assert np.array_equal(await caller.gemm("w", X), client.gemm("w", X))

    run(test)


def test_cancellation_needs_no_answer_and_leaves_nothing(run, server, client, transport):
    """A client would give up on the frozen server by itself, but would then raise UNAVAILABLE."""

    async def drain(stream):
        async for _ in stream:
            pass

    async def test(caller):
        await caller.gemm("w", X)
        out = np.zeros((3, 48), np.float32)
        with frozen(server):
            work = [
                caller.gemm("w", X, out=out),
                caller.upload("new", normal(512, 4096), format="mxfp4"),
            ]
            work += [caller.list(), caller.tune("w", 1), drain(caller.stream("w", [X] * 99))]
            work += [caller.gemm("w", X) for _ in range(40)]  # More than there are threads.
            tasks = [*map(asyncio.create_task, work), caller.submit("w", X)]
            await asyncio.sleep(0.2)
            start = time.monotonic()
            await cancel(*tasks)
            assert time.monotonic() - start < 10
        assert np.array_equal(await caller.gemm("w", X), client.gemm("w", X))
        await until(lambda: server.metric("blockgemm_in_flight_calls") == 0)
        await until(lambda: server.metric("blockgemm_upload_bytes") == 0)
        assert not out.any()
        assert [each.name for each in await caller.list()] == ["w"]

    descriptors = len(os.listdir("/proc/self/fd"))
    run(test)
    if transport != "grpcio":  # That keeps descriptors for its own pollers.
        assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_timeout_counts_the_wait_for_a_thread(run, server, fails):
    async def test(caller):
        with frozen(server):
            tasks = [caller.submit("w", X) for _ in range(40)]
            await asyncio.sleep(0)
            with fails("DEADLINE_EXCEEDED"):
                await caller.gemm("w", X, timeout=0.05)
            with fails("DEADLINE_EXCEEDED"):
                await caller.submit("w", X, timeout=0.05)
            await cancel(*tasks)

    run(test)


@pytest.mark.parametrize("transport", ["native", "grpcio"], indirect=True)
def test_cancellation_reaches_every_replica(run, server, start_server):
    async def test(caller):
        await caller.upload("w", W, format="mxfp4")
        with frozen(server, second):
            work = [caller.list(), caller.gemm("w", X), caller.hold("m")]
            tasks = [*map(asyncio.create_task, work)]
            await asyncio.sleep(0.2)
            start = time.monotonic()
            await cancel(*tasks)
            assert time.monotonic() - start < 4  # A replica is given up after 5 seconds.
        await caller.gemm("w", X)

    with start_server() as second:
        run(test, [server.address, second.address])


def test_an_update_is_committed_whole_or_not_at_all(run, server, fails):
    async def test(caller):
        async with caller.update("m", fingerprint="first") as model:
            await asyncio.gather(*(model.upload(f"m/{i}", W, format="mxfp4") for i in range(3)))
        first = model.info

        async def update_for_ever():
            async with caller.update("m") as model:
                await model.upload("m/0", -W, format="mxfp4")
                staged.set()
                await asyncio.Future()

        staged, used = asyncio.Event(), server.metric("blockgemm_weight_bytes")
        task = asyncio.create_task(update_for_ever())
        await staged.wait()
        await cancel(task)
        await until(lambda: server.metric("blockgemm_weight_bytes") == used)

        with fails("FAILED_PRECONDITION", "m/1 has not succeeded"):
            async with caller.update("m") as model:
                await model.keep("m/0")
                with fails("DEADLINE_EXCEEDED"):
                    await model.upload("m/1", W, format="mxfp4", timeout=0)

        assert await caller.models() == [first]
        async with await caller.hold("m") as held:
            assert (held.info.version, len(held.weights)) == (first.version, 3)
        await caller.delete_model("m")
        assert await caller.models() == []

    run(test)

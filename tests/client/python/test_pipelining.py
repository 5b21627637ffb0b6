import gc
import itertools
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from oracle import assert_close, normal, product

import blockgemm
from blockgemm._transport.native import NativePipe

W = normal(64, 64)
X = normal(2, 64)


def test_stream_keeps_order_while_the_caller_reuses_one_buffer(caller):
    caller.upload("w", W, format="mxfp4")
    batches = [normal(2, 64, seed=seed) for seed in range(100)]

    def refill(buffer):
        for batch in batches:
            buffer[...] = batch
            yield buffer

    outputs = list(caller.stream("w", refill(X.copy()), alpha=2))
    for batch, y in zip(batches, outputs, strict=True):
        assert_close(y, 2 * product(batch, W, "mxfp4"))
    assert list(caller.stream("w", [])) == []


def test_stream_survives_back_pressure_both_ways(client):
    w, x = normal(32, 32), normal(8192, 32)  # 1 MiB each way
    client.upload("w", w, format="mxfp4")
    expected = client.gemm("w", x)
    outputs = client.stream("w", itertools.repeat(x, 48))
    first = next(outputs)
    time.sleep(0.2)  # Lets every buffer fill.
    assert [np.array_equal(y, expected) for y in [first, *outputs]] == [True] * 48


def test_stream_may_feed_on_its_own_outputs(caller):
    caller.upload("w", W, format="mxfp4")
    inputs, expected = queue.SimpleQueue(), X
    inputs.put(X)
    for y in caller.stream("w", (inputs.get() for _ in range(5))):
        expected = caller.gemm("w", expected)
        np.testing.assert_array_equal(y, expected)
        inputs.put(y)


@pytest.mark.parametrize("cuts_a_send", [False, True])
def test_leaving_an_endless_stream_stops_reading_it(client, request, monkeypatch, cuts_a_send):
    client.upload("w", W, format="mxfp4")
    counter, released = itertools.count(), threading.Event()
    send, sent = NativePipe.send, itertools.count()

    def send_only_one(pipe, call):
        if next(sent):
            raise blockgemm.Error(grpc.StatusCode.CANCELLED, "the RPC was cancelled")
        send(pipe, call)

    if cuts_a_send:
        monkeypatch.setattr(NativePipe, "send", send_only_one)
    gc.disable()
    request.addfinalizer(gc.enable)

    def endless():
        try:
            yield from (X for _ in counter)
        finally:
            released.set()

    outputs = client.stream("w", endless())
    next(outputs)
    outputs.close()
    assert released.wait(30)
    assert next(counter) < 32


def test_stream_raises_a_failure_in_its_turn(caller, fails):
    caller.upload("w", W, format="mxfp4")
    outputs = caller.stream("w", [X, X[:, :63], X])
    assert next(outputs).shape == (2, 64)
    with fails("INVALID_ARGUMENT", "63"):
        next(outputs)

    outputs = caller.stream("w", (X * (1 // divisor) for divisor in (1, 0)))
    assert next(outputs).shape == (2, 64)
    with pytest.raises(ZeroDivisionError):
        next(outputs)


def test_submit_copies_its_operands_and_isolates_failures(caller, fails):
    version = caller.upload("w", W, format="mxfp4").version
    buffer, futures = X.copy(), []
    bad = caller.submit("nonesuch", buffer)
    for seed in range(200):
        buffer[...] = normal(2, 64, seed=seed)
        futures.append(caller.submit("w", buffer))
    for seed, future in enumerate(futures):
        result = future.result()
        assert_close(result.output, product(normal(2, 64, seed=seed), W, "mxfp4"))
        assert result.version == version
        assert result.timings.total >= result.timings.device > 0
    with fails("NOT_FOUND"):
        bad.result()


def test_threads_share_a_client(caller):
    caller.upload("w", W, format="mxfp4")
    batches = [normal(2, 64, seed=seed) for seed in range(200)]
    expected = [caller.gemm("w", batch) for batch in batches]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(
            list(pool.map(lambda x: caller.gemm("w", x), batches)), expected
        )


@pytest.mark.parametrize("shm", [False, True])
def test_a_frozen_server_times_out_and_a_dead_one_is_unavailable(start_server, fails, shm):
    with start_server("--shm") as server, blockgemm.Client(server.address, shm=shm) as client:
        client.upload("w", W, format="mxfp4")
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(0.1)  # A signal reaches the server's threads one by one.
        try:
            with fails("DEADLINE_EXCEEDED"):
                client.gemm("w", 3 * X, timeout=0.05)
            with fails("DEADLINE_EXCEEDED"):
                next(client.stream("w", [X], timeout=0.05))
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert_close(client.gemm("w", X), product(X, W, "mxfp4"))

        server.process.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
        threading.Timer(0.1, server.process.kill).start()
        with fails("UNAVAILABLE"):
            next(client.stream("w", [X]))


def test_a_caller_that_pauses_is_neither_stalled_nor_timed_out(start_server):
    """Its window holds 64 MiB of replies, which is more than gRPC's flow control lets through."""
    w, x = np.ones((4096, 32), np.float32), np.ones((256, 32), np.float32)
    with (
        start_server("--stall-seconds", "10") as server,
        blockgemm.Client(server.address) as client,
    ):
        client.upload("w", w, format="mxfp4")
        outputs = client.stream("w", [x] * 20, timeout=12)
        first = next(outputs)
        time.sleep(13)
        assert sum((y == 32).all() for y in itertools.chain([first], outputs)) == 20

import multiprocessing
import os
import time

import numpy as np
import pytest
from oracle import BF16, F32, assert_close, normal, product

import blockgemm

pytest.importorskip("blockgemm._core", reason="built without Python's headers")

W = normal(48, 64)
X = normal(3, 64)


def await_no_regions(server):
    patience = time.monotonic() + 30
    while server.metric("blockgemm_shm_regions") > 0:
        assert time.monotonic() < patience
        time.sleep(0.01)


def test_calls_make_no_rpc(shm_client, server):
    shm_client.upload("w", W, format="mxfp4")
    before = server.metric("blockgemm_rpcs_total")
    assert_close(shm_client.gemm("w", X), product(X, W, "mxfp4"))
    assert_close(shm_client.gemm("w", X, c=np.ones((3, 48), F32)), product(X, W, "mxfp4") + 1)
    assert server.metric("blockgemm_rpcs_total") <= before + 1  # The region may have expired.


def test_a_remembered_call_follows_its_data_its_options_and_its_weight(shm_client, client):
    calls = [(X, {}), (2 * X, {}), (X[:2], {}), (X.astype(BF16), {}), (X, {"alpha": 3.0})]
    for weight in (W, normal(20, 64), normal(90, 64)):
        client.upload("w", weight, format="mxfp4")
        outputs = [shm_client.gemm("w", x, **options) for x, options in calls]
        for y, (x, options) in zip(outputs, calls, strict=True):
            np.testing.assert_array_equal(y, client.gemm("w", x, **options), strict=True)


def test_a_region_grows_for_a_large_call_and_past_the_limit_the_log_says_so(start_server, caplog):
    flags = ("--shm", "--shm-region-bytes", "1MiB", "--max-shm-regions", "6")
    with start_server(*flags) as server, blockgemm.Client(server.address, shm=True) as client:
        w = normal(4096, 1)
        client.upload("w", w, format="mxfp4")
        for m, warnings in [(128, 0), (128, 0), (512, 1), (512, 1)]:
            x = normal(m, 1)
            assert_close(client.gemm("w", x)[-3:], product(x[-3:], w, "mxfp4"))
            assert len(caplog.records) == warnings
        assert "max_shm_regions is 6" in caplog.text
        assert server.metric("blockgemm_calls_total") == 4  # None has failed.


def test_in_place_copies_neither_x_nor_y(shm_client):
    shm_client.upload("w", W, format="mxfp4")
    call = shm_client.in_place("w", X, alpha=2)
    first = call.run()
    assert_close(first, 2 * product(X, W, "mxfp4"))
    call.x[...] = -X
    assert np.shares_memory(call.run(), first)
    del call
    shm_client.close()
    assert_close(first, -2 * product(X, W, "mxfp4"))  # The view keeps its memory mapped.


def test_past_the_limit_on_regions_calls_still_work(start_server, fails):
    with start_server("--shm", "--max-shm-regions", "1") as server:
        client = blockgemm.Client(server.address, shm=True)
        client.upload("w", W, format="mxfp4")
        other = blockgemm.Client(server.address, shm=True)
        assert_close(other.gemm("w", X), product(X, W, "mxfp4"))
        with fails("RESOURCE_EXHAUSTED"):
            _ = [client.in_place("w", X) for _ in range(2)]
        for future in [client.submit("w", X) for _ in range(50)]:
            assert_close(future.result().output, product(X, W, "mxfp4"))
        client.close()


def test_an_idle_client_gives_its_regions_back(start_server):
    with start_server("--shm") as server, blockgemm.Client(server.address, shm=True) as client:
        client.upload("w", W, format="mxfp4")
        for future in [client.submit("w", X) for _ in range(50)]:
            future.result()
        await_no_regions(server)
        assert_close(client.gemm("w", X), product(X, W, "mxfp4"))


def test_the_server_must_offer_it(start_server, client, fails):
    with start_server() as server, fails("FAILED_PRECONDITION", "--shm"):
        blockgemm.Client(server.address, shm=True)
    with fails("FAILED_PRECONDITION", "shm=True"):
        client.in_place("w", X)


def test_without_the_native_piece_calls_go_over_grpc(server, client, without_native):
    client.upload("w", W, format="mxfp4")
    with pytest.warns(RuntimeWarning, match="gRPC"):
        fallback = blockgemm.Client(server.address, shm=True)
    with fallback:
        assert_close(fallback.gemm("w", X), product(X, W, "mxfp4"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_connects_anew_and_leaves_its_parents_region_alone(shm_client, fails):
    shm_client.upload("w", W, format="mxfp4")
    call = shm_client.in_place("w", X)
    shm_client.submit("w", X).result()
    if (child := os.fork()) == 0:
        status = 1
        try:
            with fails("UNAVAILABLE", "fork"):
                call.run(timeout=10)
            with fails("UNAVAILABLE", "fork"):
                call.x[...] = -X
            assert_close(shm_client.gemm("w", -X, timeout=60), product(-X, W, "mxfp4"))
            assert_close(shm_client.submit("w", X).result(60).output, product(X, W, "mxfp4"))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(shm_client.gemm("w", X), product(X, W, "mxfp4"))
    assert_close(call.run(), product(X, W, "mxfp4"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_region_goes_back_with_its_last_view_whatever_forked_children_do(start_server):
    fork = multiprocessing.get_context("fork")
    with start_server("--shm") as server:
        with blockgemm.Client(server.address, shm=True) as client:
            client.upload("w", W, format="mxfp4")
            views = [client.in_place("w", X).run()]
        dropper = fork.Process(target=views.clear)
        dropper.start()
        dropper.join()
        assert dropper.exitcode == 0
        assert server.metric("blockgemm_shm_regions") >= 1

        bystander = fork.Process(target=time.sleep, args=[600])
        bystander.start()
        try:
            views.clear()
            await_no_regions(server)
        finally:
            bystander.kill()
            bystander.join()

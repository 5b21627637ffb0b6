import pickle
import tracemalloc

import grpc
import ml_dtypes
import numpy as np
import pytest
from oracle import (
    BF16,
    E4M3,
    E5M2,
    F32,
    FORMATS,
    arrange,
    assert_close,
    assert_holds,
    normal,
    product,
    quantize,
)

import blockgemm

W = normal(130, 200)


def upload_quantized(client, q, format, name="w", **options):
    scale = blockgemm.Divisor(q.global_scale) if format == "nvfp4" else q.global_scale
    return client.upload_quantized(
        name, q.data, q.scales, format=format, global_scale=scale, **options
    )


@pytest.mark.parametrize("format", FORMATS)
def test_the_server_quantizes_to_the_oracles_bits(client, format):
    q = quantize(W, format, weight=True)
    info = upload_quantized(client, q, format)
    assert (info.format, info.shape) == (format, (130, 200))
    assert_holds(client, "w", q.values)
    assert client.upload("dense", W, format=format).version == info.version


def test_an_odd_k_needs_its_shape(client):
    q = quantize(W[:, :33], "mxfp4")
    assert upload_quantized(client, q, "mxfp4", shape=(130, 33)).k == 33
    assert_holds(client, "w", q.values)


def test_typed_arrays_stand_for_their_bytes(client):
    q = quantize(W, "mxfp8")
    scales = q.scales.view(ml_dtypes.float8_e8m0fnu)
    client.upload_quantized("w", q.data.view(E4M3), scales, format="mxfp8")
    assert_holds(client, "w", q.values)

    q = quantize(W, "fp8_tensor:e5m2")
    info = client.upload_quantized(
        "w", q.data.view(E5M2), format="fp8_tensor", global_scale=q.global_scale
    )
    assert info.element == "e5m2"
    assert client.upload("dense", W, format="fp8_tensor", element="e5m2").version == info.version


@pytest.mark.parametrize(
    ("format", "data_layout", "scale_layout"),
    [
        ("mxfp4", "aiter_weight", "aiter_scale"),
        ("mxfp4", "row_major", "mfma16"),
        ("mxfp4", "row_major", "mfma32"),
        ("nvfp4", "row_major", "128x4"),
        ("nvfp4", "row_major", "8x4"),
        ("nvfp4", "trtllm_weight", "trtllm_scale"),
        ("fp8_block", "row_major", "column_major"),
    ],
)
def test_a_layout_does_not_change_the_version(client, format, data_layout, scale_layout):
    q = quantize(normal(384, 512), format, weight=True)
    plain = upload_quantized(client, q, format)
    q.data, q.scales = arrange(q.data, data_layout), arrange(q.scales, scale_layout)
    arranged = upload_quantized(
        client, q, format, data_layout=data_layout, scale_layout=scale_layout
    )
    assert arranged.version == plain.version


def test_segments_keep_their_own_global_scales(client):
    parts = [quantize(part, "nvfp4", weight=True) for part in (W[:30], 9 * W[30:])]
    scales = blockgemm.Divisor([part.global_scale for part in parts])
    info = client.upload_quantized(
        "w",
        np.vstack([part.data for part in parts]),
        np.vstack([part.scales for part in parts]),
        format="nvfp4",
        global_scale=scales,
        segment_rows=[30, 100],
    )
    assert (info.global_scale, info.segment_rows) == (scales, (30, 100))
    assert_holds(client, "w", np.vstack([part.values for part in parts]))


@pytest.mark.parametrize("shape", [(2048, 2048), (2, 8, 300_000)])
def test_an_upload_never_copies_a_whole_array(client, shape):
    scattered = normal(*shape[::-1]).astype(np.float64).T
    tracemalloc.start()
    try:
        version = client.upload("w", scattered, format="mxfp4").version
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < scattered.nbytes / 6
    assert client.upload("w", scattered.astype(F32, order="C"), format="mxfp4").version == version


Q4 = quantize(W, "mxfp4")


@pytest.mark.parametrize(
    ("data", "scales", "options", "message"),
    [
        (Q4.data, Q4.scales[:-1], {}, "scales"),
        (Q4.data, Q4.scales.T, {}, "row_major needs 130 rows"),
        (Q4.data, Q4.scales.astype(F32), {}, "takes uint8"),
        (Q4.data, Q4.scales | 0xFF, {}, "row 0"),
        (Q4.data, None, {}, "scales"),
        (Q4.data.ravel(), Q4.scales, {}, "give shape"),
        (Q4.data.view(ml_dtypes.float8_e4m3fnuz), Q4.scales, {}, "float8_e4m3fnuz"),
        (Q4.data, Q4.scales, {"scale_layout": "swizzled"}, "128x4"),
        (Q4.data, Q4.scales, {"shape": (2**70, 200)}, "overflows"),
        (Q4.data, Q4.scales, {"bias": np.zeros(3, BF16)}, "bias"),
    ],
)
def test_a_bad_upload_leaves_the_old_weight(client, fails, data, scales, options, message):
    old = client.upload("w", 2 * W, format="nvfp4")
    with fails("INVALID_ARGUMENT", message):
        client.upload_quantized("w", data, scales, format="mxfp4", **options)
    assert client.get("w") == old


def test_list_pages_through_every_name(client, fails):
    names = [f"layers.{i:04}" for i in range(1001)]
    for name in [*names, "head"]:
        client.upload(name, W[:1, :1], format="mxfp4")
    assert [weight.name for weight in client.list("layers.")] == names
    client.delete("head")
    assert client.info().weight_count == len(client.list()) == 1001
    with fails("NOT_FOUND"):
        client.delete("head")


def test_info_describes_the_server(client):
    info = client.info()
    assert sorted(info.formats) == sorted([*FORMATS, "int4"])
    assert info.shared_memory
    assert info.limits["max_message_bytes"] > 4 << 20


def test_tactics_can_be_listed_forced_and_tuned(client):
    client.upload("w", W, format="mxfp4")
    x = normal(3, 200)
    tactics = client.tactics("w", 3)
    assert tactics == client.tactics(blockgemm.WeightShape("mxfp4", n=130, k=200), 3)
    assert [each.name for each in tactics if each.chosen] == [client.submit("w", x).result().tactic]
    for tactic in tactics:
        assert client.submit("w", x, tactic=tactic.name).result().tactic == tactic.name

    measurements = client.tune("w", 3, keep=True)
    assert {each.tactic for each in measurements} == {each.name for each in tactics}
    assert client.submit("w", x).result().tactic == measurements[0].tactic


def test_an_absent_server_and_a_closed_client_are_errors(tmp_path, fails):
    with blockgemm.Client(f"unix:{tmp_path}/absent") as client, fails("UNAVAILABLE"):
        client.info()
    with fails("FAILED_PRECONDITION", "closed"):
        client.submit("w", W)


def test_an_error_can_cross_processes():
    error = pickle.loads(pickle.dumps(blockgemm.Error(grpc.StatusCode.NOT_FOUND, "no w")))
    assert (error.code, str(error)) == (grpc.StatusCode.NOT_FOUND, "NOT_FOUND: no w")


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_a_dense_weight_takes_segments_and_global_scales(client, format):
    parts, x = [normal(5, 32), normal(7, 32) / 1e6], normal(2, 32)
    fused = {"weight": np.vstack(parts), "format": format, "segment_rows": [5, 7]}
    info = client.upload("w", **fused)
    y = client.gemm("w", x)
    assert_close(y[:, :5], product(x, parts[0], format))
    assert_close(y[:, 5:], product(x, parts[1], format))
    assert client.upload("w", **fused, global_scale=info.global_scale).version == info.version
    assert client.upload("w", **fused, global_scale=0.5).global_scale.values == (0.5, 0.5)

import numpy as np
import pytest
from oracle import BF16, F32, assert_holds, normal, quantize_int4

import blockgemm

W = normal(2, 70, 200) + F32(0.5)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("size", [32, 64, 128, -1])
def test_the_server_quantizes_to_the_oracles_bits(client, size, dtype, zero_points):
    q = quantize_int4(W, size, dtype, zero_points)
    info = client.upload_quantized("w", q.data, q.scales, zero_points=q.zero_points, format="int4")
    expected = "int4", "uint4", size, np.dtype(dtype).name, zero_points
    assert (
        info.format,
        info.element,
        info.group_size,
        info.scale_dtype,
        info.zero_points,
    ) == expected
    assert (info.shape, info.activation.format) == (W.shape, "none")
    assert_holds(client, "w", q.values)
    options = {"group_size": size, "scale_dtype": dtype, "zero_points": zero_points}
    assert client.upload("dense", W, format="int4", **options).version == info.version


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("size", [32, -1])
def test_groups_may_be_column_major(client, size, zero_points, is_view):
    q = quantize_int4(W, size, BF16, zero_points)

    def turned(groups):
        columns = groups.swapaxes(1, 2).copy()
        return columns.swapaxes(1, 2) if is_view else columns

    options = {"format": "int4", "scale_layout": "column_major"}
    points = turned(q.zero_points) if zero_points else None
    client.upload_quantized("w", q.data, turned(q.scales), zero_points=points, **options)
    assert_holds(client, "w", q.values)


def test_the_default_is_groups_of_128_under_bfloat16(client):
    info = client.upload("w", W, format="int4")
    assert (info.group_size, info.scale_dtype, info.zero_points) == (128, "bfloat16", False)
    other = client.upload("other", W, format="mxfp4")
    assert (other.group_size, other.scale_dtype, other.zero_points) == (None, None, False)


def test_a_shape_that_nobody_uploaded_has_tactics(client):
    shape = blockgemm.WeightShape("int4", 64, 256, group_size=32, zero_points=True)
    assert {each.accuracy for each in client.tactics(shape, 4)} <= {"precise", "rounded"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 48}, "32, 64, 128"),
        ({"group_size": 0}, "group_size is 0"),
        ({"scale_dtype": "float32"}, "bfloat16 or float16"),
        ({"activation": "mxfp8"}, "int4"),
        ({"input_scale": 2.0}, "weight-only"),
        ({"global_scale": 2.0}, "global_scale"),
        ({"format": "mxfp4", "group_size": 32}, "only int4"),
    ],
)
def test_options_that_do_not_apply_are_refused(client, fails, options, message):
    with fails("INVALID_ARGUMENT", message):
        client.upload("w", W, **{"format": "int4"} | options)


def test_values_past_float16_scales_are_refused(client, fails):
    with fails("INVALID_ARGUMENT", "row 0"):
        client.upload("w", W * F32(1e6), format="int4", scale_dtype="float16")


Q = quantize_int4(W[0], 64, BF16, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": Q.scales.astype(F32)}, "bfloat16 or float16"),
        ({"scales": Q.scales.T}, "70 rows"),
        ({"zero_points": Q.zero_points.astype(int) - 8}, "0 to 15"),
        ({"zero_points": Q.zero_points[:, :1]}, "shape"),
        ({"group_size": 128}, "scales"),
        ({"format": "mxfp4", "scales": np.ones((70, 7), np.uint8)}, "for int4"),
    ],
)
def test_parts_that_do_not_fit_are_refused(client, fails, changes, message):
    parts = {"scales": Q.scales, "zero_points": Q.zero_points, "format": "int4"}
    with fails("INVALID_ARGUMENT", message):
        client.upload_quantized("w", Q.data, **parts | changes)


def test_x_is_never_int4(client, fails):
    client.upload("w", W[0], format="int4")
    client.upload("fp4", W[0], format="mxfp4")
    q = quantize_int4(W[0], 128, BF16, False)
    for name in ("w", "fp4"):
        with fails("INVALID_ARGUMENT", "int4"):
            client.gemm(name, blockgemm.Quantized(q.data, q.scales, format="int4"))

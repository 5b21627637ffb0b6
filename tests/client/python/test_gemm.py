import numpy as np
import pytest
from oracle import BF16, F32, FORMATS, assert_close, normal, product, quantize

import blockgemm

W = normal(70, 200)
X = normal(5, 200)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_agrees_with_the_oracle(caller, format):
    caller.upload("w", W, format=format)
    assert_close(caller.gemm("w", X), product(X, W, format))
    assert_close(caller.gemm("w", X, activation="none"), product(X, W, format, "none"))


@pytest.mark.parametrize(
    ("format", "recipe", "activation"),
    [
        ("mxfp4", "mxfp4:floor", blockgemm.Activation(rule="floor")),
        ("mxfp4", "mxfp4:rceil", blockgemm.Activation("mxfp4", rule="rceil")),
        ("mxfp4", "mxfp8", blockgemm.Activation("mxfp8")),
        ("mxfp8", "mxfp8:floor", blockgemm.Activation(rule="floor")),
        ("nvfp4", "nvfp4:call", blockgemm.Activation(scale_source="call")),
        ("fp8_block", "fp8_block:pow2", blockgemm.Activation(power_of_two=True)),
        ("fp8_tensor", "fp8_tensor:pow2", blockgemm.Activation(power_of_two=True)),
        ("fp8_tensor", "fp8_tensor:e5m2", blockgemm.Activation(element="e5m2")),
    ],
)
def test_q_is_chosen_at_upload_or_by_the_call(client, format, recipe, activation):
    client.upload("default", W, format=format)
    client.upload("own", W, format=format, activation=activation)
    y = client.gemm("own", X)
    assert_close(y, product(X, W, format, recipe))
    np.testing.assert_array_equal(client.gemm("default", X, activation=recipe), y)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_channel", "fp8_tensor"])
def test_a_bare_input_scale_multiplies(client, format):
    scale = 2.0**-11 if format == "nvfp4" else 2.0**-8  # Small enough to clip, and so to show.
    expected = product(X, W, format, multiplier=scale)
    info = client.upload("w", W, format=format, input_scale=scale)
    assert info.activation.input_scale == blockgemm.Multiplier(scale)
    assert_close(client.gemm("w", X), expected)
    client.upload("w", W, format=format)
    assert_close(client.gemm("w", X, input_scale=blockgemm.Divisor(1 / scale)), expected)


@pytest.mark.parametrize("dtype", [BF16, np.float16, F32])
def test_y_has_the_type_of_x_unless_told_otherwise(caller, dtype):
    caller.upload("w", W, format="mxfp4")
    x = X.astype(dtype)
    exact = caller.gemm("w", x, out_dtype="float32")
    assert_close(exact, product(x, W, "mxfp4"))
    for y in (caller.gemm("w", x), caller.gemm("w", x.astype(F32), out_dtype=dtype)):
        assert y.dtype == dtype
        assert y.flags.writeable
        np.testing.assert_array_equal(y, exact.astype(dtype))


@pytest.mark.parametrize(
    "x",
    [np.asfortranarray(X), X.repeat(2, 1)[:, ::2], X.astype(">f4"), X.astype("f8"), X.tolist()],
    ids=["fortran", "strided", "big-endian", "float64", "list"],
)
def test_the_way_x_is_stored_changes_nothing(caller, x):
    caller.upload("w", W, format="mxfp4")
    for _ in range(2):  # Shared memory repeats a call by another path.
        np.testing.assert_array_equal(caller.gemm("w", x), caller.gemm("w", X))


@pytest.mark.parametrize("rows", [(), (0,), (2, 3), (2, 0, 3)])
def test_leading_axes_are_kept(caller, rows):
    caller.upload("w", W, format="mxfp4")
    x = normal(*rows, 200)
    expected = caller.gemm("w", x.reshape(-1, 200)).reshape(*rows, 70)
    np.testing.assert_array_equal(caller.gemm("w", x), expected, strict=True)


def test_alpha_beta_c_and_bias(caller):
    own, given, c = normal(70), normal(70, seed=1), normal(5, 70, dtype=BF16)
    caller.upload("w", W, format="mxfp4", bias=own)
    xw = product(X, W, "mxfp4")
    assert_close(caller.gemm("w", X, c=c), xw + own + c.astype(F32))
    y = caller.gemm("w", X, alpha=0.5, beta=-2, c=c, bias=given)
    assert_close(y, 0.5 * xw + given - 2 * c.astype(F32))
    assert_close(caller.gemm("w", X, alpha=0, beta=0, c=c * np.nan), 0 * xw + own)


def test_out_is_filled_and_may_be_c(caller):
    caller.upload("w", W, format="mxfp4")
    out = np.zeros((70, 5), np.float16).T
    for _ in range(2):
        assert caller.gemm("w", X, out=out) is out
    np.testing.assert_array_equal(out, caller.gemm("w", X, out_dtype="float16"))
    total = np.ones((5, 70), F32)
    caller.gemm("w", X, c=total, out=total)
    assert_close(total, product(X, W, "mxfp4") + 1)


def test_a_stack_sends_each_group_of_rows_to_its_matrix(caller):
    stack, bias = normal(3, 40, 200), normal(3, 40)
    assert caller.upload("w", stack, format="nvfp4", bias=bias).shape == (3, 40, 200)
    expected = [
        product(X[:2], stack[0], "nvfp4") + bias[0],
        product(X[2:], stack[2], "nvfp4") + bias[2],
    ]
    assert_close(caller.gemm("w", X, group_rows=np.array([2, 0, 3])), np.vstack(expected))


def test_a_batch_invariant_weight_gives_a_row_the_same_bits(client):
    assert client.upload("w", W, format="nvfp4", batch_invariant=True).batch_invariant
    x = normal(130, 200)
    np.testing.assert_array_equal(client.gemm("w", x[:1]), client.gemm("w", x)[:1])


def test_messages_over_4_mib(caller):
    w, x = normal(1100, 32), normal(1000, 32)
    caller.upload("wide", w, format="mxfp4")
    assert_close(caller.gemm("wide", x), product(x, w, "mxfp4"))
    w, x = normal(8, 1100), normal(1000, 1100)
    caller.upload("long", w, format="mxfp4")
    assert_close(caller.gemm("long", x), product(x, w, "mxfp4"))


@pytest.mark.parametrize("format", FORMATS)
def test_quantized_x(caller, format):
    caller.upload("w", W, format=format)
    recipe = "nvfp4:call" if format == "nvfp4" else format
    q = quantize(X, recipe)
    scale = blockgemm.Divisor(q.global_scale) if format == "nvfp4" else q.global_scale
    x = blockgemm.Quantized(q.data, q.scales, format=format, global_scale=scale)
    assert caller.gemm("w", x).dtype == BF16
    assert_close(caller.gemm("w", x, out_dtype="float32"), product(X, W, format, recipe))


def test_column_major_scales_may_be_an_array_or_a_view(client, fails):
    client.upload("w", W, format="fp8_block")

    def multiply(q, scales):
        x = blockgemm.Quantized(q.data, scales, format="fp8_block", scale_layout="column_major")
        return client.gemm("w", x, out_dtype="float32")

    q = quantize(X, "fp8_block")
    for scales in (q.scales.T.copy(), q.scales.T, np.asfortranarray(q.scales)):
        assert_close(multiply(q, scales), product(X, W, "fp8_block"))
    square = quantize(X[:2], "fp8_block")
    with fails("INVALID_ARGUMENT", "square transposed view"):
        multiply(square, square.scales.T)


def test_a_pinned_version_must_still_be_there(caller, fails):
    version = caller.upload("w", W, format="mxfp4").version
    assert_close(caller.gemm("w", X, version=version), product(X, W, "mxfp4"))
    caller.upload("w", 2 * W, format="mxfp4")
    with fails("FAILED_PRECONDITION"):
        caller.gemm("w", X, version=version)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X[:, :199], {}, "199"),
        (X.astype(np.int32), {}, "type of x is int32"),
        (F32(1), {}, "scalar"),
        (X, {"out_dtype": "int8"}, "bfloat16, float16, float32"),
        (X, {"activation": "int3"}, "mxfp4, nvfp4"),
        (X, {"activation": "nvfp4"}, "nvfp4"),
        (X, {"accumulation": "sloppy"}, "default, precise, fast"),
        (X, {"tactic": "nonesuch"}, "nonesuch"),
        (X, {"group_rows": [2.5, 2.5]}, "integers"),
        (X, {"c": normal(4, 70)}, r"c has shape \[4, 70\]"),
        (X, {"out": np.zeros((5, 71), F32)}, r"must be \[5, 70\]"),
        (X, {"out": np.broadcast_to(F32(0), (5, 70))}, "read-only"),
        (X, {"out": np.zeros((5, 70), F32), "out_dtype": BF16}, "but out is float32"),
    ],
)
def test_a_bad_call_names_its_fault_and_harms_nothing(caller, fails, x, options, message):
    caller.upload("w", W, format="mxfp4")
    with fails("INVALID_ARGUMENT", message):
        caller.gemm("w", x, **options)
    assert_close(caller.gemm("w", X), product(X, W, "mxfp4"))


def test_failures_carry_their_codes(caller, fails):
    with fails("NOT_FOUND", "nonesuch"):
        caller.gemm("nonesuch", X)
    caller.upload("w", normal(65536, 32), format="mxfp4")
    with fails("RESOURCE_EXHAUSTED"):
        caller.gemm("w", np.zeros((32769, 32), BF16))
    with fails("DEADLINE_EXCEEDED"):
        caller.gemm("w", X[:, :32], timeout=0)


def test_an_argument_of_the_wrong_type_is_named(caller, fails):
    info = caller.upload("w", normal(8, 32), format="mxfp4")
    x = normal(2, 32)
    caller.gemm("w", x)  # The next are then like a call that is remembered.
    for field, value in [("timeout", "5"), ("version", info), ("alpha", "2"), ("tactic", 1)]:
        with fails("INVALID_ARGUMENT", field):
            caller.gemm("w", x, **{field: value})
    for name in (3, ["w"], b"w"):
        with fails("INVALID_ARGUMENT", "weight"):
            caller.gemm(name, x)
        with fails("INVALID_ARGUMENT", "name"):
            caller.get(name)


def test_an_infinite_timeout_never_passes(caller):
    forever = {"timeout": float("inf")}
    w, x = normal(8, 32), normal(2, 32)
    info = caller.upload("w", w, format="mxfp4", **forever)
    assert caller.list(**forever) == [caller.get("w", **forever)] == [info]
    assert caller.info(**forever).weight_count == 1
    assert len(caller.tune("w", 1, **forever)) == len(caller.tactics("w", 1, **forever))
    assert_close(caller.gemm("w", x, **forever), product(x, w, "mxfp4"))
    caller.delete("w", **forever)

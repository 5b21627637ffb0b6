"""The formats in NumPy, sharing no code with the product: what every answer is checked against."""

import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np

F32 = np.float32
BF16 = ml_dtypes.bfloat16
E2M1 = ml_dtypes.float4_e2m1fn
E4M3 = ml_dtypes.float8_e4m3fn
E5M2 = ml_dtypes.float8_e5m2

FORMATS = ["mxfp4", "nvfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor"]


def normal(*shape, seed=0, dtype=F32):
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    return rng.standard_normal(shape, F32).astype(dtype)


@dataclass
class Quantized:
    data: np.ndarray  # uint8, with FP4 codes packed
    scales: np.ndarray | None
    values: np.ndarray  # float64
    global_scale: np.ndarray | None = None  # A divisor in nvfp4, and a multiplier in fp8_tensor.


def _cast(x, element):
    largest = F32(ml_dtypes.finfo(element).max)
    return np.clip(x, -largest, largest).astype(element)


def _block_max(x, rows, columns):
    padded = np.pad(np.abs(x), [(0, -x.shape[0] % rows), (0, -x.shape[1] % columns)])
    return padded.reshape(-1, rows, padded.shape[1] // columns, columns).max(axis=(1, 3))


def _spread(scales, rows, columns, shape):
    return scales.repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


def _finish(codes, scales, decode, global_scale=None):
    data = codes.view(np.uint8)
    if codes.dtype == E2M1:
        data = np.pad(data, [(0, 0), (0, data.shape[1] % 2)])
        data = data[:, 0::2] | data[:, 1::2] << 4
    return Quantized(data, scales, codes.astype(np.float64) * decode, global_scale)


def _mx(x, element, rule):
    info = ml_dtypes.finfo(element)
    largest = _block_max(x, 1, 32)
    with np.errstate(divide="ignore"):
        if rule == "rceil":
            exponent = np.ceil(np.log2((largest * F32(1 / float(info.max))).astype(np.float64)))
        else:
            steps_up_at = 2 - 2.0 ** -(info.nmant + 1) if rule == "even" else 2
            exponent = np.floor(np.log2(largest.astype(np.float64) * 2 / steps_up_at))
            exponent -= info.maxexp - 1
    exponent = np.maximum(exponent, -127)
    decode = _spread(2.0**exponent, 1, 32, x.shape)
    return _finish(_cast((x / decode).astype(F32), element), (exponent + 127).astype("u1"), decode)


def _nvfp4(x, divisor):
    scales = _cast(divisor * (_block_max(x, 1, 16) * F32(1 / 6)), E4M3)
    each = _spread(scales.astype(F32), 1, 16, x.shape)
    with np.errstate(divide="ignore"):
        encode = np.where(each == 0, F32(0), F32(1) / (each * (F32(1) / divisor)))
    return _finish(_cast(x * encode, E2M1), scales, each.astype(np.float64) / divisor, divisor)


def _fp8_block(x, rows, power_of_two):
    scales = np.maximum(_block_max(x, rows, 128), F32(1e-4)) / F32(448)
    if power_of_two:
        scales = (2 ** np.ceil(np.log2(scales.astype(np.float64)))).astype(F32)
    each = _spread(scales, rows, 128, x.shape)
    return _finish(_cast(x / each, E4M3), scales, each)


def _fp8_tensor(x, element, scale):
    return _finish(_cast(x * (F32(1) / scale), element), None, scale, scale)


def quantize(x, recipe, *, weight=False, multiplier=None, divisor=None):
    """`recipe` is spelt as for `activation`. A given scale is a multiplier or a divisor."""
    format, *options = recipe.split(":")
    x = np.asarray(x).astype(F32)
    if format == "none":
        return Quantized(x, None, x.astype(BF16).astype(np.float64))
    if format == "mxfp4":
        return _mx(x, E2M1, options[0] if options else "even")
    if format == "mxfp8":
        return _mx(x, E4M3, options[0] if options else "rceil")
    if format == "fp8_block":
        return _fp8_block(x, 128 if weight else 1, "pow2" in options)

    of_row = np.maximum(np.abs(x).max(axis=1, keepdims=True), F32(2**-100))
    if format == "nvfp4":
        if multiplier is not None:
            divisor = F32(1) / F32(multiplier)
        elif divisor is None:
            divisor = F32(2688) / (of_row.max() if weight or "call" in options else of_row)
        return _nvfp4(x, F32(divisor))
    element = E5M2 if "e5m2" in options else E4M3
    largest = F32(ml_dtypes.finfo(element).max)
    if multiplier is not None:
        return _fp8_tensor(x, element, F32(multiplier))
    if format == "fp8_channel":
        scales = np.maximum(of_row / largest, F32(1 / (448 * 512)))
        return _finish(_cast(x / scales, E4M3), scales, scales)
    if "pow2" in options:
        return _fp8_tensor(x, element, F32(2 ** -np.floor(np.log2(largest / of_row.max()))))
    return _fp8_tensor(x, element, of_row.max() / largest)


@dataclass
class Int4:
    codes: np.ndarray  # One to a byte.
    scales: np.ndarray
    zero_points: np.ndarray | None
    values: np.ndarray
    group_size: int

    @property
    def data(self):
        even = np.pad(
            self.codes, [(0, 0)] * (self.codes.ndim - 1) + [(0, self.codes.shape[-1] % 2)]
        )
        return even[..., 0::2] | even[..., 1::2] << 4


def quantize_int4(x, group_size=128, dtype=BF16, zero_points=False):
    x, k = x.astype(F32), x.shape[-1]
    size = k if group_size < 0 else group_size
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -k % size)]).reshape(*x.shape[:-1], -1, size)
    least, most = padded.min(-1, initial=0), padded.max(-1, initial=0)
    scales = (
        (most - least) / F32(15) if zero_points else np.maximum(most, -least) / F32(7.5)
    ).astype(dtype)
    steps = np.where(scales == 0, 1, scales).astype(F32)
    shifts = np.where(zero_points & (scales != 0), np.rint(-8 - least / steps).clip(-8, 7), F32(0))
    codes = np.rint(padded / steps[..., None] + shifts[..., None]).clip(-8, 7)
    values = (codes - shifts[..., None]) * scales.astype(float)[..., None]
    codes, values = (each.reshape(*x.shape[:-1], -1)[..., :k] for each in (codes, values))
    points = (shifts + 8).astype(np.uint8) if zero_points else None
    return Int4((codes + 8).astype(np.uint8), scales, points, values, size)


def product(x, w, format, activation=None, **given):
    """Q(x) * Q(w)^T in float64, for a dense weight."""
    qx = quantize(x, activation or format.removesuffix(":e5m2"), **given)
    return qx.values @ quantize(w, format, weight=True).values.T


def _gated(rows, gating="silu", gate_layout="halves", gating_alpha=1.702, gating_limit=None):
    if gating == "relu2":
        return np.maximum(rows, 0) ** 2
    gate, up = np.split(rows, 2, 1) if gate_layout == "halves" else (rows[:, 0::2], rows[:, 1::2])
    if gating == "gelu_tanh":
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    limit = gating_limit or (np.inf if gating == "silu" else 7)
    if gating == "situ":
        capped = gating_alpha * np.tanh(gate / gating_alpha)
        return capped / (1 + np.exp(-gate)) * limit * np.tanh(up / limit)
    up = np.clip(up, -limit, limit)
    if gating == "capped_silu":
        return np.minimum(gate / (1 + np.exp(-gate)), limit) * up
    gate = np.minimum(gate, limit)
    if gating == "clamped_swiglu":
        return gate / (1 + np.exp(-gating_alpha * gate)) * (up + 1)
    return gate / (1 + np.exp(-gate)) * up


class Layer:
    """Seeded experts with biases, and what `ffn` must make of them, in float64."""

    def __init__(
        self, format, activation=None, *, experts=5, k=96, inner=64, n=40, seed=0, gated=True
    ):
        self.format, self.activation, self.experts = format, activation or format, experts
        shapes = {"gate_up": (experts, (1 + gated) * inner, k), "down": (experts, n, inner)}
        self.stacks = {
            name: normal(*shape, seed=seed) * F32(2 / np.sqrt(shape[2]))
            for name, shape in shapes.items()
        }
        self.biases = {name: normal(*shape[:2], seed=seed) for name, shape in shapes.items()}

    def upload(self, client, prefix=""):
        options = {"format": self.format, "activation": self.activation}
        return [
            client.upload(prefix + name, stack, bias=self.biases[name], **options)
            for name, stack in self.stacks.items()
        ]

    def routing(self, m, top_k=3, seed=0):
        """Some ids are -1, and some repeat."""
        rng = np.random.default_rng(seed)
        ids = rng.integers(-1, self.experts, (m, top_k))
        return {"expert_ids": ids, "expert_weights": rng.random((m, top_k), F32)}

    def __call__(self, x, expert_ids=None, expert_weights=None, **gating):
        """Y, and how far each element moves if the intermediates near a tie round the other way."""
        if expert_ids is None:
            expert_ids, expert_weights = np.zeros((len(x), 1), int), np.ones((len(x), 1))
        tokens, slots = np.nonzero(expert_ids >= 0)
        experts, p = expert_ids[tokens, slots], expert_weights[tokens, slots, None]
        y, slack = np.zeros((2, len(x), self.stacks["down"].shape[1]))
        if len(tokens) > 0:
            rows = self._multiply("gate_up", quantize(x, self.activation).values[tokens], experts)
            gated = _gated(rows + self.biases["gate_up"][experts], **gating)
            low, inner, high = (
                quantize((gated * (1 + nudge)).astype(BF16), self.activation).values
                for nudge in (-(2**-17), 0, 2**-17)
            )
            outputs = self._multiply("down", inner, experts) + self.biases["down"][experts]
            np.add.at(y, tokens, p * outputs)
            np.add.at(slack, tokens, p * self._multiply("down", abs(high - low), experts, abs))
        return y, slack

    def check(self, y, *operands, **options):
        expected, slack = self(*operands, **options)
        assert y.shape == expected.shape
        assert_close(y - np.clip(y - expected, -slack, slack), expected)

    def _multiply(self, name, rows, experts, of=np.asarray):
        y = np.zeros((len(rows), self.stacks[name].shape[1]))
        for expert in np.unique(experts):
            matrix = quantize(self.stacks[name][expert], self.format, weight=True).values
            y[experts == expert] = rows[experts == expert] @ of(matrix).T
        return y


def assert_close(y, expected):
    """For float32 results on normal data. One misrounded code in a row is enough to fail."""
    assert y.shape == expected.shape
    tolerance = 2e-3 * np.sqrt(np.mean(np.square(expected)))
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=0, atol=tolerance)


def decoded_weight(client, name):
    """Reads a weight back, as [L, N, K] and without its bias, by multiplying it by the identity."""
    info = client.get(name)
    y = client.gemm(
        name,
        np.tile(np.eye(info.k, dtype=F32), (info.l, 1)),
        activation="none",
        accumulation="precise",
        bias=np.zeros(info.shape[:-1], F32),
        group_rows=[info.k] * info.l if info.l > 1 else None,
    )
    return y.reshape(info.l, info.k, info.n).transpose(0, 2, 1)


def assert_holds(client, name, values):
    """The weight decodes to `values`, but for rounding: to float32, or on a GPU INT4's to bf16."""
    held = decoded_weight(client, name)
    is_rounded = client.tactics(name, 1, activation="none")[0].accuracy == "rounded"
    tolerance = 2**-7 if is_rounded else 3e-7
    np.testing.assert_allclose(held, np.reshape(values, held.shape), rtol=tolerance, atol=0)


def bias_of(client, name):
    info = client.get(name)
    group_rows = [1] * info.l if info.l > 1 else None
    return client.gemm(name, np.zeros((info.l, info.k), F32), group_rows=group_rows)


def _trtllm_rows(plain):
    return plain.reshape(-1, 8, 4, plain.shape[1]).transpose(0, 2, 1, 3).reshape(plain.shape)


# Rows and columns are split into these factors, and the resulting axes put in this order.
_TILINGS = {
    "aiter_weight": ((16,), (16,), (0, 2, 1, 3)),
    "aiter_scale": ((2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
    "mfma16": ((2, 16), (2, 4), (0, 3, 5, 2, 4, 1)),
    "mfma32": ((32,), (4, 2), (0, 2, 4, 1, 3)),
    "128x4": ((4, 32), (4,), (0, 3, 2, 1, 4)),
    "8x4": ((8,), (4,), (0, 2, 1, 3)),
}


def arrange(plain, layout):
    """A row-major matrix in another layout, padded with 0xFF."""
    if layout in ("row_major", "column_major"):
        return plain if layout == "row_major" else plain.T.copy()
    if layout == "trtllm_weight":
        return _trtllm_rows(plain)
    if layout == "trtllm_scale":
        return arrange(_trtllm_rows(plain), "128x4")
    rows, columns, order = _TILINGS[layout]
    row_multiple = 256 if layout == "aiter_scale" else np.prod(rows)
    padding = [(0, -plain.shape[0] % row_multiple), (0, -plain.shape[1] % np.prod(columns))]
    padded = np.pad(plain.view(np.uint8), padding, constant_values=0xFF)
    tiles = padded.reshape(len(padded) // np.prod(rows), *rows, -1, *columns)
    return tiles.transpose(order).reshape(padded.shape)

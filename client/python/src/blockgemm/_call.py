"""One call: from the caller's arguments to a request, and from the reply to the caller's Y."""

import abc
import math
import time
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from blockgemm import _arrays, _quantized
from blockgemm._arrays import Array
from blockgemm._errors import invalid
from blockgemm._options import (
    ACCUMULATIONS,
    Activation,
    ScaleLike,
    bounded,
    encode_activation,
    integers,
)
from blockgemm._quantized import Quantized
from blockgemm._results import Result, Timings
from blockgemm.v1 import blockgemm_pb2 as pb


class GemmOptions(TypedDict, total=False):
    """`Client.gemm` explains these."""

    out_dtype: object
    alpha: float | None
    beta: float | None
    c: Array | None
    bias: Array | None
    group_rows: Sequence[int] | Array | None
    activation: str | Activation | None
    input_scale: ScaleLike | None
    accumulation: str | None
    tactic: str | None
    version: str | None
    out: Array | None
    timeout: float | None


class Operand(NamedTuple):
    """Values, and the two fields of a message that can carry them: inline, or in shared memory."""

    message: pb.Tensor | pb.QuantizedTensor
    bytes_field: str
    span_field: str
    values: NDArray[Any]


class Call(abc.ABC):
    """Borrows the caller's arrays.

    Attributes:
        kind: "gemm" or "ffn", which names its RPC and its field in a stream's messages.
        request: All but the operands' bytes.
        operands: X first.
        rows: The leading axes of X, and so of Y.
        dtype: The type of Y.
    """

    kind: ClassVar[str]
    rows: tuple[int, ...]
    dtype: _arrays.DType

    def __init__(
        self, request: pb.GemmRequest | pb.FfnRequest, out: Array | None, timeout: float | None
    ) -> None:
        timeout = bounded(timeout)
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._out = out
        self.request = request
        self.operands: list[Operand] = []

    @abc.abstractmethod
    def result(self, y: NDArray[Any], reply: Any) -> Any:
        """The caller's Y, with what the reply says of it."""

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0.0)

    def copy_operands(self) -> None:
        """Frees the caller's arrays for reuse."""
        self.operands = [each._replace(values=each.values.copy()) for each in self.operands]

    def inline_request(self) -> Any:
        """The request for gRPC, which holds the operands' bytes."""
        for message, bytes_field, _, values in self.operands:
            setattr(message, bytes_field, values.tobytes())
        return self.request

    def inline_y(self, reply: pb.GemmResponse | pb.FfnResponse) -> NDArray[Any]:
        # The copy is writable, which a view of the reply's bytes is not.
        return np.frombuffer(reply.y.data, self.dtype).reshape(*self.rows, reply.y.shape[1]).copy()

    def output(self, y: NDArray[Any]) -> Array:
        return _arrays.like(y, self._x) if self._out is None else _arrays.fill(self._out, y)

    def _add(self, value: Array, field: str, message: pb.Tensor) -> Array:
        array = _arrays.as_array(value, field)
        values = _arrays.to_numpy(array, _arrays.describe(array, field, message))
        self.operands.append(Operand(message, "data", "region", values))
        return array

    def _add_rows(self, value: Array, field: str, message: pb.Tensor) -> Array:
        """Adds X or C with its leading axes flattened into M."""
        array = self._add(value, field, message)
        if array.ndim == 0:
            raise invalid(f"{field} is a scalar; it must have rows")
        message.shape[:] = [math.prod(array.shape[:-1]), array.shape[-1]]
        return array

    def _add_dense(self, x: Array) -> _arrays.DType:
        self._x = self._add_rows(x, "x", self.request.x)
        self.rows = tuple(self._x.shape[:-1])
        return self.operands[0].values.dtype

    def _check_rows(self, array: Array, field: str) -> None:
        if array.ndim == 0 or array.shape[:-1] != self.rows:
            legal = ", ".join([*map(str, self.rows), "N"])
            raise invalid(f"{field} has shape {list(array.shape)}; it must be [{legal}]")

    def _out_dtype(self, out: Array, out_dtype: object) -> _arrays.DType:
        if not isinstance(out, np.ndarray) and not _arrays.is_torch(out):
            raise invalid(f"out is a {type(out).__name__}; it must be an array or a tensor")
        self._check_rows(out, "out")
        dtype = _arrays.output_dtype(out.dtype, "the type of out")
        if out_dtype is not None and _arrays.output_dtype(out_dtype, "out_dtype") != dtype:
            raise invalid(f"out_dtype is {_arrays.type_name(out_dtype)}, but out is {dtype}")
        return dtype

    def _set_dtype(self, default: _arrays.DType, out_dtype: object) -> None:
        if self._out is not None:
            self.dtype = self._out_dtype(self._out, out_dtype)
        elif out_dtype is not None:
            self.dtype = _arrays.output_dtype(out_dtype, "out_dtype")
        else:
            self.dtype = default
        self.request.output_type = _arrays.WIRE_TYPES[self.dtype]


class GemmCall(Call):
    kind = "gemm"

    def __init__(
        self,
        weight: str,
        x: Array | Quantized,
        *,
        out_dtype: object = None,
        alpha: float | None = None,
        beta: float | None = None,
        c: Array | None = None,
        bias: Array | None = None,
        group_rows: Sequence[int] | Array | None = None,
        activation: str | Activation | None = None,
        input_scale: ScaleLike | None = None,
        accumulation: str | None = None,
        tactic: str | None = None,
        version: str | None = None,
        out: Array | None = None,
        timeout: float | None = None,
    ) -> None:
        request = pb.GemmRequest(
            weight=weight,
            version=version,
            alpha=None if alpha is None else float(alpha),
            beta=None if beta is None else float(beta),
            group_rows=None if group_rows is None else integers(group_rows, "group_rows"),
            activation=encode_activation(activation, input_scale),
            accumulation=ACCUMULATIONS.number(accumulation, "accumulation"),
            tactic=tactic,
        )
        super().__init__(request, out, timeout)
        if isinstance(x, Quantized):
            self._set_dtype(self._add_quantized(x, request.quantized_x), out_dtype)
        else:
            self._set_dtype(self._add_dense(x), out_dtype)
        if bias is not None:
            self._add(bias, "bias", request.bias)
        if c is not None:
            self._check_rows(self._add_rows(c, "c", request.c), "c")

    def result(self, y: NDArray[Any], reply: pb.GemmResponse) -> Result:
        timings = Timings._decode(reply.timings)
        return Result(self.output(y), reply.version, reply.tactic, timings, reply.merged_calls)

    def _add_quantized(self, x: Quantized, message: pb.QuantizedTensor) -> _arrays.DType:
        codes, scales = _quantized.describe(x, message, is_weight=False)
        for field, part in (("data", codes), ("scales", scales)):
            if part is not None:
                self.operands.append(
                    Operand(message, field, f"{field}_region", _arrays.to_numpy(*part))
                )
        self._x = codes.array
        self.rows = tuple(message.shape[:-1])
        return _arrays.BFLOAT16

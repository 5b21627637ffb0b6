"""One call: from the caller's arguments to a request, and from the reply to the caller's Y."""

import abc
import copy
import math
import time
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypedDict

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
    real,
    text,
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


class Kind(NamedTuple):
    """A kind of call, as proto/wire/kinds.h lists them."""

    number: int
    method: str  # Its unary RPC.
    field: str  # In a stream's messages.
    response: type[pb.GemmResponse | pb.FfnResponse]


class Operand(NamedTuple):
    """Values, and the numbers of the fields that can carry them: inline, or in shared memory."""

    tensor_field: int
    bytes_field: int
    span_field: int
    values: NDArray[Any]


class Call(abc.ABC):
    """Borrows the caller's arrays.

    Attributes:
        message: The serialized request, without the operands' bytes.
        operands: X first.
        rows: The leading axes of X, and so of Y.
        dtype: The type of Y.
    """

    kind: ClassVar[Kind]
    message: bytes
    rows: tuple[int, ...]
    dtype: _arrays.DType

    def __init__(
        self, request: pb.GemmRequest | pb.FfnRequest, out: Array | None, timeout: float | None
    ) -> None:
        self._set_timeout(timeout)
        self._out = out
        self._request = request
        self.operands: list[Operand] = []

    @abc.abstractmethod
    def result(self, y: NDArray[Any], reply: Any) -> Any:
        """The caller's Y, with what the reply says of it."""

    def route(self, expert_ids: Array, expert_weights: Array) -> None:
        raise invalid("only an ffn call has experts to route to")

    def parts(self) -> tuple[int, bytes, list[Operand]]:
        """As the native call path takes it."""
        return self.kind.number, self.message, self.operands

    def response_in(self, reply: bytes) -> Any:
        """From a serialized GemmStreamResponse."""
        return getattr(pb.GemmStreamResponse.FromString(reply), self.kind.field)

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0.0)

    def restart_timeout(self) -> None:
        self._set_timeout(self._timeout)

    def copy_operands(self) -> None:
        """Frees the caller's arrays for reuse."""
        self.operands = [each._replace(values=each.values.copy()) for each in self.operands]

    def without_data(self) -> Self:
        """A model for `with_data`, which keeps none of the caller's arrays."""
        model = copy.copy(self)
        (x,) = self.operands
        model.operands = [x._replace(values=np.empty(0, x.values.dtype))]
        model._x = model._out = None
        return model

    def with_data(self, x: Array, out: Array | None, timeout: float | None) -> Self:
        """The same call on another X of the same shape and type."""
        call = object.__new__(type(self))
        call.__dict__.update(self.__dict__)
        tensor_field, bytes_field, span_field, empty = self.operands[0]
        values = _arrays.to_numpy(x, empty.dtype)
        call.operands = [Operand(tensor_field, bytes_field, span_field, values)]
        call._x, call._out = x, out
        call._set_timeout(timeout)
        return call

    def direct_out(self) -> NDArray[Any] | None:
        """The caller's `out`, if Y can be received straight into it."""
        out = self._out
        if type(out) is not np.ndarray or out.shape[:-1] != self.rows or not out.size:
            return None
        plain = out.flags.c_contiguous and out.flags.writeable and out.dtype == self.dtype
        return out if plain and out.ndim else None

    def output(self, y: NDArray[Any]) -> Array:
        return _arrays.like(y, self._x) if self._out is None else _arrays.fill(self._out, y)

    def _set_timeout(self, timeout: float | None) -> None:
        self._timeout = seconds = None if timeout is None else bounded(timeout)
        self._deadline = None if seconds is None else time.monotonic() + seconds

    def _add_operand(self, tensor: str, inline: str, span: str, values: NDArray[Any]) -> None:
        field: Any = self._request.DESCRIPTOR.fields_by_name[tensor]
        inner = field.message_type.fields_by_name
        self.operands.append(
            Operand(field.number, inner[inline].number, inner[span].number, values)
        )

    def _add(self, value: Array, field: str, message: pb.Tensor) -> Array:
        array = _arrays.as_array(value, field)
        values = _arrays.to_numpy(array, _arrays.describe(array, field, message))
        self._add_operand(field, "data", "region", values)
        return array

    def _add_rows(self, value: Array, field: str, message: pb.Tensor) -> Array:
        """Adds X or C with its leading axes flattened into M."""
        array = self._add(value, field, message)
        if array.ndim == 0:
            raise invalid(f"{field} is a scalar; it must have rows")
        message.shape[:] = [math.prod(array.shape[:-1]), array.shape[-1]]
        return array

    def _add_dense(self, x: Array) -> _arrays.DType:
        self._x = self._add_rows(x, "x", self._request.x)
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
        self._request.output_type = _arrays.WIRE_TYPES[self.dtype]


class GemmCall(Call):
    kind = Kind(0, "Gemm", "gemm", pb.GemmResponse)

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
            weight=text(weight, "weight"),
            version=text(version, "version"),
            alpha=real(alpha, "alpha"),
            beta=real(beta, "beta"),
            group_rows=None if group_rows is None else integers(group_rows, "group_rows"),
            activation=encode_activation(activation, input_scale),
            accumulation=ACCUMULATIONS.number(accumulation, "accumulation"),
            tactic=text(tactic, "tactic"),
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
        self.message = request.SerializeToString()

    def result(self, y: NDArray[Any], reply: pb.GemmResponse) -> Result:
        timings = Timings._decode(reply.timings)
        return Result(self.output(y), reply.version, reply.tactic, timings, reply.merged_calls)

    def _add_quantized(self, x: Quantized, message: pb.QuantizedTensor) -> _arrays.DType:
        codes, scales = _quantized.describe(x, message, is_weight=False)
        for field, part in (("data", codes), ("scales", scales)):
            if part is not None:
                self._add_operand("quantized_x", field, f"{field}_region", _arrays.to_numpy(*part))
        self._x = codes.array
        self.rows = tuple(message.shape[:-1])
        return _arrays.BFLOAT16

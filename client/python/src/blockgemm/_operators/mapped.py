"""The operators' calls to a weight that is mapped into this process.

An eager model makes hundreds a step. So options are checked once, into a native call that is
remembered, and what is left for each call is the tensors' shapes and two allocations.
"""

from __future__ import annotations

import array
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockgemm import _arrays, _mapped, _quantized
from blockgemm._errors import invalid
from blockgemm._operators.operands import (
    check_scale_rows,
    plain,
    plain_routing,
    quantized_x,
    rows_of,
)
from blockgemm._operators.ops import output_type
from blockgemm._options import (
    GATE_LAYOUTS,
    GATINGS,
    Activation,
    Divisor,
    ScaleLike,
    decode_activation,
    encode_activation,
)
from blockgemm._results import WeightInfo
from blockgemm.v1 import blockgemm_pb2 as pb

_MAX_REMEMBERED_CALLS = 256  # A caller may change alpha at every call.
_released_in_capture: list[object] = []


class _Gemm(NamedTuple):
    native: _mapped.Gemm
    x_columns: int
    x_scale_bytes: int  # Of a row.
    scale_dtype: torch.dtype | None  # That the scales have to be converted to.
    y_dtype: torch.dtype


class Mapper:
    """One connection that maps, which the weights of one server and device share and keep open."""

    def __init__(self, ticket: pb.OpenMappingResponse, device: torch.device) -> None:
        name = f"hip:{device.index}" if device.type == "cuda" and torch.version.hip else str(device)
        self._native = _mapped.open(ticket.socket, ticket.ticket, name, torch.get_num_threads())
        self._device = device

    def map(
        self, info: WeightInfo, activation: str | Activation | None, predecessor: object
    ) -> MappedRoute:
        """If `predecessor` is one of its own routes, the new one may await taking over from it."""
        if isinstance(predecessor, MappedRoute) and predecessor.mapper is self:
            weight = _mapped.map_successor(self._native, predecessor.weight, info.version)
        else:
            weight = _mapped.map(self._native, info.name, info.version)
        return MappedRoute(self, weight, info, self._device, activation)


class MappedRoute:
    def __init__(
        self,
        mapper: Mapper,
        weight: _mapped.Weight,
        info: WeightInfo,
        device: torch.device,
        activation: str | Activation | None,
    ) -> None:
        self.mapper, self.weight, self.info = mapper, weight, info
        self._device, self._activation = device, activation
        self._gemms: dict[object, _Gemm] = {}
        # Made at the first `ffn`: few weights need it, and a refresh would pay for it with each.
        self._layers: MutableMapping[MappedRoute, dict[object, _mapped.Ffn]] | None = None
        self._stream: Callable[[int], int]
        if device.type == "cpu":
            self._index, self._stream = -1, _no_stream
        else:
            self._index, self._stream = device.index, torch._C._cuda_getCurrentRawStream
            weakref.finalize(self, _release, weight).atexit = False

    @property
    def awaits_takeover(self) -> bool:
        return bool(_mapped.awaits_takeover(self.weight))

    def take_over(self) -> None:
        _mapped.take_over(self.weight)

    def gemm(
        self,
        x: Tensor,
        c: Tensor | None = None,
        bias: Tensor | None = None,
        group_rows: Tensor | None = None,
        x_scales: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        x = self._operand(x, "x")
        key: object = x.dtype
        if c is not None:
            c = self._operand(c, "c")
        if options or c is not None or x_scales is not None:
            key = (key, getattr(c, "dtype", None), getattr(x_scales, "dtype", None))
            key = (key, *options.items())
        if (call := self._gemms.get(key)) is None:
            call = _remember(self._gemms, key, self._plan_gemm(x, c, x_scales, **options))
        native, columns, scale_bytes, scale_dtype, y_dtype = call

        rows, m = rows_of(x, columns)
        y = x.new_empty((*rows, self.info.n), dtype=y_dtype)
        if c is not None and c.shape != y.shape:
            raise invalid(f"c has shape {list(c.shape)}; it must be {list(y.shape)}")
        if bias is not None:
            bias = self._bias(bias)
        if scale_bytes or x_scales is not None:
            x_scales = self._scales(x, x_scales, scale_dtype, m * scale_bytes)
        sound = None
        if group_rows is not None:
            group_rows, sound = self._groups(group_rows, m)

        size = _mapped.gemm_workspace_bytes(native, m)
        workspace = x.new_empty(size, dtype=torch.uint8)
        _mapped.run_gemm(
            native,
            m,
            x.data_ptr(),
            y.data_ptr(),
            workspace.data_ptr(),
            size,
            self._stream(self._index),
            0 if c is None else c.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if group_rows is None else group_rows.data_ptr(),
            0 if x_scales is None else x_scales.data_ptr(),
        )
        return y if sound is None else y.masked_fill_(~sound, torch.nan)

    def ffn(
        self,
        down: object,
        x: Tensor,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        if not isinstance(down, MappedRoute):
            raise invalid("gate_up is mapped and down is remote; they must have one placement")
        x = self._operand(x, "x")
        rows, m = rows_of(x, self.info.k)
        top_k = 0
        if expert_ids is not None or expert_weights is not None:
            ids, weights = plain_routing(rows, m, expert_ids, expert_weights, self.info.l)
            expert_ids = self._operand(ids, "expert_ids")
            expert_weights = self._operand(weights, "expert_weights")
            top_k = expert_ids.shape[-1]
        if self._layers is None:
            self._layers = weakref.WeakKeyDictionary()
        if (layers := self._layers.get(down)) is None:
            layers = self._layers[down] = {}
        key = (x.dtype, top_k, *options.items())
        if (native := layers.get(key)) is None:
            native = _remember(layers, key, self._plan_ffn(down, x, top_k, **options))

        y = x.new_empty((*rows, down.info.n), dtype=options.get("out_dtype"))
        size = _mapped.ffn_workspace_bytes(native, m)
        workspace = x.new_empty(size, dtype=torch.uint8)
        _mapped.run_ffn(
            native,
            m,
            x.data_ptr(),
            y.data_ptr(),
            workspace.data_ptr(),
            size,
            self._stream(self._index),
            0 if expert_ids is None else expert_ids.data_ptr(),
            0 if expert_weights is None else expert_weights.data_ptr(),
        )
        return y

    def _plan_gemm(
        self,
        x: Tensor,
        c: Tensor | None,
        x_scales: Tensor | None,
        *,
        x_format: str | None = None,
        activation: str | Activation | None = None,
        input_scale: float | None = None,
        scale_divides: bool = False,
        alpha: float | None = None,
        beta: float | None = None,
        out_dtype: torch.dtype | None = None,
        accumulation: str | None = None,
        tactic: str | None = None,
    ) -> _Gemm:
        scale = Divisor(input_scale) if scale_divides and input_scale is not None else input_scale
        scale_dtype = None
        if x_format is not None:
            if activation is not None:
                raise invalid("activation is set, but x is quantized already; leave it out")
            message = pb.QuantizedTensor()
            described = quantized_x(x, x_scales, x_format, None, self.info)
            scales = _quantized.describe(described, message, is_weight=False)[1]
            if scales is not None and scales.dtype == _arrays.FLOAT32:
                scale_dtype = torch.float32
            activation = decode_activation(
                pb.Activation(format=message.format, element=message.element)
            )
        elif x_scales is not None:
            raise invalid("x_scales needs x_format")
        elif activation is None:
            activation = self._activation
        y_dtype = output_type(x, out_dtype, x_format is not None)
        native = _mapped.gemm(
            self.weight,
            _arrays.type_name(x.dtype) if x_format is None else None,
            _arrays.type_name(y_dtype),
            None if c is None else _arrays.type_name(c.dtype),
            _native_activation(activation, scale),
            1.0 if alpha is None else alpha,
            beta,
            accumulation,
            tactic,
        )
        columns = _mapped.x_row_bytes(native) // x.element_size()
        return _Gemm(native, columns, _mapped.x_scale_row_bytes(native), scale_dtype, y_dtype)

    def _plan_ffn(
        self,
        down: MappedRoute,
        x: Tensor,
        top_k: int,
        *,
        gating: str | None = None,
        gate_layout: str | None = None,
        gating_alpha: float | None = None,
        gating_limit: float | None = None,
        weights_on_input: bool = False,
        round_expert_outputs: bool = False,
        out_dtype: torch.dtype | None = None,
        accumulation: str | None = None,
    ) -> _mapped.Ffn:
        GATINGS.number(gating, "gating")
        if gating in (None, "silu"):
            gating = "silu" if gating_limit is None else "clamped_silu"
        return _mapped.ffn(
            self.weight,
            down.weight,
            _arrays.type_name(x.dtype),
            _arrays.type_name(out_dtype or x.dtype),
            top_k,
            str(gating),
            GATE_LAYOUTS.number(gate_layout, "gate_layout") == pb.GATE_LAYOUT_INTERLEAVED,
            gating_alpha,
            gating_limit,
            weights_on_input,
            round_expert_outputs,
            accumulation,
        )

    def _operand(self, tensor: Tensor, field: str) -> Tensor:
        """As the kernels read it."""
        if tensor.device != self._device:
            raise invalid(f"{field} is on {tensor.device}; the weight is mapped on {self._device}")
        return plain(tensor)

    def _bias(self, bias: Tensor) -> Tensor:
        _arrays.dense_dtype(bias, "bias")
        shape = (self.info.l, self.info.n)
        if bias.shape != shape and (self.info.l > 1 or bias.shape != shape[1:]):
            raise invalid(
                f"bias has shape {list(bias.shape)}; it must be {[*self.info.shape[:-1]]}"
            )
        return self._operand(bias, "bias").float()

    def _scales(
        self, x: Tensor, scales: Tensor | None, dtype: torch.dtype | None, size: int
    ) -> Tensor:
        if scales is None:
            raise invalid(f"x_scales is missing; this x needs {size} bytes of them")
        check_scale_rows(x, scales)
        scales = self._operand(scales if dtype is None else scales.to(dtype), "x_scales")
        if scales.nbytes != size:
            raise invalid(f"x_scales has {scales.nbytes} bytes; this x needs {size}")
        return scales

    def _groups(self, counts: Tensor, m: int) -> tuple[Tensor, Tensor | None]:
        """Counts that the kernels can trust, and whether those given are, if on a GPU."""
        matrices = self.info.l
        if counts.shape != (matrices,) or counts.is_floating_point():
            shape = list(counts.shape)
            raise invalid(f"group_rows is {counts.dtype} {shape}; it must be {matrices} integers")
        sound = ((counts >= 0) & (counts <= m)).all() & (counts.sum() == m)
        if counts.is_cpu:
            if not sound:
                raise invalid(
                    f"group_rows is {counts.tolist()}; it needs counts, none negative, that add "
                    f"up to m = {m}"
                )
            return counts.to(self._device, torch.int32).contiguous(), None
        all_in_first = m * (torch.arange(matrices, device=counts.device) == 0)
        return self._operand(torch.where(sound, counts, all_in_first).int(), "group_rows"), sound


def _no_stream(_: int) -> int:
    return 0


def _remember(calls: dict[object, Any], key: object, call: Any) -> Any:
    if len(calls) >= _MAX_REMEMBERED_CALLS:
        calls.clear()
    calls[key] = call
    return call


def _native_activation(
    activation: str | Activation | None, input_scale: ScaleLike | None
) -> _mapped.Activation:
    message = encode_activation(activation, input_scale) or pb.Activation()
    asked = decode_activation(message)
    return _mapped.activation(
        asked.format if message.format or message.weight_only else None,
        asked.element,
        asked.rule,
        asked.scale_source,
        asked.power_of_two,
        array.array("f", message.input_scale.values).tobytes(),
        isinstance(asked.input_scale, Divisor),
    )


def _release(weight: _mapped.Weight) -> None:
    """Unmapping waits for the device, which would ruin a capture that the collector interrupts."""
    if torch.cuda.is_current_stream_capturing():
        _released_in_capture.append(weight)
    else:
        _released_in_capture.clear()

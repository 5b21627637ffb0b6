"""The operators' calls to a weight that stays in its server."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from grpc import StatusCode
from torch import Tensor

from blockgemm._call import Call, GemmCall
from blockgemm._client import Client
from blockgemm._errors import Error, invalid
from blockgemm._ffn import FfnCall
from blockgemm._operators import ordered
from blockgemm._operators.operands import check_scale_rows, plain_routing, quantized_x, rows_of
from blockgemm._operators.ops import output_type
from blockgemm._options import Activation, Divisor
from blockgemm._results import WeightInfo

_RETRY_PAUSE_SECONDS = 0.05


class Settings(NamedTuple):
    """`attach` explains these."""

    placement: str
    activation: str | Activation | None
    timeout: float | None
    retry_seconds: float


class RemoteRoute:
    """A call with all its tensors on a GPU goes in the order of the stream. Any other waits."""

    def __init__(self, client: Client, info: WeightInfo, settings: Settings) -> None:
        self.client = client
        self.info = info
        self._settings = settings
        self._key = object()  # Stands for all of the above, and keeps none of it alive.

    def gemm(
        self,
        x: Tensor,
        c: Tensor | None = None,
        bias: Tensor | None = None,
        group_rows: Tensor | None = None,
        x_scales: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        def wait() -> Tensor:
            operand, given = self._gemm_arguments(x, x_scales, bias, c, group_rows, **options)
            y = self._wait(self.client.gemm, self.info.name, operand, **given)
            return y if operand is x else y.view(*x.shape[:-1], self.info.n)

        tensors = (x, x_scales, bias, c)  # In the order of a call's operands.
        on_host = group_rows is None or group_rows.is_cpu
        stream = ordered.stream_for(self.client, tensors) if on_host else None
        if stream is None:
            _refuse_capture(x)
            return wait()

        def describe(x: Tensor, x_scales: Any, bias: Any, c: Any) -> Call:
            operand, given = self._gemm_arguments(x, x_scales, bias, c, group_rows, **options)
            return GemmCall(self.info.name, operand, **given)

        if x_scales is not None:
            check_scale_rows(x, x_scales)
        dtype = output_type(x, options.get("out_dtype"), options.get("x_format") is not None)
        y = x.new_empty((*x.shape[:-1], self.info.n), dtype=dtype)
        groups = None if group_rows is None else tuple(group_rows.tolist())
        kind = (self._key, groups, *options.items())
        return stream.call(kind, tensors, (), y, self._settings, describe, wait)

    def ffn(
        self,
        down: object,
        x: Tensor,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        if not isinstance(down, RemoteRoute):
            raise invalid("gate_up is remote and down is mapped; they must have one placement")
        names = self.info.name, down.info.name
        options |= {"gate_up_version": self.info.version, "down_version": down.info.version}

        def wait() -> Tensor:
            routing = {"expert_ids": expert_ids, "expert_weights": expert_weights}
            return self._wait(self.client.ffn, *names, x, **routing, **options)

        stream = ordered.stream_for(self.client, (x, expert_ids, expert_weights))
        if stream is None:
            _refuse_capture(x)
            return wait()
        rows, m = rows_of(x, self.info.k)
        routing: tuple[Tensor, ...] = ()
        if expert_ids is not None or expert_weights is not None:
            routing = plain_routing(rows, m, expert_ids, expert_weights, self.info.l)
        y = x.new_empty((*rows, down.info.n), dtype=output_type(x, options.get("out_dtype"), False))
        return stream.call(
            (self._key, down._key, *options.items()),
            (x,),
            routing,
            y,
            self._settings,
            lambda stand_in: FfnCall(*names, stand_in, **options),
            wait,
            weights_on_input=bool(options.get("weights_on_input")),
        )

    def _gemm_arguments(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        bias: Tensor | None,
        c: Tensor | None,
        group_rows: Tensor | None,
        *,
        x_format: str | None = None,
        input_scale: float | None = None,
        scale_divides: bool = False,
        **options: Any,
    ) -> tuple[Any, dict[str, Any]]:
        """X and the options for `Client.gemm`."""
        scale = Divisor(input_scale) if scale_divides and input_scale is not None else input_scale
        if c is not None and x_format is not None and c.shape[:-1] == x.shape[:-1]:
            c = c.reshape(c.shape[:-1].numel(), c.shape[-1])
        given = {"c": c, "bias": bias, "group_rows": group_rows}
        options |= {field: value for field, value in given.items() if value is not None}
        options["version"] = self.info.version
        if x_format is not None:
            return quantized_x(x, x_scales, x_format, scale, self.info), options
        if x_scales is not None:
            raise invalid("x_scales needs x_format")
        if options.get("activation") is None:
            options["activation"] = self._settings.activation
        return x, options | {"input_scale": scale}

    def _wait(self, method: Callable[..., Tensor], *operands: Any, **options: Any) -> Tensor:
        give_up = time.monotonic() + self._settings.retry_seconds
        while True:
            try:
                return method(*operands, timeout=self._settings.timeout, **options)
            except Error as error:
                if error.code != StatusCode.UNAVAILABLE or time.monotonic() >= give_up:
                    raise
            time.sleep(_RETRY_PAUSE_SECONDS)


def _refuse_capture(x: Tensor) -> None:
    if x.is_cuda and x.numel() and torch.cuda.is_current_stream_capturing():
        raise Error(
            StatusCode.FAILED_PRECONDITION,
            "a graph can hold a remote call only if blockgemm has its native module, "
            "blockgemm-server is installed, and all tensors but group_rows are on one CUDA GPU",
        )

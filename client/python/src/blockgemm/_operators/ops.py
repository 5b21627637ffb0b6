"""`torch.ops.blockgemm.gemm` and `.ffn`.

An operator takes a weight as its handle: a tensor of N bytes, whose size tells the compiler the
shape of Y and whose address tells which weight it is. All layers of one shape thus share a graph.
"""

import itertools
import weakref
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from blockgemm._errors import invalid

_LIBRARY: Any = cast(Any, torch.library.Library)("blockgemm", "DEF")
_LIBRARY.define(
    "gemm(Tensor x, Tensor weight, Tensor? c=None, Tensor? bias=None, Tensor? group_rows=None, "
    "Tensor? x_scales=None, *, str? x_format=None, str? activation=None, float? input_scale=None, "
    "bool scale_divides=False, float? alpha=None, float? beta=None, ScalarType? out_dtype=None, "
    "str? accumulation=None, str? tactic=None) -> Tensor"
)
_LIBRARY.define(
    "ffn(Tensor x, Tensor gate_up, Tensor down, Tensor? expert_ids=None, "
    "Tensor? expert_weights=None, *, str? gating=None, str? gate_layout=None, "
    "float? gating_alpha=None, float? gating_limit=None, bool weights_on_input=False, "
    "bool round_expert_outputs=False, ScalarType? out_dtype=None, str? accumulation=None) -> Tensor"
)
_LIBRARY.define("no_gradient(Tensor gradient, Tensor x) -> Tensor")


class Route(Protocol):
    """How calls reach one weight. The methods take the operators' arguments, less the weight."""

    def gemm(self, x: Tensor, *operands: Any, **options: Any) -> Tensor: ...

    def ffn(self, down: Any, x: Tensor, *routing: Any, **options: Any) -> Tensor: ...


_routes: dict[int, Route] = {}
_serials = itertools.count()


def make_handle(route: Route, n: int, device: torch.device) -> Tensor:
    """`route` lives for as long as the handle, or any view of it."""
    # TorchScript would merge handles whose values are equal.
    values = bytearray(next(_serials).to_bytes(8, "little").ljust(n, b"\0")[:n])
    with torch.inference_mode(False):
        handle = torch.frombuffer(values, dtype=torch.uint8).to(device, copy=True)
    _routes[handle.data_ptr()] = route
    weakref.finalize(handle.untyped_storage(), _routes.pop, handle.data_ptr()).atexit = False
    # What torch._dynamo.mark_static_address sets, without the seconds that importing it takes.
    # The compiler's own CUDA graphs would otherwise pass the operator a copy.
    vars(handle)["_dynamo_static_input_type"] = "unguarded"
    return handle


def redirect(handle: Tensor, route: Route) -> None:
    _routes[handle.data_ptr()] = route


def _route(handle: Tensor, field: str) -> Route:
    route = _routes.get(handle.data_ptr())
    if route is None:
        raise invalid(f"{field} is not a weight's handle; a copy of one, or one moved, is not")
    return route


def _gemm(x: Tensor, weight: Tensor, *operands: Tensor | None, **options: Any) -> Tensor:
    return _route(weight, "weight").gemm(x, *operands, **options)


def _ffn(x: Tensor, gate_up: Tensor, down: Tensor, *routing: Tensor | None, **options: Any) -> Any:
    return _route(gate_up, "gate_up").ffn(_route(down, "down"), x, *routing, **options)


def _no_gradient(*_: Tensor) -> Tensor:
    raise RuntimeError("blockgemm is for inference and has no gradient")


def output_type(x: Tensor, out_dtype: torch.dtype | None, quantized: bool) -> torch.dtype:
    if out_dtype is not None:
        return out_dtype
    if quantized:
        return torch.bfloat16
    return torch.float32 if x.dtype is torch.float64 else x.dtype


def _fake_gemm(x: Tensor, weight: Tensor, *_: Any, **options: Any) -> Tensor:
    dtype = output_type(x, options.get("out_dtype"), options.get("x_format") is not None)
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def _fake_ffn(x: Tensor, _: Tensor, down: Tensor, *routing: Any, **options: Any) -> Tensor:
    return _fake_gemm(x, down, **options)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*(x if x is not None and x.requires_grad else None for x in inputs))


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Fails when it is run, not when it is traced: a forward pass must compile with grad on."""
    refuse = torch.ops.blockgemm.no_gradient
    return tuple(None if x is None else refuse(gradient, x) for x in ctx.saved_tensors)


# torch.library.custom_op would do, but its checks double the cost of a call.
for _name, _real, _fake in (
    ("gemm", _gemm, _fake_gemm),
    ("ffn", _ffn, _fake_ffn),
    ("no_gradient", _no_gradient, lambda _, x: torch.empty_like(x)),
):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"blockgemm::{_name}", _fake, lib=_LIBRARY)
for _name in ("gemm", "ffn"):
    torch.library.register_autograd(
        f"blockgemm::{_name}", _backward, setup_context=_keep_inputs, lib=_LIBRARY
    )

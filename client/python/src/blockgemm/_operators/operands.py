"""The operators' tensors, checked and made plain without a look at their values."""

import torch
from torch import Tensor

from blockgemm._errors import invalid
from blockgemm._options import Activation, ScaleLike, _parse_activation
from blockgemm._quantized import Quantized
from blockgemm._results import WeightInfo


def plain(tensor: Tensor) -> Tensor:
    """Row-major, and in no type wider than float32."""
    if tensor.dtype is torch.float64:
        tensor = tensor.float()
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.resolve_neg().contiguous()


def rows_of(x: Tensor, columns: int) -> tuple[list[int], int]:
    """The leading axes of X, and their product."""
    rows = list(x.shape)
    if not rows or rows.pop() != columns:
        raise invalid(f"x has shape {list(x.shape)}; this weight needs [..., {columns}]")
    return rows, x.numel() // columns


def plain_routing(
    rows: list[int], m: int, ids: Tensor | None, weights: Tensor | None, experts: int
) -> tuple[Tensor, Tensor]:
    """As int32 and float32."""
    if ids is None or weights is None:
        raise invalid("expert_ids and expert_weights go together")
    shape = ids.shape
    if not shape or not shape[-1] or list(shape[:-1]) not in (rows, [m]):
        legal = ", ".join([*map(str, rows), "top_k"])
        raise invalid(f"expert_ids has shape {list(shape)}; it must be [{legal}]")
    if weights.shape != shape:
        raise invalid(f"expert_weights has shape {list(weights.shape)}; it must be {list(shape)}")
    if ids.dtype is not torch.int32:
        if ids.is_floating_point() or ids.dtype is torch.bool:
            raise invalid(f"the type of expert_ids is {ids.dtype}; it must be an integer type")
        # Cut to 32 bits, a huge id could pass for an expert's.
        ids = (ids.clamp(-2, experts) if ids.dtype is torch.int64 else ids).int()
    return ids, weights.float()


def quantized_x(
    x: Tensor, scales: Tensor | None, x_format: str, scale: ScaleLike | None, weight: WeightInfo
) -> Quantized:
    """An operator's quantized X, with its leading axes flattened."""
    described = _parse_activation(x_format)
    if described != Activation(described.format, element=described.element):
        raise invalid(f"x_format is {x_format!r}; it must be a format, or fp8_tensor:e5m2")
    if scales is not None:
        check_scale_rows(x, scales)
    if x.ndim == 0:
        raise invalid("x is a scalar; it must have rows")
    codes = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return Quantized(
        codes,
        None if scales is None else scales.reshape(-1),
        format=described.format or weight.format,
        shape=(len(codes), weight.k),
        element=described.element,
        global_scale=scale,
    )


def check_scale_rows(x: Tensor, scales: Tensor) -> None:
    """Transposed scales have the right number of bytes, so nothing else would tell."""
    if scales.ndim > 1 and x.shape[:-1] not in (scales.shape[:-1], scales.shape):
        legal = ", ".join([*map(str, x.shape[:-1]), "blocks"])
        raise invalid(f"x_scales has shape {list(scales.shape)}; it must be [{legal}]")

"""Quantizes X under a calibrated FP8 scale in torch, so that the compiler can fuse it.

It then costs nothing beside the norm or the gating that makes X, and X is half as large.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import RowParallelLinear

from blockgemm._operators.attach import Attached
from blockgemm._operators.ops import make_handle
from blockgemm._options import Multiplier

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max


class _ScaledRoute:
    """Supplies the scale in each call. As a constant of the graph it would keep layers from sharing
    one, and outlive its checkpoint in vLLM's cache."""

    def __init__(self, weight: Attached, scale: float) -> None:
        self._weight, self._scale = weight, scale

    def gemm(self, x: Tensor, *operands: Any, **options: Any) -> Tensor:
        options["input_scale"] = self._scale
        y: Tensor = torch.ops.blockgemm.gemm(x, self._weight.handle, *operands, **options)
        return y

    def ffn(self, down: Any, x: Tensor, *routing: Any, **options: Any) -> Tensor:
        raise AssertionError("only linear layers take codes")


def install(layer: Any, weight: Attached) -> bool:
    """Whether the layer suits `multiply`, for which it then has its buffers."""
    q = weight.info.activation
    is_static = (q.format, q.element) == ("fp8_tensor", "e4m3") and q.scale_source == "given"
    # Attention is opaque to the compiler, which would add a launch after it.
    follows_attention = isinstance(layer, RowParallelLinear) and "att" in layer.prefix
    if follows_attention or not (is_static and isinstance(q.input_scale, Multiplier)):
        return False
    (scale,) = q.input_scale.values
    handle = make_handle(_ScaledRoute(weight, scale), weight.info.n, weight.device)
    inverse = 1 / torch.tensor([scale], dtype=torch.float32, device=weight.device)
    layer.register_buffer("blockgemm_scaled_weight", handle, persistent=False)
    layer.register_buffer("blockgemm_inverse_scale", inverse, persistent=False)
    return True


def multiply(layer: Any, x: Tensor) -> Tensor:
    wide = x.float()
    clamped = (wide * layer.blockgemm_inverse_scale).clamp(-_LARGEST, _LARGEST)
    codes = torch.where(wide.isfinite(), clamped, torch.nan).to(_FP8)  # Infinity spoils its row.
    y: Tensor = torch.ops.blockgemm.gemm(
        codes, layer.blockgemm_scaled_weight, x_format="fp8_tensor", out_dtype=x.dtype
    )
    return y

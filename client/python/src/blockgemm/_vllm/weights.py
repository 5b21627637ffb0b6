"""From a layer's parameters, as vLLM has loaded them and before it repacks them, to an upload."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blockgemm._errors import Error, invalid
from blockgemm._options import Divisor, Multiplier
from blockgemm._results import WeightInfo
from blockgemm._upload import Uploads
from blockgemm._vllm.int4 import Int4
from blockgemm._vllm.settings import Settings

_FP8_BLOCK = 128
_FP4_FORMATS = ("mxfp4", "nvfp4")
# The scales of FP4 activations are among them, and go unused: X stays in bf16.
_ROLES = frozenset({
    "weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2",
    "weight_global_scale", "input_scale", "input_scale_2", "input_global_scale", "bias",
})  # fmt: skip
_INT4_ROLES = frozenset(
    {"qweight", "scales", "qzeros", "weight_zero_point", "weight_shape", "w_zp"}
)


def check_whole_blocks(name: str, k: int, block: int) -> None:
    """vLLM cuts codes and scales apart, and would give such a rank the scales of other blocks."""
    if k % block:
        raise invalid(
            f"this rank's {k} columns of {name} end inside a block of {block}; choose another "
            "--tensor-parallel-size, or for experts --enable-expert-parallel"
        )


@dataclasses.dataclass
class Weight:
    """A matrix, or a stack of them.

    Attributes:
        tensors: By role. On the meta device if the server has the weight already.
        k: In values.
        parts: The row counts of the checkpoint's matrices that vLLM has fused.
        weight_only: vLLM would not quantize X for it.
        int4: How its codes are packed, if they are integers.
    """

    name: str
    tensors: dict[str, Tensor]
    k: int
    parts: list[int]
    weight_only: bool
    int4: Int4 | None

    def __post_init__(self) -> None:
        if unknown := self.tensors.keys() - _ROLES - (_INT4_ROLES if self.int4 else set()):
            raise self._unsupported(f"it has {', '.join(sorted(unknown))}")
        self._data = self._get("weight_packed", "weight", "qweight")
        shape: tuple[int, ...] = self.int4.shape(self._data) if self.int4 else self._data.shape
        *self._stack, self._n, columns = shape
        values = columns * (2 if self._data.dtype == torch.uint8 else 1)
        if (self._n, values) != (sum(self.parts), self.k):
            raise self._unsupported(f"its {self._data.dtype} codes are {list(self._data.shape)}")
        if self.int4 and self.int4.group_size > 0:
            check_whole_blocks(self.name, self.k, self.int4.group_size)
        if self._data.itemsize > 1 and not self._data.is_meta and self._data[..., 0].isnan().any():
            raise invalid(f"the checkpoint lacks some or all of {self.name}, or has NaN in it")

    def fits(self, info: WeightInfo) -> bool:
        own = math.prod(self._stack), self._n, self.k, "bias" in self.tensors
        return (info.l, info.n, info.k, info.has_bias) == own

    def release(self) -> None:
        """Frees the values, and keeps the shapes."""
        self.tensors = {role: tensor.to("meta") for role, tensor in self.tensors.items()}
        self._data = self._data.to("meta")

    def upload(self, client: Uploads, name: str, settings: Settings) -> WeightInfo:
        send: Callable[..., WeightInfo]
        data = self._data
        if settings.format:
            send, options = client.upload, self._dense(settings)
        elif self.int4:
            send, options = client.upload_quantized, self.int4.options(self.tensors, self.k)
            data, options["activation"] = self.int4.codes(data), settings.activation
        else:
            send, options = client.upload_quantized, self._quantized(settings.activation)
        try:
            return send(name, data, bias=self.tensors.get("bias"), **options)
        except Error as error:
            raise Error(error.code, f"{self.name}: {error.message}") from None

    def _dense(self, settings: Settings) -> dict[str, Any]:
        format, activation = settings.format, settings.activation
        # By default fp8_tensor would take one scale from the tokens of all requests in a step.
        weight_only = format in (*_FP4_FORMATS, "fp8_tensor")
        has_segments = format in ("nvfp4", "fp8_tensor") and not self._stack
        return {
            "format": format,
            "activation": activation or ("none" if weight_only else None),
            "segment_rows": self.parts if has_segments else None,
            "group_size": settings.group_size,
            "zero_points": settings.zero_points,
        }

    def _quantized(self, activation: str | None) -> dict[str, Any]:
        scales = self._get("weight_scale", "weight_scale_inv")
        by_32 = scales.itemsize == 1 and scales.shape == (*self._stack, self._n, -(-self.k // 32))
        if self._data.dtype == torch.uint8 and scales.dtype == torch.float8_e4m3fn:
            kind = Divisor if "weight_global_scale" in self.tensors else Multiplier
            each = self._get("weight_global_scale", "weight_scale_2")
            options = {"format": "nvfp4", "scales": scales, **self._global_scales(each, kind)}
        elif self._data.dtype == torch.uint8 and by_32:
            options = {"format": "mxfp4", "scales": scales}
        elif self._data.dtype == torch.float8_e4m3fn and by_32:
            options = {"format": "mxfp8", "scales": scales}
        elif self._data.dtype == torch.float8_e4m3fn:
            weight_only = activation == "none" or (self.weight_only and not activation)
            static = "input_scale" in self.tensors and not activation and not weight_only
            per_token = not (static or weight_only or (activation or "").startswith("fp8_tensor"))
            return self._fp8(scales, per_token) | {
                "activation": "none" if weight_only else activation,
                # vLLM too takes the largest among fused matrices, and among experts.
                "input_scale": self.tensors["input_scale"].max().item() if static else None,
            }
        else:
            raise self._unsupported(f"its codes are {self._data.dtype} with {scales.dtype} scales")
        # Hopper has no units for these, so vLLM keeps X in 16 bits.
        return options | {"activation": activation or "none"}

    def _fp8(self, scales: Tensor, per_token: bool) -> dict[str, Any]:
        scales = (scales.view(torch.float8_e8m0fnu) if scales.itemsize == 1 else scales).float()
        rows = (*self._stack, self._n)
        if scales.shape in (rows, (*rows, 1)):
            return {"format": "fp8_channel", "scales": scales.reshape(*rows, 1)}
        if scales.ndim < self._data.ndim and not per_token:
            return {"format": "fp8_tensor", **self._global_scales(scales, Multiplier)}
        if scales.ndim < self._data.ndim:  # A scale for each token goes with one for each row.
            each, parts = self._by_part(scales)
            by_row = each.repeat_interleave(torch.tensor(parts, device="cpu"), dim=1)
            return {"format": "fp8_channel", "scales": by_row.reshape(*rows, 1)}
        blocks = (*self._stack, -(-self._n // _FP8_BLOCK), -(-self.k // _FP8_BLOCK))
        if scales.squeeze().shape != tuple(count for count in blocks if count != 1):
            raise self._unsupported(f"its scales are {list(scales.shape)}, not {list(blocks)}")
        if any(part % _FP8_BLOCK for part in self.parts[:-1]):
            raise self._unsupported(f"its fused parts of {self.parts} rows end inside a block")
        return {"format": "fp8_block", "scales": scales.reshape(blocks)}

    def _global_scales(self, scales: Tensor, kind: type[Multiplier | Divisor]) -> dict[str, Any]:
        each, parts = self._by_part(scales)
        return {"global_scale": kind(each), "segment_rows": parts if len(parts) > 1 else None}

    def _by_part(self, scales: Tensor) -> tuple[Tensor, list[int]]:
        """[L, parts] and the parts' rows. Parts keep their own scales; vLLM would requantize."""
        each = scales.reshape(math.prod(self._stack), -1)
        if (each == each[:, :1]).all():
            return each[:, :1], [self._n]
        if each.shape[1] != len(self.parts):
            raise self._unsupported(f"it has {each.shape[1]} scales for rows of {self.parts}")
        return each, self.parts

    def _get(self, *roles: str) -> Tensor:
        for role in roles:
            if role in self.tensors:
                return self.tensors[role]
        raise self._unsupported(f"it has no {' or '.join(roles)}")

    def _unsupported(self, fault: str) -> Error:
        return invalid(
            f"cannot serve {self.name}, since {fault}; blockgemm.exclude leaves a layer to vLLM"
        )

"""INT4 parameters as vLLM keeps them, eight codes to a word, in each producer's own order."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

_CODES_IN_WORD = 8
_SHIFTS = (0, 4, 8, 12, 16, 20, 24, 28)
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_GROUP_SIZES = (128, 64, 32)


@dataclasses.dataclass(frozen=True)
class Int4:
    """`producer` is "CompressedTensors", "AutoGPTQ" or "AutoAWQ". A `group_size` of -1 is a row."""

    producer: str
    bits: int
    group_size: int
    has_zero_points: bool

    @classmethod
    def of(cls, scheme: Any) -> Self | None:
        kind = type(scheme).__name__
        if kind in ("CompressedTensorsWNA16", "CompressedTensorsWNA16MoEMethod"):
            return cls(
                "CompressedTensors", scheme.num_bits, scheme.group_size, not scheme.symmetric
            )
        config: Any = getattr(scheme, "quant_config", None)
        if kind in ("AutoGPTQLinearMethod", "AutoGPTQMoEMethod"):
            return cls("AutoGPTQ", config.weight_bits, config.group_size, not config.is_sym)
        if kind in ("AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod", "AutoAWQMoEMethod"):
            return cls("AutoAWQ", config.weight_bits, config.group_size, config.zero_point)
        return None

    @property
    def is_served(self) -> bool:
        """vLLM does not record which of GPTQ's two conventions zero points follow."""
        return self.bits == 4 and not (self.producer == "AutoGPTQ" and self.has_zero_points)

    def shape(self, codes: Tensor) -> tuple[int, ...]:
        """[..., N, K], in values."""
        *stack, rows, columns = self._n_first(codes).shape
        if self.producer == "AutoAWQ":
            return (*stack, rows * _CODES_IN_WORD, columns)
        return (*stack, rows, columns * _CODES_IN_WORD)

    def codes(self, words: Tensor) -> Tensor:
        """Bytes, with even k in the low nibble."""
        words = self._n_first(words)
        if self.producer != "AutoAWQ":
            return words.contiguous().view(torch.uint8)
        if words.ndim == 3:
            return torch.stack([self.codes(matrix.mT) for matrix in words])
        codes = self._unpack_rows(words)
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def options(self, tensors: dict[str, Tensor], k: int) -> dict[str, Any]:
        """The other arguments of `upload_quantized`."""
        own = self.producer == "CompressedTensors"
        groups = {"scales": self._n_first(tensors["weight_scale" if own else "scales"])}
        if self.has_zero_points:
            words = self._n_first(tensors["weight_zero_point" if own else "qzeros"])
            groups["zero_points"] = self._unpack_rows(words)[..., : groups["scales"].shape[-2], :]
        size = self.group_size
        if size in (-1, k):
            return {"format": "int4", "group_size": -1, **groups}
        # Repeating a scale loses nothing, so any multiple of the server's sizes will do.
        served = next((each for each in _GROUP_SIZES if size % each == 0), size)
        groups = {key: each.repeat_interleave(size // served, -1) for key, each in groups.items()}
        return {"format": "int4", "group_size": served, **groups}

    def _n_first(self, tensor: Tensor) -> Tensor:
        return tensor if self.producer == "CompressedTensors" else tensor.mT

    def _unpack_rows(self, words: Tensor) -> Tensor:
        shifts = _AWQ_SHIFTS if self.producer == "AutoAWQ" else _SHIFTS
        rows = [(words >> shift & 0xF).to(torch.uint8) for shift in shifts]
        return torch.stack(rows, dim=-2).flatten(-3, -2)

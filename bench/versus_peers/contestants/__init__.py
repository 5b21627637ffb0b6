"""The libraries that are timed. Each takes bf16 X and gives bf16 Y, so all their steps count."""

import dataclasses
import functools
import importlib
from collections.abc import Callable

from cases import Layer, Line, Product, Weight
from torch import Tensor

Call = Callable[..., Tensor]  # Of X, and in a layer of its routing too.
# From a case and its weights to a function that makes one more copy of them, with its call.
Loader = Callable[[Product | Layer, tuple[Weight, ...]], Callable[[], Call]]

_FORMATS = ("mxfp4", "nvfp4", "int4", "fp8_block", "fp8_tensor")
_ROUNDS_X = ("mxfp4", "fp8_block", "fp8_tensor")


@dataclasses.dataclass(frozen=True)
class Contestant:
    """`entry` is a module of this package, and a function of it that is a Loader."""

    name: str
    entry: str
    kind: type
    formats: tuple[str, ...]
    x: str
    options: dict[str, object] = dataclasses.field(default_factory=dict)
    rows: range = range(1 << 30)

    @property
    def is_ours(self) -> bool:
        return self.entry.startswith("ours.")

    def takes(self, line: Line) -> bool:
        """A peer may keep X wider than the line asks, and we may not."""
        fits_x = self.x == line.x or (self.x == "bf16" and not self.is_ours)
        is_kind = isinstance(line.case, self.kind) and line.case.format in self.formats
        return fits_x and is_kind and line.m in self.rows

    def loader(self) -> Loader:
        module, function = self.entry.split(".")
        own = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        return functools.partial(own, **self.options)


_FP8_X: dict[str, object] = {"rounds_x": True}
_GROUPED: dict[str, object] = {"grouped": True}
_MANY = range(1024, 1 << 30)
CONTESTANTS = (
    Contestant("blockgemm", "ours.load", object, _FORMATS, "bf16"),
    Contestant("blockgemm_fp8", "ours.load", object, _ROUNDS_X, "fp8", _FP8_X),
    Contestant("humming", "humming.product", Product, _FORMATS[:3], "bf16"),
    Contestant("humming_fp8", "humming.product", Product, _ROUNDS_X, "fp8", _FP8_X),
    Contestant("marlin", "vllm.marlin", Product, ("int4",), "bf16"),
    Contestant("cutlass", "vllm.cutlass", Product, _ROUNDS_X[1:], "fp8"),
    Contestant("cublaslt", "vllm.cublaslt", Product, ("fp8_tensor",), "fp8"),
    Contestant("deepgemm", "deepgemm.product", Product, ("fp8_block",), "fp8"),
    Contestant("humming_indexed", "humming.layer", Layer, ("mxfp4",), "bf16"),
    Contestant("humming_indexed_fp8", "humming.layer", Layer, _ROUNDS_X, "fp8", _FP8_X),
    Contestant("humming_grouped", "humming.layer", Layer, ("mxfp4",), "bf16", _GROUPED, _MANY),
    Contestant(
        "humming_grouped_fp8", "humming.layer", Layer, _ROUNDS_X, "fp8", _GROUPED | _FP8_X, _MANY
    ),
    Contestant("vllm_triton", "vllm.triton_layer", Layer, ("fp8_block",), "fp8"),
    Contestant("deepgemm_mega", "deepgemm.layer", Layer, ("fp8_block",), "fp8"),
)

"""What is timed: products and expert layers, with their operands and their right answers."""

import csv
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
INPUT_SCALE = 6 / 448  # Of X in fp8_tensor, where it is static.
TOKENS = (1, 16, 128, 256, 1024, 4096)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
# The rows and the columns under one scale.
_BLOCKS = {"mxfp4": (1, 32), "nvfp4": (1, 16), "int4": (1, 128), "fp8_block": (128, 128)}
_SUPPORTED = {
    "format": (*_BLOCKS, "fp8_tensor"),
    "gating": ("silu", "clamped_swiglu"),
    "scale_groups": ("128",),
    "shares": ("1",),
    "uneven": ("0",),
}


@dataclasses.dataclass(frozen=True)
class Weight:
    """Row-major, with an axis of experts in a layer. 4-bit codes are two to a byte."""

    format: str
    codes: Tensor
    scales: Tensor | None
    global_scale: float | None = None

    @classmethod
    def random(cls, format: str, *shape: int) -> Self:
        """Roughly normal values whose rows have length 1, the same in every process."""
        *stack, n, k = shape
        torch.manual_seed(n + k)
        codes = torch.stack([_normal_codes(format, n, k) for _ in range(stack[0] if stack else 1)])
        codes = codes if stack else codes[0]
        if format == "fp8_tensor":
            return cls(format, codes, None, k**-0.5 / 64)
        rows, columns = _BLOCKS[format]
        spread = 2 ** torch.rand(*stack, -(-n // rows), k // columns, device="cuda")
        if format == "nvfp4":
            return cls(format, codes, (spread * 128).to(FP8), k**-0.5 / 400)
        if format == "fp8_block":
            return cls(format, codes, spread * k**-0.5 / 96)
        scales = spread * k**-0.5 / 3
        if format == "int4":
            return cls(format, codes, scales.bfloat16())
        return cls(format, codes, (scales.log2().round() + 127).byte().view(torch.float8_e8m0fnu))

    @property
    def n(self) -> int:
        return int(self.codes.shape[-2])

    @property
    def k(self) -> int:
        return int(self.codes.shape[-1]) * (1 if self.codes.dtype == FP8 else 2)

    def values(self, *expert: int) -> Tensor:
        codes = self.codes[expert]
        if codes.dtype == FP8:
            values = codes.float()
        else:
            nibbles = torch.stack([codes & 0xF, codes >> 4], -1).flatten(-2).int()
            is_int4 = self.format == "int4"
            values = nibbles - 8.0 if is_int4 else torch.tensor(_E2M1, device="cuda")[nibbles]
        if self.scales is not None:
            rows, columns = _BLOCKS[self.format]
            scales = self.scales[expert].float().repeat_interleave(rows, 0)[: self.n]
            values *= scales.repeat_interleave(columns, 1)
        return values * (self.global_scale or 1)


def _normal_codes(format: str, n: int, k: int) -> Tensor:
    values = torch.randn(n, k, device="cuda")
    if format.startswith("fp8"):
        return (values * 64).clamp(-448, 448).to(FP8)
    if format == "int4":
        nibbles = (values * 2.5 + 8).round().clamp(0, 15).byte()
    else:
        grid = torch.tensor(_E2M1[:8], device="cuda")
        steps = torch.bucketize(values.abs() * 2, (grid[1:] + grid[:-1]) / 2, out_int32=True)
        nibbles = (steps + 8 * (values < 0)).byte()
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


@dataclasses.dataclass(frozen=True)
class Product:
    format: str
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.n}x{self.k}"

    def weights(self) -> tuple[Weight, ...]:
        return (Weight.random(self.format, self.n, self.k),)

    def inputs(self, m: int, calls: int) -> list[tuple[Tensor, ...]]:
        return [(_tokens(m, self.k),)] * calls

    def answer(self, weights: tuple[Weight, ...], x: Tensor, *_: Tensor) -> Tensor:
        return x.float() @ weights[0].values().T


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    format: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    is_clamped: bool  # gpt-oss's gating, on interleaved rows. Otherwise it is SiLU, on halves.

    def weights(self) -> tuple[Weight, ...]:
        shapes = (2 * self.inner, self.hidden), (self.hidden, self.inner)
        return tuple(Weight.random(self.format, self.experts, *shape) for shape in shapes)

    def inputs(self, m: int, calls: int) -> list[tuple[Tensor, ...]]:
        """X, and for each call a uniform routing of its own."""
        x = _tokens(m, self.hidden)
        scores, ids = torch.rand(calls, m, self.experts, device="cuda").topk(self.top_k)
        return [(x, *routing) for routing in zip(ids.int(), scores.softmax(-1), strict=True)]

    def answer(self, weights: tuple[Weight, ...], x: Tensor, *routing: Tensor) -> Tensor:
        ids, shares = routing
        y = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().tolist():
            both = x.float() @ weights[0].values(expert).T
            if self.is_clamped:
                gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
                gated = gate * (1.702 * gate).sigmoid() * (up + 1)
            else:
                gate, up = both.chunk(2, -1)
                gated = gate * gate.sigmoid() * up
            share = (shares * (ids == expert)).sum(-1, keepdim=True)
            y += share * (gated @ weights[1].values(expert).T)
        return y


def _tokens(m: int, k: int) -> Tensor:
    torch.manual_seed(m)
    return torch.randn(m, k, device="cuda").clamp(-6, 6).bfloat16()


@dataclasses.dataclass(frozen=True)
class Line:
    """One figure of the report. `x` is the narrowest type that X may be rounded to."""

    case: Product | Layer
    m: int
    x: str
    group: str


def _check_supported(path: Path, row: dict[str, str]) -> None:
    """The other benchmarks' files can ask for more, which must not be timed as something else."""
    for column, allowed in _SUPPORTED.items():
        if (value := row.get(column)) and value not in allowed:
            raise SystemExit(f"{path}: {column} is {value!r}, which is not timed beside the peers")


def read_lines(path: Path) -> Iterator[Line]:
    """From a file of layers or of shapes. A stack counts as one tall matrix, as peers have none."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            _check_supported(path, row)
            format = row["format"]
            is_wide = row.get("activation") == "none" or format in ("int4", "nvfp4")
            x = "bf16" if is_wide else "fp8"
            if "experts" in row:
                experts, top_k, hidden, inner = (
                    int(row[key]) for key in ("experts", "top_k", "hidden", "inner")
                )
                layer = Layer(
                    row["layer"],
                    format,
                    experts,
                    top_k,
                    hidden,
                    inner,
                    row["gating"] == "clamped_swiglu",
                )
                yield from (Line(layer, m, x, f"layers, {m} tokens") for m in TOKENS)
            else:
                product = Product(format, int(row["n"]) * int(row["l"]), int(row["k"]))
                yield Line(product, int(row["m"]), x, f"{format}, {row.get('group', path.stem)}")

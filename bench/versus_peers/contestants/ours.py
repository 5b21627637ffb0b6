"""blockgemm as an engine calls it: on weights mapped from the server in BLOCKGEMM_SERVER."""

import functools
import os
import secrets
import weakref
from collections.abc import Callable

import torch
from cases import INPUT_SCALE, Layer, Product, Weight
from torch import Tensor

import blockgemm
from blockgemm.torch import handle
from contestants import Call


@functools.cache
def _client() -> blockgemm.Client:
    return blockgemm.Client(os.environ["BLOCKGEMM_SERVER"])


def _mapped(weight: Weight, rounds_x: bool) -> Tensor:
    name, format = f"peers/{secrets.token_hex(8)}", weight.format
    _client().upload_quantized(
        name,
        weight.codes,
        weight.scales,
        format=format,
        global_scale=weight.global_scale,
        activation=("mxfp8" if format == "mxfp4" else None) if rounds_x else "none",
        input_scale=INPUT_SCALE if rounds_x and format == "fp8_tensor" else None,
    )
    mapped = handle(_client(), name, device="cuda", placement="mapped")
    weakref.finalize(mapped, _client().delete, name).atexit = False
    return mapped


def load(
    case: Product | Layer, weights: tuple[Weight, ...], rounds_x: bool = False
) -> Callable[[], Call]:
    # As in the peers, each expert's output is rounded to bf16.
    options: dict[str, object] = {"round_expert_outputs": True}
    if isinstance(case, Layer) and case.is_clamped:
        options |= {"gating": "clamped_swiglu", "gate_layout": "interleaved"}

    def copy() -> Call:
        handles = [_mapped(weight, rounds_x) for weight in weights]
        if isinstance(case, Product):
            return lambda x: torch.ops.blockgemm.gemm(x, *handles)
        return lambda x, *routing: torch.ops.blockgemm.ffn(x, *handles, *routing, **options)

    return copy

"""The DeepGEMM that comes with vLLM, with programmatic dependent launch turned on."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from cases import TOKENS, Layer, Product, Weight
from torch import Tensor
from vllm.model_executor.layers.fused_moe.prepare_megamoe import prepare_megamoe_inputs
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym
from vllm.third_party import deep_gemm

from contestants import Call
from contestants.vllm import fp8_product


def product(case: Product, weights: tuple[Weight]) -> Callable[[], Call]:
    deep_gemm.set_pdl(True)

    def multiply(x: Tensor, codes: Tensor, x_scales: Tensor, scales: Tensor) -> Tensor:
        y = x.new_empty(len(x), case.n, dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt((x, x_scales), (codes.T, scales.T), y)
        return y

    return fp8_product(*weights, multiply, pads_scales=True)


def layer(case: Layer, weights: tuple[Weight, Weight]) -> Callable[[], Call]:
    """Its one-launch layer, for a group of a single rank."""
    deep_gemm.set_pdl(True)
    group = SimpleNamespace(rank=lambda: 0, size=lambda: 1, barrier=lambda: None)
    sizes = case.experts, max(TOKENS), case.top_k, case.hidden, case.inner
    inbox = deep_gemm.get_symm_buffer_for_mega_moe(group, *sizes, mma_type="fp8xfp8")

    def copy() -> Call:
        own = deep_gemm.transform_weights_for_mega_moe(
            *((weight.codes.clone(), weight.scales) for weight in weights)
        )

        def call(x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
            places = (
                each[: len(x)] for each in (inbox.x, inbox.x_sf, inbox.topk_idx, inbox.topk_weights)
            )
            prepare_megamoe_inputs(x, shares, ids, *places, hidden_quant=kFp8Dynamic128Sym)
            y = torch.empty_like(x)
            deep_gemm.fp8_fp4_mega_moe(y, *own, inbox)
            return y

        return call

    return copy

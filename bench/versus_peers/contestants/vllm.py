"""vLLM's own kernels, and cuBLASLt behind vLLM's quantizer."""

import inspect
from collections.abc import Callable

import torch
from cases import INPUT_SCALE, Layer, Product, Weight
from torch import Tensor
from vllm import _custom_ops as ops

from contestants import Call


def marlin(case: Product, weights: tuple[Weight]) -> Callable[[], Call]:
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales
    from vllm.scalar_type import scalar_types

    (weight,), n, k = weights, case.n, case.k
    assert weight.scales is not None
    codes = ops.gptq_marlin_repack(weight.codes.view(torch.int32).T.contiguous(), k, n, 4)
    scales = marlin_permute_scales(weight.scales.T.contiguous(), k, n, 128)
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    locks = torch.zeros(4 * multiprocessors, dtype=torch.int32, device="cuda")

    # A global scale and zero points; and in vLLM 0.33, before them, scales of X.
    unused = [None] * (2 + ("a_scales" in inspect.signature(ops.marlin_gemm).parameters))

    def copy() -> Call:
        own = codes.clone(), None, scales.clone(), *unused, locks, scalar_types.uint4b8
        return lambda x: ops.marlin_gemm(x, None, *own, len(x), n, k, use_fp32_reduce=True)

    return copy


def fp8_product(
    weight: Weight, multiply: Callable[..., Tensor], pads_scales: bool = False
) -> Callable[[], Call]:
    """`multiply` takes the codes of X and of the weight, as [K, N], and then their scales."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    input_scale = torch.tensor(INPUT_SCALE, device="cuda")

    def quantize(x: Tensor) -> tuple[Tensor, ...]:
        if weight.scales is None:
            return tuple(ops.scaled_fp8_quant(x, input_scale))
        layout = {"column_major_scales": True, "tma_aligned_scales": pads_scales}
        return tuple(per_token_group_quant_fp8(x, 128, use_ue8m0=False, **layout))

    def copy() -> Call:
        codes = weight.codes.clone().T
        if weight.scales is None:
            scales = torch.tensor(weight.global_scale, device="cuda")
        else:
            scales = weight.scales.clone().T

        def call(x: Tensor) -> Tensor:
            x_codes, x_scales = quantize(x)
            return multiply(x_codes, codes, x_scales, scales)

        return call

    return copy


def cutlass(_: Product, weights: tuple[Weight]) -> Callable[[], Call]:
    return fp8_product(*weights, lambda *both: ops.cutlass_scaled_mm(*both, torch.bfloat16))


def cublaslt(_: Product, weights: tuple[Weight]) -> Callable[[], Call]:
    return fp8_product(*weights, lambda *both: torch._scaled_mm(*both, out_dtype=torch.bfloat16))


def triton_layer(_: Layer, weights: tuple[Weight, Weight]) -> Callable[[], Call]:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config = fp8_w8a8_moe_quant_config(*(w.scales for w in weights), block_shape=[128, 128])

    def copy() -> Call:
        codes = [weight.codes.clone() for weight in weights]
        return lambda x, ids, shares: fused_experts(x, *codes, shares, ids, quant_config=config)

    return copy

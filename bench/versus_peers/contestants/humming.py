"""Humming, with vLLM's padding and routing, and with programmatic dependent launch for few rows."""

import copy
import json
from collections.abc import Callable
from typing import Any, Self

import torch
from cases import INPUT_SCALE, Layer, Product, Weight
from humming import forward, ops, schema, transform, tune
from torch import Tensor
from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as permuting
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

from contestants import Call

_FEW_ROWS = 400
_TENSORS = ("weight", "weight_scale", "weight_scale_2")
_FP8 = {"b_dtype": "float8e4m3", "bs_dtype": "float32"}
_FP4 = {"b_dtype": "float4e2m1"}
_WEIGHTS: dict[str, dict[str, Any]] = {
    "mxfp4": {**_FP4, "bs_dtype": "float8e8m0", "weight_scale_group_size": 32},
    "nvfp4": {
        **_FP4,
        "bs_dtype": "float8e4m3",
        "weight_scale_group_size": 16,
        "weight_scale_2_type": "tensor",
    },
    "int4": {"b_dtype": "uint4", "bs_dtype": "bfloat16", "weight_scale_group_size": 128},
    "fp8_block": {**_FP8, "weight_scale_group_size": 128, "weight_scale_group_size_n": 128},
    "fp8_tensor": {**_FP8, "weight_scale_type": "tensor"},
}
_FP8_INPUTS: dict[str, dict[str, Any]] = {
    "mxfp4": {},
    "fp8_block": {"input_scale_group_size": 128},
    "fp8_tensor": {"input_quant_mode": "static_tensor"},
}
_SILU = "binary_split", "__fdividef(a, 1.f + __expf(-a)) * b"
_CLAMPED = (
    "binary_interleaved",
    "__fdividef(fminf(a, 7.f), 1.f + __expf(-1.702f * fminf(a, 7.f)))"
    " * (fminf(fmaxf(b, -7.f), 7.f) + 1.f)",
)


class _Packed:
    """A weight, for one of Humming's kinds of product."""

    def __init__(self, weight: Weight, rounds_x: bool, kind: str) -> None:
        tensors = {"weight": weight.codes.view(torch.int32)}
        scales = [weight.scales] if weight.scales is not None else []
        if weight.global_scale is not None:
            scales.append(torch.tensor([weight.global_scale], device="cuda"))
        tensors |= zip(_TENSORS[1:], scales, strict=False)
        inputs = (
            {"a_dtype": "float8e4m3", **_FP8_INPUTS[weight.format]}
            if rounds_x
            else {"a_dtype": "bfloat16"}
        )
        self._config, packed = transform.prepare_and_transform_humming_tensors(
            tensors,
            weight.n,
            weight.k,
            schema.HummingWeightSchema(**_WEIGHTS[weight.format]),
            schema.HummingInputSchema(**inputs),
            num_experts=None if kind == "dense" else len(weight.codes),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=torch.bfloat16,
            device=weight.codes.device,
        )
        self._tensors = {key: packed[key] for key in _TENSORS if packed.get(key) is not None}
        self._kind, self._n = kind, weight.n
        self._locks = torch.zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32, device="cuda")
        is_static = weight.format == "fp8_tensor"
        self._input_scale = torch.tensor([INPUT_SCALE], device="cuda") if is_static else None

    def clone(self) -> Self:
        other = copy.copy(self)
        other._tensors = {key: tensor.clone() for key, tensor in self._tensors.items()}
        return other

    def schedule(self, rows: int) -> dict[str, Any]:
        chosen = tune.get_heuristics_config(self._config, shape_m=rows, gemm_type=self._kind)
        return {**chosen, "use_pdl": rows <= _FEW_ROWS}

    def multiply(self, x: Tensor, rows: int, preparation: dict[str, Any], **routing: Any) -> Tensor:
        """`preparation` is what its kernel for X is to do besides quantizing."""
        schedule = self.schedule(rows)
        x, by_group, by_token = forward.may_process_input(
            self._config,
            inputs=x,
            token_scales=self._input_scale,
            use_pdl=schedule["use_pdl"],
            **preparation,
        )
        y: Tensor = forward.humming_forward(
            self._config,
            inputs=x,
            input_scale=by_token if by_group is None else by_group,
            outputs=x.new_empty(rows, self._n, dtype=torch.bfloat16),
            locks=self._locks,
            compute_config=json.dumps({"gemm_type": self._kind}),
            tuning_config=json.dumps(schedule),
            **self._tensors,
            **routing,
        )
        return y


def product(_: Product, weights: tuple[Weight], rounds_x: bool = False) -> Callable[[], Call]:
    packed = _Packed(*weights, rounds_x, "dense")

    def copy() -> Call:
        own = packed.clone()
        return lambda x: own.multiply(x, len(x), {})

    return copy


def layer(
    case: Layer, weights: tuple[Weight, Weight], rounds_x: bool = False, grouped: bool = False
) -> Callable[[], Call]:
    packed = [_Packed(w, rounds_x, "grouped_contiguous" if grouped else "indexed") for w in weights]
    gating = dict(
        zip(
            ("activation_type", "activation_impl"),
            _CLAMPED if case.is_clamped else _SILU,
            strict=True,
        )
    )
    scratch = permuting.MoEPermuteScratch(case.experts, case.experts, torch.device("cuda"))

    def by_index(gate_up: _Packed, down: _Packed, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        rows = ids.numel()
        tiles = [each.schedule(rows)["block_shape"][0] for each in (gate_up, down)]
        names = "sorted_ids", "expert_ids", "num_tokens_padded"
        lists = {tile: moe_align_block_size(ids, tile, case.experts) for tile in set(tiles)}
        first, second = (dict(zip(names, lists[t], strict=True), valid_shape_m=rows) for t in tiles)
        both = gate_up.multiply(x, rows, {}, top_k=case.top_k, **first)
        terms = down.multiply(both, rows, gating, **second).view(*ids.shape, -1)
        y: Tensor = moe_fused_mul_sum(terms, shares, topk_ids=ids)
        return y

    def by_group(gate_up: _Packed, down: _Packed, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        offsets, places = permuting.moe_prepare_scatter(ids, None, scratch)
        rows, valid = ids.numel(), {"num_valid_tokens": offsets[-1:]}
        groups = {"expert_layout": offsets, "valid_shape_m": rows}
        both = gate_up.multiply(
            x, rows, {"layout": "scatter", "scatter_idx": places, **valid}, **groups
        )
        terms = down.multiply(both, rows, gating | valid, **groups).view(*ids.shape, -1)
        y = torch.empty_like(x)
        permuting.moe_unpermute(y, terms, shares, places.flatten(), offsets)
        return y

    def copy() -> Call:
        gate_up, down = (each.clone() for each in packed)
        return lambda *inputs: (by_group if grouped else by_index)(gate_up, down, *inputs)

    return copy

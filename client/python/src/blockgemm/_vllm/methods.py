"""What a layer calls once its weights are on the server."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase

from blockgemm._client import Client
from blockgemm._errors import invalid
from blockgemm._operators.attach import Attached
from blockgemm._operators.ordered import raise_pending
from blockgemm._vllm import static_fp8
from blockgemm._vllm.gating import read_gating


class _OnServer:
    """The handles are buffers of the layer, so that layers of one shape share a compiled graph."""

    requires_device_loading = False
    _loaded = False

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise AssertionError("the checkpoint's own method makes the weights")

    def process_weights_after_loading(self, _: Any) -> None:
        if self._loaded:
            raise invalid("weights on a blockgemm server cannot be reloaded; restart the engine")
        self._loaded = True

    def _install(self, layer: Any, stand_in: str, **weights: Attached) -> None:
        for name, weight in weights.items():
            layer.register_buffer(name, weight.handle, persistent=False)
        # LoRA and some models read a weight's type and device.
        empty = torch.empty(0, dtype=layer.params_dtype, device=weight.device)
        layer.register_parameter(stand_in, torch.nn.Parameter(empty, requires_grad=False))
        for stock in ("scheme", "_input_quant_key"):
            vars(layer).pop(stock, None)
        del layer.quant_method  # Some are modules, which only a module may replace.
        layer.quant_method = self


class BlockgemmLinearMethod(_OnServer, LinearMethodBase):
    def __init__(self, layer: Any, weight: Attached) -> None:
        self._install(layer, "weight", blockgemm_weight=weight)
        self._is_static_fp8 = static_fp8.install(layer, weight)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_static_fp8 and torch.compiler.is_compiling():
            y = static_fp8.multiply(layer, x)
        else:
            y = torch.ops.blockgemm.gemm(x, layer.blockgemm_weight)
        # vLLM decides in each call whether the bias is due. The compiler fuses the addition.
        return y if bias is None else y + bias


class BlockgemmExpertsMethod(_OnServer, FusedMoEMethodBase):
    def __init__(self, layer: Any, gate_up: Attached, down: Attached) -> None:
        super().__init__(layer.moe_config)
        self._gate_up, self._down = gate_up, down
        self._options = read_gating(layer) or {}
        self._local_ids = None
        if (own := layer.expert_map) is not None:  # Padding has the id -1, which reads the last.
            self._local_ids = torch.cat([own, own.new_full([1], -1)]).to(down.device, torch.int32)
        self._install(layer, "w2_weight", blockgemm_gate_up=gate_up, blockgemm_down=down)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        """vLLM runs the shared experts itself, as linear layers."""
        ids = topk_ids if self._local_ids is None else self._local_ids[topk_ids]
        return self._gate_up.ffn(self._down, x, ids, topk_weights, **self._options)


def check_remote_calls(model: torch.nn.Module, client: Client, device: torch.device) -> None:
    """A remote call that fails in a CUDA graph only gives NaN, of which no token must be made."""
    if device.type == "cuda" and not get_pp_group().is_last_rank:
        raise invalid(
            "only the last stage of a pipeline can make remote calls, since the others would not "
            "notice a failed one; give each rank a server on its own GPU"
        )

    def check(*_: Any) -> None:
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                return
            torch.cuda.current_stream(device).synchronize()
        raise_pending(client)

    def checked(step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        check()
        return step(*arguments, **options)

    # LoRA replaces the logits processor with one that would skip a hook on it.
    for name in ("compute_logits", "compute_logits_local"):
        if (step := getattr(model, name, None)) is not None:
            setattr(model, name, functools.partial(checked, step))
    if isinstance(pooler := getattr(model, "pooler", None), torch.nn.Module):
        pooler.register_forward_pre_hook(check)

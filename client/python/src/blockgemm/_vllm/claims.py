"""Chooses the layers that move to the server, while vLLM builds the model."""

import collections
import contextlib
import fnmatch
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.platforms import current_platform

from blockgemm._errors import invalid
from blockgemm._vllm.gating import read_gating
from blockgemm._vllm.int4 import Int4
from blockgemm._vllm.settings import Settings
from blockgemm._vllm.weights import Weight, check_whole_blocks

# vLLM's methods and schemes that compute nothing but a product with FP4 or FP8 codes. They go by
# their exact names, because a subclass may compute something else.
_QUANTIZED = re.compile(
    r"Fp8(Linear|MoE)Method|(GptOss|Packed)?Mxfp4MoEMethod"
    r"|ModelOpt(LinearMethod|Fp8MoEMethod|NvFp4FusedMoE|MxFp8FusedMoE)"
    r"|CompressedTensors(W4A4Fp4|W4A4Nvfp4|W4A[48]Mxfp4|W8A(8|16)Fp8|W8A8Mxfp8)(MoEMethod)?"
    r"|Quark(W8A8Fp8(PerBlock)?|W8A8Mxfp8|OCP_MX_?|NVFP4|Nvfp4|W4A8_MXFP4_FP8)(MoEMethod)?"
)
_WITH_SCHEME = ("CompressedTensorsLinearMethod", "QuarkLinearMethod")
_DENSE = ("UnquantizedLinearMethod", "UnquantizedFusedMoEMethod")
_PLAIN_EXPERTS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_READ_DIRECTLY = ("kv_b_proj", "wo_a", "conv1d")  # Attention kernels take these weights.
_MX_BLOCK = 32


class Claim:
    """A layer whose stock method only makes its parameters, on `device`, and selects no kernel."""

    def __init__(self, layer: Any, method: Any, device: str) -> None:
        self.layer, self.method, self._device = layer, method, device
        self._create_stock_weights = method.create_weights
        method.create_weights = self._create_weights
        if isinstance(layer, RoutedExperts):
            method.maybe_roundup_sizes = self._round_sizes

    def take_weights(self, name: str) -> list[Weight]:
        """Removes the parameters from the layer. For experts, returns gate_up and down."""
        layer = self.layer
        patched = vars(self.method).keys() & {"apply", "process_weights_after_loading"}
        if patched or layer.quant_method is not self.method:
            raise invalid(f"the model has its own kernel for {name}; add it to blockgemm.exclude")
        tensors = {role: layer._parameters.pop(role).data for role in self._roles}
        scheme = _scheme(layer, self.method)
        kind = _keeps_x_wide(scheme), Int4.of(scheme)
        if isinstance(layer, LinearBase):
            k = getattr(layer, "input_size_per_partition", layer.input_size)
            return [Weight(name, tensors, k, layer.output_partition_sizes, *kind)]

        first, second = (
            {role.removeprefix(stack): t for role, t in tensors.items() if role.startswith(stack)}
            for stack in ("w13_", "w2_")
        )
        if len(first) + len(second) < len(tensors):
            raise invalid(f"{name} has parameters of no known role among {', '.join(tensors)}")
        hidden, inner = layer.hidden_size, layer.intermediate_size_per_partition
        parts = [inner] * layer.moe_config.w13_num_shards
        if layer.activation.value == "swigluoai":  # Gate and up rows alternate.
            parts = [sum(parts)]
        return [
            Weight(f"{name}.gate_up_proj", first, hidden, parts, *kind),
            Weight(f"{name}.down_proj", second, inner, [hidden], *kind),
        ]

    def _create_weights(self, *arguments: Any, **options: Any) -> None:
        parameters = self.layer._parameters
        before = set(parameters)
        with torch.device(self._device), skip_checkpoint_backend_selection():
            self._create_stock_weights(*arguments, **options)
        self._roles = [r for r in parameters if r not in before and parameters[r] is not None]
        marked = ("scale", "scales") if Int4.of(_scheme(self.layer, self.method)) else "weight"
        for role in self._roles:
            parameter = parameters[role]
            if (
                parameter.is_meta
            ):  # vLLM maps the files, so a tensor that is not copied is not read.
                parameter.weight_loader = lambda *_, **__: True
            elif role.endswith(marked) and parameter.is_floating_point() and parameter.itemsize > 1:
                # Shows the rows that the checkpoint lacks. The server refuses such a scale.
                parameter.data[..., 0 if marked == "weight" else slice(None)] = torch.nan

    def _round_sizes(self, hidden: int, inner: int, *_: Any) -> tuple[int, int]:
        """The server pads for itself, but gpt-oss deals MXFP4 experts out in whole blocks."""
        layer = self.layer
        if "mxfp4" not in str(getattr(self.method, "weight_dtype", "")):
            return hidden, inner
        if layer.moe_config.tp_size > 1 and type(layer).__name__ != "GptOssRoutedExperts":
            check_whole_blocks(layer.layer_name, inner, _MX_BLOCK)
        return hidden, inner + -inner % _MX_BLOCK


class Claims:
    """One model's layers, sorted.

    Attributes:
        taken: By layer.
        left: The names of those that stay with vLLM, by reason.
        unmatched: The globs of `exclude` that have matched none.
    """

    def __init__(self, settings: Settings, server_has_them: bool) -> None:
        self._settings = settings
        self._device = "meta" if server_has_them else "cpu"
        self.unmatched = set(settings.excluded)
        self.taken: dict[torch.nn.Module, Claim] = {}
        self.left: dict[str, list[str]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def watching(self, quant_config: Any) -> Iterator[None]:
        """The config keeps its class and name, on which much of vLLM's loading turns."""
        stock = quant_config.get_quant_method

        def get_quant_method(layer: Any, prefix: str) -> Any:
            if not isinstance(layer, LinearBase | RoutedExperts):
                return stock(layer, prefix)
            reason = self._against_layer(layer, prefix) or self._claim(stock, layer, prefix)
            if reason is None:
                return self.taken[layer].method
            self.left[reason].append(prefix)
            return stock(layer, prefix)

        quant_config.get_quant_method = get_quant_method
        try:
            yield
        finally:
            del quant_config.get_quant_method

    def check_routers(self, model: torch.nn.Module) -> None:
        """That a router reads token ids to find images shows only once the model is built."""
        for name, runner in model.named_modules():
            experts = getattr(runner, "routed_experts", None)
            if experts not in self.taken or not _gathers_tokens(experts):
                continue
            if getattr(getattr(runner, "router", None), "bias_vl", None) is not None:
                raise invalid(
                    f"{name} is routed by token ids, which vLLM does not gather under data or "
                    "sequence parallelism; set blockgemm.layers to linear"
                )

    def _claim(self, stock: Callable[[Any, str], Any], layer: Any, prefix: str) -> str | None:
        """Takes the layer, or says why not."""
        try:
            with skip_checkpoint_backend_selection():
                method = stock(layer, prefix)
        except AssertionError:  # As for compressed-tensors' INT4 experts with a scale for each row.
            return "vLLM loads them only for a kernel of its own"
        if (reason := self._against_method(_scheme(layer, method))) is None:
            self.taken[layer] = Claim(layer, method, self._device)
        return reason

    def _against_layer(self, layer: Any, prefix: str) -> str | None:
        if globs := {g for g in self._settings.excluded if fnmatch.fnmatchcase(prefix, g)}:
            self.unmatched -= globs
            return "excluded"
        is_linear = isinstance(layer, LinearBase)
        if self._settings.layers == ("experts" if is_linear else "linear"):
            return f"blockgemm.layers is {self._settings.layers}"
        if is_linear:
            if type(layer).forward.__module__ != LinearBase.__module__:
                return f"{type(layer).__name__} has its own kernel"
            if prefix.rpartition(".")[2] in _READ_DIRECTLY:
                return "the model reads their weights"
            return None
        parallel = layer.moe_config.moe_parallel_config
        if type(layer).__name__ not in _PLAIN_EXPERTS:
            return f"{type(layer).__name__} has its own kernel"
        if read_gating(layer) is None:
            return f"the server lacks this form of {layer.activation.value}"
        if layer.moe_config.is_lora_enabled:
            return "LoRA on experts needs vLLM's kernels"
        if parallel.enable_eplb:
            return "EPLB moves their weights"
        if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
            return f"{parallel.all2all_backend} needs vLLM's kernels"
        if parallel.use_all2all_kernels and not _gathers_tokens(layer):
            return "only vLLM's kernels gather the tokens of prefill context parallelism"
        if layer.moe_config.has_hash_routing and _gathers_tokens(layer):
            return "they are routed by token ids, which vLLM does not gather"
        return None

    def _against_method(self, scheme: Any) -> str | None:
        kind = type(scheme).__name__
        if scheme is None or kind in _DENSE:
            return None if self._settings.format else "the checkpoint keeps them dense"
        int4 = Int4.of(scheme)
        if not (int4.is_served if int4 else _QUANTIZED.fullmatch(kind)):
            return f"the server lacks the format of {kind}"
        if getattr(scheme, "weight_scale_refine", None):
            return "a rank's share of them ends inside a block"
        return None


def _scheme(layer: Any, method: Any) -> Any:
    return layer.scheme if type(method).__name__ in _WITH_SCHEME else method


def _gathers_tokens(experts: Any) -> bool:
    """For a method like ours, vLLM then brings all ranks' tokens together, and routes them here."""
    return bool(experts.moe_config.dp_size > 1 or experts.moe_config.is_sequence_parallel)


def _keeps_x_wide(scheme: Any) -> bool:
    if current_platform.is_cuda() and not current_platform.supports_fp8():
        return True
    if type(scheme).__name__ == "ModelOptLinearMethod":
        return scheme.spec.activation is None
    return "W8A16" in type(scheme).__name__ or getattr(scheme, "activation_quant_key", 1) is None

"""Finds a model's linear layers, and tells which of them a stand-in could replace."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from blockgemm._modules.base import is_watched
from blockgemm._modules.source import mentions_weight, reads_weight
from blockgemm._modules.trial import double_of, on_the_cpu

# Others, such as PiSSA and LoftQ, take the adapter's first values out of the weight.
_STARTS_THAT_KEEP_THE_WEIGHT = ("true", "false", "gaussian", "eva", "nora", "orthogonal")


def is_linear(module: torch.nn.Module) -> bool:
    """Whether a user would take it for a linear layer, be it packed, wrapped or subclassed."""
    if isinstance(module, torch.nn.Linear) or _is_conv1d(module):
        return True
    sized = "in_features" in vars(module) and "out_features" in vars(module)
    return sized and not any(map(is_linear, list(module.modules())[1:]))


def matrix_of(layer: torch.nn.Module) -> Tensor:
    """[N, K], of a layer for which `why_not_plain` has no objection."""
    weight = layer.get_parameter("weight")
    return weight.T if _is_conv1d(layer) else weight


def shape_of(layer: torch.nn.Module) -> tuple[int, int]:
    if isinstance(weight := layer._parameters.get("weight"), Tensor) and is_dense(weight):
        return matrix_of(layer).shape[0], matrix_of(layer).shape[-1]
    return getattr(layer, "out_features", 0), getattr(layer, "in_features", 0)


def is_dense(parameter: Tensor) -> bool:
    plain = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    return plain and parameter.is_floating_point() and parameter.dtype.itemsize > 1


def why_not_plain(layer: torch.nn.Module) -> str | None:
    """Why the layer does more, or other, than multiply by its weight and add its bias."""
    weight = layer._parameters.get("weight")
    if weight is None or weight.ndim != 2 or not is_dense(weight):
        return "the weight is packed, sharded or computed, and no plain matrix"
    if not weight.numel():
        return "the weight is empty"
    kind: type = type(layer)
    if not (_is_conv1d(layer) or _only_multiplies(layer)):
        return f"{kind.__name__} has a forward of its own"
    if getattr(layer, "bias", None) is not layer._parameters.get("bias"):
        return "the bias is computed"
    return why_patched(layer, ["weight"])


def why_patched(module: torch.nn.Module, parameters: Sequence[str]) -> str | None:
    """What was done to this one module that a stand-in without `parameters` cannot keep."""
    forward = vars(module).get("forward")
    if forward is not None and forward != type(module).forward.__get__(module):
        return "forward is set on the instance"
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if any(mentions_weight(hook, parameters) for hook in hooks):
        return "a hook reads the weight"
    if any(map(is_watched, list(module.modules())[1:])):
        return "a module within it has a hook"
    return None


def why_needed(modules: dict[str, torch.nn.Module], name: str) -> str | None:
    """Why a module above the layer `name` needs its weight to stay."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        above = modules[".".join(parts[:depth])]
        if vars(above).get("merged_adapters"):
            return "an adapter is merged into the weight"
        if "lora_variant" in vars(above):  # In peft, only variants of LoRA such as DoRA read it.
            if any(above.lora_variant.values()):
                return "the adapter reads the weight"
            continue
        # Whoever reads an adapted layer's weight gets that of the layer within.
        below = ".".join(parts[depth:])
        if reads_weight(above, below) or reads_weight(above, below.removesuffix(".base_layer")):
            return f"{type(above).__name__} reads the weight"
    return None


def why_adapted(name: str, layer: torch.nn.Module, adapters: Sequence[Any]) -> str | None:
    """Why the layer no longer has its checkpoint's values. `adapters` are peft's configs."""
    is_wrapped = name.endswith(".base_layer")
    for adapter in adapters:
        start = str(getattr(adapter, "init_lora_weights", True)).lower()
        if is_wrapped and start not in _STARTS_THAT_KEEP_THE_WEIGHT:
            return f"the adapter's {start} has changed the weight"
        trained = getattr(adapter, "bias", "none")  # Or "all", or such as "lora_only".
        if layer.bias is not None and (trained == "all" or (is_wrapped and trained != "none")):
            return "the adapter has its own bias"
    return None


def is_adapter(modules: dict[str, torch.nn.Module], name: str) -> bool:
    """Whether it is peft's own: a small matrix such as q_proj.lora_A.default, or a trained copy."""
    if ".modules_to_save." in name:
        return True
    wrapper, *below = name.rsplit(".", 2)
    return len(below) == 2 and below[0] in getattr(modules[wrapper], "adapter_layer_names", ())


def _is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, which holds [K, N]."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _only_multiplies(layer: torch.nn.Module) -> bool:
    """Tries a subclass's forward with the layer's own attributes, and without any."""
    if type(layer).forward is torch.nn.Linear.forward:
        return True
    bare = object.__new__(type(layer))
    torch.nn.Module.__init__(bare)
    return _passes_trial(bare) and _passes_trial(double_of(layer))


def _passes_trial(double: torch.nn.Module) -> bool:
    with on_the_cpu():
        generator = torch.Generator().manual_seed(0)
        x, weight, bias = (
            torch.randn(shape, generator=generator, dtype=torch.float32)
            for shape in ((2, 5, 32), (8, 32), (8,))
        )
        x *= torch.logspace(-8, 12, 5, base=2)[:, None]

        def forward(dtype: torch.dtype) -> Tensor:
            vars(double).update(weight=weight.to(dtype), bias=bias.to(dtype))
            return cast(Tensor, type(double).forward(double, x.to(dtype)))

        try:
            y = forward(torch.float32)
            error = (y - functional.linear(x, weight, bias)).norm(dim=-1)
            is_product = y.shape == (2, 5, 8) and (error <= 1e-5 * y.norm(dim=-1)).all()
            return bool(is_product) and forward(torch.bfloat16).dtype is torch.bfloat16
        except Exception:  # It needs more than that.
            return False

"""Runs a gated MLP whose three layers are on the server as one `ffn` call."""

from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blockgemm._modules import gating
from blockgemm._modules.base import is_watched
from blockgemm._modules.linear import RemoteLinear, RemoteRows
from blockgemm._modules.trial import double_of


class _Plan(NamedTuple):
    children: tuple[torch.nn.Module, ...]
    descendants: tuple[torch.nn.Module, ...]
    gate: RemoteRows
    up: RemoteRows
    down: RemoteLinear
    options: dict[str, Any]


def fuse_mlp(module: torch.nn.Module) -> bool:
    """Returns whether `module` is such an MLP. It keeps its children, and gains a forward."""
    layers = {k: v for k, v in module._modules.items() if isinstance(v, RemoteLinear)}
    halves = [name for name, layer in layers.items() if isinstance(layer, RemoteRows)]
    if (len(halves), len(layers)) != (2, 3) or "forward" in vars(module):
        return False
    halves.sort(key=lambda name: layers[name]._first)
    names = [*halves, *(layers.keys() - halves)]
    gate: Any = layers[names[0]]
    up: Any = layers[names[1]]
    down = layers[names[2]]
    if (
        gate._product is not up._product
        or (gate._first, up._first, gate.info.n) != (0, down.in_features, 2 * down.in_features)
        or not (gate._order is up._order is gate.activation is down.activation is None)
        or any(each.numel() for each in (*module.parameters(), *module.buffers()))
    ):
        return False

    def run(trial: gating.Trial) -> Tensor:
        double = double_of(module)
        for name, weight in zip(names, (*trial.first[0].chunk(2), trial.down[0]), strict=True):
            double._modules[name] = _Multiply(weight)
        return double.forward(trial.x)

    options = gating.identify(gating.Subject(run, 1, gated=True, routed=False))
    if options is None:
        return False
    plan = _Plan(tuple(module.children()), tuple(module.modules())[1:], gate, up, down, options)
    vars(module).update(_blockgemm_plan=plan, forward=MethodType(_forward, module))
    return True


class _Multiply(torch.nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.T


def _forward(module: Any, *arguments: Any, **options: Any) -> Any:
    plan: _Plan = module._blockgemm_plan
    if len(arguments) != 1 or options or not _is_as_planned(module, plan, arguments[0].device):
        return type(module).forward(module, *arguments, **options)
    x = plan.gate._prepared(arguments[0])
    y = plan.gate._attached.ffn(plan.down._attached, x, **plan.options)
    return y.double() if x.dtype is torch.float64 else y


def _is_as_planned(module: torch.nn.Module, plan: _Plan, device: torch.device) -> bool:
    """Adapters and hooks may come later, and need the layers to be called one by one."""
    for child, planned in zip(module._modules.values(), plan.children, strict=False):
        if child is not planned:
            return False
    for descendant in plan.descendants:
        if is_watched(descendant):
            return False
    gate, down = plan.gate, plan.down
    return (
        gate._product is plan.up._product
        and down._activation is None
        and gate._attached.device == down._attached.device == device
        and gate._attached.placement == down._attached.placement
    )

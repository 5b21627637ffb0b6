"""What a model's own modules compute, read off them."""

import itertools
from typing import Any

import torch
from torch.nn import functional

from blockgemm._errors import invalid
from blockgemm._results import WeightInfo

_ROLES = ("gate_up_proj", "down_proj")


def read_matrix(module: torch.nn.Module, parent: torch.nn.Module) -> torch.Tensor | None:
    """The [N, K] weight of a layer that does nothing but multiply by it."""
    if isinstance(parent, torch.nn.MultiheadAttention | torch.nn.TransformerEncoderLayer):
        return None  # These read their children's weights and do not call them.
    if type(module).forward is torch.nn.Linear.forward:
        return module.get_parameter("weight") if "weight" in module._parameters else None
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return module.get_parameter("weight").T
    return None


def holds_experts(module: torch.nn.Module) -> bool:
    stack = module._parameters.get("down_proj")
    return stack is not None and stack.ndim == 3


def read_stacks(module: torch.nn.Module) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
    """gate_up_proj and down_proj as [L, N, K], each with its bias."""
    held = dict(module.named_parameters())
    stacks = {role: (held.pop(role, None), held.pop(f"{role}_bias", None)) for role in _ROLES}
    plain = {
        role: (stack, bias)
        for role, (stack, bias) in stacks.items()
        if stack is not None and stack.is_floating_point() and stack.dtype.itemsize > 1
    }
    if held or len(plain) < len(_ROLES) or getattr(module, "has_post_expert_norm", False):
        raise invalid(f"{type(module).__name__} is not just dense {' and '.join(_ROLES)} stacks")
    if module.is_transposed:
        return {role: (stack.transpose(1, 2), bias) for role, (stack, bias) in plain.items()}
    return plain


def _gate(
    rows: torch.Tensor,
    gating: str,
    gate_layout: str,
    gating_alpha: float = 0,
    gating_limit: float = 0,
) -> torch.Tensor:
    gate, up = rows.chunk(2, -1) if gate_layout == "halves" else (rows[:, 0::2], rows[:, 1::2])
    if gating == "silu":
        return functional.silu(gate) * up
    if gating == "gelu_tanh":
        return functional.gelu(gate, approximate="tanh") * up
    gate, up = gate.clamp(max=gating_limit), up.clamp(-gating_limit, gating_limit)
    return gate * torch.sigmoid(gating_alpha * gate) * (up + 1)


def read_gating(module: torch.nn.Module) -> dict[str, Any]:
    """The options of `ffn` that give the module's own gating.

    Models vary it in ways that no attribute tells, so each candidate is tried on the module.
    """
    kind = type(module).__name__
    if not hasattr(module, "_apply_gate") or not hasattr(module, "is_transposed"):
        raise invalid(f"{kind} is no experts module of transformers 5; construct RemoteExperts")
    functions: list[dict[str, Any]] = [{"gating": "silu"}, {"gating": "gelu_tanh"}]
    if hasattr(module, "alpha") and hasattr(module, "limit"):
        alpha, limit = float(module.alpha), float(module.limit)
        functions.append({"gating": "clamped_swiglu", "gating_alpha": alpha, "gating_limit": limit})

    # Magnitudes from 1/16 to 4096 show both the curve and any clamp.
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(17, 64, generator=generator, dtype=torch.float64, device="cpu")
    rows *= torch.logspace(-4, 12, 17, base=2, device="cpu")[:, None]
    own = module._apply_gate(rows.clone()).double()
    for function, layout in itertools.product(functions, ("halves", "interleaved")):
        candidate = _gate(rows, gate_layout=layout, **function)
        if own.shape == candidate.shape and torch.allclose(own, candidate, rtol=1e-5, atol=1e-6):
            return {**function, "gate_layout": layout}
    raise invalid(f"the gating of {kind} is none of silu, gelu_tanh and clamped_swiglu")


def check_fit(info: WeightInfo, shape: torch.Size, has_bias: bool) -> None:
    """Refuses a weight on the server that cannot be the model's own."""
    if ((info.l, info.n, info.k), info.has_bias) != ((1, *shape)[-3:], has_bias):
        raise invalid(
            f"{info.name} is {list(info.shape)} with bias={info.has_bias} on the server, "
            f"but {list(shape)} with bias={has_bias} in the model"
        )

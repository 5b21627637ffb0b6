"""Modules whose weights are held by a server. `blockgemm.torch` exports them."""

from collections.abc import Callable
from typing import Any

import torch

from blockgemm._client import Client
from blockgemm._errors import invalid
from blockgemm._ffn import FfnOptions
from blockgemm._options import Activation
from blockgemm._results import WeightInfo
from blockgemm._torch_reading import check_fit, read_gating, read_stacks


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail aloud, where a detached result would train on in silence."""

    @staticmethod
    def forward(_: Any, compute: Callable[..., torch.Tensor], *inputs: Any) -> torch.Tensor:
        return compute(*inputs)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("a remote module is for inference and has no gradient")


def _infer(compute: Callable[..., torch.Tensor], *inputs: torch.Tensor | None) -> torch.Tensor:
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs):
        return _NoGradient.apply(compute, *inputs)
    return compute(*inputs)


def _described(client: Client, weight: str | WeightInfo) -> WeightInfo:
    return client.get(weight) if isinstance(weight, str) else weight


class RemoteLinear(torch.nn.Module):
    """Stands in for `torch.nn.Linear`, with the weight and bias held by a server.

    Calls are pinned to the weight's version, so one that is replaced later is an error.

    Args:
        weight: The name of a weight on the server, or what an upload returned.
        activation: Q, in place of the weight's own.
    """

    weight: torch.Tensor

    def __init__(
        self,
        client: Client,
        weight: str | WeightInfo,
        *,
        activation: str | Activation | None = None,
    ) -> None:
        super().__init__()
        self.client = client
        self.info = _described(client, weight)
        if self.info.l != 1:
            raise invalid(f"{self.info.name} is a stack of {self.info.l}; a layer is one matrix")
        self.in_features, self.out_features = self.info.k, self.info.n
        self.activation = activation
        # Models read their layers' `weight.dtype` and `weight.device`.
        self.register_buffer("weight", torch.empty(0), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _infer(self._multiply, x)

    def extra_repr(self) -> str:
        return f"{self.info.name!r}, {self.in_features} -> {self.out_features}, {self.info.format}"

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        info = self.info
        y = self.client.gemm(info.name, x, version=info.version, activation=self.activation)
        return y.to(x.dtype)


class RemoteExperts(torch.nn.Module):
    """Stands in for the experts of a mixture-of-experts block. The model keeps its router.

    Calls are pinned to both versions, so a weight that is replaced later is an error.

    Args:
        gate_up, down: Stacks on the server: their names, or what an upload returned.
        gating, gate_layout, gating_alpha, gating_limit: As in `Client.ffn`.
    """

    def __init__(
        self,
        client: Client,
        gate_up: str | WeightInfo,
        down: str | WeightInfo,
        *,
        gating: str = "silu",
        gate_layout: str = "halves",
        gating_alpha: float | None = None,
        gating_limit: float | None = None,
    ) -> None:
        super().__init__()
        self.client = client
        self.gate_up, self.down = _described(client, gate_up), _described(client, down)
        if (self.gate_up.l, self.gate_up.n) != (self.down.l, 2 * self.down.k):
            raise invalid(
                f"{self.gate_up.name} is {list(self.gate_up.shape)} and {self.down.name} is "
                f"{list(self.down.shape)}; they must be [L, 2 * inner, K] and [L, N, inner]"
            )
        self.num_experts = self.down.l
        self._options = FfnOptions(
            gating=gating,
            gate_layout=gate_layout,
            gating_alpha=gating_alpha,
            gating_limit=gating_limit,
            gate_up_version=self.gate_up.version,
            down_version=self.down.version,
        )

    @classmethod
    def from_module(
        cls,
        client: Client,
        module: torch.nn.Module,
        name: str,
        format: str | None = None,
        *,
        activation: str | Activation | None = None,
    ) -> "RemoteExperts":
        """Takes the place of an experts module of the transformers library.

        Its stacks are `name` + ".gate_up_proj" and `name` + ".down_proj" on the server.

        Args:
            format: Upload them in this format. Without it, attach to those that the server has;
                `module` then needs no values, and may be on the meta device.
            activation: Q for the upload, in place of the format's default.
        """
        if activation is not None and not format:
            raise invalid("activation needs format: experts keep the Q that they were loaded with")
        gating = read_gating(module)
        infos = []
        for role, (stack, bias) in read_stacks(module).items():
            if format:
                info = client.upload(
                    f"{name}.{role}", stack, format=format, bias=bias, activation=activation
                )
            else:
                info = client.get(f"{name}.{role}")
                check_fit(info, stack.shape, bias is not None)
            infos.append(info)
        return cls(client, infos[0], infos[1], **gating)

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Without the last two, the weights are those of a dense layer."""
        return _infer(self._run, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts} x ({self.gate_up.k} -> {self.down.k} -> {self.down.n})"
        return f"{self.gate_up.name!r}, {self.down.name!r}, {sizes}, {self._options['gating']}"

    def _run(
        self, x: torch.Tensor, ids: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        names = self.gate_up.name, self.down.name
        y = self.client.ffn(*names, x, expert_ids=ids, expert_weights=weights, **self._options)
        return y.to(x.dtype)

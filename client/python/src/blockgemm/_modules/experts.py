"""Stand-ins for the experts of a mixture-of-experts block."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor

from blockgemm._client import Client
from blockgemm._errors import invalid
from blockgemm._models import HeldModel
from blockgemm._modules.base import Quantization, RemoteModule, Site, quantization_of
from blockgemm._modules.layers import why_patched
from blockgemm._modules.names import Source, check_fit
from blockgemm._modules.stacks import Reading, read_experts
from blockgemm._operators.attach import Attached
from blockgemm._options import Activation
from blockgemm._results import WeightInfo
from blockgemm._upload import Uploads


class RemoteExperts(RemoteModule):
    """Stands in for the experts of a mixture-of-experts block. The model keeps its router.

    Calls are pinned to both versions, so a later upload never changes their results.

    Args:
        gate_up, down: Stacks on the server: their names, or what an upload returned.
        gating, gate_layout, gating_alpha, gating_limit: As in `Client.ffn`.
        options: Its further options, such as `weights_on_input`.
        placement, timeout, device: As for `RemoteLinear`.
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
        placement: str = "auto",
        timeout: float | None = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        options |= {"gating": gating, "gate_layout": gate_layout}
        options |= {"gating_alpha": gating_alpha, "gating_limit": gating_limit}
        self._start(Site(client, placement, timeout), gate_up, down, device, options)

    def _start(
        self,
        site: Site,
        gate_up: str | WeightInfo,
        down: str | WeightInfo,
        device: torch.device | str | None,
        options: dict[str, Any],
        dtype: torch.dtype | None = None,
    ) -> None:
        RemoteModule.__init__(self, site, site.attach(gate_up, device), dtype)
        self._down = site.attach(down, device)
        self._options = options
        factor = 1 if options["gating"] == "relu2" else 2
        if (self.gate_up.l, self.gate_up.n) != (self.down.l, factor * self.down.k):
            raise invalid(
                f"{self.gate_up.name} is {list(self.gate_up.shape)} and {self.down.name} is "
                f"{list(self.down.shape)}; they must be [L, {factor} * inner, K] and [L, N, inner]"
            )
        self.num_experts = self.down.l

    @classmethod
    def from_module(
        cls,
        client: Client,
        module: torch.nn.Module,
        name: str,
        format: str | None = None,
        *,
        activation: str | Activation | None = None,
        group_size: int | None = None,
        zero_points: bool = False,
        placement: str = "auto",
        timeout: float | None = None,
    ) -> Self:
        """Takes the place of a module that holds experts, if `ffn` can compute what it does.

        Its stacks are named for its parameters, such as `name` + ".down_proj", on the server.

        Args:
            format: Upload them in this format. Without it, attach to those that the server has;
                `module` then needs no values, and may be on the meta device.
            activation: Q for the upload, in place of the format's default.
            group_size, zero_points: For int4, as in `Client.upload`.
        """
        check_activation(format, activation)
        reading = read_experts(module)
        if reason := why_patched(module, reading.parameters):
            raise invalid(f"{name} cannot be replaced: {reason}")
        if quantization := quantization_of(format, activation, group_size, zero_points):
            sources = upload_experts(client, module, reading, name, quantization)
        else:
            infos = [client.get(f"{name}.{stack.name}") for stack in reading.stacks]
            sources = [Source(info, range(info.n)) for info in infos]
        site = Site(client, placement, timeout)
        return cast(Self, replacing(site, module, reading, sources, cls))

    @property
    def gate_up(self) -> WeightInfo:
        return self._attached.info

    @property
    def down(self) -> WeightInfo:
        return self._down.info

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        """Without the last two, the layer is dense. An id of -1 or `num_experts` adds nothing."""
        x = self._prepared(hidden_states)
        if top_k_index is not None:
            top_k_index = torch.as_tensor(top_k_index)
            top_k_index = top_k_index.masked_fill(top_k_index == self.num_experts, -1)
        if top_k_weights is not None:
            top_k_weights = torch.as_tensor(top_k_weights)
        y = self._attached.ffn(self._down, x, top_k_index, top_k_weights, **self._options)
        return y if y.dtype is hidden_states.dtype else y.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        names = f"{self.gate_up.name!r}, {self.down.name!r}"
        sizes = f"{self.num_experts} x ({self.gate_up.k} -> {self.down.k} -> {self.down.n})"
        return f"{names}, {sizes}, {self._options['gating']}, {self.placement}"

    def _attachments(self) -> tuple[Attached, ...]:
        return self._attached, self._down

    def _renew(self, renewed: Mapping[Attached, Attached], holds: tuple[HeldModel, ...]) -> None:
        super()._renew(renewed, holds)
        self._down = renewed.get(self._down, self._down)

    def _move(self, device: torch.device) -> None:
        down = self._down.to(device)
        super()._move(device)
        self._down = down


class _NormedExperts(RemoteExperts):
    """Each choice of each token is a row of its own, so that the model's norm can follow it."""

    _norm: Callable[[torch.nn.Module, Tensor, Tensor], Tensor]

    def forward(
        self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None
    ) -> Tensor:
        ids = top_k_index.reshape(-1, 1)
        x = hidden_states.repeat_interleave(top_k_index.shape[-1], 0)
        rows = super().forward(x, ids, torch.ones_like(ids, dtype=torch.float32))
        rows = self._norm(self, rows, ids.flatten().clamp(0, self.num_experts - 1))
        weights = top_k_weights * ((top_k_index >= 0) & (top_k_index < self.num_experts))
        return (rows.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(x.dtype)


class BatchedExperts(RemoteExperts):
    """Llama 4's. X holds as many rows for each expert, one expert after another."""

    def forward(
        self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None
    ) -> Tensor:
        x = hidden_states.reshape(-1, self.gate_up.k)
        ids = torch.arange(len(x), device=x.device)[:, None] // max(len(x) // self.num_experts, 1)
        return super().forward(x, ids, torch.ones_like(ids, dtype=torch.float32))

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The sum of the chosen experts, each of which gets X times its weight."""
        rows = self._prepared(x)
        y = self._attached.ffn(
            self._down, rows, ids, weights, weights_on_input=True, **self._options
        )
        return y.to(x.dtype)


class _GroupedExperts(RemoteModule):
    """JetMoE's. It is one stack, and the model sorts the rows by expert."""

    def forward(self, inputs: Tensor, expert_size: Sequence[int]) -> Tensor:
        x = self._prepared(inputs)
        rows = torch.tensor(expert_size, device=x.device)
        return self._attached.gemm(x, group_rows=rows).to(x.dtype)

    def extra_repr(self) -> str:
        info = self._attached.info
        return f"{info.name!r}, {info.l} x ({info.k} -> {info.n}), {info.format}, {self.placement}"


def replacing(
    site: Site,
    module: torch.nn.Module,
    reading: Reading,
    sources: Sequence[Source],
    routed_kind: type[RemoteExperts] = RemoteExperts,
) -> RemoteModule:
    """The stand-in for `module`, whose stacks are at `sources`."""
    options = dict(reading.options)
    for stack, source in zip(reading.stacks, sources, strict=True):
        check_fit(source, stack.shape(module), stack.bias is not None)
        evens_first = [*range(0, source.info.n, 2), *range(1, source.info.n, 2)]
        is_gate_up = source is sources[0] and options.get("gate_layout") == "halves"
        if is_gate_up and source.rows == evens_first:
            options["gate_layout"] = "interleaved"  # As the file has it, though not the model.
        elif not source.is_whole:
            raise invalid(f"{source.info.name} has its rows in an order that ffn does not take")

    held, infos = module.get_parameter(reading.parameters[0]), [each.info for each in sources]
    stand_in: RemoteModule
    if reading.call == "grouped":
        stand_in = _GroupedExperts(site, site.attach(infos[0], held.device), held.dtype)
    else:
        kind = {"routed": routed_kind, "normed": _NormedExperts, "batched": BatchedExperts}
        experts: RemoteExperts = object.__new__(kind[reading.call])
        stand_in = experts
        experts._start(site, infos[0], infos[1], held.device, options, held.dtype)
        if isinstance(experts, _NormedExperts):
            experts._norm = type(module)._apply_post_expert_norm
    stand_in.take_over(module, *reading.parameters)
    return stand_in


def check_activation(format: str | None, activation: str | Activation | None) -> None:
    if activation is not None and not format:
        raise invalid("activation needs format: experts keep the Q that they were loaded with")


def upload_experts(
    target: Uploads,
    module: torch.nn.Module,
    reading: Reading,
    name: str,
    quantization: Quantization,
) -> list[Source]:
    if module.get_parameter(reading.parameters[0]).is_meta:
        raise invalid(f"{name} is on the meta device, and has no values to upload")
    infos = [
        target.upload(
            f"{name}.{stack.name}",
            stack.values(module),
            bias=module.get_parameter(stack.bias) if stack.bias else None,
            **quantization,
        )
        for stack in reading.stacks
    ]
    return [Source(info, range(info.n)) for info in infos]

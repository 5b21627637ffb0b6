"""Ties a weight on a server to the torch operators."""

import time
import warnings
import weakref
from typing import TYPE_CHECKING, Any, cast

import torch
from grpc import StatusCode
from torch import Tensor

from blockgemm._client import Client
from blockgemm._errors import Error, invalid
from blockgemm._operators.ops import Route, make_handle, redirect
from blockgemm._operators.remote import RemoteRoute, Settings
from blockgemm._options import Activation
from blockgemm._results import WeightInfo
from blockgemm._shards import shards_in
from blockgemm._transport.connection import Connection
from blockgemm.v1 import blockgemm_pb2 as pb

if TYPE_CHECKING:
    from blockgemm._operators.mapped import MappedRoute, Mapper

PLACEMENTS = ("auto", "mapped", "remote")
_TICKET_SECONDS = 30.0
_REFUSAL_SECONDS = 2.0

# A server that does not offer its weights to this caller is no surprise, and gets no warning.
_NOT_OFFERED = (
    StatusCode.FAILED_PRECONDITION,
    StatusCode.PERMISSION_DENIED,
    StatusCode.UNIMPLEMENTED,
)

_mappers: weakref.WeakValueDictionary[tuple[Connection, torch.device], "Mapper"] = (
    weakref.WeakValueDictionary()
)
_refusals: weakref.WeakKeyDictionary[Connection, tuple[float, StatusCode, str]] = (
    weakref.WeakKeyDictionary()
)


class Attached:
    """One version of a weight, for calls with X on `device`. Immutable; a deep copy is itself.

    Attributes:
        placement: "mapped" or "remote".
        reason: Why "auto" came to be remote.
        handle: Stands for the weight in `torch.ops.blockgemm`. A copy of it does not.
    """

    def __init__(
        self,
        client: Client,
        info: WeightInfo,
        device: torch.device,
        settings: Settings,
        predecessor: "Attached | None" = None,
    ) -> None:
        self.client, self.info, self.device = client, info, device
        self._settings = settings
        self._is_shared = False
        self.reason: str | None = None
        mapped = (
            None
            if settings.placement == "remote"
            else self._try_to_map(predecessor._route if predecessor else None)
        )
        self.placement = "remote" if mapped is None else "mapped"
        self._route: Route = mapped or RemoteRoute(client, info, settings)
        self.handle: Tensor
        if predecessor and mapped and cast("MappedRoute", mapped).awaits_takeover:
            self.handle = predecessor.handle
        else:
            self.handle = make_handle(self._route, info.n, device)

    def __deepcopy__(self, _: object) -> "Attached":
        self._is_shared = True
        return self

    def to(self, device: torch.device | str) -> "Attached":
        """The same weight for X on another device, with its placement decided anew."""
        device = _resolved(device)
        if device == self.device:
            return self
        return Attached(self.client, self.info, device, self._settings)

    def at(self, info: WeightInfo) -> "Attached":
        """Another version of the weight, with the same settings. It works after `take_over`."""
        predecessor = None if self._is_shared else self  # A copy of the model still needs it.
        return Attached(self.client, info, self.device, self._settings, predecessor)

    def take_over(self, old: "Attached") -> None:
        """If it can, takes the addresses and the handle of the version that `at` was called on.

        That one is then of no more use, and its CUDA graphs compute with this one.
        """
        if self.handle is old.handle:
            cast("MappedRoute", self._route).take_over()
            redirect(self.handle, self._route)

    def gemm(self, x: Tensor, **options: Any) -> Tensor:
        """`torch.ops.blockgemm.gemm`. A plain eager call skips the dispatcher, which is slow."""
        if options or _needs_dispatcher(x):
            return cast(Tensor, torch.ops.blockgemm.gemm(x, self.handle, **options))
        return self._route.gemm(x)

    def ffn(
        self,
        down: "Attached",
        x: Tensor,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """`torch.ops.blockgemm.ffn` with this weight as gate_up, likewise."""
        routing = expert_ids, expert_weights
        if _needs_dispatcher(x) or (expert_weights is not None and expert_weights.requires_grad):
            return cast(
                Tensor, torch.ops.blockgemm.ffn(x, self.handle, down.handle, *routing, **options)
            )
        return self._route.ffn(down._route, x, *routing, **options)

    def _try_to_map(self, predecessor: Route | None) -> Route | None:
        offered = False

        def map_from(server: Connection) -> Route:
            nonlocal offered
            if (mapper := _mappers.get((server, self.device))) is not None:
                offered = True
                try:
                    return mapper.map(self.info, self._settings.activation, predecessor)
                except Error as error:
                    if error.code != StatusCode.UNAVAILABLE:  # Else the server may have restarted.
                        raise
            ticket = _ticket_of(server, self._settings.placement == "mapped")
            offered = True
            mapper = _mappers[server, self.device] = _open(ticket, self.device)
            return mapper.map(self.info, self._settings.activation, None)

        try:
            if shards_in(self.info.name, self.info.version):
                raise Error(StatusCode.FAILED_PRECONDITION, "it is spread over servers")
            return self.client._replicas.any(map_from)
        except Error as error:
            if self._settings.placement == "mapped":
                raise Error(error.code, f"cannot map {self.info.name}: {error.message}") from None
            self.reason = error.message
            if offered or error.code not in _NOT_OFFERED:
                text = f"blockgemm makes remote calls, as it cannot map weights: {error.message}"
                warnings.warn(text, RuntimeWarning, stacklevel=1)
        return None


def attach(
    client: Client,
    weight: str | WeightInfo,
    *,
    device: torch.device | str,
    placement: str = "auto",
    activation: str | Activation | None = None,
    timeout: float | None = None,
    retry_seconds: float = 0.0,
) -> Attached:
    """Attaches to a weight by its name, or to the version that an upload or `get` described.

    Args:
        device: Where X will be.
        placement: "mapped", "remote", or "auto" for mapped where that is possible.
        activation: Q for the `gemm` calls that name none, in place of the weight's own.
        timeout: Of each remote call, in seconds.
        retry_seconds: How long a remote call waits for a server that is busy or restarting.
    """
    if placement not in PLACEMENTS:
        raise invalid(f"placement is {placement!r}; it must be one of {', '.join(PLACEMENTS)}")
    info = client.get(weight) if isinstance(weight, str) else weight
    settings = Settings(placement, activation, timeout, retry_seconds)
    return Attached(client, info, _resolved(device), settings)


def _ticket_of(server: Connection, insist: bool) -> Any:
    """A model attaches hundreds of weights at once, and need not be refused for each."""
    until, code, message = _refusals.get(server, (0.0, StatusCode.OK, ""))
    if time.monotonic() < until and not insist:
        raise Error(code, message)
    try:
        return server.ask("OpenMapping", pb.OpenMappingRequest(), _TICKET_SECONDS)
    except Error as error:
        if error.code in _NOT_OFFERED:
            _refusals[server] = time.monotonic() + _REFUSAL_SECONDS, error.code, error.message
        raise


def _open(ticket: pb.OpenMappingResponse, device: torch.device) -> "Mapper":
    try:
        from blockgemm._operators.mapped import Mapper
    except ImportError as error:
        raise Error(
            StatusCode.FAILED_PRECONDITION,
            f"the package blockgemm-server, which has the kernels, is not installed ({error})",
        ) from None
    return Mapper(ticket, device)


def _resolved(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type == "meta":
        raise invalid("device is meta; it must be the device that X will be on")
    return torch.empty(0, device=device).device  # "cuda" gains its index.


def _needs_dispatcher(x: Tensor) -> bool:
    """Whether a compiler, a tracer or autograd has to see the call."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.requires_grad
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )

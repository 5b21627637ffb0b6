"""Stand-ins for a linear layer."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from blockgemm._client import Client
from blockgemm._errors import invalid
from blockgemm._models import HeldModel
from blockgemm._modules.absent import AbsentWeight, absent_weight
from blockgemm._modules.base import RemoteModule, Site, is_watched
from blockgemm._operators.attach import Attached
from blockgemm._options import Activation
from blockgemm._results import WeightInfo


class RemoteLinear(RemoteModule, torch.nn.Linear):
    """Stands in for `torch.nn.Linear`, with the weight and bias held by a server.

    Calls are pinned to the weight's version, so a later upload never changes their results.

    Args:
        weight: The name of a weight on the server, or what an upload returned.
        activation: Q, in place of the weight's own.
        placement: "mapped" runs the kernels in this process, on the server's own copy of the
            weight. "remote" sends X to the server. "auto" is mapped where that is possible.
        timeout: Of each remote call, in seconds.
        device, dtype: As for `torch.nn.Linear`. Y has the device and the type of X in any case.
    """

    _bias: Tensor | None  # Once it has been asked for.

    def __init__(
        self,
        client: Client,
        weight: str | WeightInfo,
        *,
        activation: str | Activation | None = None,
        placement: str = "auto",
        timeout: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        site = Site(client, placement, timeout)
        self._start(site, site.attach(weight, device, activation), activation, dtype)

    @classmethod
    def _of(
        cls, site: Site, attached: Attached, activation: str | Activation | None, dtype: torch.dtype
    ) -> Self:
        layer = cls.__new__(cls)
        layer._start(site, attached, activation, dtype)
        return layer

    def _start(
        self,
        site: Site,
        attached: Attached,
        activation: str | Activation | None,
        dtype: torch.dtype | None,
    ) -> None:
        info = attached.info
        if info.l != 1:
            raise invalid(f"{info.name} is a stack of {info.l}; a layer is one matrix")
        RemoteModule.__init__(self, site, attached, dtype)
        self.in_features, self.out_features = info.k, info.n
        self._activation = activation
        self._has_bias = info.has_bias

    def forward(self, input: Tensor) -> Tensor:
        x = self._prepared(input)
        y = self._attached.gemm(x)
        return y.double() if x.dtype is torch.float64 else y

    @property
    def info(self) -> WeightInfo:
        return self._attached.info

    @property
    def activation(self) -> str | Activation | None:
        return self._activation

    @activation.setter
    def activation(self, activation: str | Activation | None) -> None:
        self._attach_anew(activation=activation)

    @property
    def weight(self) -> Tensor:
        """Tells its shape, type and device, but has no values."""
        shape = self.out_features, self.in_features
        return absent_weight(self.info.name, shape, self._dtype, self._attached.device)

    @property
    def bias(self) -> Tensor | None:
        """A copy of the server's."""
        if not self._has_bias:
            return None
        if torch.compiler.is_compiling():
            return self._fetch_bias(self._attached).to(self._dtype)
        if self._bias is None:
            with torch.inference_mode(False):
                self._bias = self._fetch_bias(self._attached)
        return self._bias.to(self._dtype, copy=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("client", "info"):
            self._attach_anew(**{name: value})
        elif name not in ("weight", "bias"):
            super().__setattr__(name, value)
        elif value is not None and not isinstance(value, AbsentWeight) and value.numel():
            message = f"setting the {name} of {self.info.name} has no effect: it is on a server"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def reset_parameters(self) -> None:
        """There are none."""

    def extra_repr(self) -> str:
        sizes = f"{self.in_features} -> {self.out_features}"
        return f"{self.info.name!r}, {sizes}, {self.info.format}, {self.placement}"

    def _hold(self, attached: Attached) -> None:
        super()._hold(attached)
        self._bias = None

    def _plan_refill(self, renewed: Mapping[Attached, Attached]) -> Callable[[], object] | None:
        bias, new = self._bias, renewed.get(self._attached)
        if bias is None or new is None:
            return None
        if new.handle is self._attached.handle:  # It is mapped, and works once it has taken over.
            return lambda: bias.copy_(self._fetch_bias(new))
        return functools.partial(bias.copy_, self._fetch_bias(new))

    def _fetch_bias(self, attached: Attached) -> Tensor:
        zeros = torch.zeros(self.in_features, dtype=torch.float32, device=attached.device)
        return attached.gemm(zeros)

    def _attach_anew(self, **changes: Any) -> None:
        site = Site(changes.get("client", self.client), self._site.placement, self._site.timeout)
        activation = changes.get("activation", self._activation)
        attached = site.attach(changes.get("info", self.info), self._attached.device, activation)
        self._site, self._activation = site, activation
        self._hold(attached)


class SharedProduct:
    """Lets the layers that make up one weight multiply once when they are given the same X."""

    def __init__(self, x_is_left_alone: bool) -> None:
        """`x_is_left_alone`: The layers' parent is known not to write to X between its calls."""
        self.x_is_left_alone = x_is_left_alone
        self.users = 0
        # X, what else decides Y, Y, and a bit for each user that has yet to take its part.
        # It is replaced as a whole, so that threads may at worst multiply again.
        self._last: tuple[Tensor, object, Tensor, int] | None = None

    def __deepcopy__(self, _: object) -> "SharedProduct":
        copy = SharedProduct(self.x_is_left_alone)
        copy.users = self.users
        return copy

    def forget(self) -> None:
        self._last = None

    def of(self, attached: Attached, given: Tensor, x: Tensor, user: int, has_hook: bool) -> Tensor:
        """`x` is `given`, or its cast under autocast."""
        if not (torch.compiler.is_compiling() or given.is_inference()):
            state = given._version, x.dtype
        elif has_hook:  # Nothing counts the writes to such a tensor, and a hook may make one.
            self.forget()
            return attached.gemm(x)
        elif self.x_is_left_alone:
            state = -1, x.dtype
        else:
            return attached.gemm(x)
        last, bit = self._last, 1 << user
        if last is not None and last[0] is given and last[1] == state and last[3] & bit:
            y, waiting = last[2], last[3] ^ bit
        else:
            y, waiting = attached.gemm(x), ((1 << self.users) - 1) ^ bit
        self._last = (given, state, y, waiting) if waiting else None
        return y


class RemoteRows(RemoteLinear):
    """A layer that is some of a weight's rows, as k_proj is of qkv_proj."""

    def _select(self, rows: Sequence[int], has_bias: bool, product: SharedProduct) -> None:
        self.out_features = len(rows)
        self._has_bias = has_bias
        self._product, self._user = product, product.users
        product.users += 1
        self._first = rows[0]
        self._order: Tensor | None = None
        if list(rows) != list(range(self._first, self._first + len(rows))):
            self._order = torch.tensor(rows, device=self._attached.device)

    def forward(self, input: Tensor) -> Tensor:
        x = self._prepared(input)
        y = self._own_part(self._product.of(self._attached, input, x, self._user, is_watched(self)))
        return y.double() if x.dtype is torch.float64 else y

    def _own_part(self, y: Tensor) -> Tensor:
        if self._order is not None:
            return y.index_select(-1, self._order)
        return y.narrow(-1, self._first, self.out_features).contiguous()  # Models `view` it.

    def _renew(self, renewed: Mapping[Attached, Attached], holds: tuple[HeldModel, ...]) -> None:
        super()._renew(renewed, holds)
        self._product.forget()

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        if self._order is not None:
            self._order = self._order.to(device)

    def _fetch_bias(self, attached: Attached) -> Tensor:
        return self._own_part(super()._fetch_bias(attached))

    def _attach_anew(self, **changes: Any) -> None:
        super()._attach_anew(**changes)
        # Its product now differs from its partners'.
        self._product, self._user = SharedProduct(x_is_left_alone=False), 0
        self._product.users = 1

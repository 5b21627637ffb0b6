"""What all modules whose weights are on a server have in common."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypedDict

import torch
from torch import Tensor
from torch.nn.modules import module as every_module

from blockgemm._client import Client
from blockgemm._errors import invalid
from blockgemm._models import HeldModel
from blockgemm._operators.attach import PLACEMENTS, Attached, attach
from blockgemm._options import Activation
from blockgemm._results import WeightInfo

_MARKER = "marker"
_NOT_SAVED = (
    "this state dict lacks the weights that are on a blockgemm server; "
    "to save a whole model, do so before offloading it"
)
_FORWARD_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


class Quantization(TypedDict):
    """What a user may choose for the weights that are uploaded, as `upload` takes it."""

    format: str
    activation: str | Activation | None
    group_size: int | None
    zero_points: bool


def quantization_of(
    format: str | None,
    activation: str | Activation | None,
    group_size: int | None,
    zero_points: bool,
) -> Quantization | None:
    """None where the weights are on the server already."""
    if format:
        return Quantization(
            format=format, activation=activation, group_size=group_size, zero_points=zero_points
        )
    if group_size is not None or zero_points:
        raise invalid('group_size and zero_points need format="int4"')
    return None


class Site:
    """Attaches weights for one caller, with the same settings for each."""

    def __init__(self, client: Client, placement: str, timeout: float | None) -> None:
        if placement not in PLACEMENTS:  # Before anything is uploaded.
            raise invalid(f"placement is {placement!r}; it must be one of {', '.join(PLACEMENTS)}")
        self.client, self.placement, self.timeout = client, placement, timeout
        self._server_device: str | None = None

    def __deepcopy__(self, _: object) -> Self:
        return self

    def attach(
        self,
        weight: str | WeightInfo,
        device: torch.device | str | None,
        activation: str | Activation | None = None,
    ) -> Attached:
        """`device` is where the layer is now. It may be unknown, or meta."""
        if device is None or torch.device(device).type == "meta" or self.placement == "mapped":
            device = self._likely_device(device)
        return attach(
            self.client,
            weight,
            device=device,
            placement=self.placement,
            activation=activation,
            timeout=self.timeout,
        )

    def _likely_device(self, device: torch.device | str | None) -> torch.device | str:
        """Where X will be. A wrong guess is put right by `.to()`, or by the first call."""
        kind = None if device is None else torch.device(device).type
        if device is not None and kind == "cuda":
            return device
        # With no sign that the GPU is wanted, a guess must not make this process open it.
        wanted = self.placement == "mapped" or (kind == "meta" and self.placement == "auto")
        if torch.cuda.is_initialized() or (wanted and torch.cuda.is_available()):
            self._server_device = self._server_device or self.client.info().device
            if self._server_device != "cpu":
                return "cuda"
        return "cpu"


class RemoteModule(torch.nn.Module):
    """Follows the model from device to device, and says so when it is saved without weights."""

    _is_hf_initialized = True  # Keeps transformers from drawing random weights for it.
    _replaced: tuple[str, ...] = ("weight", "bias")  # The parameters that it stands in for.
    _held_models: tuple[HeldModel, ...] = ()  # They keep its versions on the server.

    def __init__(self, site: Site, attached: Attached, dtype: torch.dtype | None) -> None:
        torch.nn.Module.__init__(self)
        self._site = site
        self._dtype = dtype or torch.get_default_dtype()
        self._hold(attached)

    @property
    def client(self) -> Client:
        return self._site.client

    @property
    def placement(self) -> str:
        """Either "mapped" or "remote"."""
        return self._attached.placement

    def take_over(self, original: torch.nn.Module, *replaced: str) -> None:
        """Keeps the hooks, mode and attributes of `original`, but for the `replaced` parameters."""
        own, theirs = self.__dict__, original.__dict__
        self._replaced = replaced
        dropped = {name.partition(".")[0] for name in replaced}
        # The very dictionaries, so that a hook's handle still removes it.
        own.update({key: theirs[key] for key in (*_FORWARD_HOOKS, "training")})
        for key in ("_parameters", "_buffers", "_modules"):
            own[key].update({name: v for name, v in theirs[key].items() if name not in dropped})
        own["_non_persistent_buffers_set"] |= theirs["_non_persistent_buffers_set"]
        for key, value in theirs.items():
            if key not in own and not hasattr(type(self), key):
                own[key] = value

    def _hold(self, attached: Attached) -> None:
        self._attached = attached
        self._device_type = attached.device.type
        # Code finds a model's type and device by `next(model.parameters())`. This is never saved.
        empty = torch.empty(0, dtype=self._dtype, device=attached.device)
        self._parameters[_MARKER] = torch.nn.Parameter(empty, requires_grad=False)

    def _attachments(self) -> tuple[Attached, ...]:
        return (self._attached,)

    def _plan_refill(self, renewed: Mapping[Attached, Attached]) -> Callable[[], object] | None:
        """Returns a step that updates, in place, its copy of a tensor that a CUDA graph may read.

        Any call to a server is made now, while a refresh can still fail without harm.
        """
        return None

    def _renew(self, renewed: Mapping[Attached, Attached], holds: tuple[HeldModel, ...]) -> None:
        """Takes the new versions of any of its weights, and the holds that keep them."""
        own = self.__dict__  # Module.__setattr__ is slow, and a refresh has hundreds of layers.
        own["_attached"], own["_held_models"] = renewed.get(self._attached, self._attached), holds

    def _move(self, device: torch.device) -> None:
        self._hold(self._attached.to(device))

    def _prepared(self, x: Tensor) -> Tensor:
        """X as it is to be multiplied. This is on every call's path."""
        if x.device != self._attached.device and not torch.compiler.is_compiling():
            self._move(x.device)
        if torch.is_autocast_enabled(self._device_type) and x.dtype is not torch.float64:
            return x.to(torch.get_autocast_dtype(self._device_type))
        return x

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Every `.to()`, `.cuda()`, `.half()` and `.to_empty()` ends here."""
        marker = fn(torch.empty(0, dtype=self._dtype, device=self._attached.device))
        self._dtype = marker.dtype
        self._move(self._attached.device if marker.is_meta else marker.device)
        with self._unmarked():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        warnings.warn(_NOT_SAVED, RuntimeWarning, stacklevel=1)
        with self._unmarked():
            super()._save_to_state_dict(*arguments, **options)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """peft loads with strict=False, which would pass over what an adapter has for this one."""
        given = [prefix + name for name in self._replaced if prefix + name in state]
        if ".modules_to_save." in prefix or (given and prefix.endswith(".base_layer.")):
            raise invalid(
                f"the adapter replaces {prefix.rstrip('.')}, which is on a blockgemm server; "
                "load the adapter before offloading, or exclude that layer"
            )
        if given:
            message = "loading a state dict has no effect on weights that are on a blockgemm server"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        with self._unmarked():
            super()._load_from_state_dict(state, prefix, *rest)

    @contextmanager
    def _unmarked(self) -> Iterator[None]:
        marker = self._parameters.pop(_MARKER)
        try:
            yield
        finally:
            self._parameters[_MARKER] = marker


def is_watched(module: torch.nn.Module) -> bool:
    """Whether something would miss it if the module were not called."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )

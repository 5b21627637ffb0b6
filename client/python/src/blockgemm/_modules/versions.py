"""Keeps all of a torch model's stand-ins at one version of each model on the server."""

import gc
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import torch
from grpc import StatusCode

from blockgemm._client import Client
from blockgemm._errors import Error
from blockgemm._models import UNNAMED, HeldModel
from blockgemm._modules.base import RemoteModule
from blockgemm._operators.attach import Attached
from blockgemm._results import ModelInfo, WeightInfo
from blockgemm._upload import Uploads

T = TypeVar("T")

_STALE_GRAPHS = (
    "refresh could not keep some weights in place, so earlier CUDA graphs must not be replayed: "
    'capture them again, and call torch.compiler.reset() if mode="reduce-overhead" made any'
)


class Snapshot:
    """Holds each model that has a wanted weight.

    Attributes:
        seen: Their names, with those of the models that count as single weights.
        weights: All of theirs, by name.
    """

    def __init__(self, client: Client, wanted: Callable[[ModelInfo], bool]) -> None:
        self.weights: dict[str, WeightInfo] = {}
        self._holds: dict[str, HeldModel | Error] = {}
        models = [model for model in _models_of(client) if wanted(model)]
        self.seen = {model.name for model in models}
        loose = {each.name for each in models if each.fingerprint == UNNAMED and not each.whole}
        for model in {each.name: each for each in models if each.name not in loose}.values():
            try:
                hold = client.hold(model.name)
            except Error as error:  # It matters only if one of its weights comes to be used.
                self._holds |= dict.fromkeys(model.weights, error.with_traceback(None))
            else:
                self._holds |= dict.fromkeys(hold.weights, hold)
                self.weights |= hold.weights

    def holds_of(self, names: Iterable[str]) -> tuple[HeldModel, ...]:
        """Fails if one of these weights belongs to a model that is not whole."""
        holds = {}
        for hold in filter(None, map(self._holds.get, names)):
            if isinstance(hold, Error):
                raise Error(hold.code, hold.message)
            holds[hold.info.name] = hold
        return tuple(holds.values())


def check_same_versions(
    modules: Iterable[torch.nn.Module], client: Client, holds: Iterable[HeldModel]
) -> None:
    """An update may come between `offload` and `offload_experts`."""
    stand_ins = [m for m in modules if isinstance(m, RemoteModule) and m.client is client]
    for hold in holds:
        for info in (each.info for module in stand_ins for each in module._attachments()):
            if hold.weights.get(info.name, info).version != info.version:
                raise Error(
                    StatusCode.FAILED_PRECONDITION,
                    f'the model "{hold.info.name}" has changed since {info.name} was attached; '
                    "call blockgemm.torch.refresh first",
                )


def publish(
    client: Client,
    prefix: str,
    model_name: str | None,
    names: Collection[str],
    send: Callable[[Uploads], T],
) -> tuple[T, tuple[HeldModel, ...]]:
    """Has `send` upload the weights of these names as one update, and holds the result."""
    models = {model.name: model for model in _models_of(client)}
    owners = [name for name, model in models.items() if not model.weights.keys().isdisjoint(names)]
    if not names or (model_name is None and len(owners) > 1):
        return send(client), ()
    name = model_name or next(iter(owners), prefix.rstrip("./") or "default")
    previous = models.get(name)
    named = model_name or (previous and previous.fingerprint != UNNAMED)

    def update(in_place: bool) -> T:
        fingerprint = "" if named else UNNAMED
        with client.update(name, fingerprint=fingerprint, keep_others=True, in_place=in_place) as u:
            return send(u)

    try:
        result = update(in_place=False)
    except Error as error:
        if error.code == StatusCode.UNIMPLEMENTED:
            return send(client), ()
        if error.code != StatusCode.RESOURCE_EXHAUSTED or owners not in ([], [name]):
            raise
        replaced = [each for each in client.list(prefix) if each.name in names]
        if not replaced or (previous and previous.mapped_bytes):  # It would free nothing.
            raise
        message = f"replacing {name} weight by weight, for lack of room for both: {error.message}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)
        result = update(in_place=True)
    try:
        return result, (client.hold(name),)
    except Error as error:
        if error.code != StatusCode.FAILED_PRECONDITION:
            raise
        return result, ()  # These weights are sound, whatever became of its others.


def refresh(model: torch.nn.Module) -> list[str]:
    """Moves `model` to the versions that its weights now have, and returns the names that changed.

    Call it between steps. If it fails, the model keeps the versions that it had. Mapped weights
    keep their addresses, so CUDA graphs compute with the new values. Where they cannot, it warns.
    """
    # The new versions' objects could set off a full collection, which takes hundreds of
    # milliseconds once torch is imported. By the end the old ones are freed, and offset them.
    collecting = gc.isenabled()
    try:
        if collecting:  # Else another thread's refresh may be about to enable it for good.
            gc.disable()
        return _refresh(model)
    finally:
        if collecting:
            gc.enable()


def _refresh(model: torch.nn.Module) -> list[str]:
    by_client: dict[Client, list[RemoteModule]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, RemoteModule):
            by_client[module.client].append(module)
    renewed: dict[Attached, Attached] = {}
    holds = {}
    refills: list[Callable[[], object]] = []
    for client, modules in by_client.items():
        attachments = {each: None for module in modules for each in module._attachments()}
        current, holds[client] = _current(client, {each.info.name for each in attachments})
        for old in attachments:
            new = current[old.info.name]
            if new.version != old.info.version:
                _check_fit(old.info, new)
                renewed[old] = old.at(new)
        refills += filter(None, (module._plan_refill(renewed) for module in modules))
        client._settle()  # Calls that are queued in a stream need the old versions.

    def switch() -> None:
        for old, new in renewed.items():
            new.take_over(old)
        for client, modules in by_client.items():
            for module in modules:
                module._renew(renewed, holds[client])
        for refill in refills:
            refill()

    try:
        switch()
    except KeyboardInterrupt:  # The old versions are partly gone, so there is no way back.
        switch()
        raise
    if any(new.handle is not old.handle and new.handle.is_cuda for old, new in renewed.items()):
        warnings.warn(_STALE_GRAPHS, RuntimeWarning, stacklevel=3)
    return sorted({each.info.name for each in renewed})


def _current(
    client: Client, names: set[str]
) -> tuple[dict[str, WeightInfo], tuple[HeldModel, ...]]:
    snapshot = Snapshot(client, lambda model: not names.isdisjoint(model.weights))
    holds = snapshot.holds_of(names)
    single = {name: client.get(name) for name in sorted(names - snapshot.weights.keys())}
    # Those were asked for one by one, and a model's first commit may have come between them.
    for model in _models_of(client) if single else ():
        if model.name not in snapshot.seen and not single.keys().isdisjoint(model.weights):
            return _current(client, names)
    return snapshot.weights | single, holds


def _check_fit(old: WeightInfo, new: WeightInfo) -> None:
    if (old.shape, old.has_bias) != (new.shape, new.has_bias):
        raise Error(
            StatusCode.FAILED_PRECONDITION,
            f"{new.name} is now {list(new.shape)} with bias={new.has_bias} on the server, but "
            f"{list(old.shape)} with bias={old.has_bias} in the model",
        )


def _models_of(client: Client) -> list[ModelInfo]:
    try:
        return client.models()
    except Error as error:
        if error.code != StatusCode.UNIMPLEMENTED:
            raise
        return []

"""Models: lists of weights that are replaced in one step."""

import contextlib
import os
import secrets
import socket
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from grpc import StatusCode

from blockgemm import _shards
from blockgemm._errors import Error
from blockgemm._management import Management
from blockgemm._options import text
from blockgemm._placement import Placement
from blockgemm._results import ModelInfo, WeightInfo, is_spread
from blockgemm._transport.connection import Connection, Dialogue
from blockgemm._transport.native import NativeReplicas
from blockgemm._transport.replicas import Replicas, on_each
from blockgemm._upload import Upload, Uploads
from blockgemm.v1 import blockgemm_pb2 as pb

# The fingerprint of a model that `offload` had to name. Its user may know nothing of models, so
# once a single weight of it is replaced or deleted, it counts as so many single weights.
UNNAMED = "unnamed"

_WEIGHTS_PER_MESSAGE = 1000


class ModelUpdate(Uploads):
    """A model's next version, from `Client.update`. Several threads may upload at once.

    Attributes:
        info: The model, once it is committed.
    """

    info: ModelInfo

    def __init__(self, client: Management, stage_in: str, placement: Placement | None) -> None:
        self._client, self._stage_in, self._placement = client, stage_in, placement
        # None from the start of an upload until it succeeds.
        self._versions: dict[str, str | None] = {}
        self._ended = False

    def keep(self, weight: str | WeightInfo) -> WeightInfo:
        """Takes a weight that the server has into the new version, without sending it."""
        self._expect(weight)
        info = self._client.get(weight) if isinstance(weight, str) else weight
        self._versions[info.name] = info.version
        return info

    def _upload(self, upload: Upload, timeout: float | None) -> WeightInfo:
        upload.header.update = self._stage_in
        if self._placement is None:
            return self.keep(self._client._upload(upload, timeout))
        self._client._settle()
        return self.keep(self._placement.upload(upload, self._client._uploads, timeout))

    def _expect(self, weight: object) -> None:
        if self._ended:
            raise Error(StatusCode.FAILED_PRECONDITION, "the update has ended")
        self._versions[weight.name if isinstance(weight, WeightInfo) else str(weight)] = None

    def _steps_for(self, address: str, keep_others: bool) -> list[pb.UpdateModelRequest]:
        """Those that list the model's weights to one server."""
        versions = {}
        for name, version in self._versions.copy().items():
            if version is None:
                message = f"the upload of {name} has not succeeded, so nothing was committed"
                raise Error(StatusCode.FAILED_PRECONDITION, message)
            versions[name] = version
        if self._placement is None:
            weights = [pb.ModelWeight(name=name, version=each) for name, each in versions.items()]
        else:
            weights = self._placement.list_for(address, versions, keep_others)
        return [
            pb.UpdateModelRequest(
                add=pb.AddWeights(weights=weights[at : at + _WEIGHTS_PER_MESSAGE])
            )
            for at in range(0, len(weights), _WEIGHTS_PER_MESSAGE)
        ]


class HeldModel:
    """One version of a whole model, from `Client.hold`. It is held until closed or collected.

    Attributes:
        info: The model, as it was when the hold began.
        weights: By name. Calls that pin these versions outlast the model's updates.
    """

    def __init__(
        self, info: ModelInfo, weights: Iterable[WeightInfo], dialogues: Iterable[Dialogue]
    ) -> None:
        self.info = info
        self.weights = {weight.name: weight for weight in weights}
        self._dialogues = list(dialogues)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def close(self) -> None:
        dialogues, self._dialogues = self._dialogues, []
        _close(dialogues)


class Models(Management):
    """The part of `Client` that manages models. A server from before them is UNIMPLEMENTED."""

    _holds: weakref.WeakSet[HeldModel]

    @contextlib.contextmanager
    def update(
        self,
        name: str,
        *,
        fingerprint: str = "",
        keep_others: bool = False,
        in_place: bool = False,
        timeout: float | None = None,
    ) -> Iterator[ModelUpdate]:
        """Makes or replaces a model, in one step at the end of the `with` block.

        No call sees the block's uploads before that. An exception, or the death of this process,
        leaves the server as it was.

        Args:
            fingerprint: Up to 128 characters that tell which checkpoint this is.
            keep_others: The model's weights that are not uploaded or kept stay in it. By default
                they are deleted.
            in_place: For a server that has no room for both versions. Each upload replaces its
                weight at once, and the model is not whole until the end.
            timeout: For the start and for the commit, in seconds.
        """
        begin = pb.BeginUpdate(name=text(name, "name"), id=secrets.token_hex(16))
        commit = pb.CommitUpdate(
            fingerprint=text(fingerprint, "fingerprint"),
            keep_others=keep_others and not self._copies,  # A placement lists them itself.
        )
        if in_place and (name, UNNAMED) in ((m.name, m.fingerprint) for m in self.models()):
            # Without that fingerprint, nobody attaches to a part of it.
            with self.update(name, keep_others=True, timeout=timeout):
                pass
        placement = None
        if self._copies:
            assert isinstance(self._replicas, NativeReplicas)
            placement = Placement(self._replicas, begin.name, timeout)
        dialogues, failures = self._replicas.every(lambda s: s.open("UpdateModel", timeout))

        def send(steps: Mapping[str, list[pb.UpdateModelRequest]]) -> dict[str, list[Any]]:
            replies, failed = on_each(
                {address: address for address in dialogues},
                lambda address: [dialogues[address].ask(each, timeout) for each in steps[address]],
            )
            if failed:
                raise self._replicas.failure(failed, succeeded=len(replies))
            return replies

        update = ModelUpdate(self, "" if in_place else begin.id, placement)
        try:
            if failures:
                raise self._replicas.failure(failures, succeeded=len(dialogues))
            send({address: [pb.UpdateModelRequest(begin=begin)] for address in dialogues})
            with self._uploads:
                yield update
            if placement is not None:
                placement.reread(timeout)
            send({address: update._steps_for(address, keep_others) for address in dialogues})
            self._settle()
            last = send({address: [pb.UpdateModelRequest(commit=commit)] for address in dialogues})
            update.info = _agreed({address: reply.model for address, (reply,) in last.items()})
        finally:
            update._ended = True
            _close(dialogues.values())

    def hold(self, name: str, *, timeout: float | None = None) -> HeldModel:
        """Has the server keep the model's current version through updates, while it has room.

        Fails with FAILED_PRECONDITION if the model is not whole, or replicas differ on it.
        """
        host = ascii(socket.gethostname())[1:-1][:64]
        request = pb.HoldModelRequest(name=text(name, "name"), holder=f"{host} pid {os.getpid()}")

        def hold_on(server: Connection) -> tuple[Dialogue, pb.HoldModelResponse]:
            dialogue = server.open("HoldModel", timeout)
            return dialogue, dialogue.ask(request, timeout)

        held, failures = self._replicas.every(hold_on)
        if not held:  # Otherwise pinned calls pass over the replicas that failed.
            raise Replicas.summary(failures, succeeded=0)
        dialogues, replies = zip(*held.values(), strict=True)
        try:
            info = _agreed({address: reply.model for address, (_, reply) in held.items()})
            if not self._copies and any(is_spread(reply.model) for reply in replies):
                fault = "is spread over servers; give the client their addresses, and copies"
                raise Error(StatusCode.FAILED_PRECONDITION, f'the model "{name}" {fault}')
            if not info.whole:
                fault = f"lack {len(info.missing)} of its weights, such as {info.missing[0]}"
                message = f'the model "{name}" is not whole: the servers that answer {fault}'
                raise Error(StatusCode.FAILED_PRECONDITION, message)
        except Error:
            _close(dialogues)
            raise
        weights = (WeightInfo._decode(each) for reply in replies for each in reply.weights)
        hold = HeldModel(info, _shards.join_weights(weights, info.weights.items()), dialogues)
        self._holds.add(hold)
        return hold

    def models(self, *, timeout: float | None = None) -> list[ModelInfo]:
        """By name. A model on which replicas differ comes once for each state that it is in."""
        lists, failures = self._replicas.every(
            lambda server: server.ask_for_all("ListModels", iter([pb.ListModelsRequest()]), timeout)
        )
        if not lists:
            raise Replicas.summary(failures, succeeded=0)
        alike: dict[tuple[str, ...], dict[str, pb.ModelInfo]] = {}
        for address, models in lists.items():
            for model in models:
                lacks = () if self._copies or is_spread(model) else model.missing
                alike.setdefault((model.name, model.version, *lacks), {})[address] = model
        return [ModelInfo._decode(alike[key]) for key in sorted(alike)]

    def delete_model(self, name: str, *, timeout: float | None = None) -> None:
        """Deletes its weights too, and the versions that are held."""
        self._delete("DeleteModel", pb.DeleteModelRequest(name=text(name, "name")), timeout)


def _agreed(models: dict[str, pb.ModelInfo]) -> ModelInfo:
    info = ModelInfo._decode(models)
    if any(model.version != info.version for model in models.values()):
        each = ", ".join(f"{address} has {model.version}" for address, model in models.items())
        raise Error(
            StatusCode.FAILED_PRECONDITION,
            f'replicas differ on the model "{info.name}": {each}; repeat the update',
        )
    return info


def _close(dialogues: Iterable[Dialogue]) -> None:
    for dialogue in dialogues:
        dialogue.close()

"""The part of `Client` for single weights where it has `copies`. They go by the servers' models."""

import builtins
import contextlib
import threading
from collections.abc import Iterator

from grpc import StatusCode

from blockgemm import _shards
from blockgemm._errors import Error
from blockgemm._models import Models
from blockgemm._options import text
from blockgemm._results import ModelInfo, WeightInfo
from blockgemm._upload import Upload
from blockgemm.v1 import blockgemm_pb2 as pb


class Spread(Models):
    # Updates that overlap could give a layer's two weights different servers.
    _uploading: threading.Lock

    def get(self, name: str, *, timeout: float | None = None) -> WeightInfo:
        """Fails with FAILED_PRECONDITION if the servers that answer hold different versions."""
        if not self._copies:
            return super().get(name, timeout=timeout)
        listed = self.list(text(name, "name") or "", timeout=timeout)
        found = [each for each in listed if _shards.stack_of(each.name) == name]
        whole = [each for each in found if each.name == name]
        if len(whole) == 1:
            return whole[0]
        if not found:
            raise Error(StatusCode.NOT_FOUND, f'no weight is named "{name}"')
        fault = "several versions" if whole else "only some shards"
        message = f'the servers that answer have {fault} of "{name}"; repeat the upload'
        raise Error(StatusCode.FAILED_PRECONDITION, message)

    def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[WeightInfo]:
        """Every weight whose name starts with `prefix`, by name, on any server that answers.

        A name on which servers differ comes once for each of its versions.
        """
        weights = super().list(prefix, timeout=timeout)
        if not self._copies:
            return weights
        listed = (each for model in self.models(timeout=timeout) for each in model.weights.items())
        return _shards.join_weights(weights, listed)

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        owners = self._owners(name, timeout) if self._copies else []
        if not owners:
            super().delete(name, timeout=timeout)
            return
        shards = {each for m in owners for each, _ in _shards.shards_in(name, m.weights[name])}
        for piece in [name, *sorted(shards)]:
            with _unless_absent():
                super().delete(piece, timeout=timeout)
        with _unless_absent():
            self._delete_if_empty(owners[0].name, timeout)

    def _delete_if_empty(self, model: str, timeout: float | None) -> None:
        """A server that had no share of a model still lists it after its last weight has gone."""
        request = pb.GetModelRequest(name=model)
        listed, failures = self._replicas.every(lambda each: each.ask("GetModel", request, timeout))
        all_answered = all(error.code == StatusCode.NOT_FOUND for error in failures.values())
        if all_answered and listed and not any(each.device_bytes for each in listed.values()):
            self.delete_model(model, timeout=timeout)

    def _upload(self, upload: Upload, timeout: float | None) -> WeightInfo:
        """With `copies`, an update of the model that has the weight, or of one with its name."""
        if not self._copies:
            return super()._upload(upload, timeout)
        name = upload.header.name
        with self._uploading:
            model = next((each.name for each in self._owners(name, timeout)), name)
            with self.update(model, keep_others=True, timeout=timeout) as update:
                return update._upload(upload, timeout)

    def _owners(self, name: str, timeout: float | None) -> builtins.list[ModelInfo]:
        """The models that list a weight: one, unless servers differ."""
        return [model for model in self.models(timeout=timeout) if name in model.weights]


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if error.code != StatusCode.NOT_FOUND:
            raise

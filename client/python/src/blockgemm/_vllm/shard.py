"""One rank's weights on the server.

They are named under a digest of all that decides their values, so two models never meet. Once the
last is uploaded they get a seal: a tiny weight whose name is a digest of their names and versions.
An engine that attaches reads no tensor, and the seal is its proof that the model is whole.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from grpc import StatusCode

from blockgemm._client import Client
from blockgemm._errors import Error
from blockgemm._results import WeightInfo
from blockgemm._shards import stack_of
from blockgemm._upload import Uploads

_SAMPLES, _SAMPLE_BYTES = 64, 4096


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _legal(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", name)


def fingerprint(files: Iterable[str]) -> str:
    """Tells checkpoints apart without reading them whole."""
    return _digest(sorted(_identify(Path(file)) for file in files))


def _identify(file: Path) -> str:
    target = file.resolve()
    status = target.stat()
    # The Hugging Face cache names a file for its SHA-256, which is the same on every host.
    is_blob = target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name)
    # A fine-tune has its base's sizes, and container images often give all files one time.
    samples = hashlib.sha256()
    with target.open("rb", buffering=0) as reader:
        for index in range(_SAMPLES):
            reader.seek(status.st_size * index // _SAMPLES)
            samples.update(reader.read(_SAMPLE_BYTES))
    stamp = target.name if is_blob else status.st_mtime_ns
    return f"{file.name} {status.st_size} {stamp} {samples.hexdigest()}"


class Shard:
    """Looks at what the server holds, once.

    Attributes:
        prefix: Of every name.
        weights: By their names on the server. Empty until the shard is whole.
    """

    def __init__(self, client: Client, model: str, identity: object) -> None:
        self.client = client
        self.prefix = f"vllm/{_legal(Path(model).name)[:48]}/{_digest(identity)}/"
        self._seal_prefix = self.prefix + "seal/"
        listed = client.list(self.prefix)
        self._seals = [each.name for each in listed if each.name.startswith(self._seal_prefix)]
        # A spread stack is listed by its shards only if some of those are lost.
        found = [w for w in listed if w.name not in self._seals and stack_of(w.name) == w.name]
        self.weights = {each.name: each for each in found} if self._is_whole(found) else {}

    def name(self, layer: str) -> str:
        return self.prefix + _legal(layer)

    @contextlib.contextmanager
    def uploads(self) -> Iterator[Uploads]:
        """Where to upload. Weights that are spread over servers must be a model there."""
        if self.client._copies:
            with self.client.update(self.prefix.rstrip("/")) as update:
                yield update
        else:
            with self.client._uploads:
                yield self.client

    def seal(self, weights: list[WeightInfo]) -> None:
        seal = self._seal_of(weights)
        self.client.upload(seal, np.zeros((1, 32), np.float32), format="mxfp8")
        for stale in set(self._seals) - {seal}:
            self.client.delete(stale)
        self.weights = {each.name: each for each in weights}

    def foreign(self, fault: str) -> Error:
        return Error(
            StatusCode.FAILED_PRECONDITION,
            f"the server's weights under {self.prefix} are not this model's: {fault}. "
            "Delete them, and the engine will load them again",
        )

    def _seal_of(self, weights: list[WeightInfo]) -> str:
        versions = sorted((each.name, each.version) for each in weights)
        return f"{self._seal_prefix}{len(weights)}-{_digest(versions)}"

    def _is_whole(self, found: list[WeightInfo]) -> bool:
        """A load that was cut short is repeated. Weights that somebody replaced are left alone."""
        if self._seal_of(found) in self._seals:
            return True
        counts = [seal.removeprefix(self._seal_prefix).partition("-")[0] for seal in self._seals]
        if any(count.isdigit() and int(count) <= len(found) for count in counts):
            raise self.foreign("some have changed since they were loaded")
        return False

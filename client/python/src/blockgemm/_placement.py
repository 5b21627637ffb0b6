"""Which servers get each weight of an update, for a client with `copies`."""

from collections.abc import Mapping

from grpc import StatusCode

from blockgemm import _shards
from blockgemm._errors import Error
from blockgemm._options import bounded
from blockgemm._results import WeightInfo
from blockgemm._transport.connection import Connection
from blockgemm._transport.local_upload import LocalUploads
from blockgemm._transport.native import NativeReplicas
from blockgemm._upload import Upload
from blockgemm.v1 import blockgemm_pb2 as pb


class Placement:
    """client/core/spread/placement.h makes the decisions. Thread-safe."""

    def __init__(self, replicas: NativeReplicas, model: str, timeout: float | None) -> None:
        from blockgemm import _core  # Such a client has it.

        self._core, self._replicas = _core, replicas
        self._handle = _core.open_placement(replicas.handle, model, bounded(timeout))

    def upload(self, upload: Upload, uploads: LocalUploads, timeout: float | None) -> WeightInfo:
        name = upload.header.name
        placed = self._core.place(self._handle, name, upload.matrices, upload.code_bytes)
        pieces = [(upload.piece(own, first, count), at) for own, first, count, at in placed]
        infos: dict[int, WeightInfo] = {}

        def send(server: Connection) -> None:
            for index, (piece, servers) in enumerate(pieces):
                if server.address in servers:
                    infos[index] = WeightInfo._decode(uploads.send(server, piece, timeout))

        done, failures = self._replicas.every(send)
        if failures:
            raise self._replicas.failure(failures, succeeded=len(done))
        if len(infos) < len(pieces):
            raise Error(StatusCode.UNAVAILABLE, "the servers have changed since the update began")
        shards = [infos[index] for index in sorted(infos)]
        return _shards.join_shards(name, shards) if shards[1:] else shards[0]

    def reread(self, timeout: float | None) -> None:
        self._core.reread(self._handle, self._replicas.handle, bounded(timeout))

    def list_for(
        self, address: str, versions: Mapping[str, str], keep_others: bool
    ) -> list[pb.ModelWeight]:
        listed = self._core.list_for(self._handle, address, dict(versions), bool(keep_others))
        return [
            pb.ModelWeight(name=name, version=version, fingerprint=fingerprint, elsewhere=elsewhere)
            for name, version, fingerprint, elsewhere in listed
        ]

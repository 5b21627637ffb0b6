"""The part of `Client` that manages weights and tactics."""

import builtins
from collections.abc import Callable
from typing import Any

import grpc

from blockgemm._errors import Error, invalid
from blockgemm._options import (
    ACCUMULATIONS,
    ELEMENTS,
    FORMATS,
    Activation,
    encode_activation,
    encode_scale_groups,
    text,
)
from blockgemm._results import Measurement, ServerInfo, Tactic, WeightInfo, WeightShape
from blockgemm._transport.connection import Connection
from blockgemm._transport.local_upload import LocalUploads
from blockgemm._transport.replicas import Replicas
from blockgemm._upload import Upload, Uploads
from blockgemm.v1 import blockgemm_pb2 as pb


class Management(Uploads):
    _replicas: Replicas
    _copies: int
    _uploads: LocalUploads
    # Waits for the calls that are queued in GPU streams, and raises the failure of any.
    _settle: Callable[[], None] = staticmethod(lambda: None)

    def get(self, name: str, *, timeout: float | None = None) -> WeightInfo:
        infos, failures = self._agreed(name, timeout)
        if not infos:
            raise Replicas.summary(failures, succeeded=0)
        return WeightInfo._decode(infos[0])

    def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[WeightInfo]:
        lists, failures = self._replicas.every(lambda server: _list(server, prefix, timeout))
        if not lists:
            raise Replicas.summary(failures, succeeded=0)
        found = {(info.name, info.version): info for each in lists.values() for info in each}
        return [WeightInfo._decode(found[key]) for key in sorted(found)]

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        self._delete("DeleteWeights", pb.DeleteWeightsRequest(name=text(name, "name")), timeout)
        self._check_alike(name, timeout)

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        return ServerInfo._decode(self._ask("GetServerInfo", pb.GetServerInfoRequest(), timeout))

    def tactics(
        self,
        weight: str | WeightShape,
        m: int,
        *,
        activation: str | Activation | None = None,
        accumulation: str | None = None,
        timeout: float | None = None,
    ) -> builtins.list[Tactic]:
        """The tactics that are valid for calls of `m` rows, the heuristic's choice first."""
        request = pb.ListTacticsRequest(problem=_problem(weight, m, activation, accumulation))
        reply = self._ask("ListTactics", request, timeout)
        return [Tactic._decode(tactic, reply.chosen) for tactic in reply.tactics]

    def tune(
        self,
        weight: str | WeightShape,
        m: int,
        *,
        activation: str | Activation | None = None,
        accumulation: str | None = None,
        keep: bool = False,
        timeout: float | None = None,
    ) -> builtins.list[Measurement]:
        """Times every valid tactic, fastest first. With `keep`, such calls get it from now on."""
        request = pb.TuneRequest(problem=_problem(weight, m, activation, accumulation), keep=keep)
        if keep and self._replicas.only is None:
            raise invalid("keep would change one replica alone; give that replica's own address")
        measurements = self._replicas.any(lambda server: _tune(server, request, timeout))
        return sorted(measurements, key=lambda measurement: measurement.seconds)

    def _ask(self, method: str, request: object, timeout: float | None) -> Any:
        return self._replicas.any(lambda server: server.ask(method, request, timeout))

    def _delete(self, method: str, request: object, timeout: float | None) -> None:
        self._settle()
        done, failures = self._replicas.every(lambda s: s.ask(method, request, timeout))
        # A replica that lacked it is as it should be, unless all did.
        real = {at: e for at, e in failures.items() if e.code != grpc.StatusCode.NOT_FOUND}
        if real:
            raise Replicas.summary(real, succeeded=len(done) + len(failures) - len(real))
        if not done:
            raise Replicas.summary(failures, succeeded=0)

    def _agreed(
        self, name: str, timeout: float | None
    ) -> tuple[builtins.list[pb.WeightInfo], dict[str, Error]]:
        """Each replica's `name`, and the failures of the rest. Raises if versions differ."""
        request = pb.GetWeightsRequest(name=text(name, "name"))
        infos, failures = self._replicas.every(lambda s: s.ask("GetWeights", request, timeout))
        if len({info.version for info in infos.values()}) > 1:
            each = ", ".join(f"{address} has {info.version}" for address, info in infos.items())
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                f'replicas differ on "{name}": {each}; repeat the upload',
            )
        return [*infos.values()], failures

    def _check_alike(self, name: str, timeout: float | None) -> None:
        """Replicas may take concurrent uploads and deletes in different orders."""
        if self._replicas.only is not None or self._copies:
            return
        infos, failures = self._agreed(name, timeout)
        lacking = [at for at, error in failures.items() if error.code == grpc.StatusCode.NOT_FOUND]
        if infos and lacking:
            raise Error(
                grpc.StatusCode.FAILED_PRECONDITION,
                f'replicas differ on "{name}": {lacking[0]} lacks it, and others have it; '
                "repeat the upload or the delete",
            )

    def _upload(self, upload: Upload, timeout: float | None) -> WeightInfo:
        self._settle()
        infos, failures = self._replicas.every(
            lambda server: self._uploads.send(server, upload, timeout)
        )
        if failures:
            raise Replicas.summary(failures, succeeded=len(infos))
        info = next(iter(infos.values()))
        if not upload.header.update:
            self._check_alike(info.name, timeout)
        return WeightInfo._decode(info)


def _list(server: Connection, prefix: str, timeout: float | None) -> list[pb.WeightInfo]:
    weights: list[pb.WeightInfo] = []
    request = pb.ListWeightsRequest(prefix=text(prefix, "prefix"))
    while True:
        page = server.ask("ListWeights", request, timeout)
        weights += page.weights
        if not page.next_page_token:
            return weights
        request.page_token = page.next_page_token


def _tune(server: Connection, request: pb.TuneRequest, timeout: float | None) -> list[Measurement]:
    steps = server.ask_for_all("Tune", iter([request]), timeout)
    return [Measurement(step.tactic.name, step.seconds) for step in steps]


def _problem(
    weight: str | WeightShape, m: int, activation: str | Activation | None, accumulation: str | None
) -> pb.Problem:
    problem = pb.Problem(
        m=m,
        activation=encode_activation(activation),
        accumulation=ACCUMULATIONS.number(accumulation, "accumulation"),
    )
    if isinstance(weight, str):
        problem.weight = weight
    elif isinstance(weight, WeightShape):
        shape = problem.shape
        shape.format = FORMATS.number(weight.format, "format")
        shape.element = ELEMENTS.number(weight.element, "element")
        shape.l, shape.n, shape.k = weight.l, weight.n, weight.k
        if groups := encode_scale_groups(weight.group_size, weight.scale_dtype, weight.zero_points):
            shape.scale_groups.CopyFrom(groups)
    else:
        raise invalid(f"weight is {weight!r}; it must be a name or a WeightShape")
    return problem

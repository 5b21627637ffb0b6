"""The replicas over grpcio, for an installation without the native call path.

gRPC's own round_robin neither reaches every replica, as an upload must, nor promises that a retry
lands on another one. So each replica has its own channel, which gRPC keeps connected.
"""

import contextlib
import itertools
import random
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from grpc import StatusCode
from numpy.typing import NDArray

from blockgemm._call import Call
from blockgemm._errors import Error, invalid, timed_out
from blockgemm._security import Credentials
from blockgemm._transport.connection import Connection
from blockgemm._transport.grpcio_connection import GrpcioConnection
from blockgemm._transport.replicas import LOCAL_FAILURES, Replicas, joined

T = TypeVar("T")

_DNS_SCHEME = "dns:///"
_REST_SECONDS = 1.0  # Before each probe of a replica that has failed, and for the probe itself.
_REFRESH_SECONDS = 5.0
_LEAST_RESOLVE_SECONDS = 1.0  # Keeps a run of failing calls from becoming a run of DNS queries.


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix(_DNS_SCHEME).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise invalid(f"address is {address!r}; it must be dns:///NAME:PORT")
    return host.strip("[]"), int(port)


def _split(address: str | Sequence[str]) -> list[str]:
    addresses = list(dict.fromkeys(part.strip() for part in joined(address).split(",")))
    if "" in addresses:
        raise invalid(f"address is {address!r}; it must be HOST:PORT, unix:PATH or several such")
    for each in addresses:
        if each.startswith(_DNS_SCHEME):
            _host_and_port(each)
    return addresses


def _look_up(address: str) -> dict[str, str | None]:
    """The addresses behind a dns:/// name, each with that name. Any other stands for itself."""
    if not address.startswith(_DNS_SCHEME):
        return {address: None}
    host, port = _host_and_port(address)
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Error(StatusCode.UNAVAILABLE, f"cannot resolve {host}: {error}") from None
    # A host with addresses of both families would count twice.
    ipv4 = [f"{at[0]}:{at[1]!s}" for family, *_, at in found if family == socket.AF_INET]
    addresses = ipv4 or [f"[{at[0]}]:{at[1]!s}" for *_, at in found]
    return dict.fromkeys(addresses, address.removeprefix(_DNS_SCHEME))


class GrpcioReplicas(Replicas):
    def __init__(self, address: str | Sequence[str], credentials: Credentials) -> None:
        self._addresses = _split(address)
        self._credentials = credentials
        self._lock = threading.Lock()
        self._members: dict[str, GrpcioConnection] = {}  # Replaced, never changed.
        self._suspects: set[str] = set()  # They are tried last, until a probe finds them well.
        self._resolved_at = 0.0
        # Short-lived clients must not all start with one replica.
        self._turns = itertools.count(random.SystemRandom().getrandbits(16))
        self._only: GrpcioConnection | None = None
        if len(self._addresses) == 1 and not (first := self._addresses[0]).startswith(_DNS_SCHEME):
            self._only = GrpcioConnection(first, None, credentials, is_replica=False)
            self._members = {first: self._only}

    @property
    def only(self) -> Connection | None:
        return self._only

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for member in self._members.values():
                member.close()

    def run(self, call: Call) -> tuple[NDArray[Any], Any]:
        if call.seconds_left() == 0:  # That is no replica's fault.
            raise timed_out()
        return self.any(lambda server: server.run(call))

    def any(self, attempt: Callable[[GrpcioConnection], T]) -> T:
        self.check_open()
        if self._only is not None:
            return attempt(self._only)
        failures: dict[str, Error] = {}
        for member in self._candidates():
            if member.address in failures:
                continue
            try:
                return attempt(member)
            except Error as error:
                # A frozen replica shows only as timeouts, for as long as calls end before a ping.
                if error.code in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
                    self._suspect(member.address)
                if error.code not in LOCAL_FAILURES:
                    raise
                failures[member.address] = error.with_traceback(None)
        raise self.summary(failures, succeeded=0)

    def _suspect(self, address: str) -> None:
        with self._lock:
            if address in self._suspects:
                return
            self._suspects.add(address)
        arguments = (weakref.ref(self), address)
        threading.Thread(target=_probe, args=arguments, name="blockgemm-probe", daemon=True).start()

    def _candidates(self) -> Iterator[GrpcioConnection]:
        """The known replicas in turn, and then any that a new look-up finds."""
        age = time.monotonic() - self._resolved_at
        if not self._members:
            self._resolve()
        elif age > (_LEAST_RESOLVE_SECONDS if self._suspects else _REFRESH_SECONDS):
            self._resolved_at = time.monotonic()
            threading.Thread(target=self._refresh, name="blockgemm-dns", daemon=True).start()

        members = list(self._members.values())
        well = [member for member in members if member.address not in self._suspects] or members
        turn = next(self._turns) % len(well)
        yield from well[turn:] + well[:turn]
        yield from members
        if age > _LEAST_RESOLVE_SECONDS:
            self._refresh()
            yield from self._members.values()

    def _refresh(self) -> None:
        with contextlib.suppress(Error):  # Without DNS the known replicas go on serving.
            self._resolve()

    def _resolve(self) -> list[Connection]:
        self._resolved_at = time.monotonic()
        found = {at: name for each in self._addresses for at, name in _look_up(each).items()}
        with self._lock:
            self.check_open()
            # A replica that has left is closed by the collector, after its last call.
            self._members = {
                at: self._members.get(at)
                or GrpcioConnection(at, found[at], self._credentials, is_replica=True)
                for at in sorted(found)
            }
            return [*self._members.values()]


def _probe(reference: weakref.ref[GrpcioReplicas], address: str) -> None:
    """Until the replica is well or has left, or the client is gone."""
    while True:
        time.sleep(_REST_SECONDS)
        if (replicas := reference()) is None or replicas._closed:
            return
        member = replicas._members.get(address)
        if member is None or member.is_serving(_REST_SECONDS):
            replicas._suspects.discard(address)
            return
        del replicas

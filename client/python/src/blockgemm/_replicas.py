"""The servers behind a client's address, and which of them a request goes to.

gRPC's own round_robin neither reaches every replica, as an upload must, nor promises that a retry
lands on another one. So each replica has its own channel, which gRPC keeps connected.
"""

import contextlib
import itertools
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from grpc import StatusCode

from blockgemm._connection import Connection
from blockgemm._errors import Error, ReplicaError, invalid
from blockgemm._security import Credentials

T = TypeVar("T")

_DNS_SCHEME = "dns:///"
_REST_SECONDS = 1.0
_REFRESH_SECONDS = 5.0
_LEAST_RESOLVE_SECONDS = 1.0  # Keeps a run of failing calls from becoming a run of DNS queries.

# Failures that another replica may not have: the weight is missing, it is not the pinned version,
# the server stopped in mid-call, or it is busy or gone. Each says more than the one before.
_LOCAL_FAILURES = [
    StatusCode.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.CANCELLED,
    StatusCode.UNAVAILABLE,
]


def _gravity(code: StatusCode) -> int:
    return [*_LOCAL_FAILURES, code].index(code)


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix(_DNS_SCHEME).rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise invalid(f"address is {address!r}; it must be dns:///NAME:PORT")
    return host.strip("[]"), int(port)


def _split(address: str | Sequence[str]) -> list[str]:
    parts = address.split(",") if isinstance(address, str) else address
    addresses = list(dict.fromkeys(str(part).strip() for part in parts))
    if not addresses or "" in addresses:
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


class Replicas:
    """Thread-safe.

    Attributes:
        only: The server, if the address names just one. Its failures are raised as they are.
    """

    def __init__(self, address: str | Sequence[str], credentials: Credentials, shm: bool) -> None:
        self._addresses = _split(address)
        self._credentials, self._shm = credentials, shm
        self._closed = False
        self._lock = threading.Lock()
        self._members: dict[str, Connection] = {}  # Replaced, never changed.
        self._resting_until: dict[str, float] = {}  # Until then a replica is tried last.
        self._resolved_at = 0.0
        # Short-lived clients must not all start with one replica.
        self._turns = itertools.count(random.SystemRandom().getrandbits(16))
        self.only: Connection | None = None
        if len(self._addresses) == 1 and not (first := self._addresses[0]).startswith(_DNS_SCHEME):
            self.only = Connection(first, None, credentials, shm=shm, is_replica=False)
            self._members = {first: self.only}

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for member in self._members.values():
                member.close()

    def check_open(self) -> None:
        if self._closed:
            raise Error(StatusCode.FAILED_PRECONDITION, "the client is closed")

    def any(self, attempt: Callable[[Connection], T]) -> T:
        """The answer of the first replica in turn that is available and has the weight."""
        self.check_open()
        if self.only is not None:
            return attempt(self.only)
        failures: dict[str, Error] = {}
        for member in self._candidates():
            if member.address in failures:
                continue
            try:
                return attempt(member)
            except Error as error:
                # A frozen replica shows only as timeouts, for as long as calls end before a ping.
                if error.code in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
                    self._resting_until[member.address] = time.monotonic() + _REST_SECONDS
                if error.code not in _LOCAL_FAILURES:
                    raise
                failures[member.address] = error.with_traceback(None)
        raise self.summary(failures, succeeded=0)

    def every(self, attempt: Callable[[Connection], T]) -> tuple[dict[str, T], dict[str, Error]]:
        """The answers of the replicas that succeed, and the failures of the rest, by address."""
        self.check_open()
        if self.only is not None:
            return {self.only.address: attempt(self.only)}, {}
        members = self._resolve()
        with ThreadPoolExecutor(len(members), "blockgemm-replica") as pool:
            futures = {address: pool.submit(attempt, member) for address, member in members.items()}
        answers, failures = {}, {}
        for address, future in futures.items():
            try:
                answers[address] = future.result()
            except Error as error:
                failures[address] = error
        return answers, failures

    @staticmethod
    def summary(failures: dict[str, Error], succeeded: int) -> ReplicaError:
        """Names each failure, under the code that says most."""
        code = max((error.code for error in failures.values()), key=_gravity)
        each = "; ".join(f"{address}: {error}" for address, error in failures.items())
        count = len(failures)
        return ReplicaError(
            code, f"{count} of {count + succeeded} replicas failed: {each}", failures
        )

    def _candidates(self) -> Iterator[Connection]:
        """The known replicas in turn, and then any that a new look-up finds."""
        age = time.monotonic() - self._resolved_at
        if not self._members:
            self._resolve()
        elif age > _REFRESH_SECONDS:
            self._resolved_at = time.monotonic()
            threading.Thread(target=self._refresh, name="blockgemm-dns", daemon=True).start()

        now, members = time.monotonic(), list(self._members.values())
        awake = [m for m in members if self._resting_until.get(m.address, 0) <= now] or members
        turn = next(self._turns) % len(awake)
        yield from awake[turn:] + awake[:turn]
        yield from members
        if age > _LEAST_RESOLVE_SECONDS:
            self._refresh()
            yield from self._members.values()

    def _refresh(self) -> None:
        with contextlib.suppress(Error):  # Without DNS the known replicas go on serving.
            self._resolve()

    def _resolve(self) -> dict[str, Connection]:
        self._resolved_at = time.monotonic()
        found = {at: name for each in self._addresses for at, name in _look_up(each).items()}
        with self._lock:
            self.check_open()
            # A replica that has left is closed by the collector, after its last call.
            self._members = {
                at: self._members.get(at)
                or Connection(at, found[at], self._credentials, shm=self._shm, is_replica=True)
                for at in sorted(found)
            }
            self._resting_until = {at: self._resting_until.get(at, 0) for at in found}
            return self._members

"""The servers behind a client's address.

native.py implements this with the C++ client's own call path. An installation without that has
grpcio_replicas.py, which tests/client/python/test_scenarios.py holds to the same behaviour.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from grpc import StatusCode
from numpy.typing import NDArray

from blockgemm._arrays import Array
from blockgemm._call import Call
from blockgemm._errors import Error, ReplicaError, closed, invalid
from blockgemm._transport.cancellation import inherited
from blockgemm._transport.connection import Connection
from blockgemm._transport.stream import Pipe

S = TypeVar("S")
T = TypeVar("T")

# Failures that another replica may not have: the weight is missing, it is not the pinned version,
# the server stopped in mid-call, or it is busy or gone. Each says more than the one before.
LOCAL_FAILURES = [
    StatusCode.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.CANCELLED,
    StatusCode.UNAVAILABLE,
]


def joined(address: str | Sequence[str]) -> str:
    """With commas between replicas."""
    if isinstance(address, str):
        return address
    if not isinstance(address, Sequence | set | frozenset):
        raise invalid(f"address is {address!r}; it must be HOST:PORT, unix:PATH or several such")
    return ",".join(map(str, address))


def on_each(
    targets: Mapping[str, S], attempt: Callable[[S], T]
) -> tuple[dict[str, T], dict[str, Error]]:
    """All at once. Returns the answers and the failures, by the targets' addresses."""
    results = {address: functools.partial(attempt, each) for address, each in targets.items()}
    if len(results) > 1:
        with ThreadPoolExecutor(len(results), "blockgemm-replica") as pool:
            futures = {at: pool.submit(inherited(work)) for at, work in results.items()}
        results = {at: functools.partial(future.result) for at, future in futures.items()}
    answers, failures = {}, {}
    for address, result in results.items():
        try:
            answers[address] = result()
        except Error as error:
            failures[address] = error
    return answers, failures


class Replicas(abc.ABC):
    """Thread-safe."""

    _closed = False

    @property
    @abc.abstractmethod
    def only(self) -> Connection | None:
        """The server, if the address names just one. Its failures are raised as they are."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def any(self, attempt: Callable[[Connection], T]) -> T:
        """The answer of the first replica in turn that is available and has the weight."""

    @abc.abstractmethod
    def run(self, call: Call) -> tuple[NDArray[Any], Any]:
        """Y and the reply, from such a replica."""

    @abc.abstractmethod
    def _resolve(self) -> list[Connection]:
        """Every replica that there is now. Names are looked up again."""

    def output(self, call: Call) -> Array:
        """Y as the caller wants it."""
        return call.output(self.run(call)[0])

    def open_pipe(self) -> Pipe | None:
        """A GemmStream, unless each call is to be made by itself."""
        return None

    def check_open(self) -> None:
        if self._closed:
            raise closed()

    def every(self, attempt: Callable[[Connection], T]) -> tuple[dict[str, T], dict[str, Error]]:
        """The answers of the replicas that succeed, and the failures of the rest, by address."""
        self.check_open()
        if (only := self.only) is not None:
            return {only.address: attempt(only)}, {}
        return on_each({member.address: member for member in self._resolve()}, attempt)

    def failure(self, failures: dict[str, Error], succeeded: int) -> Error:
        """A single server's as it is, and those of several summed up."""
        return next(iter(failures.values())) if self.only else self.summary(failures, succeeded)

    @staticmethod
    def summary(failures: dict[str, Error], succeeded: int) -> ReplicaError:
        """Names each failure, under the code that says most."""
        codes = (error.code for error in failures.values())
        code = max(codes, key=lambda code: [*LOCAL_FAILURES, code].index(code))
        each = "; ".join(f"{address}: {error}" for address, error in failures.items())
        count = len(failures)
        return ReplicaError(
            code, f"{count} of {count + succeeded} replicas failed: {each}", failures
        )

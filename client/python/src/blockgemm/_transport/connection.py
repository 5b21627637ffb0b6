"""One server, for the RPCs that are not calls."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from blockgemm._errors import Error
from blockgemm._options import bounded
from blockgemm.v1 import blockgemm_pb2 as pb

_METHODS = pb.DESCRIPTOR.services_by_name["BlockGemm"].methods_by_name
# A server that misses the end of a dialogue learns of it from the cancellation that follows.
_CLOSING_SECONDS = 5.0


class Dialogue(abc.ABC):
    """An open RPC in which each request gets one reply. Collecting it cancels the RPC."""

    def __init__(self, method: str) -> None:
        self._method = method

    def ask(self, request: Message, timeout: float | None) -> Any:
        return _parse(self._method, self._ask(request.SerializeToString(), bounded(timeout)))

    def close(self) -> None:
        """Returns when the server has let go of what it kept for the RPC. Call it once."""
        with contextlib.suppress(Error):
            self._close(_CLOSING_SECONDS)

    @abc.abstractmethod
    def _ask(self, request: bytes, timeout: float | None) -> bytes: ...

    @abc.abstractmethod
    def _close(self, timeout: float) -> None: ...


class Connection(abc.ABC):
    """Thread-safe. It connects at its first RPC."""

    address: str

    def ask(self, method: str, request: Any, timeout: float | None) -> Any:
        """An RPC with a single reply. `request` is a message, or an iterator of several."""
        if not isinstance(request, Message):
            (reply,) = self.ask_for_all(method, request, timeout)
            return reply
        return _parse(method, self._ask(method, request.SerializeToString(), bounded(timeout)))

    def ask_for_all(
        self, method: str, requests: Iterator[Message], timeout: float | None
    ) -> list[Any]:
        """An RPC with any number of messages each way."""
        serialized = (request.SerializeToString() for request in requests)
        replies = self._exchange(method, serialized, bounded(timeout))
        return [_parse(method, reply) for reply in replies]

    @abc.abstractmethod
    def open(self, method: str, timeout: float | None) -> Dialogue:
        """`timeout` is for connecting."""

    @abc.abstractmethod
    def _ask(self, method: str, request: bytes, timeout: float | None) -> bytes: ...

    @abc.abstractmethod
    def _exchange(
        self, method: str, requests: Iterator[bytes], timeout: float | None
    ) -> list[bytes]: ...


def _parse(method: str, reply: bytes) -> Any:
    return getattr(pb, _METHODS[method].output_type.name).FromString(reply)

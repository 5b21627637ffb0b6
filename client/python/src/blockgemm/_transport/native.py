"""The C++ client's call path, which has the connections, the regions and the retries."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import grpc
import numpy as np
from numpy.typing import NDArray

from blockgemm import _errors
from blockgemm._arrays import Array
from blockgemm._call import Call
from blockgemm._errors import Error, ReplicaError
from blockgemm._options import bounded
from blockgemm._security import Credentials
from blockgemm._transport.connection import Connection, Dialogue
from blockgemm._transport.replicas import Replicas, joined
from blockgemm.v1 import blockgemm_pb2 as pb

T = TypeVar("T")

_log = logging.getLogger("blockgemm")
_POLL_SECONDS = 1e-3  # As long as any wait polls.


def _make_error(number: int, message: str, failures: dict[str, Error]) -> Error:
    error = _errors.from_number(number, message)
    return ReplicaError(error.code, message, failures) if failures else error


try:
    from blockgemm import _core
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True
    _core.setup(_make_error)


def _array_of(call: Call, answer: "_core.Answer") -> NDArray[Any]:
    reply, y, _ = answer
    if y is None:
        return np.empty((*call.rows, call.response_in(reply).y.shape[1]), call.dtype)
    return np.frombuffer(y, call.dtype).reshape(*call.rows, -1)


class NativeDialogue(Dialogue):
    def __init__(self, server: "_core.Server", method: str, timeout: float | None) -> None:
        super().__init__(method)
        self._handle = _core.open_dialogue(server, method, bounded(timeout))

    def _ask(self, request: bytes, timeout: float | None) -> bytes:
        return _core.ask_in(self._handle, request, timeout)

    def _close(self, timeout: float) -> None:
        _core.close_dialogue(vars(self).pop("_handle"), timeout)


class NativeConnection(Connection):
    def __init__(self, address: str, handle: "_core.Server") -> None:
        self.address = address
        self.handle = handle

    def open(self, method: str, timeout: float | None) -> Dialogue:
        return NativeDialogue(self.handle, method, timeout)

    def _ask(self, method: str, request: bytes, timeout: float | None) -> bytes:
        return _core.ask(self.handle, method, request, timeout)

    def _exchange(
        self, method: str, requests: Iterator[bytes], timeout: float | None
    ) -> list[bytes]:
        return _core.exchange(self.handle, method, requests, timeout)


class NativePipe:
    """A GemmStream, which opens at its first call and within that one's timeout."""

    def __init__(self, server: NativeConnection) -> None:
        self._server = server
        self._stream: _core.Stream | None = None
        self._opening = threading.Lock()
        self._cancelled = False
        self._refusal: Error | None = None
        self._next = 0
        self._early: dict[int, tuple[bool, _core.Answer]] = {}

    def _opened(self, call: Call) -> "_core.Stream":
        with self._opening:
            if self._refusal is not None and self._stream is None:
                raise self._refusal
            if self._stream is None:
                self._stream = _core.open_stream(self._server.handle, call.seconds_left())
            return self._stream

    def send(self, call: Call) -> None:
        try:
            if not self._cancelled:
                _core.send(self._stream or self._opened(call), call.parts(), call.seconds_left())
        except Error as error:
            self._refusal = error
            raise

    def close_send(self) -> None:
        if self._stream is not None:
            _core.close_send(self._stream)

    def poll(self) -> None:
        if self._stream is not None:
            with contextlib.suppress(Error):  # `receive` meets a failure again, in its turn.
                self._take_reply(self._stream, _POLL_SECONDS)

    def _take_reply(self, stream: "_core.Stream", timeout: float | None) -> None:
        if (arrival := _core.receive(stream, timeout)) is None:
            code = grpc.StatusCode.UNAVAILABLE
            raise self._refusal or Error(code, "the server closed the stream")
        self._early[arrival[0]] = arrival[1:]

    def receive(self, call: Call) -> NDArray[Any]:
        stream = self._stream or self._opened(call)
        if self._next not in self._early:
            call.restart_timeout()  # Its reply may have been waiting for the caller.
        while self._next not in self._early:
            self._take_reply(stream, call.seconds_left())
        succeeded, answer = self._early.pop(self._next)
        self._next += 1
        if not succeeded:
            error = pb.GemmStreamResponse.FromString(answer[0]).error
            raise _errors.from_number(error.code, error.message)
        return _array_of(call, answer)

    def cancel(self) -> None:
        self._cancelled = True
        if self._stream is not None:
            _core.cancel(self._stream)


class NativeReplicas(Replicas):
    """A forked child connects anew, when it first uses the client."""

    def __init__(
        self, address: str | Sequence[str], credentials: Credentials, shm: bool, copies: int
    ) -> None:
        self._arguments = (
            joined(address),
            shm,
            credentials.authorization,
            credentials.server_name or "",
            credentials.pem,
            copies,
        )
        self._forget()
        self._open()
        _all_replicas.add(self)

    def _forget(self) -> None:
        self._handle: _core.Replicas | None = None
        self._only: NativeConnection | None = None
        self._known: dict[str, tuple[int, NativeConnection]] = {}

    def _open(self) -> "_core.Replicas":
        self.check_open()
        if self._handle is None:
            handle, only = _core.connect(*self._arguments)
            self._only = only and self._connection_to(only)
            self._handle = handle
        return self._handle

    @property
    def handle(self) -> "_core.Replicas":
        return self._open()

    def _connection_to(self, member: "_core.Member") -> NativeConnection:
        """The same object for as long as the server is a member."""
        address, identity, handle = member
        known = self._known.get(address)
        if known is None or known[0] != identity:
            known = self._known[address] = identity, NativeConnection(address, handle)
        return known[1]

    @property
    def only(self) -> NativeConnection | None:
        if not self._closed:
            self._open()
        return self._only

    def close(self) -> None:
        self._closed = True
        handle, self._handle = self._handle, None
        if handle is not None:
            _core.close(handle)

    def any(self, attempt: Callable[[Connection], T]) -> T:
        handle = self._open()
        if self._only is not None:
            return attempt(self._only)
        answers: list[T] = []

        def report(member: "_core.Member") -> tuple[int, str]:
            try:
                answers.append(attempt(self._connection_to(member)))
            except Error as error:
                return error.code.value[0], error.message
            return 0, ""

        _core.any(handle, report)
        return answers[0]

    def _call(self, call: Call, out: NDArray[Any] | None) -> "_core.Answer":
        answer = _core.call(self._handle or self._open(), call.parts(), out, call.seconds_left())
        if answer[2]:
            _log.warning("%s", answer[2])
        return answer

    def run(self, call: Call) -> tuple[NDArray[Any], Any]:
        answer = self._call(call, None)
        return _array_of(call, answer), call.response_in(answer[0])

    def output(self, call: Call) -> Array:
        out = call.direct_out()
        answer = self._call(call, out)
        if out is not None and answer[1] is None:
            return out
        return call.output(_array_of(call, answer))

    def make_hook(self) -> int:
        return _core.new_hook(self._open())

    def open_pipe(self) -> NativePipe | None:
        only = self.only
        return None if only is None else NativePipe(only)

    def open_region(self) -> "tuple[_core.Region, bytearray]":
        def open_on(server: Connection) -> "tuple[_core.Region, bytearray]":
            assert isinstance(server, NativeConnection)
            return _core.open_region(server.handle)

        return self.any(open_on)

    def _resolve(self) -> list[Connection]:
        members = [self._connection_to(member) for member in _core.members(self._open())]
        addresses = {member.address for member in members}
        self._known = {at: each for at, each in self._known.copy().items() if at in addresses}
        return [*members]


_all_replicas: weakref.WeakSet[NativeReplicas] = weakref.WeakSet()


def _forget_inherited() -> None:
    for replicas in _all_replicas:
        replicas._forget()


os.register_at_fork(after_in_child=_forget_inherited)

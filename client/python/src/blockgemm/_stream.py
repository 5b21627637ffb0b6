"""Pipelined calls, yielded in order.

Sending, receiving and the caller each have a thread, and meet only at an unbounded queue, so none
can hold up another. The window bounds the memory in flight, and only the sender waits on it.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import grpc
from numpy.typing import NDArray

from blockgemm import _errors
from blockgemm._arrays import Array
from blockgemm._call import Call
from blockgemm.v1 import blockgemm_pb2 as pb

WINDOW = 16


class _Started(NamedTuple):
    call: Call
    y: Future[NDArray[Any]]


class _InputEnded(NamedTuple):
    error: BaseException | None


class _StreamEnded(NamedTuple):
    error: _errors.Error


class Stream:
    """Calls over one GemmStream."""

    def __init__(self, open_rpc: Callable[..., Any], calls: Iterable[Call]) -> None:
        self._events: queue.SimpleQueue[Call | pb.GemmStreamResponse | _InputEnded | _StreamEnded]
        self._events = queue.SimpleQueue()
        self._window = threading.Semaphore(WINDOW)
        self._closed = False
        # Only the caller's thread touches these four.
        self._sent: deque[Call] = deque()
        self._replies: dict[int, pb.GemmStreamResponse] = {}
        self._input_end: _InputEnded | None = None
        self._stream_end: _StreamEnded | None = None

        self._rpc = open_rpc(self._requests(calls))  # gRPC iterates on a thread of its own.
        threading.Thread(target=self._receive, name="blockgemm-stream", daemon=True).start()

    def outputs(self) -> Iterator[Array]:
        try:
            call_id = 0
            while (reply := self._await(call_id)) is not None:
                if reply.HasField("error"):
                    raise _errors.from_number(reply.error.code, reply.error.message)
                self._window.release()
                call = self._sent.popleft()
                yield call.output(call.inline_y(getattr(reply, call.kind)))
                call_id += 1
        finally:
            self._closed = True
            self._window.release()
            self._rpc.cancel()

    def _await(self, call_id: int) -> pb.GemmStreamResponse | None:
        """Returns None once every call has had its reply."""
        while call_id not in self._replies:
            if self._input_end and not self._sent:
                if self._input_end.error is not None:
                    raise self._input_end.error
                return None
            if self._stream_end:
                raise self._stream_end.error
            self._take_event(self._sent[0].seconds_left() if self._sent else None)
        return self._replies.pop(call_id)

    def _take_event(self, timeout: float | None) -> None:
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            raise _errors.timed_out() from None
        if isinstance(event, Call):
            self._sent.append(event)
        elif isinstance(event, _InputEnded):
            self._input_end = event
        elif isinstance(event, _StreamEnded):
            self._stream_end = event
        else:
            self._replies[event.id] = event

    def _requests(self, calls: Iterable[Call]) -> Iterator[pb.GemmStreamRequest]:
        try:
            for call_id, call in enumerate(calls):
                seconds = call.seconds_left()
                if seconds == 0:  # On the wire, zero would mean no timeout.
                    raise _errors.timed_out()
                request = {call.kind: call.inline_request()}
                self._events.put(call)
                yield pb.GemmStreamRequest(id=call_id, timeout_seconds=seconds, **request)
                self._window.acquire()
                if self._closed:
                    return
        except GeneratorExit:
            return  # gRPC has stopped sending, and the receiver says why.
        except BaseException as error:  # The caller's own, to be raised on the caller's thread.
            self._events.put(_InputEnded(error))
        else:
            self._events.put(_InputEnded(None))

    def _receive(self) -> None:
        end = _errors.Error(grpc.StatusCode.UNAVAILABLE, "the server closed the stream")
        try:
            with _errors.translated():
                for reply in self._rpc:
                    self._events.put(reply)
        except _errors.Error as error:
            end = error
        self._events.put(_StreamEnded(end))


def in_order(
    start: Callable[[Call], Future[NDArray[Any]]], calls: Iterable[Call]
) -> Iterator[Array]:
    """As `Stream.outputs`, of calls that each find their own replica and so can outlive one."""
    futures: queue.SimpleQueue[_Started | _InputEnded] = queue.SimpleQueue()
    window = threading.Semaphore(WINDOW)
    closed = False

    def send() -> None:
        try:
            for call in calls:
                futures.put(_Started(call, start(call)))
                window.acquire()
                if closed:
                    return
        except BaseException as error:  # To be raised on the caller's thread.
            futures.put(_InputEnded(error))
        else:
            futures.put(_InputEnded(None))

    threading.Thread(target=send, name="blockgemm-stream", daemon=True).start()
    try:
        while isinstance(event := futures.get(), _Started):
            y = event.y.result()
            window.release()
            yield event.call.output(y)  # Only now, since the calls may share one `out`.
        if event.error is not None:
            raise event.error
    finally:
        closed = True
        window.release()

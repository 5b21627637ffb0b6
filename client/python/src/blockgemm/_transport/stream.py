"""Pipelined calls, yielded in order.

One thread takes the caller's batches and sends them, and the caller's own receives. They meet only
at an unbounded queue, so neither can hold up the other. The window bounds the memory in flight,
and only the sender waits on it.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from numpy.typing import NDArray

from blockgemm._arrays import Array
from blockgemm._call import Call

WINDOW = 16


class Pipe(Protocol):
    """One thread sends while another receives."""

    def send(self, call: Call) -> None: ...

    def close_send(self) -> None: ...

    def poll(self) -> None:
        """Waits a moment for a reply, without sleeping and without the GIL."""

    def receive(self, call: Call) -> NDArray[Any]:
        """Y of the oldest call, which may still be on its way out. Raises if that failed."""

    def cancel(self) -> None: ...


class SeparateCalls:
    """A pipe whose calls each find their own replica, and so can outlive one."""

    def __init__(self, start: Callable[[Call], Future[NDArray[Any]]]) -> None:
        self._start = start
        self._started: queue.SimpleQueue[Future[NDArray[Any]] | BaseException] = queue.SimpleQueue()

    def send(self, call: Call) -> None:
        try:
            self._started.put(self._start(call))
        except BaseException as error:
            self._started.put(error)
            raise

    def close_send(self) -> None:
        pass

    def poll(self) -> None:
        pass

    def receive(self, call: Call) -> NDArray[Any]:
        if isinstance(started := self._started.get(), BaseException):
            raise started
        return started.result()

    def cancel(self) -> None:
        pass


def in_order(pipe: Pipe, calls: Iterable[Call]) -> Iterator[Array]:
    # Each call as it starts, and at the end None or the failure of `calls`.
    events: queue.SimpleQueue[Call | BaseException | None] = queue.SimpleQueue()
    window: queue.SimpleQueue[bool] = queue.SimpleQueue()  # Cheaper than a Semaphore.
    for _ in range(WINDOW):
        window.put(True)
    closed = False

    def send() -> None:
        nonlocal calls
        try:
            for call in calls:
                events.put(call)
                pipe.send(call)
                window.get()
                if closed:
                    return
        except BaseException as error:  # To be raised on the caller's thread.
            events.put(error)
        else:
            events.put(None)
        finally:
            calls = ()  # An error's traceback would keep the caller's batches until a collection.
            pipe.close_send()

    def next_event() -> Call | BaseException | None:
        # Woken by the next call's event, this thread would take the GIL from the one that sends it.
        if events.empty():
            pipe.poll()
        return events.get()

    threading.Thread(target=send, name="blockgemm-stream", daemon=True).start()
    try:
        while isinstance(event := next_event(), Call):
            y = pipe.receive(event)
            window.put(True)
            yield event.output(y)  # Only now, since the calls may share one `out`.
        if event is not None:
            raise event
    finally:
        closed = True
        window.put(True)
        pipe.cancel()

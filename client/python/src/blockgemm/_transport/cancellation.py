"""Lets one thread end the RPCs that another is waiting for."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import grpc

from blockgemm._errors import Error

try:
    from blockgemm._core import heed, signal
except ImportError:
    _NATIVE = False
else:
    _NATIVE = True

T = TypeVar("T")

_current: "ContextVar[Cancellation | None]" = ContextVar("cancellation", default=None)


class Cancellation:
    """Thread-safe. What it ends fails with ABORTED, which no other replica is tried for."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cancelled = False
        self._enders: list[Callable[[], object]] = []

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for end in self._enders:
                end()

    def run(self, work: Callable[[], T]) -> T:
        """For a pool's thread that runs nothing but such work, since it goes on heeding."""
        _current.set(self)
        with self.ending(functools.partial(signal, heed()) if _NATIVE else lambda: None):
            self._check()
            return work()

    @contextmanager
    def ending(self, end: Callable[[], object]) -> Iterator[None]:
        """`end` stops what the block waits for. It is never called after the block."""
        with self._lock:
            self._enders.append(end)
            if self._cancelled:
                end()
        try:
            yield
        except Exception:
            self._check()
            raise
        finally:
            with self._lock:
                self._enders.remove(end)

    def _check(self) -> None:
        if self._cancelled:
            raise Error(grpc.StatusCode.ABORTED, "cancelled")


def current() -> Cancellation | None:
    """That of this thread's work, if it has one."""
    return _current.get()


def inherited(work: Callable[[], T]) -> Callable[[], T]:
    """For another thread, where it is cancelled along with this one's work."""
    cancellation = current()
    return work if cancellation is None else functools.partial(cancellation.run, work)


@contextmanager
def cancellable(end: Callable[[], object]) -> Iterator[None]:
    """Around a wait for grpcio. The native module's waits need none."""
    if (cancellation := current()) is None:
        yield
    else:
        with cancellation.ending(end):
            yield

"""Blocking work, for asyncio to await and to cancel."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from blockgemm._errors import Error, closed, timed_out
from blockgemm._options import bounded
from blockgemm._transport.cancellation import Cancellation

T = TypeVar("T")

# Each has a connection or a region while it works, so this stays well within a server's limits.
_THREADS = 32


class Threads:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "blockgemm-aio")
        self._closed = False

    def close(self) -> None:
        """Blocks until all work is done."""
        self._closed = True
        self._pool.shutdown()

    async def run(self, work: Callable[[], T], patience: float | None = None) -> T:
        """`patience` is how many seconds it may wait for a thread."""
        cancellation = Cancellation()
        try:
            job = self._pool.submit(cancellation.run, work)
        except RuntimeError as error:
            if self._closed:
                raise closed() from None
            cancellation.cancel()  # The pool could not start a thread, but has kept the work.
            raise Error(grpc.StatusCode.UNAVAILABLE, str(error)) from None
        outcome = asyncio.wrap_future(job)
        try:
            if patience is not None:
                await asyncio.wait([outcome], timeout=patience)
                if job.cancel():
                    raise timed_out()
            await asyncio.wait([outcome])
        except asyncio.CancelledError:
            job.cancel()
            cancellation.cancel()
            # Until the thread lets go, it may read the caller's X and write the caller's `out`.
            while not outcome.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([outcome])
            if not outcome.cancelled():
                outcome.exception()  # Or asyncio would log that nobody asked.
            del job, outcome  # Or the task would keep what they hold open, such as a region.
            raise
        return outcome.result()

    async def call(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        """The wait for a thread counts towards the option `timeout`."""
        work = functools.partial(function, *arguments, **options)
        if (timeout := bounded(options.get("timeout"))) is None:
            return await self.run(work)
        deadline = time.monotonic() + timeout
        return await self.run(lambda: work(timeout=deadline - time.monotonic()), timeout)

"""The client for asyncio. Cancelling a task cancels its RPC.

    async with blockgemm.aio.Client(address) as client:
        y = await client.gemm("w", x)

Each method runs that of `blockgemm.Client` on a thread, so the two share every option and rule.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeAlias, TypeVar, Unpack

from numpy.typing import NDArray

from blockgemm import _client, _models
from blockgemm._arrays import Array
from blockgemm._call import Call, GemmCall, GemmOptions
from blockgemm._ffn import FfnOptions
from blockgemm._options import bounded
from blockgemm._quantized import Quantized
from blockgemm._results import FfnResult, ModelInfo, Result, WeightInfo
from blockgemm._security import FilePath, Tls
from blockgemm._threads import Threads
from blockgemm._transport import shm
from blockgemm._transport.stream import WINDOW

__all__ = ["Client", "HeldModel", "InPlaceCall", "ModelUpdate"]

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

_Batches: TypeAlias = Iterable[T] | AsyncIterable[T]
_Method: TypeAlias = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]


class _Twin(Generic[S]):
    """Of a blocking object."""

    def __init__(self, blocking: S, threads: Threads) -> None:
        self._blocking, self._threads = blocking, threads


def _awaited(method: Callable[Concatenate[Any, P], T]) -> _Method[P, T]:
    @functools.wraps(method)
    async def call(self: _Twin[Any], /, *arguments: P.args, **options: P.kwargs) -> T:
        return await self._threads.call(method, self._blocking, *arguments, **options)

    return call


def _twinned(
    method: Callable[Concatenate[Any, P], S], twin: Callable[[S, Threads], T]
) -> _Method[P, T]:
    """For a method whose result has blocking methods of its own."""

    @functools.wraps(method)
    async def call(self: _Twin[Any], /, *arguments: P.args, **options: P.kwargs) -> T:
        return twin(await _awaited(method)(self, *arguments, **options), self._threads)

    return call


def _staged(upload: Callable[Concatenate[Any, P], T]) -> _Method[P, T]:
    """A step that never gets a thread must also keep its update from being committed."""

    @functools.wraps(upload)
    async def call(self: "ModelUpdate", /, *arguments: P.args, **options: P.kwargs) -> T:
        named = arguments[0] if arguments else options.get("name", options.get("weight"))
        self._blocking._expect(named)
        return await _awaited(upload)(self, *arguments, **options)

    return call


class InPlaceCall(_Twin[shm.InPlaceCall]):
    """As `blockgemm.InPlaceCall`. Await each `run` before the next `route` or `run`."""

    @property
    def x(self) -> NDArray[Any]:
        return self._blocking.x

    @x.setter
    def x(self, values: NDArray[Any]) -> None:
        self._blocking.x = values

    def route(self, expert_ids: Array, expert_weights: Array) -> None:
        self._blocking.route(expert_ids, expert_weights)

    async def run(self, timeout: float | None = None) -> NDArray[Any]:
        return await self._threads.call(self._blocking.run, timeout=timeout)


class ModelUpdate(_Twin[_models.ModelUpdate]):
    """As `blockgemm.ModelUpdate`."""

    upload = _staged(_models.ModelUpdate.upload)
    upload_quantized = _staged(_models.ModelUpdate.upload_quantized)
    keep = _staged(_models.ModelUpdate.keep)

    @property
    def info(self) -> ModelInfo:
        return self._blocking.info


class HeldModel(_Twin[_models.HeldModel]):
    """As `blockgemm.HeldModel`."""

    @property
    def info(self) -> ModelInfo:
        return self._blocking.info

    @property
    def weights(self) -> dict[str, WeightInfo]:
        return self._blocking.weights

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._blocking.close)


class Client(_Twin[_client.Client]):
    """As `blockgemm.Client`, with methods to await. Leave a call's arrays alone until it ends."""

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        shm: bool = False,
        token: str | None = None,
        tls: Tls | FilePath | bool | None = None,
        copies: int | None = None,
    ) -> None:
        blocking = _client.Client(address, shm=shm, token=token, tls=tls, copies=copies)
        super().__init__(blocking, Threads())
        self._submitted: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, asyncio.CancelledError):
            for task in self._submitted:
                task.cancel()
        await self.close()

    async def close(self) -> None:
        """Waits for the calls in progress, then disconnects."""

        def disconnect() -> None:
            self._threads.close()
            self._blocking.close()

        try:
            await asyncio.gather(*self._submitted, return_exceptions=True)
        finally:
            await asyncio.shield(asyncio.to_thread(disconnect))

    gemm = _awaited(_client.Client.gemm)
    ffn = _awaited(_client.Client.ffn)
    in_place = _twinned(_client.Client.in_place, InPlaceCall)
    in_place_ffn = _twinned(_client.Client.in_place_ffn, InPlaceCall)
    upload = _awaited(_client.Client.upload)
    upload_quantized = _awaited(_client.Client.upload_quantized)
    get = _awaited(_client.Client.get)
    list = _awaited(_client.Client.list)
    delete = _awaited(_client.Client.delete)
    info = _awaited(_client.Client.info)
    tactics = _awaited(_client.Client.tactics)
    tune = _awaited(_client.Client.tune)
    hold = _twinned(_client.Client.hold, HeldModel)
    models = _awaited(_client.Client.models)
    delete_model = _awaited(_client.Client.delete_model)

    @contextlib.asynccontextmanager
    async def update(self, name: str, **options: Any) -> AsyncIterator[ModelUpdate]:
        """As `blockgemm.Client.update`, for `async with`. Cancellation abandons the update."""
        update = self._blocking.update(name, **options)
        stack, patience = contextlib.ExitStack(), bounded(options.get("timeout"))
        try:
            begun = await self._threads.run(lambda: stack.enter_context(update), patience)
            yield ModelUpdate(begun, self._threads)
            await self._threads.run(stack.close, patience)
        except BaseException as error:
            await asyncio.to_thread(stack.__exit__, type(error), error, error.__traceback__)
            raise

    def submit(
        self, name: str, x: Array | Quantized, **options: Unpack[GemmOptions]
    ) -> asyncio.Task[Result]:
        """Starts `gemm` as a task. The operands are copied, so they may be reused at once."""
        return self._submit(self._gemm(name, options, x))

    def submit_ffn(
        self,
        gate_up: str,
        down: str,
        x: Array,
        *,
        expert_ids: Array | None = None,
        expert_weights: Array | None = None,
        **options: Unpack[FfnOptions],
    ) -> asyncio.Task[FfnResult]:
        """Starts `ffn` as a task, as `submit` does `gemm`."""
        call = self._blocking._ffn(gate_up, down, x, expert_ids, expert_weights, options)
        return self._submit(call)

    def stream(
        self, name: str, batches: _Batches[Array | Quantized], **options: Unpack[GemmOptions]
    ) -> AsyncIterator[Array]:
        """As `blockgemm.Client.stream`, for `async for`. `batches` may be asynchronous too."""
        return self._pipeline(batches, functools.partial(self._gemm, name, options))

    def stream_ffn(
        self,
        gate_up: str,
        down: str,
        batches: _Batches[Array | tuple[Array, Array, Array]],
        **options: Unpack[FfnOptions],
    ) -> AsyncIterator[Array]:
        """As `stream`, of `ffn`. A batch is x, or the tuple (x, expert_ids, expert_weights)."""
        return self._pipeline(
            batches,
            lambda each: self._blocking._ffn(gate_up, down, *_client._triple(each), options),
        )

    def _gemm(self, name: str, options: GemmOptions, x: Array | Quantized) -> Call:
        return self._blocking._calls.make(GemmCall, (name,), x, (), options)

    def _submit(
        self, call: Call, finish: Callable[[Any, Any], Any] | None = None
    ) -> asyncio.Task[Any]:
        work = self._blocking._detach(call, finish)

        async def run() -> Any:
            return await self._threads.run(work, call.seconds_left())

        task = asyncio.get_running_loop().create_task(run())
        self._submitted.add(task)
        task.add_done_callback(self._submitted.discard)
        return task

    async def _pipeline(
        self, batches: _Batches[T], make: Callable[[T], Call]
    ) -> AsyncIterator[Array]:
        started: asyncio.Queue[tuple[Call, asyncio.Task[Any]] | None] = asyncio.Queue()
        window = asyncio.Semaphore(WINDOW - 1)  # A call starts before it takes its place.

        async def feed() -> None:
            try:
                async for batch in (
                    batches if isinstance(batches, AsyncIterable) else _each(batches)
                ):
                    call = make(batch)
                    started.put_nowait((call, self._submit(call, lambda y, _: y)))
                    await window.acquire()
            finally:
                started.put_nowait(None)

        feeder = asyncio.create_task(feed())
        try:
            while (oldest := await started.get()) is not None:
                call, task = oldest
                y = await task
                window.release()
                yield call.output(y)  # Only now, since the calls may share one `out`.
            await feeder  # Raises the failure of `batches`.
        finally:
            left = [started.get_nowait() for _ in range(started.qsize())]
            tasks = [feeder, *(each[1] for each in left if each is not None)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _each(values: Iterable[T]) -> AsyncIterator[T]:
    for value in values:
        yield value

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, Unpack

import grpc

from blockgemm._arrays import Array
from blockgemm._call import Call, GemmCall, GemmOptions
from blockgemm._errors import Error, invalid
from blockgemm._ffn import FfnCall, FfnOptions
from blockgemm._quantized import Quantized
from blockgemm._remembered import RememberedCalls
from blockgemm._results import FfnResult, Result
from blockgemm._security import Credentials, FilePath, Tls
from blockgemm._spread import Spread
from blockgemm._transport import native
from blockgemm._transport.grpcio_replicas import GrpcioReplicas
from blockgemm._transport.local_upload import LocalUploads
from blockgemm._transport.shm import InPlaceCall
from blockgemm._transport.stream import SeparateCalls, in_order

_SUBMIT_THREADS = 8
_MAX_COPIES = 1024
_NO_NATIVE_PIECE = (
    "blockgemm was installed without its native module, which needs a C++20 compiler and the "
    "headers of nghttp2 and OpenSSL"
)


class Client(Spread):
    """A connection to a server or its replicas. Thread-safe. Every failure raises `Error`.

    Args:
        address: "host:port" or "unix:PATH". Several, in a list or with commas between them, or
            "dns:///name:port", are replicas: uploads and deletes go to all, and calls take turns
            among them and move on from one that is unavailable or lacks the weight.
        shm: Send calls through shared memory. The server must be on this host and run with --shm.
        token: For a server that runs with --token-file. Without `tls` it travels in clear.
        tls: True for a server with a public certificate, the path of its CA's, or a `Tls`.
        copies: Spread weights over the servers, each on so many of them; a stack goes expert by
            expert. By default every server holds everything.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        shm: bool = False,
        token: str | None = None,
        tls: Tls | FilePath | bool | None = None,
        copies: int | None = None,
    ) -> None:
        if copies is not None and (type(copies) is not int or not 1 <= copies <= _MAX_COPIES):
            raise invalid(f"copies is {copies!r}; it must be an integer from 1 to {_MAX_COPIES}")
        self._shm, self._copies = bool(shm), copies or 0
        if native.AVAILABLE:
            credentials = Credentials(token, tls)
            self._replicas = native.NativeReplicas(address, credentials, self._shm, self._copies)
        elif copies:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, f"no copies: {_NO_NATIVE_PIECE}")
        else:
            if shm:
                warnings.warn(_NO_NATIVE_PIECE + "; calls will go over gRPC", RuntimeWarning, 2)
            self._shm = False
            self._replicas = GrpcioReplicas(address, Credentials(token, tls))
        self._calls = RememberedCalls()
        self._holds = weakref.WeakSet()
        self._start_in_this_process()
        _all_clients.add(self)

    def _start_in_this_process(self) -> None:
        """A forked child has none of its parent's threads, and may inherit a lock that is held."""
        self._executor = ThreadPoolExecutor(_SUBMIT_THREADS, "blockgemm-submit")
        self._uploads = LocalUploads()
        self._uploading = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for submitted calls, ends its holds and disconnects. Weights stay on the server."""
        self._executor.shutdown()
        try:
            self._settle()
        finally:
            for hold in list(self._holds):
                hold.close()
            self._replicas.close()

    def gemm(self, name: str, x: Array | Quantized, **options: Unpack[GemmOptions]) -> Array:
        """Returns alpha * Q(x) * W^T + bias + beta * c, as the kind of array that `x` is.

        Args:
            x: [..., K] in bfloat16, float16 or float32 (float64 is rounded), or a `Quantized`.
            out_dtype: By default the type of `out`, else of `x`; bfloat16 for a `Quantized`.
            alpha: By default 1.
            beta: By default 1 when `c` is given.
            c: [..., N]. It may be `out` itself.
            bias: [N], or [L, N] for a stack, in place of the weight's.
            group_rows: For a stack: how many consecutive rows go to each matrix.
            activation, input_scale: In place of the weight's Q.
            accumulation: "default", "precise" or "fast".
            tactic: A name from `tactics`.
            version: Fail unless the weight still has this version.
            out: An array to fill and return.
            timeout: In seconds.
        """
        return self._replicas.output(self._calls.make(GemmCall, (name,), x, (), options))

    def submit(
        self, name: str, x: Array | Quantized, **options: Unpack[GemmOptions]
    ) -> Future[Result]:
        """Starts `gemm` without waiting. The operands are copied, so they may be reused at once."""
        return self._submit(self._calls.make(GemmCall, (name,), x, (), options))

    def stream(
        self, name: str, batches: Iterable[Array | Quantized], **options: Unpack[GemmOptions]
    ) -> Iterator[Array]:
        """Yields `gemm` of each batch, in order, keeping several calls in flight.

        `batches` is read on another thread, so it may block, even on this stream's own outputs.
        A failure is raised in its batch's turn and ends the stream. `timeout` is per batch.
        """
        return self._pipeline(self._calls.make(GemmCall, (name,), x, (), options) for x in batches)

    def in_place(self, name: str, x: Array, **options: Unpack[GemmOptions]) -> InPlaceCall:
        """Sets up `gemm` in a region of its own, to be run many times without copying X or Y.

        `x` gives the shape, the type and the first values. Needs `shm=True`.
        """
        _check_in_place(x, options)
        return self._in_place(GemmCall(name, x, **options))

    def ffn(
        self,
        gate_up: str,
        down: str,
        x: Array,
        *,
        expert_ids: Array | None = None,
        expert_weights: Array | None = None,
        **options: Unpack[FfnOptions],
    ) -> Array:
        """Returns a gated feed-forward layer of `x`, as the kind of array that `x` is.

        y[t] = sum over j of expert_weights[t, j] * down[e](gating(gate_up[e](x[t]))), where e is
        expert_ids[t, j]. Each product has its weight's own Q and bias.

        Args:
            gate_up, down: Weights of [L, 2 * inner, K] and [L, N, inner].
            x: [..., K].
            expert_ids, expert_weights: [..., top_k] each, or neither for a dense layer. An id of
                -1 adds nothing.
            gating: "silu" (the default), "gelu_tanh", "clamped_swiglu", "clamped_silu",
                "capped_silu", "situ", or "relu2", whose first weight is [L, inner, K].
            gate_layout: "halves" (the default; the gate's rows come first) or "interleaved".
            gating_alpha, gating_limit: For the gatings that have them; by default 1.702 and 7.
                "silu" with a limit is "clamped_silu".
            weights_on_input: The weights multiply each expert's input, and not its output.
            round_expert_outputs: Rounds them to bf16 before they are added, which is faster.
            gate_up_version, down_version: Fail unless that weight still has this version.
            out_dtype, accumulation, out, timeout: As in `gemm`.
        """
        return self._replicas.output(
            self._ffn(gate_up, down, x, expert_ids, expert_weights, options)
        )

    def submit_ffn(
        self,
        gate_up: str,
        down: str,
        x: Array,
        *,
        expert_ids: Array | None = None,
        expert_weights: Array | None = None,
        **options: Unpack[FfnOptions],
    ) -> Future[FfnResult]:
        """Starts `ffn` without waiting, as `submit` does `gemm`."""
        return self._submit(self._ffn(gate_up, down, x, expert_ids, expert_weights, options))

    def stream_ffn(
        self,
        gate_up: str,
        down: str,
        batches: Iterable[Array | tuple[Array, Array, Array]],
        **options: Unpack[FfnOptions],
    ) -> Iterator[Array]:
        """As `stream`, of `ffn`. A batch is x, or the tuple (x, expert_ids, expert_weights)."""
        return self._pipeline(self._ffn(gate_up, down, *_triple(each), options) for each in batches)

    def in_place_ffn(
        self,
        gate_up: str,
        down: str,
        x: Array,
        *,
        expert_ids: Array | None = None,
        expert_weights: Array | None = None,
        **options: Unpack[FfnOptions],
    ) -> InPlaceCall:
        """As `in_place`, of `ffn`. The result's `route` changes the routing."""
        _check_in_place(x, options)
        return self._in_place(FfnCall(gate_up, down, x, expert_ids, expert_weights, **options))

    def _ffn(
        self,
        gate_up: str,
        down: str,
        x: Array,
        expert_ids: Array | None,
        expert_weights: Array | None,
        options: Mapping[str, Any],
    ) -> Call:
        dense = expert_ids is None and expert_weights is None
        routing = () if dense else (expert_ids, expert_weights)
        return self._calls.make(FfnCall, (gate_up, down), x, routing, options)

    def _submit(self, call: Call, finish: Callable[[Any, Any], Any] | None = None) -> Future[Any]:
        return self._executor.submit(self._detach(call, finish))

    def _detach(self, call: Call, finish: Callable[[Any, Any], Any] | None) -> Callable[[], Any]:
        """Work for another thread. `finish` takes Y and the reply, in place of `call.result`."""
        call.copy_operands()
        self._replicas.check_open()
        return lambda: (finish or call.result)(*self._replicas.run(call))

    def _pipeline(self, calls: Iterable[Call]) -> Iterator[Array]:
        self._replicas.check_open()
        if self._shm and self._replicas.only is not None:
            # Such a call is over sooner than a thread could take it.
            yield from map(self._replicas.output, calls)
        else:
            separate = SeparateCalls(lambda call: self._submit(call, lambda y, _: y))
            yield from in_order(self._replicas.open_pipe() or separate, calls)

    def _in_place(self, call: Call) -> InPlaceCall:
        if self._copies:
            raise invalid("a call in place belongs to one server, so not with copies")
        if not self._shm or not isinstance(self._replicas, native.NativeReplicas):
            cause = "in_place needs shm=True" if native.AVAILABLE else _NO_NATIVE_PIECE
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, cause)
        return InPlaceCall(self._replicas, call)


_all_clients: weakref.WeakSet[Client] = weakref.WeakSet()


def _start_inherited() -> None:
    for client in _all_clients:
        client._start_in_this_process()


os.register_at_fork(after_in_child=_start_inherited)


def _check_in_place(x: Array, options: Mapping[str, Any]) -> None:
    if isinstance(x, Quantized) or "out" in options or "timeout" in options:
        raise invalid("in_place takes a dense x, and neither out nor timeout")


def _triple(batch: Array | tuple[Array, ...]) -> tuple[Array, Array, Array]:
    if not isinstance(batch, tuple):
        return batch, None, None
    if len(batch) != 3:
        raise invalid(f"a batch has {len(batch)} parts; it must be (x, expert_ids, expert_weights)")
    return batch

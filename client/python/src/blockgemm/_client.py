import builtins
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, Unpack

import grpc
from numpy.typing import NDArray

from blockgemm import _shm
from blockgemm._arrays import Array
from blockgemm._call import Call, GemmOptions
from blockgemm._errors import Error, invalid, translated
from blockgemm._options import (
    ACCUMULATIONS,
    ELEMENTS,
    FORMATS,
    Activation,
    ScaleLike,
    bounded,
    encode_activation,
)
from blockgemm._quantized import Quantized
from blockgemm._results import (
    Measurement,
    Result,
    ServerInfo,
    Tactic,
    Timings,
    WeightInfo,
    WeightShape,
)
from blockgemm._stream import Stream
from blockgemm._upload import Upload, WeightOptions
from blockgemm.v1 import blockgemm_pb2 as pb
from blockgemm.v1.blockgemm_pb2_grpc import BlockGemmStub

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The server has the limits.
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even loopback.
    # Find a restarted server at once, and never inherit another channel's backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_SUBMIT_THREADS = 8
_NO_NATIVE_PIECE = "blockgemm was installed without its shared-memory module, which needs C++20"


class Client:
    """A connection to one server. Thread-safe. Every failure raises `blockgemm.Error`.

    Args:
        address: "host:port" or "unix:PATH".
        shm: Send calls through shared memory. The server must be on this host and run with --shm.
    """

    def __init__(self, address: str = "127.0.0.1:50051", *, shm: bool = False) -> None:
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._open_stub: Any = BlockGemmStub(self._channel)  # type: ignore[no-untyped-call]
        self._executor = ThreadPoolExecutor(_SUBMIT_THREADS, "blockgemm-submit")
        self._regions = _shm.Regions(self._get_ticket) if shm and _shm.AVAILABLE else None
        if shm and self._regions is None:
            warnings.warn(_NO_NATIVE_PIECE + "; calls will go over gRPC", RuntimeWarning, 2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for submitted calls, then disconnects. Weights stay on the server."""
        self._executor.shutdown()
        if self._regions is not None:
            self._regions.close()
        self._open_stub = self._regions = None
        self._channel.close()

    def upload(
        self,
        name: str,
        weight: Array,
        *,
        format: str,
        element: str | None = None,
        global_scale: ScaleLike | None = None,
        segment_rows: Sequence[int] | None = None,
        timeout: float | None = None,
        **options: Unpack[WeightOptions],
    ) -> WeightInfo:
        """Has the server quantize a dense [N, K] or [L, N, K] weight. Replaces `name` atomically.

        Args:
            format: mxfp4, nvfp4, mxfp8, fp8_block, fp8_channel or fp8_tensor.
            element: "e5m2" for that kind of fp8_tensor.
            global_scale: For nvfp4 and fp8_tensor: one value, or [L, segments]. Else measured.
            segment_rows: The row counts of fused parts that each have their own global scale.
            bias: [N], or [L, N] for a stack.
            activation: Q for calls that bring none: "none", "mxfp8", or an `Activation`.
            input_scale: A calibrated scale for Q: one value, or one per matrix.
            batch_invariant: Give each row the same bits at every M.
        """
        upload = Upload.dense(name, weight, format, element, global_scale, segment_rows, **options)
        return self._upload(upload, timeout)

    def upload_quantized(
        self,
        name: str,
        data: Array,
        scales: Array | None = None,
        *,
        format: str,
        shape: Sequence[int] | None = None,
        element: str | None = None,
        global_scale: ScaleLike | None = None,
        segment_rows: Sequence[int] | None = None,
        data_layout: str = "row_major",
        scale_layout: str = "row_major",
        timeout: float | None = None,
        **options: Unpack[WeightOptions],
    ) -> WeightInfo:
        """Uploads codes and scales, described as in `Quantized`, with the options of `upload`.

        `global_scale` is 1 by default.
        """
        weight = Quantized(
            data,
            scales,
            format=format,
            shape=shape,
            element=element,
            global_scale=global_scale,
            data_layout=data_layout,
            scale_layout=scale_layout,
        )
        return self._upload(Upload.quantized(name, weight, segment_rows, **options), timeout)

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
        regions = self._regions
        if regions is not None and (y := regions.repeat(name, x, options)) is not None:
            return y
        call = Call(name, x, **options)
        return call.output(self._run(call)[0])

    def submit(
        self, name: str, x: Array | Quantized, **options: Unpack[GemmOptions]
    ) -> Future[Result]:
        """Starts `gemm` without waiting. The operands are copied, so they may be reused at once."""
        call = Call(name, x, **options)
        call.copy_operands()
        self._check_open()
        return self._executor.submit(self._result, call)

    def stream(
        self, name: str, batches: Iterable[Array | Quantized], **options: Unpack[GemmOptions]
    ) -> Iterator[Array]:
        """Yields `gemm` of each batch, in order, keeping several calls in flight.

        `batches` is read on another thread, so it may block, even on this stream's own outputs.
        A failure is raised in its batch's turn and ends the stream. `timeout` is per batch.
        """
        if self._regions is not None:  # Such a call is over sooner than a thread could take it.
            yield from (self.gemm(name, batch, **options) for batch in batches)
        else:
            calls = (Call(name, batch, **options) for batch in batches)
            yield from Stream(self._stub.GemmStream, calls).outputs()

    def in_place(self, name: str, x: Array, **options: Unpack[GemmOptions]) -> _shm.InPlaceCall:
        """Sets up `gemm` in a region of its own, to be run many times without copying X or Y.

        `x` gives the shape, the type and the first values. Needs `shm=True`.
        """
        if self._regions is None:
            cause = "in_place needs shm=True" if _shm.AVAILABLE else _NO_NATIVE_PIECE
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, cause)
        if isinstance(x, Quantized) or "out" in options or "timeout" in options:
            raise invalid("in_place takes a dense x, and neither out nor timeout")
        return _shm.InPlaceCall(self._regions.open(None), Call(name, x, **options))

    def get(self, name: str, *, timeout: float | None = None) -> WeightInfo:
        with translated():
            return WeightInfo._decode(
                self._stub.GetWeights(pb.GetWeightsRequest(name=name), bounded(timeout))
            )

    def list(self, prefix: str = "", *, timeout: float | None = None) -> builtins.list[WeightInfo]:
        """Every weight whose name starts with `prefix`, by name."""
        weights: builtins.list[WeightInfo] = []
        request = pb.ListWeightsRequest(prefix=prefix)
        while True:
            with translated():
                page = self._stub.ListWeights(request, bounded(timeout))
            weights += map(WeightInfo._decode, page.weights)
            if not page.next_page_token:
                return weights
            request.page_token = page.next_page_token

    def delete(self, name: str, *, timeout: float | None = None) -> None:
        with translated():
            self._stub.DeleteWeights(pb.DeleteWeightsRequest(name=name), bounded(timeout))

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        with translated():
            return ServerInfo._decode(
                self._stub.GetServerInfo(pb.GetServerInfoRequest(), bounded(timeout))
            )

    def tactics(
        self,
        weight: str | WeightShape,
        m: int,
        *,
        activation: str | Activation | None = None,
        accumulation: str | None = None,
        timeout: float | None = None,
    ) -> builtins.list[Tactic]:
        """The tactics that are valid for calls of `m` rows, the heuristic's choice first."""
        request = pb.ListTacticsRequest(problem=_problem(weight, m, activation, accumulation))
        with translated():
            reply = self._stub.ListTactics(request, bounded(timeout))
        return [Tactic._decode(tactic, reply.chosen) for tactic in reply.tactics]

    def tune(
        self,
        weight: str | WeightShape,
        m: int,
        *,
        activation: str | Activation | None = None,
        accumulation: str | None = None,
        keep: bool = False,
        timeout: float | None = None,
    ) -> builtins.list[Measurement]:
        """Times every valid tactic, fastest first. With `keep`, such calls get it from now on."""
        request = pb.TuneRequest(problem=_problem(weight, m, activation, accumulation), keep=keep)
        with translated():
            steps = self._stub.Tune(request, bounded(timeout))
            measurements = [Measurement(step.tactic.name, step.seconds) for step in steps]
        return sorted(measurements, key=lambda measurement: measurement.seconds)

    @property
    def _stub(self) -> Any:
        self._check_open()
        return self._open_stub

    def _check_open(self) -> None:
        if self._open_stub is None:
            raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")

    def _upload(self, upload: Upload, timeout: float | None) -> WeightInfo:
        with translated():
            return WeightInfo._decode(self._stub.UploadWeights(iter(upload), bounded(timeout)))

    def _get_ticket(self, timeout: float | None) -> Any:
        with translated():
            return self._stub.OpenSharedMemory(pb.OpenSharedMemoryRequest(), bounded(timeout))

    def _run(self, call: Call) -> tuple[NDArray[Any], pb.GemmResponse]:
        regions = self._regions
        if regions is not None and (answer := regions.run(call)) is not None:
            return answer
        with translated():
            reply = self._stub.Gemm(call.inline_request(), call.seconds_left())
        return call.inline_y(reply), reply

    def _result(self, call: Call) -> Result:
        y, reply = self._run(call)
        timings = Timings._decode(reply.timings)
        return Result(call.output(y), reply.version, reply.tactic, timings, reply.merged_calls)


def _problem(
    weight: str | WeightShape, m: int, activation: str | Activation | None, accumulation: str | None
) -> pb.Problem:
    problem = pb.Problem(
        m=m,
        activation=encode_activation(activation),
        accumulation=ACCUMULATIONS.number(accumulation, "accumulation"),
    )
    if isinstance(weight, str):
        problem.weight = weight
    elif isinstance(weight, WeightShape):
        shape = problem.shape
        shape.format = FORMATS.number(weight.format, "format")
        shape.element = ELEMENTS.number(weight.element, "element")
        shape.l, shape.n, shape.k = weight.l, weight.n, weight.k
    else:
        raise invalid(f"weight is {weight!r}; it must be a name or a WeightShape")
    return problem

"""One server over grpcio, for an installation without the native call path."""

import queue
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from blockgemm._call import Call
from blockgemm._errors import Error, timed_out, translated
from blockgemm._security import Credentials
from blockgemm._transport import cancellation
from blockgemm._transport.cancellation import cancellable
from blockgemm._transport.connection import Connection, Dialogue
from blockgemm.v1 import blockgemm_pb2 as pb

_SERVICE = "/blockgemm.v1.BlockGemm/"
_SERVING = b"\x08\x01"
_LEAST_MESSAGE_LIMIT = 2 << 20  # No server takes less.

_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", -1),  # The server has the limits.
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even loopback.
    # Find a restarted server at once, also at a new IP, and inherit no other channel's backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
    # Give up on a server that has fallen silent.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def _header(field: int, size: int) -> bytes:
    """What comes before the `size` bytes of a string or a submessage."""
    header = bytearray([field << 3 | 2])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def _serialize(call: Call) -> bytes:
    """The server's parser merges a tensor that occurs twice, so bytes can follow the message."""
    pieces = [call.message]
    for operand in call.operands:
        inner = _header(operand.bytes_field, operand.values.nbytes)
        outer = _header(operand.tensor_field, len(inner) + operand.values.nbytes)
        pieces += [outer, inner, operand.values.tobytes()]
    return b"".join(pieces)


class GrpcioDialogue(Dialogue):
    def __init__(self, rpc: Any, method: str, metadata: object) -> None:
        super().__init__(method)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies = rpc(iter(self._requests.get, None), None, metadata)
        self._half_close = weakref.finalize(self, self._requests.put, None)

    def _ask(self, request: bytes, timeout: float | None) -> bytes:
        self._requests.put(request)
        if (reply := self._receive(timeout)) is None:
            raise Error(grpc.StatusCode.INTERNAL, "the server sent no reply")
        return reply

    def _close(self, timeout: float) -> None:
        self._half_close()
        while self._receive(timeout) is not None:
            pass

    def _receive(self, timeout: float | None) -> bytes | None:
        """grpcio has a deadline only for the whole RPC."""
        timer = threading.Timer(timeout or 0, self._replies.cancel)
        if timeout is not None:
            timer.start()
        try:
            with cancellable(self._replies.cancel), translated():
                reply: bytes | None = next(self._replies, None)
        except Error as error:
            raise timed_out() if timer.ident and self._replies.cancelled() else error from None
        finally:
            timer.cancel()
        return reply


class GrpcioConnection(Connection):
    """`authority` is the name that `address` was found under, if any, which TLS then checks."""

    def __init__(
        self, address: str, authority: str | None, credentials: Credentials, *, is_replica: bool
    ) -> None:
        self.address = address
        # Despite its name, the time to connect in. A replica gets less: another can take its calls.
        connect_time = ("grpc.min_reconnect_backoff_ms", 5_000 if is_replica else 15_000)
        options = [*_CHANNEL_OPTIONS, connect_time]
        if name := credentials.server_name or authority:
            options.append(("grpc.default_authority", name))
        if credentials.pem is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            roots, certificate, key = (each or None for each in credentials.pem)
            tls = grpc.ssl_channel_credentials(roots, key, certificate)
            self._channel = grpc.secure_channel(address, tls, options)
        # gRPC's own call credentials would insist on TLS, which a Unix socket does without.
        header = credentials.authorization
        self._metadata = (("authorization", header),) if header else ()
        self._known_limit = _LEAST_MESSAGE_LIMIT

    def close(self) -> None:
        self._channel.close()

    def open(self, method: str, timeout: float | None) -> Dialogue:
        rpc: Any = self._channel.stream_stream(_SERVICE + method)
        return GrpcioDialogue(rpc, method, self._metadata)

    def run(self, call: Call) -> tuple[NDArray[Any], Any]:
        self._check_size(call)
        reply = self._ask(call.kind.method, _serialize(call), call.seconds_left())
        response = call.kind.response.FromString(reply)
        y = np.frombuffer(response.y.data, call.dtype).reshape(*call.rows, response.y.shape[1])
        return y.copy(), response  # The copy is writable, which a view of the reply's bytes is not.

    def is_serving(self, timeout: float) -> bool:
        try:
            check: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
            return bool(check(b"", timeout) == _SERVING)
        except (grpc.RpcError, ValueError):  # The second is for a closed channel.
            return False

    def _check_size(self, call: Call) -> None:
        size = len(call.message) + sum(operand.values.nbytes for operand in call.operands)
        if size <= self._known_limit:
            return
        info = self.ask("GetServerInfo", pb.GetServerInfoRequest(), call.seconds_left())
        limit = self._known_limit = info.limits.max_message_bytes
        if size > limit:
            raise Error(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the request takes {size} bytes; max_message_bytes is {limit}, so send fewer rows",
            )

    def _ask(self, method: str, request: bytes, timeout: float | None) -> bytes:
        rpc: Any = self._channel.unary_unary(_SERVICE + method)
        if cancellation.current() is None:  # This way needs no thread of grpcio's.
            with translated():
                reply: bytes = rpc(request, timeout, self._metadata)
        else:
            future = rpc.future(request, timeout, self._metadata)
            with cancellable(future.cancel), translated():
                reply = future.result()
        return reply

    def _exchange(
        self, method: str, requests: Iterator[bytes], timeout: float | None
    ) -> list[bytes]:
        rpc: Any = self._channel.stream_stream(_SERVICE + method)
        replies = rpc(requests, timeout, self._metadata)
        try:
            with cancellable(replies.cancel), translated():
                return list(replies)
        finally:
            replies.cancel()  # After an interrupt.

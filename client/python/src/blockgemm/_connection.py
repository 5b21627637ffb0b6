"""All that the client holds of one server."""

import functools
from types import SimpleNamespace
from typing import Any

import grpc
from numpy.typing import NDArray

from blockgemm import _shm
from blockgemm._call import Call
from blockgemm._errors import translated
from blockgemm._options import bounded
from blockgemm._security import Credentials
from blockgemm.v1 import blockgemm_pb2 as pb
from blockgemm.v1.blockgemm_pb2_grpc import BlockGemmStub

_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", -1),  # The server has the limits.
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even loopback.
    # Find a restarted server at once, and never inherit another channel's backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
# One of several replicas is given up on when it falls silent, since another can take its calls.
_REPLICA_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # Despite its name, the time to connect in.
]


class Connection:
    """Thread-safe. It connects at its first RPC.

    Args:
        authority: The name that `address` was found under, if any, which TLS then checks.

    Attributes:
        stub: The service's methods, which add the token.
        regions: None without shared memory.
    """

    def __init__(
        self,
        address: str,
        authority: str | None,
        credentials: Credentials,
        *,
        shm: bool,
        is_replica: bool,
    ) -> None:
        self.address = address
        options = _CHANNEL_OPTIONS + (_REPLICA_OPTIONS if is_replica else [])
        if name := credentials.server_name or authority:
            options.append(("grpc.default_authority", name))
        if credentials.channel is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            self._channel = grpc.secure_channel(address, credentials.channel, options)
        methods = vars(BlockGemmStub(self._channel))  # type: ignore[no-untyped-call]
        signed = functools.partial(functools.partial, metadata=credentials.metadata)
        self.stub = SimpleNamespace(**{name: signed(method) for name, method in methods.items()})
        self.regions = _shm.Regions(self._get_ticket) if shm else None

    def close(self) -> None:
        if self.regions is not None:
            self.regions.close()
        self._channel.close()

    def ask(self, method: str, request: object, timeout: float | None) -> Any:
        """An RPC with a single reply."""
        with translated():
            return getattr(self.stub, method)(request, bounded(timeout))

    def run(self, call: Call) -> tuple[NDArray[Any], Any]:
        """Y and the reply: through shared memory if there is room, and otherwise over gRPC."""
        if self.regions is not None and (answer := self.regions.run(call)) is not None:
            return answer
        reply = self.ask(call.kind.title(), call.inline_request(), call.seconds_left())
        return call.inline_y(reply), reply

    def _get_ticket(self, timeout: float | None) -> Any:
        return self.ask("OpenSharedMemory", pb.OpenSharedMemoryRequest(), timeout)

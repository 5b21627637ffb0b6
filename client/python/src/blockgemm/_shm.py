"""Calls through memory shared with the server.

Building a request costs Python more than the server spends on a small call. So a region remembers
the requests that it has carried, and a repeated call only copies X in and Y out, and encodes any
routing.
"""

import os
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from blockgemm import _arrays, _errors
from blockgemm._arrays import Array
from blockgemm._call import Call
from blockgemm._errors import Error
from blockgemm._ffn import encode_routing
from blockgemm.v1 import blockgemm_pb2 as pb

try:
    from blockgemm._region import Region
except ImportError:
    AVAILABLE = False
else:
    AVAILABLE = True

_ALIGNMENT = 256
_MAX_REMEMBERED_CALLS = 4096
_IMMUTABLE = (str, float, int, type, np.dtype, NoneType)
_parse_reply = pb.GemmStreamResponse.FromString


def _refuse_fork(process: int) -> None:
    """A child's operands would overwrite its parent's, so this comes before any is written."""
    if process != os.getpid():
        raise Error(grpc.StatusCode.UNAVAILABLE, "a shared-memory region does not survive a fork")


class PlacedCall:
    """A call whose operands and result have their places in a region."""

    def __init__(self, region: "Region", call: Call) -> None:
        """Copies the operands in. RESOURCE_EXHAUSTED if they do not fit."""
        self._region = region
        memory = np.frombuffer(memoryview(region), np.uint8)
        views, end = [], 0
        for message, _, span_field, values in call.operands:
            start, end = end, end + -(-values.nbytes // _ALIGNMENT) * _ALIGNMENT
            if end > memory.size:
                raise Error(
                    grpc.StatusCode.RESOURCE_EXHAUSTED,
                    f"the operands do not fit a shared-memory region of {memory.size} bytes",
                )
            getattr(message, span_field).CopyFrom(pb.RegionSpan(offset=start, size=values.nbytes))
            views.append(np.ndarray(values.shape, values.dtype, memory, start))
            views[-1][...] = values
        call.request.output.offset, call.request.output.size = end, memory.size - end
        self._kind = call.kind
        self._message = pb.GemmStreamRequest()
        getattr(self._message, call.kind).CopyFrom(call.request)
        self._routing = self._message.ffn.routing if call.kind == "ffn" else None
        self._request = self._message.SerializeToString()
        self.x: NDArray[Any] = views[0]
        self._room = memory[end:]
        self._rows, self._dtype = call.rows, call.dtype
        self._n = 0
        self._y: NDArray[Any] = self._room

    def route(self, expert_ids: Array, expert_weights: Array) -> None:
        if self._routing is None:
            raise _errors.invalid("only an ffn call has experts to route to")
        encode_routing(self._rows, expert_ids, expert_weights, self._routing)
        self._request = self._message.SerializeToString()

    def run(self, timeout: float | None) -> tuple[NDArray[Any], Any]:
        """Y is a view of the region."""
        try:
            reply = _parse_reply(self._region.call(self._request, timeout))
        except TimeoutError:
            raise _errors.timed_out() from None
        except ConnectionError as error:
            raise Error(grpc.StatusCode.UNAVAILABLE, str(error)) from None
        except OverflowError as error:
            raise Error(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error)) from None
        if reply.HasField("error"):
            raise _errors.from_number(reply.error.code, reply.error.message)
        answer = getattr(reply, self._kind)
        if (n := answer.y.shape[1]) != self._n:  # The first time, or the weight was replaced.
            self._n, self._y = n, np.ndarray((*self._rows, n), self._dtype, self._room)
        return self._y, answer


class InPlaceCall:
    """A call whose X and Y lie in shared memory. Made by `in_place` or `in_place_ffn`.

    Its region is given back when it and every view of `x` and of a result are gone.

    Attributes:
        x: Write X here before each `run`.
    """

    def __init__(self, region: "Region", call: Call) -> None:
        self._call = PlacedCall(region, call)
        self._lock = threading.Lock()
        self._process = os.getpid()

    @property
    def x(self) -> NDArray[Any]:
        _refuse_fork(self._process)
        return self._call.x

    @x.setter
    def x(self, values: NDArray[Any]) -> None:
        self.x[...] = values

    def route(self, expert_ids: Array, expert_weights: Array) -> None:
        """Sets the routing of the next runs of an `ffn` call."""
        with self._lock:
            self._call.route(expert_ids, expert_weights)

    def run(self, timeout: float | None = None) -> NDArray[Any]:
        """Returns a view of Y, which the next `run` overwrites."""
        with self._lock:
            return self._call.run(timeout)[0]


class _Lane:
    """A region, and the calls that it remembers."""

    def __init__(self, region: "Region") -> None:
        self.region = region
        self.calls: dict[object, PlacedCall] = {}

    def remember(self, key: object, call: Call) -> PlacedCall:
        if len(self.calls) == _MAX_REMEMBERED_CALLS:
            self.calls.clear()
        placed = self.calls[key] = PlacedCall(self.region, call)
        return placed

    def discard(self, error: Error) -> None:
        """Gives the region back now, although `error` may keep this lane for any length of time."""
        traceback.clear_frames(error.__traceback__)
        del self.region, self.calls


class Regions:
    """One region for each concurrent caller.

    `run` and `repeat` return None for a call that finds no room, which must then go over gRPC.
    """

    def __init__(self, get_ticket: Callable[[float | None], pb.OpenSharedMemoryResponse]) -> None:
        self._get_ticket = get_ticket
        self._process = os.getpid()
        self._idle: list[_Lane] = []  # pop and append are atomic, so there is no lock.
        _all_regions.add(self)

    def prepare(self) -> None:
        """Opens the first region, which shows that the server has one to give."""
        self._idle.append(_Lane(self.open(None)))

    def open(self, timeout: float | None) -> "Region":
        _refuse_fork(self._process)
        ticket = self._get_ticket(timeout)
        try:
            return Region(ticket.socket, ticket.ticket)
        except ConnectionError as error:
            raise Error(grpc.StatusCode.UNAVAILABLE, str(error)) from None

    def close(self) -> None:
        self._idle.clear()

    def run(self, call: Call) -> tuple[NDArray[Any], Any] | None:
        lane = None
        try:
            lane = self._take(call.seconds_left())
            y, reply = PlacedCall(lane.region, call).run(call.seconds_left())
        except Error as error:
            self._recover(lane, error)
            call.request.ClearField("output")
            return None
        y = y.copy()
        self._idle.append(lane)
        return y, reply

    def repeat(
        self,
        kind: Callable[..., Call],
        weights: tuple[str, ...],
        x: Array,
        routing: tuple[Array, ...],
        options: Mapping[str, Any],
    ) -> Array | None:
        """The lean way for a call whose only operand is a dense X. Returns None for any other.

        The call is `kind(*weights, x, *routing, **options)`.
        """
        values = x
        if type(x) is not np.ndarray:
            if not _arrays.is_torch(x):
                return None
            values = _arrays.to_numpy(x, _arrays.dense_dtype(x, "x"))
        key: tuple[object, ...] = (weights, values.shape, values.dtype, not routing)
        timeout = out = None
        if options:
            timeout, out = options.get("timeout"), options.get("out")
            fixed = [item for item in options.items() if item[0] not in ("timeout", "out")]
            if not all(isinstance(value, _IMMUTABLE) for _, value in fixed):
                return None
            key += (*fixed, getattr(out, "dtype", out is None))

        lane = None
        try:
            lane = self._take(timeout)
            if (placed := lane.calls.get(key)) is None:
                placed = lane.remember(key, kind(*weights, values, *routing, **options))
            else:
                placed.x[...] = values
                if routing:
                    placed.route(*routing)
            y = placed.run(timeout)[0]
            y = y.copy() if out is None else _arrays.fill(out, y)
        except Error as error:
            placed = None  # `error` keeps this frame, which must not keep the region.
            self._recover(lane, error)
            return None
        self._idle.append(lane)
        return y if values is x or out is not None else _arrays.like(y, x)

    def _take(self, timeout: float | None) -> _Lane:
        try:
            return self._idle.pop()
        except IndexError:
            return _Lane(self.open(timeout))

    def _recover(self, lane: _Lane | None, error: Error) -> None:
        """Raises `error` again unless it is for want of room."""
        if error.code == grpc.StatusCode.UNAVAILABLE:
            self._idle.clear()  # They may belong to a server that is gone.
        if lane is not None:
            # After a timeout the server may yet write to the region.
            if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                lane.discard(error)
            else:
                self._idle.append(lane)
        if error.code != grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise error


_all_regions: weakref.WeakSet[Regions] = weakref.WeakSet()


def _close_inherited() -> None:
    """Leaves a child no idle region, so that its calls come to `open`, which refuses them."""
    for regions in _all_regions:
        regions.close()


if AVAILABLE:
    os.register_at_fork(after_in_child=_close_inherited)

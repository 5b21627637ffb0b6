"""Calls whose X and Y stay in memory shared with the server."""

import math
import os
import threading
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np
from numpy.typing import NDArray

from blockgemm._arrays import Array
from blockgemm._call import Call
from blockgemm._errors import Error
from blockgemm._options import bounded
from blockgemm._transport import native

if TYPE_CHECKING or native.AVAILABLE:
    from blockgemm import _core

_ALIGNMENT = 256


class InPlaceCall:
    """A call whose X and Y lie in shared memory. Made by `in_place` or `in_place_ffn`.

    Its region is given back when it and every view of `x` and of a result are gone.

    Attributes:
        x: Write X here before each `run`.
    """

    def __init__(self, replicas: native.NativeReplicas, call: Call) -> None:
        self._region, data = replicas.open_region()
        self._memory = np.frombuffer(data, np.uint8)
        self._reserved = 0
        call.operands = [each._replace(values=self._place(each.values)) for each in call.operands]
        self._call = call
        self._y_span = (0, -1)
        self._y: NDArray[Any] = self._memory
        self._lock = threading.Lock()
        self._process = os.getpid()

    def _place(self, values: NDArray[Any]) -> NDArray[Any]:
        start = self._reserved
        self._reserved += -(-values.nbytes // _ALIGNMENT) * _ALIGNMENT
        if self._reserved > self._memory.size:
            raise Error(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the operands do not fit a shared-memory region of {self._memory.size} bytes",
            )
        view: NDArray[Any] = np.ndarray(values.shape, values.dtype, self._memory, start)
        view[...] = values
        return view

    @property
    def x(self) -> NDArray[Any]:
        if self._process != os.getpid():  # A child's X would overwrite its parent's.
            raise Error(
                grpc.StatusCode.UNAVAILABLE, "a shared-memory region does not survive a fork"
            )
        return self._call.operands[0].values

    @x.setter
    def x(self, values: NDArray[Any]) -> None:
        self.x[...] = values

    def route(self, expert_ids: Array, expert_weights: Array) -> None:
        """Sets the routing of the next runs of an `ffn` call."""
        with self._lock:
            self._call.route(expert_ids, expert_weights)

    def run(self, timeout: float | None = None) -> NDArray[Any]:
        """Returns a view of Y, which the next `run` overwrites."""
        call = self._call
        with self._lock:
            answer = _core.call_in(self._region, call.parts(), self._reserved, bounded(timeout))
            # The first time, or the weight was replaced.
            if answer[1:] != self._y_span or not math.prod(call.rows):
                self._y_span = answer[1:]
                shape = (*call.rows, call.response_in(answer[0]).y.shape[1])
                self._y = np.ndarray(shape, call.dtype, self._memory, answer[1])
            return self._y

"""Remote calls in the order of a CUDA stream, which neither wait on the host nor break a graph.

A native thread makes each call when the stream gets to it (client/mapped/relay.h). A failure makes
Y NaN, and is raised by the client's next call.
"""

from __future__ import annotations

import array
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from blockgemm._call import Call
from blockgemm._client import Client
from blockgemm._errors import Error
from blockgemm._operators.operands import plain
from blockgemm._transport.native import NativeReplicas

if TYPE_CHECKING:
    from blockgemm._operators.remote import Settings

try:
    from blockgemm import _mapped
except ImportError:
    _AVAILABLE = False
else:
    _AVAILABLE = True

_DEVICE_TYPE = "cuda"
_DEFAULT_TIMEOUT_SECONDS = 60.0  # The stream has no timeout of its own.
_MAX_REMEMBERED_CALLS = 65536


class _Service:
    """One client's stream-ordered calls."""

    def __init__(self, replicas: NativeReplicas) -> None:
        self.native = _mapped.adopt_hook(replicas.make_hook())
        self.devices: set[torch.device] = set()
        self.calls: dict[object, tuple[_mapped.RemoteCall, list[int]]] = {}
        self.accepted: set[object] = set()  # Kinds of call that the server has answered.

    def settle(self) -> None:
        """Before the client closes or changes a weight, which must not overtake earlier calls."""
        for device in self.devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        self.accepted.clear()
        _mapped.take_failure(self.native)


_services: weakref.WeakKeyDictionary[Client, _Service] = weakref.WeakKeyDictionary()


class Stream(NamedTuple):
    service: _Service
    device: torch.device
    handle: int

    def call(
        self,
        kind: object,
        tensors: Sequence[Tensor | None],
        routing: Sequence[Tensor],
        y: Tensor,
        settings: Settings,
        describe: Callable[..., Call],
        wait: Callable[[], Tensor],
        *,
        weights_on_input: bool = False,
    ) -> Tensor:
        """Enqueues a call that fills `y`.

        Args:
            kind: All that the request depends on, but for the tensors.
            describe: Makes the call from stand-ins for `tensors`, without any routing.
            wait: Makes it at once. The first eager call of each kind goes that way, so that a
                mistake is raised where it was made.
        """
        service = self.service
        _mapped.take_failure(service.native)
        top_k = routing[0].shape[-1] if routing else 0
        kind = (
            kind,
            top_k,
            *(None if each is None else (each.dtype, each.shape[-1:]) for each in tensors),
        )
        if max(len(service.calls), len(service.accepted)) >= _MAX_REMEMBERED_CALLS:
            service.calls.clear()
            service.accepted.clear()
        if kind not in service.accepted and not _is_capturing(self.device):
            y = wait()
            service.accepted.add(kind)
            return y

        key = kind, *(None if each is None else each.shape for each in tensors)
        if (known := service.calls.get(key)) is None:
            call = describe(*(None if each is None else _stand_in(each) for each in tensors))
            native = _mapped.remote_call(
                service.native,
                call.kind.number,
                call.message,
                bytes(field for operand in call.operands for field in operand[:3]),
                top_k,
                weights_on_input,
                _DEFAULT_TIMEOUT_SECONDS if settings.timeout is None else settings.timeout,
                settings.retry_seconds,
            )
            known = service.calls[key] = native, [each.values.itemsize for each in call.operands]

        given = zip((each for each in tensors if each is not None), known[1], strict=True)
        sent = [each if each.element_size() == size else each.float() for each, size in given]
        held = [*map(plain, (*sent, *routing)), y]
        spans = array.array("Q", [n for each in held for n in (each.data_ptr(), each.nbytes)])
        _mapped.enqueue(known[0], str(self.device), self.handle, spans.tobytes())
        return y


def stream_for(client: Client, tensors: Sequence[Tensor | None]) -> Stream | None:
    """The current stream, if a call on these tensors, X first, can go in its order."""
    x = tensors[0]
    if x is None or (device := x.device).type != _DEVICE_TYPE or not x.numel() or not x.ndim:
        return None
    if any(each is not None and each.device != device for each in tensors):
        return None
    handle = torch._C._cuda_getCurrentRawStream(device.index) if x.is_cuda else 0
    if not isinstance(client._replicas, NativeReplicas) or not _has_relay(device, handle):
        return None
    client._replicas.check_open()
    if (service := _services.get(client)) is None:
        service = _services.setdefault(client, _Service(client._replicas))
        client._settle = service.settle
    service.devices.add(device)
    return Stream(service, device, handle)


def raise_pending(client: Client) -> None:
    """Raises the first failure of a remote call from a GPU that has not been raised yet.

    The next eager call does that too. Where only graphs are replayed, call this after a step's
    results have reached the host. It does not wait for the GPU.
    """
    if (service := _services.get(client)) is not None:
        _mapped.take_failure(service.native)


@functools.cache
def _has_relay(device: torch.device, stream: int) -> bool:
    if not _AVAILABLE:
        return False
    try:
        _mapped.open_relay(str(device), stream)
    except Error:  # The kernels were built without CUDA, or for another GPU.
        return False
    return True


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())


def _stand_in(tensor: Tensor) -> Any:
    """Its pages are never touched."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

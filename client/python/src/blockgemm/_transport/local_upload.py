"""Uploads to a server on this host, through memory that it shares. The proto has the dialogue."""

import contextlib
import math
import mmap
import os
import secrets
import socket
import sys
import threading
import time
from collections import defaultdict
from typing import Any, Self

from grpc import StatusCode

from blockgemm import _arrays
from blockgemm._arrays import Array, DType
from blockgemm._errors import Error
from blockgemm._options import bounded
from blockgemm._transport.connection import Connection
from blockgemm._upload import Upload
from blockgemm.v1 import blockgemm_pb2 as pb

_LEAST_VALUES = 1 << 22  # For fewer, gRPC is as fast.
_HOST_SLICE_BYTES = 4 << 20
_GPU_SLICE_BYTES = 256 << 20
_LONGEST_SILENCE = 0.2  # Seconds. The server takes an upload that stays silent for stalled.
_MOST_CHUNKS_IN_MESSAGE = 512
_PARTS = (pb.PART_DATA, pb.PART_SCALES, pb.PART_BIAS)


class LocalUploads:
    """Sends each upload the fastest way. Thread-safe.

    Fresh pages cost more than the copy into them, so within a `with` block one upload's memory
    serves the next. The server has it back when the last block ends.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._idle: dict[str, list[_Channel]] = defaultdict(list)
        self._declined: set[str] = set()

    def __enter__(self) -> Self:
        with self._lock:
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            unused = [] if self._users else list(self._idle)
            if not self._users:
                self._declined.clear()
        for address in unused:
            self._close_idle(address)

    def send(self, server: Connection, upload: Upload, timeout: float | None) -> Any:
        """Returns the server's WeightInfo."""
        with self:
            if _is_worth_sharing(upload) and server.address not in self._declined:
                try:
                    return self._share(server, upload, bounded(timeout))
                except Error as error:
                    # The others may be from before a restart, or hold the room that this one lacks.
                    self._close_idle(server.address)
                    if error.code != StatusCode.UNIMPLEMENTED:
                        raise
                    self._declined.add(server.address)
            return server.ask("UploadWeights", iter(upload), timeout)

    def _share(self, server: Connection, upload: Upload, timeout: float | None) -> Any:
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._lock:
            idle = self._idle[server.address]
            channel = idle.pop() if idle else None
        with contextlib.ExitStack() as on_failure:
            channel = channel or _Channel(server, timeout)
            on_failure.callback(channel.close)
            info = channel.upload(upload, deadline)
            on_failure.pop_all()
        with self._lock:
            self._idle[server.address].append(channel)
        return info

    def _close_idle(self, address: str) -> None:
        with self._lock:
            channels = self._idle.pop(address, [])
        for channel in channels:
            channel.close()


class _Channel:
    """One UploadLocally stream. UNIMPLEMENTED means that it cannot be used, on either side."""

    def __init__(self, server: Connection, timeout: float | None) -> None:
        self._dialogue = server.open("UploadLocally", timeout)
        self._socket: socket.socket | None = None
        self._memory: _Memory | None = None
        self._deadline: float | None = None

    def upload(self, upload: Upload, deadline: float | None) -> Any:
        self._deadline = deadline
        self._socket = self._socket or self._meet_server()
        offer = self._ask(header=upload.header)
        if offer.new_memory_bytes:
            self._drop_memory()
            _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1, socket.MSG_CMSG_CLOEXEC)
            self._memory = _Memory(descriptors[0], offer.new_memory_bytes) if descriptors else None
        if self._memory is None:
            raise _declined()

        untold, told_at = pb.WrittenChunks(), time.monotonic()
        for part, (array, dtype) in upload.parts.items():
            place, offset = offer.parts[_PARTS.index(part)], 0
            limit = _GPU_SLICE_BYTES if _is_on_gpu(array) else _HOST_SLICE_BYTES
            for piece in _arrays.slices(array, dtype, limit):
                size = math.prod(piece.shape) * dtype.itemsize
                if offset + size <= place.size:  # Otherwise the server says what does not fit.
                    self._memory.write(place.offset + offset, piece, dtype)
                untold.chunks.add(part=part, offset=offset, size=size)
                offset += size
                is_due = time.monotonic() > told_at + _LONGEST_SILENCE
                if is_due or len(untold.chunks) == _MOST_CHUNKS_IN_MESSAGE:
                    self._ask(written=untold)
                    untold, told_at = pb.WrittenChunks(), time.monotonic()
        untold.last = True
        return self._ask(written=untold).weight

    def close(self) -> None:
        self._drop_memory()
        if self._socket is not None:
            self._socket.close()
        self._dialogue.close()

    def _meet_server(self) -> socket.socket:
        name, secret = secrets.token_bytes(16), secrets.token_bytes(16)
        kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as listener:
            listener.bind(f"\0blockgemm-upload-{name.hex()}")
            listener.listen()
            self._ask(open=name + secret)
            while True:  # Anyone on the host may connect. Accepting fails once nobody is left.
                peer, _ = listener.accept()
                peer.setblocking(False)
                with peer, contextlib.suppress(OSError):
                    if peer.recv(len(secret)) == secret:
                        return peer.dup()
        raise _declined()

    def _ask(self, **step: Any) -> Any:
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0.0)
        reply = self._dialogue.ask(pb.UploadLocallyRequest(**step), left)
        if reply.declined:
            raise _declined()
        return reply

    def _drop_memory(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            memory.close()


class _Memory:
    """The server's memory for an upload."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size = descriptor, size
        self._tensor: Array | None = None
        self._is_pinned = False

    def write(self, offset: int, array: Array, dtype: DType) -> None:
        if _is_on_gpu(array):
            element = getattr(sys.modules["torch"], dtype.name)
            place = self._mapped()[offset : offset + array.numel() * dtype.itemsize]
            place.view(element).view(array.shape).copy_(array.detach())
            return
        # Unlike a mapping, pwrite keeps the pages out of this process's resident size.
        data = _arrays.to_numpy(array, dtype).reshape(-1).view(_arrays.UINT8).data
        try:
            while data:
                written = os.pwrite(self._descriptor, data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            message = f"cannot write to the server's memory: {error.strerror}"
            raise Error(StatusCode.RESOURCE_EXHAUSTED, message) from None

    def close(self) -> None:
        if self._is_pinned:
            sys.modules["torch"].cuda.cudart().cudaHostUnregister(self._mapped().data_ptr())
        self._tensor = None
        os.close(self._descriptor)

    def _mapped(self) -> Array:
        """Pinned, so that the GPU writes straight to it."""
        if self._tensor is None:
            torch = sys.modules["torch"]
            mapping = mmap.mmap(self._descriptor, self._size)
            with torch.inference_mode(False):
                self._tensor = torch.frombuffer(mapping, dtype=torch.uint8)
            failure = torch.cuda.cudart().cudaHostRegister(self._tensor.data_ptr(), self._size, 0)
            self._is_pinned = int(failure) == 0
            if not self._is_pinned:  # Copies still work. The next launch would report this failure.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device="cuda")
        return self._tensor


def _is_worth_sharing(upload: Upload) -> bool:
    if sys.platform != "linux" or upload.values < _LEAST_VALUES:
        return False
    import resource

    # A limit on the size of files would apply to the memory too.
    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY


def _is_on_gpu(array: Array) -> bool:
    return _arrays.is_torch(array) and bool(array.is_cuda)


def _declined() -> Error:
    return Error(StatusCode.UNIMPLEMENTED, "uploads cannot share memory")

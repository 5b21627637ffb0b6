"""The C++ call path of client/core. Failures raise what `setup`'s function makes.

Whatever waits releases the GIL and runs signal handlers. A timeout is in seconds, or None.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NewType, TypeAlias

Replicas = NewType("Replicas", object)
Server = NewType("Server", object)
Dialogue = NewType("Dialogue", object)
Stream = NewType("Stream", object)
Region = NewType("Region", object)
Placement = NewType("Placement", object)
Event = NewType("Event", object)

# Its address, a number that no other live server has, and its handle.
Member: TypeAlias = tuple[str, int, Server]
# Its kind's index, its request without the operands' bytes, and those with their field numbers.
Call: TypeAlias = tuple[int, bytes, Sequence[tuple[int, int, int, Any]]]
# A GemmStreamResponse without Y's bytes; Y, unless it is empty or in `out`; a notice for the user.
Answer: TypeAlias = tuple[bytes, bytearray | None, str]

def setup(make_error: Callable[[int, str, dict[str, Any]], Exception], /) -> None: ...
def heed() -> Event:
    """From now on this thread's waits fail with ABORTED once the event is signalled. Clears it."""

def signal(event: Event, /) -> None: ...
def connect(
    address: str,
    shm: bool,
    authorization: str,
    server_name: str,
    roots_certificate_and_key: tuple[bytes, bytes, bytes] | None,
    copies: int,
    /,
) -> tuple[Replicas, Member | None]:
    """Also returns the server, if the address names just one."""

def close(replicas: Replicas, /) -> None: ...
def members(replicas: Replicas, /) -> list[Member]: ...
def any(replicas: Replicas, attempt: Callable[[Member], tuple[int, str]], /) -> None:
    """Tries replicas in turn. `attempt` returns a status code and a message."""

def call(replicas: Replicas, call: Call, out: Any, timeout: float | None, /) -> Answer:
    """Y goes to `out` if that has exactly its size."""

def new_hook(replicas: Replicas, /) -> int:
    """The address of a Hook (native/hook.h), which its taker must destroy."""

def ask(server: Server, method: str, request: bytes, timeout: float | None, /) -> bytes: ...
def exchange(
    server: Server, method: str, requests: Iterator[bytes], timeout: float | None, /
) -> list[bytes]: ...
def open_dialogue(server: Server, method: str, timeout: float | None, /) -> Dialogue:
    """Dropping the result cancels the RPC."""

def ask_in(dialogue: Dialogue, request: bytes, timeout: float | None, /) -> bytes: ...
def close_dialogue(dialogue: Dialogue, timeout: float | None, /) -> None: ...
def open_stream(server: Server, timeout: float | None, /) -> Stream: ...
def send(stream: Stream, call: Call, timeout: float | None, /) -> None: ...
def receive(stream: Stream, timeout: float | None, /) -> tuple[int, bool, Answer] | None:
    """The call's number and whether it succeeded, or None if the stream has ended well."""

def close_send(stream: Stream, /) -> None: ...
def cancel(stream: Stream, /) -> None: ...
def open_region(server: Server, /) -> tuple[Region, bytearray]:
    """Also returns its data area. It is open until both, and every view of that, are gone."""

def call_in(
    region: Region, call: Call, reserved: int, timeout: float | None, /
) -> tuple[bytes, int, int]:
    """The reply, and Y's offset and size. The first `reserved` bytes are left alone."""

def open_placement(replicas: Replicas, model: str, timeout: float | None, /) -> Placement:
    """This and the next three are client/core/spread/placement.h."""

def place(
    placement: Placement, name: str, matrices: int, size: int, /
) -> list[tuple[str, int, int, list[str]]]:
    """Each piece's name, its first matrix, how many it has, and its servers."""

def reread(placement: Placement, replicas: Replicas, timeout: float | None, /) -> None: ...
def list_for(
    placement: Placement, address: str, versions: dict[str, str], keep_others: bool, /
) -> list[tuple[str, str, str, bool]]:
    """The fields of each ModelWeight."""

from typing import final

@final
class Region:
    """Memory shared with the server, open until the last reference or view of it is gone."""

    def __new__(cls, socket: str, ticket: bytes, /) -> Region: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def call(self, request: bytes, timeout: float | None, /) -> bytes:
        """Trades a serialized GemmStreamRequest for its reply. For one thread at a time.

        Raises TimeoutError or ConnectionError, or OverflowError for too long a request. After a
        timeout or an interrupt the server may go on writing Y until the next call starts.
        """

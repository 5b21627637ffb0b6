"""TLS and the bearer token, checked and loaded once."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TypeAlias

import grpc

from blockgemm._errors import invalid

FilePath: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """The files hold PEM.

    Attributes:
        ca_file: What the server's certificate must chain to. By default the usual public roots.
        cert_file, key_file: For a server that asks for a client certificate.
        server_name: The name in the server's certificate, if that is not the address's host.
    """

    ca_file: FilePath | None = None
    _: KW_ONLY
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    server_name: str | None = None


def _read_pem(path: FilePath | None, field: str, label: str) -> bytes | None:
    """Given anything else, gRPC would only say that it cannot connect."""
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or "-----BEGIN" in str(path):
        raise invalid(f"tls.{field} must be the path of a file")  # It may be a key: no echo.
    try:
        text = Path(path).read_bytes()
    except OSError as error:
        raise invalid(f"tls.{field}: cannot read {path}: {error.strerror}") from None
    if f"{label}-----".encode() not in text:
        raise invalid(f"tls.{field}: {path} holds no {label} in PEM")
    return text


class Credentials:
    """What a connection presents.

    Attributes:
        channel: None without TLS.
        metadata: For every RPC. gRPC's own call credentials would insist on TLS, which a Unix
            socket or a service mesh does without.
    """

    def __init__(self, token: str | None, tls: Tls | FilePath | bool | None) -> None:
        self.metadata: tuple[tuple[str, str], ...] = ()
        if token:
            if not isinstance(token, str) or not all("!" <= each <= "~" for each in token.strip()):
                raise invalid("token must be a string of printable ASCII, without spaces")
            self.metadata = (("authorization", f"Bearer {token.strip()}"),)

        self.channel: grpc.ChannelCredentials | None = None
        self.server_name: str | None = None
        if tls is None or tls is False:
            return
        if not isinstance(tls, Tls):
            tls = Tls(None if tls is True else tls)
        if (tls.cert_file is None) != (tls.key_file is None):
            raise invalid("tls.cert_file and tls.key_file go together, and only one is given")
        self.channel = grpc.ssl_channel_credentials(
            _read_pem(tls.ca_file, "ca_file", "CERTIFICATE"),
            _read_pem(tls.key_file, "key_file", "PRIVATE KEY"),
            _read_pem(tls.cert_file, "cert_file", "CERTIFICATE"),
        )
        self.server_name = tls.server_name

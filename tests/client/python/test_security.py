"""Tokens and TLS, from Python and from the command."""

import os
import shutil
import subprocess

import pytest
from oracle import assert_close, normal, product

import blockgemm

W = normal(16, 32)
X = normal(2, 32)
ADMIN, COMPUTE = "admin-0123456789abcdef", "compute-0123456789abcdef"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A CA, its certificates for localhost and for a client, a stranger's CA, and tokens."""
    if shutil.which("openssl") is None:
        pytest.skip("needs the openssl command")
    folder = tmp_path_factory.mktemp("credentials")

    def issue(name, *flags):
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ]
        command += [
            "-nodes",
            "-subj",
            f"/CN={name}",
            "-keyout",
            f"{name}.key",
            "-out",
            f"{name}.pem",
        ]
        subprocess.run([*command, *flags], cwd=folder, check=True, capture_output=True)

    signed = ("-CA", "ca.pem", "-CAkey", "ca.key")
    issue("ca")
    issue("stranger")
    issue("server", *signed, "-addext", "subjectAltName=DNS:localhost")
    issue("client", *signed)
    (folder / "tokens").write_text(f"{ADMIN}\n{COMPUTE} compute\n")
    return folder


@pytest.fixture(scope="module")
def guarded(start_server, files):
    """Wants a token, but no TLS."""
    with start_server("--shm", "--token-file", files / "tokens") as server:
        yield server.address


@pytest.fixture(scope="module")
def port(start_server, files):
    """Of a server that wants a client certificate and a token."""
    flags = ["--tls-cert", files / "server.pem", "--tls-key", files / "server.key"]
    flags += ["--tls-client-ca", files / "ca.pem", "--token-file", files / "tokens"]
    with start_server(*flags) as server:
        yield server.address.rpartition(":")[2]


@pytest.fixture
def command(bin_dir, files):
    """Returns all that it printed."""

    def run(address, *arguments, token="", stdin=None):
        done = subprocess.run(
            [bin_dir / "blockgemm", "--server", address, *arguments],
            cwd=files,
            env=os.environ | {"BLOCKGEMM_TOKEN": token},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (done.returncode != 0) == ("blockgemm: " in done.stderr), done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture(params=["native", "grpcio"])
def either_path(request):
    if request.param == "grpcio":
        request.getfixturevalue("without_native")


def tls(files, ca="ca", identity="client", **more):
    if identity:
        more |= {"cert_file": files / f"{identity}.pem", "key_file": files / f"{identity}.key"}
    return blockgemm.Tls(files / f"{ca}.pem", **more)


def use(client):
    client.upload("w", W, format="mxfp4")
    for y in (client.gemm("w", X), *client.stream("w", [X])):
        assert_close(y, product(X, W, "mxfp4"))
    assert client.tune("w", 1)
    client.delete("w")


@pytest.mark.parametrize("shm", [False, True])
def test_a_token_goes_with_every_kind_of_rpc(guarded, shm):
    with blockgemm.Client(guarded, token=ADMIN + "\n", shm=shm) as client:
        use(client)


def test_a_wrong_or_lesser_token_is_refused(guarded, fails):
    for token in (None, "wrong"):
        with blockgemm.Client(guarded, token=token) as client, fails("UNAUTHENTICATED"):
            client.info()
    with blockgemm.Client(guarded, token=COMPUTE) as client, fails("PERMISSION_DENIED"):
        client.upload("w", W, format="mxfp4")


@pytest.mark.parametrize(
    ("host", "name"), [("localhost", None), ("dns:///localhost", None), ("127.0.0.1", "localhost")]
)
def test_mutual_tls(either_path, files, port, command, host, name):
    with blockgemm.Client(
        f"{host}:{port}", token=ADMIN, tls=tls(files, server_name=name)
    ) as client:
        use(client)
    flags = ["--tls-ca", "ca.pem", "--tls-cert", "client.pem", "--tls-key", "client.key"]
    flags += ["--tls-server-name", name] if name else []
    assert "max_top_k" in command(f"{host}:{port}", *flags, "info", token=ADMIN)


@pytest.mark.parametrize("flag", ["--tls-ca", "--tls-cert", "--tls-key", "--tls-server-name"])
def test_an_empty_tls_flag_keeps_its_default_and_never_means_clear_text(
    start_server, files, guarded, command, monkeypatch, flag
):
    monkeypatch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(files / "ca.pem"))
    identity = ["--tls-cert", files / "server.pem", "--tls-key", files / "server.key"]
    with start_server(*identity) as server:
        address = f"localhost:{server.address.rpartition(':')[2]}"
        for empty in [flag, ""], [f"{flag}="]:
            assert "max_top_k" in command(address, *empty, "info")
            assert "UNAVAILABLE" in command(guarded, *empty, "info", token=ADMIN)


def test_large_calls_under_tls_equal_those_in_clear(files, port, client):
    w, x = normal(1024, 1024), normal(700, 1024)
    client.upload("w", w, format="mxfp4")
    expected = client.gemm("w", x).tobytes()
    with blockgemm.Client(f"localhost:{port}", token=ADMIN, tls=tls(files)) as secure:
        secure.upload("w", w, format="mxfp4")
        for y in (secure.gemm("w", x), *secure.stream("w", [x] * 3)):
            assert y.tobytes() == expected
        secure.delete("w")


def test_no_connection_unless_each_side_trusts_the_other(either_path, files, port, command, fails):
    for host, options in [
        ("localhost", None),
        ("localhost", True),
        ("localhost", files / "ca.pem"),
        ("localhost", tls(files, identity="stranger")),
        ("localhost", tls(files, ca="stranger")),
        ("127.0.0.1", tls(files)),
    ]:
        client = blockgemm.Client(f"{host}:{port}", token=ADMIN, tls=options)
        with client, fails("UNAVAILABLE"):
            client.info()
    identity = ["--tls-cert", "client.pem", "--tls-key", "client.key"]
    for host, flags in [
        ("localhost", identity),
        ("localhost", ["--tls-ca", "ca.pem"]),
        ("localhost", ["--tls-ca", "stranger.pem", *identity]),
        ("127.0.0.1", ["--tls-ca", "ca.pem", *identity]),
    ]:
        assert "UNAVAILABLE" in command(f"{host}:{port}", *flags, "info", token=ADMIN)


def test_the_command_takes_its_token_from_a_file_or_the_environment(guarded, command):
    assert "UNAUTHENTICATED" in command(guarded, "list")
    assert "VERSION" in command(guarded, "list", token=COMPUTE)
    assert "VERSION" in command(guarded, "list", "--token-file", "tokens", token="wrong")
    problem = ["--format", "mxfp4", "--shape", "16,32", "--token-file", "/dev/stdin"]
    saved_on_windows = f"\ufeff# ours\r\n\r\n{ADMIN}\r\n"
    assert "best" in command(guarded, "tune", *problem, stdin=saved_on_windows)
    for transport in ("unary", "stream", "shm"):
        flags = ["--transport", transport, "--seconds", "0.2", "--warmup", "0"]
        assert "p99_us" in command(guarded, "perf", *problem, *flags, stdin=ADMIN)


def test_bad_credentials_are_named_but_never_shown(files, guarded, command, fails):
    key = (files / "client.key").read_text()
    for options, message in [
        ({"token": "secret word"}, "printable"),
        ({"token": b"secret"}, "string"),
        ({"tls": files / "absent"}, "cannot read"),
        ({"tls": files / "tokens"}, "no CERTIFICATE"),
        ({"tls": blockgemm.Tls(cert_file=files / "client.pem")}, "go together"),
        ({"tls": blockgemm.Tls(cert_file=files / "client.pem", key_file=key)}, "path of a file$"),
    ]:
        with fails("INVALID_ARGUMENT", f"^(?!.*secret).*{message}"):
            blockgemm.Client(guarded, **options)

    refusal = command(guarded, "info", token="secret word")
    assert "printable" in refusal
    assert "secret" not in refusal
    for flags, message in [
        (["--token-file", "absent"], "cannot read absent"),
        (["--token-file", "/dev/null"], "no token"),
        (["--tls-ca", "absent"], "cannot read absent"),
        (["--tls-key", "client.key"], "go together"),
        (["--tls-cert", "client.pem", "--tls-key", "client.pem"], "no PRIVATE KEY"),
    ]:
        assert message in command(guarded, "info", *flags)

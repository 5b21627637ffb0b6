import json
import os
import pty
import socket
import subprocess

import numpy as np
import pytest
from oracle import BF16, E5M2, F32, arrange, assert_close, assert_holds, normal, product, quantize

import blockgemm

W = normal(128, 256)
X = normal(5, 256)


@pytest.fixture
def save(tmp_path):
    def write(**arrays):
        for name, array in arrays.items():
            np.save(tmp_path / f"{name}.npy", array)

    return write


@pytest.fixture
def gemm(cli, tmp_path):
    def run(*flags):
        cli("gemm", "w", "x.npy", "-o", "y.npy", *flags)
        return np.load(tmp_path / "y.npy")

    return run


def test_load_list_gemm_and_delete(cli, client, save, gemm):
    save(w=W, x=X)
    assert "Loaded 1 weight" in cli("load", "w.npy", "--format", "mxfp4")
    row = cli("list").splitlines()[1].split()
    assert row[:4] == ["w", "mxfp4", "128x256", "mxfp4:even"]
    assert row[-1] == client.get("w").version
    assert client.info().instance_id in cli("info")
    assert_close(gemm(), product(X, W, "mxfp4"))

    assert "nonesuch" in cli("delete", "w", "nonesuch", fails=True)
    cli("delete", "w")
    assert client.list() == []


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [BF16, "<f2", ">f2", ">f4", "<f8", ">f8"])
def test_npy_files_in_any_order_and_type(cli, client, save, gemm, dtype, order):
    stack = normal(2, 70, 100).astype(dtype, order=order)
    x = normal(2, 3, 100).astype(dtype, order=order)
    save(w=stack, x=x)
    cli("load", "w.npy", "--format", "mxfp8")
    assert client.upload("same", stack, format="mxfp8").version == client.get("w").version
    expected = client.gemm("w", x, group_rows=[4, 2])
    np.testing.assert_array_equal(gemm("--group-rows", "4,2").view(expected.dtype), expected)


def test_load_takes_every_option_of_an_upload(cli, client, save):
    bias = normal(128)
    save(w=W, b=bias)
    flags = "--format fp8_tensor --element e5m2 --bias b.npy --input-divisor 4 --batch-invariant"
    cli("load", "w.npy", "--name", "up", "--prefix", "m/", *flags.split())
    same = client.upload(
        "same",
        W,
        format="fp8_tensor",
        element="e5m2",
        bias=bias,
        input_scale=blockgemm.Divisor(4),
        batch_invariant=True,
    )
    assert client.get("m/up").version == same.version


def test_gemm_takes_every_option_of_a_call(client, save, gemm):
    c, bias = normal(5, 128), normal(128)
    save(x=X, c=c, b=bias)
    version = client.upload("w", W, format="mxfp4").version
    options = {
        "alpha": 0.5,
        "beta": -2,
        "activation": "mxfp8:floor",
        "accumulation": "precise",
        "out_dtype": "float16",
        "version": version,
        "tactic": client.tactics("w", 5, activation="mxfp8:floor", accumulation="precise")[-1].name,
        "timeout": 60,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = client.gemm("w", X, c=c, bias=bias, **options)
    np.testing.assert_array_equal(
        gemm("--c", "c.npy", "--bias", "b.npy", *flags), expected, strict=True
    )


def test_quantized_operands_in_another_librarys_layouts(cli, client, save, gemm):
    w, x = quantize(W, "nvfp4", divisor=512), quantize(X, "nvfp4", divisor=256)
    save(w=arrange(w.data, "trtllm_weight"), ws=arrange(w.scales, "trtllm_scale"))
    save(x=x.data, xs=arrange(x.scales, "8x4"))
    layouts = ["--data-layout", "trtllm_weight", "--scale-layout", "trtllm_scale"]
    cli("load", "w.npy", "-f", "nvfp4", "--scales", "ws.npy", "--global-divisor", 512, *layouts)
    assert_holds(client, "w", w.values)
    y = gemm(
        "-f", "nvfp4", "--scales", "xs.npy", "--scale-layout", "8x4", "--global-scale", 1 / 256
    )
    assert_close(y, x.values @ w.values.T)


def test_e5m2_codes_are_known_by_their_type(cli, client, save):
    w = quantize(W, "fp8_tensor:e5m2", multiplier=0.25)
    save(w=w.data.view(E5M2))
    cli("load", "w.npy", "--format", "fp8_tensor", "--global-scale", 0.25)
    assert_holds(client, "w", w.values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("load absent.npy --format mxfp4", "absent.npy: No such file"),
        ("load x.npy", "--format"),
        ("load x.npy --format int3", "mxfp4"),
        ("load x.npy --format mxfp4 --activation nvfp4", "mxfp8"),
        ("load x.npy --format mxfp4 --name w!", "A-Z"),
        ("load x.npy --format mxfp4 --bias x.npy", "shape [5]"),
        ("load row.npy --format mxfp4", "[N, K]"),
        ("load ints.npy --format mxfp4", "<i8"),
        ("load nan.npy --format mxfp4 --name w", "row 0"),
        ("load codes.npy --format mxfp4 --scales turned.npy", "row_major needs 128 rows"),
        ("gemm nonesuch x.npy y.npy", "NOT_FOUND"),
        ("gemm w short.npy y.npy", "255"),
        ("gemm w codes.npy y.npy", "--format"),
        ("gemm w x.npy absent/y.npy", "cannot write absent/y.npy"),
        ("gemm w x.npy y.npy --version 00", "FAILED_PRECONDITION"),
        ("tactics --format mxfp4", "--shape"),
        ("tune w --save x.npy", "x.npy"),
    ],
)
def test_a_fault_is_named_and_changes_nothing(cli, client, save, tmp_path, arguments, message):
    before = client.upload("w", W, format="mxfp4")
    q = quantize(W, "mxfp4")
    save(x=X, short=X[:, 1:], row=X[0], ints=X.astype(int), nan=X * F32("nan"), y=X)
    save(codes=q.data, turned=q.scales.T)
    assert message in cli(*arguments.split(), fails=True)
    assert client.list() == [before]
    for name in ("x.npy", "y.npy"):
        np.testing.assert_array_equal(np.load(tmp_path / name), X)


def test_tactics_of_a_weight_or_a_shape(cli, client):
    client.upload("w", W, format="mxfp4")
    table = cli("tactics", "w", "-m", 4)
    names = [line.split()[1] for line in table.splitlines()[1:]]
    assert names == [tactic.name for tactic in client.tactics("w", 4)]
    assert cli("tactics", "--format", "mxfp4", "--shape", "128,256", "-m", 4) == table


def test_tune_saves_a_file_that_a_server_follows(cli, client, start_server, tmp_path):
    client.upload("w", W, format="mxfp4")
    path = tmp_path / "tuning.json"
    cli("tune", "w", "-m", "1,16", "--save", path)
    first, _ = json.loads(path.read_text())["entries"]
    foreign = first | {"device": "another"}
    path.write_text(json.dumps({"entries": [first, foreign]}))

    cli("tune", "w", "-m", 1, "--save", path)
    kept, tuned = json.loads(path.read_text())["entries"]
    assert kept == foreign
    tuned["tactic"] = client.tactics("w", 1)[-1].name  # Not what the heuristic would choose.
    path.write_text(json.dumps({"entries": [kept, tuned]}))
    with start_server("--tuning-file", path) as server, blockgemm.Client(server.address) as other:
        other.upload("w", W, format="mxfp4")
        assert other.submit("w", X[:1]).result().tactic == tuned["tactic"]
        assert "another" in server.log()


@pytest.mark.parametrize("arguments", ["load w.npy --format mxfp4", "tune w"])
def test_a_terminal_gets_a_progress_bar(bin_dir, server, client, save, tmp_path, arguments):
    save(w=W)
    client.upload("w", W, format="mxfp4")
    screen, terminal = pty.openpty()
    command = [bin_dir / "blockgemm", *arguments.split(), "--server", server.address]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=terminal):
        os.close(terminal)
        with open(screen, "rb") as drawn:
            assert any(b"] 100%" in piece for piece in iter(lambda: drawn.read1(), b""))


def test_a_proxy_in_the_environment_is_not_used(cli, client, monkeypatch):
    client.upload("w", W, format="mxfp4")
    with socket.socket() as refuses:
        refuses.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{refuses.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        assert "mxfp4" in cli("list")

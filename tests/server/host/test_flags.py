"""Command lines as scripts write them when a variable is unset, and other slips."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pytest

import blockgemm

X = np.ones((2, 32), np.float32)


def run(program, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([program, *arguments], text=True, timeout=120, **options)


def flags_with_values(*command):
    return re.findall(r"^  \S*?(--[\w-]+) [A-Z]{2}", run(*command, "--help").stdout, re.MULTILINE)


@pytest.mark.parametrize("command", ["", "load x", "gemm w x y", "ffn a b x y", "tune", "perf"])
def test_no_flag_takes_an_empty_value_or_the_next_flag(bin_dir, server, tmp_path, command):
    if command:
        start = [bin_dir / "blockgemm", "--server", server.address, *command.split()]
        flags = flags_with_values(*start)
    else:
        # With this it would exit, and not listen, if it took a flag that it should refuse.
        start = [bin_dir / "blockgemm-server", "--self-test"]
        flags = flags_with_values(*start)
    assert len(flags) > 5
    for flag in set(flags) - {"--output", "--expert-ids", "--expert-weights"}:
        slips = [[flag, "--token-file=tokens"]]
        if flag not in ("--prefix", "--metrics-listen"):
            slips += [[flag, ""], [f"{flag}=", "--tls-key=key"]]
        for slip in slips:
            done = run(*start, *slip, cwd=tmp_path)
            assert re.match(f"{flag}: .*(empty|needs a value)", done.stderr), slip
            assert done.returncode > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--allow-unauthenticated=", "--allow-unauthenticated: the value is empty"),
        ("--max-weight-bytes GiB", '--max-weight-bytes: "GiB" is no whole number'),
        ("--grace-seconds NaN", "--grace-seconds: NaN is no number"),
        ("--listen unix:", "--listen: .* 1 to 107 bytes"),
        ("--listen unix:" + "x" * 108, "--listen: .* 1 to 107 bytes"),
        ("--listen 127.0.0.1:", "--listen: .*HOST:PORT"),
        ("--metrics-listen 0", "--metrics-listen: .*HOST:PORT"),
        ("--metrics-listen :0", "--metrics-listen: .*HOST:PORT"),
        ("--metrics-listen 127.0.0.1:65536", "--metrics-listen: .*HOST:PORT"),
    ],
)
def test_the_server_names_the_slip(bin_dir, tmp_path, arguments, complaint):
    program = bin_dir / "blockgemm-server"
    done = run(program, "--device=cpu", "--preload=absent", *arguments.split(), cwd=tmp_path)
    assert re.search(complaint, done.stderr)
    assert done.returncode > 0


def test_numbers_are_decimal(start_server):
    flags = ["--max-rpcs=010", "--max-merge", "09", "--max-weight-bytes", "010MiB"]
    with start_server(*flags) as server, blockgemm.Client(server.address) as client:
        limits = client.info().limits
    assert (limits["max_rpcs"], limits["max_merge"], limits["max_weight_bytes"]) == (
        10,
        9,
        10 << 20,
    )


def test_the_environment_may_name_the_device(bin_dir):
    env = os.environ | {"BLOCKGEMM_DEVICE": "hip:99"}
    assert "hip:99" in run(bin_dir / "blockgemm-server", "--self-test", env=env).stderr
    assert run(bin_dir / "blockgemm-server", "--self-test", "--device=cpu", env=env).returncode == 0


def test_lists_and_negative_values(cli, client, tmp_path):
    client.upload("w", X, format="mxfp4")
    assert "\n10 " in cli("tactics", "w", "-m", "010")
    assert "thousands" in cli("tactics", "w", "-m", "1,024", fails=True)
    assert "-m: a value is empty" in cli("tactics", "w", "-m1,,2", fails=True)
    assert "--shape: a value is empty" in cli("tactics", "--shape=,64,64", fails=True)
    np.save(tmp_path / "x.npy", X)
    assert "followed by the flag -o" in cli("gemm", "w", "x.npy", "y", "--c", "-o", fails=True)
    cli("gemm", "w", "x.npy", "y.npy", "--alpha", "-0.5")
    assert (np.load(tmp_path / "y.npy") == -16).all()
    assert cli("list", "") == cli("list")


def test_output_that_cannot_be_written_is_a_failure(bin_dir, server):
    with open("/dev/full", "w") as full:
        done = run(bin_dir / "blockgemm", "--server", server.address, "list", stdout=full)
    assert (done.returncode, "standard output" in done.stderr) == (1, True)


def test_a_mistyped_tuned_tactic_is_reported(cli, client, start_server, tmp_path):
    client.upload("w", X, format="mxfp4")
    path = tmp_path / "tuning.json"
    cli("tune", "w", "-m", "1,16", "--save", path)
    table = json.loads(path.read_text())
    table["entries"][0]["tactic"] += "x"
    path.write_text(json.dumps(table))
    with start_server("--tuning-file", path) as server:
        ignored = re.findall(r'warning ignored the tuned tactic "(.*)"', server.log())
    assert ignored == [table["entries"][0]["tactic"]]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_perf_removes_its_weight(bin_dir, server, client, eventually, sent):
    command = ["env", "--default-signal", bin_dir / "blockgemm", "--server", server.address]
    problem = ["--format=mxfp4", "--shape=16,32", "--seconds=100", "--rate=20"]
    with subprocess.Popen([*command, "perf", *problem]) as perf:
        eventually(client.list)
        perf.send_signal(sent)
    assert perf.returncode == -sent
    assert client.list() == []

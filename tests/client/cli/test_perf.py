import csv
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import normal

BRIEF = ("--seconds", 0.2, "--warmup", 0)
MADE_UP = ("--format", "mxfp4", "--shape", "48,96")


@pytest.fixture
def perf(cli, tmp_path):
    def run(*flags):
        assert "p99_us" in cli("perf", *flags, *BRIEF, "--csv", "perf.csv")
        return list(csv.DictReader((tmp_path / "perf.csv").read_text().splitlines()))

    return run


@pytest.mark.parametrize(
    "flags",
    [
        ("--transport", "unary", "--rate", 1000),
        ("--transport", "stream", "--depth", 4),
        ("--transport", "shm"),
        ("--transport", "shm-copy"),
    ],
)
def test_each_transport_reports_checked_calls_and_leaves_no_weight(perf, client, flags):
    runs = perf(*MADE_UP, "-m", "1,5", "--clients", 2, *flags)
    assert [(run["m"], run["transport"]) for run in runs] == [("1", flags[1]), ("5", flags[1])]
    for run in runs:
        assert int(run["calls"]) >= int(run["checked"]) > 0
        assert float(run["p99_us"]) >= float(run["p50_us"]) >= float(run["device_us"]) > 0
    assert client.list() == []


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_block", "fp8_channel", "fp8_tensor"])
def test_made_up_stacks_pass_the_reference(perf, format):
    (run,) = perf("--format", format, "--shape", "3,130,67", "-m", 4)
    assert (run["format"], run["l"], run["n"], run["k"]) == (format, "3", "130", "67")


def test_answers_that_change_fail_the_run(cli, client):
    weight = normal(16, 32)
    client.upload("w", weight, format="mxfp4")
    with ThreadPoolExecutor() as pool:
        message = pool.submit(cli, "perf", "w", "--seconds", 0.5, fails=True)
        while not message.done():
            weight = np.roll(weight, 1)
            client.upload("w", weight, format="mxfp4")
    assert "differ" in message.result()


def test_flags_that_make_no_sense_are_refused(cli):
    assert "--transport stream" in cli("perf", *MADE_UP, "--depth", 2, fails=True)
    assert "--m" in cli("perf", *MADE_UP, "-m", 0, fails=True)
    assert "--shape" in cli("perf", fails=True)
    assert "NOT_FOUND" in cli("perf", "w", fails=True)

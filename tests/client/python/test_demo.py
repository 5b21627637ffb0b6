import os
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[3] / "examples/demo.py"


def test_the_demo_checks_its_answers_and_shows_metrics(bin_dir, pytestconfig):
    flags = [
        "--server",
        bin_dir / "blockgemm-server",
        "--device",
        pytestconfig.getoption("--device"),
    ]
    environment = os.environ | {"PYTHONPATH": str(bin_dir.parent / "python")}
    output = subprocess.check_output([sys.executable, DEMO, *flags], env=environment, text=True)
    assert "all agree" in output
    assert "blockgemm_gemm_duration_seconds_count" in output

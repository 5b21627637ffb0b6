"""Run clang-tidy on the build's C++ files, but not on those that have passed as they are now."""

import argparse
import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockgemm/tidy"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def inputs_by_source() -> dict[Path, list[Path]]:
    """Every file that the compiler read for each source, as Ninja recorded it."""
    inputs = {}
    for record in output_of("ninja", "-C", BUILD, "-t", "deps").split("\n\n"):
        if paths := [BUILD / line.strip() for line in record.splitlines()[1:]]:
            inputs[paths[0].resolve()] = paths
    return inputs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", default="clang-tidy")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("under", nargs="*", type=Path, default=[ROOT], help="only these paths")
    arguments = parser.parse_args()

    version = output_of(arguments.clang_tidy, "--version")
    inputs = inputs_by_source()
    commands = {
        source: entry["command"].replace(str(ROOT), "")
        for entry in json.loads((BUILD / "compile_commands.json").read_text())
        if (source := Path(entry["file"]).resolve()).suffix == ".cc"
        and not source.is_relative_to(BUILD)
        and any(source.is_relative_to(path.resolve()) for path in arguments.under)
    }

    def passes(source: Path) -> bool:
        settings = [path for parent in source.parents if (path := parent / ".clang-tidy").exists()]
        key = hashlib.sha256((version + commands[source]).encode())
        for path in settings + inputs.get(source, []):
            key.update(digest(path))
        marker = PASSED / key.hexdigest()
        if marker.exists():
            return True
        command = [arguments.clang_tidy, "--quiet", "-p", BUILD, source]
        run = subprocess.run(command, check=False, capture_output=True, text=True)
        if run.returncode != 0:
            print(run.stdout, run.stderr, flush=True)
        elif source in inputs:
            marker.touch()
        return run.returncode == 0

    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = sum(not passed for passed in pool.map(passes, commands))
    print(f"clang-tidy found faults in {failures} of {len(commands)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

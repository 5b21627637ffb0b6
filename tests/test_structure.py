"""The source keeps the shape that docs/internals/architecture.md draws."""

import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SUFFIXES = {".h", ".cc", ".cuh", ".cu"}
MOST_FILES_IN_A_FOLDER = 28

# A file belongs to the layer with its longest prefix, and includes only that one or earlier ones.
LAYERS = [
    ("base/",),
    ("kernels/",),
    ("kernels/gpu/device.h", "kernels/gpu/compiled.h"),
    ("kernels/gpu/vendor/",),
    ("kernels/gpu/layout/",),
    ("kernels/gpu/steps/",),
    ("kernels/gpu/multiply/",),
    ("kernels/gpu/plan/", "kernels/gpu/gemm.h", "kernels/gpu/ffn.h"),
    ("kernels/gpu/moe/",),
    ("kernels/gpu/",),
    ("kernels/backend.cc",),  # It opens every kind of device.
    ("proto/",),
    ("server/", "client/"),
    ("bench/",),
]


def sources(*folders, suffixes=SUFFIXES):
    files = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return sorted(p for p in files if p.suffix in suffixes and not p.is_symlink())


def includes(*folders):
    for path in sources(*folders):
        for header in re.findall(r'^#include ["<](\S+)[">]', path.read_text(), re.MULTILINE):
            yield path.relative_to(ROOT).as_posix(), header


def layer(name):
    found = [(len(p), i) for i, layer in enumerate(LAYERS) for p in layer if name.startswith(p)]
    return max(found)[1] if found else -1


def test_includes_run_one_way():
    everything = includes("base", "kernels", "proto", "server", "client", "bench")
    assert [pair for pair in everything if layer(pair[1]) > layer(pair[0])] == []


@pytest.mark.parametrize(("folder", "other"), [("server", "client"), ("client", "server")])
def test_server_and_client_meet_only_in_proto(folder, other):
    assert [pair for pair in includes(folder) if pair[1].startswith(f"{other}/")] == []


def test_only_the_fronts_and_the_clients_see_protobuf():
    inner = ("base", "kernels", "server/engine", "server/weights", "server/store")
    pattern = re.compile(r"^(grpc|google/protobuf|proto/wire/convert)|\.pb\.h$")
    assert [pair for pair in includes(*inner) if pattern.search(pair[1])] == []


def test_generic_code_knows_no_kernel_family():
    in_a_family = re.compile(r"kernels/gpu/multiply/\w+/")
    pairs = includes("kernels", "server", "client")
    assert [(a, b) for a, b in pairs if in_a_family.match(b) and not in_a_family.match(a)] == []


def test_no_folder_is_a_pile():
    folders = ("base", "kernels", "proto", "server", "client", "bench")
    files = sources(*folders, suffixes=SUFFIXES | {".py"})
    counts = collections.Counter(path.parent.relative_to(ROOT).as_posix() for path in files)
    assert {name: n for name, n in counts.items() if n > MOST_FILES_IN_A_FOLDER} == {}

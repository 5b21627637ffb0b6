"""The stores in v1/ and v2/ were written on a CPU, and are never written again: every release must
serve them, on every device."""

import hashlib
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import oracle
import pytest

import blockgemm
from blockgemm import Divisor, Multiplier

V1, V2 = (Path(__file__).parent / version for version in ("v1", "v2"))

# Each format and each Q at least once. By name: the shape, and the options of the upload.
WEIGHTS = {
    "mxfp4": ((3, 33), {}),
    "mxfp4/two-slabs": ((2, 130, 3), {"activation": "mxfp4:floor", "bias": np.ones((2, 130), "f")}),
    "mxfp4/invariant": ((3, 32), {"activation": "mxfp4:rceil", "batch_invariant": True}),
    "mxfp4/wide-x": ((3, 32), {"activation": "mxfp8:floor"}),
    "mxfp4/weight-only": ((3, 32), {"activation": "none"}),
    "mxfp8": ((3, 33), {"bias": np.float32([1, -2, 0.5])}),
    "mxfp8/even": ((3, 32), {"activation": "mxfp8:even"}),
    "nvfp4": ((3, 17), {}),
    "nvfp4/segments": ((2, 3, 17), {"activation": "nvfp4:call", "segment_rows": [1, 2]}),
    "nvfp4/given": ((3, 16), {"global_scale": Multiplier(0.01), "input_scale": Divisor(300)}),
    "fp8_block": ((2, 3, 129), {}),
    "fp8_block/two-blocks": ((129, 2), {"activation": "fp8_block:pow2"}),
    "fp8_channel": ((3, 5), {}),
    "fp8_channel/given": ((2, 3, 5), {"input_scale": Multiplier([0.01, 0.02])}),
    "fp8_tensor": ((3, 5), {"segment_rows": [2, 1]}),
    "fp8_tensor/pow2": ((3, 5), {"activation": "fp8_tensor:pow2", "global_scale": Divisor(90)}),
    "fp8_tensor/given": ((3, 5), {"input_scale": 0.01}),
    "fp8_tensor/e5m2": ((3, 5), {"element": "e5m2", "activation": "fp8_tensor:e5m2"}),
    "fp8_tensor/e5m2-pow2": ((3, 5), {"activation": "fp8_tensor:e5m2:pow2"}),
    "fp8_tensor/e5m2-given": ((3, 5), {"activation": "fp8_tensor:e5m2", "input_scale": 0.001}),
    "int4": ((3, 129), {"bias": np.float32([1, -2, 0.5])}),
    "int4/two-slabs": ((2, 130, 3), {"group_size": -1, "scale_dtype": "float16"}),
    "int4/zero-points": ((3, 33), {"group_size": 32, "zero_points": True}),
    "int4/float16": ((3, 65), {"group_size": 64, "scale_dtype": "float16", "zero_points": True}),
}


def fixture_of(name):
    return V2 if name.startswith("int4") else V1


def upload(client, name):
    shape, options = WEIGHTS[name]
    values = (np.arange(np.prod(shape)) * 37 % 101 - 50).astype("f").reshape(shape) / 16
    return client.upload(name, values, format=name.split("/")[0], **options)


def answer(client, name):
    info = client.get(name)
    group_rows = [2] * info.l if info.l > 1 else None
    return client.gemm(name, oracle.normal(2 * info.l, info.k), group_rows=group_rows)


class Entry:
    """Read as docs/reference/store.md describes it, with nothing of the product's."""

    def __init__(self, store, name):
        self.path = store / "weights" / f"{hashlib.sha256(name.encode()).hexdigest()}.safetensors"
        content = self.path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:start])
        self.fields = header.pop("__metadata__")
        self.tensors = {
            key: np.frombuffer(
                content[start:][slice(*tensor["data_offsets"])],
                {"U8": "u1", "F32": "<f4", "I64": "<i8", "BF16": oracle.BF16, "F16": "<f2"}[
                    tensor["dtype"]
                ],
            ).reshape(tensor["shape"])
            for key, tensor in header.items()
        }
        self.block_rows = 128 if self.fields["format"] == "fp8_block" else 1

    def checksum(self):
        def digest(*parts):
            framed = (struct.pack("<Q", len(part)) + part for part in parts)
            return hashlib.sha256(b"".join(framed)).digest()

        def bytes_of(key, index=()):
            return self.tensors[key][index].tobytes() if key in self.tensors else b""

        slabs = b"".join(
            digest(
                bytes_of("data", np.s_[matrix, row : row + 128]),
                bytes_of(
                    "scales", np.s_[matrix, row // self.block_rows : (row + 128) // self.block_rows]
                ),
            )
            for matrix in range(int(self.fields["l"]))
            for row in range(0, int(self.fields["n"]), 128)
        )
        keys = "format element l n k global_scale_kind activation input_scale_kind batch_invariant"
        keys += " scale_groups" * (self.fields["format"] == "int4")
        options = " ".join(self.fields[key] for key in keys.split()).encode()
        vectors = map(bytes_of, ["segment_rows", "global_scale", "input_scale", "bias"])
        return digest(options, *vectors, slabs).hex()

    def values(self):
        format, n, k = self.fields["format"], int(self.fields["n"]), int(self.fields["k"])
        codes = self.tensors["data"]
        if self.fields["element"] in ("e2m1", "uint4"):
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), n, -1)[..., :k]
        if format == "int4":
            return self._int4_values(codes.astype(float))
        values = codes.view(getattr(oracle, self.fields["element"].upper())).astype(float)
        if (scales := self.tensors.get("scales")) is not None:
            if format.startswith("mx"):
                scales = 2.0 ** (scales - 127.0)
            elif format == "nvfp4":
                scales = scales.view(oracle.E4M3).astype(float)
            block = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16, "fp8_block": 128}.get(format, k)
            values *= scales.repeat(self.block_rows, 1).repeat(block, 2)[:, :n, :k]
        if "global_scale" in self.tensors:
            of_row = self.tensors["global_scale"].repeat(self.tensors["segment_rows"], 1)[..., None]
            divides = self.fields["global_scale_kind"] == "divisor"
            values = values / of_row if divides else values * of_row
        return values

    def _int4_values(self, codes):
        size, dtype, *has_zero_points = self.fields["scale_groups"].split(":")
        scales, zero_points = self.tensors["scales"], 8
        groups = np.arange(codes.shape[-1]) // (codes.shape[-1] if size == "row" else int(size))
        if has_zero_points:
            scales, zero_points = scales[..., :2].copy().view(dtype)[..., 0], scales[..., groups, 2]
        return (codes - zero_points) * scales[..., groups].astype(float)


@pytest.fixture(scope="module", params=["--preload", "--store"])
def restored(request, start_server, tmp_path_factory):
    copy = shutil.copytree(V1, tmp_path_factory.mktemp("fixtures") / "store")
    shutil.copytree(V2, copy, dirs_exist_ok=True)
    with (
        start_server(request.param, str(copy)) as server,
        blockgemm.Client(server.address) as client,
    ):
        assert "corrupt" not in server.log()
        yield client


@pytest.fixture(scope="module")
def fresh_store(start_server, tmp_path_factory):
    store = tmp_path_factory.mktemp("fresh")
    with start_server("--store", str(store)) as server, blockgemm.Client(server.address) as client:
        for name in WEIGHTS:
            upload(client, name)
    return store


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_fixture_serves_what_was_uploaded(restored, client, name):
    entry = Entry(fixture_of(name), name)
    assert restored.get(name).version == entry.fields["checksum"] == entry.checksum()
    oracle.assert_holds(restored, name, entry.values())
    assert restored.get(name) == upload(client, name)
    np.testing.assert_array_equal(answer(restored, name), answer(client, name))


def test_every_device_writes_the_same_files(fresh_store):
    for name in WEIGHTS:
        assert (
            Entry(fresh_store, name).path.read_bytes()
            == Entry(fixture_of(name), name).path.read_bytes()
        )


def test_the_safetensors_library_reads_and_rewrites_entries(fresh_store, start_server, tmp_path):
    safetensors = pytest.importorskip("safetensors")
    from safetensors.numpy import save_file

    (tmp_path / "weights").mkdir()
    for name in WEIGHTS:
        entry = Entry(fresh_store, name)
        with safetensors.safe_open(entry.path, "numpy") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            np.testing.assert_equal(tensors, entry.tensors)
            save_file(tensors, tmp_path / "weights" / entry.path.name, file.metadata())

    with (
        start_server("--preload", str(tmp_path)) as server,
        blockgemm.Client(server.address) as client,
    ):
        assert [weight.name for weight in client.list()] == sorted(WEIGHTS)

"""Writes checkpoints from the formats' descriptions. tests/models uses the producers' libraries."""

import json
import struct

import numpy as np

_DTYPES = {
    "uint8": "U8",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


def write_safetensors(path, tensors, metadata=None):
    """Pads the header so that the data starts at an odd address."""
    header, data = {"__metadata__": {"format": "pt"} | (metadata or {})}, b""
    for name, value in tensors.items():
        array = np.asarray(value)
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": _DTYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": offsets,
        }
        data += array.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_model(folder, tensors, config=None, shards=1, metadata=None):
    """Deals the tensors out in turn, which parts a weight from its scales."""
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, metadata)
        return folder
    weight_map = {}
    for shard in range(shards):
        file, names = (
            f"model-{shard + 1:05}-of-{shards:05}.safetensors",
            list(tensors)[shard::shards],
        )
        write_safetensors(folder / file, {name: tensors[name] for name in names}, metadata)
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def _words(nibbles, order=range(8)):
    """Packs the last axis."""
    padded = np.pad(nibbles, [(0, 0), (0, -nibbles.shape[1] % 8)]).astype(np.uint32)
    eights = padded.reshape(len(nibbles), -1, 8)[..., order]
    return (eights << np.arange(0, 32, 4, np.uint32)).sum(-1, np.uint32).view(np.int32)


def int4_tensors(q, packing):
    """A layer's tensors. `packing` is compressed, awq, gptq or gptq_v2."""
    points = np.full(q.scales.shape, 8) if q.zero_points is None else q.zero_points
    if packing == "compressed":
        own = {} if q.zero_points is None else {"weight_zero_point": _words(points.T).T}
        shape = np.array(q.codes.shape)
        return {
            "weight_packed": _words(q.codes),
            "weight_scale": q.scales,
            "weight_shape": shape,
        } | own
    if packing == "awq":
        codes, zeros = (_words(each.T, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (q.codes, points))
        return {"qweight": codes, "qzeros": zeros, "scales": q.scales.T}
    return {
        "qweight": _words(q.codes).T,
        "qzeros": _words(points.T) - np.int32(0x11111111 if packing == "gptq" else 0),
        "scales": q.scales.T,
        "g_idx": np.arange(q.codes.shape[1], dtype=np.int32) // q.group_size,
    }


def gguf_blocks(quantized, group, groups_per_block):
    """Scales first; then, for each group, bytes that pair code j with code j + group / 2."""
    rows = len(quantized.data)
    codes = np.stack([quantized.data & 15, quantized.data >> 4], -1).reshape(
        rows, -1, 2, group // 2
    )
    paired = (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(rows, -1, groups_per_block * group // 2)
    scales = quantized.scales.view(np.uint8).reshape(rows, -1, groups_per_block)
    return np.concatenate([scales, paired], -1)


def write_gguf(path, tensors, key="tokens"):
    """`tensors` maps a name to (ggml type, shape in values, array)."""

    def string(text):
        return struct.pack("<Q", len(text)) + text.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 2)
    header += string(key) + struct.pack("<IIQ", 9, 8, 2) + string("a") + string("bc")
    header += string("general.alignment") + struct.pack("<II", 4, 64)
    data = b""
    for name, (kind, shape, array) in tensors.items():
        data += bytes(-len(data) % 64)
        header += string(name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
        data += array.tobytes()
    path.write_bytes(header + bytes(-len(header) % 64) + data)

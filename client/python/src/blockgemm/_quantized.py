"""Tensors that arrive already quantized: a weight, or X."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from blockgemm import _arrays
from blockgemm._arrays import Array, DType
from blockgemm._errors import invalid
from blockgemm._options import (
    ELEMENTS,
    FORMATS,
    GROUP_SIZES,
    LAYOUTS,
    ScaleLike,
    encode_scale,
    encode_scale_groups,
    integers,
)
from blockgemm.v1 import blockgemm_pb2 as pb

_RAW = ("uint8", "int8")
_ELEMENT_OF_TYPE = {"float4_e2m1fn_x2": "e2m1", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
FOUR_BIT_FORMATS = ("mxfp4", "nvfp4", "int4")
_BYTE_SCALE_TYPES = {"mxfp4": "float8_e8m0fnu", "mxfp8": "float8_e8m0fnu", "nvfp4": "float8_e4m3fn"}
_FP8_BLOCK_ROWS = 128


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes and scales. Pass one as X to skip the server's own quantization.

    Attributes:
        data: uint8 or an FP8 type. 4-bit codes come two to a byte, even k in the low nibble.
        scales: Block scales: uint8 or their own type where they take a byte, else any float type.
            fp8_tensor has none.
        shape: In values, not bytes. By default read off `data`.
        element: "e5m2" for uint8 data of that type in fp8_tensor.
        global_scale: For nvfp4 and fp8_tensor.
    """

    data: Array
    scales: Array | None = None
    _: KW_ONLY
    format: str
    shape: Sequence[int] | None = None
    element: str | None = None
    global_scale: ScaleLike | None = None
    data_layout: str = "row_major"
    scale_layout: str = "row_major"


class Part(NamedTuple):
    """An array, and the type in which it travels."""

    array: Array
    dtype: DType


def _element(tensor: Quantized, data: Array) -> str | None:
    name = _arrays.type_name(data.dtype)
    if name in _RAW:
        return tensor.element
    if name not in _ELEMENT_OF_TYPE:
        legal = ", ".join([*_RAW, *_ELEMENT_OF_TYPE])
        raise invalid(f"the type of data is {name}; it must be one of {legal}")
    if tensor.element not in (None, _ELEMENT_OF_TYPE[name]):
        raise invalid(f"element is {tensor.element}, but the type of data is {name}")
    return _ELEMENT_OF_TYPE[name]


def _shape(tensor: Quantized, data: Array) -> list[int]:
    if tensor.shape is not None:
        shape = integers(tensor.shape, "shape")
    else:
        shape = list(data.shape)
        if shape and tensor.format in FOUR_BIT_FORMATS:
            shape[-1] *= 2
    if len(shape) < 2:
        raise invalid(f"shape is {shape}; give shape=(rows, k), counting values")
    return shape


def _scale_part(scales: Array, format: str) -> Part:
    name = _arrays.type_name(scales.dtype)
    if format == "int4":
        if name not in ("bfloat16", "float16"):
            raise invalid(f"the type of scales is {name}; int4 takes bfloat16 or float16")
        return Part(scales, _arrays.dense_dtype(scales, "scales"))
    own = _BYTE_SCALE_TYPES.get(format)
    if name in _RAW or name == own:
        return Part(_arrays.as_bytes(scales), _arrays.UINT8)
    if own is None and "float" in name:
        return Part(scales, _arrays.FLOAT32)
    raise invalid(f"the type of scales is {name}; {format} takes uint8 or {own or 'a float type'}")


def _refuse_transposed(array: Array, rows: int, field: str) -> None:
    """A transposed array has the right number of bytes, so the server could not tell."""
    if array.ndim >= 2 and array.shape[-1] == rows != array.shape[-2] and 1 not in array.shape[-2:]:
        raise invalid(f"{field} has shape {list(array.shape)}; row_major needs {rows} rows")


def _column_major(scales: Array, rows: int) -> Array:
    """Arrays travel by index, so one that is column-major by its strides must be turned."""
    if scales.ndim < 2 or scales.shape[-2] != rows or 1 in scales.shape[-2:]:
        return scales
    strides = scales.stride() if _arrays.is_torch(scales) else scales.strides
    if abs(strides[-2]) >= abs(strides[-1]):
        return scales
    if scales.shape[-1] == rows:
        raise invalid(
            "scales is a square transposed view, so column_major could mean its strides or its "
            "indices; pass it indexed [row, block] with scale_layout='row_major'"
        )
    return scales.swapaxes(-1, -2)


def describe(
    tensor: Quantized, message: pb.QuantizedTensor, *, is_weight: bool
) -> tuple[Part, Part | None]:
    """Fills in all of `message` but its bytes. Returns the codes and the scales."""
    data = _arrays.as_array(tensor.data, "data")
    message.format = FORMATS.number(tensor.format, "format")
    message.element = ELEMENTS.number(_element(tensor, data), "element")
    message.data_layout = LAYOUTS.number(tensor.data_layout, "data_layout")
    message.scale_layout = LAYOUTS.number(tensor.scale_layout, "scale_layout")
    message.shape.extend(_shape(tensor, data))
    if tensor.global_scale is not None:
        encode_scale(tensor.global_scale, message.global_scale)

    rows = message.shape[-2]
    if tensor.data_layout == "row_major" and data.ndim == len(message.shape):
        _refuse_transposed(data, rows, "data")
    codes = Part(_arrays.as_bytes(data), _arrays.UINT8)
    if tensor.scales is None:
        return codes, None

    scales = _arrays.as_array(tensor.scales, "scales")
    if is_weight and tensor.format == "fp8_block":
        rows = -(-rows // _FP8_BLOCK_ROWS)
    if tensor.scale_layout == "column_major":
        scales = _column_major(scales, rows)
    elif tensor.scale_layout == "row_major" and scales.ndim == len(message.shape):
        _refuse_transposed(scales, rows, "scales")
    return codes, _scale_part(scales, tensor.format)


def describe_groups(
    scales: Part, zero_points: Array | None, group_size: int | None, message: pb.QuantizedTensor
) -> Part:
    """Fills in an INT4 weight's groups. Returns its scales as they travel, with the zero points."""
    shape, k = tuple(scales.array.shape), message.shape[-1]
    if group_size is None and len(shape) == len(message.shape):
        given = math.prod(shape[-2:]) // max(message.shape[-2], 1)
        counts = {size: 1 if size < 0 else -(-k // size) for size in GROUP_SIZES}
        group_size = next((size for size, count in counts.items() if count == given), None)
    groups = encode_scale_groups(group_size, scales.dtype, zero_points is not None)
    message.scale_groups.CopyFrom(groups or pb.ScaleGroups())
    if zero_points is None:
        return scales

    points = _arrays.as_array(zero_points, "zero_points")
    if message.scale_layout == pb.LAYOUT_COLUMN_MAJOR:
        points = _column_major(points, message.shape[-2])
    if tuple(points.shape) != shape:
        raise invalid(f"zero_points has shape {list(points.shape)}, and scales {list(shape)}")
    points = _arrays.to_numpy(points, _arrays.FLOAT32)[..., None]
    if not np.isin(points, range(16)).all():
        raise invalid("zero_points must be whole numbers from 0 to 15, like the codes")
    pairs = _arrays.to_numpy(*scales)[..., None].view(_arrays.UINT8)
    return Part(np.concatenate([pairs, points.astype(_arrays.UINT8)], axis=-1), _arrays.UINT8)

"""NumPy arrays and torch tensors behind one face. torch is used only once the caller has it."""

import math
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from blockgemm._errors import invalid
from blockgemm.v1 import blockgemm_pb2 as pb

# An ndarray or a torch.Tensor, which cannot be named where torch is not installed.
Array: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
UINT8: DType = np.dtype(np.uint8)

WIRE_TYPES = {BFLOAT16: pb.DATA_TYPE_BF16, FLOAT16: pb.DATA_TYPE_F16, FLOAT32: pb.DATA_TYPE_F32}
_DTYPES_BY_NAME = {dtype.name: dtype for dtype in WIRE_TYPES}
_SHORT_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}

CHUNK_BYTES = 1 << 20


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: object, field: str) -> Array:
    """Leaves arrays where they are, and makes one of bytes or of nested numbers."""
    if is_torch(value):
        return value
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, UINT8)
    try:
        return np.asarray(value, FLOAT32 if isinstance(value, list | tuple) else None)
    except (TypeError, ValueError) as error:
        raise invalid(f"{field} is not an array: {error}") from None


def type_name(dtype: object) -> str:
    """Such as "bfloat16", from a name, or a type of NumPy, ml_dtypes or torch."""
    if isinstance(dtype, np.dtype | type):
        dtype = np.dtype(dtype).name
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def output_dtype(dtype: object, field: str) -> DType:
    name = type_name(dtype)
    if name not in _DTYPES_BY_NAME:
        raise invalid(f"{field} is {name}; it must be one of {', '.join(_DTYPES_BY_NAME)}")
    return _DTYPES_BY_NAME[name]


def dense_dtype(array: Array, field: str) -> DType:
    """The type in which `array` travels. float64 is rounded to float32."""
    if array.dtype in WIRE_TYPES:
        return array.dtype  # type: ignore[no-any-return]
    if type_name(array.dtype) == "float64":
        return FLOAT32
    return output_dtype(array.dtype, f"the type of {field}")


def as_bytes(array: Array) -> Array:
    """A uint8 view of an array of one-byte elements."""
    return array.view(sys.modules["torch"].uint8 if is_torch(array) else UINT8)


def to_numpy(array: Array, dtype: DType) -> NDArray[Any]:
    """A C-contiguous, little-endian array of `dtype` on the host. Copies only if it must."""
    if is_torch(array):
        torch = sys.modules["torch"]
        array = array.detach().cpu().resolve_neg()
        if array.dtype == torch.bfloat16:
            array = array.view(torch.int16).numpy().view(BFLOAT16)
        else:
            array = (array.float() if dtype == FLOAT32 else array).numpy()
    return np.asarray(array, dtype, order="C")


def _to_torch(values: NDArray[Any]) -> Array:
    torch = sys.modules["torch"]
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def like(values: NDArray[Any], model: Array) -> Array:
    """`values` as the kind of array that `model` is, on its device."""
    return _to_torch(values).to(model.device) if is_torch(model) else values


def fill(out: Array, values: NDArray[Any]) -> Array:
    """Copies `values` to the caller's `out`, and returns that."""
    if out.shape != values.shape:
        raise invalid(f"out has shape {list(out.shape)}; it must be {list(values.shape)}")
    if is_torch(out):
        out.detach().copy_(_to_torch(values))
    elif out.flags.writeable:
        out[...] = values
    else:
        raise invalid("out is read-only")
    return out


def slices(array: Array, dtype: DType, most_bytes: int) -> Iterator[Array]:
    """Views that make up `array` in row-major order, each of up to `most_bytes` as `dtype`."""
    size = math.prod(array.shape) * dtype.itemsize
    if size <= most_bytes:
        yield array
    elif step := most_bytes // (size // len(array)):
        for start in range(0, len(array), step):
            yield array[start : start + step]
    else:
        for index in range(len(array)):
            yield from slices(array[index], dtype, most_bytes)


def chunks(array: Array, dtype: DType) -> Iterator[bytes]:
    """The row-major bytes of `array`, never converting more than CHUNK_BYTES at a time."""
    return (to_numpy(each, dtype).tobytes() for each in slices(array, dtype, CHUNK_BYTES))


def describe(array: Array, field: str, message: pb.Tensor) -> DType:
    """Fills in all of `message` but its data, which travels in the type returned."""
    dtype = dense_dtype(array, field)
    message.type = WIRE_TYPES[dtype]
    message.shape.extend(array.shape)
    return dtype

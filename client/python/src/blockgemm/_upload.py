"""The messages of an upload. They are made as gRPC sends them, so no array is copied whole."""

import abc
import copy
import math
from collections.abc import Iterator, MutableSequence, Sequence
from typing import TypedDict, Unpack

from blockgemm import _arrays, _quantized
from blockgemm._arrays import Array
from blockgemm._errors import invalid
from blockgemm._options import (
    ELEMENTS,
    FORMATS,
    Activation,
    ScaleLike,
    encode_activation,
    encode_scale,
    encode_scale_groups,
    integers,
    text,
)
from blockgemm._quantized import Part, Quantized
from blockgemm._results import WeightInfo
from blockgemm.v1 import blockgemm_pb2 as pb

_MOST_BYTES = 1 << 62


class WeightOptions(TypedDict, total=False):
    bias: Array | None
    activation: str | Activation | None
    input_scale: ScaleLike | None
    batch_invariant: bool


class Upload:
    def __init__(
        self,
        name: str,
        *,
        bias: Array | None = None,
        activation: str | Activation | None = None,
        input_scale: ScaleLike | None = None,
        batch_invariant: bool = False,
    ) -> None:
        self.header = pb.UploadHeader(
            name=text(name, "name"),
            activation=encode_activation(activation, input_scale),
            batch_invariant=batch_invariant,
        )
        self.parts: dict[pb.Part, Part] = {}
        if bias is not None:
            self._add_tensor(pb.PART_BIAS, bias, "bias", self.header.bias)

    @classmethod
    def dense(
        cls,
        name: str,
        weight: Array,
        format: str,
        element: str | None,
        global_scale: ScaleLike | None,
        segment_rows: Sequence[int] | None,
        groups: pb.ScaleGroups | None,
        **options: Unpack[WeightOptions],
    ) -> "Upload":
        upload = cls(name, **options)
        dense = upload.header.dense
        if groups is not None:
            dense.scale_groups.CopyFrom(groups)
        dense.format = FORMATS.number(format, "format")
        dense.element = ELEMENTS.number(element, "element")
        if global_scale is not None:
            encode_scale(global_scale, dense.global_scale)
        if segment_rows is not None:
            dense.segment_rows.extend(integers(segment_rows, "segment_rows"))
        upload._add_tensor(pb.PART_DATA, weight, "weight", dense.values)
        return upload

    @classmethod
    def quantized(
        cls,
        name: str,
        weight: Quantized,
        segment_rows: Sequence[int] | None,
        group_size: int | None,
        zero_points: Array | None,
        **options: Unpack[WeightOptions],
    ) -> "Upload":
        upload = cls(name, **options)
        message = upload.header.quantized
        upload.parts[pb.PART_DATA], scales = _quantized.describe(weight, message, is_weight=True)
        if weight.format != "int4" and (group_size is not None or zero_points is not None):
            raise invalid(f"group_size and zero_points are for int4, not {weight.format}")
        if weight.format == "int4" and scales is not None:
            scales = _quantized.describe_groups(scales, zero_points, group_size, message)
        if scales is not None:
            upload.parts[pb.PART_SCALES] = scales
        if segment_rows is not None:
            message.segment_rows.extend(integers(segment_rows, "segment_rows"))
        return upload

    @property
    def matrices(self) -> int:
        return self._shape[0] if len(self._shape) == 3 else 1

    @property
    def values(self) -> int:
        return abs(math.prod(self._shape))

    @property
    def code_bytes(self) -> int:
        has_nibbles = FORMATS.name(self._weight.format) in _quantized.FOUR_BIT_FORMATS
        return min(self.values // (2 if has_nibbles else 1), _MOST_BYTES)

    def piece(self, name: str, first: int, count: int) -> "Upload":
        """Some of a stack's matrices, which share its arrays."""
        matrices = self.matrices
        if count == matrices:
            return self

        # A server sees only its shard, which a wrong size might happen to fit.
        def check(fits: bool, field: str) -> None:
            if not fits:
                raise invalid(f"{field} does not fit a stack of {matrices} matrices")

        piece = copy.copy(self)
        header = piece.header = copy.deepcopy(self.header)
        header.name, piece._shape[0] = name, count
        for field, scale, each in [
            ("global_scale", piece._weight.global_scale, len(self._weight.segment_rows) or 1),
            ("input_scale", header.activation.input_scale, 1),
        ]:
            if len(scale.values) > 1:
                check(len(scale.values) == matrices * each, field)
                scale.values[:] = scale.values[first * each : (first + count) * each]
        if header.HasField("bias"):
            check(header.bias.shape[:-1] == [matrices], "bias")
            header.bias.shape[0] = count
        piece.parts = {}
        for part, (array, dtype) in self.parts.items():
            each, rest = divmod(math.prod(array.shape), matrices)
            check(rest == 0, pb.Part.Name(part).removeprefix("PART_").lower())
            stack = array if array.shape[:1] == (matrices,) else array.reshape(matrices, each)
            piece.parts[part] = Part(stack[first : first + count], dtype)
        return piece

    def __iter__(self) -> Iterator[pb.UploadWeightsRequest]:
        yield pb.UploadWeightsRequest(header=self.header)
        for part, (array, dtype) in self.parts.items():
            offset = 0
            for data in _arrays.chunks(array, dtype):
                request = pb.UploadWeightsRequest()
                request.chunk.part, request.chunk.offset, request.chunk.data = part, offset, data
                yield request
                offset += len(data)

    @property
    def _weight(self) -> pb.DenseWeight | pb.QuantizedTensor:
        return self.header.dense if self.header.HasField("dense") else self.header.quantized

    @property
    def _shape(self) -> MutableSequence[int]:
        weight = self._weight
        return weight.values.shape if isinstance(weight, pb.DenseWeight) else weight.shape

    def _add_tensor(self, part: pb.Part, value: Array, field: str, message: pb.Tensor) -> None:
        array = _arrays.as_array(value, field)
        self.parts[part] = Part(array, _arrays.describe(array, field, message))


class Uploads(abc.ABC):
    """What a client and a model's update have in common."""

    def upload(
        self,
        name: str,
        weight: Array,
        *,
        format: str,
        element: str | None = None,
        global_scale: ScaleLike | None = None,
        segment_rows: Sequence[int] | None = None,
        group_size: int | None = None,
        zero_points: bool = False,
        scale_dtype: object = None,
        timeout: float | None = None,
        **options: Unpack[WeightOptions],
    ) -> WeightInfo:
        """Has the server quantize a dense [N, K] or [L, N, K] weight. Replaces `name` atomically.

        Args:
            format: mxfp4, nvfp4, mxfp8, fp8_block, fp8_channel, fp8_tensor or int4.
            element: "e5m2" for that kind of fp8_tensor.
            global_scale: For nvfp4 and fp8_tensor: one value, or [L, segments]. Else measured.
            segment_rows: The row counts of fused parts that each have their own global scale.
            group_size: For int4, the values under one scale: 32, 64, 128 (default), or -1 for all.
            zero_points: For int4: each group has its own, which suits lopsided values.
            scale_dtype: For int4: bfloat16 (default) or float16.
            bias: [N], or [L, N] for a stack.
            activation: Q for calls that bring none: "none", "mxfp8", or an `Activation`.
            input_scale: A calibrated scale for Q: one value, or one per matrix.
            batch_invariant: Give each row the same bits at every M.
        """
        self._expect(name)
        groups = encode_scale_groups(group_size, scale_dtype, zero_points)
        upload = Upload.dense(
            name, weight, format, element, global_scale, segment_rows, groups, **options
        )
        return self._upload(upload, timeout)

    def upload_quantized(
        self,
        name: str,
        data: Array,
        scales: Array | None = None,
        *,
        format: str,
        shape: Sequence[int] | None = None,
        element: str | None = None,
        global_scale: ScaleLike | None = None,
        segment_rows: Sequence[int] | None = None,
        group_size: int | None = None,
        zero_points: Array | None = None,
        data_layout: str = "row_major",
        scale_layout: str = "row_major",
        timeout: float | None = None,
        **options: Unpack[WeightOptions],
    ) -> WeightInfo:
        """Uploads codes and scales, described as in `Quantized`, with the options of `upload`.

        `global_scale` is 1 by default. In int4 a value is (code - zero point) * scale: `scales` are
        bfloat16 or float16, and show `group_size`; `zero_points` have their shape, or are all 8.
        """
        self._expect(name)
        weight = Quantized(
            data,
            scales,
            format=format,
            shape=shape,
            element=element,
            global_scale=global_scale,
            data_layout=data_layout,
            scale_layout=scale_layout,
        )
        upload = Upload.quantized(name, weight, segment_rows, group_size, zero_points, **options)
        return self._upload(upload, timeout)

    def _expect(self, weight: object) -> None:  # noqa: B027
        """Hears of an upload before any step that can fail."""

    @abc.abstractmethod
    def _upload(self, upload: Upload, timeout: float | None) -> WeightInfo: ...

from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_BF16: _ClassVar[DataType]
    DATA_TYPE_F16: _ClassVar[DataType]
    DATA_TYPE_F32: _ClassVar[DataType]

class Format(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    FORMAT_UNSPECIFIED: _ClassVar[Format]
    FORMAT_MXFP4: _ClassVar[Format]
    FORMAT_NVFP4: _ClassVar[Format]
    FORMAT_MXFP8: _ClassVar[Format]
    FORMAT_FP8_BLOCK: _ClassVar[Format]
    FORMAT_FP8_CHANNEL: _ClassVar[Format]
    FORMAT_FP8_TENSOR: _ClassVar[Format]
    FORMAT_INT4: _ClassVar[Format]

class Element(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    ELEMENT_UNSPECIFIED: _ClassVar[Element]
    ELEMENT_E2M1: _ClassVar[Element]
    ELEMENT_E4M3: _ClassVar[Element]
    ELEMENT_E5M2: _ClassVar[Element]
    ELEMENT_UINT4: _ClassVar[Element]

class Layout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    LAYOUT_UNSPECIFIED: _ClassVar[Layout]
    LAYOUT_ROW_MAJOR: _ClassVar[Layout]
    LAYOUT_COLUMN_MAJOR: _ClassVar[Layout]
    LAYOUT_AITER_WEIGHT: _ClassVar[Layout]
    LAYOUT_AITER_SCALE: _ClassVar[Layout]
    LAYOUT_MFMA16: _ClassVar[Layout]
    LAYOUT_MFMA32: _ClassVar[Layout]
    LAYOUT_128X4: _ClassVar[Layout]
    LAYOUT_8X4: _ClassVar[Layout]
    LAYOUT_TRTLLM_WEIGHT: _ClassVar[Layout]
    LAYOUT_TRTLLM_SCALE: _ClassVar[Layout]

class ScaleKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    SCALE_KIND_UNSPECIFIED: _ClassVar[ScaleKind]
    SCALE_KIND_MULTIPLIER: _ClassVar[ScaleKind]
    SCALE_KIND_DIVISOR: _ClassVar[ScaleKind]

class ScaleRule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    SCALE_RULE_UNSPECIFIED: _ClassVar[ScaleRule]
    SCALE_RULE_EVEN: _ClassVar[ScaleRule]
    SCALE_RULE_FLOOR: _ClassVar[ScaleRule]
    SCALE_RULE_RCEIL: _ClassVar[ScaleRule]

class ScaleSource(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    SCALE_SOURCE_UNSPECIFIED: _ClassVar[ScaleSource]
    SCALE_SOURCE_ROW: _ClassVar[ScaleSource]
    SCALE_SOURCE_CALL: _ClassVar[ScaleSource]
    SCALE_SOURCE_GIVEN: _ClassVar[ScaleSource]

class Part(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    PART_UNSPECIFIED: _ClassVar[Part]
    PART_DATA: _ClassVar[Part]
    PART_SCALES: _ClassVar[Part]
    PART_BIAS: _ClassVar[Part]

class Accumulation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    ACCUMULATION_UNSPECIFIED: _ClassVar[Accumulation]
    ACCUMULATION_PRECISE: _ClassVar[Accumulation]
    ACCUMULATION_FAST: _ClassVar[Accumulation]

class Gating(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    GATING_UNSPECIFIED: _ClassVar[Gating]
    GATING_SILU: _ClassVar[Gating]
    GATING_GELU_TANH: _ClassVar[Gating]
    GATING_CLAMPED_SWIGLU: _ClassVar[Gating]
    GATING_CLAMPED_SILU: _ClassVar[Gating]
    GATING_CAPPED_SILU: _ClassVar[Gating]
    GATING_SITU: _ClassVar[Gating]
    GATING_RELU2: _ClassVar[Gating]

class GateLayout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    GATE_LAYOUT_UNSPECIFIED: _ClassVar[GateLayout]
    GATE_LAYOUT_HALVES: _ClassVar[GateLayout]
    GATE_LAYOUT_INTERLEAVED: _ClassVar[GateLayout]

class AccuracyClass(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
    ACCURACY_CLASS_UNSPECIFIED: _ClassVar[AccuracyClass]
    ACCURACY_CLASS_PRECISE: _ClassVar[AccuracyClass]
    ACCURACY_CLASS_NARROW: _ClassVar[AccuracyClass]
    ACCURACY_CLASS_ROUNDED: _ClassVar[AccuracyClass]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_BF16: DataType
DATA_TYPE_F16: DataType
DATA_TYPE_F32: DataType
FORMAT_UNSPECIFIED: Format
FORMAT_MXFP4: Format
FORMAT_NVFP4: Format
FORMAT_MXFP8: Format
FORMAT_FP8_BLOCK: Format
FORMAT_FP8_CHANNEL: Format
FORMAT_FP8_TENSOR: Format
FORMAT_INT4: Format
ELEMENT_UNSPECIFIED: Element
ELEMENT_E2M1: Element
ELEMENT_E4M3: Element
ELEMENT_E5M2: Element
ELEMENT_UINT4: Element
LAYOUT_UNSPECIFIED: Layout
LAYOUT_ROW_MAJOR: Layout
LAYOUT_COLUMN_MAJOR: Layout
LAYOUT_AITER_WEIGHT: Layout
LAYOUT_AITER_SCALE: Layout
LAYOUT_MFMA16: Layout
LAYOUT_MFMA32: Layout
LAYOUT_128X4: Layout
LAYOUT_8X4: Layout
LAYOUT_TRTLLM_WEIGHT: Layout
LAYOUT_TRTLLM_SCALE: Layout
SCALE_KIND_UNSPECIFIED: ScaleKind
SCALE_KIND_MULTIPLIER: ScaleKind
SCALE_KIND_DIVISOR: ScaleKind
SCALE_RULE_UNSPECIFIED: ScaleRule
SCALE_RULE_EVEN: ScaleRule
SCALE_RULE_FLOOR: ScaleRule
SCALE_RULE_RCEIL: ScaleRule
SCALE_SOURCE_UNSPECIFIED: ScaleSource
SCALE_SOURCE_ROW: ScaleSource
SCALE_SOURCE_CALL: ScaleSource
SCALE_SOURCE_GIVEN: ScaleSource
PART_UNSPECIFIED: Part
PART_DATA: Part
PART_SCALES: Part
PART_BIAS: Part
ACCUMULATION_UNSPECIFIED: Accumulation
ACCUMULATION_PRECISE: Accumulation
ACCUMULATION_FAST: Accumulation
GATING_UNSPECIFIED: Gating
GATING_SILU: Gating
GATING_GELU_TANH: Gating
GATING_CLAMPED_SWIGLU: Gating
GATING_CLAMPED_SILU: Gating
GATING_CAPPED_SILU: Gating
GATING_SITU: Gating
GATING_RELU2: Gating
GATE_LAYOUT_UNSPECIFIED: GateLayout
GATE_LAYOUT_HALVES: GateLayout
GATE_LAYOUT_INTERLEAVED: GateLayout
ACCURACY_CLASS_UNSPECIFIED: AccuracyClass
ACCURACY_CLASS_PRECISE: AccuracyClass
ACCURACY_CLASS_NARROW: AccuracyClass
ACCURACY_CLASS_ROUNDED: AccuracyClass

class RegionSpan(_message.Message):
    __slots__ = ["offset", "size"]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    offset: int
    size: int
    def __init__(self, offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["type", "shape", "data", "region"]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    type: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    region: RegionSpan
    def __init__(self, type: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., region: _Optional[_Union[RegionSpan, _Mapping]] = ...) -> None: ...

class ScaleGroups(_message.Message):
    __slots__ = ["size", "scale_type", "zero_points"]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SCALE_TYPE_FIELD_NUMBER: _ClassVar[int]
    ZERO_POINTS_FIELD_NUMBER: _ClassVar[int]
    size: int
    scale_type: DataType
    zero_points: bool
    def __init__(self, size: _Optional[int] = ..., scale_type: _Optional[_Union[DataType, str]] = ..., zero_points: bool = ...) -> None: ...

class GlobalScale(_message.Message):
    __slots__ = ["values", "kind"]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    kind: ScaleKind
    def __init__(self, values: _Optional[_Iterable[float]] = ..., kind: _Optional[_Union[ScaleKind, str]] = ...) -> None: ...

class QuantizedTensor(_message.Message):
    __slots__ = ["format", "element", "shape", "data", "data_region", "data_layout", "scales", "scales_region", "scale_layout", "global_scale", "segment_rows", "scale_groups"]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DATA_REGION_FIELD_NUMBER: _ClassVar[int]
    DATA_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    SCALES_REGION_FIELD_NUMBER: _ClassVar[int]
    SCALE_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALE_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    SCALE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    format: Format
    element: Element
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    data_region: RegionSpan
    data_layout: Layout
    scales: bytes
    scales_region: RegionSpan
    scale_layout: Layout
    global_scale: GlobalScale
    segment_rows: _containers.RepeatedScalarFieldContainer[int]
    scale_groups: ScaleGroups
    def __init__(self, format: _Optional[_Union[Format, str]] = ..., element: _Optional[_Union[Element, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., data_region: _Optional[_Union[RegionSpan, _Mapping]] = ..., data_layout: _Optional[_Union[Layout, str]] = ..., scales: _Optional[bytes] = ..., scales_region: _Optional[_Union[RegionSpan, _Mapping]] = ..., scale_layout: _Optional[_Union[Layout, str]] = ..., global_scale: _Optional[_Union[GlobalScale, _Mapping]] = ..., segment_rows: _Optional[_Iterable[int]] = ..., scale_groups: _Optional[_Union[ScaleGroups, _Mapping]] = ...) -> None: ...

class Activation(_message.Message):
    __slots__ = ["weight_only", "format", "element", "rule", "scale_source", "power_of_two", "input_scale"]
    WEIGHT_ONLY_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    SCALE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    POWER_OF_TWO_FIELD_NUMBER: _ClassVar[int]
    INPUT_SCALE_FIELD_NUMBER: _ClassVar[int]
    weight_only: bool
    format: Format
    element: Element
    rule: ScaleRule
    scale_source: ScaleSource
    power_of_two: bool
    input_scale: GlobalScale
    def __init__(self, weight_only: bool = ..., format: _Optional[_Union[Format, str]] = ..., element: _Optional[_Union[Element, str]] = ..., rule: _Optional[_Union[ScaleRule, str]] = ..., scale_source: _Optional[_Union[ScaleSource, str]] = ..., power_of_two: bool = ..., input_scale: _Optional[_Union[GlobalScale, _Mapping]] = ...) -> None: ...

class UploadWeightsRequest(_message.Message):
    __slots__ = ["header", "chunk"]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: UploadHeader
    chunk: UploadChunk
    def __init__(self, header: _Optional[_Union[UploadHeader, _Mapping]] = ..., chunk: _Optional[_Union[UploadChunk, _Mapping]] = ...) -> None: ...

class UploadHeader(_message.Message):
    __slots__ = ["name", "dense", "quantized", "bias", "activation", "batch_invariant", "update"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DENSE_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    dense: DenseWeight
    quantized: QuantizedTensor
    bias: Tensor
    activation: Activation
    batch_invariant: bool
    update: str
    def __init__(self, name: _Optional[str] = ..., dense: _Optional[_Union[DenseWeight, _Mapping]] = ..., quantized: _Optional[_Union[QuantizedTensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., activation: _Optional[_Union[Activation, _Mapping]] = ..., batch_invariant: bool = ..., update: _Optional[str] = ...) -> None: ...

class DenseWeight(_message.Message):
    __slots__ = ["values", "format", "element", "global_scale", "segment_rows", "scale_groups"]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALE_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    SCALE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    values: Tensor
    format: Format
    element: Element
    global_scale: GlobalScale
    segment_rows: _containers.RepeatedScalarFieldContainer[int]
    scale_groups: ScaleGroups
    def __init__(self, values: _Optional[_Union[Tensor, _Mapping]] = ..., format: _Optional[_Union[Format, str]] = ..., element: _Optional[_Union[Element, str]] = ..., global_scale: _Optional[_Union[GlobalScale, _Mapping]] = ..., segment_rows: _Optional[_Iterable[int]] = ..., scale_groups: _Optional[_Union[ScaleGroups, _Mapping]] = ...) -> None: ...

class UploadChunk(_message.Message):
    __slots__ = ["part", "offset", "data"]
    PART_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    part: Part
    offset: int
    data: bytes
    def __init__(self, part: _Optional[_Union[Part, str]] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadLocallyRequest(_message.Message):
    __slots__ = ["open", "header", "written"]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    open: bytes
    header: UploadHeader
    written: WrittenChunks
    def __init__(self, open: _Optional[bytes] = ..., header: _Optional[_Union[UploadHeader, _Mapping]] = ..., written: _Optional[_Union[WrittenChunks, _Mapping]] = ...) -> None: ...

class WrittenChunks(_message.Message):
    __slots__ = ["chunks", "last"]
    class Chunk(_message.Message):
        __slots__ = ["part", "offset", "size"]
        PART_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        part: Part
        offset: int
        size: int
        def __init__(self, part: _Optional[_Union[Part, str]] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    chunks: _containers.RepeatedCompositeFieldContainer[WrittenChunks.Chunk]
    last: bool
    def __init__(self, chunks: _Optional[_Iterable[_Union[WrittenChunks.Chunk, _Mapping]]] = ..., last: bool = ...) -> None: ...

class UploadLocallyResponse(_message.Message):
    __slots__ = ["declined", "parts", "new_memory_bytes", "weight"]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    NEW_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    declined: bool
    parts: _containers.RepeatedCompositeFieldContainer[RegionSpan]
    new_memory_bytes: int
    weight: WeightInfo
    def __init__(self, declined: bool = ..., parts: _Optional[_Iterable[_Union[RegionSpan, _Mapping]]] = ..., new_memory_bytes: _Optional[int] = ..., weight: _Optional[_Union[WeightInfo, _Mapping]] = ...) -> None: ...

class WeightInfo(_message.Message):
    __slots__ = ["name", "version", "format", "element", "l", "n", "k", "activation", "batch_invariant", "has_bias", "global_scale", "segment_rows", "device_bytes", "scale_groups"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_FIELD_NUMBER: _ClassVar[int]
    L_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    HAS_BIAS_FIELD_NUMBER: _ClassVar[int]
    GLOBAL_SCALE_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCALE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    format: Format
    element: Element
    l: int
    n: int
    k: int
    activation: Activation
    batch_invariant: bool
    has_bias: bool
    global_scale: GlobalScale
    segment_rows: _containers.RepeatedScalarFieldContainer[int]
    device_bytes: int
    scale_groups: ScaleGroups
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., format: _Optional[_Union[Format, str]] = ..., element: _Optional[_Union[Element, str]] = ..., l: _Optional[int] = ..., n: _Optional[int] = ..., k: _Optional[int] = ..., activation: _Optional[_Union[Activation, _Mapping]] = ..., batch_invariant: bool = ..., has_bias: bool = ..., global_scale: _Optional[_Union[GlobalScale, _Mapping]] = ..., segment_rows: _Optional[_Iterable[int]] = ..., device_bytes: _Optional[int] = ..., scale_groups: _Optional[_Union[ScaleGroups, _Mapping]] = ...) -> None: ...

class GetWeightsRequest(_message.Message):
    __slots__ = ["name"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ListWeightsRequest(_message.Message):
    __slots__ = ["prefix", "page_size", "page_token"]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    page_size: int
    page_token: str
    def __init__(self, prefix: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListWeightsResponse(_message.Message):
    __slots__ = ["weights", "next_page_token"]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedCompositeFieldContainer[WeightInfo]
    next_page_token: str
    def __init__(self, weights: _Optional[_Iterable[_Union[WeightInfo, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteWeightsRequest(_message.Message):
    __slots__ = ["name"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteWeightsResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ["name", "version", "fingerprint", "weights", "missing", "device_bytes", "mapped_bytes", "held"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAPPED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    fingerprint: str
    weights: _containers.RepeatedCompositeFieldContainer[ModelWeight]
    missing: _containers.RepeatedScalarFieldContainer[str]
    device_bytes: int
    mapped_bytes: int
    held: _containers.RepeatedCompositeFieldContainer[HeldVersion]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., fingerprint: _Optional[str] = ..., weights: _Optional[_Iterable[_Union[ModelWeight, _Mapping]]] = ..., missing: _Optional[_Iterable[str]] = ..., device_bytes: _Optional[int] = ..., mapped_bytes: _Optional[int] = ..., held: _Optional[_Iterable[_Union[HeldVersion, _Mapping]]] = ...) -> None: ...

class ModelWeight(_message.Message):
    __slots__ = ["name", "version", "fingerprint", "elsewhere"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    fingerprint: str
    elsewhere: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., fingerprint: _Optional[str] = ..., elsewhere: bool = ...) -> None: ...

class HeldVersion(_message.Message):
    __slots__ = ["version", "holders", "device_bytes", "evicted"]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    version: str
    holders: _containers.RepeatedScalarFieldContainer[str]
    device_bytes: int
    evicted: bool
    def __init__(self, version: _Optional[str] = ..., holders: _Optional[_Iterable[str]] = ..., device_bytes: _Optional[int] = ..., evicted: bool = ...) -> None: ...

class UpdateModelRequest(_message.Message):
    __slots__ = ["begin", "add", "commit"]
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    ADD_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    begin: BeginUpdate
    add: AddWeights
    commit: CommitUpdate
    def __init__(self, begin: _Optional[_Union[BeginUpdate, _Mapping]] = ..., add: _Optional[_Union[AddWeights, _Mapping]] = ..., commit: _Optional[_Union[CommitUpdate, _Mapping]] = ...) -> None: ...

class BeginUpdate(_message.Message):
    __slots__ = ["name", "id"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class AddWeights(_message.Message):
    __slots__ = ["weights"]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedCompositeFieldContainer[ModelWeight]
    def __init__(self, weights: _Optional[_Iterable[_Union[ModelWeight, _Mapping]]] = ...) -> None: ...

class CommitUpdate(_message.Message):
    __slots__ = ["fingerprint", "keep_others"]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    KEEP_OTHERS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    keep_others: bool
    def __init__(self, fingerprint: _Optional[str] = ..., keep_others: bool = ...) -> None: ...

class UpdateModelResponse(_message.Message):
    __slots__ = ["model"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: ModelInfo
    def __init__(self, model: _Optional[_Union[ModelInfo, _Mapping]] = ...) -> None: ...

class HoldModelRequest(_message.Message):
    __slots__ = ["name", "holder"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    name: str
    holder: str
    def __init__(self, name: _Optional[str] = ..., holder: _Optional[str] = ...) -> None: ...

class HoldModelResponse(_message.Message):
    __slots__ = ["model", "weights"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    model: ModelInfo
    weights: _containers.RepeatedCompositeFieldContainer[WeightInfo]
    def __init__(self, model: _Optional[_Union[ModelInfo, _Mapping]] = ..., weights: _Optional[_Iterable[_Union[WeightInfo, _Mapping]]] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ["name"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DeleteModelRequest(_message.Message):
    __slots__ = ["name"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DeleteModelResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GemmRequest(_message.Message):
    __slots__ = ["weight", "version", "x", "quantized_x", "output_type", "alpha", "beta", "c", "bias", "group_rows", "activation", "accumulation", "tactic", "output"]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_X_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TYPE_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    C_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    GROUP_ROWS_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATION_FIELD_NUMBER: _ClassVar[int]
    TACTIC_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    weight: str
    version: str
    x: Tensor
    quantized_x: QuantizedTensor
    output_type: DataType
    alpha: float
    beta: float
    c: Tensor
    bias: Tensor
    group_rows: _containers.RepeatedScalarFieldContainer[int]
    activation: Activation
    accumulation: Accumulation
    tactic: str
    output: RegionSpan
    def __init__(self, weight: _Optional[str] = ..., version: _Optional[str] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., quantized_x: _Optional[_Union[QuantizedTensor, _Mapping]] = ..., output_type: _Optional[_Union[DataType, str]] = ..., alpha: _Optional[float] = ..., beta: _Optional[float] = ..., c: _Optional[_Union[Tensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., group_rows: _Optional[_Iterable[int]] = ..., activation: _Optional[_Union[Activation, _Mapping]] = ..., accumulation: _Optional[_Union[Accumulation, str]] = ..., tactic: _Optional[str] = ..., output: _Optional[_Union[RegionSpan, _Mapping]] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ["queue_seconds", "copy_in_seconds", "device_seconds", "copy_out_seconds", "total_seconds"]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COPY_IN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COPY_OUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    queue_seconds: float
    copy_in_seconds: float
    device_seconds: float
    copy_out_seconds: float
    total_seconds: float
    def __init__(self, queue_seconds: _Optional[float] = ..., copy_in_seconds: _Optional[float] = ..., device_seconds: _Optional[float] = ..., copy_out_seconds: _Optional[float] = ..., total_seconds: _Optional[float] = ...) -> None: ...

class GemmResponse(_message.Message):
    __slots__ = ["y", "version", "tactic", "timings", "merged_calls"]
    Y_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TACTIC_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    MERGED_CALLS_FIELD_NUMBER: _ClassVar[int]
    y: Tensor
    version: str
    tactic: str
    timings: Timings
    merged_calls: int
    def __init__(self, y: _Optional[_Union[Tensor, _Mapping]] = ..., version: _Optional[str] = ..., tactic: _Optional[str] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., merged_calls: _Optional[int] = ...) -> None: ...

class FfnRequest(_message.Message):
    __slots__ = ["gate_up_weight", "gate_up_version", "down_weight", "down_version", "x", "output_type", "routing", "gating", "gate_layout", "gating_alpha", "gating_limit", "accumulation", "output", "round_expert_outputs"]
    GATE_UP_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    GATE_UP_VERSION_FIELD_NUMBER: _ClassVar[int]
    DOWN_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DOWN_VERSION_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TYPE_FIELD_NUMBER: _ClassVar[int]
    ROUTING_FIELD_NUMBER: _ClassVar[int]
    GATING_FIELD_NUMBER: _ClassVar[int]
    GATE_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    GATING_ALPHA_FIELD_NUMBER: _ClassVar[int]
    GATING_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATION_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ROUND_EXPERT_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    gate_up_weight: str
    gate_up_version: str
    down_weight: str
    down_version: str
    x: Tensor
    output_type: DataType
    routing: Routing
    gating: Gating
    gate_layout: GateLayout
    gating_alpha: float
    gating_limit: float
    accumulation: Accumulation
    output: RegionSpan
    round_expert_outputs: bool
    def __init__(self, gate_up_weight: _Optional[str] = ..., gate_up_version: _Optional[str] = ..., down_weight: _Optional[str] = ..., down_version: _Optional[str] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., output_type: _Optional[_Union[DataType, str]] = ..., routing: _Optional[_Union[Routing, _Mapping]] = ..., gating: _Optional[_Union[Gating, str]] = ..., gate_layout: _Optional[_Union[GateLayout, str]] = ..., gating_alpha: _Optional[float] = ..., gating_limit: _Optional[float] = ..., accumulation: _Optional[_Union[Accumulation, str]] = ..., output: _Optional[_Union[RegionSpan, _Mapping]] = ..., round_expert_outputs: bool = ...) -> None: ...

class Routing(_message.Message):
    __slots__ = ["top_k", "expert_ids", "expert_weights", "input_weights"]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    EXPERT_IDS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    INPUT_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    top_k: int
    expert_ids: _containers.RepeatedScalarFieldContainer[int]
    expert_weights: _containers.RepeatedScalarFieldContainer[float]
    input_weights: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, top_k: _Optional[int] = ..., expert_ids: _Optional[_Iterable[int]] = ..., expert_weights: _Optional[_Iterable[float]] = ..., input_weights: _Optional[_Iterable[float]] = ...) -> None: ...

class FfnResponse(_message.Message):
    __slots__ = ["y", "gate_up_version", "down_version", "timings", "merged_calls"]
    Y_FIELD_NUMBER: _ClassVar[int]
    GATE_UP_VERSION_FIELD_NUMBER: _ClassVar[int]
    DOWN_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    MERGED_CALLS_FIELD_NUMBER: _ClassVar[int]
    y: Tensor
    gate_up_version: str
    down_version: str
    timings: Timings
    merged_calls: int
    def __init__(self, y: _Optional[_Union[Tensor, _Mapping]] = ..., gate_up_version: _Optional[str] = ..., down_version: _Optional[str] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., merged_calls: _Optional[int] = ...) -> None: ...

class GemmStreamRequest(_message.Message):
    __slots__ = ["id", "timeout_seconds", "gemm", "ffn", "spilled"]
    ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GEMM_FIELD_NUMBER: _ClassVar[int]
    FFN_FIELD_NUMBER: _ClassVar[int]
    SPILLED_FIELD_NUMBER: _ClassVar[int]
    id: int
    timeout_seconds: float
    gemm: GemmRequest
    ffn: FfnRequest
    spilled: RegionSpan
    def __init__(self, id: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., gemm: _Optional[_Union[GemmRequest, _Mapping]] = ..., ffn: _Optional[_Union[FfnRequest, _Mapping]] = ..., spilled: _Optional[_Union[RegionSpan, _Mapping]] = ...) -> None: ...

class CallError(_message.Message):
    __slots__ = ["code", "message", "output_bytes"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    output_bytes: int
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., output_bytes: _Optional[int] = ...) -> None: ...

class GemmStreamResponse(_message.Message):
    __slots__ = ["id", "error", "gemm", "ffn"]
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    GEMM_FIELD_NUMBER: _ClassVar[int]
    FFN_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: CallError
    gemm: GemmResponse
    ffn: FfnResponse
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[CallError, _Mapping]] = ..., gemm: _Optional[_Union[GemmResponse, _Mapping]] = ..., ffn: _Optional[_Union[FfnResponse, _Mapping]] = ...) -> None: ...

class WeightShape(_message.Message):
    __slots__ = ["format", "element", "l", "n", "k", "scale_groups"]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_FIELD_NUMBER: _ClassVar[int]
    L_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    SCALE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    format: Format
    element: Element
    l: int
    n: int
    k: int
    scale_groups: ScaleGroups
    def __init__(self, format: _Optional[_Union[Format, str]] = ..., element: _Optional[_Union[Element, str]] = ..., l: _Optional[int] = ..., n: _Optional[int] = ..., k: _Optional[int] = ..., scale_groups: _Optional[_Union[ScaleGroups, _Mapping]] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ["weight", "shape", "m", "activation", "accumulation"]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    M_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    ACCUMULATION_FIELD_NUMBER: _ClassVar[int]
    weight: str
    shape: WeightShape
    m: int
    activation: Activation
    accumulation: Accumulation
    def __init__(self, weight: _Optional[str] = ..., shape: _Optional[_Union[WeightShape, _Mapping]] = ..., m: _Optional[int] = ..., activation: _Optional[_Union[Activation, _Mapping]] = ..., accumulation: _Optional[_Union[Accumulation, str]] = ...) -> None: ...

class Tactic(_message.Message):
    __slots__ = ["name", "accuracy", "workspace_bytes", "order"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    name: str
    accuracy: AccuracyClass
    workspace_bytes: int
    order: int
    def __init__(self, name: _Optional[str] = ..., accuracy: _Optional[_Union[AccuracyClass, str]] = ..., workspace_bytes: _Optional[int] = ..., order: _Optional[int] = ...) -> None: ...

class ListTacticsRequest(_message.Message):
    __slots__ = ["problem"]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ...) -> None: ...

class ListTacticsResponse(_message.Message):
    __slots__ = ["tactics", "chosen"]
    TACTICS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    tactics: _containers.RepeatedCompositeFieldContainer[Tactic]
    chosen: str
    def __init__(self, tactics: _Optional[_Iterable[_Union[Tactic, _Mapping]]] = ..., chosen: _Optional[str] = ...) -> None: ...

class TuneRequest(_message.Message):
    __slots__ = ["problem", "keep"]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    keep: bool
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., keep: bool = ...) -> None: ...

class TuneResponse(_message.Message):
    __slots__ = ["tactic", "seconds", "completed", "total", "best", "tuning_json", "operations", "weight_bytes"]
    TACTIC_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    TUNING_JSON_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    tactic: Tactic
    seconds: float
    completed: int
    total: int
    best: str
    tuning_json: str
    operations: float
    weight_bytes: float
    def __init__(self, tactic: _Optional[_Union[Tactic, _Mapping]] = ..., seconds: _Optional[float] = ..., completed: _Optional[int] = ..., total: _Optional[int] = ..., best: _Optional[str] = ..., tuning_json: _Optional[str] = ..., operations: _Optional[float] = ..., weight_bytes: _Optional[float] = ...) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ServerInfo(_message.Message):
    __slots__ = ["build", "instance_id", "device", "device_model", "formats", "device_memory_bytes", "weight_bytes", "weight_count", "shared_memory", "limits", "ceilings"]
    BUILD_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MODEL_FIELD_NUMBER: _ClassVar[int]
    FORMATS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_COUNT_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    CEILINGS_FIELD_NUMBER: _ClassVar[int]
    build: str
    instance_id: str
    device: str
    device_model: str
    formats: _containers.RepeatedScalarFieldContainer[Format]
    device_memory_bytes: int
    weight_bytes: int
    weight_count: int
    shared_memory: bool
    limits: Limits
    ceilings: Ceilings
    def __init__(self, build: _Optional[str] = ..., instance_id: _Optional[str] = ..., device: _Optional[str] = ..., device_model: _Optional[str] = ..., formats: _Optional[_Iterable[_Union[Format, str]]] = ..., device_memory_bytes: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., weight_count: _Optional[int] = ..., shared_memory: bool = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., ceilings: _Optional[_Union[Ceilings, _Mapping]] = ...) -> None: ...

class Ceilings(_message.Message):
    __slots__ = ["memory_bytes_per_second", "operations_per_second"]
    class OperationsPerSecondEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MEMORY_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    memory_bytes_per_second: float
    operations_per_second: _containers.ScalarMap[str, float]
    def __init__(self, memory_bytes_per_second: _Optional[float] = ..., operations_per_second: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ["max_message_bytes", "max_in_flight_bytes", "max_weight_bytes", "max_upload_bytes", "max_rpcs", "stream_depth", "max_merge", "max_m", "max_n", "max_k", "max_l", "max_shm_regions", "shm_region_bytes", "max_metric_shapes", "max_top_k"]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_IN_FLIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_UPLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_RPCS_FIELD_NUMBER: _ClassVar[int]
    STREAM_DEPTH_FIELD_NUMBER: _ClassVar[int]
    MAX_MERGE_FIELD_NUMBER: _ClassVar[int]
    MAX_M_FIELD_NUMBER: _ClassVar[int]
    MAX_N_FIELD_NUMBER: _ClassVar[int]
    MAX_K_FIELD_NUMBER: _ClassVar[int]
    MAX_L_FIELD_NUMBER: _ClassVar[int]
    MAX_SHM_REGIONS_FIELD_NUMBER: _ClassVar[int]
    SHM_REGION_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_METRIC_SHAPES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOP_K_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_in_flight_bytes: int
    max_weight_bytes: int
    max_upload_bytes: int
    max_rpcs: int
    stream_depth: int
    max_merge: int
    max_m: int
    max_n: int
    max_k: int
    max_l: int
    max_shm_regions: int
    shm_region_bytes: int
    max_metric_shapes: int
    max_top_k: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_in_flight_bytes: _Optional[int] = ..., max_weight_bytes: _Optional[int] = ..., max_upload_bytes: _Optional[int] = ..., max_rpcs: _Optional[int] = ..., stream_depth: _Optional[int] = ..., max_merge: _Optional[int] = ..., max_m: _Optional[int] = ..., max_n: _Optional[int] = ..., max_k: _Optional[int] = ..., max_l: _Optional[int] = ..., max_shm_regions: _Optional[int] = ..., shm_region_bytes: _Optional[int] = ..., max_metric_shapes: _Optional[int] = ..., max_top_k: _Optional[int] = ...) -> None: ...

class ListUsageRequest(_message.Message):
    __slots__ = ["prefix", "page_size", "page_token"]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    prefix: str
    page_size: int
    page_token: str
    def __init__(self, prefix: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListUsageResponse(_message.Message):
    __slots__ = ["weights", "next_page_token", "mapped_shapes", "latency_bounds_seconds", "now_seconds"]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    MAPPED_SHAPES_FIELD_NUMBER: _ClassVar[int]
    LATENCY_BOUNDS_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NOW_SECONDS_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedCompositeFieldContainer[Usage]
    next_page_token: str
    mapped_shapes: _containers.RepeatedCompositeFieldContainer[Usage]
    latency_bounds_seconds: _containers.RepeatedScalarFieldContainer[float]
    now_seconds: float
    def __init__(self, weights: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., mapped_shapes: _Optional[_Iterable[_Union[Usage, _Mapping]]] = ..., latency_bounds_seconds: _Optional[_Iterable[float]] = ..., now_seconds: _Optional[float] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ["name", "start_seconds", "calls", "rows", "operations", "weight_bytes", "device_seconds", "ideal_seconds", "latency_counts", "expert_rows"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IDEAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_COUNTS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_ROWS_FIELD_NUMBER: _ClassVar[int]
    name: str
    start_seconds: float
    calls: int
    rows: int
    operations: float
    weight_bytes: float
    device_seconds: float
    ideal_seconds: float
    latency_counts: _containers.RepeatedScalarFieldContainer[int]
    expert_rows: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., start_seconds: _Optional[float] = ..., calls: _Optional[int] = ..., rows: _Optional[int] = ..., operations: _Optional[float] = ..., weight_bytes: _Optional[float] = ..., device_seconds: _Optional[float] = ..., ideal_seconds: _Optional[float] = ..., latency_counts: _Optional[_Iterable[int]] = ..., expert_rows: _Optional[_Iterable[int]] = ...) -> None: ...

class OpenSharedMemoryRequest(_message.Message):
    __slots__ = ["data_bytes"]
    DATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    data_bytes: int
    def __init__(self, data_bytes: _Optional[int] = ...) -> None: ...

class OpenSharedMemoryResponse(_message.Message):
    __slots__ = ["socket", "ticket", "data_bytes"]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: bytes
    data_bytes: int
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[bytes] = ..., data_bytes: _Optional[int] = ...) -> None: ...

class OpenMappingRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class OpenMappingResponse(_message.Message):
    __slots__ = ["socket", "ticket"]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: bytes
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[bytes] = ...) -> None: ...

"""What the server answers, free of protobuf."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from blockgemm import _shards
from blockgemm._arrays import WIRE_TYPES, Array
from blockgemm._options import (
    ACCURACY_CLASSES,
    ELEMENTS,
    FORMATS,
    Activation,
    Divisor,
    Multiplier,
    decode_activation,
    decode_scale,
)
from blockgemm.v1 import blockgemm_pb2 as pb

_TYPE_NAMES = {number: dtype.name for dtype, number in WIRE_TYPES.items()}


@dataclass(frozen=True)
class WeightShape:
    """Describes a weight that need not exist, for `Client.tactics` and `Client.tune`."""

    format: str
    n: int
    k: int
    l: int = 1  # noqa: E741
    element: str | None = None
    group_size: int | None = None
    zero_points: bool = False
    scale_dtype: str | None = None


@dataclass(frozen=True)
class WeightInfo:
    """A stack of `l` matrices of `n` rows by `k` values, with every default resolved.

    `version` is a digest of the quantized content and the options, the same on every device.
    `group_size`, `zero_points` and `scale_dtype` are int4's, as in `Client.upload`.
    """

    name: str
    version: str
    format: str
    element: str
    l: int  # noqa: E741
    n: int
    k: int
    activation: Activation
    batch_invariant: bool
    has_bias: bool
    global_scale: Multiplier | Divisor | None
    segment_rows: tuple[int, ...]
    device_bytes: int
    group_size: int | None = None
    zero_points: bool = False
    scale_dtype: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.k) if self.l == 1 else (self.l, self.n, self.k)

    @classmethod
    def _decode(cls, message: pb.WeightInfo) -> Self:
        groups = message.scale_groups
        return cls(
            name=message.name,
            version=message.version,
            format=FORMATS.name(message.format),
            element=ELEMENTS.name(message.element),
            l=message.l,
            n=message.n,
            k=message.k,
            activation=_shared_activation(message.activation.SerializeToString()),
            batch_invariant=message.batch_invariant,
            has_bias=message.has_bias,
            global_scale=decode_scale(message.global_scale),
            segment_rows=tuple(message.segment_rows),
            device_bytes=message.device_bytes,
            group_size=groups.size or None,
            zero_points=groups.zero_points,
            scale_dtype=_TYPE_NAMES.get(groups.scale_type),
        )


@functools.lru_cache(maxsize=16)
def _shared_activation(serialized: bytes) -> Activation:
    """Most of a model's hundreds of weights have the same Q, and every refresh decodes them all."""
    return decode_activation(pb.Activation.FromString(serialized))


@dataclass(frozen=True)
class HeldVersion:
    """A version of a model that callers hold on one server.

    Attributes:
        holders: The host and the process of each.
        device_bytes: Of its weights that updates have replaced since.
        evicted: An upload needed their room.
    """

    server: str
    version: str
    holders: tuple[str, ...]
    device_bytes: int
    evicted: bool


def is_spread(model: pb.ModelInfo) -> bool:
    return any(weight.elsewhere for weight in model.weights)


@dataclass(frozen=True)
class ModelInfo:
    """A list of weights. `version` is a digest of their names and versions.

    Attributes:
        weights: Their versions, by name.
        missing: Those that none of `servers` has, or only at another version.
        device_bytes: On one replica, or for a spread model on all its servers.
        mapped_bytes: The part of `device_bytes` that callers have mapped.
        servers: The addresses of those that have it in this state.
    """

    name: str
    version: str
    fingerprint: str
    weights: dict[str, str]
    missing: tuple[str, ...]
    device_bytes: int
    mapped_bytes: int
    held: tuple[HeldVersion, ...]
    servers: tuple[str, ...]

    @property
    def whole(self) -> bool:
        return not self.missing

    @classmethod
    def _decode(cls, by_server: Mapping[str, pb.ModelInfo]) -> Self:
        accounts = list(by_server.values())
        message = accounts[0]
        listed = {weight.name: weight.version for weight in message.weights}
        absent, spread = set(listed), False
        for each in accounts:
            here = {weight.name for weight in each.weights if not weight.elsewhere}
            absent -= here.difference(each.missing)
            spread |= len(here) < len(each.weights)
        total = sum if spread else max
        return cls(
            name=message.name,
            version=message.version,
            fingerprint=message.fingerprint,
            weights=_shards.join_versions(listed) if spread else listed,
            missing=tuple(sorted(set(map(_shards.stack_of, absent)) if spread else absent)),
            device_bytes=total([each.device_bytes for each in accounts]),
            mapped_bytes=total([each.mapped_bytes for each in accounts]),
            held=tuple(
                HeldVersion(server, held.version, (*held.holders,), held.device_bytes, held.evicted)
                for server, each in by_server.items()
                for held in each.held
            ),
            servers=tuple(by_server),
        )


@dataclass(frozen=True)
class Timings:
    """Where a call's time went on the server, in seconds."""

    queue: float
    copy_in: float
    device: float
    copy_out: float
    total: float

    @classmethod
    def _decode(cls, message: pb.Timings) -> Self:
        return cls(
            message.queue_seconds,
            message.copy_in_seconds,
            message.device_seconds,
            message.copy_out_seconds,
            message.total_seconds,
        )


@dataclass(frozen=True, eq=False)
class Result:
    """Y, and how it was computed. `merged_calls` counts the calls that shared its launch."""

    output: Array
    version: str
    tactic: str
    timings: Timings
    merged_calls: int


@dataclass(frozen=True, eq=False)
class FfnResult:
    """As `Result`, with the version of each weight."""

    output: Array
    gate_up_version: str
    down_version: str
    timings: Timings
    merged_calls: int


@dataclass(frozen=True)
class Tactic:
    """A kernel with its tile and K split.

    Attributes:
        accuracy: "precise", "rounded" or "narrow".
        order: Tactics of one order give the same bits.
        chosen: Whether a call that names no tactic gets this one.
    """

    name: str
    accuracy: str
    workspace_bytes: int
    order: int
    chosen: bool

    @classmethod
    def _decode(cls, message: pb.Tactic, chosen: str) -> Self:
        accuracy = ACCURACY_CLASSES.name(message.accuracy)
        return cls(
            message.name, accuracy, message.workspace_bytes, message.order, message.name == chosen
        )


@dataclass(frozen=True)
class Measurement:
    """A tactic's median launch, with the weight out of cache."""

    tactic: str
    seconds: float


@dataclass(frozen=True)
class ServerInfo:
    """`limits` has the fields of the wire contract's Limits, such as "max_message_bytes"."""

    build: str
    instance_id: str
    device: str
    device_model: str
    formats: tuple[str, ...]
    device_memory_bytes: int
    weight_bytes: int
    weight_count: int
    shared_memory: bool
    limits: dict[str, int]

    @classmethod
    def _decode(cls, message: pb.ServerInfo) -> Self:
        fields = message.limits.DESCRIPTOR.fields
        return cls(
            build=message.build,
            instance_id=message.instance_id,
            device=message.device,
            device_model=message.device_model,
            formats=tuple(FORMATS.name(number) for number in message.formats),
            device_memory_bytes=message.device_memory_bytes,
            weight_bytes=message.weight_bytes,
            weight_count=message.weight_count,
            shared_memory=message.shared_memory,
            limits={field.name: getattr(message.limits, field.name) for field in fields},
        )

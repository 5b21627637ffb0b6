"""Options as users spell them, and their form on the wire."""

import contextlib
import dataclasses
import operator
import reprlib
from dataclasses import dataclass
from typing import Any, TypeAlias

from blockgemm import _arrays
from blockgemm._errors import invalid
from blockgemm.v1 import blockgemm_pb2 as pb

GROUP_SIZES = (-1, 128, 64, 32)  # INT4's. The first is a whole row.
_FOREVER = 1e8  # Seconds.


class Names:
    """The lower-case names of an enum of the wire contract. None stands for its default."""

    def __init__(self, enum: Any, default: str | None = None) -> None:
        prefix = enum.Name(0).removesuffix("UNSPECIFIED")
        self._numbers: dict[str, int] = {default: 0} if default else {}
        self._numbers |= {key.removeprefix(prefix).lower(): n for key, n in enum.items() if n}
        self._names = {number: name for name, number in self._numbers.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._numbers

    def number(self, name: str | None, field: str) -> Any:
        if name is None:
            return 0
        if not isinstance(name, str) or name not in self._numbers:
            raise invalid(f"{field} is {name!r}; it must be one of {', '.join(self._numbers)}")
        return self._numbers[name]

    def name(self, number: int) -> str:
        return self._names.get(number, str(number))  # A newer server may know more.

    def optional_name(self, number: int) -> str | None:
        return self.name(number) if number else None


ACCUMULATIONS = Names(pb.Accumulation, default="default")
ACCURACY_CLASSES = Names(pb.AccuracyClass)
ELEMENTS = Names(pb.Element)
FORMATS = Names(pb.Format)
GATE_LAYOUTS = Names(pb.GateLayout)
GATINGS = Names(pb.Gating)
LAYOUTS = Names(pb.Layout)
RULES = Names(pb.ScaleRule)
SCALE_SOURCES = Names(pb.ScaleSource)


def bounded(timeout: float | None) -> float | None:
    """gRPC's timers overflow on a huge timeout, and then fire at once."""
    seconds = real(timeout, "timeout")
    return None if seconds is None else min(seconds, _FOREVER)


def real(value: Any, field: str) -> float | None:
    """From a number, or from an array or a tensor that holds one."""
    if value is None or type(value) is float:
        return value
    if not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            return float(value)
    raise invalid(f"{field} is {reprlib.repr(value)}; it must be a number")


def text(value: object, field: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise invalid(f"{field} is a {type(value).__name__}; it must be a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise invalid(f"{field} is {value!r}, which is not valid Unicode") from None
    return value


def integers(values: Any, field: str) -> list[int]:
    """From a sequence, an array or a tensor."""
    try:
        listed = values.tolist() if hasattr(values, "tolist") else values
        result = [operator.index(value) for value in listed]
    except TypeError:
        raise invalid(f"{field} is {values!r}; it must be a sequence of integers") from None
    if any(value.bit_length() > 63 for value in result):
        raise invalid(f"{field} is {result}, which overflows 64 bits")
    return result


@dataclass(frozen=True, init=False)
class _Scale:
    values: tuple[float, ...]

    def __init__(self, values: Any) -> None:
        """Takes a number, or an array of them."""
        array = _arrays.as_array(values if hasattr(values, "shape") else [values], "a scale")
        flat = _arrays.to_numpy(array, _arrays.FLOAT32).ravel()
        object.__setattr__(self, "values", tuple(flat.tolist()))


class Multiplier(_Scale):
    """A global or input scale with value = code * scale. A bare number means this."""


class Divisor(_Scale):
    """A global or input scale with value = code / scale, as compressed-tensors stores it."""


ScaleLike: TypeAlias = Multiplier | Divisor | float | _arrays.Array


def encode_scale(scale: ScaleLike, message: pb.GlobalScale) -> None:
    message.values.extend((scale if isinstance(scale, _Scale) else Multiplier(scale)).values)
    message.kind = pb.SCALE_KIND_DIVISOR if isinstance(scale, Divisor) else pb.SCALE_KIND_MULTIPLIER


def decode_scale(message: pb.GlobalScale) -> Multiplier | Divisor | None:
    if not message.values:
        return None
    return (Divisor if message.kind == pb.SCALE_KIND_DIVISOR else Multiplier)(list(message.values))


def encode_scale_groups(
    group_size: int | None, scale_dtype: object, zero_points: bool
) -> pb.ScaleGroups | None:
    if group_size is None and scale_dtype is None and not zero_points:
        return None
    if group_size not in (None, *GROUP_SIZES):
        raise invalid(
            f"group_size is {group_size!r}; it must be 32, 64, 128, or -1 for a whole row"
        )
    message = pb.ScaleGroups(size=int(group_size or 0), zero_points=bool(zero_points))
    if scale_dtype is not None:
        message.scale_type = _arrays.WIRE_TYPES[_arrays.output_dtype(scale_dtype, "scale_dtype")]
    return message


@dataclass(frozen=True)
class Activation:
    """Q, the quantization of X. What is left out comes from the weight's own Q or the format.

    Attributes:
        format: "none" for weight-only, or a format. By default the weight's.
        rule: For MX formats: "even", "floor" or "rceil".
        element: For fp8_tensor: "e4m3" or "e5m2".
        scale_source: Where the scale that spans a row comes from: "row", "call" or "given".
        power_of_two: For fp8_block and fp8_tensor: round measured scales to powers of two.
        input_scale: A calibrated scale, in place of a measured one.
    """

    format: str | None = None
    _: dataclasses.KW_ONLY
    rule: str | None = None
    element: str | None = None
    scale_source: str | None = None
    power_of_two: bool | None = None
    input_scale: ScaleLike | None = None


_WORDS = {"rule": RULES, "element": ELEMENTS, "scale_source": SCALE_SOURCES, "format": FORMATS}


def _parse_activation(text: str) -> Activation:
    """Reads the command line's spelling, such as "mxfp8:floor" or "fp8_tensor:e5m2:pow2"."""
    if text == "none":
        return Activation("none")
    fields: dict[str, Any] = {}
    for word in text.split(":"):
        field = next((field for field, names in _WORDS.items() if word in names), None)
        if word == "pow2":
            fields["power_of_two"] = True
        elif field is not None and field not in fields:
            fields[field] = word
        else:
            numbers = [each for each in pb.Format.values()[1:] if each != pb.FORMAT_INT4]
            formats = ", ".join(map(FORMATS.name, numbers))
            raise invalid(
                f"activation is {text!r}; it must be none, or one of {formats} with at most one "
                "each of :even|floor|rceil, :e4m3|e5m2, :row|call and :pow2"
            )
    return Activation(**fields)


def encode_activation(
    activation: str | Activation | None, input_scale: ScaleLike | None = None
) -> pb.Activation | None:
    if activation is None and input_scale is None:
        return None
    if activation is None:
        activation = Activation()
    elif not isinstance(activation, Activation):
        activation = _parse_activation(str(activation))
    if input_scale is None:
        input_scale = activation.input_scale
    elif activation.input_scale is not None:
        raise invalid("input_scale is given twice: by itself and in activation")

    weight_only = activation.format == "none"
    message = pb.Activation(
        weight_only=weight_only,
        format=FORMATS.number(None if weight_only else activation.format, "activation.format"),
        element=ELEMENTS.number(activation.element, "activation.element"),
        rule=RULES.number(activation.rule, "activation.rule"),
        scale_source=SCALE_SOURCES.number(activation.scale_source, "activation.scale_source"),
    )
    if activation.power_of_two is not None:
        message.power_of_two = activation.power_of_two
    if input_scale is not None:
        encode_scale(input_scale, message.input_scale)
    return message


def decode_activation(message: pb.Activation) -> Activation:
    return Activation(
        "none" if message.weight_only else FORMATS.name(message.format),
        rule=RULES.optional_name(message.rule),
        element=ELEMENTS.optional_name(message.element),
        scale_source=SCALE_SOURCES.optional_name(message.scale_source),
        power_of_two=message.power_of_two if message.HasField("power_of_two") else None,
        input_scale=decode_scale(message.input_scale),
    )

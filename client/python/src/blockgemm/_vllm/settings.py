"""What a user may put under "blockgemm" in --additional-config."""

import dataclasses
from typing import Any, Self

from blockgemm._errors import invalid
from blockgemm._options import FORMATS, encode_activation, encode_scale_groups

NAME = "blockgemm"
_CHOICES = {"placement": ("auto", "mapped", "remote"), "layers": ("all", "linear", "experts")}


@dataclasses.dataclass(frozen=True)
class Settings:
    """docs/guide/vllm.md explains each."""

    format: str | None = None
    activation: str | None = None
    group_size: int | None = None
    zero_points: bool = False
    placement: str = "auto"
    layers: str = "all"
    exclude: list | str = ""  # type: ignore[type-arg]
    shm: bool = False
    tls: bool | str = False
    copies: int | None = None
    retry_seconds: int | float = 60
    checkpoint_id: str | None = None
    load_format: str = "auto"

    @classmethod
    def parse(cls, additional_config: dict[str, Any]) -> Self:
        given = additional_config.get(NAME, {})
        if not isinstance(given, dict):
            raise invalid(f"{NAME} in --additional-config is {given!r}; it must be an object")
        types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
        for key, value in given.items():
            if key not in types:
                raise invalid(f"{NAME}.{key} is no setting; those are {', '.join(types)}")
            if not isinstance(value, types[key]):
                legal = getattr(types[key], "__name__", types[key])
                raise invalid(f"{NAME}.{key} is {value!r}; it must be {legal}")
            if key in _CHOICES and value not in _CHOICES[key]:
                legal = ", ".join(_CHOICES[key])
                raise invalid(f"{NAME}.{key} is {value!r}; it must be one of {legal}")
        settings = cls(**given)
        FORMATS.number(settings.format, f"{NAME}.format")
        encode_activation(settings.activation)
        groups = encode_scale_groups(settings.group_size, None, settings.zero_points)
        if groups is not None and settings.format != "int4":
            raise invalid(f"{NAME}.group_size and {NAME}.zero_points need the format int4")
        if not settings.retry_seconds >= 0:
            raise invalid(f"{NAME}.retry_seconds is {settings.retry_seconds}; it must be 0 or more")
        return settings

    @property
    def excluded(self) -> list[str]:
        globs = [self.exclude] if isinstance(self.exclude, str) else self.exclude
        return [str(glob) for glob in globs if glob]

"""A stack that is spread over servers, seen as one weight. See client/core/spread/shards.h."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from blockgemm._options import Divisor, Multiplier

if TYPE_CHECKING:
    from blockgemm._results import WeightInfo

_SHARD = re.compile(r"(.*)/experts\.(\d+)-(\d+)")


def stack_of(name: str) -> str:
    """The stack that a shard's name belongs to. Any other name is its own."""
    return shard[1] if (shard := _SHARD.fullmatch(name)) else name


def shards_in(name: str, version: str) -> list[tuple[str, str]]:
    """Their names and versions. A weight that lies whole has none."""
    shards, first = [], 0
    for count, own in re.findall(r"(\d+):([^+]+)", version) if ":" in version else ():
        shards.append((f"{name}/experts.{first}-{first + int(count) - 1}", own))
        first += int(count)
    return shards


def join_versions(listed: Mapping[str, str]) -> dict[str, str]:
    """A model's versions by name, with each stack in place of its shards."""
    stacks = defaultdict(list)
    for name, version in listed.items():
        if shard := _SHARD.fullmatch(name):
            stacks[shard[1]].append((int(shard[2]), int(shard[3]) - int(shard[2]) + 1, version))
    joined = dict(listed)
    for name, shards in stacks.items():
        version = "+".join(f"{count}:{own}" for _, count, own in sorted(shards))
        pieces = shards_in(name, version)
        if name not in listed and all(piece in listed.items() for piece in pieces):
            for piece, _ in pieces:
                del joined[piece]
            joined[name] = version
    return dict(sorted(joined.items()))


def join_shards(name: str, shards: Sequence["WeightInfo"]) -> "WeightInfo":
    first = shards[0]
    scales: list[Any] = [each.activation.input_scale for each in shards]
    shared = len(set(scales)) == 1 and (scales[0] is None or len(scales[0].values) == 1)
    input_scale = scales[0] if shared else _concatenated(scales)
    return dataclasses.replace(
        first,
        name=name,
        version="+".join(f"{each.l}:{each.version}" for each in shards),
        l=sum(each.l for each in shards),
        activation=dataclasses.replace(first.activation, input_scale=input_scale),
        global_scale=_concatenated([each.global_scale for each in shards]),
        device_bytes=sum(each.device_bytes for each in shards),
    )


def join_weights(
    weights: Iterable["WeightInfo"], listed: Iterable[tuple[str, str]]
) -> list["WeightInfo"]:
    """By name, with each of the `listed` stacks in place of its shards, if all are there."""
    found = {(info.name, info.version): info for info in weights}
    joined = found.copy()
    for name, version in listed:
        shards = shards_in(name, version)
        if shards and all(shard in found for shard in shards):
            for shard in shards:
                joined.pop(shard, None)
            joined[name, version] = join_shards(name, [found[shard] for shard in shards])
    return [joined[key] for key in sorted(joined)]


def _concatenated(scales: Sequence[Multiplier | Divisor | None]) -> Multiplier | Divisor | None:
    if scales[0] is None:
        return None
    return type(scales[0])([value for each in scales if each for value in each.values])

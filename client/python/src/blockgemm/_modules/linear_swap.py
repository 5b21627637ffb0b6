"""Gives each linear layer of a model its rows on the server, and makes its stand-in."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from blockgemm._client import Client
from blockgemm._errors import invalid
from blockgemm._modules import layers
from blockgemm._modules.base import Quantization, Site
from blockgemm._modules.linear import RemoteLinear, RemoteRows, SharedProduct
from blockgemm._modules.names import FUSIONS, Source, check_fit
from blockgemm._modules.source import calls_with_one_input
from blockgemm._modules.survey import Survey
from blockgemm._options import Activation
from blockgemm._upload import Uploads

_FUSE = ("qkv", "gate_up", "mlp")
_GLOBALLY_SCALED = ("nvfp4", "fp8_tensor")

Layers = dict[str, torch.nn.Module]


def parse_fuse(fuse: bool | str | Iterable[str]) -> set[str]:
    if isinstance(fuse, bool):
        return set(_FUSE) if fuse else set()
    words = {word.strip() for word in (fuse.split(",") if isinstance(fuse, str) else fuse)} - {""}
    if not words <= {*_FUSE, "all"}:
        raise invalid(f"fuse is {fuse!r}; it must be True, or some of {', '.join(_FUSE)} and all")
    return set(_FUSE) if "all" in words else words


def movable(survey: Survey, uploading: bool) -> Layers:
    """The layers that a stand-in can replace. The survey is told of the others."""
    configs = (vars(module).get("peft_config", {}) for module in survey.modules.values())
    adapters = [] if uploading else [adapter for each in configs for adapter in each.values()]
    found = {}
    for name, layer in survey.found.items():
        needs = (layers.why_needed(survey.modules, alias) for alias in survey.aliases(name))
        if layers.is_adapter(survey.modules, name):
            survey.leave(name, "it is an adapter", expected=True)
        elif reason := (
            layers.why_not_plain(layer)
            or next(filter(None, needs), None)
            or layers.why_adapted(name, layer, adapters)
        ):
            survey.leave(name, reason)
        else:
            found[name] = layer
    return found


def upload(
    survey: Survey,
    found: Layers,
    client: Client,
    prefix: str,
    quantization: Quantization,
    fuse: set[str],
) -> dict[str, Source]:
    if empty := [name for name, layer in found.items() if layers.matrix_of(layer).is_meta]:
        raise invalid(f"{empty[0]} is on the meta device, and has no values to upload")
    weights = {prefix + name: each for name, each in _weights(survey, found, fuse).items()}
    return survey.publish(
        client, prefix, weights, lambda target: _send(target, weights, found, quantization)
    )


def _send(
    target: Uploads,
    weights: dict[str, list[str]],
    found: Layers,
    quantization: Quantization,
) -> dict[str, Source]:
    sources = {}
    for weight, names in weights.items():
        matrices = [layers.matrix_of(found[name]).detach() for name in names]
        sizes = [len(matrix) for matrix in matrices]
        biases = [found[name]._parameters.get("bias") for name in names]
        bias = None
        if any(each is not None for each in biases):
            pairs = zip(matrices, biases, strict=True)
            bias = torch.cat([m.new_zeros(len(m)) if b is None else b.detach() for m, b in pairs])
        fused = len(names) > 1
        info = target.upload(
            weight,
            torch.cat(matrices) if fused else matrices[0],
            bias=bias,
            segment_rows=sizes if fused and quantization["format"] in _GLOBALLY_SCALED else None,
            **quantization,
        )
        for index, name in enumerate(names):
            sources[name] = Source(info, range(sum(sizes[:index]), sum(sizes[: index + 1])))
    return sources


def _weights(survey: Survey, found: Layers, fuse: set[str]) -> dict[str, list[str]]:
    """The layers of each weight to be uploaded."""
    by_plain = {survey.plain(name): name for name in found}
    weights = {plain: [name] for plain, name in by_plain.items()}
    for fused, parts in FUSIONS.items():
        if not fuse & ({"qkv"} if len(parts) == 3 else {"gate_up", "mlp"}):
            continue
        for first in by_plain:
            parent, dot, last = first.rpartition(".")
            plain = [parent + dot + part for part in parts]
            if last != parts[0] or not all(each in by_plain for each in plain):
                continue
            names = [by_plain[each] for each in plain]
            matrices = [layers.matrix_of(found[name]) for name in names]
            alike = len({(each.shape[1], each.dtype, each.device) for each in matrices}) == 1
            if alike and parent + dot + fused not in weights and _share_their_input(survey, names):
                for each in plain:
                    del weights[each]
                weights[parent + dot + fused] = names
    return weights


def _share_their_input(survey: Survey, names: list[str]) -> bool:
    places = [name.removesuffix(".base_layer").rpartition(".") for name in names]
    parent: type = type(survey.modules[places[0][0]])
    siblings = len({place[0] for place in places}) == 1
    return siblings and calls_with_one_input(parent, tuple(place[2] for place in places))


def find(
    survey: Survey, found: Layers, client: Client, prefix: str, fuse: set[str]
) -> dict[str, Source]:
    """Among the weights that the server has."""
    shapes = {f"{name}.weight": layers.shape_of(layer) for name, layer in survey.local.items()}
    located = survey.locate(client, prefix, shapes)
    # A file holds tied layers once.
    tied: dict[tuple[int, int], list[Source]] = defaultdict(list)
    for name, layer in survey.local.items():
        tied[_identity(layer)] += located.get(f"{name}.weight", [])
    embeddings = {
        id(each.weight) for each in survey.modules.values() if isinstance(each, torch.nn.Embedding)
    }

    sources = {}
    for name, layer in found.items():
        if choices := located.get(f"{name}.weight") or tied[_identity(layer)]:
            exact = prefix + survey.plain(name)
            sources[name] = min(
                choices, key=lambda each: (each.is_whole == bool(fuse), each.info.name != exact)
            )
        elif id(layer.weight) in embeddings:
            survey.leave(name, "the weight is tied to an embedding")
        else:
            survey.leave(name, "the server has no weight for it")
    for name, source in sources.items():
        if others := {each.info.name for each in located.get(f"{name}.weight", ())} - {
            source.info.name
        }:
            both = f"{source.info.name}, which is used, and {min(others)}"
            survey.notes.append(f"the server holds {name} twice: as {both}; one may be stale")
            break
    return sources


def _identity(layer: torch.nn.Module) -> tuple[int, int]:
    return id(layer._parameters.get("weight", layer)), id(layer._parameters.get("bias"))


def stand_ins(
    survey: Survey, sources: dict[str, Source], site: Site, activation: str | Activation | None
) -> dict[str, RemoteLinear]:
    users = defaultdict(list)
    for name, source in sources.items():
        layer = survey.modules[name]
        check_fit(source, layers.shape_of(layer), layer.bias is not None)
        users[source.info, source.is_whole, layer.weight.device].append(name)

    made: dict[str, RemoteLinear] = {}
    for (info, is_whole, device), names in users.items():
        if sum(len(sources[name].rows) for name in names) == info.n:  # They make up all of it.
            has_bias = any(survey.modules[name].bias is not None for name in names)
            check_fit(Source(info, range(info.n)), info.shape, has_bias)
        attached = site.attach(info, device, activation)
        product = SharedProduct(not is_whole and _share_their_input(survey, names))
        for name in names:
            layer = survey.modules[name]
            kind = RemoteLinear if is_whole else RemoteRows
            made[name] = stand_in = kind._of(site, attached, activation, layer.weight.dtype)
            if isinstance(stand_in, RemoteRows):
                stand_in._select(sources[name].rows, layer.bias is not None, product)
            stand_in.take_over(layer, "weight", "bias")
    return made

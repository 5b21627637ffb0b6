"""Run a PyTorch model's linear layers and experts on a blockgemm server. For inference only."""

import fnmatch
from collections.abc import Callable, Iterable

import grpc
import torch

from blockgemm._client import Client
from blockgemm._errors import Error, invalid
from blockgemm._options import Activation
from blockgemm._torch_modules import RemoteExperts, RemoteLinear
from blockgemm._torch_reading import check_fit, holds_experts, read_matrix

__all__ = ["RemoteExperts", "RemoteLinear", "offload", "offload_experts"]

# Takes a module, its parent, and the names that it may have on the server, its own first.
_Replace = Callable[[torch.nn.Module, torch.nn.Module, list[str]], torch.nn.Module | None]


def _swap(
    model: torch.nn.Module, prefix: str, exclude: str | Iterable[str], replace: _Replace
) -> bool:
    """Changes `model` only once every replacement is made. Returns whether there was any."""
    globs = [exclude] if isinstance(exclude, str) else list(exclude)
    # Checkpoints are saved with or without the base model's name, such as GPT-2's "transformer".
    base = f"{getattr(model, 'base_model_prefix', '')}."
    swaps = []
    for name, module in model.named_modules(remove_duplicate=False):
        if not name or any(fnmatch.fnmatchcase(name, glob) for glob in globs):
            continue
        parent_name, _, attribute = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        names = [prefix + each for each in (name, name.removeprefix(base), base + name)]
        if (remote := replace(module, parent, names)) is not None:
            swaps.append((parent, attribute, remote))
    for parent, attribute, remote in swaps:
        setattr(parent, attribute, remote)
    return bool(swaps)


def offload(
    model: torch.nn.Module,
    client: Client,
    format: str | None = None,
    *,
    activation: str | Activation | None = None,
    prefix: str = "",
    exclude: str | Iterable[str] = (),
) -> torch.nn.Module:
    """Swaps the linear layers of `model` for `RemoteLinear`, in place, and returns `model`.

    If anything fails, the model is left as it was.

    Args:
        format: Upload each layer in this format. Without it, attach to the weights that the server
            already has, as after `blockgemm load`, and leave the other layers alone.
        activation: Q, in place of the format's default or the loaded weight's own.
        prefix: Goes in front of each layer's name on the server.
        exclude: Globs of layers to leave alone, such as "lm_head".
    """
    loaded = set() if format else {info.name for info in client.list(prefix)}

    def replace(
        module: torch.nn.Module, parent: torch.nn.Module, names: list[str]
    ) -> RemoteLinear | None:
        if (matrix := read_matrix(module, parent)) is None:
            return None
        bias = module.bias
        if format:
            info = client.upload(names[0], matrix, format=format, bias=bias, activation=activation)
        elif found := [name for name in names if name in loaded]:
            info = client.get(found[0])  # Unlike the list, it refuses replicas that differ.
            check_fit(info, matrix.shape, bias is not None)
        else:
            return None
        remote = RemoteLinear(client, info, activation=None if format else activation)
        remote.weight = matrix.new_empty(0).detach()
        return remote

    if _swap(model, prefix, exclude, replace):
        return model
    if format:
        raise invalid("the model contains no linear layer to offload")
    raise Error(
        grpc.StatusCode.NOT_FOUND,
        f"no weight on the server is named {prefix!r} + a layer's name; pass format= to upload",
    )


def offload_experts(
    model: torch.nn.Module,
    client: Client,
    format: str | None = None,
    *,
    activation: str | Activation | None = None,
    prefix: str = "",
    exclude: str | Iterable[str] = (),
) -> torch.nn.Module:
    """Swaps the experts modules of `model` for `RemoteExperts`, in place, and returns `model`.

    The arguments are those of `offload`, but `activation` needs `format`.
    """
    loaded = set() if format else {info.name for info in client.list(prefix)}

    def replace(
        module: torch.nn.Module, _: torch.nn.Module, names: list[str]
    ) -> RemoteExperts | None:
        found = [name for name in names if format or f"{name}.down_proj" in loaded]
        if not holds_experts(module) or not found:
            return None
        return RemoteExperts.from_module(client, module, found[0], format, activation=activation)

    if _swap(model, prefix, exclude, replace):
        return model
    if not any(map(holds_experts, model.modules())) or format:
        raise invalid("the model contains no experts module to offload")
    raise Error(
        grpc.StatusCode.NOT_FOUND,
        f"no stack on the server is named {prefix!r} + an experts module's name + '.down_proj'; "
        "load the model with --fuse gate_up,experts, or pass format= to upload",
    )

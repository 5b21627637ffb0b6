"""Run a PyTorch model's linear layers on a blockgemm server. For inference only."""

import fnmatch
from collections.abc import Iterable
from typing import Any

import grpc
import torch

from blockgemm._client import Client
from blockgemm._errors import Error, invalid
from blockgemm._options import Activation
from blockgemm._results import WeightInfo

__all__ = ["RemoteLinear", "offload"]


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail aloud, where a detached result would train on in silence."""

    @staticmethod
    def forward(_: Any, x: torch.Tensor, layer: "RemoteLinear") -> torch.Tensor:
        return layer._multiply(x)

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("RemoteLinear is for inference and has no gradient")


class RemoteLinear(torch.nn.Module):
    """Stands in for `torch.nn.Linear`, with the weight and bias held by a server.

    Calls are pinned to the weight's version, so one that is replaced later is an error.

    Args:
        weight: The name of a weight on the server, or what an upload returned.
        activation: Q, in place of the weight's own.
    """

    weight: torch.Tensor

    def __init__(
        self,
        client: Client,
        weight: str | WeightInfo,
        *,
        activation: str | Activation | None = None,
    ) -> None:
        super().__init__()
        self.client = client
        self.info = client.get(weight) if isinstance(weight, str) else weight
        if self.info.l != 1:
            raise invalid(f"{self.info.name} is a stack of {self.info.l}; a layer is one matrix")
        self.in_features, self.out_features = self.info.k, self.info.n
        self.activation = activation
        # Models read their layers' `weight.dtype` and `weight.device`.
        self.register_buffer("weight", torch.empty(0), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _NoGradient.apply(x, self)
        return self._multiply(x)

    def extra_repr(self) -> str:
        return f"{self.info.name!r}, {self.in_features} -> {self.out_features}, {self.info.format}"

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        info = self.info
        y = self.client.gemm(info.name, x, version=info.version, activation=self.activation)
        return y.to(x.dtype)


def _matrix(module: torch.nn.Module, parent: torch.nn.Module) -> torch.Tensor | None:
    """The [N, K] weight of a layer that does nothing but multiply by it."""
    if isinstance(parent, torch.nn.MultiheadAttention | torch.nn.TransformerEncoderLayer):
        return None  # These read their children's weights and do not call them.
    if type(module).forward is torch.nn.Linear.forward:
        return module.get_parameter("weight") if "weight" in module._parameters else None
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return module.get_parameter("weight").T
    return None


def _find(
    weights: dict[str, WeightInfo], names: list[str], shape: torch.Size, has_bias: bool
) -> WeightInfo | None:
    info = next((weights[name] for name in names if name in weights), None)
    if info is not None and (info.shape, info.has_bias) != (tuple(shape), has_bias):
        raise invalid(
            f"{info.name} is {list(info.shape)} with bias={info.has_bias} on the server, "
            f"but {list(shape)} with bias={has_bias} in the model"
        )
    return info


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
    globs = [exclude] if isinstance(exclude, str) else list(exclude)
    loaded = {} if format else {info.name: info for info in client.list(prefix)}
    # Checkpoints are saved with or without the base model's name, such as GPT-2's "transformer".
    base = f"{getattr(model, 'base_model_prefix', '')}."

    swaps: list[tuple[torch.nn.Module, str, RemoteLinear]] = []
    for name, module in model.named_modules(remove_duplicate=False):
        parent_name, _, attribute = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        matrix = _matrix(module, parent)
        if not name or matrix is None or any(fnmatch.fnmatchcase(name, glob) for glob in globs):
            continue
        bias = module.bias
        if format:
            info: WeightInfo | None = client.upload(
                prefix + name, matrix, format=format, bias=bias, activation=activation
            )
        else:
            names = [prefix + each for each in (name, name.removeprefix(base), base + name)]
            info = _find(loaded, names, matrix.shape, bias is not None)
        if info is not None:
            remote = RemoteLinear(client, info, activation=None if format else activation)
            remote.weight = matrix.new_empty(0).detach()
            swaps.append((parent, attribute, remote))

    if not swaps and format:
        raise invalid("the model contains no linear layer to offload")
    if not swaps:
        raise Error(
            grpc.StatusCode.NOT_FOUND,
            f"no weight on the server is named {prefix!r} + a layer's name; pass format= to upload",
        )
    for parent, attribute, remote in swaps:
        setattr(parent, attribute, remote)
    return model

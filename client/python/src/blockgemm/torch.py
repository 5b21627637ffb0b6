"""Run a PyTorch model's linear layers and experts with blockgemm. For inference only."""

from collections.abc import Iterable

import grpc
import torch

from blockgemm._client import Client
from blockgemm._errors import Error, invalid
from blockgemm._modules import experts_swap, linear_swap
from blockgemm._modules.base import Site, quantization_of
from blockgemm._modules.experts import RemoteExperts, check_activation, replacing
from blockgemm._modules.layers import is_linear
from blockgemm._modules.linear import RemoteLinear
from blockgemm._modules.llama4 import route_in_block
from blockgemm._modules.mlp import fuse_mlp
from blockgemm._modules.stacks import holds_experts
from blockgemm._modules.survey import Report, Survey, report
from blockgemm._modules.versions import refresh
from blockgemm._operators.attach import attach
from blockgemm._operators.ordered import raise_pending
from blockgemm._options import Activation

__all__ = [
    "RemoteExperts",
    "RemoteLinear",
    "Report",
    "handle",
    "offload",
    "offload_experts",
    "raise_pending",
    "refresh",
    "report",
]


def offload(
    model: torch.nn.Module,
    client: Client,
    format: str | None = None,
    *,
    activation: str | Activation | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    prefix: str = "",
    model_name: str | None = None,
    exclude: str | Iterable[str] = (),
    placement: str = "auto",
    fuse: bool | str | Iterable[str] = False,
    timeout: float | None = None,
) -> torch.nn.Module:
    """Swaps the linear layers of `model` for `RemoteLinear`, in place, and returns `model`.

    Layers that cannot move stay, with a warning; `report` lists them. If anything fails, the
    model is left as it was. It keeps the version of the server's model until `refresh`.

    Args:
        format: Upload each layer in this format. Without it, attach to the weights that the server
            already has, as after `blockgemm load`, fused or not.
        activation: Q, in place of the format's default or the loaded weight's own.
        group_size, zero_points: For int4, as in `Client.upload`.
        prefix: Goes in front of each layer's name on the server.
        model_name: The model on the server to upload into or to attach to. By default it is the
            one that has these weights, or else a new one that is named for `prefix`.
        exclude: Patterns of layers to leave alone, such as "lm_head" or "layers.0".
        placement: "mapped" runs the kernels in this process, on the server's own copy of the
            weights. "remote" sends X to the server. "auto" is mapped where that is possible.
        fuse: "qkv" and "gate_up" make one product of those layers. "mlp" makes one call of a whole
            gated MLP. True means all three.
        timeout: Of each remote call, in seconds.
    """
    site = Site(client, placement, timeout)
    fusions = linear_swap.parse_fuse(fuse)
    survey = Survey(model, is_linear, exclude, model_name)
    layers = linear_swap.movable(survey, uploading=bool(format))
    if quantization := quantization_of(format, activation, group_size, zero_points):
        sources = linear_swap.upload(survey, layers, client, prefix, quantization, fusions)
    else:
        sources = linear_swap.find(survey, layers, client, prefix, fusions)
    if not sources and not format and (layers or not survey.why_left()):
        raise Error(
            grpc.StatusCode.NOT_FOUND,
            f"no weight on the server is named {prefix!r} + a layer's name; pass format= to upload",
        )
    if not sources and not survey.why_left():
        raise invalid("the model contains no linear layer to offload")

    stand_ins = linear_swap.stand_ins(survey, sources, site, None if format else activation)
    if fusions and all(source.is_whole for source in sources.values()):
        survey.notes.append(
            "nothing was fused: the model has no q, k and v, or gate and up, with one input"
            if format
            else "nothing was fused: load the model with --fuse qkv,gate_up"
        )
    survey.swap(stand_ins, "linear layers")
    if "mlp" in fusions:
        for module in model.modules():
            fuse_mlp(module)
    return model


def offload_experts(
    model: torch.nn.Module,
    client: Client,
    format: str | None = None,
    *,
    activation: str | Activation | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    prefix: str = "",
    model_name: str | None = None,
    exclude: str | Iterable[str] = (),
    placement: str = "auto",
    timeout: float | None = None,
) -> torch.nn.Module:
    """Swaps the experts modules of `model` for `RemoteExperts`, in place, and returns `model`.

    The arguments are those of `offload`, but `activation` needs `format`.
    """
    site = Site(client, placement, timeout)
    check_activation(format, activation)
    survey = Survey(model, holds_experts, exclude, model_name)
    readings = experts_swap.movable(survey, uploading=bool(format))
    if quantization := quantization_of(format, activation, group_size, zero_points):
        sources = experts_swap.upload(survey, readings, client, prefix, quantization)
    else:
        sources = experts_swap.find(survey, readings, client, prefix)
    stand_ins = {
        name: replacing(site, survey.found[name], readings[name], pair)
        for name, pair in sources.items()
    }
    survey.swap(stand_ins, "experts modules")
    for module in model.modules():
        route_in_block(module)
    return model


def handle(
    client: Client,
    weight: str,
    *,
    device: torch.device | str,
    placement: str = "auto",
    activation: str | Activation | None = None,
    timeout: float | None = None,
) -> torch.Tensor:
    """The tensor that stands for a weight in `torch.ops.blockgemm`, for calls with X on `device`.

    The other arguments are those of `offload`.
    """
    return attach(
        client, weight, device=device, placement=placement, activation=activation, timeout=timeout
    ).handle

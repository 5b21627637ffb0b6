"""`from_pretrained(path, quantization_config=BlockgemmConfig())` for the transformers library."""

import os
import re
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from grpc import StatusCode
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from blockgemm._client import Client
from blockgemm._errors import Error
from blockgemm._modules import experts_swap
from blockgemm._modules.layers import is_linear
from blockgemm._modules.stacks import holds_experts
from blockgemm._modules.survey import Survey
from blockgemm.torch import offload, offload_experts, report

__all__ = ["BlockgemmConfig"]

_NAME = "blockgemm"
_OF_QUANTIZED_LAYER = re.compile(
    r"(weight_scale\w*|weight_packed|_blocks|_scales?(_inv)?|\.scale)$"
)
_OF_KV_CACHE = re.compile(r"\.([qkv]|kv|output|prob_output)_scale$")


class BlockgemmConfig(QuantizationConfigMixin):
    """Attaches the model's linear layers and experts to what `blockgemm load` put on a server.

    Their tensors are not read. The server's token, if it has one, comes from BLOCKGEMM_TOKEN.

    Args:
        server: By default BLOCKGEMM_SERVER, or else that of `Client`.
        format: Load a dense checkpoint whole and upload it in this format, instead of attaching.
        activation, group_size, zero_points, prefix, model_name, exclude, placement, fuse, timeout:
            As in `offload`.
        shm, tls, copies: As in `Client`.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        format: str | None = None,
        activation: str | None = None,
        group_size: int | None = None,
        zero_points: bool = False,
        prefix: str = "",
        model_name: str | None = None,
        exclude: str | Iterable[str] = (),
        placement: str = "auto",
        fuse: bool | str = False,
        timeout: float | None = None,
        shm: bool = False,
        tls: bool | str | None = None,
        copies: int | None = None,
    ) -> None:
        self.quant_method = _NAME
        self.server, self.shm, self.tls, self.copies = server, shm, tls, copies
        self.format, self.activation, self.fuse = format, activation, fuse
        self.prefix, self.placement, self.timeout = prefix, placement, timeout
        self.model_name, self.group_size, self.zero_points = model_name, group_size, zero_points
        self.exclude = [exclude] if isinstance(exclude, str) else list(exclude)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _has_movable_experts(model: Any, config: BlockgemmConfig) -> bool:
    survey = Survey(model, holds_experts, config.exclude, None)
    try:
        return bool(survey.found and experts_swap.movable(survey, uploading=bool(config.format)))
    except Error:
        if config.format:
            raise
        _warn(f"the experts stay local: {survey.why_left()}")
        return False


class _Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self.quantization_config.format:
            if self.pre_quantized:
                message = "format is for dense checkpoints; give this one to `blockgemm load`"
                raise Error(StatusCode.INVALID_ARGUMENT, message)
            return
        with torch.device("cpu"):  # In place of transformers' meta.
            self._offload(model)
        self._skip_moved_tensors(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.quantization_config.format:
            self._offload(model)
            return model
        del model.state_dict, model._adjust_missing_and_unexpected_keys
        devices = {parameter.device for parameter in model.parameters() if parameter.numel()}
        if len(devices) == 1:  # Over several, each layer follows its first input.
            for name in report(model).moved:
                model.get_submodule(name).to(*devices)
        return model

    def _offload(self, model: Any) -> None:
        config = self.quantization_config
        address = config.server or os.environ.get("BLOCKGEMM_SERVER", "").strip()
        token = os.environ.get("BLOCKGEMM_TOKEN", "").strip() or None
        settings = {key: getattr(config, key) for key in ("shm", "tls", "copies")}
        client = Client(*filter(None, [address]), token=token, **settings)
        shared = (
            "group_size",
            "zero_points",
            "prefix",
            "model_name",
            "exclude",
            "placement",
            "timeout",
        )
        options = {key: getattr(config, key) for key in shared}
        steps: dict[str, Callable[..., object]] = {}
        if _has_movable_experts(model, config):
            activation = config.activation if config.format else None
            steps["experts"] = partial(offload_experts, activation=activation)
        if not steps or Survey(model, is_linear, config.exclude, None).found:
            steps["linear layers"] = partial(
                offload, activation=config.activation, fuse=config.fuse
            )
        absent: dict[str, Error] = {}
        for kind, step in steps.items():  # A server may hold only the experts, or all but them.
            try:
                step(model, client, config.format, **options)
            except Error as error:
                if error.code != StatusCode.NOT_FOUND:
                    raise
                absent[kind] = error
        if len(absent) == len(steps):
            raise next(iter(absent.values()))
        for kind, cause in absent.items():
            _warn(f"the {kind} stay local: {cause.message}")
        if config.activation and not config.format and "experts" in steps.keys() - absent:
            _warn("activation is for linear layers: experts keep the Q that they were loaded with")

    def _skip_moved_tensors(self, model: Any) -> None:
        """Until the model is loaded. No hook shows a quantizer which tensors went unread."""
        moved = tuple(f"{name}." for name in report(model).moved)
        state_dict, adjust = model.state_dict, model._adjust_missing_and_unexpected_keys
        base = f"{model.base_model_prefix}."

        def quiet_state_dict(*arguments: Any, **options: Any) -> Any:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                return state_dict(*arguments, **options)

        def check_unread(loading: Any) -> None:
            adjust(loading)
            unread = loading.unexpected_keys
            unread -= {
                key for key in unread if key.startswith(moved) or (base + key).startswith(moved)
            }
            for key in sorted(unread) if self.pre_quantized else ():
                if _OF_QUANTIZED_LAYER.search(key) and not _OF_KV_CACHE.search(key):
                    raise Error(
                        StatusCode.NOT_FOUND,
                        f"the layer of {key} is quantized, so it cannot stay local, but it is "
                        "excluded or not on the server; load the whole checkpoint",
                    )

        model.state_dict, model._adjust_missing_and_unexpected_keys = quiet_state_dict, check_unread


def _merge(checkpoints: Any, callers: Any) -> Any:
    """transformers would refuse any config but the checkpoint's own."""
    return callers if isinstance(callers, BlockgemmConfig) else _stock_merge(checkpoints, callers)


auto.register_quantization_config(_NAME)(BlockgemmConfig)
auto.register_quantizer(_NAME)(_Quantizer)
_stock_merge = auto.AutoHfQuantizer.merge_quantization_configs
auto.AutoHfQuantizer.merge_quantization_configs = staticmethod(_merge)

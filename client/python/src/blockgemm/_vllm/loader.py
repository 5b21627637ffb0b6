"""The steps of an engine's start."""

import collections
import copy
import dataclasses
import functools
import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import vllm
from vllm import distributed, envs
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import (
    BaseModelLoader,
    DefaultModelLoader,
    ShardedStateLoader,
    get_model_loader,
)
from vllm.platforms import current_platform

from blockgemm._client import Client
from blockgemm._errors import invalid
from blockgemm._operators.attach import Attached, attach
from blockgemm._results import WeightInfo
from blockgemm._upload import Uploads
from blockgemm._vllm import server
from blockgemm._vllm.claims import Claims
from blockgemm._vllm.methods import (
    BlockgemmExpertsMethod,
    BlockgemmLinearMethod,
    check_remote_calls,
)
from blockgemm._vllm.settings import NAME, Settings
from blockgemm._vllm.shard import Shard, fingerprint
from blockgemm._vllm.weights import Weight

_log = logging.getLogger("vllm.blockgemm")

_UPLOADS_AT_ONCE = 4
_LEAST_TIMEOUT_SECONDS = 60
# Raise it whenever the same checkpoint and settings would come to give other weights.
_REVISION = 1


class Loader(BaseModelLoader):
    """Wraps the loader that --load-format names."""

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """What the server holds of this model on this GPU already.

        vLLM measures for itself what the server takes from here on.
        """
        self._prepare(vllm_config)
        if not server.named_address():
            return 0
        shard = self._find_shard()
        with shard.client:
            weights = list(shard.weights.values())
            if weights and self._attach(shard.client, weights[0]).placement == "mapped":
                return sum(weight.device_bytes for weight in weights)
        return 0

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        self._prepare(vllm_config)
        if _is_draft(vllm_config, model_config):
            _log.info("blockgemm leaves the draft model to vLLM")
            return self._stock.load_model(vllm_config, model_config, prefix)
        if model_config.dtype != torch.bfloat16:
            _log.warning(
                "The model's type is %s, but blockgemm rounds activations that it does not "
                "quantize to bfloat16",
                model_config.dtype,
            )
        self._shard = self._find_shard()
        self._claims = Claims(self._settings, server_has_them=bool(self._shard.weights))
        return super().load_model(vllm_config, model_config, prefix)

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        with self._claims.watching(vllm_config.quant_config):
            model = super().create_model(vllm_config, model_config, prefix)
        self._report_left()
        self._claims.check_routers(model)
        goes_by_fingerprint = bool(server.named_address()) and not self._settings.checkpoint_id
        if goes_by_fingerprint and getattr(model, "secondary_weights", None):
            raise invalid(
                f"{model_config.model} takes weights from further files too, which its "
                f"fingerprint does not cover; give it a name in {NAME}.checkpoint_id"
            )
        if not self._claims.taken:
            raise invalid(f"no layer can run on the server: {'; '.join(self._claims.left)}")
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        began, shard = time.monotonic(), self._shard
        verb = "attached to" if shard.weights else "loaded"
        if shard.weights:  # Other strategies read whole files.
            self._stock.load_config.safetensors_load_strategy = "lazy"
        if self._settings.format:  # vLLM looks for missing tensors only in a dense model.
            model_config = copy.copy(model_config)
            model_config.quantization = None
        self._stock.load_weights(model, model_config)

        taken, self._claims.taken = self._claims.taken, {}
        layers = {
            layer: taken[layer].take_weights(name)
            for name, layer in model.named_modules()
            if layer in taken
        }
        wanted = {shard.name(each.name): each for weights in layers.values() for each in weights}
        if not shard.weights:
            with shard.uploads() as target, ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
                infos = list(pool.map(functools.partial(self._upload, target), wanted.values()))
            shard.seal(infos)
        for name in wanted.keys() | shard.weights.keys():
            if not (name in wanted and name in shard.weights):
                raise shard.foreign(f"only one of the two has {name}")
            if not wanted[name].fits(shard.weights[name]):
                raise shard.foreign(f"{name} has another shape")

        attached = {name: self._attach(shard.client, info) for name, info in shard.weights.items()}
        for layer, weights in layers.items():
            is_linear = isinstance(layer, LinearBase)
            method: Any = BlockgemmLinearMethod if is_linear else BlockgemmExpertsMethod
            method(layer, *(attached[shard.name(each.name)] for each in weights))
        if any(weight.placement == "remote" for weight in attached.values()):
            check_remote_calls(model, shard.client, self._device)
        self._report_attached(verb, list(attached.values()), time.monotonic() - began)

    def download_model(self, model_config: Any) -> None:
        stock_config = dataclasses.replace(self.load_config, load_format="auto")
        get_model_loader(stock_config).download_model(model_config)

    def reload_model(self, *_: Any, **__: Any) -> None:
        raise invalid("weights on a blockgemm server cannot be reloaded; restart the engine")

    def _prepare(self, vllm_config: Any) -> None:
        self._config = vllm_config
        self._settings = Settings.parse(vllm_config.additional_config)
        self._device = torch.empty(0, device=vllm_config.device_config.device).device
        stock_config = copy.copy(self.load_config)
        stock_config.load_format = self._settings.load_format
        self._stock = get_model_loader(stock_config)
        has_own_steps = type(self._stock).load_model is not BaseModelLoader.load_model
        if has_own_steps or isinstance(self._stock, ShardedStateLoader):
            raise invalid(f"--load-format {stock_config.load_format} holds vLLM's repacked weights")

    def _find_shard(self) -> Shard:
        identity = self._identity()  # It may download the model, so it comes first.
        if server.named_address():
            client = server.connect(self._settings, distributed.get_world_group().rank)
        else:
            client = server.start(self._settings, self._device)
        return Shard(client, self._config.model_config.model, identity)

    def _identity(self) -> object:
        """All that decides which weights this rank has, and their values."""
        model, parallel = self._config.model_config, self._config.parallel_config
        settings, attention = self._settings, self._config.attention_config
        described = model.hf_config.to_dict()
        for incidental in ("_name_or_path", "transformers_version"):
            described.pop(incidental, None)
        groups = [distributed.get_tp_group(), distributed.get_pp_group()]
        experts = None
        if model.is_moe:  # Data-parallel engines share out the experts too.
            groups += [distributed.get_dp_group(), distributed.get_pcp_group()]
            experts = [
                parallel.enable_expert_parallel,
                parallel.expert_placement_strategy,
                parallel.enable_eplb,
                parallel.all2all_backend,
                self._config.lora_config is not None,
            ]
        return [
            [_REVISION, vllm.__version__, settings.checkpoint_id or self._fingerprint()],
            [described, model.dtype, model.model_impl, model.convert_type],
            [settings.format, settings.activation, settings.layers, settings.excluded],
            [settings.group_size, settings.zero_points, settings.load_format == "dummy"],
            # Some attention kernels have a projection's rows reordered as they are loaded.
            [attention.backend, attention.backend_per_kind],
            [current_platform.get_device_capability(), envs.VLLM_PP_LAYER_PARTITION],
            getattr(model.multimodal_config, "mm_encoder_tp_mode", None),
            [(group.rank_in_group, group.world_size) for group in groups],
            [parallel.decode_context_parallel_size, experts],
        ]

    def _fingerprint(self) -> str:
        if not isinstance(self._stock, DefaultModelLoader):
            raise invalid(
                f"--load-format {self._settings.load_format} reads no local files, by which to "
                f"tell this checkpoint from another; give it a name in {NAME}.checkpoint_id"
            )
        model = self._config.model_config
        _, files, *_ = self._stock._prepare_weights(model.model, None, model.revision, True, None)
        return fingerprint(files)

    def _upload(self, target: Uploads, weight: Weight) -> WeightInfo:
        name = self._shard.name(weight.name)
        info = server.patiently(
            lambda: weight.upload(target, name, self._settings), self._settings.retry_seconds
        )
        weight.release()
        return info

    def _attach(self, client: Client, info: WeightInfo) -> Attached:
        return attach(
            client,
            info,
            device=self._device,
            placement=self._settings.placement,
            timeout=max(self._settings.retry_seconds, _LEAST_TIMEOUT_SECONDS),
            retry_seconds=self._settings.retry_seconds,
        )

    def _report_left(self) -> None:
        for reason, names in self._claims.left.items():
            kinds = collections.Counter(re.sub(r"\b\d+\b", "*", name) for name in names)
            listed = ", ".join(f"{kind} ({count})" for kind, count in kinds.items())
            _log.info("blockgemm leaves to vLLM %s: %s", listed, reason)
        for glob in self._claims.unmatched:
            _log.warning("%s.exclude has %r, which matches no layer of this rank", NAME, glob)

    def _report_attached(self, verb: str, weights: list[Attached], seconds: float) -> None:
        size = sum(weight.info.device_bytes for weight in weights) / 2**30
        placements = " and ".join(sorted({weight.placement for weight in weights}))
        _log.info(
            "blockgemm %s %d weights (%.2f GiB) under %s in %.1f s; calls are %s",
            *(verb, len(weights), size, self._shard.prefix, seconds, placements),
        )
        if reason := next(filter(None, (weight.reason for weight in weights)), None):
            _log.warning("blockgemm's calls are remote, which is slower: %s", reason)


def _is_draft(vllm_config: Any, model_config: Any) -> bool:
    """A draft model comes from other files, or is another part of the same ones."""
    if (speculative := vllm_config.speculative_config) is None:
        return False
    target = speculative.target_model_config
    return (model_config.model, model_config.architectures) != (target.model, target.architectures)

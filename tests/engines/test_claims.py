"""Experts that must stay with vLLM, under settings that no engine on the CPU starts with."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source

from blockgemm._vllm.claims import Claims
from blockgemm._vllm.settings import Settings

pytestmark = pytest.mark.vllm


class Fp8MoEMethod:
    def create_weights(self):
        pass


def experts(has_hash_routing=False, **sizes):
    sizes = dict.fromkeys(["tp_size", "pcp_size", "dp_size", "ep_size", "sp_size"], 1) | sizes
    parallel = FusedMoEParallelConfig(
        **sizes | dict.fromkeys(["tp_rank", "pcp_rank", "dp_rank", "ep_rank"], 0),
        use_ep=sizes["ep_size"] > 1,
        all2all_backend="allgather_reducescatter",
        enable_eplb=False,
    )
    layer = fused_moe.RoutedExperts.__new__(fused_moe.RoutedExperts)
    torch.nn.Module.__init__(layer)
    layer.apply_router_weight_on_input = False
    layer.moe_config = fused_moe.FusedMoEConfig(
        num_experts=4,
        experts_per_token=2,
        hidden_dim=128,
        intermediate_size=128,
        num_local_experts=4,
        num_logical_experts=4,
        activation=fused_moe.MoEActivation.SILU,
        device="cpu",
        routing_method=RoutingMethodType.Default,
        moe_parallel_config=parallel,
        in_dtype=torch.bfloat16,
        has_hash_routing=has_hash_routing,
    )
    return layer


def claims_of(layer, get_quant_method=lambda *_: Fp8MoEMethod()):
    claims = Claims(Settings(), server_has_them=False)
    config = SimpleNamespace(get_quant_method=get_quant_method)
    with claims.watching(config):
        assert isinstance(config.get_quant_method(layer, "experts"), Fp8MoEMethod)
    return claims


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({"dp_size": 2, "ep_size": 2}, True),
        ({"pcp_size": 2}, True),
        ({"pcp_size": 2, "ep_size": 2}, False),
        ({"has_hash_routing": True, "tp_size": 2}, True),
        ({"has_hash_routing": True, "dp_size": 2}, False),
        ({"has_hash_routing": True, "sp_size": 2, "ep_size": 2}, False),
    ],
)
def test_only_experts_that_get_all_their_tokens_are_taken(options, is_taken):
    claims = claims_of(experts(**options))
    assert (bool(claims.taken), bool(claims.left)) == (is_taken, not is_taken)


def test_a_router_that_looks_for_images_among_gathered_tokens_is_refused(fails):
    runner = torch.nn.Module()
    runner.routed_experts, runner.router = experts(dp_size=2), SimpleNamespace(bias_vl=None)
    claims = claims_of(runner.routed_experts)
    claims.check_routers(runner)
    runner.router.bias_vl = torch.zeros(4)
    with fails("INVALID_ARGUMENT", "routed by token ids"):
        claims.check_routers(runner)


def test_a_method_that_insists_on_its_kernel_is_left():
    def get_quant_method(*_):
        assert not is_requantization_source()
        return Fp8MoEMethod()

    assert not claims_of(experts(), get_quant_method).taken

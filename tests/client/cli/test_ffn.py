import numpy as np
import pytest
from oracle import Layer, normal

LAYER = Layer("mxfp4", "none")
X = normal(6, 96)
IDS, P = LAYER.routing(6).values()
ROUTED = ("--expert-ids", "ids.npy", "--expert-weights", "p.npy")


@pytest.fixture
def ffn(cli, client, tmp_path):
    LAYER.upload(client)

    def run(*flags, fails=False, **arrays):
        for name, array in ({"x": X, "ids": IDS, "p": P} | arrays).items():
            np.save(tmp_path / name, array)
        message = cli("ffn", "gate_up", "down", "x.npy", "-o", "y.npy", *flags, fails=fails)
        return message if fails else np.load(tmp_path / "y.npy")

    return run


@pytest.mark.parametrize(("dtype", "order"), [("<i8", "C"), ("<i4", "F"), (">i8", "F")])
def test_routing_in_any_order_and_type(ffn, dtype, order):
    ids, p = IDS.reshape(2, 3, 3).astype(dtype, order=order), P.reshape(2, 3, 3).astype("f8")
    y = ffn(*ROUTED, x=X.reshape(2, 3, 96), ids=ids, p=p)
    assert y.shape == (2, 3, 40)
    LAYER.check(y.reshape(6, 40), X, IDS, P)


def test_gating_flags_on_a_dense_layer(ffn, client):
    dense = Layer("nvfp4", "none", experts=1)
    gate_up, down = dense.upload(client)
    gating = {"gating": "clamped_swiglu", "gate_layout": "interleaved"}
    gating |= {"gating_alpha": 1.5, "gating_limit": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in gating.items()]
    dense.check(ffn(*flags, "--down-version", down.version), X, **gating)
    assert "FAILED_PRECONDITION" in ffn("--down-version", gate_up.version, fails=True)


def test_mistakes_are_named(ffn):
    assert "--expert-weights" in ffn(*ROUTED[:2], fails=True)
    assert "gelu_tanh" in ffn(*ROUTED, "--gating", "relu", fails=True)
    assert "int32 or int64" in ffn(*ROUTED, ids=P, fails=True)
    assert "[3, 6]" in ffn(*ROUTED, ids=IDS.T, p=P.T, fails=True)
    assert "[6, 2]" in ffn(*ROUTED, p=P[:, :2], fails=True)
    assert "no expert" in ffn(*ROUTED, ids=IDS + (1 << 32), fails=True)

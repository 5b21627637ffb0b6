"""Torch models keep one version of the server's model, on every path, until they refresh."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import blockgemm

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
remote = pytest.importorskip("blockgemm.torch")
pytest.importorskip("blockgemm._mapped", reason="built without Python's headers")

UPDATES = 200
LAYERS, WIDTH = 4, 32
PLACEMENTS = ["mapped", "remote"]


@pytest.fixture(scope="module")
def server(start_server):
    with start_server("--share-weights", "--shm") as running:
        yield running


@pytest.fixture(scope="module")
def device(pytestconfig):
    return pytestconfig.getoption("--device").replace("hip", "cuda")


class Network(torch.nn.Module):
    """Every layer of version `serial` answers with `serial`, so a pass shows what each one used."""

    def __init__(self, serial=0, device="cpu"):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, 8) for _ in range(LAYERS))
        for layer in self.layers:
            layer.weight.data.fill_(2.0 ** (serial % 8) / WIDTH)
            layer.bias.data.fill_(serial - 2.0 ** (serial % 8))
        self.requires_grad_(False).to(device)

    def forward(self, x):
        return torch.cat([layer(x) for layer in self.layers])


def versions(network, forward=None):
    x = torch.ones(WIDTH, device=next(network.parameters()).device)
    return set((network if forward is None else forward)(x).tolist())


def commit(client, serial):
    with client.update("m") as update:
        for name, layer in Network(serial).layers.named_children():
            update.upload(f"m/layers.{name}", layer.weight, bias=layer.bias, format="mxfp8")


def attach(client, device="cpu", **options):
    return remote.offload(Network(device=device), client, prefix="m/", **options)


@pytest.mark.filterwarnings("ignore:refresh could not")
def test_no_forward_pass_mixes_two_versions(server, client, device, eventually):
    commit(client, 0)
    done = threading.Event()
    passes = threading.Semaphore(0)
    attached = threading.Barrier(4, timeout=120)

    def work(placement, shm):
        with blockgemm.Client(server.address, shm=shm) as own:
            network = attach(own, device, placement=placement)
            attached.wait()
            seen = []
            while True:
                last = done.is_set()
                remote.refresh(network)
                (version,) = versions(network) | versions(network)
                seen.append(version)
                passes.release()
                if last:
                    return seen

    with ThreadPoolExecutor(3) as pool:
        paths = [("mapped", False), ("remote", True), ("remote", False)]
        workers = [pool.submit(work, *path) for path in paths]
        try:
            attached.wait()
            for serial in range(1, UPDATES + 1):
                assert passes.acquire(timeout=60), [each.result(0) for each in workers]
                commit(client, serial)
        finally:
            done.set()
    for worker in workers:
        seen = worker.result()
        print(f"{len(seen)} steps saw {len(set(seen))} versions")
        assert seen == sorted(seen)
        assert seen[-1] == UPDATES
        assert len(set(seen)) > 2
    gc.collect()
    eventually(lambda: server.metric("blockgemm_weight_bytes") == client.models()[0].device_bytes)


def test_an_update_in_place_hides_a_model_that_offload_named(client, fails):
    remote.offload(Network(1), client, "mxfp8", prefix="m/")
    with client.update("m", in_place=True, keep_others=True) as update:
        layer = Network(2).layers[0]
        update.upload("m/layers.0", layer.weight, bias=layer.bias, format="mxfp8")
        with fails("FAILED_PRECONDITION", "not whole"):
            attach(client)


def test_a_refresh_does_not_straddle_a_first_commit(client, monkeypatch):
    for name, layer in Network(1).layers.named_children():
        client.upload(f"m/layers.{name}", layer.weight, bias=layer.bias, format="mxfp8")
    network, get = attach(client, placement="mapped"), client.get

    def get_then_commit(name):
        monkeypatch.undo()
        info = get(name)
        commit(client, 2)
        return info

    monkeypatch.setattr(client, "get", get_then_commit)
    remote.refresh(network)
    assert versions(network) == {2}


@pytest.mark.filterwarnings("ignore:refresh could not")
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_each_copy_keeps_its_version_until_it_refreshes(client, device, placement):
    commit(client, 1)
    network = attach(client, device, placement=placement)
    twin = copy.deepcopy(network)
    compiled = torch.compile(network, backend="aot_eager", fullgraph=True)
    assert versions(network, compiled) == {1}
    commit(client, 2)
    assert versions(network) == {1}
    assert remote.refresh(network) == [f"m/layers.{index}" for index in range(LAYERS)]
    assert (versions(network), versions(network, compiled), versions(twin)) == ({2}, {2}, {1})
    assert network.layers[0].bias.tolist() == [-2] * 8
    assert network.layers[0].placement == placement
    assert remote.refresh(network) == []


@pytest.mark.filterwarnings("error")
def test_mapped_weights_keep_their_addresses_and_so_their_graphs(
    server, client, device, eventually
):
    commit(client, 1)
    network = attach(client, device, placement="mapped")
    x = torch.ones(WIDTH, device=device)
    y, bias = network(x), network.layers[0].bias

    def replay():
        y.copy_(network(x))
        bias.copy_(network.layers[0].bias)

    if device != "cpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replay()
        replay = graph.replay
    for serial in range(2, 6):
        commit(client, serial)
        replay()
        assert set(y.tolist()) == {serial - 1}
        old = network.layers[0]._attached
        remote.refresh(network)
        replay()
        assert set(y.tolist()) == versions(network) == {serial}
        assert set(bias.tolist()) == {serial - 2**serial}
        with pytest.raises(blockgemm.Error, match="a newer one"):
            old.gemm(x)
    del old
    gc.collect()
    eventually(lambda: server.metric("blockgemm_weight_bytes") == client.models()[0].device_bytes)


def test_an_interrupt_does_not_stop_a_refresh_halfway(client, device, monkeypatch):
    commit(client, 1)
    network, take_over = attach(client, device, placement="mapped"), blockgemm._mapped.take_over
    commit(client, 2)

    def interrupted(weight):
        monkeypatch.undo()
        take_over(weight)
        raise KeyboardInterrupt

    monkeypatch.setattr(blockgemm._mapped, "take_over", interrupted)
    with pytest.raises(KeyboardInterrupt):
        remote.refresh(network)
    assert versions(network) == {2}


@pytest.mark.parametrize("enabled", [True, False])
def test_a_refresh_pauses_the_collector_and_leaves_it_as_it_was(client, monkeypatch, enabled):
    commit(client, 1)
    network, seen = attach(client, placement="mapped"), []
    commit(client, 2)

    def interrupted(_):
        seen.append(gc.isenabled())
        raise KeyboardInterrupt

    try:
        (gc.enable if enabled else gc.disable)()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(client, "hold", interrupted)
            remote.refresh(network)
        assert (seen, gc.isenabled()) == ([False], enabled)
        remote.refresh(network)
        assert (versions(network), gc.isenabled()) == ({2}, enabled)
    finally:
        gc.enable()


def test_large_tensors_go_from_their_device_to_the_same_version(client, device):
    weight, bias = torch.randn(2049, 2049).bfloat16(), torch.randn(2049)
    infos = [
        client.upload("w", weight.to(each).T, bias=bias.to(each), format="int4")
        for each in ("cpu", device)
    ]
    assert (
        infos[0]
        == infos[1]
        == client.upload("w", weight.T.float().numpy(), bias=bias, format="int4")
    )


@pytest.mark.filterwarnings("ignore:refresh could not")
def test_a_refresh_to_another_format_maps_anew(client, device):
    commit(client, 1)
    network = attach(client, device, placement="mapped")
    remote.offload(Network(2), client, "fp8_block", activation="none", prefix="m/")
    remote.refresh(network)
    assert versions(network) == versions(attach(client, device, placement="mapped"))
    assert network.layers[0].info.format == "fp8_block"


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_refresh_that_fails_leaves_the_old_version(client, fails, placement):
    commit(client, 1)
    network = attach(client, placement=placement)
    commit(client, 2)
    with client.update("m", keep_others=True) as update:
        update.upload("m/layers.3", torch.ones(4, WIDTH), bias=torch.ones(4), format="mxfp8")
    with fails("FAILED_PRECONDITION", r"m/layers.3 is now \[4, 32\]"):
        remote.refresh(network)
    client.delete("m/layers.3")
    with fails("FAILED_PRECONDITION", "not whole"):
        remote.refresh(network)
    with fails("FAILED_PRECONDITION", "not whole"):
        attach(client)
    assert versions(network) == {1}


def test_a_lost_call_for_a_bias_leaves_the_old_version(client, fails, monkeypatch):
    commit(client, 1)
    network = attach(client, placement="remote")
    before = network.layers[1].bias.tolist()
    commit(client, 3)

    def lost(*_):
        raise blockgemm.Error(grpc.StatusCode.UNAVAILABLE, "the connection was lost")

    with monkeypatch.context() as patch, fails("UNAVAILABLE"):
        patch.setattr("blockgemm._operators.remote.RemoteRoute.gemm", lost)
        remote.refresh(network)
    assert (versions(network), network.layers[1].bias.tolist()) == ({1}, before)
    remote.refresh(network)
    assert (versions(network), network.layers[1].bias.tolist()) == ({3}, [-5] * 8)


def test_two_attachments_cannot_straddle_an_update(client, fails):
    commit(client, 1)
    network = attach(client, exclude="layers.3", placement="remote")
    commit(client, 2)
    with fails("FAILED_PRECONDITION", "refresh first"):
        remote.offload(network, client, prefix="m/", placement="remote")
    remote.refresh(network)
    assert versions(remote.offload(network, client, prefix="m/", placement="remote")) == {2}


def test_offload_is_one_update(client, fails):
    options = {"format": "mxfp8", "prefix": "m/", "placement": "remote"}
    first = remote.offload(Network(1), client, **options)
    broken = Network(2)
    broken.layers[3].weight.fill_(torch.nan)
    with fails("INVALID_ARGUMENT"):
        remote.offload(broken, client, **options)
    assert versions(attach(client)) == {1}
    second = remote.offload(Network(2), client, **options)
    assert (versions(first), versions(second)) == ({1}, {2})
    assert [model.name for model in client.models()] == ["m"]


@pytest.mark.parametrize("model_name", [None, "named"])
def test_only_a_model_that_its_user_named_refuses_single_changes(client, fails, model_name):
    network = remote.offload(Network(1), client, "mxfp8", prefix="m/", model_name=model_name)
    layer = Network(2).layers[0]
    client.upload("m/layers.0", layer.weight, bias=layer.bias, format="mxfp8")
    if model_name:
        with fails("FAILED_PRECONDITION", '"named" is not whole'):
            attach(client)
    else:
        assert remote.refresh(network) == ["m/layers.0"]
        assert versions(network) == versions(attach(client)) == {1, 2}


def test_attaching_by_name_takes_no_other_models_weights(client, fails):
    commit(client, 1)
    assert versions(attach(client, model_name="m")) == {1}
    with fails("NOT_FOUND", 'no model is named "other"'):
        attach(client, model_name="other")


def test_offload_without_room_for_both_says_so(start_server, client):
    commit(client, 1)
    room = client.models()[0].device_bytes * (LAYERS + 1) // LAYERS
    with (
        start_server("--max-weight-bytes", str(room)) as small,
        blockgemm.Client(small.address) as own,
    ):
        remote.offload(Network(1), own, "mxfp8")
        with pytest.warns(RuntimeWarning, match="weight by weight"):
            assert versions(remote.offload(Network(2), own, "mxfp8")) == {2}
        assert own.models()[0].whole


def test_a_server_from_before_models(server_without_models, client):
    with blockgemm.Client(server_without_models) as old:
        network = remote.offload(Network(1), old, "mxfp8", prefix="m/", placement="remote")
        remote.offload(Network(2), old, "mxfp8", prefix="m/", placement="remote")
        assert len(remote.refresh(network)) == LAYERS
        assert versions(network) == versions(attach(old, placement="remote")) == {2}
    assert client.models() == []

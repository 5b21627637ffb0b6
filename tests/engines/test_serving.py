"""An engine's life beside its server: attaching, refusing, waiting and ending."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import huggingface_hub
import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from small_models import distance, generate, is_projection, quantize, write_dense, write_quantized

pytestmark = pytest.mark.vllm

SCHEME = "modelopt_nvfp4"
PATIENCE_SECONDS = 1200


def versions(client):
    return {each.name: each.version for each in client.list()}


def test_a_second_engine_takes_the_weights_from_the_server(engine, client, tmp_path):
    write_quantized(tmp_path, "qwen3_moe", SCHEME)
    settings = {"checkpoint_id": "the same"}
    with engine(tmp_path, settings) as llm:
        first = generate(llm)
    held = versions(client)

    tensors = load_file(tmp_path / "model.safetensors")
    wiped = {name: torch.zeros_like(t) if "_proj." in name else t for name, t in tensors.items()}
    save_file(wiped, tmp_path / "wiped")
    (tmp_path / "wiped").rename(tmp_path / "model.safetensors")
    with engine(tmp_path, settings) as llm:
        assert generate(llm) == first
    assert versions(client) == held


def test_another_model_of_the_same_shapes_is_never_taken(engine, client, tmp_path, fails):
    for seed in (0, 1):  # The same path, sizes and time.
        model = write_quantized(tmp_path, "llama", SCHEME, seed)
        os.utime(tmp_path / "model.safetensors", (0, 0))
        before = versions(client)
        with engine(tmp_path) as llm:
            assert distance(generate(llm), model) < 0.03
    whole = versions(client)
    victim = client.get(min(whole.keys() - before.keys()))

    client.upload(victim.name, np.ones(victim.shape, np.float32), format="nvfp4")
    with fails("FAILED_PRECONDITION", "not this model's: some have changed"), engine(tmp_path):
        pass
    client.delete(victim.name)
    with engine(tmp_path):
        assert versions(client) == whole


def test_dummy_weights_are_never_taken_for_the_checkpoints(engine, client, tmp_path):
    model = write_dense(tmp_path, "llama", "nvfp4")
    settings = {"format": "nvfp4", "checkpoint_id": "the same"}
    with engine(tmp_path, settings, load_format="dummy"):
        pass
    with engine(tmp_path, settings) as llm:
        assert distance(generate(llm), model) < 0.03


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        ("mlp.experts.1.up_proj", "lacks some or all of model.layers.1.mlp.experts"),
        ("self_attn.k_proj", "not initialized from checkpoint.*qkv_proj"),
        ("input_layernorm", "not initialized from checkpoint.*input_layernorm"),
    ],
)
def test_a_dense_checkpoint_that_lacks_a_tensor_is_not_loaded(
    engine, client, tmp_path, absent, message
):
    write_dense(tmp_path, "qwen3_moe", "mxfp8")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[f"model.layers.1.{absent}.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "rest")
    (tmp_path / "rest").rename(tmp_path / "model.safetensors")
    with pytest.raises(Exception, match=message), engine(tmp_path, {"format": "mxfp8"}):
        pass
    assert client.list() == []


@pytest.mark.parametrize("enable_lora", [False, True])
def test_no_token_is_made_after_a_failed_call(engine, client, tmp_path, monkeypatch, enable_lora):
    """On a GPU, a replayed graph only leaves its failure to be picked up."""
    write_quantized(tmp_path, "llama", SCHEME)

    def raise_pending(_):
        raise TimeoutError

    with engine(tmp_path, {"placement": "remote"}, enable_lora=enable_lora) as llm:
        monkeypatch.setattr("blockgemm._vllm.methods.raise_pending", raise_pending)
        with pytest.raises(TimeoutError):
            generate(llm)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {}, "is not quantized, so name a format"),
        ({"fromat": "mxfp8"}, {}, "blockgemm.fromat is no setting"),
        ({"format": "fp7"}, {}, "blockgemm.format is 'fp7'; it must be one of mxfp4"),
        ({"format": "mxfp8", "shm": "false"}, {}, "blockgemm.shm is 'false'; it must be bool"),
        ({"format": "mxfp8"}, {"cpu_offload_gb": 1}, "--cpu-offload-gb does not work"),
        ({"format": "mxfp8", "layers": "experts"}, {}, "no layer can run on the server"),
    ],
)
def test_what_cannot_work_is_refused(engine, client, tmp_path, fails, settings, arguments, message):
    write_dense(tmp_path, "llama", "mxfp8")
    with fails("INVALID_ARGUMENT", message), engine(tmp_path, settings, **arguments):
        pass


def test_remote_experts_ride_out_a_restart(engine, start_server, tmp_path, monkeypatch):
    write_dense(tmp_path / "model", "qwen3_moe", "mxfp8")
    address = f"unix:{tmp_path}/socket"
    monkeypatch.setenv("BLOCKGEMM_SERVER", address)
    flags = ["--listen", address, "--store", tmp_path / "store"]
    servers = [start_server(*flags)]
    restart = threading.Timer(2, lambda: servers.append(start_server(*flags)))

    def kill_once(*_):
        if servers[0].process.poll() is None:
            servers[0].process.kill()
            servers[0].process.wait()
            restart.start()

    settings = {"format": "mxfp8", "layers": "experts", "placement": "remote"}
    try:
        with engine(tmp_path / "model", settings | {"retry_seconds": PATIENCE_SECONDS}) as llm:
            undisturbed = generate(llm)
            llm.apply_model(lambda model: model.model.layers[0].register_forward_hook(kill_once))
            assert generate(llm) == undisturbed
        restart.join()
        assert servers[1].metric("blockgemm_calls_total") > 0
    finally:
        restart.cancel()
        for each in servers:
            each.close()


def ask(url, body=None):
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def test_vllm_serve_starts_a_server_of_its_own_for_a_real_model(monkeypatch):
    folder = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "model.safetensors"],
        ignore_patterns="*/*",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"blockgemm": {"format": "nvfp4"}}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder]
    command += ["--quantization=blockgemm", f"--additional-config={json.dumps(settings)}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--max-model-len=64"]
    command += ["--kv-cache-memory-bytes=67108864", "--return-tokens-as-token-ids"]
    prompt = transformers.AutoTokenizer.from_pretrained(folder)(
        "The capital of France is"
    ).input_ids
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 5}

    def is_ready():
        assert serving.poll() is None
        try:
            return ask(f"http://127.0.0.1:{port}/v1/models")
        except OSError:
            return False

    serving = subprocess.Popen(command, start_new_session=True)
    try:
        wait_for(is_ready)
        reply = ask(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode())
        family = psutil.Process(serving.pid).children(recursive=True)
        (own,) = [each for each in family if each.name().startswith("blockgemm")]
        own.parent().kill()
        wait_for(lambda: not own.is_running() or own.status() == psutil.STATUS_ZOMBIE)
    finally:
        os.killpg(serving.pid, signal.SIGKILL)
        serving.wait()

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if is_projection(name):
            quantize(tensor, "nvfp4")
    (choice,) = reply["choices"]
    tokens = [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]
    with torch.no_grad():
        expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -8:].log_softmax(-1)
    differences = [
        abs(logprob - step[int(token.removeprefix("token_id:"))])
        for step, likeliest in zip(expected, choice["logprobs"]["top_logprobs"], strict=True)
        for token, logprob in likeliest.items()
    ]
    assert np.mean(differences) < 0.15  # Logits near 20 are 0.125 apart in bfloat16.

"""Runs a Hugging Face language model with its linear layers on a blockgemm server.

Generates text, or with --perplexity compares every format with the unquantized model.
Needs torch and transformers.
"""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers

import blockgemm
import blockgemm.torch
from blockgemm.testing import LocalServer

TEXT = Path("/usr/share/common-licenses/CC0-1.0")  # In the public domain, and on every Debian.
MAX_TOKENS = 1024
KEPT_DENSE = "lm_head"  # As quantized checkpoints keep it.


def generate(model: Any, tokenizer: Any, prompt: str) -> str:
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(
        **inputs, max_new_tokens=32, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    return str(tokenizer.decode(tokens[0], skip_special_tokens=True))


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    return math.exp(model(tokens, labels=tokens, use_cache=False).loss)


def compare_formats(model: Any, tokens: torch.Tensor, client: blockgemm.Client) -> None:
    print(f"Unquantized: {perplexity(model, tokens):.2f} on {tokens.numel()} tokens")
    print(f"{'format':12} {'weight-only':>12} {'default Q':>12}")
    choices: list[dict[str, Any]] = [{"format": format} for format in client.info().formats]
    choices += [{"format": "int4", "group_size": size, "zero_points": True} for size in (128, 32)]
    for options in choices:
        format = options["format"]
        remote = blockgemm.torch.offload(
            copy.deepcopy(model), client, exclude=KEPT_DENSE, **options
        )
        layers = [m for m in remote.modules() if isinstance(m, blockgemm.torch.RemoteLinear)]
        scores = []
        for activation in ["none", None, *(["mxfp8"] if format == "mxfp4" else [])]:
            for layer in layers:
                layer.activation = activation
            scores.append(f"{perplexity(remote, tokens):12.2f}")
        notes = [f"{score} with Q = mxfp8" for score in scores[2:]]
        if "group_size" in options:
            notes.append(f"with zero points, in groups of {options['group_size']}")
        print(f"{format:12}", *scores[:2], *notes, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="blockgemm-server", help="the server's program")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="mxfp8")
    parser.add_argument("--prompt", default="The three primary colours are")
    parser.add_argument("--perplexity", nargs="?", const=TEXT, type=Path, metavar="TEXT")
    flags = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    with (
        LocalServer(flags.server, "--shm", device=flags.device) as server,
        blockgemm.Client(server.address, shm=True) as client,
        torch.no_grad(),
    ):
        if flags.perplexity:
            tokens = tokenizer(flags.perplexity.read_text(), return_tensors="pt").input_ids
            compare_formats(model, tokens[:, :MAX_TOKENS], client)
        else:
            blockgemm.torch.offload(model, client, flags.format, exclude=KEPT_DENSE)
            print(generate(model, tokenizer, flags.prompt))


if __name__ == "__main__":
    main()

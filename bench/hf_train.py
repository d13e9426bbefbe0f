"""The peer for families that `torch_train.py` lacks: transformers' own model of a workload's run file.

f32 master weights, gradients and AdamW state; bf16 compute; every layer compiled; the head and its
loss compiled into one; fused AdamW; clipping at 1.0. Prints one JSON line.
"""

import time

STARTED = time.perf_counter()

import argparse
import json
import statistics
import tomllib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM


@torch.compile(fullgraph=True)
def fused_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float().flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--attention", choices=["flex_attention", "sdpa"], default="flex_attention")
    arguments = parser.parse_args()
    run = tomllib.loads(Path(__file__).with_name(f"{arguments.workload}.toml").read_text())
    config = AutoConfig.for_model(**run["model"]["config"], pad_token_id=None, use_cache=False)
    length, samples = run["data"]["sequence_length"], run["train"]["micro_batch_size"]
    micro_batches = run["train"]["batch_size"] // samples
    with torch.device("cuda"):
        model: Any = AutoModelForCausalLM.from_config(config, attn_implementation=arguments.attention).train()
    # Each layer knows its number, and so may need a graph of its own.
    torch._dynamo.config.recompile_limit = 4 * config.num_hidden_layers
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        began = time.perf_counter()
        for _ in range(micro_batches):
            tokens = torch.randint(config.vocab_size, (samples, length + 1), device="cuda")
            with torch.autocast("cuda", torch.bfloat16):
                hidden = model.model(tokens[:, :-1].contiguous()).last_hidden_state
                loss = fused_loss(hidden, model.lm_head.weight, tokens[:, 1:].contiguous())
            (loss / micro_batches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite().item()
        return time.perf_counter() - began

    step()
    first_step_at = time.perf_counter() - STARTED
    step()
    seconds = statistics.median(step() for _ in range(arguments.steps))
    report = vars(arguments) | {
        "tokens_per_second": round(length * samples * micro_batches / seconds),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        "seconds_to_first_step": round(first_step_at, 1),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()

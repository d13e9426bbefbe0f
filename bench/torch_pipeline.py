"""The peer of `pipeline.py`: torch.distributed.pipelining over gloo, on two one-thread processes.

The model and the optimizer are those of `torch_train.py`, not compiled, since the zero-bubble
schedules have to split the backward. It prints a JSON line for each case. PyTorch has no ZB-H1
with one stage on each rank.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch_train import Llama, Workload, causal

# Each schedule's class, and the stages of rank 0 and of rank 1.
SCHEDULES: dict[str, tuple[Any, list[list[int]]]] = {
    "gpipe": (pipelining.ScheduleGPipe, [[0], [1]]),
    "1f1b": (pipelining.Schedule1F1B, [[0], [1]]),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, [[0, 2], [1, 3]]),
    "zb-v": (pipelining.ScheduleZBVZeroBubble, [[0, 3], [1, 2]]),
}


def read_workload(run_file: Path) -> Workload:
    settings = tomllib.loads(run_file.read_text())
    config, train = settings["model"]["config"], settings["train"]
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
    layers, hidden, heads, kv_heads, ffn, vocab = (config[key] for key in keys.split())
    size, length = train["micro_batch_size"], settings["data"]["sequence_length"]
    micro_batches = train["batch_size"] // size
    return Workload(layers, hidden, heads, kv_heads, ffn, vocab, False, length, size, micro_batches, hidden // heads)


class Stage(nn.Module):
    """An equal share of the blocks, with the embedding on the first stage and the head on the last."""

    def __init__(self, model: Llama, index: int, stages: int) -> None:
        super().__init__()
        share = len(model.blocks) // stages
        self.embedding = model.embedding if index == 0 else nn.Identity()
        self.blocks = model.blocks[index * share : (index + 1) * share]
        self.head = nn.Sequential(model.head.norm, model.head.project) if index == stages - 1 else nn.Identity()
        self.cos, self.sin = model.cos, model.sin

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x, self.cos, self.sin, causal)
        return self.head(x)


class GlooStage(pipelining.PipelineStage):
    """Skips the handshake meant for NCCL, in which ZB-V sends to its own rank. Gloo cannot do that."""

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        return []


def criterion(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def measure(w: Workload, parts: list[Stage], run: Callable[[Tensor, Tensor], None], steps: int, ranks: int) -> float:
    """Tokens per second: the median of the steps after the first."""
    parameters = [parameter for part in parts for parameter in part.parameters()]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    def step() -> float:
        began = time.perf_counter()
        tokens = torch.randint(w.vocab, (w.micro_batch * w.micro_batches, w.seq + 1))
        run(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        squares = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]) ** 2
        if ranks > 1:
            dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(parameters, 1.0, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    step()
    return w.seq * w.micro_batch * w.micro_batches / statistics.median(step() for _ in range(steps))


def one_rank(w: Workload, steps: int) -> float:
    model = Stage(Llama(w, torch.float32, False), 0, 1)

    def run(tokens: Tensor, targets: Tensor) -> None:
        for inputs, wanted in zip(tokens.chunk(w.micro_batches), targets.chunk(w.micro_batches), strict=True):
            (criterion(model(inputs), wanted) / w.micro_batches).backward()

    return measure(w, [model], run, steps, ranks=1)


def two_ranks(w: Workload, case: str, steps: int) -> float:
    kind, placement = SCHEDULES[case]
    own, count = placement[dist.get_rank()], sum(map(len, placement))
    model = Llama(w, torch.float32, False)
    parts = [Stage(model, index, count) for index in own]
    cpu = torch.device("cpu")
    stages = [GlooStage(part, index, count, cpu) for part, index in zip(parts, own, strict=True)]
    schedule = kind(stages if len(stages) > 1 else stages[0], w.micro_batches, loss_fn=criterion)

    def run(tokens: Tensor, targets: Tensor) -> None:
        inputs = [tokens] if 0 in own else []
        schedule.step(*inputs, target=targets if count - 1 in own else None, return_outputs=False)

    return measure(w, parts, run, steps, ranks=2)


def run_rank(rank: int, w: Workload, steps: int, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    speeds = {"one rank": one_rank(w, steps)} if rank == 0 else {}
    dist.barrier()
    speeds |= {case: two_ranks(w, case, steps) for case in SCHEDULES}
    if rank == 0:
        for case, speed in speeds.items():
            print(json.dumps({"case": case, "tokens_per_second": speed}))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (read_workload(arguments.run_file), arguments.steps, folder), nprocs=2)


if __name__ == "__main__":
    main()

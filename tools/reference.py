"""Training steps in transformers and PyTorch, as a Paceline run file defines them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LLMC_HEADER_WORDS = 256
LLMC_MAGIC_U16 = 20240520
LLMC_MAGIC_U32 = 20240801

OPTIMIZER_DEFAULTS: dict[str, Any] = {
    "name": "adamw",
    "learning_rate": 3e-4,
    "betas": [0.9, 0.95],
    "epsilon": 1e-8,
    "weight_decay": 0.1,
    "clip_norm": 1.0,
    "warmup_steps": 0,
    "decay": "cosine",
    "final_learning_rate": 0.0,
}


@dataclass(frozen=True)
class Step:
    loss: float
    grad_norm: float
    learning_rate: float


def write_tokens(path: Path, tokens: list[int]) -> None:
    """Writes an llm.c token file of 16-bit ids."""
    header = np.array([LLMC_MAGIC_U16, 1, len(tokens)] + [0] * (LLMC_HEADER_WORDS - 3), "<i4")
    path.write_bytes(header.tobytes() + np.array(tokens, "<u2").tobytes())


def read_tokens(path: Path) -> list[int]:
    """Reads an llm.c token file."""
    magic, _, count = np.fromfile(path, "<i4", 3)
    dtype = {LLMC_MAGIC_U16: "<u2", LLMC_MAGIC_U32: "<u4"}.get(int(magic))
    if dtype is None:
        raise SystemExit(f"{path} is not an llm.c token file")
    return [int(token) for token in np.fromfile(path, dtype, count, offset=4 * LLMC_HEADER_WORDS)]


def samples(tokens: list[int], length: int) -> Tensor:
    """All whole samples, as [samples, length + 1]. Each begins with the last token of the one before."""
    return torch.tensor(tokens).unfold(0, length + 1, length)


def mean_loss(model: nn.Module, batch: Tensor) -> Tensor:
    logits = model(input_ids=batch[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def learning_rate(settings: dict[str, Any], step: int, steps: int) -> float:
    peak, end = float(settings["learning_rate"]), float(settings["final_learning_rate"])
    warmup = int(settings["warmup_steps"])
    if step <= warmup:
        return peak * step / warmup
    decay_steps = int(settings.get("decay_steps", steps - warmup))
    decayed = step - 1 - (steps - decay_steps)
    if decayed <= 0 or settings["decay"] == "constant":
        return peak
    way = decayed / decay_steps
    left = 1 - way if settings["decay"] == "linear" else (1 + math.cos(math.pi * way)) / 2
    return end + (peak - end) * left


def takes_muon(name: str, parameter: Tensor) -> bool:
    """Whether it is a matrix of the blocks, or a stack of the experts' matrices."""
    is_router = name.endswith(("mlp.gate.weight", "shared_expert_gate.weight"))
    is_matrix = parameter.ndim == 2 or ".experts." in name
    return is_matrix and (".layers." in name or ".h." in name) and not is_router


def matrices_in(name: str, tensor: Tensor) -> list[Tensor]:
    """Views of each expert's matrices, or else the tensor itself."""
    if tensor.ndim == 2:
        return [tensor]
    return [part for expert in tensor for part in expert.chunk(2 if "gate_up" in name else 1)]


def make_muon(named: dict[str, nn.Parameter], weight_decay: float) -> torch.optim.Optimizer:
    views = {name: matrices_in(name, parameter.data) for name, parameter in named.items()}

    def hand_gradients_over(*_: object) -> None:
        for name, parameter in named.items():
            assert parameter.grad is not None
            for view, gradient in zip(views[name], matrices_in(name, parameter.grad), strict=True):
                view.grad = gradient

    matrices = [view for own in views.values() for view in own]
    muon = torch.optim.Muon(matrices, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")
    muon.register_step_pre_hook(hand_gradients_over)
    return muon


def make_optimizers(model: nn.Module, settings: dict[str, Any]) -> list[torch.optim.Optimizer]:
    named = dict(model.named_parameters())
    is_muon = settings["name"] == "muon"
    muon = {name: named.pop(name) for name in list(named) if is_muon and takes_muon(name, named[name])}
    matrices = [parameter for parameter in named.values() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [
        {"params": matrices, "weight_decay": settings["weight_decay"]},
        {"params": vectors, "weight_decay": 0.0},
    ]
    if settings["name"] == "sgd":
        return [torch.optim.SGD(groups)]
    first, second = settings["betas"]
    adamw = torch.optim.AdamW(groups, betas=(float(first), float(second)), eps=settings["epsilon"])
    return [adamw, make_muon(muon, settings["weight_decay"])] if muon else [adamw]


def gradient_norm(model: nn.Module) -> Tensor:
    """Summed in f64: over a large embedding, PyTorch's f32 norm on a CPU loses digits."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return torch.stack([gradient.double().square().sum() for gradient in gradients]).sum().sqrt()


def train(model: nn.Module, tokens: list[int], run: dict[str, Any]) -> Iterator[Step]:
    """Trains `model` in place without dropout, on the samples in their order."""
    rows = samples(tokens, run["data"]["sequence_length"])
    return optimize(model, run, lambda indices: mean_loss(model, rows[indices % len(rows)]))


def optimize(model: nn.Module, run: dict[str, Any], loss_of: Callable[[Tensor], Tensor]) -> Iterator[Step]:
    """Takes the run's steps without dropout. `loss_of` gets the numbers of a step's samples, counted from the start."""
    settings = OPTIMIZER_DEFAULTS | run.get("optimizer", {})
    steps, batch_size = int(run["train"]["steps"]), int(run["train"]["batch_size"])
    optimizers = make_optimizers(model, settings)
    model.eval()
    for step in range(1, steps + 1):
        loss = loss_of(torch.arange((step - 1) * batch_size, step * batch_size))
        model.zero_grad()
        loss.backward()
        norm = gradient_norm(model)
        if settings["clip_norm"] > 0:
            nn.utils.clip_grads_with_norm_(model.parameters(), settings["clip_norm"], norm.float())
        rate = learning_rate(settings, step, steps)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
        yield Step(loss.item(), norm.item(), rate)

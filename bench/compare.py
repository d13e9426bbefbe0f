"""Runs Paceline and the PyTorch peer in turn on the same work, and prints the ratios.

A case is a workload and a mode: `llama-1b`, `llama-1b:fp8`, `llama-1b:recompute` (every block, in
both), `llama-1b:selective` (Paceline recomputes norms and activations, the peer nothing),
`llama-1b:documents` (packed, each attending only to itself), `llama-8b:lora` (rank 16 on every
matrix of the blocks, with documents) or `llama-8b:lora-fp8` (the peer stays in bf16).

For models that do not fit the plain way, the peer keeps everything in bf16 and recomputes every block:
`llama-8b:compact`, `llama-8b:offload` (f32 state in host memory, at four times the batch) and
`llama-8b:24-gib` (compact and offloaded, within that much of the card). The peer cannot run
`llama-70b:nf4` (QLoRA) or `llama-8b:long` (LoRA on one sequence of 131,072 tokens).

`llama-1b:deterministic` has `run.deterministic`, against the peer as it is. `--shape` changes a dense
workload in both engines, with the peer's names: `--shape '{"kv_heads": 2, "qkv_bias": true, "seq": 3000}'`.

`llama-8b-stage:held-2` and `:held-8` run Paceline alone, with that many multiprocessors taken from it.

For `gemma3-1b` and the other newer families the peer is transformers' own model (`hf_train.py`).

Speed is the median of the steps after the warm-up. Memory is the allocator's peak on a GPU, and
the process's peak resident size on the CPU. The peer needs torch, and torchao for FP8.
"""

import argparse
import functools
import itertools
import json
import os
import random
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from driver import driver_readings
from held import holding

BENCH = Path(__file__).resolve().parent
WORKLOADS = sorted(path.stem for path in BENCH.glob("*.toml"))
# The plain way, these do not fit one card.
DEFAULT_MODES = {"llama-8b": ":lora", "llama-70b": ":nf4"}
DEFAULT_CASES = [workload + DEFAULT_MODES.get(workload, "") for workload in WORKLOADS]
# Their peer is transformers' own model, which has only the plain mode.
TRANSFORMERS_WORKLOADS = ["gemma3-1b", "phi4-mini-stage", "qwen3.5-2b", "smollm3-stage"]
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Mode:
    # Those of Paceline's run file.
    keys: dict[str, Any]
    # None if the peer cannot run it.
    peer_flags: list[str] | None
    held_multiprocessors: int = 0


FP8: dict[str, Any] = {"train.precision": "fp8"}
RECOMPUTE: dict[str, Any] = {"recompute.blocks": "all"}
# In order, so that each micro-batch has the documents of the peer's.
DOCUMENTS: dict[str, Any] = {"data.mask_documents": True, "data.shuffle": False}
LORA: dict[str, Any] = {"lora.rank": 16}
COMPACT: dict[str, Any] = {"memory.state": "compact"}
ALL_BF16 = ["--all-bf16", "--recompute"]
LONG = 131072

MODES = {
    "": Mode({}, []),
    "fp8": Mode(FP8, ["--fp8"]),
    "recompute": Mode(RECOMPUTE, ["--recompute"]),
    "selective": Mode({"recompute.norms": "all", "recompute.activations": "all"}, []),
    "deterministic": Mode({"run.deterministic": True}, []),
    "held-2": Mode({}, None, 2),
    "held-8": Mode({}, None, 8),
    "documents": Mode(DOCUMENTS, ["--documents=flex"]),
    "lora": Mode(DOCUMENTS | LORA, ["--documents=flex", "--lora=16"]),
    "lora-fp8": Mode(DOCUMENTS | LORA | FP8, ["--documents=flex", "--lora=16"]),
    "compact": Mode(COMPACT | {"train.micro_batch_size": 1}, ALL_BF16),
    "offload": Mode({"memory.offload": ["optimizer"], "train.batch_size": 64, "train.micro_batch_size": 1}, ALL_BF16),
    "24-gib": Mode(
        COMPACT
        | RECOMPUTE
        | {
            "memory.limit_gib": 24,
            "memory.offload": ["optimizer", "gradients", "weights", "activations"],
            "train.micro_batch_size": 4,
        },
        ALL_BF16,
    ),
    "nf4": Mode(LORA | RECOMPUTE | {"memory.frozen_weights": "nf4"}, None),
    "long": Mode(
        LORA
        | RECOMPUTE
        | {
            "model.config.max_position_embeddings": LONG,
            "data.sequence_length": LONG,
            "train.batch_size": 1,
            "train.micro_batch_size": 1,
        },
        None,
    ),
}


# The run file's keys for the peer's.
SHAPE_KEYS = {
    "layers": "model.config.num_hidden_layers",
    "hidden": "model.config.hidden_size",
    "heads": "model.config.num_attention_heads",
    "kv_heads": "model.config.num_key_value_heads",
    "head_dim": "model.config.head_dim",
    "ffn": "model.config.intermediate_size",
    "vocab": "model.config.vocab_size",
    "tied": "model.config.tie_word_embeddings",
    "seq": "data.sequence_length",
    "micro_batch": "train.micro_batch_size",
}


class RunError(Exception):
    """A run that gave no figures."""


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    peak_gib: float
    seconds_to_first_step: float


@dataclass(frozen=True)
class Finished:
    stdout: str
    resident_gib: float
    seconds_to_file: float


def run(command: list[str], timeout: float, watched: Path | None = None) -> Finished:
    """Runs a command to its end, and notes when `watched` first had content."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        began, seen = time.perf_counter(), None
        try:
            process = subprocess.Popen(command, stdout=stdout, stderr=stderr, start_new_session=True)
        except OSError as error:
            raise RunError(error) from error
        try:
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                if seen is None and watched and watched.exists() and watched.stat().st_size:
                    seen = time.perf_counter() - began
                if time.perf_counter() - began > timeout:
                    raise RunError(f"no end within {timeout:g} s")
                time.sleep(0.02)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        log = stderr.readlines()
        if process.returncode:
            raise RunError(f"exit status {process.returncode}\n{''.join(log[-12:])}")
        sys.stderr.writelines(line for line in log if line.startswith("warning"))
        return Finished(stdout.read(), usage.ru_maxrss / 2**20, seen or time.perf_counter() - began)


def read_workload(workload: str, keys: dict[str, Any]) -> dict[str, Any]:
    """The workload's run file, with `keys` changed."""
    settings = tomllib.loads((BENCH / f"{workload}.toml").read_text())
    for key, value in keys.items():
        *sections, name = key.split(".")
        functools.reduce(lambda table, section: table.setdefault(section, {}), sections, settings)[name] = value
    return settings


def shape_keys(workload: str, shape: dict[str, Any]) -> dict[str, Any]:
    """The run file's keys that change the workload as the peer's `--shape` does."""
    if not shape:
        return {}
    settings = read_workload(workload, {})
    config, train = settings["model"]["config"], settings["train"]
    head_dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    keys = {"model.config.head_dim": head_dim} | {SHAPE_KEYS[name]: shape[name] for name in shape.keys() & SHAPE_KEYS}
    micro_batches = shape.get("micro_batches", train["batch_size"] // train["micro_batch_size"])
    keys["train.batch_size"] = micro_batches * shape.get("micro_batch", train["micro_batch_size"])
    keys["model.config.max_position_embeddings"] = shape.get("seq", settings["data"]["sequence_length"])
    has_norms, has_biases = shape.get("qk_norm", config["model_type"] == "qwen3"), shape.get("qkv_bias", False)
    if has_norms and has_biases:
        raise RunError("no family has both qk_norm and qkv_bias")
    return keys | {"model.config.model_type": "qwen3" if has_norms else "qwen2" if has_biases else "llama"}


def document_lengths(micro_batch_tokens: int, micro_batches: int) -> Iterator[int]:
    """The documents of one step, as `torch_train.py` draws them. A micro-batch's end cuts its last one."""
    draw = random.Random(7)
    for _ in range(micro_batches):
        left = micro_batch_tokens
        while left:
            length = min(left, max(32, int(draw.lognormvariate(6.0, 0.9))))
            left -= length
            yield length


def write_tokens(settings: dict[str, Any], steps: int) -> None:
    """Uniform random ids in Megatron's format. As in the peer, every step has documents of the same lengths."""
    size, length = settings["train"]["micro_batch_size"], settings["data"]["sequence_length"]
    # One more token is the last target.
    lengths = [*document_lengths(size * length, settings["train"]["batch_size"] // size)] * steps + [1]
    tokens = random.Random(0).choices(range(settings["model"]["config"]["vocab_size"]), k=sum(lengths))
    path = Path(settings["data"]["train"])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack(f"<{len(tokens)}i", *tokens))
    count, int32 = len(lengths), 4
    offsets = (4 * start for start in itertools.accumulate(lengths[:-1], initial=0))
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, int32, count, count + 1)
    index = struct.pack(f"<{count}i{2 * count + 1}q", *lengths, *offsets, *range(count + 1))
    path.with_suffix(".idx").write_bytes(header + index)


def measure_paceline(workload: str, mode: Mode, arguments: argparse.Namespace) -> Figures:
    keys = shape_keys(workload, arguments.shape) | mode.keys
    settings, timed = read_workload(workload, keys), arguments.warm_up + arguments.steps
    # The run's end waits for the whole card, so what is held is released a step before it.
    last = timed + bool(mode.held_multiprocessors)
    write_tokens(settings, last)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scratch:
        # A run that stops early takes no trial step at its end.
        keys |= {"run.dir": folder, "train.steps": last + 1}
        sets = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
        run_file = [str(BENCH / f"{workload}.toml"), *sets, *(f"--set={one}" for one in arguments.set)]
        command = [arguments.binary, "train", *run_file, f"--stop-after={last}", *["--profile"] * arguments.profile]
        metrics = Path(folder, "metrics.jsonl")
        command = holding(mode.held_multiprocessors, metrics, timed, Path(scratch)) + command
        with driver_readings(arguments.driver) as readings:
            finished = run(command, arguments.timeout, metrics)
        if arguments.profile:
            print(finished.stdout, file=sys.stderr)
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = [line for line in lines if "tokens_per_second" in line][arguments.warm_up : timed]
    if not steps:
        raise RunError(f"it needs more than {arguments.warm_up} steps")
    peak_bytes = max(steps[-1]["peak_bytes"])
    if readings:
        print(f"The driver showed {max(readings) / 2**30:.2f} GiB, for an arena's peak of {peak_bytes} bytes.")
    peak = peak_bytes / 2**30 if settings["run"]["device"] == "cuda" else finished.resident_gib
    return Figures(statistics.median(step["tokens_per_second"] for step in steps), peak, finished.seconds_to_file)


def measure_peer(workload: str, flags: list[str], arguments: argparse.Namespace) -> Figures:
    script = "hf_train.py" if workload in TRANSFORMERS_WORKLOADS else "torch_train.py"
    command = [arguments.python, str(BENCH / script), workload, f"--steps={arguments.steps}"]
    command += [f"--shape={json.dumps(arguments.shape)}"] * bool(arguments.shape)
    finished = run(command + flags, arguments.timeout)
    report = json.loads(finished.stdout.splitlines()[-1])
    peak = report["peak_gib"] or finished.resident_gib
    return Figures(report["tokens_per_second"], peak, report["seconds_to_first_step"])


def print_row(case: str, engine: str, *cells: str) -> None:
    print(f"{case:<26}{engine:<10}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def compare(case: str, arguments: argparse.Namespace, peers: dict[str, Figures]) -> dict[str, Figures | None]:
    """Measures and prints one case. `peers` keeps the peer's figures for cases that share them."""
    workload, _, mode = case.partition(":")
    has_peer, flags = MODES[mode].peer_flags is not None and not arguments.no_peer, MODES[mode].peer_flags or []
    peer_case = " ".join([workload, *flags])
    results: dict[str, Figures | None] = {}
    for engine in ["Paceline", "PyTorch"] if has_peer else ["Paceline"]:
        try:
            if engine == "Paceline":
                figures = measure_paceline(workload, MODES[mode], arguments)
            else:
                figures = peers[peer_case] = peers.get(peer_case) or measure_peer(workload, flags, arguments)
        except RunError as error:
            print(f"{case:<26}{engine:<10}failed: {error}", flush=True)
            results[engine] = None
            continue
        results[engine] = figures
        speed, peak, start = asdict(figures).values()
        print_row(case, engine, f"{speed:,.0f}", f"{peak:.2f}", f"{start:.1f}")
    ours, theirs = results["Paceline"], results.get("PyTorch")
    if ours and theirs:
        pairs = zip(asdict(ours).values(), asdict(theirs).values(), strict=True)
        print_row(case, "ratio", *(f"{a / b:.3f}" for a, b in pairs))
    return results


def checked_case(case: str) -> str:
    workload, _, mode = case.partition(":")
    if workload not in WORKLOADS or mode not in MODES:
        raise argparse.ArgumentTypeError(f"use one of {', '.join(WORKLOADS)}, alone or with{' :'.join(MODES)}")
    return case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=checked_case, metavar="WORKLOAD[:MODE]", help="default: all workloads")
    parser.add_argument("--binary", default=str(BENCH.parent / "target/release/paceline"), help="Paceline's")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the peer")
    parser.add_argument("--no-peer", action="store_true", help="measure Paceline alone")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to Paceline")
    parser.add_argument("--shape", type=json.loads, default={}, help="changes to the workload, as JSON")
    parser.add_argument("--profile", action="store_true", help="also print Paceline's kernels, which slows a step")
    parser.add_argument("--steps", type=int, default=8, help="timed steps (default: %(default)s)")
    parser.add_argument("--warm-up", type=int, default=WARM_UP_STEPS, help="Paceline's (default: %(default)s steps)")
    parser.add_argument("--driver", metavar="CARD", help="also print the most that nvidia-smi shows in use on it")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also append the figures here, a line for each case")
    arguments = parser.parse_intermixed_args()

    print_row("case", "engine", "tokens/s", "peak GiB", "first step, s")
    peers: dict[str, Figures] = {}
    failed = False
    for case in arguments.cases or DEFAULT_CASES:
        results = compare(case, arguments, peers)
        failed |= None in results.values()
        if arguments.json:
            with arguments.json.open("a") as file:
                print(
                    json.dumps(
                        {"case": case, "shape": arguments.shape, "set": arguments.set} | results, default=asdict
                    ),
                    file=file,
                )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

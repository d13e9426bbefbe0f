"""Runs Paceline and the PyTorch peer in turn on the same work, and prints the ratios.

A case is a workload and a mode: `llama-1b`, `llama-1b:fp8`, `llama-1b:recompute` (every block, in
both), `llama-1b:selective` (Paceline recomputes norms and activations, the peer nothing),
`llama-1b:documents` (packed, each attending only to itself), `llama-8b:lora` (rank 16 on every
matrix of the blocks, with documents) or `llama-8b:lora-fp8` (the peer stays in bf16).
Speed is the median of the steps after the second. Memory is the allocator's peak on a GPU, and
the process's peak resident size on the CPU. The peer needs torch, and torchao for FP8.
"""

import argparse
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

BENCH = Path(__file__).resolve().parent
WORKLOADS = sorted(path.stem for path in BENCH.glob("*.toml"))
# In full, `llama-8b` does not fit one card.
DEFAULT_CASES = [f"{workload}:lora" if workload == "llama-8b" else workload for workload in WORKLOADS]
WARM_UP_STEPS = 2

# In order, so that each micro-batch has the documents of the peer's.
DOCUMENTS = ["data.mask_documents=true", "data.shuffle=false"]

# For each mode, Paceline's settings and the peer's flags.
MODES: dict[str, tuple[list[str], list[str]]] = {
    "": ([], []),
    "fp8": (["train.precision=fp8"], ["--fp8"]),
    "recompute": (["recompute.blocks=all"], ["--recompute"]),
    "selective": (["recompute.norms=all", "recompute.activations=all"], []),
    "documents": (DOCUMENTS, ["--documents=flex"]),
    "lora": ([*DOCUMENTS, "lora.rank=16"], ["--documents=flex", "--lora=16"]),
    "lora-fp8": ([*DOCUMENTS, "lora.rank=16", "train.precision=fp8"], ["--documents=flex", "--lora=16"]),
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


def read_workload(workload: str) -> dict[str, Any]:
    return tomllib.loads((BENCH / f"{workload}.toml").read_text())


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


def measure_paceline(workload: str, mode: str, arguments: argparse.Namespace) -> Figures:
    settings = read_workload(workload)
    write_tokens(settings, WARM_UP_STEPS + arguments.steps)
    with tempfile.TemporaryDirectory() as folder:
        sets = [f"run.dir={folder}", f"train.steps={WARM_UP_STEPS + arguments.steps}", *MODES[mode][0], *arguments.set]
        command = [arguments.binary, "train", str(BENCH / f"{workload}.toml"), *(f"--set={one}" for one in sets)]
        metrics = Path(folder, "metrics.jsonl")
        finished = run(command + ["--profile"] * arguments.profile, arguments.timeout, metrics)
        if arguments.profile:
            print(finished.stdout, file=sys.stderr)
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    steps = [line for line in lines if "tokens_per_second" in line][WARM_UP_STEPS:]
    if not steps:
        raise RunError(f"it needs more than {WARM_UP_STEPS} steps")
    on_gpu = settings["run"]["device"] == "cuda"
    peak = max(steps[-1]["peak_bytes"]) / 2**30 if on_gpu else finished.resident_gib
    return Figures(statistics.median(step["tokens_per_second"] for step in steps), peak, finished.seconds_to_file)


def measure_peer(workload: str, mode: str, arguments: argparse.Namespace) -> Figures:
    command = [arguments.python, str(BENCH / "torch_train.py"), workload, f"--steps={arguments.steps}"]
    finished = run(command + MODES[mode][1], arguments.timeout)
    report = json.loads(finished.stdout.splitlines()[-1])
    peak = report["peak_gib"] or finished.resident_gib
    return Figures(report["tokens_per_second"], peak, report["seconds_to_first_step"])


def print_row(case: str, engine: str, *cells: str) -> None:
    print(f"{case:<26}{engine:<10}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def compare(case: str, arguments: argparse.Namespace, peers: dict[str, Figures]) -> dict[str, Figures | None]:
    """Measures and prints one case. `peers` keeps the peer's figures for cases that share them."""
    workload, _, mode = case.partition(":")
    peer_case = " ".join([workload, *MODES[mode][1]])
    results: dict[str, Figures | None] = {}
    for engine in ["Paceline"] if arguments.no_peer else ["Paceline", "PyTorch"]:
        try:
            if engine == "Paceline":
                figures = measure_paceline(workload, mode, arguments)
            else:
                figures = peers[peer_case] = peers.get(peer_case) or measure_peer(workload, mode, arguments)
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
    parser.add_argument("--profile", action="store_true", help="also print Paceline's kernels, which slows a step")
    parser.add_argument("--steps", type=int, default=8, help="timed steps (default: %(default)s)")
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
                print(json.dumps({"case": case, "set": arguments.set} | results, default=asdict), file=file)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

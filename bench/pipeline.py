"""Two one-thread CPU ranks against one: under every pipeline schedule, and on the other two axes.

Each speed-up is over the same engine's single rank, on the same 16 micro-batches. Beside Paceline
stand its simulator, with equal stages and free transfers, and torch.distributed.pipelining over
gloo. It needs two idle cores, cargo for the simulator, and torch for the peer.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import tomllib
from pathlib import Path

from compare import BENCH, RunError, run, write_tokens

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"]
ONE_RANK = "one rank"
MICRO_BATCHES = 16
CASES = {
    ONE_RANK: [],
    **{name: ["parallel.pipeline=2", f"parallel.schedule={name}"] for name in SCHEDULES},
    "data = 2": ["parallel.data=2"],
    "tensor = 2": ["parallel.tensor=2"],
}

# The vocabulary is small, so that the head leaves the stages nearly equal.
RUN_FILE = f"""
[run]
device = "cpu"
threads = 1
save = false

[model.config]
model_type = "llama"
num_hidden_layers = 4
hidden_size = 256
num_attention_heads = 4
num_key_value_heads = 2
intermediate_size = 768
vocab_size = 128
max_position_embeddings = 128

[data]
train = "runs/bench/pipeline.bin"
sequence_length = 128

[train]
steps = 1
batch_size = {2 * MICRO_BATCHES}
micro_batch_size = 2
precision = "f32"
"""


def measure_paceline(case: str, arguments: argparse.Namespace) -> float:
    """Tokens per second: the median of the steps after the first."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.toml").write_text(RUN_FILE)
        sets = [f"run.dir={folder}/run", f"train.steps={1 + arguments.steps}", *CASES[case]]
        run([arguments.binary, "train", f"{folder}/run.toml", *(f"--set={one}" for one in sets)], arguments.timeout)
        lines = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
        return float(statistics.median(line["tokens_per_second"] for line in lines if line["step"] > 1))


def measure_peer(arguments: argparse.Namespace) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as run_file:
        run_file.write(RUN_FILE)
        run_file.flush()
        command = [arguments.python, str(BENCH / "torch_pipeline.py"), run_file.name, f"--steps={arguments.steps}"]
        lines = run(command, arguments.timeout).stdout.splitlines()
    return {report["case"]: report["tokens_per_second"] for report in map(json.loads, lines)}


def simulate(timeout: float) -> dict[str, float]:
    example = ["--manifest-path", str(BENCH.parent / "Cargo.toml"), "-p", "paceline-schedule", "--example", "schedules"]
    text = run(["cargo", "run", "--quiet", *example, "2", str(MICRO_BATCHES)], timeout).stdout
    return {name: float(value) for name, value in re.findall(r"^(\S+): speed-up ([\d.]+)", text, re.MULTILINE)}


def cells(speeds: dict[str, float], case: str) -> list[str]:
    return [f"{speeds[case]:,.0f}", f"{speeds[case] / speeds[ONE_RANK]:.2f}"] if case in speeds else ["-", "-"]


def print_row(case: str, *rest: str) -> None:
    print(f"{case:<12}" + "".join(f"{cell:>19}" for cell in rest))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", default=str(BENCH.parent / "target/release/paceline"), help="Paceline's")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the peer")
    parser.add_argument("--no-peer", action="store_true", help="measure Paceline alone")
    parser.add_argument("--steps", type=int, default=3, help="timed steps (default: %(default)s)")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")

    settings = tomllib.loads(RUN_FILE)
    write_tokens(settings, settings["train"]["steps"] + arguments.steps)
    try:
        predicted = {ONE_RANK: 1.0} | simulate(arguments.timeout)
        ours = {case: measure_paceline(case, arguments) for case in CASES}
        theirs = {} if arguments.no_peer else measure_peer(arguments)
    except RunError as error:
        print(f"failed: {error}", file=sys.stderr)
        return 1

    print_row("", "simulated speed-up", "Paceline tokens/s", "speed-up", "PyTorch tokens/s", "speed-up")
    for case in CASES:
        simulated = f"{predicted[case]:.2f}" if case in predicted else "-"
        print_row(case, simulated, *cells(ours, case), *cells(theirs, case))
    return 0


if __name__ == "__main__":
    sys.exit(main())

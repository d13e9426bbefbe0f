"""Holds `paceline plan` against real steps on an H100.

A case is named as in `compare.py`. `llama-400m` and `llama-2b` are shapes that the profile
was not fitted to. `fit-32` gives `llama-1b` 32 GiB, and runs the setting that `--fit` picks against
recomputing every block. The driver's figure is the most that `nvidia-smi` shows beside the arena,
so nothing else may use the card meanwhile. Time is the median of the steps after the second.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compare import BENCH, WARM_UP_STEPS, RunError, read_workload, run, write_tokens
from driver import MIB, driver_readings

GIB = 2**30
MOST_TIME_ERROR = 0.1
SMALL_CARD_GIB = 32
DOCUMENTS: dict[str, Any] = {"data.mask_documents": True}


def llama(layers: int, hidden: int, heads: int, kv_heads: int, ffn: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model.config.num_hidden_layers": layers,
        "model.config.hidden_size": hidden,
        "model.config.num_attention_heads": heads,
        "model.config.num_key_value_heads": kv_heads,
        "model.config.intermediate_size": ffn,
        "model.config.vocab_size": vocabulary,
    }


def batch(length: int, size: int, micro_batch_size: int) -> dict[str, Any]:
    return {"data.sequence_length": length, "train.batch_size": size, "train.micro_batch_size": micro_batch_size}


# Each case's run file, and the keys that it changes.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{
        workload + mode: (workload, keys)
        for workload in ["smol-135m", "llama-1b", "llama-8b-stage"]
        for mode, keys in [("", {}), (":fp8", {"train.precision": "fp8"})]
    },
    "llama-1b:documents": ("llama-1b", DOCUMENTS),
    "llama-8b:lora": ("llama-8b", DOCUMENTS | {"lora.rank": 16}),
    "llama-8b:lora-fp8": ("llama-8b", DOCUMENTS | {"lora.rank": 16, "train.precision": "fp8"}),
    "llama-400m": ("llama-1b", llama(24, 1024, 16, 16, 2816, 50304) | batch(1024, 64, 16)),
    "llama-2b": ("llama-8b-stage", llama(24, 2560, 20, 5, 6912, 64000) | batch(3072, 12, 3)),
}
FIT_CASE = f"fit-{SMALL_CARD_GIB}"


@dataclass(frozen=True)
class Real:
    peak_bytes: list[int]
    step_seconds: float
    # All that the driver had handed out, at its most.
    driver_bytes: int | None


def paceline(arguments: argparse.Namespace, command: str, workload: str, keys: dict[str, Any], *flags: str) -> str:
    sets = [f"{key}={json.dumps(value)}" for key, value in keys.items()] + arguments.set
    line = [arguments.binary, command, str(BENCH / f"{workload}.toml"), *flags, *(f"--set={one}" for one in sets)]
    return run(line, arguments.timeout).stdout


def plan(arguments: argparse.Namespace, workload: str, keys: dict[str, Any], *flags: str) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(
        paceline(arguments, "plan", workload, keys, "--json", "--on", arguments.on, *flags)
    )
    return found


def train(arguments: argparse.Namespace, workload: str, keys: dict[str, Any], tokens_per_step: float) -> Real:
    with tempfile.TemporaryDirectory() as folder:
        # One step's tokens. Each epoch shuffles them anew.
        settings = read_workload(workload, keys | {"data.train": f"{folder}/tokens.bin"})
        write_tokens(settings, 1)
        own = {"run.dir": f"{folder}/run", "data.train": settings["data"]["train"], "train.steps": arguments.steps}
        with driver_readings(arguments.gpu) as readings:
            table = paceline(arguments, "train", workload, keys | own, *["--profile"] * arguments.profile)
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    if arguments.profile:
        print(table, file=sys.stderr)
    speed = statistics.median(line["tokens_per_second"] for line in lines[WARM_UP_STEPS:])
    return Real(lines[-1]["peak_bytes"], tokens_per_step / speed, max(readings, default=None))


def print_row(case: str, *cells: object) -> None:
    print(f"{case:<20}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def check(arguments: argparse.Namespace, case: str, workload: str, keys: dict[str, Any]) -> tuple[Real, list[str]]:
    """Prints one row, and returns what was measured, with each promise that was not kept."""
    predicted = plan(arguments, workload, keys)
    real = train(arguments, workload, keys, predicted["tokens_per_second"] * predicted["step_seconds"])
    error = predicted["step_seconds"] / real.step_seconds - 1
    beside = None if real.driver_bytes is None else real.driver_bytes - sum(real.peak_bytes)
    print_row(
        case,
        max(predicted["peak_bytes"]),
        max(real.peak_bytes),
        "unknown" if beside is None else beside // MIB,
        predicted["reserve_bytes"] // MIB,
        f"{1e3 * predicted['step_seconds']:.1f}",
        f"{1e3 * real.step_seconds:.1f}",
        f"{error:+.1%}",
    )
    promises = {
        "the peaks differ": predicted["peak_bytes"] == real.peak_bytes,
        "the driver's figure is unknown or above the reserve": beside is not None
        and beside <= predicted["reserve_bytes"],
        f"the time is off by more than {MOST_TIME_ERROR:.0%}": abs(error) <= MOST_TIME_ERROR,
    }
    return real, [f"{case}: {fault}" for fault, is_kept in promises.items() if not is_kept]


def check_fit(arguments: argparse.Namespace) -> list[str]:
    setting = plan(arguments, "llama-1b", {}, "--fit=1", f"--memory={SMALL_CARD_GIB}")["setting"]
    picked, faults = check(arguments, f"{FIT_CASE}: the pick", "llama-1b", setting)
    blocks, more_faults = check(arguments, f"{FIT_CASE}: all blocks", "llama-1b", {"recompute.blocks": "all"})
    used, gain = (picked.driver_bytes or 0) / GIB, blocks.step_seconds / picked.step_seconds
    recompute = ", ".join(f"{key} = {value}" for key, value in setting.items() if key.startswith("recompute"))
    print(f"The pick ({recompute}) took {used:.2f} GiB by the driver, at {gain:.3f} times the speed of all blocks.")
    if used > SMALL_CARD_GIB or gain <= 1:
        faults.append(f"{FIT_CASE}: the pick is too large or too slow")
    return faults + more_faults


def main() -> int:
    names = [*CASES, FIT_CASE]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(names)}")
    parser.add_argument("--binary", default=str(BENCH.parent / "target/release/paceline"), help="Paceline's")
    parser.add_argument("--on", default="H100", help="the card or profile to plan for (default: %(default)s)")
    parser.add_argument("--gpu", default="0", help="the card, as nvidia-smi counts (default: %(default)s)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to Paceline")
    parser.add_argument("--steps", type=int, default=4, help="in each run (default: %(default)s)")
    parser.add_argument("--profile", action="store_true", help="also print each run's kernels, which slows a step")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each run (default: %(default)s)")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"no case {', '.join(sorted(unknown))}; use {', '.join(names)}")
    if arguments.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be above {WARM_UP_STEPS}")

    print_row("case", "planned bytes", "real bytes", "beside, MiB", "reserve, MiB", "planned ms", "real ms", "error")
    faults = []
    for case in arguments.cases or names:
        try:
            faults += check_fit(arguments) if case == FIT_CASE else check(arguments, case, *CASES[case])[1]
        except RunError as error:
            faults.append(f"{case}: {error}")
    print("\n".join(faults) or "All predictions held.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())

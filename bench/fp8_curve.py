"""Trains one run file in bf16 and in FP8, plots both losses, and prints how far apart they end.

The smoothed loss is the mean over the last steps, as many as --window says. It needs matplotlib.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from compare import BENCH, RunError, run

PRECISIONS = ["bf16", "fp8"]


def train(precision: str, arguments: argparse.Namespace) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        sets = [*arguments.set, f"run.dir={folder}", "run.save=false", f"train.precision={precision}"]
        run([arguments.binary, "train", arguments.run_file, *(f"--set={one}" for one in sets)], arguments.timeout)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return [line["loss"] for line in lines if "loss" in line]


def smooth(losses: list[float], window: int) -> list[float]:
    return [statistics.fmean(losses[max(0, end - window) : end]) for end in range(1, len(losses) + 1)]


def plot(curves: dict[str, list[float]], gaps: list[float], window: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[3, 1])
    steps = range(1, len(gaps) + 1)
    for (precision, curve), style in zip(curves.items(), ["-", "--"], strict=True):
        above.plot(steps, curve, style, label=precision)
    above.set(ylabel=f"loss, mean of {window} steps")
    above.legend()
    below.axhline(0, color="grey", linewidth=0.5)
    below.plot(steps, gaps, color="black")
    below.set(xlabel="step", ylabel="FP8 over bf16, %")
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_file")
    parser.add_argument("--binary", default=str(BENCH.parent / "target/release/paceline"), help="Paceline's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to Paceline")
    parser.add_argument("--plot", type=Path, default=Path("fp8-loss.png"), help="default: %(default)s")
    parser.add_argument("--window", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.window < 1:
        parser.error("--window must be at least 1")

    try:
        curves = {precision: smooth(train(precision, arguments), arguments.window) for precision in PRECISIONS}
    except RunError as error:
        print(f"failed: {error}", file=sys.stderr)
        return 1
    gaps = [100 * (fp8 / bf16 - 1) for bf16, fp8 in zip(*curves.values(), strict=True)]
    ends = ", ".join(f"{precision} {curve[-1]:.4f}" for precision, curve in curves.items())
    print(f"smoothed loss after {len(gaps)} steps: {ends}; FP8 differs by {gaps[-1]:+.2f}%")
    plot(curves, gaps, arguments.window, arguments.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())

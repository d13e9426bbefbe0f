"""Trains one run file with AdamW and with Muon for the same time, at several learning rates.

A short run of each optimizer finds how many steps fit the time. The table has every run's last
validation loss, and the plot each optimizer's best run by the clock. The first step, which compiles
kernels, and the validations are off the clock. Runs that --dir already holds are not made again.
"""

import argparse
import itertools
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from compare import RunError
from curves import new_parser, train

OPTIMIZERS = ["adamw", "muon"]
TRIAL_STEPS = 12
VALIDATIONS = 10


@dataclass
class Curve:
    step_seconds: list[float]
    # The seconds so far, and the validation loss.
    points: list[tuple[float, float]]


def curve_of(name: str, settings: list[str], arguments: argparse.Namespace) -> Curve:
    lines = train(arguments.dir / name, settings, arguments)
    pairs = itertools.pairwise(line for line in lines if "loss" in line)
    seconds = [(line["tokens_seen"] - last["tokens_seen"]) / line["tokens_per_second"] for last, line in pairs]
    validations = [line for line in lines if "validation_loss" in line and line["step"] > 0]
    return Curve(seconds, [(sum(seconds[: line["step"] - 1]), line["validation_loss"]) for line in validations])


def best_of(optimizer: str, arguments: argparse.Namespace) -> tuple[str, Curve]:
    settings = [f"optimizer.name={optimizer}", "optimizer.warmup_share=0.1", "optimizer.final_learning_rate=0"]
    trial = curve_of(f"{optimizer}-trial", [*settings, f"train.steps={TRIAL_STEPS}"], arguments)
    steps = round(arguments.seconds / statistics.median(trial.step_seconds))
    settings += [f"train.steps={steps}", f"train.validate_every={-(-steps // VALIDATIONS)}"]
    curves = {}
    for rate in getattr(arguments, optimizer):
        curve = curve_of(f"{optimizer}-{rate:g}", [*settings, f"optimizer.learning_rate={rate}"], arguments)
        seconds, loss = curve.points[-1]
        print(f"{optimizer} at {rate:g}: {steps} steps in {seconds:.1f} s, validation loss {loss:.4f}", flush=True)
        curves[f"{optimizer} at {rate:g}"] = curve
    return min(curves.items(), key=lambda named: named[1].points[-1][1])


def plot(curves: list[tuple[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves:
        axes.plot(*zip(*curve.points, strict=True), marker=".", label=label)
    axes.set(xlabel="seconds of training", ylabel="validation loss")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="of training in each run (default: %(default)s)")
    for optimizer in OPTIMIZERS:
        parser.add_argument(f"--{optimizer}", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3], metavar="RATE")
    parser.add_argument("--dir", type=Path, default=Path("runs/optimizers"), help="default: %(default)s")
    parser.add_argument("--plot", type=Path, help="a picture to write, which needs matplotlib")
    arguments = parser.parse_args()
    try:
        curves = [best_of(optimizer, arguments) for optimizer in OPTIMIZERS]
    except RunError as error:
        print(f"failed: {error}", file=sys.stderr)
        return 1
    if arguments.plot:
        plot(curves, arguments.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Trains one run file in bf16 and in FP8, plots both losses, and prints how far apart they end.

With --compact it compares f32 state and compact state instead, both in bf16.

Rounding alone sends two runs apart, so it trains several seeds and also compares their means.
The smoothed loss is the mean over the last steps, as many as --window says. It needs matplotlib.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from compare import RunError
from curves import new_parser, train

# Each is a pair of runs, by their names and settings. The first is the plain one.
PRECISIONS = {"bf16": ["train.precision=bf16"], "FP8": ["train.precision=fp8"]}
STATES = {"f32": ["train.precision=bf16"], "compact": ["train.precision=bf16", "memory.state=compact"]}


def losses_of(settings: list[str], seed: int, arguments: argparse.Namespace) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        lines = train(Path(folder), [*settings, f"run.seed={seed}"], arguments)
        return [line["loss"] for line in lines if "loss" in line]


def smooth(losses: list[float], window: int) -> list[float]:
    return [statistics.fmean(losses[max(0, end - window) : end]) for end in range(1, len(losses) + 1)]


Curves = dict[str, list[float]]


def gaps(curves: Curves) -> list[float]:
    """At each step, by how many percent the second run's loss is above the first's."""
    return [100 * (other / plain - 1) for plain, other in zip(*curves.values(), strict=True)]


def print_ends(name: str, curves: Curves) -> None:
    ends = ", ".join(f"{label} {curve[-1]:.4f}" for label, curve in curves.items())
    print(f"{name}: {ends}; the second differs by {gaps(curves)[-1]:+.2f}%", flush=True)


def plot(means: Curves, seeds: list[Curves], window: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    steps = range(1, len(gaps(means)) + 1)
    for (label, curve), style in zip(means.items(), ["-", "--"], strict=True):
        above.plot(steps, curve, style, label=label)
    above.set(ylabel=f"loss, mean of {window} steps and {len(seeds)} seeds")
    above.legend()
    below.axhline(0, color="grey", linewidth=0.5)
    for seed, curves in enumerate(seeds):
        below.plot(steps, gaps(curves), color="silver", label=None if seed else "each seed")
    below.plot(steps, gaps(means), color="black", label="their mean")
    below.set(xlabel="step", ylabel=" over ".join(reversed(means)) + ", %")
    below.legend(loc="upper left")
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--compact", action="store_true", help="compare the forms of the optimizer's state")
    parser.add_argument("--plot", type=Path, default=Path("losses.png"), help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--window", type=int, default=50, help="default: %(default)s")
    arguments = parser.parse_args()
    if min(arguments.window, arguments.seeds) < 1:
        parser.error("--window and --seeds must be at least 1")

    pair = STATES if arguments.compact else PRECISIONS
    seeds: list[Curves] = []
    try:
        for seed in range(arguments.seeds):
            seeds.append({name: smooth(losses_of(pair[name], seed, arguments), arguments.window) for name in pair})
            print_ends(f"seed {seed}", seeds[-1])
    except RunError as error:
        print(f"failed: {error}", file=sys.stderr)
        return 1
    means = {
        name: [statistics.fmean(losses) for losses in zip(*(curves[name] for curves in seeds), strict=True)]
        for name in pair
    }
    print_ends("mean", means)
    plot(means, seeds, arguments.window, arguments.plot)
    return 0


if __name__ == "__main__":
    sys.exit(main())

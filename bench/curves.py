"""What the scripts share that train one run file several times, and compare its losses."""

import argparse
import json
from pathlib import Path
from typing import Any

from compare import BENCH, run


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the arguments that `train` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_file")
    parser.add_argument("--binary", default=str(BENCH.parent / "target/release/paceline"), help="Paceline's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="passed on to Paceline")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each run (default: %(default)s)")
    return parser


def train(folder: Path, settings: list[str], arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """The metrics of the run in `folder`, which is made with these further `settings` unless it is there."""
    metrics = folder / "metrics.jsonl"
    if not metrics.exists():
        sets = [*arguments.set, *settings, f"run.dir={folder}", "run.save=false"]
        run([arguments.binary, "train", arguments.run_file, *(f"--set={one}" for one in sets)], arguments.timeout)
    return [json.loads(line) for line in metrics.read_text().splitlines()]

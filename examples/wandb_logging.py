"""Trains a run file, and logs it to Weights & Biases: `python examples/wandb_logging.py RUN.toml`.

It needs `pip install wandb`. With WANDB_MODE=offline it needs no account.
"""

import sys
from typing import Any

import paceline
import wandb

with wandb.init(project="paceline") as tracked:

    def log(metrics: dict[str, Any]) -> None:
        tracked.log({key: value for key, value in metrics.items() if key != "peak_bytes"}, step=metrics["step"])

    paceline.train(sys.argv[1], on_step=log, on_validation=log)

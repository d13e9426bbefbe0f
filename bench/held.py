"""Takes multiprocessors away from a run, which shows on one card what NCCL beside it would cost."""

import subprocess
from pathlib import Path


def holding(multiprocessors: int, metrics: Path, steps: int, scratch: Path) -> list[str]:
    """What to put before a command, to hold them from its first line of `metrics` until step `steps`. Needs nvcc."""
    if not multiprocessors:
        return []
    source, library = Path(__file__).with_name("hold.cu"), scratch / "hold.so"
    subprocess.run(["nvcc", "-arch=native", "-shared", "-Xcompiler=-fPIC", source, "-o", library], check=True)
    variables = {"LD_PRELOAD": library, "HOLD_FILE": metrics, "HOLD_BLOCKS": multiprocessors, "HOLD_LINES": steps}
    return ["env", *(f"{name}={value}" for name, value in variables.items())]

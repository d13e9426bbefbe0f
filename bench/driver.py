"""A card's memory in use, as `nvidia-smi` shows it. Nothing else may use the card meanwhile."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MIB = 2**20


def bytes_in_use(gpu: str) -> int | None:
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(query, capture_output=True, check=True, timeout=10).stdout) * MIB
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@contextmanager
def driver_readings(gpu: str | None) -> Iterator[list[int]]:
    """Gives a list that fills, while the block runs, with the bytes in use beyond those at its start."""
    readings: list[int] = []
    before, ended = bytes_in_use(gpu) if gpu else None, threading.Event()

    def watch() -> None:
        while gpu and before is not None and not ended.wait(0.15):
            if (now := bytes_in_use(gpu)) is not None:
                readings.append(now - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        ended.set()
        watcher.join()

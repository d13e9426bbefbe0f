"""Hands rows that live in Python to the command, as files of JSON lines."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from paceline._errors import InputError


def write(rows: Iterable[object], file: IO[bytes], name: str) -> str:
    """Returns a digest of what it has written. `name` is for errors."""
    digest = hashlib.sha256()
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(f"{name}: row {number} is of type {type(row).__name__}, and must be a dict")
        try:
            line = json.dumps(dict(row), default=plain).encode() + b"\n"
        except (TypeError, ValueError) as error:
            raise InputError(f"{name}: row {number}: {error}") from None
        digest.update(line)
        file.write(line)
    return digest.hexdigest()[:16]


def plain(value: Any) -> object:
    """Arrays as lists, and dates as text."""
    for method in ["tolist", "isoformat"]:
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}; remove that column")


def cached(rows: Iterable[object], name: str) -> Path:
    """A file of the rows in Paceline's cache. The same rows get the same file, and so are tokenized once."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "paceline"
    folder = Path(os.environ.get("PACELINE_CACHE") or home).absolute() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "rows")
        with partial.open("wb") as file:
            path = folder / f"{write(rows, file, name)}.jsonl"
        if not path.exists():
            partial.replace(path)
    return path


def is_source(value: object) -> bool:
    """Whether an entry of a list stands for a source of rows, and is no row itself."""
    return not isinstance(value, Mapping) or "path" in value and value.keys() <= {"path", "weight"}


def as_paths(value: Any, key: str) -> Any:
    """The value of `data.train` or `data.validation`, with a path in the place of each list of rows or data set."""
    if value is None or isinstance(value, (str, os.PathLike, int, float)):
        return value
    if isinstance(value, Mapping):
        if not is_source(value):
            raise InputError(f"{key} is a dict with the keys {list(value)}; give one split, a list of rows or a path")
        return {**value, "path": as_paths(value["path"], key)}
    if isinstance(value, (list, tuple)) and all(map(is_source, value)):
        return [as_paths(source, key) for source in value]
    if not hasattr(value, "__len__") or hasattr(value, "iterrows"):
        raise InputError(f"{key} is of type {type(value).__name__}; give a datasets.Dataset, a list of rows or a path")
    return cached(value, key)

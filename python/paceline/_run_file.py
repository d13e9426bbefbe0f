"""Turns a run, which is a path or a dict, into the command's arguments."""

import contextlib
import json
import numbers
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline._errors import InputError
from paceline._rows import as_paths

Run = str | os.PathLike[str] | Mapping[str, Any]

SOURCES = ["data.train", "data.validation"]


def toml(value: Any, key: str) -> str:
    """`value` on one line. Keys whose value is None are left out."""
    if key in SOURCES:
        return toml(as_paths(value, key), f"{key}[]")
    if isinstance(value, os.PathLike):
        return toml(os.fspath(value), key)
    if isinstance(value, (str, bool)):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, Mapping):
        return "{" + ", ".join(entries(value, f"{key}.")) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(toml(item, f"{key}[]") for item in value) + "]"
    raise InputError(f"{key.removesuffix('[]')}: a run file cannot hold a value of type {type(value).__name__}")


def entries(table: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in table.items():
        if value is not None:
            yield f"{toml(str(name), '')} = {toml(value, f'{prefix}{name}')}"


@contextlib.contextmanager
def arguments_of(run: Run, changes: Mapping[str, Any] | None) -> Iterator[list[str]]:
    """The last arguments of a command that takes a run file."""
    sets = [f"--set={key}={toml(value, key)}" for key, value in (changes or {}).items()]
    if isinstance(run, (str, os.PathLike)):
        yield [*sets, "--", os.fspath(run)]
        return
    if not isinstance(run, Mapping):
        raise InputError(f"a run is a path or a dict of sections, and not of type {type(run).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.toml")
        path.write_bytes("".join(f"{line}\n" for line in entries(run, "")).encode(errors="surrogatepass"))
        try:
            yield [*sets, "--", str(path)]
        except InputError as error:
            # The user has never seen that file.
            error.args = (re.sub(rf"{re.escape(str(path))}(, \w+ \d+)*: ", "", str(error)),)
            raise

"""Runs the command, and reads its events."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import IO, Any

from paceline._display import Display
from paceline._errors import InputError, RunError

Event = dict[str, Any]

BAD_INPUT = 2


def binary() -> str:
    """The command that was installed with this module, whatever is on the path."""
    for file in metadata.files("paceline") or []:
        if file.name == "paceline":
            return str(file.locate())
    raise RunError("the paceline command is missing from this package; install it again")


def read_events(stream: IO[bytes]) -> Iterator[Event]:
    for line in stream:
        try:
            event = json.loads(line)
        except ValueError:
            event = None
        # Libraries such as NCCL write to the same stream.
        is_event = isinstance(event, dict) and "event" in event
        yield event if is_event else {"event": "note", "text": line.decode(errors="replace").rstrip()}


def stop(process: "subprocess.Popen[bytes]", events: Iterator[Event], display: Display) -> None:
    """Has the command save and end. A further interrupt kills it, and its ranks die with it."""
    try:
        process.terminate()
        for event in events:
            display.show(event)
        process.wait()
    finally:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def call(arguments: Sequence[str], verbose: bool, on_event: Callable[[Event], object] | None = None) -> list[Any]:
    """Returns the command's results. When this returns or raises, the command has ended."""
    results, errors = [], []
    with tempfile.TemporaryFile() as stderr, contextlib.closing(Display(verbose)) as display:
        try:
            # In a session of its own it gets a Ctrl-C once, from here, and not from the terminal too.
            process = subprocess.Popen(
                [binary(), "--events", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )
        except ValueError as error:
            raise InputError(f"an argument cannot be passed on: {error}") from None
        except OSError as error:
            raise RunError(f"cannot start the paceline command: {error}") from None
        assert process.stdout is not None
        with process.stdout:
            try:
                for event in read_events(process.stdout):
                    display.show(event)
                    if event["event"] == "result":
                        results.append(event["value"])
                    elif event["event"] == "error":
                        errors.append(event["message"])
                    if on_event:
                        on_event(event)
                status = process.wait()
            except BaseException:
                stop(process, read_events(process.stdout), display)
                raise
        stderr.seek(0)
        log = stderr.read().decode(errors="replace").strip()
    if status == 0:
        return results
    # Each rank may give the same message.
    message = "\n".join(dict.fromkeys(errors)) or log.removeprefix("error: ")
    if status == BAD_INPUT:
        raise InputError(message)
    raise RunError(f"the command was killed by signal {-status}\n{message}".strip() if status < 0 else message)

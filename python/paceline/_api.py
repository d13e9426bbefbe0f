"""The four functions."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, overload

from paceline import _rows
from paceline._command import Event, call
from paceline._errors import InputError, RunError
from paceline._run_file import Run, arguments_of

Model = str | os.PathLike[str]
Metrics = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Result:
    """How a run stands after `train`."""

    step: int
    """The last step that was taken."""
    finished: bool
    """False if it has stopped early. The same call then resumes it."""
    run_dir: Path
    model_dir: Path | None
    """The Hugging Face folder of a run that is finished, and saves."""
    metrics: list[Metrics] = field(repr=False)
    """Each line of `metrics.jsonl`: the whole run's steps and validations."""


def flags(**values: object) -> list[str]:
    """A flag for each value that is neither None nor False."""
    given = {name.replace("_", "-"): value for name, value in values.items()}
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def only(results: list[Any]) -> dict[str, Any]:
    if not results:
        raise RunError("the command gave no result; under a launcher, only the first rank has one")
    return dict(results[0])


def train(
    run: Run,
    *,
    set: Mapping[str, Any] | None = None,
    on_step: Callable[[Metrics], object] | None = None,
    on_validation: Callable[[Metrics], object] | None = None,
    stop_after: int | None = None,
    accept_changes: bool = False,
    verbose: bool = True,
) -> Result:
    """Trains or resumes `run`: the path of a run file, or a dict of its sections.

    `set` changes keys, as in `{"train.steps": 100}`. The callbacks get each new line of `metrics.jsonl`.
    After an interrupt, or an exception in a callback, the run saves and ends before that is raised.
    """

    def on_event(event: Event) -> None:
        if callback := {"step": on_step, "validation": on_validation}.get(event["event"]):
            callback({key: value for key, value in event.items() if key != "event"})

    with arguments_of(run, set) as arguments:
        options = flags(stop_after=stop_after, accept_changes=accept_changes)
        result = only(call(["train", *options, *arguments], verbose, on_event))
    run_dir, model_dir = Path(result["run_dir"]).absolute(), result["model_dir"]
    record = run_dir / "metrics.jsonl"
    metrics = [json.loads(line) for line in record.read_bytes().splitlines()] if record.exists() else []
    return Result(result["step"], result["finished"], run_dir, model_dir and Path(model_dir).absolute(), metrics)


def plan(
    run: Run,
    *,
    set: Mapping[str, Any] | None = None,
    on: str | None = None,
    fit: str | int | None = None,
    memory: float | None = None,
    host_memory: float | None = None,
    verbose: bool = True,
) -> dict[str, Any]:
    """The memory and speed of `run`, here or `on` a card such as "H100", as `paceline plan --json` gives them.

    With `fit`, such as "8xH100", it searches for the best layout instead. The two memories are in GiB.
    """
    with arguments_of(run, set) as arguments:
        options = flags(on=on, fit=fit, memory=memory, host_memory=host_memory)
        return only(call(["plan", "--json", *options, *arguments], verbose))


def evaluate(
    run: Run, *, set: Mapping[str, Any] | None = None, model: Model | None = None, verbose: bool = True
) -> dict[str, Any]:
    """The loss on the validation data, of the run's newest checkpoint or of `model`, as `paceline eval --json`."""
    with arguments_of(run, set) as arguments:
        return only(call(["eval", "--json", *flags(model=model and os.fspath(model)), *arguments], verbose))


@overload
def generate(model: Model | None, prompt: str | Messages, **options: Any) -> str: ...
@overload
def generate(model: Model | None, prompt: Sequence[str | Messages], **options: Any) -> list[str]: ...
def generate(model: Model | None, prompt: Any, **options: Any) -> str | list[str]:
    """The text that `model` adds to `prompt`, or for a list of prompts a list of texts.

    With `chat=True` a prompt is the user's turn, or a list of messages. The other options are the flags of
    `paceline generate`: `system`, `max_tokens`, `temperature`, `top_k`, `top_p`, `seed`, `device` and so on.
    """
    if model is None:
        raise InputError("there is no model: a run has a model_dir once it is finished, and its run_dir serves before")
    is_one = not isinstance(prompt, (list, tuple)) or bool(prompt) and isinstance(prompt[0], Mapping)
    prompts = [prompt] if is_one else prompt
    if not prompts:
        return []
    verbose = options.pop("verbose", True)
    if options.get("start_of_document") is False:
        options["start_of_document"] = "false"
    with tempfile.NamedTemporaryFile(prefix="prompts-", suffix=".jsonl") as file:
        _rows.write(({"prompt": prompt} for prompt in prompts), file, "prompt")
        file.flush()
        rows = call(["generate", *flags(prompts=file.name, **options), "--", os.fspath(model)], verbose)
    texts = [str(row["generated"]) for row in rows]
    return texts[0] if is_one else texts

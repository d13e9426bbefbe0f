"""Shows a command's events: notes as lines, and progress as a bar in a terminal or a notebook."""

import sys
import time
from typing import Any

# Where there is no bar, the seconds between two lines about steps.
LINE_INTERVAL = 5.0


class Display:
    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self.has_bars = sys.stderr is not None and sys.stderr.isatty() or "ipykernel" in sys.modules
        self.task = ""
        self.bar: Any = None
        self.steps = 0
        self.last_line = -LINE_INTERVAL

    def show(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "note" and (self.verbose or event["text"].startswith("warning")):
            self.note(event["text"])
        if not self.verbose:
            return
        if kind == "output" and event["text"].strip():
            self.note(event["text"].rstrip("\n"))
        elif kind == "progress":
            self.advance(event["task"], event["done"], event["total"])
        elif kind == "started":
            self.steps = event["steps"]
            self.advance("training", event["steps_done"], self.steps)
        elif kind == "validation":
            self.note(f"step {event['step']}/{self.steps}  validation loss {figure(event['validation_loss'])}")
        elif kind == "step":
            self.step(event)

    def step(self, event: dict[str, Any]) -> None:
        speed = event["tokens_per_second"] or 0
        detail = f"loss {figure(event['loss'])}  lr {event['learning_rate']:.1e}  {speed:.0f} tokens/s"
        self.advance("training", event["step"], self.steps, detail)
        if not self.has_bars and (event["step"] == self.steps or time.monotonic() - self.last_line >= LINE_INTERVAL):
            self.note(f"step {event['step']}/{self.steps}  {detail}")
            self.last_line = time.monotonic()

    def advance(self, task: str, done: int, total: int, detail: str = "") -> None:
        if not self.has_bars:
            return
        if task != self.task:
            # Importing it warns in a notebook that has no widgets.
            from tqdm.auto import tqdm

            self.close()
            is_training = task == "training"
            self.task = task
            self.bar = tqdm(desc=task, total=total, initial=done, leave=is_training, unit_scale=not is_training)
        self.bar.set_postfix_str(detail, refresh=False)
        self.bar.update(done - self.bar.n)
        if done >= total:
            self.close()

    def note(self, text: str) -> None:
        if self.bar is None:
            print(text, file=sys.stderr)
        else:
            self.bar.write(text, file=sys.stderr)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.task, self.bar = "", None


def figure(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"

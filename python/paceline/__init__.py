"""Train, plan, evaluate and sample language models. Each function runs the `paceline` command."""

from paceline._api import Result, evaluate, generate, plan, train
from paceline._errors import InputError, RunError

__all__ = ["InputError", "Result", "RunError", "evaluate", "generate", "plan", "train"]

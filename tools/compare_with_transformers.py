"""Trains a run file in Paceline and in transformers, and compares them step by step.

Both run in f32 on the CPU, without dropout or shuffling, and in a temporary folder. Then
transformers loads the model that Paceline wrote, and must give it Paceline's own loss.
`data.train` may name text files and llm.c token files. Needs torch and transformers.
"""

import argparse
import glob
import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import reference
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

CHECKED_SAMPLES = 2


def read_run(path: Path, sets: list[str]) -> dict[str, Any]:
    run = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    for assignment in sets:
        key, _, text = assignment.partition("=")
        *parents, name = key.split(".")
        table = run
        for parent in parents:
            table = table.setdefault(parent, {})
        try:
            table[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            table[name] = text
    return run


def dropout_keys(run: dict[str, Any]) -> list[str]:
    model = run["model"]
    model_type = model.get("config", {}).get("model_type") or AutoConfig.from_pretrained(model["from"]).model_type
    return ["embd_pdrop", "attn_pdrop", "resid_pdrop"] if model_type == "gpt2" else ["attention_dropout"]


def train_in_paceline(arguments: argparse.Namespace, run: dict[str, Any], folder: Path, *more: str) -> list[Any]:
    """The lines of metrics.jsonl. The last has the trained model's loss on the first samples."""
    sets = [
        "run.device=cpu",
        "train.precision=f32",
        "train.balance_weight=0",
        *arguments.set,
        f"run.dir={folder}",
        "run.save=true",
        "data.shuffle=false",
        f"data.validation={json.dumps(run['data']['train'])}",
        "train.validate_every=0",
        f"train.validation_samples={CHECKED_SAMPLES}",
        *(f"model.config.{key}=0" for key in dropout_keys(run)),
        *more,
    ]
    command = [arguments.binary, "train", arguments.run, *(f"--set={one}" for one in sets)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise SystemExit(finished.stderr)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def read_stream(data: dict[str, Any], exported: Path) -> list[int]:
    """The joined tokens, with text encoded by transformers, from the tokenizer that Paceline exported."""
    patterns = [data["train"]] if isinstance(data["train"], str) else data["train"]
    tokens: list[int] = []
    for path in (Path(name) for pattern in patterns for name in sorted(glob.glob(pattern, recursive=True))):
        if path.suffix == ".bin":
            tokens += reference.read_tokens(path)
            continue
        tokenizer: Any = AutoTokenizer.from_pretrained(exported)
        end = data.get("end_of_document", tokenizer.eos_token_id)
        tokens += tokenizer.encode(path.read_bytes().decode("utf-8-sig"), add_special_tokens=False)
        tokens.append(end if isinstance(end, int) else tokenizer.convert_tokens_to_ids(end))
    return tokens


def load(source: str | Path) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    if any(report.values()):
        raise SystemExit(f"transformers does not load {source} cleanly: {report}")
    return model.eval()


def relative(ours: float, theirs: float) -> float:
    return abs(ours - theirs) / abs(theirs)


def compare(arguments: argparse.Namespace, folder: Path) -> list[float]:
    """Prints the comparison, and returns every relative difference."""
    run = read_run(arguments.run, arguments.set)
    *steps, validation = train_in_paceline(arguments, run, folder / "run")
    start = run["model"].get("from")
    if start is None or run["model"].get("fresh") or run["model"].get("config"):
        # A step at a rate of 0 exports the model that Paceline starts from.
        idle = ["train.steps=1", "optimizer.learning_rate=0", "optimizer.decay=constant"]
        train_in_paceline(arguments, run, folder / "start", *idle)
        start = folder / "start/model"
    model, exported = load(start), load(folder / "run/model")
    tokens = read_stream(run["data"], folder / "run/model")

    differences = []
    print(f"{'step':>4}{'loss':>12}{'transformers':>14}{'':>9}{'grad_norm':>12}{'transformers':>14}")
    for ours, theirs in zip(steps, reference.train(model, tokens, run), strict=True):
        pairs = [(ours["loss"], theirs.loss), (ours["grad_norm"], theirs.grad_norm)]
        differences += [relative(*pair) for pair in pairs]
        print(f"{ours['step']:>4}" + "".join(f"{a:>12.6f}{b:>14.6f}{relative(a, b):>9.1e}" for a, b in pairs))
    print(f"largest difference: loss {max(differences[0::2]):.1e}, gradient norm {max(differences[1::2]):.1e}")

    batch = reference.samples(tokens, run["data"]["sequence_length"])[:CHECKED_SAMPLES]
    with torch.no_grad():
        loss = reference.mean_loss(exported, batch).item()
        logits, expected = (one(batch[:, :-1]).logits for one in (exported, model))
    differences += [
        relative(validation["validation_loss"], loss),
        ((logits - expected).norm() / expected.norm()).item(),
    ]
    print(f"model/ in transformers: loss {loss:.6f}, {differences[-2]:.1e} from Paceline's")
    print(f"its logits are {differences[-1]:.1e} from those of the model that transformers trained")
    return differences


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, metavar="RUN.toml")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for paceline")
    parser.add_argument("--binary", default="target/release/paceline", help="default: %(default)s")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="relative (default: %(default)s)")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        differences = compare(arguments, Path(folder))
    return 0 if all(difference <= arguments.tolerance for difference in differences) else 1


if __name__ == "__main__":
    sys.exit(main())

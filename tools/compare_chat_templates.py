"""Holds Paceline's chats against transformers', for each `*.jinja` in a folder.

Each template renders a few chats in both. Where NAME.jinja has a twin NAME_training.jinja, with
`generation` blocks and the same text, the answers that Paceline finds in the first must be those
that transformers marks in the second, but for white space after a turn. Needs transformers.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TWIN = "_training"
BLOCK = re.compile(r"\{%-?\s*generation")
# What a template's own tokenizer would have as one token.
TAG = re.compile(r"<[|｜/]?[\w▁:|/]+[|｜]?>|\[/?[A-Z_]+\]")

RUN_FILE = """
[model.config]
model_type = "llama"
vocab_size = 1024
hidden_size = 16
intermediate_size = 16
num_hidden_layers = 1
num_attention_heads = 1
max_position_embeddings = 8192

[data]
train = "chat.jsonl"
tokenizer = "."
sequence_length = 8192
pack = false

[train]
steps = 1
batch_size = 1
"""


def turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


FIRST = [turn("user", "What is 2 + 2?"), turn("assistant", "It is 4.")]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich", "days": 2}}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "days": {"type": "integer", "description": "How far ahead"},
    },
    "required": ["city"],
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": PARAMETERS}}
CHATS: dict[str, dict[str, Any]] = {
    "one turn": {"messages": FIRST},
    "a system turn": {"messages": [turn("system", "Be brief."), *FIRST]},
    "several turns": {"messages": [*FIRST, turn("user", "Again: It is 4."), turn("assistant", "It is 4.")]},
    "odd text": {"messages": [turn("user", ' Say "日本" & {{ x }}\n'), turn("assistant", "\n 日本 & {{ x }} 🙂 ")]},
    "reasoning": {
        "messages": [
            turn("user", "Is 7 prime?"),
            turn("assistant", "Yes.", reasoning_content="Try 2.", thinking="Try 2."),
            turn("user", "And 9?"),
            turn("assistant", "No.", reasoning_content="Try 3.", thinking="Try 3."),
        ]
    },
    "tools": {
        "messages": [
            turn("user", "Will it rain?"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "dry", name="weather"),
            turn("assistant", "It will not."),
        ],
        "tools": [TOOL],
    },
}


def make_tokenizer(template: str) -> Any:
    """One token for each byte and each of the template's tags, so that any border can be seen."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted(set(TAG.findall(template))))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def answers(tokenizer: Any, tokens: list[int], is_target: list[bool]) -> list[str]:
    runs = itertools.groupby(zip(tokens, is_target, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]).rstrip() for is_answer, run in runs if is_answer]


def in_transformers(tokenizer: Any, template: str, chat: dict[str, Any]) -> tuple[list[int], list[str]] | None:
    """The tokens and the marked answers, or nothing if the template fails."""
    is_marked = BLOCK.search(template) is not None
    try:
        found = tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=template,
            return_dict=True,
            return_assistant_tokens_mask=is_marked,
        )
    except Exception:
        return None
    tokens = found["input_ids"]
    return tokens, answers(tokenizer, tokens, list(map(bool, found["assistant_masks"]))) if is_marked else []


def in_paceline(binary: Path, folder: Path, tokenizer: Any, chat: dict[str, Any]) -> tuple[list[int], list[str]] | str:
    """The tokens up to the last target and the answers, or the message of a refusal."""
    (folder / "chat.jsonl").write_text(json.dumps(chat) + "\n")
    command = [str(binary), "show", "run.toml", "--json"]
    shown = subprocess.run(command, cwd=folder, env={"PACELINE_CACHE": "cache"}, capture_output=True, text=True)
    if shown.returncode:
        return " ".join(shown.stderr.split())
    sample = json.loads(shown.stdout)
    targets = sample["targets"]
    last = max(index for index, target in enumerate(targets) if target >= 0)
    tokens = [*sample["tokens"][: last + 1], targets[last]]
    return tokens, answers(tokenizer, tokens, [False, *(target >= 0 for target in targets[: last + 1])])


def compare(binary: Path, path: Path) -> Counter[str]:
    """Counts the outcomes of one template's chats, and prints those that are not equal."""
    template, twin = path.read_text(), path.with_stem(path.stem + TWIN)
    has_twin = twin.exists() and not BLOCK.search(template)
    tokenizer, outcomes = make_tokenizer(template), Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        (folder / "run.toml").write_text(RUN_FILE)
        for case, chat in CHATS.items():
            if not (theirs := in_transformers(tokenizer, template, chat)):
                continue
            outcomes["rendered by transformers"] += 1
            ours = in_paceline(binary, folder, tokenizer, chat)
            if isinstance(ours, str):
                outcomes["refused"] += 1
                print(f"{path.stem}, {case}: {ours}")
                continue
            if ours[0] != theirs[0][: len(ours[0])]:
                outcomes["with another text"] += 1
                print(f"{path.stem}, {case}: {tokenizer.decode(ours[0])!r}\n  and not {tokenizer.decode(theirs[0])!r}")
                continue
            outcomes["with the same text"] += 1
            marked = in_transformers(tokenizer, twin.read_text(), chat) if has_twin else theirs
            if marked and marked[1] and marked[0] == theirs[0]:
                kind = "a twin's" if has_twin else "their own"
                outcomes[f"with {kind} answers" if ours[1] == marked[1] else f"without {kind} answers"] += 1
                if ours[1] != marked[1]:
                    print(f"{path.stem}, {case}: the answers are {ours[1]}\n  and not {marked[1]}")
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="such as trl/chat_templates, from the trl wheel")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parent.parent / "target/release/paceline")
    arguments = parser.parse_args()

    chats, templates = Counter[str](), Counter[str]()
    for path in sorted(arguments.folder.glob("*.jinja")):
        outcomes = compare(arguments.binary.resolve(), path)
        chats += outcomes
        templates.update(outcomes.keys())
    for outcome, count in chats.items():
        print(f"{count:5} chats in {templates[outcome]:3} templates {outcome}")
    return int(any(outcome.startswith(("with another", "without")) for outcome in chats))


if __name__ == "__main__":
    sys.exit(main())

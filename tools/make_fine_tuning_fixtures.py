"""Fine-tunes the models of make_fixtures.py with transformers and PEFT, and records what they compute.

Needs torch, transformers and peft. The tests read only the output, which is committed.
"""

import copy
import json
import random
import shutil
import tomllib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import reference
import torch
import torch.nn.functional as F
from make_fixtures import FIXTURES as MODELS
from make_fixtures import floats
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

FIXTURES = MODELS.parent / "fine-tuning"
IGNORED = -100
BETA = 0.3

# The models have 1 and 2 as their start and end. In llama-biased, 5 is the padding row, and here it ends a turn.
SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<assistant>", "<done>", "<system>"]
WORDS = ["red", "green", "blue", "one", "two", "three", "cat", "fox", "owl", "runs", "sleeps", "sun", "sunny", "not"]

TURN = "{{ message.content }} <done>"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<{{ message.role }}> "
    "{% if message.role == 'assistant' %}ANSWER{% else %}" + TURN + "{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
# Paceline has to find the answers in the first. transformers is told them by the second.
PLAIN_TEMPLATE = TEMPLATE.replace("ANSWER", TURN)
MARKED_TEMPLATE = TEMPLATE.replace("ANSWER", "{% generation %}" + TURN + "{% endgeneration %}")

# 11 examples in batches of 4 wrap around in step 3, and each step has a short micro-batch.
EXAMPLES = 11
RUN_FILE = """\
# Made by tools/make_fine_tuning_fixtures.py. The tests add the paths, and each case's settings.
[run]
device = "cpu"

[data]
sequence_length = 20
shuffle = false
pack = false

[train]
steps = 6
batch_size = 4
micro_batch_size = 3
precision = "f32"
balance_weight = 0

[optimizer]
learning_rate = 3e-3
final_learning_rate = 1e-3
warmup_steps = 2
epsilon = 1e-6
weight_decay = 0.5
clip_norm = 2.0
"""


@dataclass(frozen=True)
class Case:
    model: str
    data: str
    # PEFT's settings. Unless they say otherwise, both factors start random.
    lora: dict[str, Any] | None = None
    # model.freeze, and the same as the starts of transformers' names.
    freeze: dict[str, str] = field(default_factory=dict)
    # Whether all examples are packed into one sequence, which is then each step's batch.
    packed: bool = False


CASES = {
    "chats": Case("llama-biased", "chats"),
    "chats-packed": Case("qwen3", "chats", packed=True),
    "completions": Case("qwen2", "completions"),
    "frozen": Case("gpt2", "chats", freeze={"embedding": "transformer.wte.", "blocks.1.*": "transformer.h.1."}),
    "lora-all": Case("llama-biased", "chats", {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"}),
    "lora-new": Case(
        "llama-tied",
        "completions",
        {"r": 4, "target_modules": ["q_proj", "v_proj", "up_proj"], "init_lora_weights": True},
        packed=True,
    ),
    "lora-layers": Case(
        "mistral", "chats", {"r": 2, "target_modules": ["k_proj", "o_proj", "gate_proj"], "layers_to_transform": [1, 3]}
    ),
    "lora-gpt2": Case(
        "gpt2",
        "completions",
        {"r": 4, "lora_alpha": 3, "target_modules": r".*\.(c_attn|mlp\.c_proj)"}
        | {"use_rslora": True, "fan_in_fan_out": True},
    ),
    "dpo": Case("qwen2", "pairs"),
    "dpo-lora": Case("llama-biased", "chat-pairs", {"r": 3, "lora_alpha": 4, "target_modules": "all-linear"}),
    "dpo-lora-packed": Case("qwen3", "chat-pairs", {"r": 2, "target_modules": ["q_proj", "down_proj"]}, packed=True),
    "lora-experts": Case(
        "qwen3_moe",
        "chats",
        {
            "r": 3,
            "lora_alpha": 2,
            "target_modules": ["q_proj"],
            "target_parameters": ["gate_up_proj", "experts.down_proj"],
        },
        packed=True,
    ),
    "dpo-lora-experts": Case(
        "granitemoe", "pairs", {"r": 2, "target_modules": [], "target_parameters": ["gate_up_proj"]}
    ),
}


@dataclass(frozen=True)
class Example:
    tokens: list[int]
    is_target: list[bool]


def make_tokenizer() -> Any:
    vocabulary = {token: index for index, token in enumerate(SPECIAL + WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    words.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<done>"}
    tokenizer_class: Any = PreTrainedTokenizerFast
    return tokenizer_class(tokenizer_object=words, chat_template=PLAIN_TEMPLATE, **tokens)


def phrase(most: int) -> str:
    return " ".join(random.choices(WORDS, k=random.randint(1, most)))


def make_rows() -> dict[str, list[dict[str, Any]]]:
    turns = [["user", "assistant"], ["system", "user", "assistant"], ["user", "assistant", "user", "assistant"]]
    chats = [
        {"messages": [{"role": role, "content": phrase(19 // len(roles) - 2)} for role in roles]}
        for roles in (turns * EXAMPLES)[:EXAMPLES]
    ]
    completions = [{"prompt": phrase(8), "completion": " " + phrase(9)} for _ in range(EXAMPLES - 1)]
    # The prompt's last token is not among those of the whole text.
    completions.insert(0, {"prompt": "not sun", "completion": "ny owl"})
    pairs = [{"prompt": phrase(8), "chosen": f" {phrase(8)} red", "rejected": f" {phrase(8)}"} for _ in range(EXAMPLES)]
    chat_pairs = [
        {
            "prompt": chat["messages"][:-1],
            "chosen": [{"role": "assistant", "content": f"red {phrase(1)}"}],
            "rejected": [{"role": "assistant", "content": phrase(1)}],
        }
        for chat in chats
    ]
    return {"chats": chats, "completions": completions, "pairs": pairs, "chat-pairs": chat_pairs}


def encode(tokenizer: Any, row: dict[str, Any]) -> Example:
    if "messages" in row:
        chat = tokenizer.apply_chat_template(
            row["messages"], chat_template=MARKED_TEMPLATE, return_dict=True, return_assistant_tokens_mask=True
        )
        return Example(chat["input_ids"], [bool(mark) for mark in chat["assistant_masks"]])
    if isinstance(row["prompt"], list):
        whole = encode(tokenizer, {"messages": row["prompt"] + row["completion"]})
        start = len(encode(tokenizer, {"messages": row["prompt"]}).tokens)
        return Example(whole.tokens, [False] * start + whole.is_target[start:])
    prompt = tokenizer(row["prompt"])["input_ids"]
    tokens = [*tokenizer(row["prompt"] + row["completion"])["input_ids"], tokenizer.eos_token_id]
    return Example(tokens, [tokens[: index + 1] != prompt[: index + 1] for index in range(len(tokens))])


def examples_of(tokenizer: Any, row: dict[str, Any]) -> list[Example]:
    """A row's one example, or its chosen and its rejected one."""
    if "chosen" not in row:
        return [encode(tokenizer, row)]
    return [encode(tokenizer, {"prompt": row["prompt"], "completion": row[side]}) for side in ("chosen", "rejected")]


def log_probability(model: Any, example: Example) -> torch.Tensor:
    """The sum over the example's targets."""
    tokens = torch.tensor(example.tokens)
    logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
    return -F.cross_entropy(logits.double(), tokens[1:], reduction="none")[torch.tensor(example.is_target[1:])].sum()


def margins(model: Any, start: Any, pairs: list[list[Example]]) -> torch.Tensor:
    """For each pair, the reward of its chosen example less that of its rejected one."""

    def reward(example: Example) -> torch.Tensor:
        return BETA * (log_probability(model, example) - log_probability(start, example).detach())

    return torch.stack([reward(chosen) - reward(rejected) for chosen, rejected in pairs])


def mean_loss(model: Any, examples: list[Example]) -> torch.Tensor:
    """transformers' own loss, on a padded batch with labels."""
    length = max(len(example.tokens) for example in examples)

    def padded(rows: list[list[int]], padding: int) -> torch.Tensor:
        return torch.tensor([row + [padding] * (length - len(row)) for row in rows])

    labels = [
        [token if is_target else IGNORED for token, is_target in zip(it.tokens, it.is_target, strict=True)]
        for it in examples
    ]
    loss: torch.Tensor = model(
        input_ids=padded([example.tokens for example in examples], SPECIAL.index("<done>")),
        attention_mask=padded([[1] * len(example.tokens) for example in examples], 0),
        labels=padded(labels, IGNORED),
        use_cache=False,
    ).loss
    return loss


def load_model(case: Case, folder: Path) -> Any:
    """The model as training finds it. Its adapter is saved in `folder`."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        MODELS / case.model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not name.startswith(tuple(case.freeze.values()))
    if case.lora is None:
        return model
    settings: dict[str, Any] = {"task_type": "CAUSAL_LM", "init_lora_weights": False} | case.lora
    model = get_peft_model(model, LoraConfig(**settings))
    model.peft_config["default"].base_model_name_or_path = f"models/{case.model}"
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    return model


def make_fixture(folder: Path, case: Case, rows: list[list[Example]]) -> None:
    folder.mkdir()
    model = load_model(case, folder / "adapter")
    start, is_dpo = copy.deepcopy(model).eval().requires_grad_(False), len(rows[0]) == 2
    sets = ["data.pack=true", "data.sequence_length=256", "train.batch_size=1"] if case.packed else []
    sets += [f"model.freeze={json.dumps(list(case.freeze))}"] if case.freeze else []
    sets += [f"dpo.beta={BETA}"] if is_dpo else []
    rewards: list[dict[str, float]] = []

    def loss_on(batch: list[list[Example]]) -> torch.Tensor:
        if not is_dpo:
            return mean_loss(model, [example for (example,) in batch])
        found = margins(model, start, batch)
        rewards.append({"margin": found.mean().item(), "accuracy": (found > 0).double().mean().item()})
        return -F.logsigmoid(found).mean()

    def loss_of(indices: torch.Tensor) -> torch.Tensor:
        return loss_on(rows if case.packed else [rows[index] for index in indices % len(rows)])

    steps = [asdict(step) for step in reference.optimize(model, tomllib.loads(RUN_FILE), loss_of)]
    prompt = rows[1][0].tokens[:6]
    with torch.no_grad():
        expected = {
            "model": case.model,
            "data": f"{case.data}.jsonl",
            "sets": sets,
            "trained_parameters": sum(it.numel() for it in model.parameters() if it.requires_grad),
            "steps": steps,
            "rewards": rewards.copy(),
            "trained_loss": loss_on(rows).item(),
            "prompt": prompt,
            "trained_logits": floats(model(torch.tensor([prompt])).logits),
        }
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (folder / "expected.json").write_text(f"{{\n{lines}\n}}\n")


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(FIXTURES / "tokenizer")
    (FIXTURES / "run.toml").write_text(RUN_FILE)
    data = make_rows()
    for name, rows in data.items():
        (FIXTURES / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, case in CASES.items():
        make_fixture(FIXTURES / name, case, [examples_of(tokenizer, row) for row in data[case.data]])


if __name__ == "__main__":
    main()

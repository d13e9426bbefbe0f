"""Makes the small models that the tests train, and what transformers computes for them.

Needs torch and transformers. The tests read only the output, which is committed.
"""

import copy
import json
import shutil
import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import reference
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

FIXTURES = Path(__file__).resolve().parent.parent / "crates/paceline-train/tests/fixtures/models"
VOCABULARY = 37
PADDING = 5

# 11 samples in batches of 3 wrap around in step 4, and each step has a short micro-batch.
TOKEN_COUNT = 11 * 12 + 4
RUN_FILE = """\
# Made by tools/make_fixtures.py. The tests add model.from, data.train and run.dir.
[run]
device = "cpu"

[data]
sequence_length = 12
shuffle = false

[train]
steps = 6
batch_size = 3
micro_batch_size = 2
balance_weight = 0

[optimizer]
learning_rate = 3e-3
final_learning_rate = 1e-3
warmup_steps = 2
epsilon = 1e-6
weight_decay = 0.5
clip_norm = 2.0
"""

TOKENS: dict[str, Any] = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TOKENS | {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
}
# With this theta the four wavelengths are 6, 17, 44 and 118: kept, blended, and two stretched.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# The first pair is kept, the next two are blended, and the last is stretched.
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
YARN |= {"beta_fast": 2.0, "beta_slow": 0.25}
BIASED = {"attention_bias": True, "mlp_bias": True, "pad_token_id": PADDING}
PHI3 = GROUPED | {
    "model_type": "phi3",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "pad_token_id": PADDING,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 50.0, "partial_rotary_factor": 0.75}
    | {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.2, 3.0, 7.0]},
}
SLIDING = {
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
    "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 20.0}},
}
# These families normalize outputs that can be near zero, where a smaller epsilon would blow rounding up.
DAMPED = GROUPED | {"rms_norm_eps": 1e-2}
GEMMA3 = DAMPED | SLIDING | {"query_pre_attn_scalar": 5, "pad_token_id": PADDING}
QWEN3_5 = DAMPED | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]},
}
TOWER = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 16, "num_position_embeddings": 4}
EXPERTS: dict[str, Any] = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
LOCAL_EXPERTS: dict[str, Any] = {"num_local_experts": 4, "num_experts_per_tok": 3, "num_hidden_layers": 2}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 14, "num_hidden_layers": 2}
QWEN3_5_MOE["layer_types"] = ["linear_attention", "full_attention"]
del QWEN3_5_MOE["intermediate_size"]
MODELS: dict[str, dict[str, Any]] = {
    "llama-tied": GROUPED | {"model_type": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "llama-biased": GROUPED
    | {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": PADDING,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.5},
    },
    "gpt2": TOKENS
    | {"model_type": "gpt2", "n_embd": 16, "n_layer": 4, "n_head": 4, "n_inner": 28, "n_positions": 20}
    | {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "layer_norm_epsilon": 1e-3},
    "qwen2": GROUPED | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2},
    "qwen3": GROUPED | {"model_type": "qwen3", "tie_word_embeddings": True},
    "mistral": GROUPED | {"model_type": "mistral", "sliding_window": 5},
    "smollm3": GROUPED
    | BIASED
    | {"model_type": "smollm3", "no_rope_layers": [1, 0, 0, 1], "use_sliding_window": True, "sliding_window": 5}
    | {"rope_parameters": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
    # The samples are longer than the first one's original length, and shorter than the second's.
    "phi3-long": PHI3 | {"original_max_position_embeddings": 8, "tie_word_embeddings": True},
    "phi3-short": PHI3 | {"original_max_position_embeddings": 16, "sliding_window": 7},
    "olmo2": GROUPED | {"model_type": "olmo2", "attention_bias": True, "pad_token_id": PADDING},
    "olmo3": GROUPED | SLIDING | {"model_type": "olmo3"},
    "granite": GROUPED
    | BIASED
    | {"model_type": "granite", "embedding_multiplier": 3.0, "residual_multiplier": 0.4}
    | {"attention_multiplier": 0.2, "logits_scaling": 1.5},
    "gemma3-text": GEMMA3 | {"model_type": "gemma3_text", "attention_bias": True, "tie_word_embeddings": False},
    "gemma3": {"model_type": "gemma3", "text_config": GEMMA3, "mm_tokens_per_image": 1}
    | {"vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 2}},
    "qwen3_5-text": QWEN3_5 | {"model_type": "qwen3_5_text", "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5": {"model_type": "qwen3_5", "text_config": QWEN3_5, "vision_config": QWEN_TOWER},
    # Its first layer is dense by the step, and its last by the list.
    "qwen3_moe": GROUPED
    | EXPERTS
    | {"model_type": "qwen3_moe", "norm_topk_prob": True, "decoder_sparse_step": 2, "num_hidden_layers": 6}
    | {"mlp_only_layers": [5], "use_sliding_window": True, "sliding_window": 7, "attention_bias": True},
    "olmoe": GROUPED
    | {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 3, "head_dim": 4, "num_hidden_layers": 2},
    "mixtral": GROUPED | LOCAL_EXPERTS | {"model_type": "mixtral", "sliding_window": 5},
    "granitemoe": GROUPED
    | LOCAL_EXPERTS
    | {"model_type": "granitemoe", "embedding_multiplier": 3.0, "residual_multiplier": 0.4}
    | {"attention_multiplier": 0.2, "logits_scaling": 1.5, "tie_word_embeddings": True},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_MOE, "vision_config": QWEN_TOWER},
}
# It is saved as transformers 5 holds it, with each stack of the experts' matrices as one tensor.
STACKED = "qwen3_5_moe"


def model_class(keys: dict[str, Any]) -> Any:
    return AutoModelForImageTextToText if "vision_config" in keys else AutoModelForCausalLM


def make_model(keys: dict[str, Any]) -> Any:
    """Weights large enough that attention is far from uniform, and no norm or bias is neutral.

    They are exact in bf16, so that the files are half the size. DeltaNet's tiny heads blow rounding
    up, so its models get smaller ones.
    """
    model = model_class(keys).from_config(AutoConfig.for_model(**copy.deepcopy(keys)))
    spread = 0.15 if model.config.model_type.startswith("qwen3_5") else 0.25
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight") and bool(parameter.any())
            parameter.normal_(1.0 if is_scale else 0.0, spread)
    return model.to(torch.bfloat16)


def floats(values: torch.Tensor) -> list[float]:
    """Nine digits are enough to read an f32 back exactly."""
    return [float(f"{value:.9g}") for value in values.flatten().tolist()]


def load(folder: Path, keys: dict[str, Any]) -> Any:
    return model_class(keys).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def make_muon_fixture(tokens: list[int]) -> None:
    """Each step's loss under Muon: with matrices apart, merged and transposed, beside DeltaNet, and of experts."""
    run = tomllib.loads(RUN_FILE)
    run["optimizer"]["name"] = "muon"
    losses = {
        name: [step.loss for step in reference.train(load(FIXTURES / name, MODELS[name]), tokens, run)]
        for name in ["llama-biased", "phi3-short", "gpt2", "qwen3_5-text", "qwen3_moe"]
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in losses.items())
    (FIXTURES / "muon.json").write_text(f"{{\n{lines}\n}}\n")


def make_fixture(folder: Path, keys: dict[str, Any], tokens: list[int]) -> None:
    make_model(keys).save_pretrained(folder, save_original_format=folder.name != STACKED)
    model, run = load(folder, keys), tomllib.loads(RUN_FILE)
    steps = [asdict(step) for step in reference.train(model, tokens, run)]
    rows = reference.samples(tokens, run["data"]["sequence_length"])
    # Those of the layers with full attention, and of a short text.
    frequencies = [
        buffer
        for name, buffer in model.named_buffers()
        if name.endswith("original_inv_freq") and "sliding" not in name and "visual" not in name
    ]
    with torch.no_grad():
        expected = {
            "parameters": sum(weight.numel() for weight in model.parameters() if weight.grad is not None),
            "inverse_frequencies": floats(frequencies[0]) if frequencies else [],
            "steps": steps,
            "trained_loss": reference.mean_loss(model, rows).item(),
            "prompt": rows[0, :-1].tolist(),
            "trained_logits": floats(model(rows[:1, :-1]).logits),
        }
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (folder / "expected.json").write_text(f"{{\n{lines}\n}}\n")


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir(parents=True)
    tokens: list[int] = torch.randint(VOCABULARY, (TOKEN_COUNT,)).tolist()
    tokens[3] = tokens[20] = PADDING
    reference.write_tokens(FIXTURES / "tokens.bin", tokens)
    (FIXTURES / "run.toml").write_text(RUN_FILE)
    for name, keys in MODELS.items():
        make_fixture(FIXTURES / name, keys, tokens)
    make_muon_fixture(tokens)


if __name__ == "__main__":
    main()

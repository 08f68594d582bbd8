"""Small models with random weights, and rows for them, that take every branch of a real job."""

import json
import random
from pathlib import Path

import torch
from service import Keys
from transformers import AutoConfig, AutoModelForCausalLM


def write_job(folder: Path, family: str, width: int, lengths: list[int]) -> Keys:
    """Two blocks of `width`, and steps that each have one row of each of the lengths."""
    sizes: dict[str, Keys] = {
        "llama": dict(
            vocab_size=8 * width,
            hidden_size=width,
            intermediate_size=width * 7 // 2,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=1,
        ),
        # Its vocabulary is odd, as the real one is, and it keeps its dropout.
        "gpt2": dict(vocab_size=8 * width + 1, n_embd=width, n_layer=2, n_head=4),
    }
    model = folder / family
    if not model.exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **sizes[family])
        AutoModelForCausalLM.from_config(config).save_pretrained(model)  # type: ignore[no-untyped-call]
    draw = random.Random(0)
    rows = [{"input_ids": draw.choices(range(3, 8 * width), k=n)} for n in 4 * lengths]
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": model,
        "train_file": file,
        "per_device_train_batch_size": len(lengths),
        "train_sampling_strategy": "sequential",
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
    }

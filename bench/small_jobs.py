"""Small models with random weights, and rows for them, that take every branch of a real job."""

import json
import random
from pathlib import Path

import torch
from service import Keys
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM


def make_row(method: str, ids: list[int], number: int) -> Keys:
    if method in ("sft", "grpo", "distill"):
        return {"input_ids": ids}
    if method == "classify":
        return {"input_ids": ids, "label": number % 3}
    half = len(ids) // 2
    return {"prompt_ids": ids[:half], "chosen_ids": ids[half:], "rejected_ids": ids[1 : half + 1]}


def write_job(
    folder: Path, family: str, width: int, lengths: list[int], method: str = "sft", shared: int = 0
) -> Keys:
    """Two blocks of `width`, and steps that each have one row of each of the lengths.

    All rows begin with the same `shared` tokens more.
    """
    llama: Keys = dict(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
    )
    heads = dict(head_dim=width // 2)
    sliding = dict(sliding_window=32, layer_types=["sliding_attention", "full_attention"])
    experts = dict(num_experts=16, num_experts_per_tok=4, moe_intermediate_size=width // 2)
    sizes: dict[str, Keys] = {
        "llama": llama,
        "gemma2": llama | heads | sliding,
        "gemma4_text": llama
        | sliding
        | dict(head_dim=width, global_head_dim=2 * width, vocab_size_per_layer_input=8 * width),
        "qwen3_5_text": llama
        | heads
        | dict(
            layer_types=["linear_attention", "full_attention"],
            linear_num_key_heads=4,
            linear_num_value_heads=8,
            linear_key_head_dim=width // 2,
            linear_value_head_dim=width // 2,
        ),
        "qwen3_moe": llama | experts,
        "gpt_oss": llama | sliding | dict(num_local_experts=8, intermediate_size=width),
        "modernbert": llama
        | dict(local_attention=16, pad_token_id=0, cls_token_id=1, sep_token_id=2),
        # Its vocabulary is odd, as the real one is, and it keeps its dropout.
        "gpt2": dict(vocab_size=8 * width + 1, n_embd=width, n_layer=2, n_head=4),
    }
    model = folder / family
    if not model.exists():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, bos_token_id=1, eos_token_id=2, **sizes[family])
        kind = AutoModelForMaskedLM if family == "modernbert" else AutoModelForCausalLM
        kind.from_config(config).save_pretrained(model)  # type: ignore[no-untyped-call]
    draw = random.Random(0)
    common = draw.choices(range(3, 8 * width), k=shared)
    rows = [
        make_row(method, common + draw.choices(range(3, 8 * width), k=length), number)
        for number, length in enumerate(4 * lengths)
    ]
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "method": method,
        "model": model,
        "train_file": file,
        "per_device_train_batch_size": len(lengths),
        "train_sampling_strategy": "sequential",
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
    }

"""LoRA in a PyTorch loop, over transformers' and PEFT's modules, without Trainer's waste.

A step is one row of all its examples, so the products are large and nothing is padded. Attention
runs on each example alone, with no mask. Only tokens with a label reach the head.
"""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

Rows = list[dict[str, list[int]]]


def ragged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    lengths: list[int],
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width]."""
    examples = zip(
        *(torch.split(each, lengths, dim=2) for each in (query, key, value)), strict=True
    )
    outputs = [
        scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        for q, k, v in examples
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


AttentionInterface.register("ragged", ragged_attention)


def loss_of(base: Any, rows: Rows) -> torch.Tensor:
    lengths = [len(row["input_ids"]) for row in rows]
    targets = torch.tensor([label for row in rows for label in (*row["labels"][1:], -100)])
    hidden = base.model(
        input_ids=torch.tensor([[token for row in rows for token in row["input_ids"]]]),
        position_ids=torch.cat([torch.arange(length) for length in lengths])[None],
        use_cache=False,
        lengths=lengths,
    ).last_hidden_state[0]
    labelled = targets != -100
    return cross_entropy(base.lm_head(hidden[labelled]), targets[labelled])


def train(model: Path, adapter: LoraConfig, rows: Rows, batch_size: int, output: Path) -> float:
    """One pass in order, with Trainer's default settings. Gives the mean loss."""
    base = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="ragged"
    )
    adapted = get_peft_model(base, adapter).train()
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-5, weight_decay=0.0, fused=True)
    steps = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(steps))
    total = 0.0
    for step in steps:
        loss = loss_of(base, step)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        total += loss.item()
    adapted.save_pretrained(str(output))
    return total / len(steps)

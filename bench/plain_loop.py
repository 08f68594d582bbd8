"""LoRA in a PyTorch loop, over transformers' and PEFT's modules, without Trainer's waste.

A step is one row of all its examples, so the products are large and nothing is padded. Attention
runs on each example alone, with no mask. Only tokens with a label reach the head.
"""

from collections.abc import Iterator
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
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    hidden = base.model(
        input_ids=ids.to(base.device),
        position_ids=torch.cat([torch.arange(length) for length in lengths])[None].to(base.device),
        use_cache=False,
        lengths=lengths,
    ).last_hidden_state[0]
    labelled = (targets != -100).nonzero()[:, 0]
    logits = base.lm_head(hidden[labelled.to(base.device)])
    return cross_entropy(logits.float(), targets[labelled].to(base.device))


def dtype_on(device: str) -> torch.dtype:
    return torch.float32 if device == "cpu" else torch.bfloat16


def load(model: Path, device: str = "cpu") -> Any:
    base: Any = AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype_on(device), attn_implementation="ragged"
    )
    return base.to(device)


def count_labels(rows: Rows) -> int:
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def steps(adapted: Any, rows: Rows, batch_size: int, at_once: int | None = None) -> Iterator[float]:
    """One epoch in order, with Trainer's default settings. Gives each step's loss.

    A step that does not fit in memory takes `at_once` rows at a time.
    """
    base = adapted.train().get_base_model()
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-5, weight_decay=0.0, fused=True)
    batches = [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(batches))
    for batch in batches:
        losses = []
        for first in range(0, len(batch), at_once or batch_size):
            some = batch[first : first + (at_once or batch_size)]
            losses.append(loss_of(base, some) * (count_labels(some) / count_labels(batch)))
            torch.autograd.backward(losses[-1])
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield torch.stack(losses).sum().item()


def train(model: Path, adapter: LoraConfig, rows: Rows, batch_size: int, output: Path) -> float:
    """From the model's folder to a saved adapter. Gives the mean loss."""
    adapted = get_peft_model(load(model), adapter)
    losses = list(steps(adapted, rows, batch_size))
    adapted.save_pretrained(str(output))
    return sum(losses) / len(losses)

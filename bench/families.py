"""LoRA on Gemma 3, a hybrid and a mixture of experts, beside transformers with its fastest kernels.

Each has its published widths and vocabulary, random weights, and on a CPU fewer blocks. All
trainers take the same ragged chats, and only the steps after the warm-up are timed.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from cpu import adapter, keep_freed_memory, ragged_chats
from peft import get_peft_model
from plain_loop import Rows, dtype_on
from random_models import write_weights
from service import Keys
from steps import Steps, StepTimer, one_epoch, parser_of_steps, run_apart, run_hone, trainer_keys
from tables import print_head, print_row
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)


@dataclass(frozen=True)
class Workload:
    config: Keys
    blocks_on_cpu: int
    blocks_on_gpu: int


WORKLOADS = {
    # Gemma 3 1B
    "gemma": Workload(
        dict(
            model_type="gemma3_text",
            vocab_size=262144,
            hidden_size=1152,
            intermediate_size=6912,
            num_attention_heads=4,
            num_key_value_heads=1,
            sliding_window=512,
        ),
        6,
        26,
    ),
    # Qwen3.5 0.8B
    "hybrid": Workload(
        dict(
            model_type="qwen3_5_text",
            hidden_size=1024,
            intermediate_size=3584,
            num_attention_heads=8,
            num_key_value_heads=2,
            linear_num_value_heads=16,
            tie_word_embeddings=True,
        ),
        8,
        24,
    ),
    # Qwen3 30B-A3B, of which a quarter leaves transformers room on one card.
    "experts": Workload(dict(model_type="qwen3_moe", head_dim=128, norm_topk_prob=True), 1, 12),
}
# How transformers loads the model, and Trainer's keys. It takes flash-linear-attention and
# causal-conv1d by itself, where they are installed.
PEERS: dict[str, tuple[Keys, Keys]] = {
    "Trainer": ({}, {}),
    "Trainer, a loop over experts": ({"experts_implementation": "eager"}, {}),
    "Trainer with Liger": ({}, {"use_liger_kernel": True}),
    "Trainer, compiled": ({}, {"torch_compile": True}),
}


def run_peer(peer: str, model: Path, rows: Rows, keys: Keys, device: str) -> Steps:
    keep_freed_memory()
    loading, own_keys = PEERS[peer]
    base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype_on(device), **loading)
    base.config.use_cache = False
    # As TRL and Hone do, it adds the loss that balances the experts.
    if hasattr(base.config, "output_router_logits"):
        base.config.output_router_logits = True

    def collate(some: Rows) -> dict[str, torch.Tensor]:
        masked = [row | {"attention_mask": [1] * len(row["labels"])} for row in some]
        return {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[key]) for row in masked], True, -100 if key == "labels" else 0
            )
            for key in masked[0]
        }

    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            get_peft_model(base, adapter()),
            TrainingArguments(folder, **keys | own_keys | trainer_keys(device)),
            data_collator=collate,
            train_dataset=rows,
            callbacks=[timer],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return timer.beside([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    workload, on_cpu = WORKLOADS[name], options.device == "cpu"
    blocks = workload.blocks_on_cpu if on_cpu else workload.blocks_on_gpu
    config = AutoConfig.for_model(**workload.config, num_hidden_layers=blocks)
    write_weights(folder / "model", config, AutoModelForCausalLM)
    warm_up, timed, batch_size = (
        (1, options.steps or 3, 8) if on_cpu else (6, options.steps or 12, 64)
    )
    batch_size = options.batch_size or batch_size
    rows = ragged_chats((warm_up + timed) * batch_size)
    tokens = sum(len(row["labels"]) for row in rows[warm_up * batch_size :])
    keys = one_epoch(batch_size)

    runs = {"Hone": run_hone(options, folder / "model", rows, keys)}
    for peer, (loading, own_keys) in PEERS.items():
        if (loading and name != "experts") or (own_keys and on_cpu):
            continue
        runs |= run_apart(peer, run_peer, peer, folder / "model", rows, keys, options.device)

    rates = {
        who: tokens / sum(seconds for seconds, _ in steps[warm_up:]) for who, steps in runs.items()
    }
    for who, rate in rates.items():
        lead = None if who == "Hone" else f"{rates['Hone'] / rate:.2f}"
        losses = [f"{runs[who][step][1]:.4f}" for step in (0, -1)]
        print_row(
            [name, blocks, who, f"{rate:.1f}", *losses, lead, lead and (2 if on_cpu else 1.5)]
        )


def main() -> None:
    parser = parser_of_steps(__doc__, WORKLOADS)
    options = parser.parse_args()
    columns = ["Workload", "Blocks", "Trainer", "Tokens/s", "First loss", "Last loss"]
    print_head(*columns, "Hone's lead", "Target")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()

"""Shared prefixes beside a plain PyTorch loop, and DPO beside TRL. All train LoRA 16.

`shared` has 16 rows a step, with 384 tokens in common and 32 of their own. `apart` has rows of that
length with nothing in common. `dpo` has pairs whose prompts are three times as long as their
answers. The model has SmolLM2 135M's shape on a CPU and Qwen3 0.6B's on a GPU, with random weights.
Only the steps after the warm-up are timed.
"""

import argparse
import itertools
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import plain_loop
from cpu import adapter, keep_freed_memory
from peft import get_peft_model
from plain_loop import Rows
from random_models import write_weights
from service import Keys
from steps import Steps, StepTimer, one_epoch, parser_of_steps, run_apart, run_hone, trainer_keys
from tables import print_head, print_row
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback

SHAPES: dict[str, Keys] = {
    "cpu": dict(
        model_type="llama",
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
    "gpu": dict(
        model_type="qwen3",
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
    ),
}
TARGETS = {"shared": 5, "apart": 1.2, "dpo": 2.5}


def make_rows(name: str, count: int) -> Rows:
    draw = random.Random(0)

    def ids(length: int) -> list[int]:
        return draw.choices(range(100, 30_000), k=length)

    common = ids(384)
    rows = []
    for _ in range(count):
        if name == "dpo":
            chosen, rejected = draw.randrange(16, 49), draw.randrange(16, 49)
            prompt = ids(3 * (chosen + rejected) // 2)
            rows.append(dict(prompt_ids=prompt, chosen_ids=ids(chosen), rejected_ids=ids(rejected)))
        else:
            prompt, own = common if name == "shared" else ids(384), ids(32)
            rows.append(dict(input_ids=prompt + own, labels=[-100] * 384 + own))
    return rows


def run_loop(model: Path, rows: Rows, keys: Keys, device: str) -> Steps:
    keep_freed_memory()
    timer, losses = StepTimer(), []
    adapted = get_peft_model(plain_loop.load(model, device), adapter())
    # All 16 rows at once take more than 23 GiB on a CPU.
    at_once = 4 if device == "cpu" else None
    for loss in plain_loop.steps(adapted, rows, keys["per_device_train_batch_size"], at_once):
        timer.on_step_end()
        losses.append(loss)
    return timer.beside(losses)


def run_trl(model: Path, rows: Rows, keys: Keys, device: str) -> Steps:
    # A GPU machine may lack these, and the other workloads do without.
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import DPOConfig, DPOTrainer

    class OnTokenIds(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset

    keep_freed_memory()
    timer = StepTimer()
    words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    with tempfile.TemporaryDirectory() as folder:
        trainer = OnTokenIds(
            AutoModelForCausalLM.from_pretrained(model, dtype=plain_loop.dtype_on(device)),
            args=DPOConfig(folder, **keys | trainer_keys(device)),
            train_dataset=Dataset.from_list(rows),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>"),
            peft_config=adapter(),
            callbacks=[timer],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return timer.beside([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def compare(name: str, options: argparse.Namespace, model: Path) -> None:
    on_cpu = options.device == "cpu"
    warm_up, timed = (1, options.steps or 3) if on_cpu else (6, options.steps or 12)
    batch_size = options.batch_size or (8 if name == "dpo" and on_cpu else 16)
    rows = make_rows(name, (warm_up + timed) * batch_size)
    keys = one_epoch(batch_size)
    method = {"method": "dpo"} if name == "dpo" else {}
    runs = {"Hone": run_hone(options, model, rows, keys | method)}
    if name != "shared":
        own = keys | method | {"share_prefixes": False}
        runs["Hone, not sharing"] = run_hone(options, model, rows, own)
    peer, train = ("TRL", run_trl) if name == "dpo" else ("The plain loop", run_loop)
    runs |= run_apart(peer, train, model, rows, keys, options.device)

    medians = {
        who: statistics.median(seconds for seconds, _ in itertools.islice(steps, warm_up, None))
        for who, steps in runs.items()
    }
    for who, seconds in medians.items():
        losses = [f"{runs[who][step][1]:.4f}" for step in (0, -1)]
        lead = None if who == "Hone" else f"{seconds / medians['Hone']:.2f}"
        target = TARGETS[name] if who == peer else None
        print_row([name, who, f"{seconds:.3f}", *losses, lead, target])


def main() -> None:
    parser = parser_of_steps(__doc__, TARGETS)
    options = parser.parse_args()
    shape = SHAPES["cpu" if options.device == "cpu" else "gpu"]
    columns = ["Workload", "Trainer", "Seconds a step", "First loss", "Last loss"]
    print_head(*columns, "Hone's lead", "Target")
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model(**shape, tie_word_embeddings=True)
        write_weights(Path(folder) / "model", config, AutoModelForCausalLM)
        for name in options.workloads:
            compare(name, options, Path(folder) / "model")


if __name__ == "__main__":
    main()

"""Times a step of GRPO beside TRL's. Both train LoRA 16, with 8 answers to each prompt.

A prompt has 64 tokens that all have, and 32 to 64 of its own. The model has SmolLM2 135M's shape on
a CPU and Qwen3 0.6B's on a GPU, with random weights. Under `ragged`, one token in 32 ends an
answer; under `even`, all answers run to their limit. Only the steps after the warm-up are timed.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import plain_loop
from cpu import adapter, keep_freed_memory
from plain_loop import Rows
from random_models import write_weights
from service import Keys
from sharing import SHAPES
from steps import Steps, StepTimer, one_epoch, parser_of_steps, run_apart, run_hone, trainer_keys
from tables import print_head, print_row
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerFast,
    PrinterCallback,
)

TARGET = 3
LENGTH = "completions/mean_length"


def write_model(folder: Path, shape: Keys, is_ragged: bool) -> None:
    """Each word of its tokenizer is a token's number."""
    config = AutoConfig.for_model(**shape, tie_word_embeddings=True)
    write_weights(folder, config, AutoModelForCausalLM)
    ends = list(range(0, config.vocab_size, 32)) if is_ragged else [0]
    GenerationConfig(eos_token_id=ends, pad_token_id=0).save_pretrained(folder)
    words = Tokenizer(
        models.WordLevel(
            {"<end>": 0} | {str(id): id for id in range(1, config.vocab_size)}, "<end>"
        )
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)


def make_rows(count: int) -> list[Keys]:
    draw = random.Random(0)

    def text(length: int) -> str:
        return " ".join(map(str, draw.choices(range(100, 30_000), k=length)))

    common = text(64)
    return [{"prompt": f"{common} {text(draw.randint(32, 64))}"} for _ in range(count)]


def run_trl(model: Path, rows: Rows, keys: Keys, device: str) -> Steps:
    # A GPU machine may lack these, and Hone's own figure does without.
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[str], **_: Any) -> list[float | None]:
        return [float(text.startswith("1")) for text in completions]

    keep_freed_memory()
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(model, dtype=plain_loop.dtype_on(device)),
            reward,
            GRPOConfig(folder, **keys | trainer_keys(device)),
            Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(model),
            peft_config=adapter(),
            callbacks=[timer],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return timer.beside([entry[LENGTH] for entry in trainer.state.log_history if LENGTH in entry])


def compare(name: str, options: argparse.Namespace, model: Path) -> None:
    on_cpu = options.device == "cpu"
    write_model(model, SHAPES["cpu" if on_cpu else "gpu"], name == "ragged")
    warm_up, timed = (1, options.steps or 3) if on_cpu else (3, options.steps or 6)
    answers = options.batch_size or (16 if on_cpu else 64)
    rows = make_rows((warm_up + timed) * answers // 8)
    keys = one_epoch(answers) | {"max_completion_length": options.tokens, "shuffle_dataset": False}
    own = {"method": "grpo", "graders": json.dumps({"type": "regex", "pattern": "^1"})}
    runs = {"Hone": run_hone(options, model, rows, keys | own, LENGTH)}
    runs |= run_apart("TRL", run_trl, model, rows, keys, options.device)
    means = {
        who: [statistics.mean(column) for column in zip(*steps[warm_up:], strict=True)]
        for who, steps in runs.items()
    }
    for who, (seconds, length) in means.items():
        lead = None if who == "Hone" else f"{seconds / means['Hone'][0]:.2f}"
        print_row([name, who, f"{seconds:.3f}", f"{length:.1f}", lead, lead and TARGET])


def main() -> None:
    parser = parser_of_steps(__doc__, ["ragged", "even"])
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    options = parser.parse_args()
    print_head("Workload", "Trainer", "Seconds a step", "Tokens an answer", "Hone's lead", "Target")
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options, Path(folder) / "model")


if __name__ == "__main__":
    main()

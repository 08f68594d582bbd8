"""Hone's speed on this machine's cores, for LoRA in fp32.

`peers` times the whole of `hone run` on ragged chats, beside Trainer and beside a plain PyTorch
loop. All start from the model's folder and the rows' token ids, take the same steps, and end with
a saved adapter. Python's imports are not timed.

`share` sets the arithmetic of the example job's training steps against what the same threads do in
bare products of large matrices.
"""

import argparse
import ctypes
import functools
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import plain_loop
import torch
from peft import LoraConfig, get_peft_model
from plain_loop import Rows
from pretrained import TOKENIZER_FILES, folder_of
from service import Keys, flags, parser_for, start_service
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

RANK = 16
TARGETS = {"Trainer": 2, "the plain loop": 1.2}
EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "orders"


def ragged_chats(count: int) -> Rows:
    """Log-normal lengths around 100 tokens, of which the last 60% are learnt."""
    draw = random.Random(0)
    rows = []
    for _ in range(count):
        length = min(max(round(draw.lognormvariate(4.6, 0.7)), 16), 512)
        ids = draw.choices(range(100, 30_000), k=length)
        prompt = length * 2 // 5
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def run_hone(programs: Path, model: Path, rows: Rows, keys: Keys, folder: Path) -> float:
    file = folder / "train.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours = {"model": model, "train_file": file, "lora_r": RANK, "output_dir": folder / "out"}
    subprocess.run([programs / "hone", "run", *flags(keys | ours)], check=True, capture_output=True)
    return float(json.loads((folder / "out" / "train_results.json").read_text())["train_loss"])


def adapter() -> LoraConfig:
    return LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )


def run_trainer(model: Path, rows: Rows, keys: Keys, folder: Path) -> float:
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    trainer = Trainer(
        get_peft_model(base, adapter()),
        TrainingArguments(str(folder), disable_tqdm=True, **keys),
        data_collator=DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(model)),
        train_dataset=rows,
    )
    trainer.remove_callback(PrinterCallback)
    loss = trainer.train().training_loss
    trainer.save_model()
    return float(loss)


def run_loop(model: Path, rows: Rows, keys: Keys, folder: Path) -> float:
    return plain_loop.train(model, adapter(), rows, keys["per_device_train_batch_size"], folder)


def keep_freed_memory() -> None:
    """Spares the peers a page fault for each page of each large tensor, as Hone spares itself."""
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_mmap_max, 0)
    libc.mallopt(m_trim_threshold, 2**31 - 1)


def peers(model: Path, options: argparse.Namespace) -> None:
    rows = ragged_chats(options.steps * options.batch_size)
    keys = {
        "use_cpu": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": options.batch_size,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    print(f"{sum(len(row['labels']) for row in rows)} tokens, {torch.get_num_threads()} threads")
    runs: dict[str, Callable[[Path, Rows, Keys, Path], float]] = {
        "Hone": functools.partial(run_hone, options.programs),
        "Trainer": run_trainer,
        "the plain loop": run_loop,
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(options.rounds):
        for name, run in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                loss = run(model, rows, keys, Path(folder))
                times[name].append(time.perf_counter() - started)
            print(f"{name}: {times[name][-1]:.1f} s, mean loss {loss:.4f}", flush=True)
    for peer, target in TARGETS.items():
        lead = statistics.median(times[peer]) / statistics.median(times["Hone"])
        print(f"By the medians Hone is {lead:.2f} times as fast as {peer} (target: {target})")


def bare_rate(size: int) -> float:
    """The FLOP/s of the fastest of a few products, by MKL or by oneDNN."""
    left, right, result = torch.randn(3, size, size)
    products: list[Callable[[], torch.Tensor]] = [
        lambda: torch.mm(left, right, out=result),
        lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""),
    ]
    seconds = []
    for product in 5 * products:
        started = time.perf_counter()
        product()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def share(model: Path, options: argparse.Namespace) -> None:
    """Hone counts only the base model's products, and only the time of training steps."""
    threads = torch.get_num_threads()
    keys = {
        "model": model,
        "train_file": EXAMPLE / "train.jsonl",
        "validation_file": EXAMPLE / "validation.jsonl",
        "dtype": "fp32",
        "max_steps": options.job_steps,
    }
    worker = {"HONE_DEVICE": "cpu", "HONE_THREADS": str(threads), "HONE_MODEL_ROOT": str(model)}
    shares = []
    for _ in range(options.rounds):
        bare = bare_rate(options.matrix_size)
        print(f"Bare products on {threads} threads: {bare / 1e9:.4g} GFLOP/s", flush=True)
        with start_service(options, worker) as service:
            logged = service.train(keys | {"logging_steps": 1}, file=EXAMPLE / "job.yaml")
        steps = [step.metrics for step in logged.values()]
        seconds = sum(step["seconds"] for step in steps)
        rate = sum(step["flops_per_second"] * step["seconds"] for step in steps) / seconds
        print(
            f"Hone's {len(steps)} steps, in {seconds:.1f} s: {rate / 1e9:.4g} GFLOP/s", flush=True
        )
        shares.append(rate / bare)
    print(
        f"By the median Hone reaches {statistics.median(shares):.1%} of the bare rate (target: 75%)"
    )


def main() -> None:
    parts = {"peers": peers, "share": share}
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="for peers")
    parser.add_argument("--batch_size", type=int, default=8, help="for peers")
    parser.add_argument("--matrix_size", type=int, default=4096, help="for share")
    parser.add_argument("--job_steps", type=int, help="for share: fewer than the job's own")
    options = parser.parse_args()

    model = folder_of(options.model, *TOKENIZER_FILES, "model.safetensors")
    keep_freed_memory()
    for part in options.parts:
        parts[part](model, options)


if __name__ == "__main__":
    main()

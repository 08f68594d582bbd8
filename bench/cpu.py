"""Times the whole of `hone run` beside Trainer, for LoRA on ragged chats on this machine's cores.

Both start from the model's folder and the rows' token ids, take the same steps in fp32, and end
with a saved adapter. Trainer's imports are not timed.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from service import HONE, Keys, flags
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

RANK = 16

Rows = list[dict[str, list[int]]]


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


def run_hone(model: str, rows: Rows, keys: Keys, folder: Path) -> float:
    file = folder / "train.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours = {"model": model, "train_file": file, "lora_r": RANK, "output_dir": folder / "out"}
    subprocess.run([HONE, "run", *flags(keys | ours)], check=True, capture_output=True)
    return float(json.loads((folder / "out" / "train_results.json").read_text())["train_loss"])


def run_trainer(model: str, rows: Rows, keys: Keys, folder: Path) -> float:
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapter = LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    trainer = Trainer(
        get_peft_model(base, adapter),
        TrainingArguments(str(folder), disable_tqdm=True, **keys),
        data_collator=DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(model)),
        train_dataset=rows,
    )
    trainer.remove_callback(PrinterCallback)
    loss = trainer.train().training_loss
    trainer.save_model()
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    model = snapshot_download(
        options.model, allow_patterns=["*.json", "merges.txt", "model.safetensors"]
    )
    rows = ragged_chats(options.steps * options.batch_size)
    keys = {
        "use_cpu": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": options.batch_size,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    print(f"{sum(len(row['labels']) for row in rows)} tokens, {torch.get_num_threads()} threads")
    runs = {"Hone": run_hone, "Trainer": run_trainer}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(options.rounds):
        for name, run in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                loss = run(model, rows, keys, Path(folder))
                times[name].append(time.perf_counter() - started)
            print(f"{name}: {times[name][-1]:.1f} s, mean loss {loss:.4f}", flush=True)
    lead = statistics.median(times["Trainer"]) / statistics.median(times["Hone"])
    print(f"By the medians Hone is {lead:.2f} times as fast (target: 2)")


if __name__ == "__main__":
    main()

"""Trains a real model with each of two values of a key, and compares the losses that they end with.

    bench/final_loss.py dtype bf16 fp8 [FLAG...]

The text is paragraphs of Python's reference manual, as its standard library holds them, each seen
once. The flags go to `hone run`.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from service import HONE, Keys, flags

STEPS, LAST_STEPS, BATCH_SIZE, HELD_OUT = 200, 50, 4, 100


def write_text(folder: Path) -> Keys:
    paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    rows = [json.dumps({"text": text}) + "\n" for text in sorted(paragraphs) if len(text) > 100]
    rows = random.Random(0).sample(rows, HELD_OUT + STEPS * BATCH_SIZE)
    files = {"validation_file": rows[:HELD_OUT], "train_file": rows[HELD_OUT:]}
    for key, part in files.items():
        (folder / f"{key}.jsonl").write_text("".join(part))
    return {key: folder / f"{key}.jsonl" for key in files}


def losses_with(arguments: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        keys = write_text(Path(folder)) | {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "max_length": 48,
            "per_device_train_batch_size": BATCH_SIZE,
            "max_steps": STEPS,
            "logging_steps": 1,
            "save_strategy": "no",
            "output_dir": Path(folder, "out"),
        }
        subprocess.run([HONE, "run", *flags(keys), *arguments], check=True)
        log = json.loads(Path(folder, "out", "trainer_state.json").read_text())["log_history"]
    training = [entry["loss"] for entry in log if "loss" in entry]
    held_out = [entry["eval_loss"] for entry in log if "eval_loss" in entry]
    return {
        "Held out, before": held_out[0],
        "Held out, after": held_out[-1],
        f"The last {LAST_STEPS} steps": statistics.mean(training[-LAST_STEPS:]),
    }


def main() -> None:
    key, first, second, *rest = sys.argv[1:]
    usual, other = (losses_with([f"--{key}={value}", *rest]) for value in (first, second))
    print(f"| Loss | {first} | {second} | Difference (target: within 1%) |\n|---|---|---|---|")
    for name, loss in usual.items():
        print(f"| {name} | {loss:.4f} | {other[name]:.4f} | {other[name] / loss - 1:+.2%} |")


if __name__ == "__main__":
    main()

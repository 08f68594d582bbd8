"""Times Hone beside Seq2SeqTrainer on t5-small, in fp32 on this machine's cores.

Training is one pass over the rows with dropout and AdamW. The search is the evaluation of
`predict_with_generate` with four beams. Each is the runtime that the trainer itself reports.
A row is one to four of the example's sentences, so that lengths vary as in a real corpus.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from service import Keys, add_programs_option, flags
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

PREFIX = "translate English to Romanian: "
EXAMPLE = Path(__file__).parent.parent / "examples" / "translation" / "train.jsonl"

Rows = list[dict[str, list[int]]]


def make_rows(model: str, count: int) -> Rows:
    draw = random.Random(0)
    pairs = [json.loads(line)["translation"] for line in EXAMPLE.read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = []
    for _ in range(count):
        chosen = draw.sample(pairs, draw.choice([1, 1, 2, 2, 3, 4]))
        source, target = (" ".join(pair[side] for pair in chosen) for side in ("en", "ro"))
        rows.append(
            {
                "input_ids": tokenizer(PREFIX + source).input_ids,
                "labels": tokenizer(target).input_ids,
            }
        )
    return rows


def run_hone(
    options: argparse.Namespace, rows: Rows, keys: Keys, folder: Path, searches: bool
) -> float:
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours = {
        "model": options.model,
        "test_file" if searches else "train_file": file,
        "output_dir": folder / "out",
    }
    subprocess.run(
        [options.programs / "hone", "run", *flags(keys | ours)], check=True, capture_output=True
    )
    phase = "predict" if searches else "train"
    return float(
        json.loads((folder / "out" / f"{phase}_results.json").read_text())[f"{phase}_runtime"]
    )


def run_trainer(
    options: argparse.Namespace, rows: Rows, keys: Keys, folder: Path, searches: bool
) -> float:
    model = AutoModelForSeq2SeqLM.from_pretrained(options.model, dtype=torch.float32)
    trainer = Seq2SeqTrainer(
        model,
        Seq2SeqTrainingArguments(str(folder), disable_tqdm=True, **keys),
        data_collator=DataCollatorForSeq2Seq(AutoTokenizer.from_pretrained(options.model), model),
        train_dataset=rows,
        eval_dataset=Dataset.from_list(rows),
        # Without it, nothing would be generated.
        compute_metrics=lambda _: {},
    )
    trainer.remove_callback(PrinterCallback)
    if searches:
        return float(trainer.evaluate()["eval_runtime"])
    return float(trainer.train().metrics["train_runtime"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs_option(parser)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--generation_max_length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = make_rows(options.model, options.rows)
    tokens = sum(len(ids) for row in rows for ids in row.values())
    print(f"{tokens} tokens, {torch.get_num_threads()} threads")
    tasks: dict[str, Keys] = {
        "Training": {
            "num_train_epochs": 1,
            "per_device_train_batch_size": options.batch_size,
            "save_strategy": "no",
        },
        "Beam search": {
            "predict_with_generate": True,
            "generation_num_beams": 4,
            "generation_max_length": options.generation_max_length,
            "per_device_eval_batch_size": options.batch_size,
        },
    }
    for task, keys in tasks.items():
        times: dict[str, list[float]] = {"Hone": [], "Trainer": []}
        for _ in range(options.rounds):
            for name, run in (("Hone", run_hone), ("Trainer", run_trainer)):
                with tempfile.TemporaryDirectory() as folder:
                    times[name].append(
                        run(
                            options,
                            rows,
                            keys | {"use_cpu": True},
                            Path(folder),
                            task != "Training",
                        )
                    )
        for name, seconds in times.items():
            print(f"{task}, {name}:", ", ".join(f"{each:.1f} s" for each in sorted(seconds)))
        lead = statistics.median(times["Trainer"]) / statistics.median(times["Hone"])
        print(f"By the medians Hone is {lead:.2f} times as fast (target: 1.5)", flush=True)


if __name__ == "__main__":
    main()

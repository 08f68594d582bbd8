"""Predicted against measured peak memory, on random weights of real models' shapes.

`cpu` runs three sizes. `gpu` runs QLoRA on Llama 3.1 8B's shape, beside its targets.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from random_models import write_model
from service import Keys, flags, parser_for, start_service

GIB = 2**30
QLORA: Keys = {"lora_r": 8, "load_in_4bit": True}
# A shape, its keys, the examples of a step, their tokens, and the device's limit in GiB.
Case = tuple[str, Keys, int, int, int | None]
CASES: dict[str, list[Case]] = {
    "cpu": [
        ("SmolLM2 135M", {}, 2, 256, None),
        ("SmolLM2 135M", {"optim": "adamw_8bit"}, 2, 256, None),
        ("Qwen3 0.6B", {"lora_r": 16}, 2, 128, None),
        ("Llama 3.2 1B", QLORA | {"gradient_checkpointing": True}, 2, 128, None),
    ],
    "gpu": [
        ("Llama 3.1 8B", {"lora_r": 8}, 2, 2048, None),
        ("Llama 3.1 8B", QLORA, 2, 2048, 8),
        ("Llama 3.1 8B", QLORA, 1, 32768, 24),
    ],
}


def measure(case: Case, folder: Path, options: argparse.Namespace) -> str:
    shape, settings, examples, length, limit = case
    steps = 2 if options.device == "cpu" else 6
    rows = ({"input_ids": random.choices(range(1000), k=length)} for _ in range(examples))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    backend = "cpu" if options.device == "cpu" else "cuda"
    keys = settings | {
        "model": write_model(folder / shape, shape),
        "train_file": folder / "rows.jsonl",
        "backend": backend,
    }
    keys |= {
        "per_device_train_batch_size": examples,
        "max_steps": steps,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    environment = {"HONE_MODEL_ROOT": str(folder)}
    if limit:
        environment["HONE_MAX_DEVICE_MEMORY"] = f"{limit}GiB"
    with start_service(options, environment) as service:
        [[device, *_]] = (
            worker["devices"] for worker in json.loads(service.hone("workers", "--json"))
        )
        report = service.hone(
            "check", "--json", f"--max_device_memory={device['memory_bytes']}", *flags(keys)
        )
        plan = json.loads(report)["memory"][backend]
        logged = [step.metrics for step in service.train(keys).values()]
        # The trainer lives on, to wait for another job.
        [resident] = service.resident_peaks().values()
    predicted, peak = plan["peak_bytes"], logged[-1]["peak_memory_bytes"]
    speed = statistics.median(metrics["tokens_per_second"] for metrics in logged[1:])
    cells = [
        shape,
        " ".join(flags(settings)),
        f"{examples} × {length}",
        *(f"{size / GIB:.2f}" for size in (plan["optimizer_bytes"], predicted, peak)),
    ]
    return " | ".join(
        [*cells, f"{predicted / peak - 1:+.1%}", f"{resident / GIB:.2f}", f"{speed:.0f}"]
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("device", choices=CASES)
    options = parser.parse_args()
    print(
        "| Shape | Keys | A step | State, GiB | Predicted | Measured | Error | Process | Tokens/s |"
    )
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES[options.device]:
            print("|", measure(case, Path(folder), options), "|", flush=True)
    if options.device == "gpu":
        print("Targets: row 2 within 7.4 GiB at 60% of row 1's speed, and row 3 within 24 GiB.")


if __name__ == "__main__":
    main()

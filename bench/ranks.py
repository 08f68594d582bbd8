"""What each rank holds at each ZeRO stage, beside the prediction.

`cpu` trains SmolLM2 135M's shape on three ranks. `gpu` trains Llama 3.2 1B's on every card of this
machine, through NCCL even if there is only one. `plan` calculates Llama 3.1 8B's on 2, 8 and 32.
"""

import argparse
import json
import os
import random
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from random_models import config_of, write_model
from service import HONE, Keys, flags, start_service
from tables import print_head, print_row

GIB = 2**30
STATE = ("frozen_weights", "trained_weights", "gradients", "optimizer")


def job_in(folder: Path, ranks: int, length: int) -> Keys:
    draw = random.Random(0)
    rows = ({"input_ids": draw.choices(range(1000), k=length)} for _ in range(ranks))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model": folder / "model",
        "train_file": folder / "rows.jsonl",
        "num_processes": ranks,
        "per_device_train_batch_size": 1,
        "max_steps": 3,
        "logging_steps": 1,
        "save_strategy": "no",
    }


def state_of(plan: dict[str, Any]) -> str:
    return f"{sum(plan[f'{part}_bytes'] for part in STATE) / GIB:.2f} GiB"


def measure(folder: Path, options: argparse.Namespace) -> None:
    on_cpu = options.part == "cpu"
    backend, ranks = ("cpu", 3) if on_cpu else ("cuda", torch.cuda.device_count())
    write_model(folder / "model", "SmolLM2 135M" if on_cpu else "Llama 3.2 1B")
    job = job_in(folder, ranks, 64 if on_cpu else 2048) | {
        "backend": backend,
        "log_level_replica": "info",
    }
    environment = {"HONE_MODEL_ROOT": str(folder), "LD_LIBRARY_PATH": options.library_path}
    environment["HONE_DEVICE"] = ",".join(ranks * ["cpu"]) if on_cpu else "auto"
    print_head(
        "Stage",
        "State, predicted",
        "Each rank's",
        "Peak, predicted",
        "Rank 0's",
        "Last loss",
        "Tokens/s",
    )
    for stage in range(4):
        keys = job | {"zero_stage": stage}
        with start_service(options.programs, environment) as service:
            plan = json.loads(service.hone("check", "--json", *flags(keys)))["memory"][backend]
            last = service.train(keys)[3].metrics
            held = re.findall(r"this one holds (\S+ \S+)", service.hone("logs", "1"))
        peaks = (
            f"{size / GIB:.2f} GiB" for size in (plan["peak_bytes"], last["peak_memory_bytes"])
        )
        print_row(
            [
                stage,
                state_of(plan),
                ", ".join(held),
                *peaks,
                f"{last['loss']:.5f}",
                round(last["tokens_per_second"]),
            ]
        )


def calculate(folder: Path, programs: Path) -> None:
    config_of("Llama 3.1 8B").save_pretrained(folder / "model")
    counts = (2, 8, 32)
    print_head("Stage", *(f"{ranks} GPUs: state; smallest device" for ranks in counts))
    for stage in range(4):
        cells = []
        for ranks in counts:
            keys = job_in(folder, ranks, 2048) | {"backend": "cuda", "zero_stage": stage}
            report = subprocess.check_output([programs / "hone", "check", "--json", *flags(keys)])
            plan = json.loads(report)["memory"]["cuda"]
            cells.append(f"{state_of(plan)}; {plan['smallest_device_bytes'] / GIB:.1f} GiB")
        print_row([stage, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("cpu", "gpu", "plan"))
    parser.add_argument("--programs", type=Path, default=HONE.parent)
    parser.add_argument("--library_path", default=os.environ.get("LD_LIBRARY_PATH", ""))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "plan":
            calculate(Path(folder), options.programs)
        else:
            measure(Path(folder), options)


if __name__ == "__main__":
    main()

"""What each rank holds at each ZeRO stage, beside the prediction.

`cpu` trains SmolLM2 135M's shape on three ranks. `gpu` trains Llama 3.2 1B's on every card of this
machine, through NCCL even if there is only one. `plan` calculates Llama 3.1 8B's on 2, 8 and 32.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from random_models import config_of, without_weights, write_model
from service import Keys, Service, flags, parser_for, start_service
from tables import print_head, print_row

GIB = 2**30
STATE = ("frozen_weights", "trained_weights", "gradients", "optimizer")
# At each stage, for each trained value, in a step of one pass: fp32 gradients and bf16 weights.
BYTES_SENT = (8, 6, 6, 8)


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


def train_and_watch(service: Service, keys: Keys) -> tuple[dict[str, Any], int]:
    """Returns the last step's metrics, and the peak of the largest process from load to save."""
    peaks: dict[int, int] = {}
    with ThreadPoolExecutor() as pool:
        training = pool.submit(service.train, keys)
        while wait([training], timeout=0.05).not_done:
            peaks |= service.resident_peaks()
    return training.result()[keys["max_steps"]].metrics, max(peaks.values())


def measure(folder: Path, options: argparse.Namespace) -> None:
    on_cpu = options.part == "cpu"
    backend, ranks = ("cpu", 3) if on_cpu else ("cuda", torch.cuda.device_count())
    write_model(folder / "model", "SmolLM2 135M" if on_cpu else "Llama 3.2 1B")
    job = job_in(folder, ranks, 64 if on_cpu else 2048) | {
        "backend": backend,
        "log_level_replica": "info",
    }
    environment = {"HONE_MODEL_ROOT": str(folder)}
    environment["HONE_DEVICE"] = ",".join(ranks * ["cpu"]) if on_cpu else "auto"
    print_head(
        "Stage",
        "State, predicted",
        "Each rank's",
        "Peak, predicted",
        "Rank 0's",
        "Largest process",
        "Last loss",
        "Tokens/s",
    )
    for stage in range(4):
        keys = job | {"zero_stage": stage}
        with start_service(options, environment) as service:
            plan = json.loads(service.hone("check", "--json", *flags(keys)))["memory"][backend]
            last, resident = train_and_watch(service, keys)
            held = re.findall(r"this one holds (\S+ \S+)", service.hone("logs", "1"))
        peaks = (
            f"{size / GIB:.2f} GiB"
            for size in (plan["peak_bytes"], last["peak_memory_bytes"], resident)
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
    config = config_of("Llama 3.1 8B")
    config.save_pretrained(folder / "model")
    values = without_weights(config).num_parameters()
    print_head("GPUs", "Stage", "State", "Smallest device", "Sent a step")
    for ranks in (2, 8, 32):
        for stage, each in enumerate(BYTES_SENT):
            keys = job_in(folder, ranks, 2048) | {"backend": "cuda", "zero_stage": stage}
            report = subprocess.check_output([programs / "hone", "check", "--json", *flags(keys)])
            plan = json.loads(report)["memory"]["cuda"]
            sizes = plan["smallest_device_bytes"], each * values * (ranks - 1) / ranks
            print_row([ranks, stage, state_of(plan), *(f"{size / GIB:.1f} GiB" for size in sizes)])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("part", choices=("cpu", "gpu", "plan"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "plan":
            calculate(Path(folder), options.programs)
        else:
            measure(Path(folder), options)


if __name__ == "__main__":
    main()

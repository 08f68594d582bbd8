"""What the benchmarks share that time LoRA's steps in Hone and in a peer, workload by workload."""

import argparse
import itertools
import json
import multiprocessing
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from cpu import RANK
from plain_loop import Rows
from service import Keys, parser_for, start_service
from transformers import TrainerCallback

# The seconds of each step, and its loss or another figure.
Steps = list[tuple[float, float]]


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.ends = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    def beside(self, losses: list[float]) -> Steps:
        seconds = [end - start for start, end in itertools.pairwise(self.ends)]
        return list(zip(seconds, losses, strict=True))


def parser_of_steps(description: str | None, workloads: Iterable[str]) -> argparse.ArgumentParser:
    parser = parser_for(description)
    parser.add_argument("workloads", nargs="*", default=list(workloads))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, help="that are timed")
    parser.add_argument("--batch_size", type=int)
    return parser


def one_epoch(batch_size: int) -> Keys:
    """The keys that Hone and its peers both take."""
    return {
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
    }


def trainer_keys(device: str) -> Keys:
    """For Trainer and TRL's trainers, which then compute in Hone's dtype and recompute nothing."""
    on_cpu = device == "cpu"
    return dict(use_cpu=on_cpu, bf16=not on_cpu, gradient_checkpointing=False, disable_tqdm=True)


def run_hone(
    options: argparse.Namespace, model: Path, rows: Rows, keys: Keys, figure: str = "loss"
) -> Steps:
    file = model.parent / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    worker = {"HONE_DEVICE": options.device, "HONE_MODEL_ROOT": str(model)}
    with start_service(options, worker | {"HONE_THREADS": str(torch.get_num_threads())}) as service:
        steps = service.train(keys | {"model": model, "train_file": file, "lora_r": RANK})
    return [
        (step.metrics["seconds"], (step.metrics | step.metrics["metrics"])[figure])
        for step in steps.values()
    ]


def run_apart(name: str, train: Callable[..., Steps], *arguments: Any) -> dict[str, Steps]:
    """Empty if it fails. Its own process frees its memory, and takes its patches along."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        run = process.submit(train, *arguments)
        if error := run.exception():
            print(f"No figure for {name}: {error!r}")
            return {}
        return {name: run.result()}

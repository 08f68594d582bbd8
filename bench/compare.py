"""Times Hone, through its whole service, beside the Python stack on the same device.

The peers folder holds workloads.py, which writes a workload's model and rows, and baseline.py,
which times a variant of the Python stack on it. Both figures are the median tokens/s of the steps
after the warm-up, and padding is not counted.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WARMUP_STEPS, TIMED_STEPS = 8, 12
TARGET = 1.3

Figures = dict[str, Any]


@dataclass(frozen=True)
class Service:
    programs: Path
    environment: dict[str, str]

    def hone(self, *words: object) -> str:
        command = [str(self.programs / "hone"), *map(str, words)]
        return subprocess.check_output(command, env=self.environment, text=True)

    @contextlib.contextmanager
    def running(self, program: str, *flags: str) -> Iterator[None]:
        command = [str(self.programs / program), "--log_level=warning", *flags]
        with subprocess.Popen(command, env=self.environment) as process:
            try:
                yield
            finally:
                process.terminate()


@contextlib.contextmanager
def start_service(folder: Path, programs: Path, library_path: str | None) -> Iterator[Service]:
    address = f"unix:{folder}/socket"
    libraries = {"LD_LIBRARY_PATH": library_path} if library_path else {}
    service = Service(programs, {**os.environ, **libraries, "HONE_SERVER": address})
    server = [f"--data_dir={folder}/server", f"--listen={address}", "--metrics_listen=none"]
    with (
        service.running("hone-server", *server),
        service.running("hone-worker", f"--work_dir={folder}/worker"),
    ):
        yield service


def describe(peers: Path, name: str) -> Figures:
    """A workload's method and batch, from the peers' own definition."""
    code = f"import json, workloads; print(json.dumps(vars(workloads.WORKLOADS[{name!r}])))"
    described: Figures = json.loads(
        subprocess.check_output([sys.executable, "-c", code], cwd=peers)
    )
    return described


def time_hone(name: str, options: argparse.Namespace) -> Figures:
    workload = describe(options.peers, name)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([sys.executable, options.peers / "workloads.py", name, folder], check=True)
        # The peer goes round the warm-up's batches, so Hone gets the same ones as an epoch.
        keys = {
            "model": folder / "model",
            "train_file": folder / "train.jsonl",
            "max_train_samples": WARMUP_STEPS * workload["examples_per_step"],
            "per_device_train_batch_size": workload["examples_per_step"],
            "train_sampling_strategy": "sequential",
            "max_steps": WARMUP_STEPS + TIMED_STEPS,
            "learning_rate": 1e-5,
            "lr_scheduler_type": "constant",
            "dtype": "bf16",
            "kernels": options.kernels,
            "logging_steps": 1,
            "save_strategy": "no",
            **({"lora_r": workload["lora_rank"]} if workload["lora_rank"] else {}),
        }
        with start_service(folder, options.programs, options.library_path) as service:
            while not json.loads(service.hone("workers", "--json")):
                time.sleep(0.2)
            job = service.hone(
                "submit", *(f"--{key}={value}" for key, value in keys.items())
            ).strip()
            service.hone("wait", job)
            events = map(json.loads, service.hone("logs", job, "--json").splitlines())

    steps = [event["metrics"] for event in events if "metrics" in event]
    rates = [step["tokens_per_second"] for step in steps[WARMUP_STEPS:]]
    return {
        "tokens_per_s": round(statistics.median(rates)),
        "range": [round(min(rates)), round(max(rates))],
        "peak_gib": round(steps[-1]["peak_memory_bytes"] / 2**30, 1),
        "first_loss": round(steps[0]["loss"], 4),
    }


def time_peer(name: str, variant: str, peers: Path) -> Figures:
    output = subprocess.check_output([sys.executable, peers / "baseline.py", name, variant])
    figures: Figures = json.loads(output.splitlines()[-1])
    return figures


def print_table(results: dict[str, dict[str, Figures]]) -> None:
    print("| Workload | Trainer | Tokens/s | Range | Peak GiB | First loss | Hone's lead |")
    print("|---|---|---|---|---|---|---|")
    for name, trainers in results.items():
        for trainer, figures in trainers.items():
            lead = trainers["hone"]["tokens_per_s"] / figures["tokens_per_s"]
            target = f" (target on a GPU: {TARGET})" if trainer == "stock" else ""
            cells = [name, trainer, figures["tokens_per_s"], "{} to {}".format(*figures["range"])]
            cells += [figures["peak_gib"] or "", figures["first_loss"]]
            cells += ["" if trainer == "hone" else f"{lead:.2f}{target}"]
            print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["full-1b", "lora-8b", "chat-0.6b"])
    parser.add_argument("--peers", type=Path, default=ROOT.parent / "shared" / "peers")
    parser.add_argument("--variants", nargs="*", default=["stock"])
    parser.add_argument("--kernels", choices=["tuned", "plain"], default="tuned")
    parser.add_argument("--programs", type=Path, default=ROOT / "build" / "bin")
    parser.add_argument("--library_path", help="LD_LIBRARY_PATH for Hone's programs alone")
    options = parser.parse_args()

    results = {}
    for name in options.workloads:
        results[name] = {"hone": time_hone(name, options)}
        for variant in options.variants:
            results[name][variant] = time_peer(name, variant, options.peers)
    print_table(results)


if __name__ == "__main__":
    main()

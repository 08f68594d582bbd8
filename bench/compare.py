"""Times Hone, through its whole service, beside the Python stack on the same device.

docs/performance.md describes each part.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
from pathlib import Path

from peers import Figures, Peers
from service import Keys, Service, Step, parser_for, start_service
from tables import print_head, print_row

WARMUP_STEPS, TIMED_STEPS = 8, 12
# The lead over the fastest peer.
TARGETS: dict[str, dict[str, float | str]] = {
    "full-1b": {"bf16": 1.2, "fp8": 1.45},
    "lora-8b": {"bf16": 1.3, "fp8": 1.7},
    "chat-0.6b": {"bf16": 2.0, "fp8": "as bf16"},
}
PARTS = ("speed", "service", "start", "profile")


def figures_of(steps: dict[int, Step]) -> Figures:
    rates = [step.metrics["tokens_per_second"] for n, step in steps.items() if n > WARMUP_STEPS]
    return {
        "tokens_per_s": round(statistics.median(rates)),
        "range": [round(min(rates)), round(max(rates))],
        "peak_gib": round(steps[max(steps)].metrics["peak_memory_bytes"] / 2**30, 1),
        "first_loss": round(steps[1].metrics["loss"], 4),
    }


class Comparison:
    """One workload. Its model lies in the worker's Hub cache, so no job has to fetch it."""

    def __init__(self, name: str, folder: Path, options: argparse.Namespace) -> None:
        self.name = name
        self.options = options
        self.peers = Peers(options.peers.resolve(), options.peer_seconds)
        self.workload = self.peers.describe(name)
        self.peers.export(name, folder)

        repository, commit = folder / "hub" / "models--bench--model", "0" * 40
        for part in ("refs", "snapshots"):
            (repository / part).mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        (folder / "model").rename(repository / "snapshots" / commit)
        self.environment = {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}

        examples = self.workload["examples_per_step"]
        self.keys: Keys = {
            "model": "bench/model",
            "train_file": folder / "train.jsonl",
            # The peer goes round the warm-up's batches, so Hone gets the same ones as an epoch.
            "max_train_samples": WARMUP_STEPS * examples,
            "per_device_train_batch_size": examples,
            "train_sampling_strategy": "sequential",
            "max_steps": 10_000,
            "learning_rate": 1e-5,
            "lr_scheduler_type": "constant",
            "lora_r": self.workload["lora_rank"] or None,
            "dtype": "bf16",
            "logging_steps": 1,
            "save_strategy": "no",
            **dict(setting.split("=", 1) for setting in options.set),
        }

    def started(self) -> contextlib.AbstractContextManager[Service]:
        return start_service(self.options, self.environment)

    def train(self, until: int, **changes: object) -> dict[int, Step]:
        with self.started() as service:
            return service.train(self.keys | changes, until)

    def settings(self) -> dict[str, Keys]:
        """The plan's own choice comes first. Each variant is then forced where it has an effect."""
        tried: dict[str, Keys] = {"bf16": {}, "fp8": {"dtype": "fp8"}}
        if length := self.workload["length"]:
            peers_pass = length * self.workload["peer_micro_batch"]
            tried["bf16, the peers' pass"] = {"max_tokens_per_pass": peers_pass}
            for variant in ("cudnn_attention", "flash_attention"):
                tried[f"bf16, {variant}"] = {"experiments": variant}
        if self.workload["lora_rank"]:
            for variant in ("wide_lora", "plain_lora"):
                tried[f"bf16, {variant}"] = {"experiments": variant}
        return tried

    def speed(self) -> None:
        ours = {}
        for label, changes in self.settings().items():
            try:
                ours[label] = figures_of(self.train(WARMUP_STEPS + TIMED_STEPS, **changes))
                print(f"Hone, {label}: {ours[label]}", flush=True)
            except subprocess.CalledProcessError:
                print(f"No figure for Hone, {label}: its job failed")
        timed = {variant: self.peers.time(self.name, variant) for variant in self.options.variants}
        theirs = {variant: figures for variant, figures in timed.items() if figures}
        limits = self.peers.limits(self.name)
        fastest = max((figures["tokens_per_s"] for figures in theirs.values()), default=None)

        columns = ["Trainer", "Tokens/s", "Range", "Peak GiB", "First loss"]
        columns += ["Lead over the fastest peer", "Target", "Of the limit"]
        print_head(*columns)
        for label, figures in (theirs | ours).items():
            dtype, rate = label.split(",")[0], figures["tokens_per_s"]
            cells = [f"Hone, {label}" if label in ours else label, rate]
            cells += ["{} to {}".format(*figures["range"]), figures["peak_gib"]]
            cells += [figures["first_loss"], fastest and f"{rate / fastest:.2f}"]
            cells += [TARGETS.get(self.name, {}).get(dtype)]
            print_row([*cells, f"{rate / limits[dtype]:.0%}" if dtype in limits else None])

    def service(self) -> None:
        if not self.workload["lora_rank"]:
            steps = self.train(15, save_strategy="steps", save_steps=12)
            usual = (steps[11].time - steps[7].time) / 4
            stall = steps[15].time - steps[11].time - 4 * usual
            print(f"The first save stalls training for {stall:.2f} s; a step takes {usual:.2f} s")
            return
        # Events reach the server in batches, so short steps must be many. A save at the last
        # step comes after that step's event, and is not timed.
        last, every = (100, 50) if self.workload["length"] else (1050, 100)
        served = self.train(last, save_strategy="steps", save_steps=every)
        bare = self.train(last, logging_steps=last, logging_first_step=True)
        seconds = [steps[last].time - steps[1].time for steps in (served, bare)]
        # On a tiny model, all of a job's events may arrive at once.
        cost = f"{seconds[0] / seconds[1] - 1:+.1%}" if seconds[1] else "too short to compare"
        print(
            f"{last - 1} steps take {seconds[0]:.2f} s with each watched and a save in 100, "
            f"and {seconds[1]:.2f} s without: {cost} (target: under 2%)"
        )

    def start(self) -> None:
        with self.started() as service:
            cold, *warm = (service.train(self.keys | {"max_steps": 1})[1] for _ in range(4))
        for label, step in [("cold", cold), *(("after the same base", step) for step in warm)]:
            own = step.metrics["seconds"]
            print(f"Submit to first step, {label}: {step.time:.2f} s, of which it took {own:.2f} s")
        print("(targets for chat-0.6b: under 5 s cold, and under 1 s after the same base)")

    def profile(self) -> None:
        for dtype in ("bf16", "fp8"):
            self.train(6, profile=True, dtype=dtype)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS))
    parser.add_argument("--peers", type=Path, required=True, help="the yardstick's folder")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--variants", nargs="*", default=["stock", "liger", "compiled", "graphs"])
    parser.add_argument("--peer_seconds", type=float, default=300, help="the limit of each variant")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="more job keys")
    options = parser.parse_args()

    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            comparison = Comparison(name, Path(folder), options)
            for part in options.parts:
                print(f"\n## {name}: {part}\n", flush=True)
                getattr(comparison, part)()


if __name__ == "__main__":
    main()

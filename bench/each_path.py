"""Runs one short job of each kind on a device, and holds it to the plain twins on the CPU.

It exits with 1 if any fails. The tests do the same and more on the stand-in device; this is for a
machine that has a GPU, and none of the tests' tools.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from service import Keys, Service, flags, parser_for, start_service
from small_image_jobs import FAMILIES as SEEING
from small_image_jobs import write_image_job
from small_jobs import write_job
from tables import print_head, print_row

# The relative difference that rounding may make in a loss or a gradient's norm.
ROUNDING = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 5e-2, "fp8": 1e-1}
LORA = {"lora_r": 16}
# Without a tokenizer, an answer is spelt as its ids.
ODD_END = json.dumps({"type": "regex", "pattern": r"[0-4]\D*$"})
TRAINING: dict[str, Keys] = {
    "bf16": {"dtype": "bf16"},
    "fp16": {},
    "fp32": {"dtype": "fp32"},
    "fp8": {"dtype": "fp8", "max_tokens_per_pass": 128},
    "gpt2": {"family": "gpt2"},
    "soft_caps": {"family": "gemma2"},
    "wide_heads": {"family": "gemma4_text"},
    "delta_net": {"family": "qwen3_5_text", "dtype": "bf16"},
    "experts": {"family": "qwen3_moe"},
    "experts_qlora": LORA | {"family": "qwen3_moe", "load_in_4bit": True},
    "sinks": {"family": "gpt_oss"},
    "windowed_tower": {"family": "qwen2_5_vl", "dtype": "bf16"},
    "frozen_tower": LORA | {"family": "qwen3_vl", "freeze_vision_tower": True},
    "whole_images": {"family": "gemma3", "dtype": "bf16"},
    "clipped_tower": {"family": "gemma4", "dtype": "fp32"},
    "aggregator": {"family": "cambrian", "dtype": "bf16"},
    "prefixes": {"shared": 70, "dtype": "bf16"},
    "prefixes_tiled": {"shared": 70, "family": "gemma2"},
    "prefixes_delta": {"shared": 70, "family": "qwen3_5_text", "dtype": "bf16"},
    "dpo": LORA | {"method": "dpo", "dtype": "bf16"},
    "kto": {"method": "kto", "dtype": "bf16"},
    "reward": {"method": "reward", "dtype": "fp32"},
    "encoder": {"method": "classify", "family": "modernbert", "dtype": "bf16"},
    # Only in fp32 do both devices sample the same answers.
    "grpo": LORA
    | {
        "method": "grpo",
        "dtype": "fp32",
        "lengths": [75, 29, 3, 40],
        "graders": ODD_END,
        "num_generations": 4,
        "max_completion_length": 6,
        "temperature": 0.8,
        "beta": 0.1,
        "num_iterations": 2,
    },
    "distill": {"method": "distill", "dtype": "bf16", "teacher": "gemma2", "lmbda": 0, "beta": 0.5},
    "cudnn": {"experiments": "cudnn_attention", "lengths": [64, 64]},
    "wide_lora": LORA | {"experiments": "wide_lora"},
    "qlora": LORA | {"load_in_4bit": True, "lora_dropout": 0.1, "gradient_checkpointing": True},
    "int8": LORA | {"load_in_8bit": True, "dtype": "bf16"},
    "dora": LORA | {"use_dora": True, "lora_dropout": 0.1, "loraplus_lr_ratio": 4, "dtype": "bf16"},
    "token_rows": LORA | {"trainable_token_indices": "3,4,9", "neftune_noise_alpha": 5},
    "plain": {"kernels": "plain", "optim": "adamw_8bit"},
    "adamw_8bit": {"optim": "adamw_8bit"},
    "offload": {"offload_optimizer": True},
    "adafactor": {"optim": "adafactor"},
    "galore": {"optim": "galore_adamw", "optim_target_modules": "mlp", "dtype": "fp32"},
}


class Checks:
    """Each returns what it found, and raises ValueError if that is wrong."""

    def __init__(self, options: argparse.Namespace, folder: Path, there: Service, cpu: Service):
        self.options, self.folder, self.there, self.cpu = options, folder, there, cpu

    def job(
        self,
        family: str = "llama",
        lengths: list[int] | None = None,
        method: str = "sft",
        shared: int = 0,
        teacher: str | None = None,
        **keys: object,
    ) -> Keys:
        if teacher:
            keys["teacher_model_name_or_path"] = self.job(teacher)["model"]
        lengths = lengths or [75, 29, 3]
        if family in SEEING:
            job = write_image_job(self.folder, family, self.options.width)
        else:
            job = write_job(self.folder, family, self.options.width, lengths, method, shared)
        return job | {"dtype": "fp16"} | keys

    def follows(self, service: Service, keys: Keys) -> str:
        ours = service.train(keys)
        plain = self.cpu.train(keys | {"kernels": "plain", "experiments": None})
        worst = 0.0
        # GRPO's loss is close to 0.
        for name in ["grad_norm"] if keys["method"] == "grpo" else ["loss", "grad_norm"]:
            pairs = [(ours[step].metrics[name], plain[step].metrics[name]) for step in plain]
            # A step that overflows fp16 is skipped, and has no norm.
            if any((one is None) != (other is None) for one, other in pairs):
                raise ValueError("other steps overflowed")
            worst = max(worst, *(abs(one / other - 1) for one, other in pairs if one is not None))
        if not worst <= ROUNDING[keys["dtype"]]:
            raise ValueError(f"off by {worst:.1e}")
        return f"off by {worst:.1e}"

    def training(self, name: str) -> str:
        return self.follows(self.there, self.job(**TRAINING[name]))

    def resume(self) -> str:
        def run(**keys: object) -> tuple[str, list[Keys]]:
            job = self.job(full_determinism=True, save_strategy="steps", save_steps=2) | keys
            name = self.there.hone("submit", *flags(job)).strip()
            files = json.loads(self.there.hone("wait", name, "--json"))["result"]
            return name, [file for file in files if file["path"].endswith(".safetensors")]

        first, whole = run()
        self.there.hone("download", first, "--step=2", f"--output_dir={self.folder}")
        if run(resume_from_checkpoint=self.folder / "checkpoint-2")[1] != whole:
            raise ValueError("other bytes")
        return "the same bytes"

    def retry(self) -> str:
        keys = self.job(
            lengths=[250] * self.options.retry_rows, max_steps=1, max_tokens_per_pass=10**6
        )
        peak = self.there.train(keys)[1].metrics["peak_memory_bytes"]
        # The scheduler would not offer a card so small, so the allocator is told directly.
        [worker] = json.loads(self.there.hone("workers", "--json"))
        share = 0.7 * peak / worker["devices"][0]["memory_bytes"]
        limit = {"PYTORCH_ALLOC_CONF": f"per_process_memory_fraction:{share:.12f}"}
        with start_service(self.options, limit | {"HONE_DEVICE": self.options.device}) as tight:
            found = self.follows(tight, keys)
            if "ran out of memory" not in tight.hone("logs", "1"):
                raise ValueError("it did not run out")
        return found

    def generation(self, family: str) -> str:
        prompts, common = self.folder / "prompts.jsonl", list(range(5, 45))
        prompts.write_text(
            "".join(json.dumps({"input_ids": ids}) + "\n" for ids in (common, [*common, 7], [9]))
        )
        job = self.job(family)
        keys = {
            "model": job["model"],
            "messages": job["train_file"] if family in SEEING else prompts,
            "max_new_tokens": 8,
            "n": 2,
        }
        words = ["generate", "--json", "--dtype=fp32", "--temperature=1", "--top_k=5", *flags(keys)]
        answers = {self.there.hone(*words, f"--device={on}") for on in (self.options.device, "cpu")}
        if len(answers) > 1:
            raise ValueError("other answers")
        return "the same answers"

    def by_name(self) -> dict[str, Callable[[], str]]:
        writers = {
            "generation": "llama",
            "generation_delta": "qwen3_5_text",
            "generation_sinks": "gpt_oss",
            "generation_axes": "qwen3_vl",
            "generation_images": "gemma3",
        }
        others = {"resume": self.resume, "retry": self.retry} | {
            name: partial(self.generation, family) for name, family in writers.items()
        }
        return {name: partial(self.training, name) for name in TRAINING} | others


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--only", nargs="+", help="these jobs, by their names in the table")
    parser.add_argument("--width", type=int, default=256, help="of the models")
    parser.add_argument("--retry_rows", type=int, default=128, help="in the step that runs out")
    options = parser.parse_args()

    failures = 0
    print_head("Job", "Result", "Found")
    with (
        tempfile.TemporaryDirectory() as folder,
        start_service(options, {"HONE_DEVICE": options.device}) as there,
        start_service(options, {"HONE_DEVICE": "cpu"}) as cpu,
    ):
        [worker] = json.loads(there.hone("workers", "--json"))
        capability = worker["devices"][0]["compute_capability"]
        # A job in a dtype that the card lacks would wait for another.
        lacking = [name for name, least in (("bf16", 80), ("fp8", 89)) if capability < least]
        checks = Checks(options, Path(folder), there, cpu).by_name()
        for name in options.only or checks:
            try:
                print_row(
                    [name, "skipped", ""] if name in lacking else [name, "passed", checks[name]()]
                )
            except (ValueError, subprocess.CalledProcessError) as error:
                failures += 1
                print_row([name, "FAILED", error])
    if failures:
        sys.exit(1)


if __name__ == "__main__":
    main()

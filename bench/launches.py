"""Counts the launches, the host's waits and the bytes moved in a step, on the stand-in device.

These are counts, and not times: they say what the host asks of a GPU, and nothing of how fast that
is done.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from service import Keys, parser_for, start_service
from small_jobs import write_job
from tables import print_head, print_row

# A card, a family and the job's keys.
CASES: dict[str, tuple[str, str, Keys]] = {
    "Every weight": ("h100", "llama", {}),
    "FP8": ("h100", "llama", {"dtype": "fp8"}),
    "FP8, a pass for each row": ("h100", "llama", {"dtype": "fp8", "max_tokens_per_pass": 1}),
    "fp32": ("h100", "llama", {"dtype": "fp32"}),
    "LoRA": ("h100", "llama", {"lora_r": 16}),
    "Wide LoRA": ("h100", "llama", {"lora_r": 16, "experiments": "wide_lora"}),
    "LoRA with dropout": ("h100", "llama", {"lora_r": 16, "lora_dropout": 0.1}),
    "8-bit AdamW": ("h100", "llama", {"optim": "adamw_8bit"}),
    "Adafactor": ("h100", "llama", {"optim": "adafactor"}),
    "GPT-2": ("h100", "gpt2", {}),
    "Gemma 2": ("h100", "gemma2", {}),
    "Qwen3.5": ("h100", "qwen3_5_text", {}),
    "Qwen3-MoE": ("h100", "qwen3_moe", {}),
    "Qwen3-MoE, LoRA": ("h100", "qwen3_moe", {"lora_r": 16}),
    "DPO, LoRA": ("h100", "llama", {"method": "dpo", "lora_r": 16}),
    "Every weight, T4": ("t4", "llama", {}),
    "QLoRA, T4": ("t4", "llama", {"lora_r": 16, "load_in_4bit": True}),
}


def count(name: str, options: argparse.Namespace, folder: Path) -> list[object]:
    card, family, keys = CASES[name]
    lengths = [options.tokens * share // 16 - 1 for share in (7, 5, 3, 1)]
    log = folder / "waits.jsonl"
    environment = {"HONE_DEVICE": f"standin:{card}", "STANDIN_LOG": str(log)}
    with start_service(options, environment) as service:
        log.write_text("")
        service.train(
            write_job(folder, family, options.width, lengths, keys.get("method", "sft")) | keys
        )
    waits = [json.loads(line) for line in log.read_text().splitlines()]
    # A steady step lies between two of the delayed reads of a result.
    reads = [i for i, wait in enumerate(waits) if wait["cause"] == "event" and wait["still_queued"]]
    begin, end = list(itertools.pairwise(reads))[-1]
    launches, moved = (waits[end][key] - waits[begin][key] for key in ("launches", "bytes"))
    return [name, launches, end - begin, f"{moved / 2**20:.0f}"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--width", type=int, default=256, help="of the model, which has two blocks")
    parser.add_argument("--tokens", type=int, default=512, help="in a step, about")
    options = parser.parse_args()
    print_head("Job", "Launches", "Waits", "MiB moved")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.cases:
            print_row(count(name, options, Path(folder)))


if __name__ == "__main__":
    main()

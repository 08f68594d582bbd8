"""Times LoRA with the projector on LLaVA-1.5-7B's shape, in Hone and in transformers with PEFT.

`gpu` has the whole shape, in bf16. `cpu` has its tower's widths and its image tokens, but fewer
blocks and a small language model, in fp32. No image is seen twice, so Hone's cache is of no help.
Hone runs through its service and decodes the images; the peers' batches are made before the clock
starts.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from random_models import config_of, write_weights
from service import parser_for, start_service
from tables import print_head, print_row
from transformers import AutoConfig, AutoModelForImageTextToText, CLIPImageProcessorPil

RANK, IMAGE_TOKEN, IMAGE_TOKENS = 16, 32000, 576
TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    device: str
    dtype: str
    language: dict[str, Any]
    tower_blocks: int
    examples: int
    peer_micro_batch: int
    warmup_steps: int
    steps: int
    variants: tuple[str, ...]


SMALL = config_of("SmolLM2 135M").to_dict() | {"num_hidden_layers": 8, "tie_word_embeddings": False}
WORKLOADS = {
    "gpu": Workload("cuda", "bf16", {"vocab_size": 32064}, 24, 16, 4, 6, 16, ("stock", "compiled")),
    "cpu": Workload("cpu", "fp32", SMALL, 3, 4, 4, 1, 4, ("stock",)),
}


def write_rows(folder: Path, count: int) -> list[Row]:
    """Each has a JPEG, and a log-normal length of text of which 60% is learnt."""
    draw = random.Random(0)
    rows = []
    for index in range(count):
        path = folder / f"{index}.jpg"
        Image.frombytes("RGB", (80, 60), draw.randbytes(3 * 80 * 60)).resize((640, 480)).save(path)
        text = draw.choices(
            range(3, IMAGE_TOKEN), k=max(16, min(1024, round(draw.lognormvariate(5.0, 0.7))))
        )
        ids = [1, *IMAGE_TOKENS * [IMAGE_TOKEN], *text]
        prompt = len(ids) - len(text) * 3 // 5
        rows.append(
            {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "image": str(path)}
        )
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def time_hone(
    work: Workload, folder: Path, options: argparse.Namespace
) -> tuple[list[float], float]:
    """Returns each step's tokens a second, and the first loss."""
    keys = {
        "model": folder / "model",
        "train_file": folder / "rows.jsonl",
        "max_length": 2048,
        "backend": work.device,
        "dtype": work.dtype,
        "lora_r": RANK,
        "per_device_train_batch_size": work.examples,
        "train_sampling_strategy": "sequential",
        "max_steps": work.steps,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    with start_service(options, {"HONE_MODEL_ROOT": str(folder)}) as service:
        steps = [step.metrics for step in service.train(keys).values()]
    return [metrics["tokens_per_second"] for metrics in steps], steps[0]["loss"]


def collate(rows: list[Row], processor: Any, device: str) -> dict[str, torch.Tensor]:
    width = max(len(row["labels"]) for row in rows)
    batch = {
        name: torch.tensor([row[name] + [filler] * (width - len(row[name])) for row in rows])
        for name, filler in (("input_ids", 0), ("labels", -100))
    }
    batch["attention_mask"] = batch["input_ids"] != 0
    batch |= processor([Image.open(row["image"]) for row in rows], return_tensors="pt")
    return {name: tensor.to(device) for name, tensor in batch.items()}


def time_peer(
    work: Workload, folder: Path, rows: list[Row], variant: str
) -> tuple[list[float], float]:
    """The same for the loop that Trainer runs, without its logging and its data loader."""
    is_half = work.dtype == "bf16"
    base: Any = AutoModelForImageTextToText.from_pretrained(
        folder / "model", dtype=torch.bfloat16 if is_half else torch.float32, device_map=work.device
    )
    targets = r"model\.language_model\..*_proj"
    model = get_peft_model(
        base,
        LoraConfig(
            r=RANK,
            lora_alpha=2 * RANK,
            target_modules=targets,
            modules_to_save=["multi_modal_projector"],
        ),
    )
    if variant == "compiled":
        for block in (*base.model.language_model.layers, *base.model.vision_tower.encoder.layers):
            block.compile(dynamic=True)
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-5, weight_decay=0.0, fused=True)
    processor = CLIPImageProcessorPil.from_pretrained(folder / "model")
    rates, losses = [], []
    for first in range(0, len(rows), work.examples):
        step, size = rows[first : first + work.examples], work.peer_micro_batch
        batches = [
            collate(step[at : at + size], processor, work.device)
            for at in range(0, len(step), size)
        ]
        labels = sum(label != -100 for row in step for label in row["labels"])
        started, total = time.perf_counter(), torch.zeros((), device=work.device)
        for batch in batches:
            with torch.autocast(work.device, torch.bfloat16, enabled=is_half):
                loss = model(**batch, num_items_in_batch=labels, use_cache=False).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
        rates.append(sum(len(row["labels"]) for row in step) / (time.perf_counter() - started))
    return rates, losses[0]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    options = parser.parse_args()
    work = WORKLOADS[options.workload]

    print_head("Trainer", "Tokens/s", "Range", "First loss")
    medians = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = AutoConfig.for_model(
            "llava",
            text_config=dict(work.language),
            vision_config=TOWER | {"num_hidden_layers": work.tower_blocks},
        )
        write_weights(folder / "model", config, AutoModelForImageTextToText)
        CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=336).save_pretrained(
            folder / "model"
        )
        rows = write_rows(folder, work.steps * work.examples)
        for label in ("Hone", *work.variants):
            rates, loss = (
                time_hone(work, folder, options)
                if label == "Hone"
                else time_peer(work, folder, rows, label)
            )
            timed = rates[work.warmup_steps :]
            medians[label] = statistics.median(timed)
            print_row(
                [
                    label,
                    round(medians[label]),
                    f"{min(timed):.0f} to {max(timed):.0f}",
                    f"{loss:.4f}",
                ]
            )
    lead = medians.pop("Hone") / max(medians.values())
    print(f"Hone is {lead:.2f} times as fast as the fastest peer (target on a GPU: 1.3)")


if __name__ == "__main__":
    main()

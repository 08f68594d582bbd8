"""Times LoRA with the projector on images of mixed sizes, in Hone and in transformers with PEFT.

`gpu` has the whole shape of Qwen3-VL-2B or of LLaVA-1.5-7B, in bf16. `cpu` is in fp32, and keeps
their widths. It has an eighth of Qwen's blocks and of its vocabulary, and for LLaVA three of the
tower's blocks and a small language model. Unless it times a second epoch, no image is seen twice.
Hone runs through its service and decodes the images; the peers' batches are made before the clock
starts.
"""

import argparse
import json
import random
import re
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
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    CLIPImageProcessorPil,
    Qwen2VLImageProcessorPil,
)

RANK, IMAGE_TOKEN = 16, 3

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    device: str
    dtype: str
    text: dict[str, Any]
    tower: dict[str, Any]
    # Each side of an image is drawn from this range.
    sides: tuple[int, int]
    examples: int
    peer_micro_batch: int
    warmup_steps: int
    steps: int
    variants: tuple[str, ...]


CLIP_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
CLIP_LARGE |= {"image_size": 336, "patch_size": 14, "num_hidden_layers": 24}
SMALL = config_of("SmolLM2 135M").to_dict() | {"num_hidden_layers": 8, "tie_word_embeddings": False}
QWEN_TEXT = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN_TEXT |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936}
QWEN_TOWER: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "out_hidden_size": 2048,
}
QWEN_TOWER |= {"depth": 24, "deepstack_visual_indexes": [5, 11, 17]}
BOTH = ("stock", "compiled")
WORKLOADS = {
    ("qwen3_vl", "gpu"): Workload(
        "cuda", "bf16", QWEN_TEXT, QWEN_TOWER, (224, 1280), 16, 4, 6, 16, BOTH
    ),
    ("qwen3_vl", "cpu"): Workload(
        "cpu",
        "fp32",
        QWEN_TEXT | {"num_hidden_layers": 3, "vocab_size": 18992},
        QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": []},
        (128, 640),
        4,
        4,
        1,
        5,
        ("stock",),
    ),
    ("llava", "gpu"): Workload(
        "cuda", "bf16", {"vocab_size": 32064}, CLIP_LARGE, (224, 1280), 16, 4, 6, 16, BOTH
    ),
    ("llava", "cpu"): Workload(
        "cpu",
        "fp32",
        SMALL,
        CLIP_LARGE | {"num_hidden_layers": 3},
        (128, 640),
        4,
        4,
        1,
        5,
        ("stock",),
    ),
}


def processor_for(family: str) -> Any:
    if family == "llava":
        return CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=336)
    return Qwen2VLImageProcessorPil(
        patch_size=16, size={"shortest_edge": 2**12, "longest_edge": 2**24}
    )


def write_rows(folder: Path, work: Workload, processor: Any) -> list[Row]:
    """Each has a JPEG, and a log-normal length of text of which 60% is learnt."""
    draw = random.Random(0)
    rows = []
    for index in range(work.steps * work.examples):
        path = folder / f"{index}.jpg"
        size = draw.randint(*work.sides), draw.randint(*work.sides)
        Image.frombytes("RGB", (80, 60), draw.randbytes(3 * 80 * 60)).resize(size).save(path)
        grid = processor(Image.open(path)).get("image_grid_thw")
        tokens = 576 if grid is None else int(grid.prod()) // 4
        length = max(16, min(1024, round(draw.lognormvariate(5.0, 0.7))))
        ids = [
            1,
            *tokens * [IMAGE_TOKEN],
            *draw.choices(range(4, work.text["vocab_size"]), k=length),
        ]
        prompt = len(ids) - length * 3 // 5
        rows.append(
            {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "image": str(path)}
        )
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def time_hone(
    work: Workload, folder: Path, epochs: int, options: argparse.Namespace
) -> tuple[list[float], float]:
    """Returns each step's tokens a second, and the first loss."""
    keys = {
        "model": folder / "model",
        "train_file": folder / "rows.jsonl",
        "backend": work.device,
        "dtype": work.dtype,
        "lora_r": RANK,
        "per_device_train_batch_size": work.examples,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": epochs,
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
    if "image_grid_thw" in batch:
        batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).int()
    return {name: tensor.to(device) for name, tensor in batch.items()}


def time_peer(
    work: Workload, folder: Path, rows: list[Row], processor: Any, variant: str
) -> tuple[list[float], float]:
    """The same for the loop that Trainer runs, without its logging and its data loader."""
    is_half = work.dtype == "bf16"
    base: Any = AutoModelForImageTextToText.from_pretrained(
        folder / "model", dtype=torch.bfloat16 if is_half else torch.float32, device_map=work.device
    )
    targets = r"model\.language_model\..*_proj"
    saved = [
        name
        for name, _ in base.named_modules()
        if re.search(r"(projector|merger|merger_list\.\d+)$", name)
    ]
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets, modules_to_save=saved)
    model = get_peft_model(base, lora)
    if variant == "compiled":
        for name, block in base.named_modules():
            if re.search(r"\.(layers|blocks)\.\d+$", name):
                block.compile(dynamic=True)
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-5, weight_decay=0.0, fused=True)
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
    parser.add_argument("workload", choices=["gpu", "cpu"])
    parser.add_argument("--family", choices=["qwen3_vl", "llava"], default="qwen3_vl")
    parser.add_argument("--second_epoch", action="store_true", help="time that, and not the first")
    options = parser.parse_args()
    epochs = 2 if options.second_epoch else 1
    work, processor = WORKLOADS[options.family, options.workload], processor_for(options.family)

    print_head("Trainer", "Tokens/s", "Range", "First loss")
    medians = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = AutoConfig.for_model(
            options.family,
            text_config=dict(work.text),
            vision_config=dict(work.tower),
            image_token_id=IMAGE_TOKEN,
        )
        torch.manual_seed(0)
        write_weights(folder / "model", config, AutoModelForImageTextToText)
        processor.save_pretrained(folder / "model")
        rows = write_rows(folder, work, processor)
        for label in ("Hone", *work.variants):
            rates, loss = (
                time_hone(work, folder, epochs, options)
                if label == "Hone"
                else time_peer(work, folder, epochs * rows, processor, label)
            )
            timed = rates[work.warmup_steps - work.steps :]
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
    print(
        f"Hone is {lead:.2f} times as fast as the fastest peer (target: 2 on a CPU, 1.3 on a GPU)"
    )


if __name__ == "__main__":
    main()

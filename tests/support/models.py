"""Tiny models with random weights, and rows that they can learn."""

import copy
import functools
import json
import random
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, model_info
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.families import FAMILIES, WITH_TOWER

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
MODEL_FILES = (
    *TOKENIZER_FILES,
    *("special_tokens_map.json", "config.json", "generation_config.json", "model.safetensors"),
)


def make_model(folder, family="llama", dtype=torch.float32, shard_size="5GB", **changes):
    torch.manual_seed(0)
    settings = {"model_type": family} | FAMILIES[family] | changes
    kind = AutoModelForImageTextToText if family in WITH_TOWER else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(**copy.deepcopy(settings)))
    # Biases of zero, norms of one and faint attention would hide faults.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith("layer_scalar"):
                tensor -= 0.3 * torch.rand(1)
            # So would a state that is forgotten at once.
            if name.endswith("A_log"):
                tensor -= 4
            # Gemma 4 leaves the scale of its scores to these. At 1 its attention is so sharp that a
            # change in the weights' last bit takes Trainer's own run elsewhere.
            if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
                tensor *= 0.4
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def with_stray_tensor(folder, name):
    """A model that is refused by that name."""
    file = make_model(folder) / "model.safetensors"
    save_file(load_file(file) | {name: torch.zeros(1)}, file)
    return folder


def with_nan_weights(folder):
    """A model that passes its preparation, and that then fails in the trainer."""
    file = make_model(folder) / "model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(file).items()}, file)
    return folder


def edit_json(path, **changes):
    """A change to None removes the key."""
    merged = {**json.loads(path.read_text()), **changes}
    path.write_text(
        json.dumps({k: v for k, v in merged.items() if v is not None or k not in changes})
    )


def counting_rows(count, seed=0):
    """Each row counts up in its own stride; its first few tokens have no label; its last is 2."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        start, stride, length = rng.randrange(64), rng.choice([1, 2]), rng.randrange(5, 24)
        ids = [3 + (start + stride * i) % 64 for i in range(length)] + [2]
        prompt = rng.randrange(4)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


@functools.cache
def pretrained(name, files=MODEL_FILES):
    """A folder with those that it has. `snapshot_download` fails on a mirror of main alone."""
    listed = {file.rfilename for file in model_info(name).siblings}
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in files if file in listed}
    return folder


def copy_pretrained(name, folder, *files):
    shutil.copytree(
        pretrained(name, files),
        folder,
        dirs_exist_ok=True,
        ignore=lambda _, found: set(found) - set(files),
    )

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
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt")
MODEL_FILES = (
    *TOKENIZER_FILES,
    *("special_tokens_map.json", "config.json", "generation_config.json", "model.safetensors"),
)
VOCABULARY = 67

LLAMA = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    eos_token_id=2,
)
# For heads of which two pairs turn. Sequences of over 12 tokens take the long factors.
LONGROPE = dict(
    original_max_position_embeddings=12,
    rope_parameters=dict(rope_type="longrope", short_factor=[1.0, 1.5], long_factor=[2.0, 9.0]),
)
# Each has something that the others lack.
FAMILIES = {
    "llama": dict(
        LLAMA, tie_word_embeddings=True, pad_token_id=2, attention_bias=True, mlp_bias=True
    ),
    "mistral": dict(LLAMA, sliding_window=5, head_dim=16),
    "qwen2": dict(LLAMA, use_sliding_window=True, sliding_window=7, max_window_layers=1),
    "qwen3": dict(LLAMA, head_dim=16, tie_word_embeddings=True),
    "phi3": dict(LLAMA, sliding_window=6, partial_rotary_factor=0.5, pad_token_id=2),
    "olmo2": dict(LLAMA, attention_bias=True),
    "gpt2": dict(
        vocab_size=VOCABULARY,
        n_embd=32,
        n_head=4,
        n_layer=2,
        n_positions=128,
        bos_token_id=1,
        eos_token_id=2,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        scale_attn_by_inverse_layer_idx=True,
    ),
}


def make_model(folder, family="llama", dtype=torch.float32, shard_size="5GB", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family] | changes))
    model = AutoModelForCausalLM.from_config(config)
    # Biases of zero, norms of one and faint attention would hide faults.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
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

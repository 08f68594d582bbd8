"""Folders of models with real shapes and random weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
SHAPES = {
    "SmolLM2 135M": ("llama", True, 49152, 576, 1536, 30, 9, 3, 64),
    "Qwen3 0.6B": ("qwen3", True, 151936, 1024, 3072, 28, 16, 8, 128),
    "Llama 3.2 1B": ("llama", True, 128256, 2048, 8192, 16, 32, 8, 64),
    "Llama 3.1 8B": ("llama", False, 128256, 4096, 14336, 32, 32, 8, 128),
}


def config_of(shape: str) -> Any:
    family, tied, *sizes = SHAPES[shape]
    return AutoConfig.for_model(
        family,
        tie_word_embeddings=tied,
        max_position_embeddings=32768,
        **dict(zip(SIZES, sizes, strict=True)),
    )


def without_weights(config: Any, kind: Any = AutoModelForCausalLM) -> Any:
    with torch.device("meta"):
        return kind.from_config(config)


def write_weights(folder: Path, config: Any, kind: Any) -> None:
    """A file for each tensor, so that no model need fit in the host's memory."""
    config.save_pretrained(folder)
    noise = (0.02 * torch.randn(1_000_003)).bfloat16()
    places = {}
    for name, parameter in without_weights(config, kind).named_parameters():
        values = noise.repeat(parameter.numel() // len(noise) + 1)[: parameter.numel()]
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        places[name] = f"{name}.safetensors"
        save_file({name: values.view(parameter.shape) + is_scale}, folder / places[name])
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_model(folder: Path, shape: str) -> Path:
    if not folder.exists():
        write_weights(folder, config_of(shape), AutoModelForCausalLM)
    return folder

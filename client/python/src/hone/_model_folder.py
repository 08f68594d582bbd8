"""Which files make up a Hugging Face model or a PEFT adapter."""

import json
import re
from pathlib import Path

from hone._error import Error

CONFIGS = ("config.json", "adapter_config.json")
_DESCRIPTIONS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "target_vocab.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "generation_config.json",
    *CONFIGS,
    "model.safetensors.index.json",
)
_WEIGHTS_AND_FIGURES = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|(train|eval|predict)_results\.json|trainer_state\.json|generated_predictions\.txt"
)


def checked_relative(name: str) -> str:
    """Refuses a name that could lead out of its folder, on any system."""
    if re.search(r"[\\:\0]", name) or {"", ".", ".."} & set(name.split("/")):
        raise Error(f"{name!r} is not a plain relative path")
    return name


def _index(folder: Path, name: str) -> Path:
    return folder / f"{name}.index.json"


def model_files(folder: Path) -> list[str]:
    """The files that a worker reads, and no others."""
    if not any((folder / name).exists() for name in CONFIGS):
        raise Error(f"{folder} holds neither config.json nor adapter_config.json")
    forms = ("adapter_model.safetensors", "adapter_model.bin")
    if (folder / "config.json").exists():
        forms = ("model.safetensors", "pytorch_model.bin")
    present = (name for name in forms if (folder / name).exists() or _index(folder, name).exists())
    weights = [next(present, forms[0])]
    if (index := _index(folder, weights[0])).exists():
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            weights = sorted(map(checked_relative, shards))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Error(f"{index} has no weight_map from tensors to files") from None
        if index.name not in _DESCRIPTIONS:
            weights.append(index.name)
    for name in weights:
        if not (folder / name).is_file():
            raise Error(f"{folder / name} is missing; Hone reads safetensors and .bin files")
    return [name for name in _DESCRIPTIONS if (folder / name).exists()] + weights


def is_part_of_a_result(name: str) -> bool:
    """Left beside a new result, one of these could be loaded in its place."""
    return name in _DESCRIPTIONS or bool(_WEIGHTS_AND_FIGURES.fullmatch(name))

"""Which files make up a Hugging Face model or a PEFT adapter."""

import json
import re
from pathlib import Path
from typing import Any

from hone._error import Error

CONFIGS = ("config.json", "adapter_config.json")
_DESCRIPTIONS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "target_vocab.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "generation_config.json",
    *CONFIGS,
    "training_base.json",
    "head_config.json",
)
TEMPLATES = "additional_chat_templates"
_WEIGHTS_AND_FIGURES = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(train|eval|predict)_results\.json|trainer_state\.json|generated_predictions\.txt"
)


def checked_relative(name: str) -> str:
    """Refuses a name that could lead out of its folder, on any system."""
    if re.search(r"[\\:\0]", name) or {"", ".", ".."} & set(name.split("/")):
        raise Error(f"{name!r} is not a plain relative path")
    return name


def _field(file: Path, key: str) -> Any:
    try:
        return json.loads(file.read_bytes()).get(key) if file.exists() else None
    except (ValueError, AttributeError, RecursionError):
        raise Error(f"{file} is not a JSON object") from None


def _entry(folder: Path, of_adapter: bool) -> str:
    """The file or the index at which transformers begins to read the weights."""
    forms = ("adapter_model.safetensors", "adapter_model.bin")
    if not of_adapter:
        if named := _field(folder / "config.json", "transformers_weights"):
            return checked_relative(str(named))
        forms = ("model.safetensors", "pytorch_model.bin")
    names = (form + ending for form in forms for ending in ("", ".index.json"))
    return next((name for name in names if (folder / name).exists()), forms[0])


def has_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def has_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / _entry(folder, False)).exists()


def model_files(folder: Path, as_adapter: bool = False) -> list[str]:
    """The files that a worker reads, and no others."""
    if not any((folder / name).exists() for name in CONFIGS):
        raise Error(f"{folder} holds neither config.json nor adapter_config.json")
    weights = [_entry(folder, has_adapter(folder) and (as_adapter or not has_model(folder)))]
    if weights[0].endswith(".index.json"):
        try:
            shards = set(_field(folder / weights[0], "weight_map").values())
            weights += sorted(map(checked_relative, shards))
        except (TypeError, AttributeError):
            raise Error(f"{folder / weights[0]} has no weight_map from tensors to files") from None
    for name in weights:
        if not (folder / name).is_file():
            raise Error(f"{folder / name} is missing; Hone reads safetensors and .bin files")
    templates = [f"{TEMPLATES}/{file.name}" for file in sorted(folder.glob(f"{TEMPLATES}/*.jinja"))]
    return [name for name in _DESCRIPTIONS if (folder / name).exists()] + templates + weights


def is_part_of_a_result(name: str) -> bool:
    """Left beside a new result, one of these could be loaded in its place."""
    return name in (*_DESCRIPTIONS, TEMPLATES) or bool(_WEIGHTS_AND_FIGURES.fullmatch(name))

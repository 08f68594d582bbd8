"""Which files make up a Hugging Face model or a PEFT adapter."""

import json
import re
from pathlib import Path
from typing import Any

from hone._error import Error
from hone._tables import TABLES

CONFIGS = ("config.json", "adapter_config.json")
_DESCRIPTIONS = (*TABLES["text_files"], *TABLES["config_files"])
TEMPLATES: str = TABLES["templates_folder"]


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


def base_of(adapter: Path) -> tuple[str, str | None]:
    """Its name and its revision."""
    config = adapter / "adapter_config.json"
    return str(_field(config, "base_model_name_or_path") or ""), _field(config, "revision")


def model_files(folder: Path, as_adapter: bool = False, to_check: bool = False) -> list[str]:
    """The files that a worker reads, and no others. A check reads no weights of a whole model."""
    if not any((folder / name).exists() for name in CONFIGS):
        raise Error(f"{folder} holds neither config.json nor adapter_config.json")
    of_adapter = has_adapter(folder) and (as_adapter or not has_model(folder))
    weights = [_entry(folder, of_adapter)] if of_adapter or not to_check else []
    if weights and weights[0].endswith(".index.json"):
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


def is_description(path: str) -> bool:
    return path in _DESCRIPTIONS or bool(re.fullmatch(rf"{TEMPLATES}/[^/]+\.jinja", path))


def is_weights(path: str, stems: str = "model|adapter_model|pytorch_model") -> bool:
    return bool(re.fullmatch(f"({stems}){TABLES['weight_ending']}", path))


def is_part_of_a_result(path: str) -> bool:
    """Left beside a new result, one of these could be loaded in its place."""
    is_named = path == TEMPLATES or path in TABLES["figure_files"]
    return is_named or is_description(path) or is_weights(path, "model|adapter_model")

"""From a job's keys to its spec and the files on this machine that it needs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hone._data import as_paths, data_files, write_rows
from hone._error import Error, Problems
from hone._images import pack_images
from hone._model_folder import base_of, has_adapter, has_model, model_files
from hone._sources import HUB_ID, dataset, take_entries
from hone._spec import assign, by_field_name
from hone._tables import TABLES
from hone.v1.job_spec_pb2 import JobSpec

# Each data key, and the key that can turn its phase off.
_PHASES = {"train_file": "do_train", "validation_file": "do_eval", "test_file": "do_predict"}
_SPOOL = "rows.jsonl"
_IMAGES = "images.zip"
# Each may be a model, an adapter, or an adapter beside its base.
_FROZEN = ("teacher_model_name_or_path", "reward_model_name_or_path")
_MODELS = TABLES["model_keys"]
_CONNECTOR = "pretrain_mm_mlp_adapter"
_ENTRIES = ("datasets", "validation_sets")


def gather(
    keys: Mapping[str, object],
    scratch: Path,
    *,
    to_check: bool = False,
    prompts: Path | None = None,
) -> tuple[JobSpec, dict[str, Path]]:
    """Returns the files by their paths among the job's inputs. Rows become files in `scratch`.

    `prompts` is a file there whose rows may name images too.
    """
    spec, problems = JobSpec(), Problems()
    values = by_field_name(keys, problems)
    for key, value in values.items():
        with problems.under(key):
            if key in _PHASES:
                assign(spec, key, "\n".join(as_paths(value) or [_SPOOL]))
            elif key not in _ENTRIES:
                assign(spec, key, value)
    # Before any rows are drawn from an iterator, which cannot give them twice.
    problems.raise_if_any()
    _pair_adapter_with_base(spec, values)

    inputs: dict[str, Path] = {}
    for key, value in values.items():
        with problems.under(key):
            if key in _ENTRIES:
                text, files = take_entries(key, value, scratch)
                setattr(spec, key, text)
                inputs |= {} if _is_off(spec, key) else files
            elif getattr(spec, key) != "":
                files = _take_local(spec, key, value, scratch, to_check)
                inputs |= {f"{key}/{name}": path for name, path in files.items()}
    problems.raise_if_any()
    with problems.under("image_folder"):
        starts = _image_starts(inputs, scratch) | ({prompts: Path.cwd()} if prompts else {})
        if pack_images(spec, starts, scratch / _IMAGES):
            inputs[f"image_folder/{_IMAGES}"] = scratch / _IMAGES
    problems.raise_if_any()
    return spec, inputs


def _pair_adapter_with_base(spec: JobSpec, values: dict[str, object]) -> None:
    """An adapter names its base, and a model's folder may hold an adapter too."""
    name = spec.adapter_name_or_path or spec.model_name_or_path
    folder = Path(os.path.expanduser(name))
    if not name or (spec.model_name_or_path and spec.adapter_name_or_path):
        return
    is_trained = bool({"train_file", "datasets", "dataset_name"} & set(values))
    if not has_adapter(folder) or (
        spec.model_name_or_path and is_trained and not has_model(folder)
    ):
        return
    base, revision = (name, None) if has_model(folder) else base_of(folder)
    values["adapter_name_or_path"] = spec.adapter_name_or_path = name
    values["model_name_or_path"] = spec.model_name_or_path = base
    if revision:
        spec.model_revision = revision


def _is_off(spec: JobSpec, key: str) -> bool:
    switch: Any = (_PHASES | {"datasets": "do_train", "validation_sets": "do_eval"})[key]
    return spec.HasField(switch) and not getattr(spec, switch)


def _image_starts(inputs: Mapping[str, Path], scratch: Path) -> dict[Path, Path]:
    """Each data file's folder, and for rows that were given as dicts the current one."""
    return {
        file: Path.cwd() if scratch in file.parents else file.parent
        for path, file in inputs.items()
        if path.startswith((*_PHASES, *_ENTRIES, "dataset_name")) and file.name != "README.md"
    }


def _take_local(
    spec: JobSpec, key: str, value: object, scratch: Path, to_check: bool
) -> dict[str, Path]:
    """Returns the files that a key names, or puts into the spec what it stands for."""
    if key in _PHASES:
        return {} if _is_off(spec, key) else _data(value, scratch / f"{key}.jsonl")
    if key == "dataset_name":
        return dataset(spec.dataset_name, isinstance(value, os.PathLike))
    if key in (*_MODELS, "resume_from_checkpoint") and getattr(spec, key).startswith("job:"):
        return {}
    if key == _CONNECTOR and (files := _connector_file(spec)):
        return files
    if key in _MODELS:
        name, files = _model(getattr(spec, key), key, isinstance(value, os.PathLike), to_check)
        setattr(spec, key, name)
        return files
    if key == "vision_tower_aux_list":
        return _towers(spec, to_check)
    if key == "resume_from_checkpoint" and spec.resume_from_checkpoint != "false":
        return _checkpoint(spec.resume_from_checkpoint)
    if key == "chat_template":
        file = os.path.expanduser(spec.chat_template)
        if isinstance(value, os.PathLike) or os.path.isfile(file):
            spec.chat_template = _read_text(Path(file))
    if key in ("deepspeed", "fsdp_config") and not getattr(spec, key).lstrip().startswith("{"):
        setattr(spec, key, _read_text(Path(os.path.expanduser(getattr(spec, key)))))
    if key == "hub_token" and spec.hub_token == "true":
        spec.hub_token = _hub_token()
    return {}


def _data(value: object, spool: Path) -> dict[str, Path]:
    if paths := as_paths(value):
        return data_files(paths)
    write_rows(value, spool)
    return {_SPOOL: spool}


def _model(name: str, key: str, is_path: bool, to_check: bool) -> tuple[str, dict[str, Path]]:
    """Returns the name as the job is to have it, and the files."""
    if os.path.isdir(os.path.expanduser(name)):
        folder = Path(os.path.expanduser(name)).resolve()
        files = model_files(folder, key == "adapter_name_or_path", to_check)
        files += model_files(folder, True, to_check) if key in _FROZEN else []
        return str(folder), {file: folder / file for file in files}
    # An absolute path may lie under a worker's --model_root.
    if name.startswith("/") or (not is_path and HUB_ID.fullmatch(name)):
        return name, {}
    raise Error(f"{name} is {'not a folder' if is_path else 'neither a folder nor a Hub id'}")


def _towers(spec: JobSpec, to_check: bool) -> dict[str, Path]:
    inputs: dict[str, Path] = {}
    for number, typed in enumerate(spec.vision_tower_aux_list):
        spec.vision_tower_aux_list[number], files = _model(typed, "", False, to_check)
        inputs |= {f"{number}/{name}": path for name, path in files.items()}
    return inputs


def _connector_file(spec: JobSpec) -> dict[str, Path]:
    """Empty unless it is a file. A first stage in Hone leaves a whole model in place of that."""
    path = Path(os.path.expanduser(spec.pretrain_mm_mlp_adapter))
    if path.is_file():
        return {"model.safetensors" if path.suffix == ".safetensors" else "pytorch_model.bin": path}
    if path.name == "mm_projector.bin":
        spec.pretrain_mm_mlp_adapter = str(path.absolute().parent)
    return {}


def _checkpoint(name: str) -> dict[str, Path]:
    folder = Path(os.path.expanduser(name))
    if not folder.is_dir():
        raise Error(f"expected a checkpoint's folder, got '{name}'")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in files}


def _read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{file} is not UTF-8") from None


def _hub_token() -> str:
    """From where huggingface_hub keeps it."""
    setting = os.environ.get
    home = setting("HF_HOME") or f"{setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    file = Path(os.path.expanduser(setting("HF_TOKEN_PATH") or f"{home}/token"))
    token = setting("HF_TOKEN") or setting("HUGGING_FACE_HUB_TOKEN")
    token = (token or (_read_text(file) if file.exists() else "")).strip()
    if not token:
        raise Error("it is True, but there is no HF_TOKEN and no token file")
    return token

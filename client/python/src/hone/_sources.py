"""The entries of `datasets` and `validation_sets`, and the files on this machine that they name."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hone._data import as_paths, data_files, dataset_files, names_rows, write_rows
from hone._error import Error
from hone._tables import TABLES

HUB_ID = re.compile(r"(?!.*--)(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def take_entries(key: str, value: object, scratch: Path) -> tuple[str, dict[str, Path]]:
    """Returns the key's JSON, and the files by their paths among the job's inputs."""
    try:
        given = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Error(f"it is not JSON: {error}") from None
    if key == "datasets":
        given = dict(enumerate(given if isinstance(given, list | tuple) else [given]))
    if not isinstance(given, Mapping):
        raise Error(f"expected a dict of names and their rows, got {type(given).__name__}")
    entries = {}
    files: dict[str, Path] = {}
    for number, (name, one) in enumerate(given.items()):
        entry = dict(one) if isinstance(one, Mapping) else {"path": one}
        own = _take_entry(entry, scratch / f"{key}-{number}.jsonl")
        entries[name] = entry
        files |= {f"{key}.{name}/{path}": file for path, file in own.items()}
    try:
        listed = list(entries.values()) if key == "datasets" else entries
        return json.dumps(listed, allow_nan=False, default=os.fsdecode), files
    except (TypeError, ValueError) as error:
        raise Error(str(error)) from None


def _take_entry(entry: dict[str, Any], spool: Path) -> dict[str, Path]:
    path = entry.get("path")
    if path is None:
        raise Error("an entry needs a path, which may also be rows")
    if not isinstance(path, str | os.PathLike):
        write_rows(path, spool)
        entry["path"] = spool.name
        return {spool.name: spool}
    name = os.fsdecode(path)
    if name in TABLES["builders"]:
        return data_files(_files_of_builder(entry))
    return data_files([name]) if names_rows(name) else dataset(name, not isinstance(path, str))


def _files_of_builder(entry: Mapping[str, Any]) -> list[str]:
    named, folder = entry.get("data_files"), entry.get("data_dir") or ""
    if named is None and folder:
        return [os.fsdecode(folder)]
    if isinstance(named, Mapping):
        named = named.get(re.split(r"[\[+]", str(entry.get("split") or "train"))[0].strip())
    if not (paths := as_paths(named)):
        raise Error(f"the path {entry['path']} needs data_files for its split")
    return [os.path.join(folder, path) for path in paths]


def dataset(name: str, is_path: bool) -> dict[str, Path]:
    """Those of a folder, and none of a Hub id."""
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        return dataset_files(path)
    if path.is_file():
        raise Error(f"{name} is a file; give it as train_file")
    if is_path or not HUB_ID.fullmatch(name):
        raise Error(f"{name} is {'not a folder' if is_path else 'neither a folder nor a Hub id'}")
    return {}

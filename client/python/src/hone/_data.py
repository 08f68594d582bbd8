"""A job's data on this machine: files and folders as `hone submit` finds them, or rows."""

import base64
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hone._error import Error

_ROWS = re.compile(
    r"\.((jsonl?|ndjson|csv|tsv|te?xt|parquet)(\.gz)?|arrow|(jsonl?|csv|tsv|txt)\.(zst|bz2|xz))$",
    re.IGNORECASE,
)
_BESIDE_ROWS = re.compile(
    r"(^|/)(\.|__|~\$|((readme|license|requirements)\.txt|(config|dataset_(infos?|dict))\.json)$)",
    re.IGNORECASE,
)


def as_paths(value: object) -> list[str] | None:
    """None if the value is not a path or a list of them."""
    items = value if isinstance(value, list | tuple) and value else [value]
    paths = [os.fsdecode(item) for item in items if isinstance(item, str | os.PathLike)]
    return paths if len(paths) == len(items) else None


def data_files(paths: list[str]) -> dict[str, Path]:
    """In the order of reading, each under its path from the folder that holds them all."""
    files: list[Path] = []
    folders = []
    for typed in paths:
        path = Path(os.path.abspath(os.path.expanduser(typed)))
        if not path.exists():
            raise Error(f"there is no file {typed}")
        if not path.is_dir() and not path.is_file():
            raise Error(f"{typed} is not a plain file")
        files += _rows_in(path).values() if path.is_dir() else [path]
        folders.append(path if path.is_dir() else path.parent)
    root = os.path.commonpath(folders)
    named: dict[str, Path] = {}
    for file in files:
        name = file.relative_to(root).as_posix()
        if name in named:
            raise Error(f"{file} is named twice")
        named[name] = file
    return named


def dataset_files(folder: Path) -> dict[str, Path]:
    card = folder / "README.md"
    return _rows_in(folder) | ({card.name: card} if card.exists() else {})


def _rows_in(folder: Path) -> dict[str, Path]:
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    files = {n: folder / n for n in names if _ROWS.search(n) and not _BESIDE_ROWS.search(n)}
    if not files:
        raise Error(f"{folder} holds no file of JSON, CSV, TSV, Parquet or text")
    return files


def write_rows(rows: object, file: Path) -> None:
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping | bytes):
        raise Error(f"expected paths or a list of dicts, got {type(rows).__name__}")
    with file.open("wb") as stream:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise Error(f"row {number}: expected a dict, got {type(row).__name__}")
            try:
                line = json.dumps(row, ensure_ascii=False, allow_nan=False, default=_plain)
                stream.write(line.encode() + b"\n")
            except (TypeError, ValueError) as error:
                raise Error(f"row {number}: {error}") from None
        if stream.tell() == 0:
            raise Error("there are no rows")


def _plain(value: Any) -> object:
    """Lets arrays, tensors, paths, bytes, Pillow's images and any mapping into a row."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "getexif"):
        file = io.BytesIO()
        value.convert("RGB").save(file, "PNG", exif=value.getexif())
        return file.getvalue()
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold {type(value).__name__}")

"""A job's data on this machine: files and folders as `hone submit` finds them, or rows."""

import base64
import glob
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hone._error import Error
from hone._tables import TABLES

_BESIDE_ROWS = re.compile(TABLES["beside_rows"], re.IGNORECASE)
_UNREADABLE_ROWS = re.compile(TABLES["unreadable_rows"], re.IGNORECASE)


def names_rows(name: str) -> bool:
    """Whether it ends as a file of rows does."""
    return Path(name.lower().removesuffix(".gz")).suffix in TABLES["data_endings"]


def as_paths(value: object) -> list[str] | None:
    """None if the value is not a path or a list of them."""
    items = value if isinstance(value, list | tuple) and value else [value]
    paths = [os.fsdecode(item) for item in items if isinstance(item, str | os.PathLike)]
    return paths if len(paths) == len(items) else None


def data_files(paths: list[str]) -> dict[str, Path]:
    """In the order of reading, each under its path from the folder that holds them all."""
    files: list[Path] = []
    folders = []
    for typed in (match for pattern in paths for match in _matching(pattern)):
        path = Path(os.path.abspath(os.path.expanduser(typed)))
        if not path.exists():
            raise Error(f"there is no file {typed}")
        if not path.is_dir() and not path.is_file():
            raise Error(f"{typed} is not a plain file")
        if (path / TABLES["saved_splits"]).is_file():
            raise Error(
                f"{typed} holds several splits; give it as dataset_name, or name the folder of one"
            )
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


def _matching(pattern: str) -> list[str]:
    """A pattern that matches nothing stands for itself."""
    path = os.path.expanduser(pattern)
    return ([] if os.path.exists(path) else sorted(glob.glob(path))) or [pattern]


def dataset_files(folder: Path) -> dict[str, Path]:
    card = folder / TABLES["dataset_card"]
    return _rows_in(folder) | ({card.name: card} if card.exists() else {})


def _rows_in(folder: Path) -> dict[str, Path]:
    names = sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
    files = {
        name: folder / name
        for name in names
        if (names_rows(name) or _UNREADABLE_ROWS.search(name))
        and not _BESIDE_ROWS.search(name)
        and not _is_beside_saved_rows(folder / name)
    }
    if not files:
        raise Error(f"{folder} holds no file of {TABLES['data_formats']}")
    return files


def _is_beside_saved_rows(file: Path) -> bool:
    """`save_to_disk` lists its shards in a file, and leaves those of an earlier save there too."""
    state = file.with_name(TABLES["saved_state"])
    if not state.exists() or not file.with_name(TABLES["saved_info"]).exists():
        return False
    try:
        shards = json.loads(state.read_bytes()).get("_data_files")
    except (ValueError, AttributeError):
        raise Error(f"{state} is not a JSON object") from None
    return file == state or (shards is not None and {"filename": file.name} not in shards)


def _records(table: Any) -> object:
    """The rows of a table of pandas, Polars or Arrow, which iterate over their columns."""
    if hasattr(table, "notna"):
        return table.astype(object).where(table.notna(), None).to_dict("records")
    if hasattr(table, "iter_rows"):
        return table.iter_rows(named=True)
    return table.to_pylist() if hasattr(table, "to_pylist") else table


def as_json(row: Mapping[str, object]) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False, default=_plain)


def write_rows(rows: object, file: Path) -> None:
    if isinstance(rows, Mapping) and hasattr(rows, "column_names"):
        raise Error(f"these are the splits {', '.join(rows)}; give one of them")
    rows = _records(rows)
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping | bytes):
        raise Error(f"expected paths or a list of dicts, got {type(rows).__name__}")
    with file.open("wb") as stream:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise Error(f"row {number}: expected a dict, got {type(row).__name__}")
            try:
                stream.write(as_json(row).encode() + b"\n")
            except (TypeError, ValueError) as error:
                raise Error(f"row {number}: {error}") from None
        if stream.tell() == 0:
            raise Error("there are no rows")


def _plain(value: Any) -> object:
    """Lets arrays, tensors, dates, paths, bytes, Pillow's images and any mapping into a row."""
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
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON cannot hold {type(value).__name__}")

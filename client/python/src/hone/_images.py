"""The images that a job's rows name, packed so that they travel as one file."""

import contextlib
import functools
import gzip
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hone._error import Error
from hone._transfer import describe
from hone.v1.job_spec_pb2 import JobSpec

_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP", re.DOTALL)
_JSON = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_FIELDS = ("image", "images", "image_url", "url", "path")


def pack_images(spec: JobSpec, data_files: Mapping[Path, Path], archive: Path) -> bool:
    """`data_files` has the folder that each file's paths start from. Returns whether there are any.

    For rows that this client does not read, it takes all of `image_folder`.
    """
    folder = Path(os.path.expanduser(spec.image_folder)) if spec.image_folder else None
    if folder and not folder.is_dir():
        raise Error(f"{folder} is not a folder")
    read = [file for file in data_files if _JSON.search(file.name) and not spec.rename_columns]
    images: dict[str, Path] = {}
    if folder and (not read or len(read) < len(data_files)):
        images = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if _is_image(p)}
    meanings: dict[str, dict[Path, Path]] = {}
    for file in read:
        for name in _paths(file):
            path = os.path.normpath((folder or data_files[file]) / name)
            meanings.setdefault(name, {})[file] = Path(path)
    images |= {name: path for name, path in _by_entry(meanings).items() if _is_image(path)}
    if images:
        _write(archive, images)
    return bool(images)


def _by_entry(meanings: Mapping[str, Mapping[Path, Path]]) -> dict[str, Path]:
    """Where files of rows mean different things by one path, each file's hash goes before it."""
    hash_of = functools.cache(lambda file: describe(file, file.name).sha256)
    entries: dict[str, Path] = {}
    for name, by_file in meanings.items():
        is_clear = len(set(by_file.values())) == 1
        for file, path in by_file.items():
            taken = entries.setdefault(name if is_clear else f"{hash_of(file)}/{name}", path)
            if taken != path:
                raise Error(
                    f"two files have the very same rows, but one means {taken} and the other {path}"
                )
    return entries


def _is_image(path: Path) -> bool:
    """So a row from elsewhere cannot have any other file of this machine sent."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as stream:
        return bool(_SIGNATURE.match(stream.read(12)))


def _paths(file: Path) -> set[str]:
    """It passes over what is broken, which the worker will list by row."""
    paths: set[str] = set()

    def note(fields: dict[str, Any]) -> None:
        for value in (value for key, value in fields.items() if key.strip().lower() in _FIELDS):
            items = value if isinstance(value, list) else [value]
            texts = (item for item in items if isinstance(item, str))
            paths.update(t.removeprefix("file://") for t in texts if not t.startswith("data:"))

    def read(texts: Iterable[bytes]) -> None:
        for text in texts:
            with contextlib.suppress(ValueError, RecursionError):
                if b"image" in text.lower():
                    json.loads(text, object_hook=note)

    with file.open("rb") as start:
        opener: Any = gzip.open if start.read(2) == b"\x1f\x8b" else open
    with contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error), opener(file, "rb") as stream:
        read(stream)
        if ".json" in map(str.lower, file.suffixes):
            stream.seek(0)
            read([stream.read()])
    return paths


def _write(archive: Path, images: Mapping[str, Path]) -> None:
    """Without dates, so that the same images give the same bytes and are uploaded once."""
    with zipfile.ZipFile(archive, "w") as packed:
        for name, path in sorted(images.items()):
            with path.open("rb") as source, packed.open(zipfile.ZipInfo(name), "w") as target:
                shutil.copyfileobj(source, target)

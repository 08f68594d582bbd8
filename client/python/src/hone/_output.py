"""The folder that a download goes to, laid out as `hone download` does it."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from grpc import StatusCode

from hone._connection import Connection
from hone._error import Error
from hone._model_folder import CONFIGS, checked_relative, is_part_of_a_result
from hone._progress import each_file
from hone._transfer import download
from hone.v1.job_pb2 import File

# Files gather here until all are verified. A download that breaks off leaves them for the next.
_SCRATCH = ".hone"


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other downloads out. Removes it if it is new and stays empty."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / _SCRATCH).rmdir()
            if is_new:
                with suppress(OSError):
                    folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems have no locks.
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(
                    f"another download is writing to {folder}", StatusCode.ABORTED
                ) from None
        yield
    finally:
        os.close(descriptor)


def is_empty(folder: Path) -> bool:
    return all(entry.name in (_SCRATCH, "runs") for entry in folder.iterdir())


def fetch(
    connection: Connection, files: Sequence[File], folder: Path, progress: bool | None
) -> Path:
    """Returns a hidden folder inside `folder` that holds all the files."""
    names = "".join(checked_relative(file.path) + file.sha256 for file in files)
    whole = folder / _SCRATCH / f"download-{hashlib.sha256(names.encode()).hexdigest()[:16]}"
    for other in set(whole.parent.glob("download-*")) - {whole}:
        shutil.rmtree(other)
    whole.mkdir(parents=True, exist_ok=True)
    for file, report in each_file(files, "downloading", progress):
        download(connection, file, whole / file.path, report)
    return whole


def place_checkpoint(whole: Path, destination: Path) -> None:
    discarded = whole.with_name("download-replaced")
    if destination.exists():
        destination.rename(discarded)
    whole.rename(destination)
    shutil.rmtree(discarded, ignore_errors=True)


def place_result(whole: Path, folder: Path, replaces_model: bool) -> None:
    """The config leaves first and arrives last, so nothing loads from a half-moved folder."""
    if replaces_model:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name not in CONFIGS):
            if is_part_of_a_result(entry.name):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for entry in sorted(whole.iterdir(), key=lambda entry: entry.name in CONFIGS):
        entry.replace(folder / entry.name)
    whole.rmdir()

"""Progress bars and warnings."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from hone._error import as_log_entry
from hone.v1.job_pb2 import File

# Is told how many of a file's bytes have arrived.
Progress = Callable[[int], None]


def warn(text: str) -> None:
    """Logs it, on a line apart from any bar."""
    with tqdm.external_write_mode(sys.stderr):
        logging.getLogger("hone").warning(as_log_entry(text))


def bar(progress: bool | None, **settings: Any) -> "tqdm[Any]":
    """With `progress` None, it shows only on a terminal or in a notebook."""
    if progress is None:
        progress = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return tqdm(disable=not progress, **settings)


def each_file(
    files: Iterable[File], title: str, progress: bool | None
) -> Iterator[tuple[File, Progress]]:
    """Yields each file with a way to report on it, under one bar for them all."""
    files = list(files)
    total, done = sum(file.size_bytes for file in files), 0
    with bar(progress, desc=title, total=total, unit="B", unit_scale=True, leave=False) as shown:

        def report(arrived: int) -> None:
            shown.update(done + arrived - shown.n)

        for file in files:
            yield file, report
            report(file.size_bytes)
            done += file.size_bytes

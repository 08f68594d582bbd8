"""The jobs that only use a model, or only check a job: what they are asked, and what they leave."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hone._data import as_json
from hone._error import Error
from hone._job import Job
from hone.v1.job_pb2 import Generation

_SAMPLING = {field.name for field in Generation.DESCRIPTOR.fields} - {"rows", "source_job"}


def take_sampling(keys: dict[str, Any]) -> Generation:
    """Takes those out of `keys` that say how answers are chosen."""
    given = {name: keys.pop(name) for name in _SAMPLING & set(keys)}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    generation = Generation()
    for name, value in given.items():
        try:
            generation.MergeFrom(Generation(**{name: value}))
        except (TypeError, ValueError) as error:
            raise Error(f"{name}: {error}") from None
    return generation


def rows_of(prompts: object) -> list[str]:
    """Of a text, a row, a list of messages, or a list of any of those."""
    if isinstance(prompts, Sequence) and not isinstance(prompts, str | bytes):
        if not (prompts and isinstance(prompts[0], Mapping) and "role" in prompts[0]):
            return [row for prompt in prompts for row in rows_of(prompt)]
        prompts = {"messages": prompts}
    if not isinstance(prompts, str | Mapping):
        raise Error(
            f"a prompt is a text, a list of messages or a dict, not {type(prompts).__name__}"
        )
    try:
        return [
            as_json({"prompt": prompts} if isinstance(prompts, str) else prompts).encode().decode()
        ]
    except (TypeError, ValueError) as error:
        raise Error(f"a prompt cannot be sent: {error}") from None


def see_through(job: Job, progress: bool | None) -> Job:
    """Nobody is left to take what it makes if this is interrupted."""
    try:
        return job.wait(progress=progress)
    except KeyboardInterrupt:
        with suppress(Error):
            job.cancel()
        raise


def read_lines(job: Job, name: str) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="hone-") as scratch:
        text = (job.download(scratch, progress=False) / name).read_bytes()
    return (
        list(map(json.loads, text.splitlines())) if name.endswith(".jsonl") else [json.loads(text)]
    )

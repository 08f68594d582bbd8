"""A user's rewards, computed in this process for the answers that a job sends."""

import asyncio
import inspect
import json
import math
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from hone._error import Error
from hone.v1.job_pb2 import Job, Rollouts, Scores

RewardFunction = Callable[..., Any]
RewardFunctions = RewardFunction | Sequence[RewardFunction]
# Makes a column of scores for each of a job's rewards, or raises an Error that names the row.
Scorer = Callable[[Rollouts, Job], list[Scores.Column]]


def as_functions(given: object) -> list[RewardFunction]:
    functions = (
        list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    )
    if not functions or not all(map(callable, functions)):
        raise Error("expected functions; a reward model goes in reward_model_name_or_path")
    return functions  # type: ignore[return-value]


def name_of(function: Any) -> str:
    """As in the job's metrics."""
    named = getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__))


def make_scorer(functions: object, command: object) -> Scorer | None:
    if functions is not None and command is not None:
        raise Error("give reward_command or reward_funcs, not both")
    if command is not None:
        return lambda rollouts, job: [_run(str(command), rollouts, job.spec.reward_timeout_seconds)]
    if functions is None:
        return None
    listed = as_functions(functions)
    return lambda rollouts, job: [_call(function, rollouts, job) for function in listed]


def _rows(rollouts: Rollouts) -> list[dict[str, Any]]:
    """One for each answer. As in TRL, a chat gets a list of messages."""
    rows = []
    for group in rollouts.groups:
        for answer in group.answers:
            row = json.loads(group.row)
            message = [{"role": "assistant", "content": answer.text}]
            completion = message if isinstance(row["prompt"], list) else answer.text
            rows.append(row | {"completion": completion, "completion_ids": list(answer.token_ids)})
    return rows


def _places(rollouts: Rollouts) -> list[str]:
    return [group.place for group in rollouts.groups for _ in group.answers]


def _describe_rows(rollouts: Rollouts) -> str:
    named, more = rollouts.groups[:4], len(rollouts.groups) - 4
    return "; ".join(group.place for group in named) + (f" and {more} more" if more > 0 else "")


def _number(value: Any, source: str, place: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise Error(f"{source} {value!r:.80} for an answer to {place}, and that is not a finite number")


def _check_count(count: int, rollouts: Rollouts, start: str, fault: bool = False) -> None:
    places = _places(rollouts)
    if count == len(places) and not fault:
        return
    rows = f"they are to {_describe_rows(rollouts)}"
    if count < len(places):
        rows = f"the first without a score is to {places[count]}"
    raise Error(f"{start} for {len(places)} answers; {rows}")


def _call(function: RewardFunction, rollouts: Rollouts, job: Job) -> Scores.Column:
    rows, name = _rows(rollouts), name_of(function)
    columns = {
        key: [row.get(key) for row in rows]
        for key in dict.fromkeys(key for row in rows for key in row)
    }
    columns["prompts"], columns["completions"] = columns.pop("prompt"), columns.pop("completion")
    state = SimpleNamespace(global_step=rollouts.step, max_steps=job.summary.total_steps)
    try:
        result = function(**columns, trainer_state=state)
        if inspect.iscoroutine(result):
            # A notebook's own thread already runs a loop.
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(asyncio.run, result).result()
        values = list(result)
    except Exception as error:
        raise Error(
            f"{name} raised {error!r} on the answers to {_describe_rows(rollouts)}"
        ) from error
    _check_count(len(values), rollouts, f"{name} gave {len(values)} rewards")
    return Scores.Column(
        values=[
            0 if value is None else _number(value, f"{name} gave", place)
            for value, place in zip(values, _places(rollouts), strict=True)
        ],
        abstentions=[number for number, value in enumerate(values) if value is None],
    )


def _run(command: str, rollouts: Rollouts, seconds: float) -> Scores.Column:
    lines = "".join(json.dumps(row) + "\n" for row in _rows(rollouts))
    # What it has printed before it hangs or crashes tells the row. It gets no token of Hone's.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HONE_")}
    with subprocess.Popen(
        command,
        shell=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=variables | {"PYTHONUNBUFFERED": "1"},
        start_new_session=True,
    ) as process:
        try:
            output = process.communicate(lines.encode(), seconds)[0]
            fault = f"exited with status {process.returncode}" if process.returncode else ""
        except subprocess.TimeoutExpired as late:
            output, fault = (
                late.output or b"",
                f"took more than {seconds:g} s (reward_timeout_seconds)",
            )
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
    printed = [line for line in output.decode(errors="replace").splitlines() if line.strip()]
    values = [
        _number(line, "reward_command printed", place)
        for line, place in zip(printed, _places(rollouts), strict=False)
    ]
    start = f"reward_command {f'{fault}, after' if fault else 'printed'} {len(printed)} lines"
    _check_count(len(printed), rollouts, start, bool(fault))
    return Scores.Column(values=values)

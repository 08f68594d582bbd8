"""A job for each combination of some settings, and which did best."""

import itertools
import json
import math
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from grpc import StatusCode

from hone._connection import Connection
from hone._error import Error
from hone._job import Job
from hone._progress import bar
from hone._spec import field_name
from hone._submission import Submission, warn_of_local_keys
from hone._tables import TABLES
from hone.v1 import job_pb2
from hone.v1.job_service_pb2 import WatchJobResponse

_ENDED = ("SUCCEEDED", "FAILED", "CANCELLED")


@dataclass(eq=False)
class _Run:
    job: Job
    settings: dict[str, object]
    # Lower is better; by the share of the steps at which each was measured.
    costs: dict[float, float] = field(default_factory=dict)
    sequence: int = 0

    @property
    def metric(self) -> str:
        return self.job.info.summary.best_metric or "loss"

    def cost(self, value: float) -> float:
        if math.isnan(value):
            return math.inf
        return -value if self.metric != "loss" and self.job.info.spec.greater_is_better else value

    def add(self, news: WatchJobResponse) -> None:
        self.job._pass_on(news)
        for event in news.events:
            self.sequence, measured = event.sequence, event.evaluation
            if measured.step > 0 and self.metric in measured.metrics:
                share = measured.step / news.job.summary.total_steps
                self.costs[share] = self.cost(measured.metrics[self.metric])

    def best_until(self, share: float) -> float:
        return min(cost for at, cost in self.costs.items() if at <= share)

    def has_fallen_behind(self, runs: Sequence["_Run"]) -> bool:
        """The median rule, as `hone sweep` has it."""
        share = max(self.costs, default=0)
        others = [
            run.best_until(share)
            for run in runs
            if run is not self and run.costs and min(run.costs) <= share <= max(run.costs)
        ]
        is_under_way = 0.25 <= share < 1 and self.job.state == "RUNNING"
        return (
            is_under_way and len(others) > 1 and self.best_until(share) > statistics.median(others)
        )

    def rank(self) -> tuple[bool, float]:
        return self.job.state != "SUCCEEDED", self.cost(
            self.job.info.metrics.get(self.metric, math.nan)
        )


class Sweep:
    """The runs of `Client.sweep`, which have all ended."""

    def __init__(self, runs: Iterable[_Run]) -> None:
        self._runs = sorted(runs, key=_Run.rank)

    def __repr__(self) -> str:
        return f"<hone.Sweep {self.jobs}>"

    @property
    def jobs(self) -> list[Job]:
        """The best first, and those that did not succeed last."""
        return [run.job for run in self._runs]

    @property
    def best(self) -> Job:
        """Raises ABORTED if none has succeeded."""
        first = self.jobs[0]
        if first.state != "SUCCEEDED":
            raise Error(f"no run has succeeded: {first.info.state_reason}", StatusCode.ABORTED)
        return first

    def records(self) -> list[dict[str, object]]:
        """Each run's settings and last figures, in that order, as `pandas.DataFrame` takes them."""
        return [
            {"id": run.job.id, **run.settings, "state": run.job.state, "step": run.job.info.step}
            | dict(sorted(run.job.info.metrics.items()))
            for run in self._runs
        ]


def _combinations(over: Mapping[str, Iterable[object]]) -> list[dict[str, object]]:
    axes: dict[str, list[object]] = {}
    for key, values in over.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        if field_name(key) in (*axes, "hub_token") or not (
            listed := list(values) if is_list else []
        ):
            raise Error(
                f"over: {key} must be given once, with a list of values, and not be hub_token"
            )
        axes[field_name(key)] = listed
    if not axes or math.prod(map(len, axes.values())) > TABLES["most_runs"]:
        raise Error(f"a sweep needs a key to vary, and may have {TABLES['most_runs']} runs")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _plan(
    grid: list[dict[str, object]], keys: Mapping[str, object], scratch: Path
) -> list[Submission]:
    common = {
        key: list(one) if isinstance(one, Iterator) else one
        for key, one in keys.items()
        if field_name(key) not in grid[0]
    }
    submissions = []
    for number, settings in enumerate(grid):
        texts = {
            key: one
            if isinstance(one, str)
            else json.dumps(one, default=str, separators=(",", ":"))
            for key, one in settings.items()
        }
        name = "-".join(
            [
                str(keys.get("run_name") or "sweep"),
                *(f"{key}={text:.100}" for key, text in texts.items()),
            ]
        )
        (scratch / str(number)).mkdir()
        submissions.append(
            Submission.of(
                job_pb2.Job(), common | {"run_name": name} | settings, scratch / str(number)
            )
        )
    return submissions


def _submit(
    connection: Connection, submissions: list[Submission], stop_behind: bool, progress: bool | None
) -> list[Job]:
    """The others find the first one's tokens in its worker's cache. A refusal cancels them all."""
    jobs: list[Job] = []
    try:
        for submission in submissions:
            jobs.append(job := submission.send(connection, progress))
            if stop_behind and job.info.spec.eval_strategy == "no":
                raise Error("stop_behind needs evaluations: give a validation_file and eval_steps")
            while len(jobs) == 1 and job.refresh().state == "PREPARING":
                time.sleep(0.1)
            if job.state == "FAILED" and job.info.attempt == 0:
                raise Error(f"job {job.id} was refused: {job.info.state_reason}")
    except Error:
        for job in jobs:
            with suppress(Error):
                job.cancel()
        raise
    return jobs


def _catch_up(run: _Run, runs: list[_Run], stop_behind: bool) -> None:
    """A run whose rewards are computed here can only be followed alone, and to its end."""
    job = run.job
    for news in job._follow(run.sequence) if job._scorer else job._watch(run.sequence, False):
        run.add(news)
        if stop_behind and run.has_fallen_behind(runs):
            # It may have just ended by itself.
            with suppress(Error):
                job.cancel()


def run_sweep(
    connection: Connection,
    over: Mapping[str, Iterable[object]],
    keys: Mapping[str, object],
    stop_behind: bool,
    scratch: Path,
    progress: bool | None,
) -> Sweep:
    grid = _combinations(over)
    submissions = _plan(grid, keys, scratch)
    warn_of_local_keys(submissions[0].job.spec)
    destination = submissions[0].find_destination()
    runs = list(map(_Run, _submit(connection, submissions, stop_behind, progress), grid))
    live = list(runs)
    with bar(progress, desc="sweep", unit="run", total=len(runs)) as shown:
        while live:
            time.sleep(0.1 + 0.01 * len(live))
            for run in list(live):
                try:
                    _catch_up(run, runs, stop_behind)
                except Error as error:
                    if error.code != StatusCode.UNAVAILABLE:
                        raise
                    continue
                if run.job.state in _ENDED:
                    run.job._trackers.add(WatchJobResponse(job=run.job.info), is_last=True)
                    live.remove(run)
                    shown.update()
    sweep = Sweep(runs)
    if destination:
        sweep.best._push_files(sweep.best._result(), destination)
    return sweep

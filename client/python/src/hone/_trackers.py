"""Sends a job's settings and figures to MLflow and to Weights & Biases, by their own packages."""

import importlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hone._figures import figures_of
from hone._progress import warn
from hone.v1.job_pb2 import Event, Job
from hone.v1.job_service_pb2 import WatchJobResponse

_ENDS = {Job.SUCCEEDED: "FINISHED", Job.FAILED: "FAILED", Job.CANCELLED: "KILLED"}


class _Tracker(Protocol):
    def add(self, events: Sequence[Event]) -> None: ...

    def finish(self, job: Job) -> None: ...


def _title(job: Job) -> str:
    return job.spec.run_name or f"job {job.name.removeprefix('jobs/')}"


def _settings(job: Job) -> dict[str, Any]:
    """Those that are set or have a default. A reward command may hold a secret."""
    given = {field.name for field, _ in job.spec.ListFields()}
    values = {
        field.name: getattr(job.spec, field.name)
        for field in job.spec.DESCRIPTOR.fields
        if (field.name in given or field.has_default_value) and field.name != "reward_command"
    }
    return {
        key: one if isinstance(one, str | int | float) else list(one) for key, one in values.items()
    }


class _Mlflow:
    """It keeps the run's tags as the command line does, so either goes on with the other's run."""

    def __init__(self, job: Job) -> None:
        self._entities = importlib.import_module("mlflow.entities")
        self._client = client = importlib.import_module("mlflow").MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or "0"
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        start = job.create_time.ToMilliseconds()
        identity = f"{job.name} of {start}"
        runs = client.search_runs([experiment], f"tags.`hone.job` = '{identity}'")
        tags = json.loads(os.environ.get("MLFLOW_TAGS") or "{}") | {"hone.job": identity}
        run = runs[0] if runs else client.create_run(experiment, start, tags, _title(job))
        self._run = run.info.run_id
        self._sequence = int(run.data.tags.get("hone.sequence", 0))
        texts = {
            key: one if isinstance(one, str) else json.dumps(one, separators=(",", ":"))
            for key, one in _settings(job).items()
            if key not in run.data.params
        }
        params = [self._entities.Param(key, text[:250]) for key, text in texts.items()]
        client.log_batch(self._run, params=params)

    def add(self, events: Sequence[Event]) -> None:
        metrics = [
            self._entities.Metric(name, value, event.create_time.ToMilliseconds(), figures["step"])
            for event in events
            if event.sequence > self._sequence and (figures := figures_of(event))
            for name, value in figures.items()
            if name != "step" and (name != "epoch" or event.HasField("metrics"))
        ]
        if metrics:
            reached = self._entities.RunTag("hone.sequence", str(events[-1].sequence))
            self._client.log_batch(self._run, metrics=metrics, tags=[reached])

    def finish(self, job: Job) -> None:
        self._client.set_terminated(self._run, _ENDS[job.state], job.end_time.ToMilliseconds())


class _Wandb:
    """Under the names that Trainer gives them there."""

    def __init__(self, job: Job) -> None:
        self._run = importlib.import_module("wandb").init(
            project=os.environ.get("WANDB_PROJECT") or "hone",
            name=_title(job),
            config=_settings(job),
            reinit="create_new",
        )
        self._run.define_metric("train/global_step")
        self._run.define_metric("*", step_metric="train/global_step", step_sync=True)

    def add(self, events: Sequence[Event]) -> None:
        for figures in filter(None, map(figures_of, events)):
            step = figures.pop("step")
            self._run.log(
                {self._tag(name): value for name, value in figures.items()}
                | {"train/global_step": step}
            )

    @staticmethod
    def _tag(name: str) -> str:
        is_measured = name.startswith(("eval_", "predict_"))
        return name.replace("_", "/", 1) if is_measured else f"train/{name}"

    def finish(self, job: Job) -> None:
        self._run.finish(exit_code=int(job.state != Job.SUCCEEDED))


_KINDS: dict[str, Callable[[Job], _Tracker]] = {"mlflow": _Mlflow, "wandb": _Wandb}


class Trackers:
    """Those that a job's `report_to` names. Each gets an event once. One that fails is dropped
    with a warning, as that is no reason to stop following the job.
    """

    def __init__(self) -> None:
        self._open: dict[str, _Tracker] = {}
        self._done: set[str] = set()
        self._sequence = 0

    def add(self, news: WatchJobResponse, is_last: bool = False) -> None:
        events = [event for event in news.events if event.sequence > self._sequence]
        self._sequence = events[-1].sequence if events else self._sequence
        for name in sorted(set(news.job.spec.report_to) & set(_KINDS) - self._done):
            try:
                if name not in self._open:
                    self._open[name] = _KINDS[name](news.job)
                self._open[name].add(events)
                if is_last:
                    self._done.add(name)
                    self._open[name].finish(news.job)
            except Exception as error:
                self._done.add(name)
                warn(f"the figures do not reach {name}: {error}")

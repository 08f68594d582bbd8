"""One job on a server."""

import math
import os
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from grpc import StatusCode

from hone import _output, _scoring
from hone._connection import Connection
from hone._error import Error, as_log_entry, file_errors
from hone._figures import figures_of
from hone._progress import bar, warn
from hone._push import Destination, holds_weights, is_published
from hone._rewards import RewardFunctions, Scorer, as_functions, make_scorer
from hone._trackers import Trackers
from hone.v1 import job_pb2
from hone.v1 import job_service_pb2 as api
from hone.v1.job_pb2 import Checkpoint, Event, File

_FINAL = ("SUCCEEDED", "FAILED", "CANCELLED")


class Job:
    """A job, from `Client.submit`, `Client.job` or `Client.jobs`.

    `info` is the API's Job message as the last call saw it; `refresh` fetches it again.

    If it was given `reward_funcs` or a `reward_command`, `wait` and `events` compute those.
    """

    def __init__(
        self,
        connection: Connection,
        info: job_pb2.Job,
        scorer: Scorer | None = None,
        destination: Destination | None = None,
    ) -> None:
        self._connection = connection
        self._scorer = scorer
        self._destination = destination
        self._trackers = Trackers()
        self.info = info

    def __repr__(self) -> str:
        return f"<hone.Job {self.id} {self.state}>"

    @property
    def id(self) -> str:
        """As the command line shows and takes it."""
        return self.info.name.removeprefix("jobs/")

    @property
    def reference(self) -> str:
        """`job:ID`, which stands for the result where a key names a model, as the Job does."""
        return f"job:{self.id}"

    @property
    def state(self) -> str:
        """The state in `info`, such as `RUNNING`; its number if it is newer than this package."""
        state = self.info.state
        return job_pb2.Job.State.Name(state) if state in job_pb2.Job.State.values() else str(state)

    def refresh(self) -> "Job":
        return self._update("GetJob", api.GetJobRequest(name=self.info.name))

    def cancel(self) -> "Job":
        """Ends the job, and keeps its checkpoints."""
        return self._update("CancelJob", api.CancelJobRequest(name=self.info.name))

    def pause(self) -> "Job":
        """Sets the job aside. One that is training stays RUNNING until it has saved."""
        return self._update("PauseJob", api.PauseJobRequest(name=self.info.name))

    def resume(self) -> "Job":
        """Queues a paused, failed or cancelled job again, from its last checkpoint."""
        return self._update("ResumeJob", api.ResumeJobRequest(name=self.info.name))

    def share(self, *users: str, undo: bool = False) -> "Job":
        """Lets those users read the job and use its result, or with `undo` no longer."""
        request = api.ShareJobRequest(name=self.info.name)
        (request.remove_readers if undo else request.add_readers).extend(users)
        return self._update("ShareJob", request)

    def delete(self) -> None:
        """Deletes a job that is paused or has ended, with its log and its files."""
        self.refresh()
        request = api.DeleteJobRequest(name=self.info.name, allow_missing=True)
        self._connection.call("JobService/DeleteJob", request, Empty)

    def events(self, *, after: int = 0, follow: bool = True) -> Iterator[Event]:
        """Yields each event whose `sequence` is above `after`, once and in order.

        It waits out broken connections and restarts of the server, and ends when the job has.
        Without `follow`, it ends at the log's present end.
        """
        for news in self._follow(after) if follow else self._watch(after, False):
            yield from news.events

    def history(self) -> list[Event]:
        """The log so far, without the figures of steps that were done again later."""
        kept, back_to = [], math.inf
        for event in reversed(list(self.events(follow=False))):
            if event.HasField("resumed"):
                back_to = min(back_to, event.resumed.step)
            if back_to == math.inf or not _is_superseded(event, back_to):
                kept.append(event)
        return kept[::-1]

    def records(self) -> list[dict[str, float]]:
        """The figures of that history, a dict for each step, as `pandas.DataFrame` takes them.

        A result that is another model than the last step's has its figures in `info.metrics`.
        """
        by_step: dict[float, dict[str, float]] = {}
        for figures in filter(None, map(figures_of, self.history())):
            by_step[figures["step"]] = figures | by_step.get(figures["step"], {})
        return list(by_step.values())

    def wait(self, *, timeout: float | None = None, progress: bool | None = None) -> "Job":
        """Returns when the job has succeeded. It logs its warnings on the way, reports to the
        trackers in its `report_to`, and pushes the result if it was submitted with `push_to_hub`.

        Raises ABORTED with the job's reason if it failed, CANCELLED if it was cancelled, and
        DEADLINE_EXCEEDED after `timeout` seconds, which leaves the job as it is.
        """
        with bar(progress, desc=f"job {self.id}", unit="step", initial=self.info.step) as shown:
            for news in self._follow(0, math.inf if timeout is None else timeout):
                self._pass_on(news)
                for event in news.events:
                    if event.HasField("metrics"):
                        shown.set_postfix(loss=event.metrics.loss, refresh=False)
                shown.total = self.info.summary.total_steps or None
                shown.update(self.info.step - shown.n)
                obstacle = f" ({self.info.obstacle})" if self.info.obstacle else ""
                title = f"job {self.id} {self.state.lower()}{obstacle}"
                if not shown.disable and shown.desc != title:
                    shown.set_description_str(as_log_entry(title))
        self._trackers.add(api.WatchJobResponse(job=self.info), is_last=True)
        if self.state == "CANCELLED":
            raise Error(f"job {self.id} was cancelled", StatusCode.CANCELLED)
        if self.state != "SUCCEEDED":
            raise Error(f"job {self.id} failed: {self.info.state_reason}", StatusCode.ABORTED)
        if self._destination:
            self._push_files(self.info.result, self._destination)
            self._destination = None
        return self

    def _pass_on(self, news: api.WatchJobResponse) -> None:
        self._trackers.add(news)
        for event in news.events:
            if event.message.level == Event.Message.WARNING:
                warn(f"job {self.id}: {event.message.text}")

    def push(
        self,
        hub_model_id: str,
        *,
        step: int | None = None,
        hub_private_repo: bool = True,
        hub_revision: str = "main",
        hub_token: str | None = None,
    ) -> str:
        """Uploads the result or a checkpoint to the Hub, and returns the model's URL."""
        files = self._result() if step is None else self._checkpoint(step).files
        if not any(holds_weights(file.path) for file in files):
            raise Error(f"job {self.id} has no model to push")
        return self._push_files(
            files, Destination(hub_model_id, hub_private_repo, hub_revision, hub_token)
        )

    def _push_files(self, files: Sequence[File], destination: Destination) -> str:
        wanted = [file for file in files if is_published(file.path)]
        with file_errors(), tempfile.TemporaryDirectory(prefix="hone-") as scratch:
            return destination.receive(_output.fetch(self._connection, wanted, Path(scratch), None))

    def score(
        self,
        reward_funcs: RewardFunctions | None = None,
        *,
        reward_command: str | None = None,
        timeout: float | None = None,
        progress: bool | None = None,
    ) -> "Job":
        """As `wait`, and computes the job's rewards meanwhile, in place of any other scorer."""
        scorer = make_scorer(reward_funcs, reward_command)
        wanted = len(self.info.spec.reward_funcs) or int(self.info.spec.HasField("reward_command"))
        given = int(scorer is not None) if reward_funcs is None else len(as_functions(reward_funcs))
        if given != wanted or scorer is None:
            raise Error(
                f"job {self.id} takes {wanted} rewards from a scorer, and {given} are given"
            )
        self._scorer = scorer
        return self.wait(timeout=timeout, progress=progress)

    def checkpoints(self) -> list[Checkpoint]:
        """Those that the job still has, oldest first."""
        request = api.ListCheckpointsRequest(parent=self.info.name)
        pages = self._connection.pages(
            "JobService/ListCheckpoints", request, api.ListCheckpointsResponse
        )
        return [checkpoint for page in pages for checkpoint in page.checkpoints]

    def download(
        self,
        folder: str | os.PathLike[str],
        *,
        step: int | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
    ) -> Path:
        """Writes the result into `folder`, or a checkpoint into `folder/checkpoint-STEP`.

        Returns the folder to load. No file appears until all are verified, and a download that
        broke off goes on from where it stopped. `overwrite` replaces an earlier result or
        checkpoint, and leaves other files.
        """
        root = Path(os.path.expanduser(folder))
        with file_errors(), _output.held(root):
            if step is None:
                return self._download_result(root, overwrite, progress)
            return self._download_checkpoint(root, step, overwrite, progress)

    def _result(self) -> Sequence[File]:
        if self.refresh().state != "SUCCEEDED":
            raise Error(
                f"job {self.id} has no result, as it is {self.state}; `step` fetches a checkpoint",
                StatusCode.FAILED_PRECONDITION,
            )
        return self.info.result

    def _checkpoint(self, step: int) -> Checkpoint:
        request = api.GetCheckpointRequest(name=f"{self.info.name}/checkpoints/{step}")
        return self._connection.call("JobService/GetCheckpoint", request, Checkpoint)

    def _download_result(self, root: Path, overwrite: bool, progress: bool | None) -> Path:
        files = self._result()
        if not overwrite and not _output.is_empty(root):
            raise _taken(f"{root} is not empty")
        whole = _output.fetch(self._connection, files, root, progress)
        is_model = self.info.summary.train_examples > 0 or self.info.conversion.format == "merged"
        _output.place_result(whole, root, replaces_model=is_model)
        return root

    def _download_checkpoint(
        self, root: Path, step: int, overwrite: bool, progress: bool | None
    ) -> Path:
        checkpoint = self._checkpoint(step)
        destination = root / f"checkpoint-{checkpoint.step}"
        if not overwrite and destination.exists():
            raise _taken(f"{destination} exists")
        whole = _output.fetch(self._connection, checkpoint.files, root, progress)
        _output.place_checkpoint(whole, destination)
        return destination

    def _update(self, method: str, request: Message) -> "Job":
        self.info = self._connection.call(f"JobService/{method}", request, job_pb2.Job)
        return self

    def _follow(self, after: int, seconds: float = math.inf) -> Iterator[api.WatchJobResponse]:
        if self._scorer is None:
            yield from self._watch(after, True, seconds)
            return
        deadline = time.monotonic() + seconds
        with closing(_scoring.serve(self._connection, self.info, self._scorer)) as turns:
            for _ in turns:
                try:
                    for news in self._watch(after, False):
                        after = news.events[-1].sequence if news.events else after
                        yield news
                except Error as error:
                    # The scorer waits for a server that is away, and a later turn has the news.
                    if error.code != StatusCode.UNAVAILABLE:
                        raise
                if time.monotonic() >= deadline and self.state not in _FINAL:
                    raise self._timed_out(seconds)
        yield from self._watch(after, True)

    def _timed_out(self, seconds: float) -> Error:
        message = f"job {self.id} was last seen {self.state}, after {seconds:g} s"
        return Error(message, StatusCode.DEADLINE_EXCEEDED)

    def _watch(
        self, after: int, follow: bool, seconds: float = math.inf
    ) -> Generator[api.WatchJobResponse, None, None]:
        request = api.WatchJobRequest(
            name=self.info.name, after_sequence=after, stop_at_end=not follow
        )
        deadline = time.monotonic() + seconds
        patience = self._connection.new_patience(math.inf if follow else self._connection.patience)
        while True:
            # Even with no time left, a job that has ended is seen to have.
            left = max(deadline - time.monotonic(), 0.5)
            stream = self._connection.receive(
                "JobService/WatchJob", request, api.WatchJobResponse, left
            )
            try:
                with closing(stream):
                    for news in stream:
                        patience.renew()
                        if news.events:
                            request.after_sequence = news.events[-1].sequence
                        self.info = news.job
                        yield news
                return
            except Error as error:
                if error.code == StatusCode.UNAVAILABLE and time.monotonic() >= deadline:
                    raise self._timed_out(seconds) from None
                patience.bear(error)


def _taken(what: str) -> Error:
    return Error(
        f"{what}: choose another folder, or pass overwrite=True", StatusCode.ALREADY_EXISTS
    )


def _is_superseded(event: Event, back_to: float) -> bool:
    """Whether the event no longer counts, once training has gone back to that step."""
    if event.HasField("metrics"):
        return event.metrics.step > back_to
    if event.HasField("checkpoint"):
        return event.checkpoint.step > back_to
    if event.HasField("evaluation"):
        return event.evaluation.step > back_to or back_to == 0 or event.evaluation.of_result
    if event.HasField("message"):
        return event.message.step > back_to
    return event.HasField("completion") or event.HasField("comparison")

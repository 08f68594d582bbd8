"""The way in to one service."""

import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import Any

from grpc import StatusCode

from hone import _uses
from hone._connection import Connection
from hone._credentials import read_credentials
from hone._error import Error, file_errors
from hone._job import Job
from hone._submission import Submission, warn_of_local_keys
from hone._sweep import Sweep, run_sweep
from hone.v1 import access_service_pb2 as access
from hone.v1 import job_pb2
from hone.v1 import job_service_pb2 as api
from hone.v1.access_service_pb2 import Token, User
from hone.v1.job_pb2 import Event, Worker


class Client:
    """Calls to one service. It is safe to share between threads.

    `server`, `credentials` (a folder) and `token` default to HONE_SERVER, HONE_CREDENTIALS and
    HONE_TOKEN. `server` may name several, with commas. A call is repeated for `patience` seconds
    while they are away.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        credentials: str | os.PathLike[str] | None = None,
        token: str | None = None,
        patience: float = 3,
    ) -> None:
        address = server or os.environ.get("HONE_SERVER") or "127.0.0.1:7373"
        folder = credentials or os.environ.get("HONE_CREDENTIALS")
        shown = read_credentials(folder, token or os.environ.get("HONE_TOKEN"))
        self._connection = Connection(address, shown, patience)

    def __repr__(self) -> str:
        return f"<hone.Client {self._connection.address}>"

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends this client's calls. Its jobs go on."""
        self._connection.close()

    def submit(
        self, *, request_id: str | None = None, progress: bool | None = None, **keys: object
    ) -> Job:
        """Uploads those of a job's files that the server lacks, and queues it.

        `keys` are the job keys. A data key takes a path, or an iterable of rows as dicts. A repeat
        with the same `request_id` returns the first call's job. `reward_funcs` and a
        `reward_command` run here, while the job's `wait` or `events` does.
        """
        with self._scratch() as scratch:
            submission = Submission.of(job_pb2.Job(), keys, scratch)
            warn_of_local_keys(submission.job.spec)
            return submission.send(
                self._connection, progress, request_id, submission.find_destination()
            )

    def sweep(
        self,
        over: Mapping[str, Iterable[object]],
        *,
        stop_behind: bool = False,
        progress: bool | None = None,
        **keys: object,
    ) -> Sweep:
        """Submits a job for each combination of the values in `over`, and waits for them all.

        `stop_behind` cancels a run whose evaluations are worse than the median of the others'.
        """
        with self._scratch() as scratch:
            return run_sweep(self._connection, over, keys, stop_behind, scratch, progress)

    def check(self, *, show: int = 0, max_device_memory: int = 0, **keys: object) -> dict[str, Any]:
        """Has a worker check a job's keys and rows, and returns what `hone check --json` prints.

        If the rows would be refused, the Error has that as its `findings`.
        """
        asked = job_pb2.Check(show=show, device_memory_bytes=max_device_memory)
        job = self._run(job_pb2.Job(kind=job_pb2.Job.CHECK, check=asked), keys, progress=False)
        findings: dict[str, Any] = _uses.read_lines(job, "findings.json")[0]
        job.delete()
        if "refusal" in findings:
            raise Error(findings["refusal"], findings=findings)
        return findings

    def generate(self, prompts: object, **keys: Any) -> list[Event.Completion]:
        """Has a model answer a text, a list of messages, a row, or a list of any of those.

        `keys` name the model, and are otherwise the flags of `hone generate`.
        """
        generation = _uses.take_sampling(keys)
        generation.rows.extend(_uses.rows_of(prompts))
        job = self._run(job_pb2.Job(kind=job_pb2.Job.GENERATE, generation=generation), keys, False)
        answers = [event.completion for event in job.history() if event.HasField("completion")]
        return sorted(answers, key=lambda answer: (answer.row, answer.index))

    def predict(
        self, rows: object, *, progress: bool | None = None, **keys: Any
    ) -> list[dict[str, Any]]:
        """The answer, the class or the score of every row, in order, as `hone predict` writes them.

        `rows` is anything that `train_file` takes.
        """
        asked = job_pb2.Job(kind=job_pb2.Job.GENERATE, generation=_uses.take_sampling(keys))
        return _uses.read_lines(
            self._run(asked, keys | {"test_file": rows}, progress), "predictions.jsonl"
        )

    def export(
        self,
        output: str | os.PathLike[str] | None = None,
        *,
        format: str,
        type: str = "",
        overwrite: bool = False,
        progress: bool | None = None,
        **keys: object,
    ) -> Job:
        """Writes a model as `hone export` does, to a folder or for GGUF to a file.

        Without `output` it stays on the server, as the result of the job that is returned.
        """
        path = Path(os.path.expanduser(output)) if output else None
        is_file = format.startswith("gguf")
        if path and path.exists() and not overwrite and (is_file or any(path.iterdir())):
            raise Error(
                f"{path} exists: choose another, or pass overwrite=True", StatusCode.ALREADY_EXISTS
            )
        conversion = job_pb2.Conversion(format=format, type=type)
        job = self._run(job_pb2.Job(kind=job_pb2.Job.EXPORT, conversion=conversion), keys, progress)
        if path and not is_file:
            job.download(path, overwrite=overwrite, progress=progress)
        if path and is_file:
            with file_errors():
                whole = job.download(
                    path.with_name(f".{path.name}.hone"), overwrite=True, progress=progress
                )
                (whole / "model.gguf").replace(path)
                shutil.rmtree(whole)
        return job

    def job(self, id: int | str) -> Job:
        """The job named `12` or `jobs/12`, or the one with that `run_name`."""
        name = f"jobs/{str(id).removeprefix('jobs/').removeprefix('job:')}"
        return Job(self._connection, job_pb2.Job(name=name)).refresh()

    def jobs(
        self,
        *,
        state: str | Iterable[str] = (),
        kind: str | None = None,
        owner: str = "",
        search: str = "",
    ) -> Iterator[Job]:
        """Yields the jobs that the caller may see, newest first, fetching a page at a time.

        The filters are those of `hone jobs`.
        """
        states = [
            _member(job_pb2.Job.State, "state", name)
            for name in ([state] if isinstance(state, str) else state)
        ]
        request = api.ListJobsRequest(states=states, owner=owner, search=search)
        if kind:
            request.kind = _member(job_pb2.Job.Kind, "kind", kind)
        for page in self._connection.pages("JobService/ListJobs", request, api.ListJobsResponse):
            yield from (Job(self._connection, info) for info in page.jobs)

    def workers(self) -> list[Worker]:
        """Those that are connected."""
        pages = self._connection.pages(
            "JobService/ListWorkers", api.ListWorkersRequest(), api.ListWorkersResponse
        )
        return [worker for page in pages for worker in page.workers]

    def drain(self, worker: str, *, undo: bool = False) -> Worker:
        """Lets a worker finish its jobs, and gives it no more."""
        request = api.DrainWorkerRequest(
            name=f"workers/{worker.removeprefix('workers/')}", undo=undo
        )
        return self._connection.call("JobService/DrainWorker", request, Worker)

    def tokens(self) -> list[Token]:
        pages = self._connection.pages(
            "AccessService/ListTokens", access.ListTokensRequest(), access.ListTokensResponse
        )
        return [token for page in pages for token in page.tokens]

    def create_token(
        self, user: str, *, role: str = "user", max_priority: int = 0
    ) -> tuple[Token, str]:
        """Returns the token and its secret, which the server does not get and cannot show again."""
        secret = f"hone_{secrets.token_hex(32)}"
        request = access.CreateTokenRequest(
            token=Token(
                user=user, role=_member(Token.Role, "role", role), max_priority=max_priority
            ),
            secret_sha256=hashlib.sha256(secret.encode()).hexdigest(),
        )
        return self._connection.call("AccessService/CreateToken", request, Token), secret

    def revoke_token(self, token: int | str) -> Token:
        """Ends the token with that id or name at once."""
        request = access.RevokeTokenRequest(name=f"tokens/{str(token).removeprefix('tokens/')}")
        return self._connection.call("AccessService/RevokeToken", request, Token)

    def users(self, *, since: date | str = "", until: date | str = "") -> list[User]:
        """Each with the device-hours of those days, which are in UTC and both count."""
        request = access.ListUsersRequest(first_day=str(since), last_day=str(until))
        pages = self._connection.pages("AccessService/ListUsers", request, access.ListUsersResponse)
        return [user for page in pages for user in page.users]

    def limit_user(self, user: str, *, max_devices: int | None) -> User:
        """Caps the devices that their jobs hold at once. None lifts the cap."""
        name = f"users/{user.removeprefix('users/')}"
        request = access.LimitUserRequest(name=name, max_devices=max_devices)
        return self._connection.call("AccessService/LimitUser", request, User)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        # Finds out that there is no server before rows are drawn or a model is hashed.
        self._connection.call("AccessService/GetCaller", access.GetCallerRequest(), Token)
        with file_errors(), tempfile.TemporaryDirectory(prefix="hone-") as scratch:
            yield Path(scratch)

    def _run(self, job: job_pb2.Job, keys: Mapping[str, object], progress: bool | None) -> Job:
        with self._scratch() as scratch:
            submission = Submission.of(job, keys, scratch)
            # A check computes no reward, and has no figures for a tracker.
            submission.scorer = None
            del submission.job.spec.report_to[:]
            queued = submission.send(self._connection, progress)
        return _uses.see_through(queued, progress)


def _member(enum: Any, key: str, name: str) -> Any:
    names = [one for one, number in enum.items() if number != 0]
    if name.upper() not in names:
        raise Error(f"{key}: {name!r} is not one of {', '.join(names).lower()}")
    return enum.Value(name.upper())

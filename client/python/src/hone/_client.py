"""The way in to one server."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from hone._connection import Connection
from hone._credentials import read_credentials
from hone._error import file_errors
from hone._inputs import gather
from hone._job import Job
from hone._progress import each_file, warn
from hone._rewards import make_scorer
from hone._transfer import describe, upload
from hone.v1 import job_pb2
from hone.v1 import job_service_pb2 as api
from hone.v1.access_service_pb2 import GetCallerRequest, Token
from hone.v1.job_spec_pb2 import JobSpec


class Client:
    """Calls to one server. It is safe to share between threads.

    `server`, `credentials` (a folder) and `token` default to HONE_SERVER, HONE_CREDENTIALS and
    HONE_TOKEN. A call is repeated for `patience` seconds while the server is away.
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
        # Finds out that there is no server before rows are drawn or a model is hashed.
        self._connection.call("AccessService/GetCaller", GetCallerRequest(), Token)
        with file_errors(), tempfile.TemporaryDirectory(prefix="hone-") as scratch:
            spec, inputs = gather(keys, Path(scratch))
            _warn_of_local_keys(spec)
            files = [describe(local, path) for path, local in inputs.items()]
            for file, report in each_file(files, "uploading", progress):
                upload(self._connection, inputs[file.path], file, report)
        request = api.SubmitJobRequest(
            job=job_pb2.Job(spec=spec, inputs=files), request_id=request_id or uuid.uuid4().hex
        )
        info = self._connection.call("JobService/SubmitJob", request, job_pb2.Job)
        return Job(
            self._connection,
            info,
            make_scorer(keys.get("reward_funcs"), spec.reward_command or None),
        )

    def job(self, id: int | str) -> Job:
        """The job named `12` or `jobs/12`."""
        name = f"jobs/{str(id).removeprefix('jobs/')}"
        return Job(self._connection, job_pb2.Job(name=name)).refresh()

    def jobs(self) -> Iterator[Job]:
        """Yields the jobs that the caller may see, newest first, fetching a page at a time."""
        request = api.ListJobsRequest()
        while True:
            page = self._connection.call("JobService/ListJobs", request, api.ListJobsResponse)
            yield from (Job(self._connection, info) for info in page.jobs)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _warn_of_local_keys(spec: JobSpec) -> None:
    """The server takes these keys without a word, as the command line acts on them."""
    for key in ("output_dir", "overwrite_output_dir", "logging_dir"):
        if getattr(spec, key):
            warn(f"{key} has no effect: Job.download says where the result goes")
    if {"tensorboard", "all"} & set(spec.report_to):
        warn("report_to: `hone download` writes event files, but Job.download does not")

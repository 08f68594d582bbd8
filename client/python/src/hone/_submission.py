"""From a job's keys to a job on the server."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hone._connection import Connection
from hone._inputs import gather
from hone._job import Job
from hone._progress import each_file, warn
from hone._push import Destination
from hone._rewards import Scorer, make_scorer
from hone._transfer import describe, upload
from hone.v1 import job_pb2
from hone.v1.job_service_pb2 import SubmitJobRequest
from hone.v1.job_spec_pb2 import JobSpec


@dataclass
class Submission:
    """A job with its files found. Those that were made for it lie in its scratch folder."""

    job: job_pb2.Job
    inputs: dict[str, Path]
    scorer: Scorer | None

    @classmethod
    def of(cls, job: job_pb2.Job, keys: Mapping[str, object], scratch: Path) -> "Submission":
        prompts = scratch / "prompts.jsonl" if job.generation.rows else None
        if prompts:
            prompts.write_text("\n".join(job.generation.rows), "utf-8")
        spec, inputs = gather(keys, scratch, to_check=job.kind == job.CHECK, prompts=prompts)
        job.spec.CopyFrom(spec)
        return cls(job, inputs, make_scorer(keys.get("reward_funcs"), spec.reward_command or None))

    def find_destination(self) -> Destination | None:
        """Before training, as a token may not do."""
        spec = self.job.spec
        name = spec.hub_model_id or Path(spec.output_dir).name
        if not spec.push_to_hub or not name:
            return None
        token = None if spec.hub_token in ("", "false") else spec.hub_token
        return Destination(name, spec.hub_private_repo, spec.hub_revision, token)

    def send(
        self,
        connection: Connection,
        progress: bool | None,
        request_id: str | None = None,
        destination: Destination | None = None,
    ) -> Job:
        self.job.inputs.extend(describe(local, path) for path, local in self.inputs.items())
        for file, report in each_file(self.job.inputs, "uploading", progress):
            upload(connection, self.inputs[file.path], file, report)
        request = SubmitJobRequest(job=self.job, request_id=request_id or uuid.uuid4().hex)
        info = connection.call("JobService/SubmitJob", request, job_pb2.Job)
        return Job(connection, info, self.scorer, destination)


def warn_of_local_keys(spec: JobSpec) -> None:
    """The server takes these keys without a word, as the command line acts on them."""
    for key in ("output_dir", "overwrite_output_dir", "logging_dir"):
        if getattr(spec, key):
            warn(f"{key} has no effect: Job.download says where the result goes")
    if {"tensorboard", "all"} & set(spec.report_to):
        warn("report_to: `hone download` writes event files, but Job.download does not")

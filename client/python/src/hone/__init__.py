"""A client for Hone, a self-hosted service that fine-tunes language models."""

from hone._client import Client
from hone._error import Error
from hone._job import Job
from hone._push import push
from hone._sweep import Sweep
from hone.v1.job_pb2 import Checkpoint, Event

__all__ = ["Checkpoint", "Client", "Error", "Event", "Job", "Sweep", "push"]

"""Being a job's scorer."""

import math
from collections.abc import Generator
from contextlib import closing

from google.protobuf.empty_pb2 import Empty
from grpc import StatusCode

from hone._connection import Connection
from hone._error import Error
from hone._rewards import Scorer
from hone.v1 import job_service_pb2 as api
from hone.v1.job_pb2 import Job, Rollouts, Scores


def serve(connection: Connection, job: Job, scorer: Scorer) -> Generator[None, None, None]:
    """Scores the job's answers until it ends, across restarts of the server.

    It yields after each batch, and twice a second without any, so that the caller's thread can both
    run the user's code and follow the log.
    """
    request = api.WatchRolloutsRequest(name=job.name)
    patience = connection.new_patience(math.inf)
    while True:
        stream = connection.receive("JobService/WatchRollouts", request, api.WatchRolloutsResponse)
        try:
            with closing(stream):
                for news in stream:
                    patience.renew()
                    if news.HasField("rollouts"):
                        _answer(connection, job, scorer, news.rollouts)
                    yield
            return
        except Error as error:
            patience.bear(error)
            yield


def _answer(connection: Connection, job: Job, scorer: Scorer, rollouts: Rollouts) -> None:
    reply = api.SubmitScoresRequest(name=job.name, scores=Scores(rollouts_id=rollouts.id))
    try:
        reply.scores.columns.extend(scorer(rollouts, job))
    except Error as error:
        reply.failure = str(error).encode(errors="replace").decode()
        connection.call("JobService/SubmitScores", reply, Empty)
        raise Error(f"the scorer failed: {error}", StatusCode.ABORTED) from error.__cause__
    connection.call("JobService/SubmitScores", reply, Empty)

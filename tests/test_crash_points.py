"""The server is killed before and after each sync and each rename of a job's whole life."""

import itertools
import shutil

import grpc
import pytest

from support.api import Api, describe
from support.disk import PRELOAD, what_a_power_cut_leaves
from support.programs import Cluster, audit


class Life:
    """A client and a worker, who make a call again if they get no reply."""

    def __init__(self):
        self.done = 0
        self.log = []

    def steps(self):
        def claim(device):
            self.lease = self.call.claim(device, request_id=f"claim {device}").lease

        def upload(content):
            self.file = self.call.upload("file", content, self.lease.id)

        def save(step):
            events = [
                {"metrics": {"step": step}},
                {"checkpoint": {"step": step, "files": [self.file]}},
            ]
            self.call("ReportProgress", lease=self.lease, first_index=2 * step - 2, events=events)

        def finish():
            self.call("FinishLease", lease=self.lease, files=[self.file])

        return [
            lambda: self.call.submit(b"rows", "the job", save_total_limit=1),
            *(lambda: claim(None), lambda: upload(b"tokens"), finish, lambda: claim("cpu")),
            *(
                lambda: upload(b"first"),
                lambda: save(1),
                lambda: upload(b"second"),
                lambda: save(2),
            ),
            *(lambda: upload(b"result"), finish),
        ]

    def live(self, cluster):
        """Returns whether it got to the end."""
        self.call = Api(cluster)
        try:
            if self.log:
                # What was acknowledged before the crash is still there.
                assert self.call.log("jobs/1")[: len(self.log)] == self.log
            for step in self.steps()[self.done :]:
                step()
                self.done += 1
                self.log = self.call.log("jobs/1")
        except grpc.RpcError as error:
            assert error.code().name == "UNAVAILABLE", error
            return False
        return True

    def check_ending(self):
        assert [job.name for job in self.call("ListJobs").jobs] == ["jobs/1"]
        log = self.call.log("jobs/1")
        kinds = ["state_change"] * 3 + ["metrics", "checkpoint"] * 2 + ["state_change"]
        assert [event.WhichOneof("detail") for event in log] == kinds
        job = self.call("GetJob", name="jobs/1")
        assert (job.state, job.attempt) == (job.SUCCEEDED, 1)
        assert [
            kept.step for kept in self.call("ListCheckpoints", parent="jobs/1").checkpoints
        ] == [2]
        for content in (b"rows", b"second", b"result"):
            assert self.call.read(describe("", content)["sha256"]) == content


# What a power cut leaves changes only with a sync, so it needs only the points before each.
@pytest.mark.parametrize(
    ("power_cut", "stride"), [(False, 1), (True, 2)], ids=["kill", "power cut"]
)
def test_what_was_acknowledged_survives_and_every_call_can_be_repeated(tmp_path, power_cut, stride):
    for point in itertools.count(1, stride):
        folder, synced = tmp_path / f"{point}", tmp_path / f"synced-{point}"
        folder.mkdir()
        synced.mkdir()
        life = Life()
        cluster = Cluster(
            folder, env=PRELOAD | {"FAULT_KILL_AT": str(point), "FAULT_SYNCED": str(synced)}
        )
        try:
            finished = cluster.server.poll() is None and life.live(cluster)
            cluster.kill_server()
            if power_cut:
                what_a_power_cut_leaves(synced, folder.stat().st_ino, synced / "left")
                shutil.rmtree(cluster.data_dir)
                cluster.data_dir = synced / "left" / "server"
            cluster.address = cluster.metrics_address = "127.0.0.1:0"
            cluster.start_server()
            audit(cluster.data_dir)
            assert life.live(cluster)
            life.check_ending()
        finally:
            cluster.close()
        if finished:
            break
    assert point > 2 * len(life.steps()), "the faults were not injected"

"""The gRPC API, as any client sees it."""

import hashlib

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.api import Api, code_of
from support.programs import refusal


@pytest.fixture
def call(cluster):
    return Api(cluster)


def test_health(call):
    answer = health_pb2_grpc.HealthStub(call.channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING


def test_an_upload_goes_on_from_where_it_stopped(call):
    content = bytes(range(256)) * 10_000
    blob = dict(name="blobs/" + hashlib.sha256(content).hexdigest())
    sized = dict(blob, size_bytes=len(content))
    assert not call("WriteBlob", [{"data": content[:1000]}], **sized).complete
    assert code_of(lambda: list(call("ReadBlob", **blob))) == "NOT_FOUND"
    assert call("GetBlob", **blob).received_bytes == 1000

    rest = [
        {"offset": at, "data": content[at : at + 2**20]} for at in range(1000, len(content), 2**20)
    ]
    assert call("WriteBlob", rest, **sized).complete
    assert b"".join(chunk.data for chunk in call("ReadBlob", **blob, offset=7)) == content[7:]


def test_submissions_are_checked_repeatable_and_listed_in_pages(call):
    job = {
        "spec": {"model_name_or_path": "a/b", "train_file": "x"},
        "inputs": [call.upload("train_file/x", b"{}")],
    }
    names = [call("SubmitJob", job=job, request_id=f"request {i % 5}").name for i in range(7)]
    assert names[5:] == names[:2]
    assert code_of(lambda: call("SubmitJob", job={"spec": job["spec"]})) == "INVALID_ARGUMENT"

    pages, token = [], ""
    while not pages or token:
        page = call("ListJobs", page_size=2, page_token=token)
        pages.append([listed.name for listed in page.jobs])
        token = page.next_page_token
    assert pages == [[names[4], names[3]], [names[2], names[1]], [names[0]]]
    assert code_of(lambda: call("ListJobs", page_token="?")) == "INVALID_ARGUMENT"
    assert code_of(lambda: call("GetJob", name="jobs/99")) == "NOT_FOUND"


def test_the_log_can_be_read_from_any_cursor(cluster, call, job):
    cluster.start_worker()
    name = "jobs/" + cluster.submit(**job | {"max_steps": 600})

    def events(after):
        return [
            event
            for news in call("WatchJob", name=name, after_sequence=after)
            for event in news.events
        ]

    live = events(0)
    assert [event.sequence for event in live] == list(range(1, len(live) + 1))
    assert [event.metrics.step for event in live if event.HasField("metrics")] == list(
        range(1, 601)
    )
    for cursor in (0, 1, 300, len(live)):
        assert events(cursor) == live[cursor:]


def test_a_worker_reads_models_in_place_only_under_its_root(tmp_path, cluster, call, job):
    root = tmp_path / "models"
    root.mkdir()
    (root / "outside").symlink_to(job["model"])
    cluster.start_worker(model_root=root)
    rows = call.upload("train_file/x", job["train_file"].read_bytes())

    def submit(model):
        return call(
            "SubmitJob",
            job={"spec": {"model_name_or_path": str(model), "train_file": "x"}, "inputs": [rows]},
        )

    assert "--model_root" in submit(job["model"]).obstacle
    assert "not under this worker's --model_root" in refusal(
        "wait", submit(root / "outside").name, server=cluster.address
    )

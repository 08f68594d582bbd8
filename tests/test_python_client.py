"""The Python package in client/python, against real servers and workers."""

import itertools
import json
import os
import pickle
import random
import re
import select
import shutil
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
import torch
from tqdm import tqdm

import hone
from hone.v1 import blob_service_pb2, job_pb2
from support.api import Api, describe
from support.models import counting_rows, make_model
from support.programs import ENDLESS, ROOT, eventually

MIB = 2**20


@pytest.fixture(scope="module")
def client(service):
    with hone.Client(service.address, credentials=service.credentials("admin")) as client:
        yield client


@pytest.fixture(scope="module")
def trained(client, job):
    return client.submit(**job, save_steps=4, logging_steps=1).wait()


@pytest.fixture
def idle(cluster):
    """A client of an open server with no worker, so that its jobs stay as they were submitted."""
    with hone.Client(cluster.address) as client:
        yield client


@contextmanager
def raises(code, pattern):
    with pytest.raises(hone.Error, match=pattern) as caught:
        yield
    assert caught.value.code.name == code


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def restart(cluster):
    cluster.kill_server()
    cluster.start_server()


# Submitting.


def test_keys_and_files_make_the_same_job_as_on_the_command_line(cluster, idle, job, tmp_path):
    model = make_model(tmp_path / "sharded", shard_size="20KB")
    known = re.findall(r'"(\w+\.[\w.]+)"', (ROOT / "common/formats/model_folder.cpp").read_text())
    left_out = {"adapter_config.json", *(file.name for file in model.iterdir())}
    for name in {*known, "pytorch_model.bin", "README.md"} - left_out:
        (model / name).write_text(name)
    (tmp_path / "template.jinja").write_text("{{ messages }} é\r\n")
    keys = dict(
        model_repo=model,
        data_path=job["train_file"],
        validation_file="unused.jsonl",
        do_eval=False,
        test_file=str(job["train_file"]),
        chat_template=tmp_path / "template.jinja",
        max_seq_length=64,
        seed=2**53 + 1,
        max_steps=1e3,
        logging_steps=1,
        learning_rate="2e-4",
        gradient_checkpointing=True,
        resume_from_checkpoint=False,
        lora_r=4,
        lora_alpha=None,
        lora_target_modules="q_proj, v_proj",
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr": 1e-6},
    )
    theirs = idle.job(cluster.submit(**keys)).info
    ours = idle.submit(**keys | {"lora_target_modules": ["q_proj", "v_proj"]}).refresh().info
    assert ours.spec == theirs.spec
    assert sorted(map(str, ours.inputs)) == sorted(map(str, theirs.inputs))
    assert sum(file.path.endswith(".safetensors") for file in ours.inputs) > 1


def test_lists_folders_and_data_sets_are_found_as_on_the_command_line(cluster, idle, job, tmp_path):
    folder = tmp_path / "set"
    source = (ROOT / "common/formats/data_format.cpp").read_text()
    for name in (
        *(f"each/rows{ending}" for ending in re.findall(r'"(\.\w+)"', source)),
        "each/rows.arrow",
        "b.csv",
        "a/train.JSONL.gz",
        "a-b.txt",
        "c.csv.zst",
        ".x/c.json",
        "README.md",
        "config.json",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    paths = [folder / "b.csv", folder / "a"]
    for keys, flag in (
        (dict(train_file=folder), {}),
        (dict(dataset_name=folder), {}),
        (dict(train_file=paths), dict(train_file="\n".join(map(str, paths)))),
    ):
        theirs = idle.job(cluster.submit(model=job["model"], **keys | flag)).info
        ours = idle.submit(model=job["model"], logging_steps=1, **keys).refresh().info
        assert ours.spec == theirs.spec
        assert list(ours.inputs) == list(theirs.inputs)


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        (dict(lerning_rate=1, seed="x"), "did you mean learning_rate.*\nseed: expected a number"),
        (dict(model_name_or_path="a/b"), "the same key as model"),
        (dict(max_steps=1.5), "max_steps: expected a whole number"),
        (dict(max_steps=2**70), "max_steps: .*range"),
        (dict(lora_r=True), "lora_r: expected a number"),
        (dict(bf16="maybe"), "bf16: expected True or False"),
        (dict(run_name={"a": 1}), "run_name: expected a string"),
        (dict(worker_labels=[1]), "worker_labels: expected a list of strings"),
        (dict(chat_template_kwargs={"a": object()}), "chat_template_kwargs: .*JSON"),
        (dict(train_file="none.jsonl", model="a b"), "model.*nor a Hub id\ntrain_file: .*no file"),
        (dict(model=Path("owner/model")), "is not a folder"),
        (dict(model=ROOT / "docs"), "neither config.json"),
        (dict(resume_from_checkpoint=True), "expected a checkpoint's folder"),
        (dict(train_file=[]), "there are no rows"),
        (dict(train_file={"text": ["a"]}), "expected paths or a list of dicts"),
        (dict(train_file=[{"text": "a"}, "b"]), "row 2: expected a dict"),
        (dict(train_file=[{"text": {"a"}}]), "row 1: JSON cannot hold set"),
        (dict(learning_rate=-1, dtype="fp7"), "(?s)dtype.*learning_rate must be at least"),
    ],
)
def test_a_mistake_is_named_and_queues_nothing(client, job, keys, pattern):
    before = [each.id for each in client.jobs()]
    with raises("INVALID_ARGUMENT", pattern):
        client.submit(**job | keys)
    assert [each.id for each in client.jobs()] == before


def test_the_hub_token_can_be_this_machines(cluster, idle, job, tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    with raises("INVALID_ARGUMENT", "no HF_TOKEN"):
        idle.submit(**job, hub_token=True)
    (tmp_path / "token").write_text("hf_made_up\n")
    idle.submit(**job, hub_token=True)
    assert Api(cluster).claim().hub_token == "hf_made_up"


def test_a_request_id_queues_once_and_jobs_are_listed_beyond_a_page(cluster, idle, job):
    assert idle.submit(**job, request_id="a").id == idle.submit(**job, request_id="a").id == "1"
    with raises("ALREADY_EXISTS", "request"):
        idle.submit(**job, seed=1, request_id="a")
    api = Api(cluster)
    for _ in range(101):
        api.submit()
    assert [int(each.id) for each in idle.jobs()] == list(range(102, 0, -1))


def test_rows_in_memory_train_as_their_file_does(client, job, trained, caplog, capsys):
    rows = ({key: torch.tensor(ids) for key, ids in row.items()} for row in counting_rows(22))
    keys = dict(train_file=rows, logging_steps=1, output_dir="out", report_to="neptune")
    other = client.submit(**job | keys).wait(progress=True)

    def losses(job):
        return [event.metrics.loss for event in job.history() if event.HasField("metrics")]

    assert losses(other) == losses(trained) and len(losses(other)) == 8
    assert re.search(r"succeeded.*8/8.*loss=", capsys.readouterr().err)
    assert "output_dir has no effect" in caplog.text and "no effect for neptune" in caplog.text


def test_a_downloaded_checkpoint_is_resumed(client, job, trained, tmp_path):
    assert [checkpoint.step for checkpoint in trained.checkpoints()] == [4, 8]
    checkpoint = trained.download(tmp_path, step=4)
    assert checkpoint == tmp_path / "checkpoint-4"
    with raises("ALREADY_EXISTS", "checkpoint-4 exists"):
        trained.download(tmp_path, step=4)
    (checkpoint / "stray").touch()
    assert "stray" not in contents(trained.download(tmp_path, step=4, overwrite=True))
    with raises("NOT_FOUND", r"\[4, 8\]"):
        trained.download(tmp_path, step=5)
    assert os.listdir(tmp_path) == ["checkpoint-4"]

    resumed = client.submit(**job, resume_from_checkpoint=checkpoint, logging_steps=1).wait()
    assert [e.metrics.step for e in resumed.events() if e.HasField("metrics")] == [5, 6, 7, 8]
    weights = [
        [file.sha256 for file in each.info.result if file.path == "model.safetensors"]
        for each in (resumed, trained.refresh())
    ]
    assert weights[0] == weights[1] != []


def test_an_adapter_replaces_a_result_only_if_told_and_is_continued(
    service, client, job, trained, tmp_path
):
    service.hone("download", trained.id, output_dir=tmp_path / "theirs")
    folder = trained.download(tmp_path / "ours")
    assert contents(folder) == contents(tmp_path / "theirs")

    adapter = client.submit(**job, lora_r=2).wait()
    with raises("ALREADY_EXISTS", "not empty.*overwrite=True"):
        adapter.download(folder)
    assert contents(folder) == contents(tmp_path / "theirs")
    (folder / "notes.txt").touch()
    adapter.download(folder, overwrite=True)
    assert set(contents(folder)) == {"notes.txt", *(file.path for file in adapter.info.result)}

    continued = client.submit(**job, adapter_name_or_path=folder).wait()
    config = continued.download(tmp_path / "continued") / "adapter_config.json"
    assert json.loads(config.read_text())["r"] == 2


# Following and steering.


def test_wait_raises_the_reason_of_a_failure(client, job, tmp_path):
    failed = client.submit(**job | {"train_file": [{"input_ids": [3, 4]}, {"nothing": 1}]})
    with pytest.raises(hone.Error) as caught:
        failed.wait()
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.code == grpc.StatusCode.ABORTED
    assert "line 2" in failed.info.state_reason and failed.info.state_reason in str(error)
    with raises("FAILED_PRECONDITION", "no result, as it is FAILED"):
        failed.download(tmp_path / "result")
    assert os.listdir(tmp_path) == []


def test_pause_resume_cancel_and_delete(client, job):
    endless = client.submit(**job | ENDLESS)
    next(event for event in endless.events() if event.HasField("metrics"))
    with raises("DEADLINE_EXCEEDED", "RUNNING"):
        endless.wait(timeout=0)
    with raises("FAILED_PRECONDITION", "RUNNING"):
        endless.delete()
    endless.pause()
    eventually(lambda: endless.refresh().state == "PAUSED")
    assert endless.resume().state in ("QUEUED", "RUNNING")
    assert endless.cancel().state == "CANCELLED"
    with raises("CANCELLED", "was cancelled"):
        endless.wait()
    endless.delete()
    with raises("NOT_FOUND", endless.id):
        client.job(endless.id)


def test_events_cross_restarts_with_no_gap_or_repeat(cluster, idle, job):
    api, watched = Api(cluster), idle.submit(**job)
    lease, events, seen = api.start_attempt(), watched.events(), []
    for step in (1, 2, 3):
        report = dict(lease=lease, first_index=step - 1, events=[{"metrics": {"step": step}}])
        Api(cluster)("ReportProgress", **report)
        while not seen or seen[-1].metrics.step != step:
            seen.append(next(events))
        restart(cluster)
    api = Api(cluster)
    api("FinishLease", lease=lease, interruption={"cause": "WORKER_STOPPED"})
    lease = api.claim("cpu").lease
    api("ReportProgress", lease=lease, events=[{"metrics": {"step": 1}}])
    api.finish(lease)
    seen += events

    assert [event.sequence for event in seen] == list(range(1, len(api.log("jobs/1")) + 1))
    assert watched.state == "SUCCEEDED"
    assert list(watched.events(after=3)) == seen[3:]
    assert [e.metrics.step for e in seen if e.HasField("metrics")] == [1, 2, 3, 1]
    assert [e.metrics.step for e in watched.history() if e.HasField("metrics")] == [1]


def test_closing_the_client_ends_a_wait(idle, job):
    waiting = idle.submit(**job)
    events = waiting.events()
    next(events)
    idle.close()
    with raises("CANCELLED", "closed"):
        list(events)
    with raises("CANCELLED", "closed"):
        waiting.refresh()


# Transfers.


@pytest.mark.one_folder
def test_transfers_go_on_where_they_broke_off_in_flat_memory(cluster, idle, tmp_path, monkeypatch):
    content = random.Random(0).randbytes(32 * MIB)
    (tmp_path / "rows").write_bytes(content)
    file, positions, faults = describe("big", content), [], []

    # A hidden bar is told each position in the file.
    def update(_, position):
        positions.append(position)
        if faults and position >= faults[0][0] * MIB:
            faults.pop(0)[1]()
            positions.clear()

    def restart_during_upload():
        name = f"blobs/{file['sha256']}"
        eventually(lambda: Api(cluster)("GetBlob", name=name).received_bytes >= 4 * MIB)
        restart(cluster)

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(tqdm, "update", update)
    tracemalloc.start()
    try:
        faults.append((8, restart_during_upload))
        job = idle.submit(model="owner/model", train_file=tmp_path / "rows", progress=False)
        assert not faults and min(positions) > 4 * MIB

        api = Api(cluster)
        api("FinishLease", lease=api.start_attempt(), files=[file])
        faults += [(2, lambda: restart(cluster)), (24, interrupt)]
        with pytest.raises(KeyboardInterrupt):
            job.download(tmp_path / "result", progress=False)
        assert os.listdir(tmp_path / "result") == [".hone"]
        positions.clear()
        job.download(tmp_path / "result", progress=False)
        assert min(positions) > 24 * MIB
        assert tracemalloc.get_traced_memory()[1] < 12 * MIB
    finally:
        tracemalloc.stop()
    assert contents(tmp_path / "result") == {"big": content}


def test_a_file_that_changes_during_its_upload_is_refused(idle, tmp_path, monkeypatch):
    rows = tmp_path / "rows"
    rows.write_bytes(b"a" * 2 * MIB)
    monkeypatch.setattr(tqdm, "update", lambda *_: rows.write_bytes(b"b" * 2 * MIB))
    with raises("DATA_LOSS", "rows changed while it was being uploaded"):
        idle.submit(model="owner/model", train_file=rows)


@pytest.mark.one_folder
def test_a_blob_that_was_damaged_on_the_server_is_not_delivered(cluster, idle, job, tmp_path):
    api, finished = Api(cluster), idle.submit(**job)
    api.finish(api.start_attempt(), b"weights")
    blob = cluster.data_dir / "blobs" / describe("made", b"weights")["sha256"]
    blob.write_bytes(b"weighty")
    with raises("DATA_LOSS", "made: "):
        finished.download(tmp_path / "result")
    assert set(os.listdir(tmp_path / "result")) <= {".hone"}
    # For the audit.
    blob.write_bytes(b"weights")


@contextmanager
def faulty_job(files, read):
    """A finished job on a stand-in server, which says what a real one never would."""
    info = job_pb2.Job(name="jobs/1", state="SUCCEEDED", result=files).SerializeToString()

    def read_blob(request, _):
        offset = blob_service_pb2.ReadBlobRequest.FromString(request).offset
        return (blob_service_pb2.ReadBlobResponse(data=d).SerializeToString() for d in read(offset))

    services = {
        "hone.v1.JobService": {"GetJob": grpc.unary_unary_rpc_method_handler(lambda *_: info)},
        "hone.v1.BlobService": {"ReadBlob": grpc.unary_stream_rpc_method_handler(read_blob)},
    }
    handlers = [grpc.method_handlers_generic_handler(*each) for each in services.items()]
    server = grpc.server(ThreadPoolExecutor(4), handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with hone.Client(f"127.0.0.1:{port}") as client:
            yield client.job(1)
    finally:
        server.stop(0).wait()


@pytest.mark.parametrize("name", ["../../../x", "{tmp}/x", "a/../../../../x", "..\\x", "C:x", ""])
def test_no_name_leads_out_of_the_folder(tmp_path, name):
    files = [describe(name.format(tmp=tmp_path), b"x")]
    with faulty_job(files, lambda _: [b"x"]) as job, raises("INVALID_ARGUMENT", "relative path"):
        job.download(tmp_path / "result")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("chunks", [[b"good"], [b"be"], itertools.repeat(b"more")])
def test_wrong_bytes_leave_the_folder_as_it_was(tmp_path, chunks):
    (tmp_path / "a").write_bytes(b"old")
    replies = iter([[b"good"], chunks, chunks])
    files = [describe("a", b"good"), describe("b", b"best")]
    with faulty_job(files, lambda _: next(replies)) as job, raises("DATA_LOSS", "b: .*hash"):
        job.download(tmp_path, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == [".hone", "a"]
    assert (tmp_path / "a").read_bytes() == b"old"


def test_a_damaged_part_is_fetched_again_and_a_second_download_is_kept_out(tmp_path):
    offsets = []

    def read(offset):
        offsets.append(offset)
        if len(offsets) == 1:
            yield b"XX"
            raise RuntimeError("broken")
        with raises("ABORTED", "another download is writing"):
            job.download(tmp_path)
        yield b"good"[offset:]

    with faulty_job([describe("a", b"good")], read) as job:
        with raises("UNKNOWN", "broken"):
            job.download(tmp_path)
        assert contents(job.download(tmp_path)) == {"a": b"good"}
    assert offsets == [0, 2, 0]


# Connecting.


def list_jobs(*address, **settings):
    with hone.Client(*address, **{"patience": 0, **settings}) as client:
        return list(client.jobs())


def test_the_environment_names_the_server_and_its_token_wins(service, trained, monkeypatch):
    monkeypatch.setenv("HONE_SERVER", service.address)
    with raises("UNAVAILABLE", "without TLS; if it uses TLS"):
        list_jobs()
    monkeypatch.setenv("HONE_CREDENTIALS", str(service.credentials(service.add_user("ada"))))
    assert list_jobs() == []
    monkeypatch.setenv("HONE_TOKEN", (service.credentials("admin") / "token").read_text())
    assert trained.id in [job.id for job in list_jobs()]
    with raises("UNAUTHENTICATED", "token"):
        list_jobs(token="wrong")
    with raises("INVALID_ARGUMENT", "odd character"):
        list_jobs(token="two words")
    with raises("INVALID_ARGUMENT", "is not a folder"):
        list_jobs(credentials=service.folder / "none")


def test_mutual_tls(start_cluster, tmp_path):
    cluster = start_cluster(secure=True, mutual_tls=True)
    assert list_jobs(cluster.address, credentials=cluster.credentials("admin")) == []
    folder = shutil.copytree(cluster.credentials("admin"), tmp_path / "copy")
    (folder / "tls.key").unlink()
    with raises("INVALID_ARGUMENT", "only one of tls.crt and tls.key"):
        list_jobs(cluster.address, credentials=folder)
    (folder / "tls.crt").unlink()
    with raises("UNAVAILABLE", "over TLS"):
        list_jobs(cluster.address, credentials=folder)


def test_a_token_goes_in_the_clear_only_to_a_loopback_address(cluster):
    # The same server, under a name that does not look local.
    elsewhere = f"ipv4:{cluster.address}"
    assert list_jobs(cluster.address, token="secret") == list_jobs(elsewhere) == []
    with raises("UNAVAILABLE", "over TLS"):
        list_jobs(elsewhere, token="secret")
    cluster.kill_server()
    with raises("UNAVAILABLE", f"no server answers at {cluster.address}; start hone-server"):
        list_jobs(cluster.address)


def test_no_proxy_is_used(cluster, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert list_jobs(cluster.address) == []
        assert select.select([proxy], [], [], 0)[0] == []

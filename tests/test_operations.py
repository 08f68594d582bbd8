"""Checkpoints, disks, clean-up, backups and formats, on a running service."""

import json
import os
import resource
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from hone.v1 import job_pb2
from support import samples
from support.api import Api
from support.disk import Disk, flip_a_byte
from support.hub import REPOSITORY, Hub
from support.models import counting_rows, make_model
from support.programs import (
    BIN,
    ENDLESS,
    audit,
    children,
    column,
    eventually,
    outcome_of,
    read_state,
    server_command,
    train,
    write_rows,
)


def blobs(cluster):
    return {path.name for path in (cluster.data_dir / "blobs").rglob("*") if path.is_file()}


def blob_of(cluster, files, name):
    return (
        cluster.data_dir / "blobs" / next(file["sha256"] for file in files if file["path"] == name)
    )


def checkpoint_steps(cluster, name):
    return [kept["step"] for kept in cluster.ask("checkpoints", name)]


def stop_at_step(cluster, disk, step, **keys):
    """Submits a job, and cancels it once it has the checkpoints before that step."""
    disk.hold(f"checkpoint-{step}/")
    name = cluster.submit(**keys)
    disk.wait_for_held_write()
    cluster.hone("cancel", name)
    disk.mend()
    return name


def test_checkpoints_by_time_replace_each_other_and_follow_their_events(cluster, job):
    cluster.start_worker()
    name = cluster.submit(**job | ENDLESS, save_minutes=0.002, save_only_model=True)
    eventually(lambda: len(cluster.events(name, "checkpoint")) >= 3)
    cluster.hone("cancel", name)
    (kept,) = cluster.ask("checkpoints", name)
    assert kept["interim"] and not kept["model_only"]
    assert kept["step"] == cluster.events(name, "checkpoint")[-1]["step"]
    logged = 0
    for event in cluster.events(name):
        logged = event.get("metrics", {}).get("step", logged)
        assert event.get("checkpoint", {}).get("step", 0) <= logged


@pytest.mark.parametrize(
    ("victim", "words"),
    [
        ("optimizer.safetensors", "checkpoint-6 is damaged, so the job goes back to checkpoint-3"),
        ("generation_config.json", "a prepared file is damaged, so the job is prepared again"),
    ],
)
def test_a_flipped_byte_on_the_server(tmp_path, start_cluster, job, victim, words):
    cluster, disk = start_cluster(max_attempts=1), Disk(tmp_path)
    cluster.start_worker(env=disk.env)
    # The preparation then writes this file itself, and every checkpoint holds it.
    model = make_model(tmp_path / "model")
    (model / "generation_config.json").unlink()
    keys = job | dict(model=model, max_steps=12, save_steps=3)
    name = stop_at_step(cluster, disk, 9, **keys)
    flip_a_byte(blob_of(cluster, cluster.ask("checkpoints", name)[-1]["files"], victim))
    assert "is damaged or missing" in server_command("audit", data_dir=cluster.data_dir).stdout

    cluster.hone("resume", name)
    assert outcome_of(cluster, name) == outcome_of(cluster, cluster.submit(**keys))
    assert words in cluster.hone("logs", name).stdout


def test_a_full_disk_on_the_server_names_the_path_and_loses_nothing(tmp_path, start_cluster, job):
    disk = Disk(tmp_path)
    cluster = start_cluster(env=disk.env)
    cluster.start_worker()
    keys = job | dict(max_steps=600, save_steps=100, save_total_limit=1)
    name = cluster.submit(**keys)
    eventually(lambda: checkpoint_steps(cluster, name))
    disk.fill("blobs/partial")
    message = cluster.refusal("wait", name)
    assert f"{cluster.data_dir}/blobs/partial" in message and "No space left" in message
    assert cluster.ask("status", name)["last_interruption"]["cause"] == "STORAGE_FULL"
    assert len(checkpoint_steps(cluster, name)) == 1
    disk.mend()

    # When not even the database can be written, the worker waits with what it has.
    cluster.hone("resume", name)
    cluster.wait_for(name, state="RUNNING")
    disk.fill("hone.db")
    assert "hone.db: database or disk is full" in eventually(
        lambda: cluster.ask("status", name)["obstacle"]
    )
    assert "hone.db" in cluster.refusal("cancel", name)
    disk.mend()
    assert outcome_of(cluster, name) == outcome_of(cluster, cluster.submit(**keys))
    assert cluster.ask("status", name)["attempt"] == 2


def test_a_full_disk_on_the_worker_keeps_the_last_checkpoint(tmp_path, start_cluster, job):
    cluster, disk = start_cluster(max_attempts=2), Disk(tmp_path)
    worker = cluster.start_worker(env=disk.env)
    disk.fill("checkpoint-6/")
    keys = job | dict(save_steps=3, save_total_limit=1)
    name = cluster.submit(**keys)
    message = cluster.refusal("wait", name)
    assert str(worker.work_dir) in message and "No space left" in message
    assert checkpoint_steps(cluster, name) == [3]
    disk.mend()
    cluster.hone("resume", name)
    assert outcome_of(cluster, name) == outcome_of(cluster, cluster.submit(**keys))


def test_a_worker_that_cannot_write_takes_no_job(tmp_path, cluster, job):
    disk = Disk(tmp_path)
    disk.fill("/jobs/")
    name = cluster.submit(**job)
    worker = cluster.start_worker(env=disk.env)
    eventually(lambda: worker.log.read_text().count("cannot take a job: cannot write") > 2)
    assert cluster.ask("status", name)["worker"] == ""
    disk.mend()
    assert cluster.ask("wait", name)["crashes"] == 0


def test_an_outage_of_the_hub_is_not_the_jobs_fault(tmp_path, cluster, job):
    hub = Hub(job["model"])
    hub.flowing.clear()
    cluster.start_worker(
        env={"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "*"}
    )
    name = cluster.submit(**job | {"model": REPOSITORY})
    eventually(lambda: hub.downloads)
    hub.is_down, hub.break_after = True, 100
    hub.flowing.set()
    # The second try finds all but the weights in the cache.
    assert "HTTP 503" in cluster.wait_for(name, crashes=2)["last_interruption"]["reason"]
    hub.is_down, hub.break_after = False, None
    cluster.hone("wait", name)
    hub.shutdown()


def test_a_download_that_breaks_off_goes_on_from_its_bytes(tmp_path, cluster):
    call, content = Api(cluster), os.urandom(3 << 20)
    call.submit()
    call.finish(call.start_attempt(), content)
    out = tmp_path / "out"
    command = [BIN / "hone", "download", "1", "--output_dir", out, "--server", cluster.address]
    cut = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20)),
    )
    assert f"cannot write {out}" in cut.stderr and not (out / "made").exists()

    # Were the start fetched again, this would come with it.
    flip = cluster.data_dir / "blobs" / call("GetJob", name="jobs/1").result[0].sha256
    flip.write_bytes(bytes(1) * 1024 + content[1024:])
    cluster.hone("download", 1, output_dir=out)
    assert (out / "made").read_bytes() == content and os.listdir(out) == ["made"]
    flip.write_bytes(content)


@pytest.mark.parametrize("phase", ["download", "evaluation", "upload"])
def test_a_cancel_frees_the_worker_whatever_it_is_doing(tmp_path, start_cluster, job, phase):
    disk, hub = Disk(tmp_path), Hub(job["model"])
    cluster = start_cluster(env=disk.env)
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "*"}
    worker = cluster.start_worker(env=env | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"})
    if phase == "download":
        hub.flowing.clear()
        name = cluster.submit(**job | {"model": REPOSITORY})
        eventually(lambda: hub.downloads)
    elif phase == "evaluation":
        rows = write_rows(tmp_path / "many.jsonl", counting_rows(100) * 1500)
        name = cluster.submit(**job, validation_file=rows, max_tokens_per_pass=1)
        eventually(lambda: "Running training" in cluster.hone("logs", name).stdout)
    else:
        name = cluster.submit(**job | dict(max_steps=1_000_000, save_steps=100))
        cluster.wait_for(name, state="RUNNING")
        disk.hold("blobs/partial")
        disk.wait_for_held_write()
    cluster.hone("cancel", name)

    # What it was doing is still held up.
    eventually(lambda: "the lease has ended" in worker.log.read_text(), seconds=20)
    assert children(worker) == [] and cluster.events(name, "evaluation") == []
    hub.flowing.set()
    disk.hold("nothing")
    cluster.hone("wait", cluster.submit(**job))
    hub.shutdown()


def test_the_longest_step_comes_last_and_does_not_fit(tmp_path, cluster, job):
    long = [{"input_ids": [3 + (start + i) % 64 for i in range(120)]} for start in range(4)]
    rows = write_rows(tmp_path / "rows.jsonl", counting_rows(8) + long)
    keys = job | dict(train_file=rows, max_steps=3, train_sampling_strategy="sequential", lora_r=2)
    least = cluster.ask("check", **keys)["memory"]["cpu"]["smallest_device_bytes"]
    cluster.start_worker(max_device_memory=least)
    name = cluster.submit(**keys)
    tight = outcome_of(cluster, name)["state"]
    assert "recomputing " in cluster.hone("logs", name).stdout
    roomy = train(tmp_path / "roomy", **keys)
    for figure in ("loss", "grad_norm"):
        assert column(tight, figure) == approx(column(roomy, figure), rel=1e-5)

    # A LoRA checkpoint holds only what is trained.
    checkpoint = tmp_path / "roomy" / "checkpoint-3"
    names = [name for file in checkpoint.glob("*.safetensors") for name in load_file(file)]
    assert len(names) == 3 * 2 * 7 * 2 and all(".lora_" in name for name in names)


def test_a_quiet_stream_stays_up_for_ten_minutes(start_cluster):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    fast = {"LD_PRELOAD": str(library), "FAKETIME": "+0 x60"}
    cluster = start_cluster(env=fast)
    name = Api(cluster).submit().name
    command = [BIN / "hone", "wait", name, "--server", cluster.address, "--json"]
    follower = subprocess.Popen(command, env=fast, stdout=subprocess.PIPE)
    with pytest.raises(subprocess.TimeoutExpired):
        follower.wait(timeout=11)
    cluster.hone("cancel", name)
    assert json.loads(follower.communicate()[0])["state"] == "CANCELLED"
    streams = 'hone_rpc_duration_seconds_{}{{method="WatchJob"}}'.format
    assert eventually(lambda: cluster.scrape()[streams("count")]) == 1
    assert cluster.scrape()[streams("sum")] > 600


def test_a_watcher_that_does_not_read_holds_up_nobody(cluster):
    call = Api(cluster)
    name = call.submit().name
    lease = call.start_attempt()
    unread = Api(cluster)("WatchJob", name=name)
    for index in range(40):
        event = {"message": {"text": "x" * 2**20}}
        call("ReportProgress", lease=lease, first_index=index, events=[event])
    call.finish(lease)
    assert [event.sequence for news in unread for event in news.events] == list(range(1, 45))


def test_deleting_a_job_frees_what_no_other_needs(tmp_path, cluster, job):
    worker = cluster.start_worker(cache_size="100KB")
    first = cluster.submit(**job, save_steps=4)
    cluster.hone("wait", first)
    of_first = blobs(cluster)
    (weights,) = [path for path in worker.work_dir.rglob("content") if path.stat().st_size > 10_000]

    other = make_model(tmp_path / "other", initializer_range=0.03)
    second = cluster.submit(**job | ENDLESS | {"model": other})
    cluster.wait_for_step(second, 1)
    assert "is RUNNING; cancel it" in cluster.refusal("delete", second)
    # The cache has room for one model, and keeps the one that was used last.
    assert not weights.exists()
    assert sum(path.stat().st_size > 10_000 for path in worker.work_dir.rglob("content")) == 1

    cluster.hone("delete", first)
    assert f"there is no job {first}" in cluster.refusal("status", first)
    status = cluster.ask("pause", second)
    shared = of_first & {file["sha256"] for file in status["inputs"]}
    eventually(lambda: len(blobs(cluster) & of_first) <= len(shared) + 2)
    assert shared and shared <= blobs(cluster)
    audit(cluster.data_dir)
    cluster.hone("delete", second)
    eventually(lambda: not blobs(cluster))


def test_old_jobs_are_deleted_but_not_paused_ones(start_cluster):
    cluster = start_cluster(keep_days=1 / 86_400)
    call = Api(cluster)
    call("CancelJob", name=call.submit(b"old").name)
    paused = call("PauseJob", name=call.submit(b"paused").name)
    eventually(lambda: blobs(cluster) == {paused.inputs[0].sha256})
    assert [job.name for job in call("ListJobs").jobs] == [paused.name]


def test_a_backup_of_a_running_server_is_restored(tmp_path, start_cluster, job):
    cluster = start_cluster(secure=True)
    cluster.start_worker()
    cluster.add_user("ada")
    # Its blobs come and go all the while.
    name = cluster.submit(
        **job | dict(max_steps=800, save_steps=10, save_total_limit=1), user="ada"
    )
    copies = [tmp_path / f"backup-{index}" for index in range(4)]
    for index, copy in enumerate(copies):
        cluster.wait_for_step(name, 30 * (index + 1))
        made = server_command("backup", data_dir=cluster.data_dir, output_dir=copy)
        assert made.returncode == 0, made.stderr
        audit(copy)
    original = outcome_of(cluster, name)

    cluster.kill_server()
    audit(cluster.data_dir)
    cluster.data_dir = copies[0]
    cluster.start_server()
    assert "restored from a backup" in cluster.hone("logs", name, user="ada").stdout
    (tmp_path / f"result-{name}").rename(tmp_path / "original")
    assert outcome_of(cluster, name) == original


def assert_same_weights(ours, stored):
    """Another processor rounds differently."""
    ours, stored = (load_file(folder / "adapter_model.safetensors") for folder in (ours, stored))
    torch.testing.assert_close(ours, stored, rtol=0, atol=1e-4)


@pytest.mark.parametrize("sample", ["format-2", "format-3"])
def test_each_stored_format_opens_whole(tmp_path, start_cluster, sample):
    keys = samples.unpack(sample, tmp_path)
    train(tmp_path / "resumed", **keys, resume_from_checkpoint=tmp_path / "checkpoint-4")
    assert_same_weights(tmp_path / "resumed", tmp_path / "result")

    cluster = start_cluster()
    audit(cluster.data_dir)
    assert [job["state"] for job in cluster.ask("jobs")] == ["CANCELLED", "SUCCEEDED"]
    assert checkpoint_steps(cluster, 1) == [4, 8]
    stored = column(read_state(tmp_path / "result"), "loss")
    assert [metrics["loss"] for metrics in cluster.events(1, "metrics")] == stored
    cluster.start_worker()
    cluster.hone("resume", 2)
    for name in (1, 2):
        outcome_of(cluster, name)
        assert_same_weights(tmp_path / f"result-{name}", tmp_path / "result")
    assert cluster.submit(**keys) == "3"


@pytest.mark.parametrize("version", [1, 4])
def test_a_database_of_another_format_is_refused_and_left_alone(tmp_path, version):
    samples.unpack("format-2", tmp_path)
    file = tmp_path / "server" / "hone.db"
    with closing(sqlite3.connect(file)) as database:
        database.execute(f"PRAGMA user_version = {version}")
    before = file.read_bytes()
    for command in (["--listen=127.0.0.1:0", "--metrics_listen=none"], ["audit"]):
        refused = server_command(*command, data_dir=file.parent)
        assert refused.returncode == 1
        assert f"hone.db has format {version}, and this Hone reads 2 to 3" in refused.stderr
    assert file.read_bytes() == before


COPY_THE_LOG = "INSERT INTO events SELECT job, sequence + 99, {} FROM events WHERE job = 1"


def renumbered(stored):
    event = job_pb2.Event.FromString(stored)
    event.sequence += 99
    return event.SerializeToString()


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        ("DELETE FROM events WHERE job = 1 AND sequence = 3", "job 1: its log has a gap"),
        ("DELETE FROM holds WHERE part = 'result'", "job 1 does not hold exactly"),
        ("UPDATE jobs SET state = 2 WHERE id = 2", "job 2: its columns differ"),
        ("UPDATE storage SET bytes = 0", "storage is miscounted"),
        (COPY_THE_LOG.format("event"), "job 1: entry 100 of its log is damaged"),
        (COPY_THE_LOG.format("renumbered(event)"), "is recorded twice"),
    ],
)
def test_the_audit_finds_damage(tmp_path, damage, finding):
    samples.unpack("format-2", tmp_path)
    audit(tmp_path / "server")
    with closing(sqlite3.connect(tmp_path / "server" / "hone.db")) as database, database:
        database.create_function("renumbered", 1, renumbered)
        database.execute(damage)
    assert finding in server_command("audit", data_dir=tmp_path / "server").stdout

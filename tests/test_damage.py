"""What is lost or damaged in a server's or a worker's folder harms only itself."""

import contextlib
import os
import sqlite3

import pytest

from support import samples
from support.api import Api
from support.programs import audit, eventually, outcome_of, server_command


@contextlib.contextmanager
def database_of(cluster):
    with (
        contextlib.closing(sqlite3.connect(cluster.data_dir / "hone.db", timeout=30)) as database,
        database,
    ):
        yield database


def blobs_of(cluster):
    return {path.name for path in (cluster.data_dir / "blobs").iterdir() if path.is_file()}


def stop(process):
    process.terminate()
    process.wait()


def flip_a_bit(path):
    times = path.stat()
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("loss", ["missing", "empty", "log"])
def test_a_server_that_has_lost_its_database_does_not_start(cluster, loss):
    Api(cluster).submit()
    cluster.kill_server()
    blobs = blobs_of(cluster)
    saved = {path: path.read_bytes() for path in cluster.data_dir.glob("hone.db*")}
    for path in saved:
        if loss != "log" or path.name != "hone.db":
            path.unlink()
    if loss == "empty":
        (cluster.data_dir / "hone.db").touch()
    for words in ([], ["audit"]):
        result = server_command(*words, data_dir=cluster.data_dir, listen="127.0.0.1:0")
        assert result.returncode == 1 and "hone.db is missing or empty" in result.stderr
    assert blobs_of(cluster) == blobs
    for path, content in saved.items():
        path.write_bytes(content)


def test_files_that_an_older_database_does_not_know_are_kept(cluster):
    first = Api(cluster).submit(b"first").name
    stop(cluster.server)
    older = (cluster.data_dir / "hone.db").read_bytes()
    cluster.start_server()
    Api(cluster).submit(b"second")
    stop(cluster.server)
    (cluster.data_dir / "hone.db").write_bytes(older)
    cluster.start_server()
    assert "knows nothing of 1 file" in cluster.log()
    cluster.hone("cancel", first)
    cluster.hone("delete", first)
    eventually(lambda: len(blobs_of(cluster)) < 2)
    assert [(cluster.data_dir / "blobs" / name).read_bytes() for name in blobs_of(cluster)] == [
        b"second"
    ]


@pytest.mark.parametrize("bytes_left", [b"\xff\xff", b""])
def test_a_damaged_record_harms_only_its_job(cluster, bytes_left):
    api = Api(cluster)
    spoilt, other = api.submit().name, api.submit().name
    with database_of(cluster) as database:
        database.execute("UPDATE jobs SET record = ? WHERE id = 1", [bytes_left])
    assert api.claim().job.name == other
    assert [job["state"] for job in cluster.ask("jobs")] == ["PREPARING", "FAILED"]
    assert (
        "job 1: its columns differ from its record, or that is damaged"
        in server_command("audit", data_dir=cluster.data_dir).stdout
    )
    eventually(lambda: "record of job 1 is damaged" in cluster.log())
    assert "record of job 1 is damaged" in cluster.refusal("resume", spoilt)
    cluster.hone("cancel", spoilt)
    cluster.hone("delete", spoilt)
    audit(cluster.data_dir)


def test_a_damaged_event_is_named_in_the_log(cluster):
    name = Api(cluster).submit().name
    cluster.hone("cancel", name)
    with database_of(cluster) as database:
        database.execute("UPDATE events SET event = x'ffff' WHERE sequence = 1")
    log = cluster.hone("logs", name).stdout
    assert "this entry of the log is damaged" in log and "CANCELLED" in log
    cluster.hone("delete", name)


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda path: os.truncate(path, 2)])
def test_a_stored_file_mends_when_it_is_submitted_again(cluster, job, spoil):
    inputs = cluster.ask("status", cluster.submit(**job))["inputs"]
    spoil(cluster.data_dir / "blobs" / inputs[-1]["sha256"])
    cluster.submit(**job)
    audit(cluster.data_dir)


def test_a_worker_fetches_again_what_has_lost_its_hash(cluster, job):
    worker = cluster.start_worker()
    wanted = outcome_of(cluster, cluster.submit(**job))["weights"]
    weights = max(
        worker.work_dir.glob("cache/blobs/*/content"), key=lambda path: path.stat().st_size
    )
    for spoil in (flip_a_bit, lambda path: os.truncate(path, 100)):
        spoil(weights)
        name = cluster.submit(**job)
        assert outcome_of(cluster, name)["weights"] == wanted
        assert "is damaged, so it is fetched again" in cluster.hone("logs", name).stdout


def test_the_names_of_drained_workers_go_with_them(cluster):
    def names():
        with database_of(cluster) as database:
            return [name for (name,) in database.execute("SELECT name FROM drained_workers")]

    stopped, killed = cluster.start_worker(), cluster.start_worker()
    for worker in (stopped, killed):
        cluster.hone("workers", "drain", worker.name)
    stop(stopped)
    killed.kill()
    eventually(lambda: names() == [killed.name])
    stop(cluster.server)
    cluster.start_server()
    cluster.hone("workers", "drain", killed.name, "--undo")
    assert names() == []


def test_a_job_that_an_earlier_version_prepared_is_prepared_again(tmp_path, cluster):
    keys = samples.unpack("format-2", tmp_path / "sample")
    api = Api(cluster)
    name = cluster.submit(**keys)
    lease = api.claim().lease
    api(
        "FinishLease",
        lease=lease,
        files=[api.upload("data_report.json", b"{}", lease.id)],
        summary={"total_steps": 8},
    )
    cluster.start_worker()
    status = cluster.ask("wait", name)
    assert (status["last_interruption"]["cause"], status["crashes"]) == ("OUTDATED", 0)

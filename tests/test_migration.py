"""`migrate` and `backup`, between data folders and real engines."""

import contextlib
import os
import subprocess

import pytest

from support import samples
from support.api import Api
from support.disk import flip_a_byte
from support.programs import Cluster, audit, outcome_of, server_command, tool
from support.relay import FaultyRelay


def run(*words, engines=None, env=None, **keys):
    result = server_command(*words, env=(engines.env if engines else {}) | (env or {}), **keys)
    assert result.returncode == 0, result.stderr
    return result.stderr


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.endswith(("-wal", "-shm"))}


def all_that_is_stored(cluster):
    call = Api(cluster)
    jobs = [call("GetJob", name=job.name) for job in call("ListJobs").jobs]
    for job in jobs:
        job.obstacle = job.waiting_reason = ""
    checkpoints = [
        each for job in jobs for each in call("ListCheckpoints", parent=job.name).checkpoints
    ]
    files = [file for job in jobs for file in (*job.inputs, *job.result)]
    files += [file for checkpoint in checkpoints for file in checkpoint.files]
    logs = [call.log(job.name) for job in jobs]
    return jobs, logs, checkpoints, [call.read(file.sha256) for file in files], call("ListUsers")


@pytest.mark.parametrize("sample", ["format-2", "format-3"])
def test_each_stored_format_is_migrated_whole_and_left_as_it_was(
    tmp_path, start_cluster, engines, sample
):
    keys = samples.unpack(sample, tmp_path / "old")
    folder, place = tmp_path / "old" / "server", engines.new_place()
    before = contents(folder)
    run("migrate", engines=engines, data_dir=folder, secret_key_file=tmp_path / "key", **place)
    assert contents(folder) == before

    cluster = start_cluster(engines=engines, place=place)
    with contextlib.closing(Cluster(tmp_path / "old")) as old:
        assert all_that_is_stored(cluster) == all_that_is_stored(old)
    cluster.start_worker()
    cluster.hone("resume", 2)
    cluster.hone("wait", 2)
    assert cluster.submit(**keys) == "3"


def test_a_migration_goes_on_after_a_break_and_keeps_tokens_shares_and_leases(
    tmp_path, start_cluster, engines
):
    old = start_cluster(secure=True)
    ada, worker = Api(old, old.add_user("ada")), Api(old, "worker")
    old.add_user("bob")
    running = ada.submit(hub_token="hf_secret").name
    lease = worker.start_attempt()
    for _ in range(12):
        ada("CancelJob", name=ada.submit(os.urandom(9)).name)
    ada("DeleteJob", name="jobs/13")
    old.hone("share", running, "bob")
    old.hone("users", "limit", "ada", max_devices=1)
    place = engines.new_place()
    keys = dict(data_dir=old.data_dir, secret_key_file=tmp_path / "secret.key", **place)
    assert "stop it first" in server_command("migrate", env=engines.env, **keys).stderr
    old.kill_server()

    with contextlib.closing(FaultyRelay(engines.s3.address)) as relay:
        relay.fault = lambda *_: "hang up" if len(relay.passed) > 6 else None
        env = engines.env | {"AWS_ENDPOINT_URL": relay.url, "no_proxy": "*"}
        assert "is away" in server_command("migrate", env=env, **keys).stderr
    early = server_command(env=engines.env, data_dir=tmp_path / "early", **place)
    assert "run `hone-server migrate` again" in early.stderr
    done = run("migrate", engines=engines, **keys)
    assert 0 < int(done.split(" new file")[0].split()[-1]) < 13
    assert "with 0 new files" in run("migrate", engines=engines, **keys)

    (tmp_path / "server").rename(tmp_path / "old")
    old.data_dir = tmp_path / "old"
    new = start_cluster(secure=True, engines=engines, place=place)
    worker = Api(new.fellow, "worker")
    worker("FinishLease", lease=lease, interruption={"cause": "WORKER_STOPPED"})
    assert worker.claim("cpu").hub_token == "hf_secret"
    assert [job["name"] for job in new.ask("jobs", user="bob")] == [running]
    assert new.ask("users", user="ada")[0]["max_devices"] == 1
    assert Api(new, "ada").submit().name == "jobs/14"

    samples.unpack("format-2", tmp_path / "other")
    refused = server_command(
        "migrate", env=engines.env, **keys | {"data_dir": tmp_path / "other" / "server"}
    )
    assert "holds other jobs" in refused.stderr


def test_a_migration_names_what_it_cannot_take_and_takes_a_mended_file_later(cluster, engines):
    call, place = Api(cluster), engines.new_place()
    file = cluster.data_dir / "blobs" / call.submit(b"rows").inputs[0].sha256
    call("CancelJob", name=call.submit(request_id=os.urandom(2000).hex()).name)

    def refusal():
        cluster.kill_server()
        return server_command("migrate", env=engines.env, data_dir=cluster.data_dir, **place).stderr

    assert refusal().endswith("delete them first: 2\n")
    cluster.start_server()
    cluster.hone("delete", 2)
    file.write_bytes(b"r0ws")
    assert file.name in refusal() and file.name in refusal()
    file.write_bytes(b"rows")
    assert "with 1 new file" in run("migrate", engines=engines, data_dir=cluster.data_dir, **place)
    audit(None, env=engines.env, **place)


def test_a_backup_takes_only_what_is_new_and_never_replaces_anything_else(tmp_path, cluster):
    call, copy = Api(cluster), tmp_path / "backup"
    kept, deleted = (call.submit(rows) for rows in (b"kept", b"deleted"))
    assert "2 new files" in run("backup", data_dir=cluster.data_dir, output_dir=copy)
    audit(copy)
    subprocess.run(["cp", "-al", copy, tmp_path / "monday"], check=True)
    first = (copy / "blobs" / kept.inputs[0].sha256).stat()

    call("CancelJob", name=deleted.name)
    call("DeleteJob", name=deleted.name)
    added = call.submit(b"added")
    assert "1 new file of 5 B" in run("backup", data_dir=cluster.data_dir, output_dir=copy)
    assert set(os.listdir(copy / "blobs")) == {job.inputs[0].sha256 for job in (kept, added)}
    assert (copy / "blobs" / kept.inputs[0].sha256).stat().st_ino == first.st_ino
    audit(copy)
    audit(tmp_path / "monday")

    def refusal(**keys):
        return server_command("backup", **keys).stderr

    assert "is a backup of" in refusal(data_dir=tmp_path / "monday", output_dir=copy)
    assert "of another database" in refusal(data_dir=cluster.add_server().data_dir, output_dir=copy)
    assert "is not empty" in refusal(data_dir=copy, output_dir=cluster.data_dir)
    # What is damaged since is still whole in the backup.
    flip_a_byte(cluster.data_dir / "blobs" / kept.inputs[0].sha256)
    run("backup", data_dir=cluster.data_dir, output_dir=copy)
    audit(copy)
    assert kept.inputs[0].sha256 in refusal(data_dir=cluster.data_dir, output_dir=tmp_path / "new")

    # A new file that is damaged leaves the backup as it was.
    broken = call.submit(b"broken")
    flip_a_byte(cluster.data_dir / "blobs" / broken.inputs[0].sha256)
    assert "the earlier backup is kept" in refusal(data_dir=cluster.data_dir, output_dir=copy)

    cluster.kill_server()
    original, cluster.data_dir = cluster.data_dir, copy
    cluster.start_server()
    assert [job["name"] for job in cluster.ask("jobs")] == [added.name, kept.name]
    cluster.kill_server()
    assert "is not empty" in refusal(data_dir=original, output_dir=copy)


def test_running_engines_are_backed_up_and_restored_into_new_ones(
    tmp_path, start_cluster, engines, job
):
    cluster, copy = start_cluster(engines=engines), tmp_path / "backup"
    cluster.start_worker()
    # Its blobs come and go all the while.
    name = cluster.submit(**job | dict(max_steps=300, save_steps=20, save_total_limit=1))
    for step in (30, 60):
        cluster.wait_for_step(name, step)
        run("backup", engines=engines, output_dir=copy, **cluster.place)
        audit(copy)
    original = outcome_of(cluster, name)

    place = engines.new_place()
    run("migrate", engines=engines, data_dir=copy, secret_key_file=tmp_path / "secret.key", **place)
    (tmp_path / "restored").mkdir()
    with contextlib.closing(
        Cluster(tmp_path / "restored", engines=engines, place=place)
    ) as restored:
        restored.start_worker()
        assert outcome_of(restored, name) == original


def test_the_engines_own_tools_restore_a_service_under_other_names(
    tmp_path, start_cluster, engines
):
    cluster, place = start_cluster(engines=engines), engines.new_place()
    call = Api(cluster)
    call.submit()
    call.finish(call.start_attempt())
    dump = tmp_path / "hone.dump"
    subprocess.run(
        [tool("pg_dump"), "--format=custom", f"--file={dump}", cluster.place["database"]],
        check=True,
    )
    subprocess.run(
        [tool("pg_restore"), "--exit-on-error", f"--dbname={place['database']}", dump], check=True
    )
    old, new = (
        engines.s3.folder / "data" / each["blob_store"][5:] for each in (cluster.place, place)
    )
    subprocess.run(["cp", "-a", old, new], check=True)

    (tmp_path / "restored").mkdir()
    with contextlib.closing(
        Cluster(tmp_path / "restored", engines=engines, place=place)
    ) as restored:
        assert all_that_is_stored(restored) == all_that_is_stored(cluster)
        assert Api(restored).submit().name == "jobs/2"

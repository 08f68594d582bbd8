"""What a service allows when nobody has set anything."""

import contextlib
import json
import os
import re
import socket
import sqlite3
import subprocess
from pathlib import Path

import pytest

from support import samples
from support.api import Api
from support.hub import REPOSITORY, Hub
from support.programs import BIN, ENDLESS, children, hone, server_command, write_rows
from support.web import fetch

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")


@contextlib.contextmanager
def as_nobody():
    """Sockets that are made meanwhile are that account's."""
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def jobs_as_nobody(address):
    # Through a descriptor, as the account may not be able to reach the checkout.
    with (BIN / "hone").open("rb") as program:
        command = [f"/proc/self/fd/{program.fileno()}", "jobs", "--server", address]
        options = dict(
            user=NOBODY, pass_fds=[program.fileno()], cwd="/", capture_output=True, text=True
        )
        return subprocess.run(command, **options)


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_server_without_tokens_admits_only_its_own_account(start_cluster, host):
    cluster = start_cluster(host=host)
    assert cluster.ask("jobs") == []
    assert "admits only the account that runs it" in jobs_as_nobody(cluster.address).stderr
    assert fetch(cluster, "GET", "/v1/files").status == 200
    with as_nobody():
        assert b"admits only the account" in fetch(cluster, "GET", "/v1/files").body
    cluster.kill_server()
    cluster.server_flags["insecure"] = True
    cluster.start_server()
    assert jobs_as_nobody(cluster.address).returncode == 0


def ports_of(pid):
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [
        int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    ]


@needs_root
def test_ranks_admit_only_their_own_account(cluster, job):
    worker = cluster.start_worker(device="cpu,cpu")
    name = cluster.submit(**job | ENDLESS, num_processes=2)
    cluster.wait_for_step(name, 1)
    ports = [port for trainer in children(worker) for port in ports_of(trainer)]
    assert len(ports) > 2
    for port in ports:
        with as_nobody():
            stranger = socket.create_connection(("127.0.0.1", port), timeout=30)
        with stranger:
            assert stranger.recv(1) == b""
    cluster.wait_for_step(name, cluster.ask("status", name)["step"] + 2)
    assert cluster.ask("status", name)["attempt"] == 1


def test_a_worker_lends_its_hub_login_only_when_told_to(tmp_path, start_cluster, job):
    cluster = start_cluster(max_attempts=1)
    hub = Hub(job["model"])
    hub.token = "hf_operator"
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "token").write_text(hub.token)
    env = dict(
        HF_ENDPOINT=hub.url,
        HF_HOME=str(tmp_path / "home"),
        HF_HUB_CACHE="",
        HF_TOKEN="",
        no_proxy="*",
    )
    keys = job | dict(model=REPOSITORY, max_steps=1)
    lender = cluster.start_worker(env=env, share_hub_login=True)
    cluster.hone("wait", cluster.submit(**keys))
    lender.terminate()
    lender.wait()

    cluster.start_worker(env=env)
    assert "--share_hub_login" in cluster.refusal("wait", cluster.submit(**keys))
    hub.is_down = True
    assert "HTTP 503" in cluster.refusal("wait", cluster.submit(**keys))
    hub.shutdown()


def holds(folder, secret):
    return any(secret.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_hub_token_is_stored_only_encrypted(tmp_path, cluster):
    secret = "hf_NeverInTheClear"
    Api(cluster).submit(hub_token=secret)
    name = Api(cluster).submit(hub_token=secret).name
    assert (
        server_command("backup", data_dir=cluster.data_dir, output_dir=tmp_path / "copy").returncode
        == 0
    )
    assert not holds(tmp_path, secret) and not (tmp_path / "copy" / "secret.key").exists()
    cluster.kill_server()
    cluster.start_server()
    assert Api(cluster).claim().hub_token == secret

    cluster.kill_server()
    (cluster.data_dir / "secret.key").unlink()
    cluster.start_server()
    assert Api(cluster).claim().hub_token == ""
    assert "runs without its hub_token" in cluster.hone("logs", name).stdout


def test_the_upgrade_encrypts_the_tokens_of_format_2(tmp_path, start_cluster):
    samples.unpack("format-2", tmp_path)
    secret = "hf_FromBefore"
    with contextlib.closing(sqlite3.connect(tmp_path / "server" / "hone.db")) as database, database:
        (record,) = database.execute("SELECT record FROM jobs WHERE id = 2").fetchone()
        # Field 11 of JobRecord.
        record += bytes([11 << 3 | 2, len(secret)]) + secret.encode()
        database.execute("UPDATE jobs SET record = ? WHERE id = 2", [record])
    cluster = start_cluster()
    assert not holds(cluster.data_dir, secret)
    cluster.hone("resume", 2)
    assert Api(cluster).claim().hub_token == secret


def test_a_priority_counts_against_others_only_as_far_as_an_admin_allows(start_cluster):
    cluster = start_cluster(secure=True)
    cluster.hone("tokens", "create", "cy", max_priority=5, output_dir=cluster.credentials("cy"))
    ada, bob, cy = (
        Api(cluster, name) for name in (cluster.add_user("ada"), cluster.add_user("bob"), "cy")
    )
    names = [
        bob.submit().name,
        ada.submit().name,
        ada.submit(priority=2**62).name,
        cy.submit(priority=100).name,
        Api(cluster).submit(priority=6).name,
    ]
    worker = Api(cluster, "worker")
    assert [names.index(worker.claim().job.name) for _ in names] == [4, 3, 0, 2, 1]
    assert "counts as 0, your token's max_priority" in cluster.hone("logs", names[2]).stdout


def test_a_schedule_free_optimizer_keeps_its_rate(cluster, job):
    def schedule(**keys):
        name = cluster.submit(**job, optim="schedule_free_adamw", **keys)
        return cluster.ask("status", name)["spec"]["lr_scheduler_type"]

    assert (schedule(), schedule(lr_scheduler_type="cosine")) == ("constant", "cosine")


def test_users_text_neither_steers_a_terminal_nor_forges_a_line(tmp_path, cluster, chat_model, job):
    text = "\x1b[2J\x9b\u202e\nforged"
    model = dict(model=job["model"])
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [{"role": text, "content": "x"}]}])
    worker = cluster.start_worker()
    name = cluster.submit(**model, train_file=rows, run_name=text)
    results = [cluster.hone(word, name, check=False) for word in ("wait", "logs", "status")]
    results += [cluster.hone("jobs"), hone("check", model=chat_model, train_file=rows, check=False)]
    results += [cluster.hone("jobs", "--json")]
    assert json.loads(results[-1].stdout)[0]["spec"]["run_name"] == text
    for output in [
        *(each.stdout + each.stderr for each in results),
        cluster.log(),
        worker.log.read_text(),
    ]:
        assert "forged" in output
        assert not re.search("[\x1b\x9b\u202e]|^forged", output, re.MULTILINE), output

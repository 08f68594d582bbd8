"""A real server, real workers and the command line."""

import os
import pty
import re
import shutil
import signal
import subprocess

import pytest

from support import oracle
from support.models import counting_rows, with_nan_weights
from support.programs import (
    BIN,
    ENDLESS,
    children,
    column,
    eventually,
    generate,
    read_state,
    refusal,
    write_rows,
)


@pytest.mark.one_folder
def test_two_workers_train_two_jobs_and_give_back_their_files(
    tmp_path, cluster, job, validation_file
):
    at_rest = cluster.scrape()
    assert at_rest['hone_jobs{state="SUCCEEDED"}'] == at_rest["hone_workers"] == 0

    # Both are queued before any worker runs, and their files are gone by then.
    mine = shutil.copytree(job["model"].parent, tmp_path / "mine")
    keys = job | dict(
        model=mine / "model", train_file=mine / "train.jsonl", validation_file=validation_file
    )
    full = cluster.submit(
        **keys, save_steps=3, save_total_limit=2, worker_labels="left", run_name="every weight"
    )
    blobs = {
        path: path.stat().st_mtime_ns for path in (tmp_path / "server" / "blobs").glob("[0-9a-f]*")
    }
    lora = cluster.submit(**keys, lora_r=2, worker_labels="right")
    assert {
        path: path.stat().st_mtime_ns for path in (tmp_path / "server" / "blobs").glob("[0-9a-f]*")
    } == blobs
    assert cluster.ask("status", full)["obstacle"] == "no worker is connected"
    shutil.rmtree(mine)

    workers = [cluster.start_worker(labels=label) for label in ("left", "right")]
    for name, worker in zip((full, lora), workers, strict=True):
        cluster.hone("wait", name)
        wanted = {
            "state": "SUCCEEDED",
            "step": 8,
            "total_steps": 8,
            "attempt": 1,
            "worker": worker.name,
        }
        assert wanted.items() <= cluster.ask("status", name).items()
    assert [listed["id"] for listed in cluster.ask("jobs")] == [lora, full]
    assert re.search(
        rf"^{full} +SUCCEEDED +8/8 .* every weight$", cluster.hone("jobs").stdout, re.MULTILINE
    )
    assert {listed["name"] for listed in cluster.ask("workers")} == {
        worker.name for worker in workers
    }

    cluster.hone("download", full, output_dir=tmp_path / "full")
    metrics = cluster.events(full, "metrics")
    for name in ("loss", "grad_norm", "learning_rate"):
        assert [entry[name] for entry in metrics] == column(read_state(tmp_path / "full"), name)
    assert all(
        entry["tokens_per_second"] > 0 and entry["peak_memory_bytes"] > 0 for entry in metrics
    )
    assert [evaluation["step"] for evaluation in cluster.events(full, "evaluation")] == [0, 6, 8]
    states = [change["state"] for change in cluster.events(full, "state_change")]
    assert states == ["PREPARING", "QUEUED", "RUNNING", "SUCCEEDED"]

    assert [checkpoint["step"] for checkpoint in cluster.ask("checkpoints", full)] == [6, 8]
    cluster.hone("download", full, output_dir=tmp_path / "full", step=6)
    assert read_state(tmp_path / "full" / "checkpoint-6")["global_step"] == 6
    oracle.load(tmp_path / "full" / "checkpoint-6")
    remote = dict(server=cluster.address, output_dir=tmp_path / "full")
    assert "the job has the steps [6, 8]" in refusal("download", full, step=3, **remote)
    assert "is not empty" in refusal("download", lora, **remote)

    tokens = sum(
        entry["tokens"] for name in (full, lora) for entry in cluster.events(name, "metrics")
    )
    now = cluster.scrape()
    assert {name for name in now if "worker=" not in name} == at_rest.keys()
    assert (
        now['hone_jobs{state="SUCCEEDED"}']
        == now["hone_workers"]
        == now["hone_queue_wait_seconds_count"]
        == 2
    )
    assert (now["hone_trained_tokens_total"], now["hone_checkpoints_total"]) == (tokens, 4)

    prompts = dict(
        messages=write_rows(tmp_path / "prompts.jsonl", counting_rows(3)), max_new_tokens=6
    )
    cluster.hone("download", lora, output_dir=tmp_path / "lora")
    for name, here in [
        (full, dict(model=tmp_path / "full")),
        (lora, dict(model=job["model"], adapter_name_or_path=tmp_path / "lora")),
    ]:
        assert generate(job=name, server=cluster.address, **prompts) == generate(
            **here, **prompts, backend="cpu"
        )


def test_the_worker_takes_the_next_job_after_a_failure_and_after_a_cancel(tmp_path, cluster, job):
    worker = cluster.start_worker()
    (tmp_path / "broken.jsonl").write_text('{"input_ids": [5, 6]}\n{"input_ids": [5, 6\n')
    broken = cluster.submit(**job | {"train_file": tmp_path / "broken.jsonl"})
    assert "broken.jsonl, line 2: not valid JSON" in refusal("wait", broken, server=cluster.address)
    assert cluster.ask("status", broken)["attempt"] == 0
    diverged = cluster.submit(**job | dict(model=with_nan_weights(cluster.folder / "nan")))
    assert "not finite" in refusal("wait", diverged, server=cluster.address)
    assert cluster.ask("status", diverged)["attempt"] == 1

    endless = cluster.submit(**job | ENDLESS)
    cluster.wait_for_step(endless, 1)
    (cancelled_trainer,) = children(worker)
    low, high = cluster.submit(**job, priority=-2), cluster.submit(**job, priority=-1)
    eventually(
        lambda: (
            cluster.ask("status", high)["state"] == cluster.ask("status", low)["state"] == "QUEUED"
        )
    )
    cluster.hone("cancel", endless)
    assert "is CANCELLED" in refusal("wait", endless, server=cluster.address)
    cluster.hone("wait", low)
    assert re.findall(r"jobs/(\d+) is RUNNING", cluster.fellow.log())[-2:] == [high, low]
    assert cancelled_trainer not in children(worker)


def test_backend_cuda_never_runs_on_a_cpu(cluster, job):
    cluster.start_worker()
    waiting = cluster.submit(**job, backend="cuda", priority=1)
    cluster.hone("wait", cluster.submit(**job))
    status = cluster.ask("status", waiting)
    assert (status["state"], status["attempt"]) == ("QUEUED", 0)
    assert "needs a cuda device" in status["obstacle"]


def test_a_terminal_gets_a_bar_and_ctrl_c_only_detaches(cluster, job):
    cluster.start_worker()
    name = cluster.submit(**job | ENDLESS, logging_steps=50)
    screen, terminal = pty.openpty()
    command = [BIN / "hone", "logs", name, "--follow", "--server", cluster.address]
    follower = subprocess.Popen(command, stdout=terminal, stderr=terminal, env={"TERM": "xterm"})
    shown = b""
    while not re.search(rb"\[[#-]+\] \d+/1000000  loss [\d.]+  lr \S+ .* [\d:]+ left", shown):
        shown += os.read(screen, 4096)
        assert len(shown) < 100_000, shown[-500:]
    follower.send_signal(signal.SIGINT)
    assert follower.wait() == 130
    assert cluster.ask("status", name)["state"] == "RUNNING"
    assert not re.search(r"[\r\x1b]", cluster.hone("logs", name).stdout)


def test_a_second_server_shares_neither_folder_nor_port(cluster):
    for keys, words in [
        (dict(data_dir="server", listen="127.0.0.1:0"), "another server is using"),
        (dict(data_dir="other", listen=cluster.address), "cannot listen on"),
        (dict(data_dir="other", listen="0.0.0.0:0"), "--insecure"),
    ]:
        second = cluster.start(
            "hone-server", metrics_listen="127.0.0.1:0", http_listen="none", **keys
        )
        assert second.wait() == 1
        assert words in second.log.read_text()

"""Real processes are killed, stopped and sent away, and their jobs end as undisturbed ones do."""

import os
import re
import signal
import subprocess

import pytest

from support.disk import Disk
from support.programs import (
    BIN,
    ENDLESS,
    Cluster,
    children,
    eventually,
    interruptions,
    json_lines,
    outcome_of,
    wait_for_checkpoint,
)
from support.soak import soak

LONG = dict(
    max_steps=900, save_steps=100, save_total_limit=2, logging_steps=7, lora_r=2, lora_dropout=0.1
)


@pytest.fixture(scope="module")
def twin(tmp_path_factory, job):
    cluster = Cluster(tmp_path_factory.mktemp("twin"))
    cluster.start_worker()
    yield outcome_of(cluster, cluster.submit(**job | LONG))
    cluster.close()


def steps_computed(cluster, name):
    return [metrics["step"] for metrics in cluster.events(name, "metrics", "--all")]


def test_a_job_outlives_its_trainer_and_its_worker(start_cluster, job, twin):
    cluster = start_cluster(lease_seconds=2)
    worker = cluster.start_worker()
    name = cluster.submit(**job | LONG)
    wait_for_checkpoint(cluster, name, 1)
    os.kill(*children(worker), signal.SIGKILL)
    wait_for_checkpoint(cluster, name, 2)
    assert "crashed: the trainer was ended by SIGKILL" in cluster.hone("status", name).stdout
    (trainer,) = children(worker)
    worker.kill()
    eventually(lambda: not os.path.exists(f"/proc/{trainer}/fd/3"))
    status = cluster.wait_for(name, state="QUEUED", obstacle="no worker is connected")
    assert status["last_interruption"]["reason"] == f"{worker.name} was silent for 2 s"

    cluster.start_worker(work_dir=worker.work_dir.name)
    assert outcome_of(cluster, name) == twin
    assert interruptions(cluster, name) == ["CRASHED", "WORKER_LOST"]
    assert list((worker.work_dir / "jobs").iterdir()) == []


def test_a_worker_that_comes_back_late_changes_nothing(start_cluster, job, twin):
    cluster = start_cluster(lease_seconds=2)
    late = cluster.start_worker()
    name = cluster.submit(**job | LONG)
    wait_for_checkpoint(cluster, name, 1)
    late.send_signal(signal.SIGSTOP)
    other = cluster.start_worker()
    wait_for_checkpoint(cluster, name, 2)
    late.send_signal(signal.SIGCONT)
    eventually(lambda: "the lease has ended" in late.log.read_text())

    assert outcome_of(cluster, name) == twin
    assert cluster.ask("status", name)["worker"] == other.name
    assert interruptions(cluster, name) == ["WORKER_LOST"]
    assert children(late) == []


def test_a_stalled_trainer_is_replaced(start_cluster, job, twin):
    cluster = start_cluster(stall_seconds=6)
    worker = cluster.start_worker()
    name = cluster.submit(**job | LONG)
    wait_for_checkpoint(cluster, name, 1)
    os.kill(*children(worker), signal.SIGSTOP)
    assert outcome_of(cluster, name) == twin
    assert interruptions(cluster, name) == ["STALLED"]
    assert "it made no progress for 6 s" in cluster.hone("status", name).stdout


@pytest.mark.one_folder
def test_a_server_that_restarts_or_is_suspended_costs_no_attempt(tmp_path, start_cluster, job):
    cluster = start_cluster(lease_seconds=2)
    worker = cluster.start_worker()
    name = cluster.submit(**job | ENDLESS)
    command = [BIN / "hone", "logs", name, "--follow", "--json", "--server", cluster.address]
    watcher = subprocess.Popen(command, stdout=(tmp_path / "watched").open("w"))
    cluster.wait_for_step(name, 10)

    cluster.kill_server()
    eventually(lambda: "still trying: no server answers" in worker.log.read_text())
    cluster.start_server()
    cluster.wait_for_step(name, cluster.ask("status", name)["step"] + 300)
    cluster.server.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        watcher.wait(timeout=3)
    cluster.server.send_signal(signal.SIGCONT)
    cluster.wait_for_step(name, cluster.ask("status", name)["step"] + 300)

    assert cluster.ask("cancel", name)["attempt"] == 1
    assert watcher.wait() == 0
    assert json_lines((tmp_path / "watched").read_text()) == cluster.events(name)
    steps = steps_computed(cluster, name)
    assert steps == list(range(1, len(steps) + 1))


def test_a_pause_a_higher_priority_and_sigterm_lose_no_step_and_no_attempt(
    start_cluster, job, twin
):
    cluster = start_cluster(max_attempts=1)
    worker = cluster.start_worker()
    name = cluster.submit(**job | LONG)
    cluster.wait_for_step(name, 1)
    paused = cluster.ask("pause", name)
    assert paused["state"] == "PAUSED"
    assert cluster.ask("checkpoints", name)[-1]["step"] == paused["step"] > 0
    eventually(lambda: children(worker) == [])

    cluster.hone("resume", name)
    cluster.wait_for_step(name, paused["step"] + 1)
    urgent = cluster.submit(**job, priority=1)
    cluster.hone("wait", urgent)
    step = cluster.wait_for(name, attempt=3)["step"]
    cluster.wait_for_step(name, step + 1)

    # As a service manager does, to every process at once.
    for pid in (*children(worker), worker.pid):
        os.kill(pid, signal.SIGTERM)
    assert worker.wait() == 0
    assert cluster.ask("workers") == []
    assert sum(kept["interim"] for kept in cluster.ask("checkpoints", name)) <= 1

    # Its checkpoint brings the threads that it was trained with.
    cluster.start_worker(threads=2, max_device_memory="15GiB")
    assert outcome_of(cluster, name) == twin
    assert "using the checkpoint's 1 threads, not 2" in cluster.hone("logs", name).stdout
    assert interruptions(cluster, name) == ["PAUSED", "PREEMPTED", "WORKER_STOPPED"]
    assert steps_computed(cluster, name) == list(range(7, 900, 7))


def test_crashes_are_bounded_and_a_failed_job_can_be_resumed(start_cluster, job, twin):
    cluster = start_cluster(max_attempts=2)
    worker = cluster.start_worker()
    name = cluster.submit(**job | LONG)
    for attempt in (1, 2):
        wait_for_checkpoint(cluster, name, attempt)
        os.kill(*children(worker), signal.SIGSEGV)
    assert "was ended by SIGSEGV (gave up after 2 tries)" in cluster.refusal("wait", name)
    cluster.hone("resume", name)
    assert outcome_of(cluster, name) == twin
    assert "nothing to resume" in cluster.refusal("resume", name)


def test_a_trainer_that_is_killed_while_saving_leaves_the_checkpoint_before(
    tmp_path, cluster, job, twin
):
    disk = Disk(tmp_path)
    disk.hold("checkpoint-200/optimizer")
    worker = cluster.start_worker(env=disk.env)
    name = cluster.submit(**job | LONG)
    # Training goes on while one is written, and waits before it begins another.
    cluster.wait_for(name, step=300)
    assert [kept["step"] for kept in cluster.ask("checkpoints", name)] == [100]
    os.kill(*children(worker), signal.SIGKILL)
    disk.mend()

    assert outcome_of(cluster, name) == twin
    log = cluster.hone("logs", name).stdout
    assert "going on from the checkpoint of step 100" in log
    assert len(re.findall(r" step 203 ", log)) == 1
    assert steps_computed(cluster, name).count(203) == 2


def test_a_drained_worker_finishes_its_job_and_takes_no_more(cluster, job):
    worker = cluster.start_worker()
    running = cluster.submit(**job | dict(max_steps=400))
    waiting = cluster.submit(**job)
    cluster.wait_for(waiting, state="QUEUED", waiting_reason="it is next in line for a free device")
    assert cluster.ask("workers", "drain", worker.name, "--wait")["jobs"] == []
    assert cluster.ask("status", running)["state"] == "SUCCEEDED"

    cluster.kill_server()
    cluster.start_server()
    cluster.wait_for(waiting, attempt=0, waiting_reason="a worker that could run it is draining")
    assert "drained" in cluster.hone("workers").stdout
    cluster.hone("workers", "drain", worker.name, "--undo")
    cluster.hone("wait", waiting)
    assert "is not connected" in cluster.refusal("workers", "drain", "nobody")


def test_a_worker_can_leave_when_it_has_nothing_to_do(cluster, job):
    name = cluster.submit(**job | dict(max_steps=600))
    assert cluster.start_worker(exit_when_idle=1).wait() == 0
    assert cluster.ask("status", name)["state"] == "SUCCEEDED"
    assert interruptions(cluster, name) == []


@pytest.mark.one_folder
def test_a_short_soak(tmp_path):
    kills, causes, _ = soak(tmp_path, kills=9, seed=1, steps=300)
    assert kills.keys() == {"server", "worker", "trainer"}
    assert causes.total() > 0

"""Jobs of several ranks, on real workers that are killed, stopped and short of memory."""

import contextlib
import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest
from pytest import approx

from support.models import make_model
from support.network import FAR, NEAR, FarHost, may_make_hosts
from support.programs import (
    ENDLESS,
    Cluster,
    children,
    column,
    eventually,
    hone,
    interruptions,
    outcome_of,
    wait_for_checkpoint,
    write_rows,
)

LONG = dict(
    num_processes=2, zero_stage=3, max_steps=400, save_steps=50, save_total_limit=2, logging_steps=7
)


@pytest.fixture(scope="module")
def twin(tmp_path_factory, job):
    cluster = Cluster(tmp_path_factory.mktemp("twin"))
    cluster.start_worker(device="cpu,cpu")
    yield outcome_of(cluster, cluster.submit(**job | LONG))
    cluster.close()


@pytest.fixture
def far_host():
    if not may_make_hosts():
        pytest.skip("making a network namespace needs root")
    with contextlib.closing(FarHost()) as host:
        yield host


def start_machines(cluster):
    return [cluster.start_worker(rank_address=f"127.0.0.{number}") for number in (2, 3)]


def listening_addresses(pid):
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    found = set()
    for table in ("tcp", "tcp6"):
        for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_, inode = line.split()[:10]
            if state == "0A" and f"socket:[{inode}]" in sockets:
                address = bytes.fromhex(local.split(":")[0])[::-1]
                found.add(socket.inet_ntoa(address) if table == "tcp" else local)
    return found


def test_a_job_spans_two_workers_and_survives_the_kill_of_each(start_cluster, job, twin):
    cluster = start_cluster(lease_seconds=4, secure=True)
    workers = start_machines(cluster)
    name = cluster.submit(**job | LONG)
    for attempt, address in [(1, "127.0.0.2"), (2, "127.0.0.3")]:
        wait_for_checkpoint(cluster, name, attempt)
        lost, other = workers
        assert listening_addresses(*children(lost)) == {address}
        lost.kill()
        cluster.wait_for(name, state="QUEUED")
        eventually(lambda other=other: children(other) == [])
        workers = [other, cluster.start_worker(rank_address=address)]
    assert outcome_of(cluster, name) == twin
    assert len(interruptions(cluster, name)) == 2


def test_a_job_spans_two_hosts_and_survives_a_cut_between_them(far_host, start_cluster, job, twin):
    cluster = start_cluster(lease_seconds=4, secure=True, host=NEAR)
    near = cluster.start_worker(rank_address=NEAR)
    far = cluster.start_worker(rank_address=FAR, launcher=far_host.launcher)
    name = cluster.submit(**job | LONG)
    wait_for_checkpoint(cluster, name, 1)
    assert listening_addresses(*children(far)) == {FAR}
    far_host.unplug()
    cluster.wait_for(name, state="QUEUED")
    eventually(lambda: children(near) == [])
    far_host.plug()
    assert outcome_of(cluster, name) == twin
    assert len(interruptions(cluster, name)) == 1


def test_a_rank_that_dies_or_hangs_ends_the_attempt_for_all(start_cluster, job, twin):
    cluster = start_cluster(lease_seconds=6)
    worker = cluster.start_worker(device="cpu,cpu")
    name = cluster.submit(**job | LONG)
    for attempt, harm in [(1, signal.SIGKILL), (2, signal.SIGSTOP)]:
        wait_for_checkpoint(cluster, name, attempt)
        trainers = children(worker)
        assert [listening_addresses(pid) for pid in trainers] == 2 * [{"127.0.0.1"}]
        os.kill(trainers[attempt - 1], harm)
        eventually(lambda old=set(trainers): not old & set(children(worker)))
    assert outcome_of(cluster, name) == twin
    assert interruptions(cluster, name) == ["CRASHED", "STALLED"]
    assert re.search(
        r"the ranks stalled: none made progress for 6 s", cluster.hone("status", name).stdout
    )


def test_ranks_wait_for_one_that_has_not_begun_until_ddp_timeout(start_cluster, job):
    cluster = start_cluster(max_attempts=1)
    workers = start_machines(cluster)
    name = cluster.submit(**job | ENDLESS, num_processes=2, ddp_timeout=2)
    first = cluster.wait_for(name, state="RUNNING")["worker"]
    [late] = [worker for worker in workers if worker.name != first]

    # Its first child only finds the model, and may be gone before the signal reaches it.
    def has_stopped_a_child():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for pid in children(late):
                os.kill(pid, signal.SIGSTOP)
                return "(stopped)" in Path(f"/proc/{pid}/status").read_text()
        return False

    eventually(has_stopped_a_child)
    assert "a rank lost touch with the others" in cluster.refusal("wait", name)


def test_a_pause_a_higher_priority_and_sigterm_stop_all_ranks_at_one_step(start_cluster, job, twin):
    cluster = start_cluster(max_attempts=1)
    workers = start_machines(cluster)
    name = cluster.submit(**job | LONG)
    cluster.wait_for_step(name, 1)
    paused = cluster.ask("pause", name)
    assert cluster.ask("checkpoints", name)[-1]["step"] == paused["step"] > 0
    eventually(lambda: not any(map(children, workers)))

    cluster.hone("resume", name)
    cluster.wait_for_step(name, paused["step"] + 1)
    cluster.hone("wait", cluster.submit(**job, priority=1))
    status = cluster.wait_for(name, attempt=3)
    cluster.wait_for_step(name, status["step"] + 1)
    [replica] = [worker for worker in workers if worker.name != status["worker"]]
    replica.terminate()
    assert replica.wait() == 0
    cluster.start_worker(rank_address="127.0.0.4")

    assert outcome_of(cluster, name) == twin
    assert interruptions(cluster, name) == ["PAUSED", "PREEMPTED", "WORKER_STOPPED"]
    steps = [metrics["step"] for metrics in cluster.events(name, "metrics", "--all")]
    assert len(steps) == len(set(steps))


def test_a_server_restart_costs_no_attempt_and_a_cancel_frees_every_device(start_cluster, job):
    cluster = start_cluster(lease_seconds=4)
    workers = start_machines(cluster)
    name = cluster.submit(**job | ENDLESS, num_processes=2)
    cluster.wait_for_step(name, 1)
    cluster.kill_server()
    cluster.start_server()
    cluster.wait_for_step(name, cluster.ask("status", name)["step"] + 200)
    assert cluster.ask("cancel", name)["attempt"] == 1
    eventually(lambda: not any(map(children, workers)))
    cluster.hone("wait", cluster.submit(**job, num_processes=2))


def test_ranks_that_run_out_of_memory_go_on_in_smaller_passes(tmp_path, start_cluster, job):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"input_ids": 120 * [3 + row]} for row in range(32)]
    )
    keys = job | dict(
        model=make_model(tmp_path / "model", num_hidden_layers=6), train_file=rows, backend="cpu"
    )
    keys |= dict(
        num_processes=2,
        zero_stage=2,
        per_device_train_batch_size=16,
        max_tokens_per_pass=20_000,
        max_steps=3,
    )
    peak = json.loads(hone("check", "--json", **keys).stdout)["memory"]["cpu"]["peak_bytes"]
    cluster = start_cluster(max_attempts=1)
    states = []
    for size in (2 * peak, 2 * peak // 3):
        worker = cluster.start_worker(device="cpu,cpu", max_device_memory=size)
        name = cluster.submit(**keys)
        states.append(outcome_of(cluster, name)["state"])
        worker.terminate()
        worker.wait()
    assert set(interruptions(cluster, name)) == {"OUT_OF_MEMORY"}
    assert column(states[1], "grad_norm") == approx(column(states[0], "grad_norm"), rel=1e-5)

"""Figures that reach a real MLflow server, and Weights & Biases offline."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

import hone as package
from support.parity import warm_cluster
from support.programs import column, eventually, hone, read_state
from support.third_party import free_addresses

QUIET = dict(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
)


@pytest.fixture(autouse=True)
def no_calls_home(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def mlflow_url(tmp_path):
    [address] = free_addresses(1)
    store = ["--backend-store-uri", f"sqlite:///{tmp_path}/runs.db", "--no-serve-artifacts"]
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--port",
        address.split(":")[1],
        "--workers",
        "1",
        *store,
    ]
    with (tmp_path / "mlflow.log").open("w") as log:
        server = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=tmp_path, start_new_session=True
        )

    def is_ready():
        assert server.poll() is None, (tmp_path / "mlflow.log").read_text()
        with suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://{address}/health"
            )

    try:
        eventually(is_ready)
        yield f"http://{address}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_mlflow_gets_each_figure_once_from_either_client(
    mlflow_url, job, validation_file, tmp_path, monkeypatch
):
    import mlflow

    cluster = warm_cluster()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "wool & rugs")
    keys = job | dict(
        validation_file=validation_file, eval_steps=4, logging_steps=1, report_to="mlflow"
    )
    assert (
        "MLflow"
        not in hone(
            "run", **keys, run_name="here", output_dir=tmp_path / "out", backend="cpu"
        ).stderr
    )
    with package.Client(cluster.address) as client:
        cluster.hone("wait", client.submit(**keys, run_name="python").wait().id)
        client.job(
            cluster.hone("submit", "--follow", **keys, run_name="there").stdout.strip()
        ).wait()

    tracker, state = mlflow.MlflowClient(mlflow_url), read_state(tmp_path / "out")
    runs = tracker.search_runs([tracker.get_experiment_by_name("wool & rugs").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["here", "python", "there"]
    for run in runs:
        assert (run.info.status, run.data.params["learning_rate"]) == ("FINISHED", "0.003")
        for name in ("loss", "learning_rate", "eval_loss"):
            history = tracker.get_metric_history(run.info.run_id, name)
            assert [
                one.value for one in sorted(history, key=lambda one: one.step)
            ] == pytest.approx(column(state, name))


def test_a_tracker_that_is_away_stops_no_job(job, monkeypatch):
    cluster = warm_cluster()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://name:secret@{free_addresses(1)[0]}")
    log = cluster.hone("submit", "--follow", **job, report_to="mlflow,wandb").stderr
    assert (
        log.count("do not reach MLflow") == 1
        and "secret" not in log
        and "wandb has no effect here" in log
    )


def test_wandb_records_trainers_names(job, validation_file, tmp_path, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    with package.Client(warm_cluster().address) as client:
        done = (
            client.submit(
                **job, validation_file=validation_file, logging_steps=2, report_to="wandb"
            )
            .wait()
            .wait()
        )
        losses = [record["loss"] for record in done.records() if "loss" in record]
    wandb.teardown()

    # After its header, the file has records as LevelDB's log does, which fit its first block here.
    [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    content, records = file.read_bytes()[7:], []
    while content:
        size = int.from_bytes(content[4:6], "little")
        records.append(Record.FromString(content[7 : 7 + size]))
        content = content[7 + size :]
    logged = [
        {
            ".".join(item.nested_key) or item.key: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
    ]
    assert [
        (one["train/global_step"], one["train/loss"]) for one in logged if "train/loss" in one
    ] == list(zip([2, 4, 6, 8], losses, strict=True))
    assert any("eval/loss" in one for one in logged) and any(
        record.HasField("exit") for record in records
    )

"""Sweeps, from both clients, and the commands for many jobs."""

import json

import pandas
import pytest

import hone as package
from support.programs import Cluster, json_lines

RATES = [1e-5, 1e-2, 3e-3]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("sweeps"))
    cluster.start_worker(token_cache=cluster.folder / "tokens")
    yield cluster
    cluster.close()


@pytest.fixture
def keys(job, validation_file):
    return job | dict(validation_file=validation_file)


def log_of(service, name):
    return "\n".join(message["text"] for message in service.events(name, "message"))


def test_a_grid_is_ranked_tokenised_once_and_reported(service, keys, tmp_path):
    words = [
        "--over",
        "learning-rate=1e-5,1e-2",
        "--over",
        "lora_target_modules=[q_proj,v_proj],all-linear",
    ]
    done = service.hone(
        "sweep", *words, **keys, lora_r=4, run_name="grid", output=tmp_path / "page.html"
    )
    heading, *table = (line.split() for line in done.stdout.splitlines())
    assert heading == ["ID", "learning_rate", "lora_target_modules", "STATE", "STEP", "eval_loss"]
    assert table[0][1:5] == ["0.01", "all-linear", "SUCCEEDED", "8/8"] and len(table) == 4
    assert [row[-1] for row in table] == sorted(row[-1] for row in table)
    assert f"the best is job:{table[0][0]}" in done.stderr
    assert (tmp_path / "page.html").read_text().count("SUCCEEDED") >= 4

    later = sorted(int(row[0]) for row in table)[1:]
    assert all("the tokens come from the cache" in log_of(service, name) for name in later)
    assert all(
        "the frozen weights are still on the device" in log_of(service, name) for name in later
    )

    listed = service.hone(
        "jobs", search="GRID-learning_rate=0.01", state="succeeded,failed", kind="train"
    ).stdout.splitlines()
    assert len(listed) == 3 and "sft" in listed[1] and table[0][-1] in listed[1]
    assert (
        service.ask("jobs", search="grid", state="queued")
        == service.ask("jobs", kind="export")
        == []
    )
    assert (
        service.ask("status", "grid-learning_rate=0.01-lora_target_modules=all-linear")["id"]
        == table[0][0]
    )


@pytest.mark.parametrize("client", ["command line", "python"])
def test_a_run_that_falls_behind_is_stopped(service, keys, tmp_path, client):
    keys |= dict(
        max_steps=1200,
        eval_steps=300,
        logging_steps=300,
        save_strategy="no",
        per_device_train_batch_size=1,
    )
    rates = [3e-3, 1e-3, 1e-7]
    if client == "python":
        with package.Client(service.address) as python:
            runs = python.sweep({"learning_rate": rates}, stop_behind=True, **keys).records()
    else:
        done = service.hone(
            "sweep",
            "--stop_behind",
            "--json",
            over=f"learning_rate={str(rates)[1:-1]}",
            **keys,
            output=tmp_path / "page.html",
        )
        runs = [run | run["settings"] for run in json.loads(done.stdout)]
    assert [run["state"] for run in runs] == ["SUCCEEDED", "SUCCEEDED", "CANCELLED"]
    assert runs[-1]["learning_rate"] == 1e-7 and 300 <= runs[-1]["step"] < 1200


def test_python_ranks_by_the_best_models_metric(service, keys):
    with package.Client(service.address) as client:
        rows = iter(json_lines(keys["train_file"].read_text()))
        sweep = client.sweep(
            {"learning_rate": RATES},
            **keys | dict(train_file=rows),
            metric_for_best_model="mean_token_accuracy",
        )
        table = pandas.DataFrame(sweep.records())
        assert (
            table.eval_mean_token_accuracy.is_monotonic_decreasing
            and table.learning_rate.iloc[-1] == 1e-5
        )
        assert (
            sweep.best.id
            == table.id[0]
            == next(client.jobs(search=sweep.best.info.spec.run_name, state="succeeded")).id
        )
        with pytest.raises(package.Error, match="learning_rate must be at least 0"):
            client.sweep({"learning_rate": [1e-3, -1]}, **keys | dict(max_steps=10**6))
        assert next(client.jobs()).state == "CANCELLED"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--over", "learning_rate"], "--over takes KEY=A,B"),
        (["--over", "lerning_rate=1,2"], "did you mean 'learning_rate'"),
        (["--over", "learning_rate=1e-3,-1"], "learning_rate=-1: learning_rate must be at least 0"),
        (["--over", "seed=1,1"], "twice"),
        (["--over", "seed=1", "--over", "seed=2"], "twice"),
        (["--over", "dataloader_num_workers=1,2"], "has no effect"),
        (["--over", f"seed={','.join(map(str, range(257)))}"], "may have 256 runs"),
        (["--over", "seed=1,2", "--stop_behind"], "needs evaluations"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_grid_submits_nothing(service, job, words, message):
    before = service.ask("jobs", limit=1)
    assert message in service.refusal("sweep", *words, **job)
    assert service.ask("jobs", limit=1) == before


def test_wait_takes_several_and_fails_if_one_does(service, job):
    good = [service.submit(**job, seed=seed) for seed in (1, 2)]
    assert [one["id"] for one in json_lines(service.hone("wait", *good, "--json").stdout)] == good
    bad = service.submit(**job, worker_labels="nowhere")
    service.hone("cancel", bad)
    assert f"job {bad} is CANCELLED" in service.refusal("wait", good[0], bad)

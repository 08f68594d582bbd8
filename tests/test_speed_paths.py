"""What makes a job faster must leave its result alone: a waiting trainer, experiments and FP8."""

import json
import os
import re
import select
import signal

import pytest
from pytest import approx

from support import samples
from support.api import Api
from support.models import counting_rows, make_model, with_nan_weights
from support.programs import (
    children,
    column,
    eventually,
    hone,
    outcome_of,
    refusal,
    train,
    write_rows,
)

KEPT = "the frozen weights are still on the device"
# Widths that FP8 and the kernels take.
WIDE = dict(hidden_size=64, intermediate_size=96)


def log_of(cluster, name):
    cluster.hone("wait", name)
    return cluster.hone("logs", name).stdout


def test_a_job_after_others_gives_the_same_bytes_as_alone(cluster, job):
    worker = cluster.start_worker()
    lora = job | dict(lora_r=4, lora_dropout=0.1)
    wide = job | dict(lora_r=4, experiments="wide_lora")
    alone = outcome_of(cluster, cluster.submit(**lora))
    trainer = children(worker)

    # Each with whether it can take the frozen weights of the one before.
    for keys, reuses in [
        (lora | dict(lora_r=8, seed=1, kernels="plain"), True),
        (lora, True),
        (lora | dict(modules_to_save="embed_tokens"), False),
        (job, False),
        (lora | dict(dtype="bf16"), False),
        (lora | dict(dtype="fp8"), True),
        (wide | dict(lora_r=8), False),
        (wide, True),
        (lora, False),
    ]:
        name = cluster.submit(**keys)
        assert (KEPT in log_of(cluster, name)) == reuses, keys
        if keys == lora:
            assert outcome_of(cluster, name) == alone
        elif keys == wide:
            wide_after_another = outcome_of(cluster, name)

    assert outcome_of(cluster, cluster.submit(**wide)) == wide_after_another
    assert children(worker) == trainer != []


def test_a_jobs_peak_memory_is_its_own(tmp_path, cluster, job):
    cluster.start_worker()
    large = make_model(tmp_path / "large", hidden_size=512, intermediate_size=2**14)
    peaks = []
    for model in (large, job["model"]):
        name = cluster.submit(**job | dict(model=model, lora_r=2, max_steps=1))
        cluster.hone("wait", name)
        peaks.append(cluster.events(name, "metrics")[0]["peak_memory_bytes"])
    assert peaks[0] - peaks[1] > 0.9 * (large / "model.safetensors").stat().st_size


def test_weights_that_changed_in_place_are_read_again(tmp_path, cluster, job):
    model = make_model(tmp_path / "models" / "base")
    cluster.start_worker(model_root=model.parent)
    rows = job["train_file"].read_bytes()

    def submit():
        """Unlike `hone submit`, this does not upload the model."""
        return Api(cluster).submit(rows, model_name_or_path=str(model), lora_r=4).name

    before = outcome_of(cluster, submit())
    assert KEPT in log_of(cluster, submit())

    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    name = submit()
    assert KEPT not in log_of(cluster, name)
    assert outcome_of(cluster, name)["weights"] != before["weights"]


def test_a_trainer_leaves_when_it_is_idle(cluster, job):
    worker = cluster.start_worker(idle_seconds=1)
    cluster.hone("wait", cluster.submit(**job))
    eventually(lambda: children(worker) == [], seconds=30)


def test_a_trainer_that_died_waiting_or_failed_costs_the_next_job_nothing(cluster, job):
    worker = cluster.start_worker()
    cluster.hone("wait", cluster.submit(**job))
    (trainer,) = children(worker)
    ended = os.pidfd_open(trainer)
    os.kill(trainer, signal.SIGKILL)
    select.select([ended], [], [])
    assert cluster.ask("wait", cluster.submit(**job))["attempt"] == 1

    cluster.refusal(
        "wait",
        cluster.submit(**job | dict(model=with_nan_weights(cluster.folder / "model"))),
    )
    assert children(worker) == []


def test_wide_lora_changes_only_rounding(tmp_path, job):
    usual = train(tmp_path / "usual", **job, lora_r=4)
    tried = train(tmp_path / "tried", **job, lora_r=4, experiments="wide_lora")
    for name in ("loss", "grad_norm"):
        assert column(tried, name) == approx(column(usual, name), rel=1e-5)
    assert column(tried, "grad_norm") != column(usual, "grad_norm"), "the same path ran"


def test_a_variant_that_stage_3_rules_out_does_not_disturb_a_resume(tmp_path, job):
    keys = job | dict(lora_r=4, save_steps=4, experiments="wide_lora", backend="cpu")
    keys |= dict(num_processes=2, zero_stage=3)
    hone("run", **keys, output_dir=tmp_path / "whole")
    keys["resume_from_checkpoint"] = tmp_path / "whole" / "checkpoint-4"
    assert "rounding will differ" not in hone("run", **keys, output_dir=tmp_path / "again").stderr


def test_a_resume_keeps_its_kernels_or_says_why_it_cannot(tmp_path, job):
    keys = job | dict(lora_r=4, save_steps=4, dtype="bf16", backend="cpu")
    hone("run", **keys, output_dir=tmp_path / "whole", experiments="wide_lora")
    keys["resume_from_checkpoint"] = tmp_path / "whole" / "checkpoint-4"
    log = hone("run", **keys, output_dir=tmp_path / "kept").stderr
    assert re.search(r"kernels: .*rms_norm.*wide_lora", log) and "rounding will differ" not in log
    whole, kept = (tmp_path / name / "adapter_model.safetensors" for name in ("whole", "kept"))
    assert kept.read_bytes() == whole.read_bytes()

    log = hone("run", **keys, output_dir=tmp_path / "plain", kernels="plain").stderr
    assert (
        "rounding will differ from before the checkpoint: it was saved with kernels: tuned" in log
    )
    assert "kernels: plain" in log


def test_a_checkpoint_of_format_2_goes_on_with_the_kernels_that_it_had(tmp_path):
    keys = samples.unpack("format-2", tmp_path) | dict(backend="cpu", output_dir=tmp_path / "out")
    log = hone("run", **keys, resume_from_checkpoint=tmp_path / "checkpoint-4").stderr
    assert re.search(r"kernels: linear$", log, re.MULTILINE) and "rounding will differ" not in log


def test_an_experiment_is_never_ignored_in_silence(tmp_path, job):
    assert "did you mean 'wide_lora'" in refusal("check", **job, experiments="wide_lor")
    assert "need kernels: tuned" in refusal(
        "check", **job, experiments="wide_lora", kernels="plain"
    )
    assert "choose one of wide_lora and plain_lora" in refusal(
        "check", **job, experiments="plain_lora,wide_lora"
    )
    both = "wide_lora,cudnn_attention"
    log = hone("run", **job, backend="cpu", output_dir=tmp_path, experiments=both).stderr
    assert "wide_lora has no effect" in log and "cudnn_attention has no effect" in log


@pytest.mark.parametrize("lora_r", [None, 8])
def test_fp8_learns_as_bf16_does_and_resumes_exactly(tmp_path, job, lora_r):
    keys = job | dict(
        model=make_model(tmp_path / "model", **WIDE),
        train_file=write_rows(tmp_path / "rows.jsonl", counting_rows(160)),
        lora_r=lora_r,
        max_steps=40,
        save_steps=20,
    )
    bf16 = column(train(tmp_path / "bf16", **keys, dtype="bf16"), "loss")
    fp8 = column(train(tmp_path / "fp8", **keys, dtype="fp8"), "loss")
    assert fp8 != bf16 and sum(fp8[-10:]) < 0.9 * sum(fp8[:10])
    assert sum(fp8[-10:]) == approx(sum(bf16[-10:]), rel=0.01)

    halfway = tmp_path / "fp8" / "checkpoint-20"
    resumed = train(tmp_path / "resumed", **keys, dtype="fp8", resume_from_checkpoint=halfway)
    assert column(resumed, "loss") == fp8


def test_fp8_names_the_products_that_it_cannot_take(tmp_path, job):
    model = make_model(tmp_path / "model", intermediate_size=40)
    keys = job | dict(model=model, dtype="fp8", backend="cpu", output_dir=tmp_path / "out")
    assert "2 products stay in bf16" in hone("run", **keys).stderr


@pytest.mark.parametrize(("steps", "traced"), [(8, "3 to 5"), (1, "1 to 1")])
def test_a_profile_is_a_trace_and_a_table_that_adds_up(tmp_path, job, steps, traced):
    keys = job | dict(max_steps=steps)
    profiled = train(tmp_path / "profiled", **keys, profile=True)
    assert column(profiled, "loss") == column(train(tmp_path / "usual", **keys), "loss")

    folder = tmp_path / "profiled" / "profile"
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    products = [event for event in events if event["name"] == "aten::mm"]
    assert products and all(event["ph"] == "X" and event["dur"] > 0 for event in products)

    by_kind, by_name = (folder / "summary.txt").read_text().split("\n\n")
    assert by_kind.startswith(f"steps {traced} took ")
    listed = set(re.findall(r"%  (aten::.*)", by_name))
    assert listed and listed <= {event["name"] for event in events}
    shares = {name: float(share) for share, name in re.findall(r"([\d.]+)%  (.*)", by_kind)}
    assert shares["matrix products"] > 0 and shares["attention"] > 0
    assert sum(shares.values()) == approx(100, abs=0.5)

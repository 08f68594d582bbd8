"""`hone run` after an interruption."""

import os
import shutil
import signal
import subprocess

import pytest

from support.disk import Disk, flip_a_byte
from support.models import edit_json
from support.programs import (
    BIN,
    ENDLESS,
    column,
    descendants,
    eventually,
    flags,
    hone,
    read_state,
    refusal,
    train,
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, job):
    folder = tmp_path_factory.mktemp("whole") / "out"
    train(folder, **job, save_steps=2)
    return folder


@pytest.fixture
def resume(tmp_path, job, whole):
    """The keys that resume from a folder with three of those checkpoints."""
    for step in (2, 4, 6):
        shutil.copytree(whole / f"checkpoint-{step}", tmp_path / "out" / f"checkpoint-{step}")
    return job | dict(
        output_dir=tmp_path / "out",
        save_steps=2,
        logging_steps=1,
        backend="cpu",
        resume_from_checkpoint=True,
    )


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_run_that_is_killed_or_interrupted_ends_as_an_undisturbed_one(tmp_path, job):
    out = tmp_path / "out"
    keys = job | dict(
        max_steps=1000, save_steps=150, save_total_limit=1, logging_steps=1, backend="cpu"
    )
    for sent, status in [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)]:
        before = set(out.glob("checkpoint-*"))
        command = [BIN / "hone", "run", *flags(**keys, output_dir=out), "--resume_from_checkpoint"]
        with (tmp_path / "log").open("w") as stream:
            run = subprocess.Popen(command, stderr=stream, stdout=subprocess.PIPE)
        eventually(lambda before=before: set(out.glob("checkpoint-*")) - before)
        # A service manager sends SIGTERM to every process.
        for pid in descendants(run.pid) if sent == signal.SIGTERM else []:
            os.kill(pid, sent)
        run.send_signal(sent)
        # The pipe closes only when the server, the worker and the trainer have all gone.
        run.communicate(timeout=60)
        assert run.returncode == status

    log = (tmp_path / "log").read_text()
    last = max(int(line.split()[1]) for line in log.splitlines() if line.startswith("step "))
    assert f"add --resume_from_checkpoint to go on from step {last}" in log
    assert all(path.name.startswith("checkpoint-") for path in out.iterdir())

    resumed, twin = (
        train(out, **keys, resume_from_checkpoint=True),
        train(tmp_path / "twin", **keys),
    )
    assert column(resumed, "loss") == column(twin, "loss")
    assert weights(out) == weights(tmp_path / "twin")
    assert [path.name for path in out.glob("checkpoint-*")] == ["checkpoint-1000"]


def test_it_passes_over_checkpoints_that_are_not_whole(resume, whole):
    out = resume["output_dir"]
    (out / "checkpoint-7").mkdir()
    flip_a_byte(out / "checkpoint-6" / "model.safetensors")
    (out / "checkpoint-4" / "optimizer.safetensors").unlink()
    assert "model.safetensors is missing or has changed" in refusal(
        "run",
        **resume
        | dict(resume_from_checkpoint=out / "checkpoint-6", output_dir=out.parent / "other"),
    )

    log = hone("run", **resume).stderr
    for step in (7, 6, 4):
        assert f"passing over checkpoint-{step}" in log
    assert "going on from the checkpoint of step 2" in log
    assert weights(out) == weights(whole)
    assert weights(out / "checkpoint-6") == weights(whole / "checkpoint-6")


def test_it_replaces_neither_a_newer_format_nor_the_only_checkpoints(resume):
    out = resume["output_dir"]
    for version in (1, 4):
        edit_json(out / "checkpoint-6" / "resume_state.json", format_version=version)
        assert f"has format {version}, and this Hone reads 2 to 3" in refusal("run", **resume)
    for folder in out.iterdir():
        (folder / "resume_state.json").unlink()
    assert "holds no checkpoint to go on from" in refusal("run", **resume)
    assert len(list(out.glob("*/model.safetensors"))) == 3


def test_a_change_of_layout_is_told(resume, whole):
    log = hone("run", **resume, max_tokens_per_pass=20).stderr
    assert "rounding will differ from before the checkpoint" in log
    losses = [column(read_state(folder), "loss") for folder in (resume["output_dir"], whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("full", ["download-", "scratch/checkpoint-8"])
def test_a_full_disk_names_the_path_and_keeps_the_checkpoints(tmp_path, resume, whole, full):
    disk = Disk(tmp_path)
    disk.fill(full)
    assert f"cannot write {tmp_path / 'out'}" in refusal("run", **resume, env=disk.env)
    hone("run", **resume)
    assert weights(tmp_path / "out") == weights(whole)


def test_it_does_not_wait_for_a_database_that_has_no_room(tmp_path, job):
    disk = Disk(tmp_path)
    command = [
        BIN / "hone",
        "run",
        *flags(**job | ENDLESS, output_dir=tmp_path / "out", backend="cpu"),
    ]
    run = subprocess.Popen(command, env=disk.env, stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("step 10 ") for line in run.stderr)
    disk.fill("hone.db")
    assert "hone.db: database or disk is full" in run.communicate(timeout=60)[1].splitlines()[-1]
    assert run.returncode == 1

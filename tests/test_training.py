"""Schedules, checkpoints, the best model and steps that go wrong."""

import json
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import EarlyStoppingCallback, TrainerState, get_scheduler

from support import oracle
from support.models import counting_rows, edit_json, make_model
from support.programs import (
    column,
    hone,
    json_lines,
    read_state,
    refusal,
    train,
    without_timings,
    write_rows,
)


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def test_the_cosine_schedule_logs_the_rate_that_each_step_applied(tmp_path, job):
    settings = dict(lr_scheduler_type="cosine", learning_rate=2e-4, warmup_steps=5, max_steps=16)
    rates = column(train(tmp_path / "out", **job | settings), "learning_rate")
    assert [rates[step - 1] for step in (1, 2, 6, 16)] == [0, 4e-5, 2e-4, 4.050702638550275e-06]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("polynomial", {"power": 2, "lr_end": 1e-4}),
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("inverse_sqrt", {}),
        ("cosine_with_min_lr", {"min_lr": 1e-3}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2}),
        ("warmup_stable_decay", {"num_decay_steps": 5, "min_lr_ratio": 0.1}),
        (
            "warmup_stable_decay",
            {"num_decay_steps": 4, "num_stable_steps": 2, "warmup_type": "1-sqrt"},
        ),
    ],
)
def test_schedules_are_transformers(tmp_path, job, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=job["learning_rate"])
    schedule = get_scheduler(name, optimizer, math.ceil(0.25 * 14), 14, options)
    wanted = []
    for _ in range(14):
        wanted += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    settings = dict(
        lr_scheduler_type=name, lr_scheduler_kwargs=options, warmup_steps=0.25, max_steps=14
    )
    assert column(train(tmp_path / "out", **job | settings), "learning_rate") == approx(
        wanted, rel=1e-12
    )


def test_the_result_folder(tmp_path, job, validation_file):
    out = tmp_path / "out"
    files = dict(validation_file=validation_file, test_file=validation_file)
    each_step = column(train(tmp_path / "each", **job), "loss")
    state = train(
        out, **job | files, logging_steps=4, max_shard_size=20_000, overwrite_output_dir=True
    )

    assert column(state, "loss") == approx(
        [sum(each_step[:4]) / 4, sum(each_step[4:]) / 4], rel=1e-12
    )
    assert [entry["step"] for entry in state["log_history"] if "eval_loss" in entry] == [0, 6, 8]
    assert TrainerState.load_from_json(out / "trainer_state.json").global_step == 8
    summary = state["log_history"][-1]
    assert summary["train_loss"] == approx(sum(each_step) / 8)
    parameters = oracle.load(out).num_parameters(exclude_embeddings=True)
    assert summary["total_flos"] == 6 * parameters * state["num_input_tokens_seen"]
    assert (
        min(
            summary[f"train_{name}"]
            for name in ("runtime", "samples_per_second", "steps_per_second")
        )
        > 0
    )

    results = {
        name: json.loads((out / f"{name}_results.json").read_text())
        for name in ("train", "eval", "predict")
    }
    assert results["train"]["train_loss"] == summary["train_loss"]
    assert (
        results["eval"]["eval_loss"]
        == results["predict"]["predict_loss"]
        == column(state, "eval_loss")[-1]
    )
    assert len(list(out.glob("model-*.safetensors"))) > 1
    assert not (out / ".hone").exists()


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (dict(lora_r=2), dict(r=2, lora_alpha=4, lora_dropout=0)),
        (
            dict(use_peft=True),
            dict(r=16, lora_alpha=32, lora_dropout=0.05, target_modules=["q_proj", "v_proj"]),
        ),
    ],
)
def test_a_new_adapter_loads_in_peft_with_our_loss(
    tmp_path, job, validation_file, settings, wanted
):
    state = train(tmp_path / "out", **job | settings, validation_file=validation_file)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert wanted.items() <= config.items()

    rows = json_lines(validation_file.read_text())
    before, *_, after = column(state, "eval_loss")
    assert before == approx(oracle.loss(oracle.load(job["model"]), rows), rel=1e-6)
    assert after < before
    for model in (
        oracle.load(job["model"], tmp_path / "out" / "checkpoint-8"),
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"),
    ):
        assert oracle.loss(model, rows) == approx(after, rel=1e-6)


@pytest.mark.parametrize(
    "settings", [dict(dtype="fp16"), dict(dtype="bf16", lora_r=2, lora_dropout=0.1)]
)
@pytest.mark.parametrize("step", [3, 6], ids=["mid-epoch", "at an epoch's end"])
def test_a_resumed_job_ends_as_an_undisturbed_one(tmp_path, job, validation_file, settings, step):
    model = make_model(tmp_path / "model", "gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1)
    keys = (
        job
        | settings
        | dict(model=model, validation_file=validation_file, save_steps=3, logging_steps=2)
    )
    whole = train(tmp_path / "whole", **keys)
    shutil.copytree(
        tmp_path / "whole" / f"checkpoint-{step}", tmp_path / "again" / f"checkpoint-{step}"
    )
    again = train(tmp_path / "again", **keys, resume_from_checkpoint=True)

    assert without_timings(again["log_history"]) == without_timings(whole["log_history"])
    (weights,) = (tmp_path / "whole").glob("*model.safetensors")
    assert (tmp_path / "again" / weights.name).read_bytes() == weights.read_bytes()


def test_a_checkpoint_of_something_else_is_refused(tmp_path, job, validation_file):
    train(tmp_path / "first", **job, lora_r=2)
    checkpoint = tmp_path / "first" / "checkpoint-8"
    keys = job | dict(lora_r=2, output_dir=tmp_path / "second", resume_from_checkpoint=checkpoint)
    others = dict(
        train_file=validation_file,
        validation_file=validation_file,
        gradient_accumulation_steps=2,
        lora_alpha=64,
        seed=7,
    )
    message = refusal(
        "run", **keys | others | {"model": make_model(tmp_path / "other", initializer_range=0.03)}
    )
    for words in (
        "training tokens",
        "a step: 4 and 8",
        "scale: 2 and 32",
        "seed: 42 and 7",
        "model's config",
        "validation tokens",
    ):
        assert words in message
    edit_json(checkpoint / "resume_state.json", format_version=4)
    assert "has format 4" in refusal("run", **keys)
    (checkpoint / "resume_state.json").unlink()
    assert "not a whole Hone checkpoint" in refusal("run", **keys)


def test_early_stopping_and_the_best_model_are_trainers(tmp_path, job):
    # Held-out rows that count down get worse as the model learns to count up.
    rows = json_lines(job["train_file"].read_text())
    held_out = counting_rows(5, seed=2)
    held_out += [{name: row["input_ids"][::-1] for name in row} for row in counting_rows(2, seed=3)]
    shared = dict(
        max_steps=200,
        learning_rate=1e-2,
        per_device_train_batch_size=4,
        eval_strategy="steps",
        eval_steps=4,
        eval_on_start=False,
        save_strategy="steps",
        save_steps=4,
        load_best_model_at_end=True,
    )
    theirs = oracle.train(
        oracle.load(job["model"]), rows, held_out, [EarlyStoppingCallback(3)], **shared
    )
    out = tmp_path / "out"
    keys = job | shared | dict(early_stopping_patience=3, save_total_limit=2)
    keys["validation_file"] = write_rows(tmp_path / "validation.jsonl", held_out)
    ours = train(out, **keys)

    best, last = ours["best_global_step"], ours["global_step"]
    assert (best, last) == (theirs["best_global_step"], theirs["global_step"])
    assert last == best + 12 < 200
    assert checkpoints(out) == [best, last]
    assert oracle.loss(oracle.load(out), held_out) == approx(ours["best_metric"], rel=1e-6)

    # The last checkpoint alone is enough to end with the best weights.
    train(tmp_path / "again", **keys, resume_from_checkpoint=out / f"checkpoint-{last}")
    assert read_state(tmp_path / "again")["global_step"] == last
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (
        out / "model.safetensors"
    ).read_bytes()


def test_an_fp16_overflow_skips_the_step_and_holds_the_schedule(tmp_path, job):
    # With one label a step, the first loss scale alone is past the largest fp16 number.
    rows = [{"input_ids": [5 + i, 6 + i], "labels": [-100, 6 + i]} for i in range(12)]
    keys = dict(
        train_file=write_rows(tmp_path / "rows.jsonl", rows),
        per_device_train_batch_size=1,
        max_steps=12,
    )
    log = hone(
        "run", "--fp16", **job | keys, output_dir=tmp_path / "out", logging_steps=1, backend="cpu"
    ).stderr
    assert "step 1 overflowed fp16 and is skipped; the loss scale falls to 32768" in log

    state = read_state(tmp_path / "out")
    applied = [norm is not None for norm in column(state, "grad_norm")]
    assert not applied[0] and any(applied)
    wanted = [job["learning_rate"] * (1 - sum(applied[:step]) / 12) for step in range(12)]
    assert column(state, "learning_rate") == approx(wanted)


def test_non_finite_steps_are_skipped_and_a_run_of_them_fails_the_job(tmp_path, job):
    # The sum of squares in the first norm overflows for this token's embedding alone.
    model = make_model(tmp_path / "model", "gpt2", tie_word_embeddings=False)
    tensors = load_file(model / "model.safetensors")
    tensors["transformer.wte.weight"][1] = 1e30 * torch.randn(32)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    good, bad = counting_rows(1)[0], {"input_ids": [5, 1, 6]}
    keys = job | dict(
        model=model,
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        save_steps=1,
    )

    keys |= dict(train_file=write_rows(tmp_path / "rows.jsonl", [good, bad, good]), max_steps=3)
    log = hone("run", **keys, output_dir=tmp_path / "one", backend="cpu").stderr
    assert "step 2 is skipped: its loss is not finite; it has the rows on line 2" in log
    assert checkpoints(tmp_path / "one") == [1, 3]

    keys |= dict(train_file=write_rows(tmp_path / "rows.jsonl", [good] + [bad] * 30), max_steps=31)
    assert "not finite for 10 steps in a row" in refusal(
        "run", **keys, output_dir=tmp_path / "run", backend="cpu"
    )
    assert checkpoints(tmp_path / "run") == [1]


def test_grouping_by_length_takes_each_example_once_and_the_longest_first(tmp_path, job, cluster):
    cluster.start_worker()
    keys = job | dict(per_device_train_batch_size=1, max_steps=22)
    name = cluster.submit(**keys, group_by_length=True)
    cluster.hone("wait", name)
    lengths = [metrics["tokens"] for metrics in cluster.events(name, "metrics")]
    assert sorted(lengths) == sorted(
        len(row["input_ids"]) for row in json_lines(job["train_file"].read_text())
    )
    assert lengths[0] == max(lengths)
    assert lengths[:5] == sorted(lengths[:5], reverse=True)

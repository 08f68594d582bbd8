"""Distillation is held to TRL. With `top_k` 1, both write the same answers."""

import pytest
import torch
import trl
from transformers import AutoTokenizer

from support import oracle
from support.methods import (
    WORDS,
    assert_same_log,
    make_scorer,
    make_writer,
    pairs,
    prompts,
    train_in_trl,
)
from support.parity import train_warm
from support.programs import ROOT, column, hone, read_state, refusal, train, write_rows

SETTINGS = dict(
    max_steps=12,
    per_device_train_batch_size=4,
    max_completion_length=6,
    learning_rate=1e-3,
    shuffle_dataset=False,
    eval_strategy="steps",
    eval_steps=6,
    eval_on_start=False,
    logging_steps=1,
)
ROWS, HELD_OUT = prompts(24), prompts(4, seed=1)
ANSWERED, ANSWERED_HELD_OUT = (
    [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    for rows in (pairs(24), pairs(4, seed=1))
)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return make_writer(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has a cap on its logits, and the student has none."""
    return make_writer(tmp_path_factory.mktemp("teacher"), "gemma2")


def keys_for(folder, student, teacher, rows=ROWS, held_out=HELD_OUT):
    return SETTINGS | dict(
        method="distill",
        model=student,
        teacher_model_name_or_path=teacher,
        train_file=write_rows(folder / "train.jsonl", rows),
        validation_file=write_rows(folder / "validation.jsonl", held_out),
    )


def assert_same_model(ours, theirs):
    ids = torch.tensor([[1, 3, 20, 21, 2, 4, 30, 31, 2]])
    torch.testing.assert_close(
        ours.eval()(ids).logits, theirs.eval()(ids).logits, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize(
    "keys", [{}, dict(beta=0, temperature=2.0), dict(beta=0.3, temperature=0.8)], ids=str
)
def test_distillation_follows_trl(tmp_path, student, teacher, keys):
    keys = keys | dict(top_k=1)
    theirs, beside = oracle.load(student), dict(teacher_model=oracle.load(teacher))
    state = train_in_trl("distill", theirs, student, ROWS, HELD_OUT, beside, **SETTINGS | keys)
    assert_same_log(
        train_warm(tmp_path / "out", **keys_for(tmp_path, student, teacher) | keys), state
    )
    assert_same_model(oracle.load(tmp_path / "out"), theirs)


def test_the_rows_answers_and_an_adapter_on_each_side(tmp_path, student, teacher, monkeypatch):
    student, teacher = teacher, student
    settings = dict(init_lora_weights=False, target_modules=["q_proj", "up_proj"])
    adapter = oracle.make_adapter(tmp_path / "adapter", student, **settings)
    taught = oracle.make_adapter(tmp_path / "taught", teacher, **settings)
    tokenizer, answers = AutoTokenizer.from_pretrained(student), {}
    for row in ANSWERED + ANSWERED_HELD_OUT:
        asked = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)[
            "input_ids"
        ]
        answers[tuple(asked)] = tokenizer.encode(row["completion"][0]["content"] + "</s>")
    monkeypatch.setattr(
        trl.DistillationTrainer,
        "_generate_single_turn",
        lambda _, asked, *__: [answers[tuple(ids)] for ids in asked],
    )
    theirs, beside = (
        oracle.load(student, adapter),
        dict(teacher_model=oracle.load(teacher, taught).merge_and_unload()),
    )
    state = train_in_trl("distill", theirs, student, ROWS, HELD_OUT, beside, beta=0.5, **SETTINGS)
    keys = keys_for(tmp_path, student, taught, ANSWERED, ANSWERED_HELD_OUT)
    ours = train_warm(tmp_path / "out", adapter_name_or_path=adapter, lmbda=0, beta=0.5, **keys)
    of_answers = [
        name for entry in state["log_history"] for name in entry if "completions/" in name
    ]
    assert_same_log(ours, state, but=of_answers)
    assert_same_model(oracle.load(student, tmp_path / "out"), theirs)


def test_a_mixture_resumes_exactly_and_runs_on_ranks(tmp_path, student, teacher):
    keys = keys_for(tmp_path, student, teacher, ANSWERED, ANSWERED_HELD_OUT) | dict(
        lmbda=0.5, save_steps=5
    )
    whole = train(tmp_path / "whole", **keys)
    assert 3 <= len(column(whole, "completions/mean_length")) <= 9
    train(tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole" / "checkpoint-5", **keys)
    assert (
        len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "resumed")})
        == 1
    )
    pieces = dict(
        num_processes=2, zero_stage=3, per_device_train_batch_size=2, max_tokens_per_pass=20
    )
    assert_same_log(train(tmp_path / "split", **keys | pieces), whole)


def test_a_teacher_that_does_not_suit_is_refused(tmp_path, student):
    def cause(teacher):
        return refusal("check", **keys_for(tmp_path, student, teacher))

    assert "needs a teacher_model_name_or_path" in cause(None)
    assert "they need the same vocabulary" in cause(make_writer(tmp_path / "wider", vocab_size=80))
    assert "it must be a decoder" in cause(make_scorer(tmp_path / "judge", "llama"))
    file = make_writer(tmp_path / "other") / "tokenizer.json"
    file.write_text(file.read_text().replace(f'"{WORDS[3]}"', '"zebra"'))
    assert 'its token 10 is "zebra", and the student\'s is "bo"' in cause(file.parent)


@pytest.mark.long
def test_a_real_model_comes_closer_to_its_teacher(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    hone("run", "examples/rewards/distill.yaml", output_dir=tmp_path)
    losses = column(read_state(tmp_path), "eval_loss")
    assert losses[-1] < 0.7 * losses[0]
